"""The order in which rows run, so that the prefix cache computes a long start that they share only once."""

import json
from collections.abc import Sequence

from unspool.batch.rows import Row

LOOKAHEAD = 16
"""Rows that are held in memory for each that runs. It also bounds the work that a kill loses."""
_BLOCK = 128
"""Characters. A shorter start is not worth a change of order."""
_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt")


def by_shared_start(rows: Sequence[Row]) -> list[Row]:
    """Move each row up to the first that starts like it. Others keep their order, so results are written early."""
    first_rows: dict[int, int] = {}

    def place(row: Row) -> list[int]:
        """For each longer start of the row, the first row that has it."""
        text, start, firsts = _text(row), 0, []
        for end in range(_BLOCK, len(text) + 1, _BLOCK):
            start = hash((start, text[end - _BLOCK : end]))
            firsts.append(first_rows.setdefault(start, row.number))
        return [*firsts, row.number]

    return sorted(rows, key=place)


def _text(row: Row) -> str:
    if row.fault:
        return ""
    prompt = [row.prompt.get(name) for name in _PROMPT_FIELDS] if row.url else row.prompt
    return f"{row.options.get('system', '')}{prompt if isinstance(prompt, str) else json.dumps(prompt, default=str)}"

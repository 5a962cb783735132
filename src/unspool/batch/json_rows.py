"""Read JSON Lines, and what is often saved in its place: one array, or values spread over several lines."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NoReturn

from unspool.batch.rows import Row, row_from_fields
from unspool.errors import InputError

_BETWEEN_VALUES = re.compile(r"[\s,]*")
_NO_ROW = re.compile(r"\s*($|//|#|```)")
_ID = re.compile(r'"(?:custom_)?id"\s*:\s*("[^"\\]*"|-?\d{1,30}(?=\s*[,}]))')
_LARGEST_VALUE = 2**28
BLOCK = 2**16


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a JSON number")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


def read_json_rows(lines: Callable[[int], Iterator[str]], column: str, name: str) -> Iterator[Row]:
    """`lines(n)` reads the file anew, in pieces of at most n characters: an array is often one line of any length."""
    head = [text for _, text in islice(_with_rows(lines(BLOCK)), 2)]
    if head and _is_one_document(head, column):
        return _read_document(_with_rows(lines(BLOCK)), column, name)
    return (_read_line(number, *line, column) for number, line in enumerate(_with_rows(lines(-1)), 1))


def _with_rows(pieces: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Leave out blank lines and comments, and give each piece the number of its line."""
    line, starts_line, skipping = 0, True, False
    for piece in pieces:
        if starts_line:
            line, skipping = line + 1, bool(_NO_ROW.match(piece))
        if not skipping:
            yield line, piece
        starts_line = piece.endswith("\n")
        skipping = skipping and not piece.isspace()


def _is_one_document(head: list[str], column: str) -> bool:
    """Tell an array of rows from a first row that is a list of messages or of token ids."""
    first = head[0].strip()
    if first in ("{", "[") or re.fullmatch(r"\[\s*\]", first):
        return True
    is_chat = re.match(r'\[\s*\{\s*"(role|content)"', first) and not re.search(rf'"{re.escape(column)}"\s*:', first)
    if not first.startswith("[") or is_chat or re.match(r"\[\s*\d", first):
        return False
    return len(head) == 1 or not re.search(r"\]\s*\n", head[0])


def _read_line(number: int, line: int, text: str, column: str) -> Row:
    try:
        given = _DECODER.decode(text.strip().removesuffix(","))
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        return Row(number, line, _salvage_id(text, number), text.strip(), fault=f"not valid JSON ({reason})")
    return row_from_fields(number, line, given, column)


def _salvage_id(text: str, number: int) -> Any:
    try:
        return json.loads(match[1]) if (match := _ID.search(text)) else number
    except ValueError:
        return number


def _read_document(lines: Iterator[tuple[int, str]], column: str, name: str) -> Iterator[Row]:
    line, text = next(lines)
    in_array = text.lstrip().startswith("[")
    text, at, number = text.lstrip().removeprefix("["), 0, 0

    def read_more() -> bool:
        """At least double what is unread, so that a long value is not parsed once a line."""
        nonlocal text, at
        parts, size = [text[at:]], 0
        if len(parts[0]) > _LARGEST_VALUE:
            return False
        for _, more in lines:
            parts.append(more)
            if (size := size + len(more)) >= max(len(parts[0]), BLOCK):
                break
        text, at = "".join(parts), 0
        return size > 0

    while True:
        gap = _BETWEEN_VALUES.match(text, at)
        start = gap.end() if gap else at
        line, at = line + text.count("\n", at, start), start
        if at == len(text):
            if read_more():
                continue
            if in_array:
                raise InputError(f"{name} ends before its array does")
            return
        if in_array and text[at] == "]":
            in_array, at = False, at + 1
            continue
        try:
            given, end = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            if read_more():
                continue
            reason = getattr(error, "msg", error)
            raise InputError(f"{name}: row {number + 1}, near line {line}, is not valid JSON ({reason})") from error
        if end == len(text):  # A number may go on in the next piece.
            if read_more():
                continue
            end = len(text)
        number += 1
        yield row_from_fields(number, line, given, column)
        line, at = line + text.count("\n", at, end), end

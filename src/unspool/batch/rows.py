"""One row of a job: what it asks for, apart from how its file spelled it."""

import hashlib
import json
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from unspool.batch.columns import Columns
from unspool.errors import InputError
from unspool.json_values import is_nested_beyond, whole_as_int
from unspool.options import OTHER_NAMES, Options

CONSTRAINT_FIELDS = ("schema", "regex", "choice", "grammar")
_PYTHON_ONLY = {"constraint", "logits_processors", "context", "negative_context"}
_DEEPEST = 100
"""Far more would overflow the stack when a row is digested or written."""
FRAMING_FIELDS = ("system", "raw")
OPTION_FIELDS = {*(option.name for option in fields(Options)), *CONSTRAINT_FIELDS, *FRAMING_FIELDS} - _PYTHON_ONLY
_OTHER_SPELLINGS = OTHER_NAMES | {
    "max_completion_tokens": "max_tokens",
    "response_format": "schema",
    "json_schema": "schema",
    "constraint": "schema",
}


@dataclass(frozen=True)
class Row:
    number: int
    """Its place among the rows, from 1."""
    line: int
    id: Any
    prompt: Any = None
    options: dict[str, Any] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)
    """Fields that are only copied to the result."""
    url: str | None = None
    """Set in OpenAI's batch format, where `prompt` is the request's body."""
    fault: str | None = None
    """Why the row cannot run."""
    pieces: tuple[str, ...] = ()
    """Under a template, the prompt's parts: the template's own text and the cells, in turns."""

    def digest(self) -> str:
        """Independent of the file's encoding and layout. No fault goes in, as messages get reworded."""
        return digest([self.id, self.prompt, self.options, self.extra, self.url])


def digest(value: Any) -> str:
    # Keys keep their order, which is the order of a schema's properties in the output.
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()[:12]


def check_label_options(options: dict[str, Any]) -> None:
    if unused := options.keys() - {"system", "cache_salt"}:
        raise InputError(f"--label decodes nothing, so {min(unused)} does not apply")


def row_from_fields(number: int, line: int, given: Any, columns: Columns, *, is_table: bool = False) -> Row:
    """Read a JSON value, or a table's row as a mapping."""
    if is_nested_beyond(given, _DEEPEST):
        row_id = given.get("id", given.get("custom_id")) if isinstance(given, dict) else None
        reason = f"the row is nested more than {_DEEPEST} deep"
        return Row(number, line, row_id if isinstance(row_id, str | int) else number, fault=reason)
    column = columns.wanted[0]
    empty = f"the row's {column!r} is missing or empty"
    if columns.template is not None and len(columns.wanted) > 1:
        empty = "every column that the template names is missing or empty"
    if isinstance(given, str | list) and columns.template is None:
        return Row(number, line, number, given, fault=empty if _is_blank(given) else None)
    if not isinstance(given, dict):
        reason = "a row must be an object or, with no template, a string or a list"
        return Row(number, line, number, given, fault=reason)
    if not is_table and "url" in given and isinstance(given.get("body"), dict) and column not in given:
        fault = None if given.get("method", "POST") == "POST" else "the method must be POST"
        return Row(number, line, given.get("custom_id", number), given["body"], url=str(given["url"]), fault=fault)

    rest = {name: value for name, value in given.items() if value is not None}
    row_id = rest.pop("id" if "id" in rest else "custom_id", number)
    pieces: tuple[str, ...] = ()
    try:
        if columns.template is not None:
            if not is_table and not columns.are_in(given):
                raise columns.refusal("the row", given)
            pieces = tuple(columns.fill(given))
            prompt = "".join(pieces) if any(map(str.strip, pieces[1::2])) else ""
        else:
            chats = not is_table or (columns.takes_messages and isinstance(rest.get("messages"), list))
            prompt = _take_prompt(rest, [column, "messages"] if chats else [column])
        if is_table:
            options = {name: rest.pop(name) for name in columns.options if name in rest}
        else:
            options = _take_options(rest, columns)
    except InputError as error:
        return Row(number, line, row_id, given, fault=str(error))
    options = {name: whole_as_int(value) for name, value in sorted(options.items())}
    fault = empty if _is_blank(prompt) else None
    return Row(number, line, row_id, prompt, options, dict(sorted(rest.items())), fault=fault, pieces=pieces)


def _take_prompt(fields: dict[str, Any], names: list[str]) -> Any:
    prompts = [fields.pop(name) for name in names if name in fields]
    prompts = [prompt for prompt in prompts if not _is_blank(prompt)]
    if len(prompts) > 1:
        raise InputError(f"the row has both {names[0]!r} and 'messages'; remove or rename one")
    return prompts[0] if prompts else ""


def _take_options(fields: dict[str, Any], columns: Columns) -> dict[str, Any]:
    """Those at the top level of a JSON row, and those in its object `options`."""
    is_nested = isinstance(fields.get("options"), dict) and not columns.uses("options")
    nested = fields.pop("options") if is_nested else {}
    names = [name for name in fields if columns.may_be_option(name)]
    for name in [*nested, *names]:
        # A field that was meant as an option must not pass for the user's own data.
        if name not in OPTION_FIELDS and (meant := _meant_option(name)):
            raise InputError(f"unknown option {name!r}; did you mean {meant!r}?")
        if name not in OPTION_FIELDS and name in nested:
            raise InputError(f"unknown option {name!r}")
    options = {name: fields.pop(name) for name in names if name in OPTION_FIELDS}
    return options | {name: value for name, value in nested.items() if value is not None}


def _is_blank(prompt: Any) -> bool:
    """A table cannot tell such a prompt from a missing one, so no format does."""
    return isinstance(prompt, str) and not prompt.strip()


@lru_cache(256)
def _meant_option(name: str) -> str | None:
    # Near a short name such as "choice" or "tools" lie ordinary column names.
    long_names = [option for option in OPTION_FIELDS if "_" in option or option == "temperature"]
    return _OTHER_SPELLINGS.get(name) or next(iter(get_close_matches(name.lower(), long_names, 1, 0.88)), None)

"""One row of a job: what it asks for, apart from how its file spelled it."""

import hashlib
import json
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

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

    def digest(self) -> str:
        """Independent of the file's encoding and layout. No fault goes in, as messages get reworded."""
        return digest([self.id, self.prompt, self.options, self.extra, self.url])


def digest(value: Any) -> str:
    # Keys keep their order, which is the order of a schema's properties in the output.
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()[:12]


def row_from_fields(number: int, line: int, given: Any, column: str) -> Row:
    """Read a JSON value, or a table's row as a mapping."""
    if is_nested_beyond(given, _DEEPEST):
        row_id = given.get("id", given.get("custom_id")) if isinstance(given, dict) else None
        reason = f"the row is nested more than {_DEEPEST} deep"
        return Row(number, line, row_id if isinstance(row_id, str | int) else number, fault=reason)
    empty = f"the row's {column!r} is missing or empty"
    if isinstance(given, str | list):
        return Row(number, line, number, given, fault=empty if _is_blank(given) else None)
    if not isinstance(given, dict):
        return Row(number, line, number, given, fault="a row must be an object, a string or a list")
    if "url" in given and isinstance(given.get("body"), dict) and column not in given:
        fault = None if given.get("method", "POST") == "POST" else "the method must be POST"
        return Row(number, line, given.get("custom_id", number), given["body"], url=str(given["url"]), fault=fault)

    rest = {name: value for name, value in given.items() if value is not None}
    row_id = rest.pop("id" if "id" in rest else "custom_id", number)
    try:
        prompts = [rest.pop(name) for name in (column, "messages") if name in rest]
        prompts = [prompt for prompt in prompts if not _is_blank(prompt)] or prompts[:1]
        if not prompts:
            raise InputError(empty)
        if len(prompts) > 1:
            raise InputError(f"the row has both {column!r} and 'messages'; remove or rename one")
        nested = rest.pop("options") if isinstance(rest.get("options"), dict) else {}
        for name in nested:
            if name not in OPTION_FIELDS:
                _refuse_misspelling(name)
                raise InputError(f"unknown option {name!r}")
        options = {name: rest.pop(name) for name in list(rest) if name in OPTION_FIELDS}
        options |= {name: value for name, value in nested.items() if value is not None}
        for name in rest:
            _refuse_misspelling(name)
    except InputError as error:
        return Row(number, line, row_id, given, fault=str(error))
    options = {name: whole_as_int(value) for name, value in sorted(options.items())}
    fault = empty if _is_blank(prompts[0]) else None
    return Row(number, line, row_id, prompts[0], options, dict(sorted(rest.items())), fault=fault)


def _is_blank(prompt: Any) -> bool:
    """A table cannot tell such a prompt from a missing one, so no format does."""
    return isinstance(prompt, str) and not prompt.strip()


def _refuse_misspelling(name: str) -> None:
    """A field that was meant as an option must not pass for the user's own data."""
    if meant := _meant_option(name):
        raise InputError(f"unknown option {name!r}; did you mean {meant!r}?")


@lru_cache(256)
def _meant_option(name: str) -> str | None:
    # Near a short name such as "choice" or "tools" lie ordinary column names.
    long_names = [option for option in OPTION_FIELDS if "_" in option or option == "temperature"]
    return _OTHER_SPELLINGS.get(name) or next(iter(get_close_matches(name.lower(), long_names, 1, 0.88)), None)

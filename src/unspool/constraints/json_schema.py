"""JSON that follows a schema."""

import json
import os
import threading
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, get_origin

from cachetools import LRUCache, cached

from unspool.constraints.files import read_text
from unspool.constraints.matcher import TextConstraint
from unspool.constraints.patterns.characters import Dialects
from unspool.constraints.patterns.parse import SCHEMA_DIALECTS
from unspool.constraints.protocol import ConstraintState, Setup
from unspool.constraints.schema import outline
from unspool.errors import InputError, UnspoolError, warn
from unspool.json_values import CONTAINERS, levels

if TYPE_CHECKING:
    from unspool.constraints.schema.compiled import CompiledSchema

MAX_SCHEMA_BYTES = 2_000_000
MAX_SCHEMA_NESTING = 128
MAX_WHITESPACE = 256
_ROOMY_WHITESPACE = 24
_ROOMY_INDENT = 128
_WRAPPER_KEYS = frozenset({"name", "description", "strict", "schema"})


class JsonSchema(TextConstraint):
    """The output is JSON that validates against `schema`, and `value` holds it parsed.

    `schema` is a dict, JSON text, a file's path, or a pydantic model or other type that pydantic can describe; `value`
    is then an instance. The model chooses the layout. `whitespace` is its longest run of white space, where True means
    24, or one line break with its indentation; False fixes the separators as ", " and ": ".
    """

    _padded = True
    """Whether white space may stand around the value."""

    def __init__(self, schema: Any, whitespace: bool | int = True) -> None:
        if not isinstance(whitespace, int) or not 0 <= whitespace <= MAX_WHITESPACE:
            raise InputError(f"whitespace must be True, False or a count up to {MAX_WHITESPACE}, not {whitespace!r}")
        self.whitespace = _ROOMY_WHITESPACE if whitespace is True else int(whitespace)
        self._indent = _ROOMY_INDENT if whitespace is True else 0
        self._type = schema if isinstance(schema, type) or get_origin(schema) else None
        self._adapter = None
        dialects = SCHEMA_DIALECTS
        if self._type is not None:
            from unspool.constraints.schema.pydantic_types import describe

            self._adapter, schema, dialects = describe(schema)
        elif isinstance(schema, str) and schema.lstrip("\ufeff \t\r\n").startswith("{"):
            schema = parse_schema(schema, "the schema")
        elif isinstance(schema, str | os.PathLike):
            schema = parse_schema(read_text(schema, "schema"), f"the schema file {schema}")
        self._text = schema_text(_unwrapped(schema), "the schema")
        self._compiled = _compile(self._text, self.whitespace, self._indent, self._padded, dialects)
        if notes := self._compiled.notes:
            more = f"; and {len(notes) - 3} more" if len(notes) > 3 else ""
            warn(f"in this schema, {'; '.join(notes[:3])}{more}")

    @property
    def schema(self) -> Any:
        """A copy of the schema as plain data, for example to describe it in the prompt."""
        return json.loads(self._text)

    @cached_property
    def descriptions(self) -> tuple[str, ...]:
        return outline.descriptions(self._for_prompt())

    @cached_property
    def request(self) -> str:
        """Asks a model for a value of this schema."""
        return outline.request_for(self._for_prompt())

    def _for_prompt(self) -> Any:
        """For a pydantic type, its own schema. Ours has long patterns added, which would only distract a model."""
        return self.schema if self._adapter is None else self._adapter.json_schema()

    def __repr__(self) -> str:
        return f"JsonSchema({self._type or self._text})"

    def __reduce__(self) -> tuple[type[Self], tuple[Any, int]]:
        return type(self), (self._type or self.schema, bool(self._indent) or self.whitespace)

    def start(self, setup: Setup) -> ConstraintState:
        return self._compiled.start(setup)

    def _value(self, text: str, setup: Setup) -> Any:
        value = self._compiled.read_valid(text, setup)
        if self._adapter is None:
            return value
        try:
            return self._adapter.validate_json(json.dumps(value))
        except ValueError as error:
            raise UnspoolError(f"the output follows the JSON Schema, but pydantic rejects it: {error}") from error


@cached(LRUCache(1024, getsizeof=lambda compiled: compiled.cache_slots), lock=threading.Lock())
def _compile(text: str, whitespace: int, indent: int, padded: bool, dialects: Dialects) -> "CompiledSchema":
    from unspool.constraints.schema.compiled import CompiledSchema  # jsonschema is slow to import.
    from unspool.constraints.schema.lark import Layout

    return CompiledSchema(text, Layout(whitespace, indent, padded), dialects, None)


def _unwrapped(schema: Any) -> Any:
    """The schema within OpenAI's `response_format`, or within its `json_schema`, which people often pass whole."""
    if isinstance(schema, Mapping) and schema.get("type") == "json_schema":
        schema = schema.get("json_schema") or {key: value for key, value in schema.items() if key != "type"}
    is_wrapper = isinstance(schema, Mapping) and schema.keys() <= _WRAPPER_KEYS
    if not is_wrapper or not isinstance(schema.get("schema"), Mapping):
        return schema
    return with_description(schema["schema"], schema.get("description"))


def with_description(schema: Mapping[str, Any], description: str | None) -> dict[str, Any]:
    """A wrapper's description is meant for the model, as the schema's own is."""
    return {"description": description, **schema} if description else dict(schema)


def parse_schema(text: str, what: str) -> Any:
    """JSON text as a schema. The result is never a string, which `JsonSchema` would take for a path."""
    try:
        schema = json.loads(text.removeprefix("\ufeff"))
    except RecursionError:
        raise InputError(f"{what} exceeds the limit of {MAX_SCHEMA_NESTING} levels of nesting") from None
    except ValueError as error:
        raise InputError(f"{what} is not JSON: {error}") from None
    if not isinstance(schema, dict | bool):
        raise InputError(f"{what} must be a JSON object, not {type(schema).__name__}")
    return schema


def schema_text(schema: Any, what: str) -> str:
    """Check the size first: Python objects can share parts, so that a small one writes out as gigabytes."""
    if not isinstance(schema, Mapping | bool):
        raise InputError(f"a schema must be a dict, a file or a pydantic model, not {type(schema).__name__}")
    too_large = f"{what} exceeds the limit of {MAX_SCHEMA_BYTES:,} bytes"
    size = 0
    for depth, level in enumerate(levels([schema])):
        if depth > MAX_SCHEMA_NESTING:
            raise InputError(f"{what} exceeds the limit of {MAX_SCHEMA_NESTING} levels of nesting")
        size += sum(len(item) for item in level if isinstance(item, str))
        size += sum(4 * len(item) for item in level if isinstance(item, CONTAINERS))
        if size > MAX_SCHEMA_BYTES:
            raise InputError(too_large)
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, default=_plain)
        size = len(text.encode())
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} is not JSON: {error}") from None
    if size > MAX_SCHEMA_BYTES:
        raise InputError(too_large)
    return text


def _plain(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)

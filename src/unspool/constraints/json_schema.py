"""JSON that follows a schema."""

import json
import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self, get_origin

from unspool.constraints.cache import Recent
from unspool.constraints.files import read_text
from unspool.constraints.matcher import TextConstraint
from unspool.constraints.protocol import ConstraintState, Setup
from unspool.errors import InputError, UnspoolError, UnspoolWarning

if TYPE_CHECKING:
    from unspool.constraints.schema.compiled import CompiledSchema

MAX_SCHEMA_BYTES = 2_000_000
MAX_SCHEMA_NESTING = 128
MAX_WHITESPACE = 256
_ROOMY_WHITESPACE = 24

_compiled: Recent["CompiledSchema"] = Recent(32)


class JsonSchema(TextConstraint):
    """The output is JSON that validates against `schema`, and `value` holds it parsed.

    `schema` is a dict, JSON text, a file's path, or a pydantic model or other type that pydantic can describe; `value`
    is then an instance. Separators are ", " and ": " unless `whitespace` lets the model choose: a number is the
    longest run of white space, and True means 24.
    """

    def __init__(self, schema: Any, whitespace: bool | int = False) -> None:
        if not isinstance(whitespace, int) or not 0 <= whitespace <= MAX_WHITESPACE:
            raise InputError(f"whitespace must be True, False or a count up to {MAX_WHITESPACE}, not {whitespace!r}")
        self.whitespace = _ROOMY_WHITESPACE if whitespace is True else int(whitespace)
        self._type = schema if isinstance(schema, type) or get_origin(schema) else None
        self._adapter = None
        if self._type is not None:
            from unspool.constraints.schema.pydantic_types import describe

            self._adapter, schema = describe(schema)
        elif isinstance(schema, str) and schema.lstrip("\ufeff \t\r\n").startswith("{"):
            schema = parse_schema(schema, "the schema")
        elif isinstance(schema, str | os.PathLike):
            schema = parse_schema(read_text(schema, "schema"), f"the schema file {schema}")
        self._text = _serialise(schema)
        self._compiled = _compiled.get((self._text, self.whitespace), self._compile)
        self._lark = self._compiled.lark
        if notes := self._compiled.notes:
            more = f"; and {len(notes) - 3} more" if len(notes) > 3 else ""
            warnings.warn(f"in this schema, {'; '.join(notes[:3])}{more}", UnspoolWarning, stacklevel=2)

    @property
    def schema(self) -> Any:
        """A copy of the schema as plain data, for example to describe it in the prompt."""
        return json.loads(self._text)

    def __repr__(self) -> str:
        return f"JsonSchema({self._type or self._text})"

    def __reduce__(self) -> tuple[type[Self], tuple[Any, int]]:
        return type(self), (self._type or self.schema, self.whitespace)

    def start(self, setup: Setup) -> ConstraintState:
        from unspool.constraints.schema.compiled import JsonState

        return JsonState(self._compiled, setup)

    def _compile(self) -> "CompiledSchema":
        from unspool.constraints.schema.compiled import CompiledSchema

        try:
            return CompiledSchema(self.schema, self.whitespace)
        except (RecursionError, OverflowError) as error:
            raise InputError(f"the schema is too deep or its numbers too large to compile: {error}") from None

    def _value(self, text: str) -> Any:
        value = self._compiled.validated(text)
        if self._adapter is None:
            return value
        try:
            return self._adapter.validate_json(text)
        except ValueError as error:
            raise UnspoolError(f"the output follows the JSON Schema, but pydantic rejects it: {error}") from error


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


def _serialise(schema: Any) -> str:
    """Check the size first: Python objects can share parts, so that a small one writes out as gigabytes."""
    if not isinstance(schema, Mapping | bool):
        raise InputError(f"a schema must be a dict, a file or a pydantic model, not {type(schema).__name__}")
    too_large = InputError(f"the schema exceeds the limit of {MAX_SCHEMA_BYTES:,} bytes")
    layer, size = [schema], 0
    for _ in range(MAX_SCHEMA_NESTING + 1):
        inner: list[Any] = []
        for item in layer:
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, Mapping | list | tuple):
                size += 4 * len(item)
                inner += item.values() if isinstance(item, Mapping) else item
            if size > MAX_SCHEMA_BYTES:
                raise too_large
        if not (layer := inner):
            break
    else:
        raise InputError(f"the schema exceeds the limit of {MAX_SCHEMA_NESTING} levels of nesting")
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, default=_plain)
        if len(text.encode()) > MAX_SCHEMA_BYTES:
            raise too_large
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"the schema is not JSON: {error}") from None
    return text


def _plain(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)

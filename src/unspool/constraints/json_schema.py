"""JSON that follows a schema."""

import json
from typing import Any

from unspool.constraints.matcher import TextConstraint, check_lark
from unspool.errors import InputError


def parse_schema(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{what} is not JSON: {error}") from None


class JsonSchema(TextConstraint):
    def __init__(self, schema: Any, whitespace: bool | int = False) -> None:
        self._model = schema if hasattr(schema, "model_json_schema") else None
        self.schema = schema.model_json_schema() if self._model else schema
        options = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
        self._lark = "start: %json " + json.dumps({**self.schema, "x-guidance": options})
        check_lark(self._lark, "the schema")

    def _value(self, text: str) -> Any:
        return self._model.model_validate_json(text) if self._model else json.loads(text)

"""A schema as a short list of fields, for a prompt.

A small model that is shown JSON Schema itself tends to copy its descriptions into the values.
"""

import json
from collections.abc import Iterator
from typing import Any

from unspool.json_values import referenced

_COMBINATIONS = ("allOf", "anyOf", "oneOf")
_HOLDS_DATA = frozenset({"const", "enum", "default", "examples"})
_HOLDS_SCHEMAS_BY_NAME = frozenset({"properties", "patternProperties", "$defs", "definitions"})
_SHOWN_AS_THEY_ARE = (
    *("format", "pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems"),
)
_MOST_LINES = 2000


def descriptions(schema: Any) -> tuple[str, ...]:
    """What a schema says in words, which a mask cannot tell the model."""
    found, pending = [], [schema]
    for part in pending:
        if isinstance(part, list):
            pending += part
        for keyword, value in part.items() if isinstance(part, dict) else ():
            if keyword == "description" and isinstance(value, str) and value.strip():
                found.append(value)
            elif keyword in _HOLDS_SCHEMAS_BY_NAME and isinstance(value, dict):
                pending += value.values()
            elif keyword not in _HOLDS_DATA:
                pending.append(value)
    return tuple(found)


def request_for(schema: Any) -> str:
    """Asks for JSON of this schema. One that a list of fields would not do justice to is shown as it is."""
    writer = _FieldLister(schema)
    parts = writer.parts(schema, [])
    writer.list_fields(parts, "", [])
    is_list = any(part.get("type") == "array" for part in parts)
    lines = [f"Answer in JSON with {'a list of objects that have ' * is_list}these fields:", *writer.lines]
    outline = "\n".join([*_notes(parts), *lines])
    if 0 < len(writer.lines) < _MOST_LINES and all(text in outline for text in descriptions(schema)):
        return outline
    return "Answer in JSON that follows this schema:\n" + json.dumps(schema, ensure_ascii=False)


class _FieldLister:
    def __init__(self, root: Any) -> None:
        self._root = root
        self.lines: list[str] = []

    def parts(self, schema: Any, found: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The subschemas that speak of one value, or of its items. Each comes once, whatever refers to it."""
        if isinstance(schema, dict) and not any(schema is part for part in found):
            found.append(schema)
            options = (
                option for name in _COMBINATIONS if isinstance(schema.get(name), list) for option in schema[name]
            )
            for inner in (referenced(self._root, schema.get("$ref")), *options, schema.get("items")):
                self.parts(inner, found)
        return found

    def list_fields(self, parts: list[dict[str, Any]], indent: str, enclosing: list[dict[str, Any]]) -> None:
        required = [name for part in parts if isinstance(part.get("required"), list) for name in part["required"]]
        for part in parts:
            if not isinstance(part.get("properties"), dict) or any(part is outer for outer in enclosing):
                continue
            for name, field in part["properties"].items():
                if len(self.lines) >= _MOST_LINES:
                    return
                own = self.parts(field, [])
                facts = [*_kinds(own), *(["optional"] if name not in required else [])]
                notes = "".join(f" ({note})" for note in _notes(own))
                self.lines.append(f"{indent}- {name}: {', '.join(facts) or 'any value'}{notes}")
                self.list_fields(own, indent + "  ", [*enclosing, part])


def _kinds(parts: list[dict[str, Any]]) -> Iterator[str]:
    phrase = ""
    for part in parts:
        values = [part["const"]] if "const" in part else part.get("enum")
        types = part.get("type", [])
        words = [json.dumps(each, ensure_ascii=False) for each in values] if isinstance(values, list) else types
        for word in [words] if isinstance(words, str) else words:
            phrase += (" of " if phrase.endswith("array") and word != "null" else " or " * bool(phrase)) + str(word)
    if phrase:
        yield phrase
    yield from (f"{keyword} {part[keyword]}" for part in parts for keyword in _SHOWN_AS_THEY_ARE if keyword in part)
    if any(part.get("x-quote") for part in parts):
        yield "quoted word for word"


def _notes(parts: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(part["description"] for part in parts if isinstance(part.get("description"), str)))

"""The tools as a template is to show them. Calls are held to the schemas that were given, whatever is shown."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from unspool.conversation.tools import Tool
from unspool.json_values import levels
from unspool.text.chat import ChatTemplate
from unspool.text.messages import to_json_text

Schema = dict[str, Any]

_INDIRECT = frozenset({"$ref", "anyOf", "oneOf", "allOf", "const"})
_MOST_REFERENCES = 200
"""In one tool. A few references that each hold the next twice would otherwise write out as gigabytes."""
_MOST_DEPTH = 24


def definitions(tools: Sequence[Tool], template: ChatTemplate) -> list[dict[str, Any]]:
    """Each tool as it was given, unless the template would fail on it or leave out its fields and choices."""
    return [_as_tool(_shown(tool.text, template)) for tool in tools]


def _as_tool(function: Schema) -> dict[str, Any]:
    return {"type": "function", "function": function}


@lru_cache(maxsize=2048)
def _shown(text: str, template: ChatTemplate) -> Schema:
    function: Schema = json.loads(text)
    show = template.capabilities.show_tool
    if _is_indirect(function.get("parameters")) and not template.capabilities.follows_references:
        return _written_out(function, template)
    mended = _mended(function)
    return function if function == mended or show(function) else mended


def _written_out(function: Schema, template: ChatTemplate) -> Schema:
    given = function["parameters"]
    parameters = _Inliner(given).inline(given)
    mended = _mended(function | {"parameters": parameters})
    # A template has no syntax for some plain schemas either, such as a list of large objects.
    for name, schema in mended["parameters"]["properties"].items():
        if not _is_indirect(_properties(given).get(name, given)):
            continue
        alone = {"type": "object", "properties": {name: schema}}
        shown = template.capabilities.show_tool({"name": mended["name"], "description": "", "parameters": alone})
        if not all(word in shown for word in _words(schema)):
            plain = {key: value for key, value in parameters["properties"][name].items() if key != "description"}
            schema["description"] = f"{schema['description']} JSON Schema: {to_json_text(plain)}".lstrip()
    return mended


class _Inliner:
    """Rewrites a schema with only `type`, `properties`, `items`, `enum` and `nullable` for its structure."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._references_left = _MOST_REFERENCES

    def inline(self, schema: Any, within: tuple[str, ...] = (), depth: int = 0) -> Schema:
        if not isinstance(schema, dict) or depth > _MOST_DEPTH:
            return {}
        plain = {key: value for key, value in schema.items() if key not in {*_INDIRECT, "$defs", "definitions"}}
        if isinstance(properties := schema.get("properties"), dict):
            plain["properties"] = {name: self.inline(each, within, depth + 1) for name, each in properties.items()}
        if isinstance(schema.get("items"), dict):
            plain["items"] = self.inline(schema["items"], within, depth + 1)
        if "const" in schema:
            plain["enum"] = [schema["const"]]
        if _listed(plain, "enum") and all(isinstance(value, str) for value in plain["enum"]):
            plain.setdefault("type", "string")

        parts = [self.inline(each, within, depth + 1) for each in _listed(schema, "allOf")]
        if isinstance(reference := schema.get("$ref"), str):
            parts.append(self._followed(reference, within, depth))
        if options := _listed(schema, "anyOf") + _listed(schema, "oneOf"):
            parts.append(_union([self.inline(each, within, depth + 1) for each in options]))
        return _intersection([*parts, plain])

    def _followed(self, reference: str, within: tuple[str, ...], depth: int) -> Schema:
        self._references_left -= 1
        if reference in within or self._references_left < 0:
            return {"type": "object", "description": f"Another {reference.rpartition('/')[2]}."}
        target: Any = self._root
        for step in reference.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, dict) else None
        return self.inline(target, (*within, reference), depth + 1)


def _union(options: list[Schema]) -> Schema:
    values = [option for option in options if option.get("type") != "null"]
    union: Schema = {"nullable": True} if len(values) < len(options) else {}
    if len(values) == 1:
        return values[0] | union
    types = list(dict.fromkeys(option["type"] for option in values if isinstance(option.get("type"), str)))
    if types:
        union["type"] = types[0] if len(types) == 1 else types
    if values and all(_listed(option, "enum") for option in values):
        union["enum"] = [value for option in values for value in option["enum"]]
    elif any(option.keys() & {"enum", "properties", "items"} for option in values):
        union["description"] = "One of: " + " or ".join(map(to_json_text, values))
    if types == ["object"]:
        union["properties"] = _intersection(values).get("properties", {})
        for name in union["properties"]:  # Such as the field that tells the options apart.
            versions = [option["properties"][name] for option in values if name in _properties(option)]
            if len(versions) > 1 and all(_listed(version, "enum") for version in versions):
                union["properties"][name] = _union(versions)
    return union


def _intersection(parts: list[Schema]) -> Schema:
    """Later parts win, so that what stands beside a reference is shown before what it refers to."""
    whole = {key: value for part in parts for key, value in part.items()}
    if "properties" in whole:
        whole["properties"] = {name: each for part in parts for name, each in _properties(part).items()}
    if "required" in whole:
        whole["required"] = list(dict.fromkeys(str(name) for part in parts for name in _listed(part, "required")))
    texts = [part["description"] for part in reversed(parts) if isinstance(part.get("description"), str)]
    return whole | {"description": " ".join(dict.fromkeys(texts))} if texts else whole


def _words(schema: Schema) -> list[str]:
    """The names of its fields and its choices, at any depth."""
    words = [value if isinstance(value, str) else json.dumps(value) for value in _listed(schema, "enum")]
    for name, each in _properties(schema).items():
        words += [name, *_words(each)]
    return words + _words(schema["items"]) if isinstance(schema.get("items"), dict) else words


def _is_indirect(parameters: Any) -> bool:
    items = (item for level in levels([parameters]) for item in level)
    return any(isinstance(item, dict) and not _INDIRECT.isdisjoint(item) for item in items)


def _listed(schema: Schema, keyword: str) -> list[Any]:
    return schema[keyword] if isinstance(schema.get(keyword), list) else []


def _properties(schema: Schema) -> Schema:
    return schema["properties"] if isinstance(schema.get("properties"), dict) else {}


def _mended(function: Mapping[str, Any]) -> Schema:
    """Templates add descriptions and some defaults to their own text, which fails unless those are strings."""
    parameters = dict(function.get("parameters", {"type": "object"}))
    parameters["properties"] = {name: _mended_property(schema) for name, schema in _properties(parameters).items()}
    return {**function, "description": function.get("description", ""), "parameters": parameters}


def _mended_property(schema: Any) -> Any:
    if not isinstance(schema, Mapping):
        return schema
    mended = {**schema, "description": schema.get("description") or ""}
    if schema.keys() & {"enum", "oneOf"} and not isinstance(schema.get("default", ""), str):
        mended["default"] = to_json_text(schema["default"])
    return mended

"""The tools as a template is to show them. Calls are held to the schemas that were given, whatever is shown."""

import json
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from cachetools import LRUCache, cached

from unspool.conversation.tools import Tool
from unspool.errors import stop_if_abandoned
from unspool.json_values import levels, referenced
from unspool.text.chat import ChatTemplate
from unspool.text.messages import to_json_text

Schema = dict[str, Any]

_INDIRECT = frozenset({"$ref", "anyOf", "oneOf", "allOf", "const"})
_MOST_GROWTH = 4
"""References are followed until their targets have this many times the schema's size. They can double at each level."""
_MOST_DEPTH = 24
_CACHED_CHARACTERS = 2**23
_SHOWN = LRUCache[Any, Schema](_CACHED_CHARACTERS, getsizeof=lambda function: len(json.dumps(function)))


def definitions(tools: Sequence[Tool], template: ChatTemplate) -> list[dict[str, Any]]:
    """Each tool as it was given, unless the template would fail on it or leave out its fields and choices."""
    return [{"type": "function", "function": _shown(template, tool.text)} for tool in tools]


@cached(_SHOWN, key=lambda template, text: (*template.sources.items(), text), lock=threading.Lock())
def _shown(template: ChatTemplate, text: str) -> Schema:
    stop_if_abandoned()
    function: Schema = json.loads(text)
    if _is_indirect(function.get("parameters")) and not template.capabilities.follows_references:
        return _written_out(function, template)
    mended = _mended(function)
    return function if function == mended or template.capabilities.show_tool(function) else mended


def _written_out(function: Schema, template: ChatTemplate) -> Schema:
    given = function["parameters"]
    inliner = _Inliner(given)
    mended = _mended(function | {"parameters": inliner.inline(given)})
    # A template has no syntax for some plain schemas either, such as a map or a list of large objects.
    for name, schema in mended["parameters"]["properties"].items():
        parts = inliner.parts[name]
        if not any(_INDIRECT & part.keys() for part in parts):
            continue
        alone = {"type": "object", "properties": {name: schema}}
        shown = template.capabilities.show_tool({"name": mended["name"], "description": "", "parameters": alone})
        if not all(word in shown for part in parts for word in _words(part)):
            schema["description"] = f"{schema['description']} {inliner.as_text(name)}".lstrip()
    return mended


class _Inliner:
    """Rewrites a schema with only `type`, `properties`, `items`, `enum` and `nullable` for its structure."""

    def __init__(self, root: Schema) -> None:
        self.parts: dict[str, list[Schema]] = defaultdict(list)
        """For each parameter, the given schemas that it is made of, its own first."""
        self._root = root
        self._name = ""
        self._characters_left = _MOST_GROWTH * len(json.dumps(root))
        self._written: set[str] = set()

    def inline(self, schema: Any, within: tuple[str, ...] = (), depth: int = 0) -> Schema:
        """At `depth` 0, the schema describes the arguments as a whole."""
        if not isinstance(schema, dict) or depth + len(within) > _MOST_DEPTH:
            return {}
        if depth:
            self.parts[self._name].append(schema)
        plain = {key: value for key, value in schema.items() if key not in {*_INDIRECT, "$defs", "definitions"}}
        for keyword in ("properties", "patternProperties"):
            if isinstance(schema.get(keyword), dict):
                plain[keyword] = {}
                for name, each in schema[keyword].items():
                    self._name = self._name if depth else name
                    plain[keyword][name] = self.inline(each, within, depth + 1)
        for keyword in ("items", "prefixItems", "additionalProperties"):
            if isinstance(schema.get(keyword), dict):
                plain[keyword] = self.inline(schema[keyword], within, depth + 1)
            elif listed := _listed(schema, keyword):
                plain[keyword] = [self.inline(each, within, depth + 1) for each in listed]
        if "const" in schema:
            plain["enum"] = [schema["const"]]
        if _listed(plain, "enum") and all(isinstance(value, str) for value in plain["enum"]):
            plain.setdefault("type", "string")

        parts = [self.inline(each, (*within, ""), depth) for each in _listed(schema, "allOf")]
        if isinstance(reference := schema.get("$ref"), str):
            parts.append(self._followed(reference, within, depth))
        if options := _listed(schema, "anyOf") + _listed(schema, "oneOf"):
            parts.append(_union([self.inline(each, (*within, ""), depth) for each in options]))
        return _intersection([*parts, plain])

    def as_text(self, name: str) -> str:
        """A parameter's own schema, and the definitions that it needs, unless an earlier text has them."""
        parts = self.parts[name]
        texts = ["JSON Schema: " + to_json_text({key: each for key, each in parts[0].items() if key != "description"})]
        for reference in (part.get("$ref") for part in parts):
            if isinstance(reference, str) and reference not in self._written and reference != "#":
                self._written.add(reference)
                texts.append(f"{reference} is {to_json_text(referenced(self._root, reference))}")
        return "; ".join(texts)

    def _followed(self, reference: str, within: tuple[str, ...], depth: int) -> Schema:
        """A definition is written out at most twice in one parameter."""
        target = referenced(self._root, reference)
        uses = sum(part is target for part in self.parts[self._name]) if self._characters_left > 0 else 2
        if reference in within or uses >= 2:
            return {"type": "object", "description": f"Another {reference.rpartition('/')[2]}."}
        self._characters_left -= len(json.dumps(target))
        return self.inline(target, (*within, reference), depth)


def _union(options: list[Schema]) -> Schema:
    """One schema with the fields and choices of all the options."""
    values = [option for option in options if option.get("type") != "null"]
    union: Schema = {"nullable": True} if len(values) < len(options) else {}
    if len(values) == 1:
        return values[0] | union
    types = list(dict.fromkeys(option["type"] for option in values if isinstance(option.get("type"), str)))
    if types:
        union["type"] = types[0] if len(types) == 1 else types
    if values and all(_listed(option, "enum") for option in values):
        union["enum"] = [value for option in values for value in option["enum"]]
    if types == ["object"]:
        versions = defaultdict(list)
        for option in values:
            for name, each in _properties(option).items():
                versions[name].append(each)
        union["properties"] = {name: _union(each) for name, each in versions.items()}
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
    """The names of its own fields and choices."""
    choices = _listed(schema, "enum") + ([schema["const"]] if "const" in schema else [])
    return [*_properties(schema), *(value if isinstance(value, str) else json.dumps(value) for value in choices)]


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

"""Reads `tools` and `tool_choice`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from unspool.errors import InputError
from unspool.text.messages import function_of

MOST_TOOLS = 128
NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_MAY_ADD_PROPERTIES = frozenset(
    {"additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties", "$ref", "if"}
    | {"propertyNames", "const", "enum", "not"}
    | {"allOf", "anyOf", "oneOf", "dependencies", "dependentSchemas", "dependentRequired"}
)


@dataclass(frozen=True)
class Tool:
    name: str
    function: dict[str, Any]
    """The definition as it was given."""
    schema: dict[str, Any]
    """What the arguments are held to."""


@dataclass(frozen=True)
class Offer:
    shown: tuple[Tool, ...]
    """The tools in the prompt. It stays the same when `tool_choice` narrows them, which keeps the prefix cache."""
    callable: tuple[Tool, ...]
    required: bool = False
    parallel: bool = True

    @property
    def definitions(self) -> list[dict[str, Any]]:
        return [{"type": "function", "function": tool.function} for tool in self.shown]


def read_offer(tools: Any, tool_choice: Any) -> Offer:
    shown = _read_tools(tools)
    choice = tool_choice if isinstance(tool_choice, Mapping) else {"type": tool_choice or "auto"}
    kind, parallel = choice.get("type"), bool(choice.get("parallel", True))
    if kind == "none" or (kind == "auto" and not shown):
        return Offer((), ())
    if not shown:
        raise InputError("tool_choice needs tools")
    if kind in ("auto", "required"):
        return Offer(shown, shown, kind == "required", parallel)
    if kind == "function":
        return Offer(shown, _named(shown, [choice]), required=True, parallel=False)
    if kind == "allowed_tools":
        allowed = choice.get("allowed_tools")
        if isinstance(allowed, Mapping) and allowed.get("mode") in ("auto", "required"):
            return Offer(shown, _named(shown, allowed.get("tools")), allowed["mode"] == "required", parallel)
        raise InputError('tool_choice.allowed_tools needs "tools" and a "mode" of "auto" or "required"')
    raise InputError('tool_choice must be "none", "auto", "required", a function or allowed_tools')


def _read_tools(tools: Any) -> tuple[Tool, ...]:
    if tools is None:
        return ()
    if not isinstance(tools, list | tuple):
        raise InputError("tools must be a list")
    if len(tools) > MOST_TOOLS:
        raise InputError(f"there are {len(tools)} tools; the limit is {MOST_TOOLS}")
    found: dict[str, Tool] = {}
    for position, item in enumerate(tools):
        function = function_of(item, f"tools[{position}]")
        if not NAME.fullmatch(name := function["name"]):
            raise InputError(f"the name of tools[{position}] must be 1 to 64 letters, digits or any of _ . -")
        if name in found:
            raise InputError(f"two tools are named {name}")
        if unknown := function.keys() - {"name", "description", "parameters", "strict"}:
            raise InputError(f"the tool {name} has the unknown key {min(map(str, unknown))}")
        if not isinstance(function.get("description", ""), str):
            raise InputError(f"the description of the tool {name} must be a string")
        function = _without_empty_lists(function)
        found[name] = Tool(name, function, _schema(name, function.get("parameters", {})))
    return tuple(found.values())


def _without_empty_lists(function: dict[str, Any]) -> dict[str, Any]:
    """PHP writes an empty map as [], on which templates fail."""
    parameters = function.get("parameters")
    if parameters == []:
        return function | {"parameters": {}}
    if isinstance(parameters, Mapping) and parameters.get("properties") == []:
        return function | {"parameters": {**parameters, "properties": {}}}
    return function


def _schema(name: str, parameters: Any) -> dict[str, Any]:
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise InputError(f'the parameters of the tool {name} must be a JSON Schema of type "object"')
    schema = {**parameters, "type": "object"}
    declared, required = schema.get("properties"), schema.get("required", [])
    if declared is None:  # A tool that declares no parameters takes none.
        declared = {}
    if not isinstance(declared, Mapping) or not isinstance(required, list) or schema.keys() & _MAY_ADD_PROPERTIES:
        return schema
    # JSON Schema admits undeclared keys by default, but a function called with one fails.
    closed = all(isinstance(key, str) and key in declared for key in required)
    return schema | {"additionalProperties": False} if closed else schema


def _named(tools: tuple[Tool, ...], choices: Any) -> tuple[Tool, ...]:
    if not isinstance(choices, list | tuple) or not choices:
        raise InputError("tool_choice must name at least one tool")
    names = {function_of(choice, "a tool in tool_choice")["name"] for choice in choices}
    if missing := names - {tool.name for tool in tools}:
        raise InputError(f"tool_choice names {min(missing)!r}, which is not among the tools")
    return tuple(tool for tool in tools if tool.name in names)

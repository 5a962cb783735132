"""A request's `tools` and `tool_choice`: read, checked and compiled for its dialect."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from unspool.constraints.json_schema import MAX_SCHEMA_NESTING, JsonSchema
from unspool.constraints.matcher import TextState
from unspool.constraints.protocol import Setup
from unspool.conversation.alphabet import Alphabet
from unspool.conversation.calls import CallRules, Calls
from unspool.conversation.dialect import CallFormat, Json, Keyed
from unspool.conversation.syntax import call_syntax
from unspool.conversation.transducer import Reading, Transducer, Written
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
class ToolChoice:
    shown: tuple[Tool, ...]
    """The tools in the prompt. It stays the same when `tool_choice` narrows them, which keeps the prefix cache."""
    callable: tuple[Tool, ...]
    required: bool = False
    parallel: bool = True


class _Arguments(JsonSchema):
    _padded = False  # What stands around the arguments belongs to the call's own syntax.


class Toolset:
    """The tools that may be called, each with its compiled schema."""

    def __init__(self, choice: ToolChoice, form: CallFormat) -> None:
        self.required = choice.required
        self._form = form if choice.parallel else replace(form, between=None)
        whitespace = isinstance(form.arguments, Json)  # Other notations are translated into JSON of the fixed layout.
        sorts_keys = isinstance(form.arguments, Keyed) and form.arguments.sorts_keys
        self._schemas: dict[str, JsonSchema] = {}
        for tool in choice.callable:
            with _blaming(tool.name):
                self._schemas[tool.name] = _Arguments(_sorted(tool.schema) if sorts_keys else tool.schema, whitespace)

    def start(self, alphabet: Alphabet, setup: Setup, spaces: Sequence[str]) -> Calls:
        """The state before the first call, which one of `spaces` may precede."""
        # Every schema starts here, so that a faulty one is refused at once and the loop compiles nothing.
        starts: dict[str, TextState] = {}
        shortest: dict[str, bytes] = {}
        for tool, schema in self._schemas.items():
            with _blaming(tool):
                state = schema.start(replace(setup, prefix=()))
                assert isinstance(state, TextState)
                if (tokens := state.finish()) is None:
                    raise InputError("found no arguments that satisfy them")
            starts[tool], shortest[tool] = state, alphabet.vocabulary.join(tokens)

        form = self._form
        by_cost = sorted(shortest, key=lambda tool: len(tool) + len(shortest[tool]))
        rules = CallRules(
            alphabet,
            Transducer(starts, shortest),
            alphabet.encode(form.marker),
            after_json=(alphabet.encode(form.closing), alphabet.encode(form.between or "")),
            content_follows=form.content_follows,
        )
        return Calls(rules, [Reading(call_syntax(form, alphabet, tuple(by_cost), tuple(spaces)), Written())])

    def value(self, calls: Sequence[tuple[str, bytes]], setup: Setup) -> list[dict[str, Any]]:
        """The validator has the last word, as for any schema."""
        return [{"name": tool, "arguments": self._schemas[tool]._value(json.decode(), setup)} for tool, json in calls]


def read_tool_choice(tools: Any, tool_choice: Any) -> ToolChoice:
    shown = _read_tools(tools)
    choice = tool_choice if isinstance(tool_choice, Mapping) else {"type": tool_choice or "auto"}
    kind, parallel = choice.get("type"), bool(choice.get("parallel", True))
    if kind == "none" or (kind == "auto" and not shown):
        return ToolChoice((), ())
    if not shown:
        raise InputError("tool_choice needs tools")
    if kind in ("auto", "required"):
        return ToolChoice(shown, shown, kind == "required", parallel)
    if kind == "function":
        return ToolChoice(shown, _named(shown, [choice]), required=True, parallel=False)
    if kind == "allowed_tools":
        allowed = choice.get("allowed_tools")
        if isinstance(allowed, Mapping) and allowed.get("mode") in ("auto", "required"):
            return ToolChoice(shown, _named(shown, allowed.get("tools")), allowed["mode"] == "required", parallel)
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


@contextmanager
def _blaming(tool: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"the parameters of the tool {tool}: {error}") from None


def _sorted(schema: Any, depth: int = 0) -> Any:
    """Required keys are written in the schema's order, so that must be the order in which the model has learnt them."""
    if depth > MAX_SCHEMA_NESTING:  # Compiling it will refuse the schema.
        return schema
    if isinstance(schema, list):
        return [_sorted(item, depth + 1) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    return {key: _sorted(schema[key], depth + 1) for key in sorted(schema, key=lambda key: str(key).lower())}

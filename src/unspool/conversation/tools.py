"""A request's `tools` and `tool_choice`: read, checked and compiled for its dialect."""

import json
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

from cachetools import LRUCache, cached

from unspool.constraints.json_schema import JsonSchema, schema_text
from unspool.constraints.matcher import TextState
from unspool.constraints.protocol import Setup
from unspool.conversation.alphabet import Alphabet
from unspool.conversation.calls import CallRules, Calls
from unspool.conversation.custom_tools import InputState, read_custom_tool
from unspool.conversation.dialect import GAP, CallFormat, Json, Keyed
from unspool.conversation.syntax import call_syntax
from unspool.conversation.transducer import ArgumentsState, Reading, Transducer, Written
from unspool.errors import InputError, stop_if_abandoned
from unspool.text.messages import function_of

MOST_TOOLS = 1024
NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_CHARACTERS_A_SLOT = 2000
_KNOWN_KEYS = frozenset({"name", "description", "strict", "return", "returns", "response"})
_MAY_ADD_PROPERTIES = frozenset(
    {"additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties", "$ref", "if"}
    | {"propertyNames", "const", "enum", "not"}
    | {"allOf", "anyOf", "oneOf", "dependencies", "dependentSchemas", "dependentRequired"}
)


@dataclass(frozen=True)
class Tool:
    name: str
    text: str
    """The function as it was given, in JSON."""
    grammar: tuple[str, str] | None = None
    """For a custom tool: the syntax and the text of its input's grammar."""


@dataclass(frozen=True)
class ToolChoice:
    shown: tuple[Tool, ...]
    """The tools in the prompt. It stays the same when `tool_choice` narrows them, which keeps the prefix cache."""
    callable: tuple[Tool, ...]
    required: bool = False
    parallel: bool = True


class _Arguments(JsonSchema):
    _padded = False  # What stands around the arguments belongs to the call's own syntax.


class _Started(NamedTuple):
    """A tool's arguments before their first token. Requests share the state, so each works on a copy."""

    schema: JsonSchema
    state: ArgumentsState
    shortest: bytes
    cache_slots: int

    def value(self, text: bytes, setup: Setup) -> Any:
        arguments = self.schema._value(text.decode(), setup)
        if isinstance(self.state, InputState):
            self.state.validate(arguments["input"])
        return arguments


class Toolset:
    """The tools that one request may call."""

    def __init__(self, choice: ToolChoice, form: CallFormat) -> None:
        self.required = choice.required
        self._tools = {tool.name: tool for tool in choice.callable}
        self._form = form if choice.parallel else form.single()
        self._arguments: dict[str, _Started] = {}

    def start(self, alphabet: Alphabet, setup: Setup, spaces: Sequence[str]) -> Calls:
        """The state before the first call, which one of `spaces` may precede."""
        # Every schema starts here, so that a faulty one is refused at once and the loop compiles nothing.
        started = {name: self._started(tool, alphabet, setup) for name, tool in self._tools.items()}
        self._arguments = started
        shortest = {name: each.shortest for name, each in started.items()}
        by_cost = sorted(shortest, key=lambda tool: len(tool) + len(shortest[tool]))

        form = self._form
        seams = [seam for each in (form, *form.variants) for seam in (each.closing, each.between or "")]
        rules = CallRules(
            alphabet,
            Transducer(cache(lambda name: started[name].state.copy()), shortest),
            markers=[alphabet.encode(marker) for marker in (form.marker, *form.other_markers) if marker],
            draft_markers=[alphabet.encode(marker) for marker in form.draft_markers],
            needs_marker=bool(form.marker),
            after_json=tuple({alphabet.encode(seam.replace(GAP, "")) for seam in seams}),
            content_follows=form.content_follows,
        )
        syntax = call_syntax(alphabet, form, tuple(by_cost), tuple(spaces), setup.looks_ahead)
        return Calls(rules, [Reading(syntax, Written())])

    def value(self, calls: Sequence[tuple[str, bytes]], setup: Setup) -> list[dict[str, Any]]:
        """The validator has the last word, as for any schema."""
        return [{"name": tool, "arguments": self._arguments[tool].value(text, setup)} for tool, text in calls]

    def _started(self, tool: Tool, alphabet: Alphabet, setup: Setup) -> _Started:
        stop_if_abandoned()
        # Only a quote depends on the prompt. Without that, a tool starts alike in every request.
        is_shared = '"x-quote"' not in tool.text
        start = _shared_starts(alphabet) if is_shared else _start
        setup = replace(setup, prefix=(), prompt=(), budget=0, source=None if is_shared else setup.source)
        try:
            return start(tool, self._form.arguments, setup)
        except InputError as error:
            raise InputError(f"the parameters of the tool {tool.name}: {error}") from None


@lru_cache(maxsize=4)
def _shared_starts(alphabet: Alphabet) -> Callable[[Tool, Json | Keyed, Setup], _Started]:
    """A cache for each vocabulary, so that few of those are kept alive. It holds all the tools of one request."""
    slots = LRUCache[Any, _Started](4 * MOST_TOOLS, getsizeof=lambda started: started.cache_slots)
    return cached(slots, lock=threading.Lock())(_start)


def _start(tool: Tool, notation: Json | Keyed, setup: Setup) -> _Started:
    sorts_keys = isinstance(notation, Keyed) and notation.sorts_keys
    whitespace = isinstance(notation, Json)  # Other notations are translated into JSON of the fixed layout.
    parameters = _schema(json.loads(tool.text).get("parameters", {}))
    schema = _Arguments(_sorted(parameters) if sorts_keys else parameters, whitespace)
    state = schema.start(setup)
    assert isinstance(state, TextState)
    if tool.grammar is not None:
        state = InputState(state, *tool.grammar)
    if (tokens := state.shortest_completion(setup, 0, ())) is None:
        raise InputError("found no arguments that satisfy them")
    return _Started(schema, state, state.vocabulary.join(tokens), 2 + len(tool.text) // _CHARACTERS_A_SLOT)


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
    if kind in ("function", "custom"):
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
        tool = _read_tool(item, f"tools[{position}]")
        if found.setdefault(tool.name, tool) is not tool:
            raise InputError(f"two tools are named {tool.name}")
    return tuple(found.values())


def _read_tool(item: Any, where: str) -> Tool:
    is_custom = isinstance(item, Mapping) and item.get("type") == "custom"
    function, grammar = read_custom_tool(item.get("custom"), where) if is_custom else (function_of(item, where), None)
    if not NAME.fullmatch(name := function["name"]):
        raise InputError(f"the name of {where} must be 1 to 128 letters, digits or any of _ . -")
    # Other keys reach the template. Without parameters, one is more likely to be those under a wrong name.
    if "parameters" not in function and (unknown := function.keys() - _KNOWN_KEYS):
        raise InputError(f"the tool {name} has the unknown key {min(map(str, unknown))}, and no parameters")
    if not isinstance(function.get("description", ""), str):
        raise InputError(f"the description of the tool {name} must be a string")
    function = _without_empty_lists(function)
    parameters = function.get("parameters", {})
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise InputError(f'the parameters of the tool {name} must be a JSON Schema of type "object"')
    return Tool(name, schema_text(function, f"the tool {name}"), grammar)


def _without_empty_lists(function: dict[str, Any]) -> dict[str, Any]:
    """PHP writes an empty map as [], on which templates fail."""
    parameters = function.get("parameters")
    if parameters == []:
        return function | {"parameters": {}}
    if isinstance(parameters, Mapping) and parameters.get("properties") == []:
        return function | {"parameters": {**parameters, "properties": {}}}
    return function


def _schema(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """What the arguments are held to."""
    schema = {**parameters, "type": "object"}
    declared = schema.get("properties") or {}  # A tool that declares no parameters takes none.
    required = schema.get("required", [])
    if not isinstance(declared, Mapping) or not isinstance(required, list) or schema.keys() & _MAY_ADD_PROPERTIES:
        return schema
    # JSON Schema admits undeclared keys by default, but a function called with one fails.
    closed = all(isinstance(key, str) and key in declared for key in required)
    return schema | {"additionalProperties": False} if closed else schema


def _named(tools: tuple[Tool, ...], choices: Any) -> tuple[Tool, ...]:
    if not isinstance(choices, list | tuple) or not choices:
        raise InputError("tool_choice must name at least one tool")
    names = {_name_of(choice) for choice in choices}
    if missing := names - {tool.name for tool in tools}:
        raise InputError(f"tool_choice names {min(missing)!r}, which is not among the tools")
    return tuple(tool for tool in tools if tool.name in names)


def _name_of(choice: Any) -> str:
    if isinstance(choice, Mapping) and choice.get("type") == "custom":
        choice = {"function": choice.get("custom")}
    return str(function_of(choice, "a tool in tool_choice")["name"])


def _sorted(schema: Any) -> Any:
    """Required keys are written in the schema's order, so that must be the order in which the model has learnt them."""
    if isinstance(schema, list):
        return [_sorted(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    return {key: _sorted(schema[key]) for key in sorted(schema, key=lambda key: str(key).lower())}

"""Puts tools, earlier calls and their results into a conversation."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from unspool.errors import InputError
from unspool.tools.definitions import Offer, function_of
from unspool.tools.formats import OWN_FORMAT

Message = dict[str, Any]
_AFTER_RESULTS = "If you can now answer my question, do so in plain words."
"""Without this, a model that was not trained on tools repeats its last call."""


def for_template(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Templates expect arguments as objects, where OpenAI has JSON text, and text for content."""
    prepared = []
    for position, message in enumerate(messages):
        copy = {key: value for key, value in message.items() if value is not None}
        copy["content"] = _content(message, position)
        if calls := copy.pop("tool_calls", None):
            if not isinstance(calls, list | tuple) or message.get("role") != "assistant":
                raise InputError(f"messages[{position}].tool_calls must be a list, in a message of the assistant")
            copy["tool_calls"] = [_call(call, f"messages[{position}].tool_calls[{i}]") for i, call in enumerate(calls)]
        prepared.append(copy)
    return prepared


def for_own_format(messages: Sequence[Mapping[str, Any]], offer: Offer, takes_system: bool) -> list[Message]:
    """Use only the roles and the plain content that every template knows."""
    turns: list[Message] = []
    names: dict[str, str] = {}
    for is_result, group in itertools.groupby(for_template(messages), lambda message: message.get("role") == "tool"):
        if is_result:
            results = [_result(names.get(str(message.get("tool_call_id"))), message["content"]) for message in group]
            turns.append({"role": "user", "content": "\n\n".join([*results, _AFTER_RESULTS])})
            continue
        for position, message in enumerate(group):
            if calls := message.pop("tool_calls", None):
                names |= {str(call.get("id")): call["function"]["name"] for call in calls}
                written = [(call["function"]["name"], _json(call["function"]["arguments"])) for call in calls]
                message["content"] = "\n".join(filter(None, [message["content"], OWN_FORMAT.write(written)]))
            if turns and position == 0 and message.get("role") == "user":  # Many templates insist on taking turns.
                turns[-1]["content"] += "\n\n" + message["content"]
            else:
                turns.append(message)
    if not offer.shown:
        return turns
    first = turns[0] if turns else {}
    if first.get("role") == "system":
        first["content"] += "\n\n" + _instructions(offer)
    elif takes_system or first.get("role") != "user":
        turns.insert(0, {"role": "system" if takes_system else "user", "content": _instructions(offer)})
    else:
        first["content"] = _instructions(offer) + "\n\n" + first["content"]
    return turns


def _result(name: str | None, content: str) -> str:
    return f"Result of {name or 'the call'}:\n```\n{content}\n```"


def _instructions(offer: Offer) -> str:
    listed = "\n".join(_json({k: v for k, v in tool.function.items() if k != "strict"}) for tool in offer.shown)
    example = OWN_FORMAT.write([("the function's name", '{"a parameter": "its value"}')])
    return (
        f"You can call these functions:\n<tools>\n{listed}\n</tools>\n\n"
        f"To call a function, reply in this form and with nothing else:\n{example}"
    )


def _content(message: Mapping[str, Any], position: int) -> str:
    content = message.get("content")
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        return "\n".join(part["text"] for part in content)
    raise InputError(f"messages[{position}].content must be text; write a tool's result with json.dumps")


def _call(call: Any, where: str) -> dict[str, Any]:
    function = function_of(call, where)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
            _json(arguments).encode()  # An escape may spell half of a surrogate pair.
        except (ValueError, RecursionError):
            raise InputError(f"the arguments of {where} are not valid JSON") from None
    if not isinstance(arguments, Mapping):
        raise InputError(f"the arguments of {where} must be a JSON object")
    return {**call, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"tools and their arguments must be JSON: {error}") from None

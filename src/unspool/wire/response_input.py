"""The input items and tools of OpenAI's Responses API, as the engine's messages and tools."""

from dataclasses import replace

from unspool.text.messages import Call, Image, Message
from unspool.wire.items import Item, Json, items_of
from unspool.wire.messages import ROLES, read_image

_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}


def read_input(items: list[Item], instructions: str | None) -> list[Message]:
    messages = [Message("system", (instructions,))] if instructions else []
    for message in map(_read_item, items):
        if messages and _goes_on(messages[-1], message):
            start = messages.pop()
            message = replace(start, parts=start.parts + message.parts, calls=start.calls + message.calls)
        messages.append(message)
    return messages


def _read_item(item: Item) -> Message:
    kind = item.one_of("type", _ITEM_TYPES, default="message")
    if kind == "reasoning":
        return Message("assistant", reasoning=_read_thought(item) or None)
    if kind == "function_call":
        call = Call(item.need("name", str), item.need("arguments", str) or "{}", item.need("call_id", str))
        return Message("assistant", calls=(call,))
    if kind == "function_call_output":
        return Message("tool", _read_parts(item, "output"), call_id=item.need("call_id", str))
    return Message(ROLES[item.one_of("role", ROLES)], _read_parts(item, "content"))


def _goes_on(last: Message, message: Message) -> bool:
    """An assistant's turn is spread over several items: its thought, its content and each call."""
    if not last.role == message.role == "assistant":
        return False
    return message.reasoning is None and not (last.parts and message.parts and not last.calls)


def read_tools(tools: list[Json] | None) -> list[Json]:
    return [_read_function(tool, "description", "parameters", "strict") for tool in items_of(tools or [], "tools")]


def read_tool_choice(choice: str | Json | None) -> str | Json | None:
    if not isinstance(choice, dict):
        return choice
    item = Item(choice, "tool_choice")
    if item.one_of("type", ("function", "allowed_tools")) == "function":
        return _read_function(item)
    tools = [_read_function(tool) for tool in item.children("tools")]
    mode = item.one_of("mode", ("auto", "required"))
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def _read_function(tool: Item, *keys: str) -> Json:
    """Other types are tools that OpenAI's servers run, or whose input is not JSON."""
    tool.one_of("type", ["function"])
    return {"type": "function", "function": {"name": tool.need("name", str), **tool.only(*keys)}}


def _read_thought(item: Item) -> str:
    parts = item.children("content") or item.children("summary")
    return "\n".join(part.need("text", str) for part in parts)


def _read_parts(item: Item, name: str) -> tuple[str | Image, ...]:
    return tuple(map(_read_part, item.parts(name, "input_text")))


def _read_part(part: Item) -> str | Image:
    kind = part.one_of("type", (*_TEXT_KEYS, "input_image"))
    if kind == "input_image":
        return read_image(part.need("image_url", str), part.where)
    return part.need(_TEXT_KEYS[kind], str)

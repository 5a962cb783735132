"""The input items and tools of OpenAI's Responses API, as the engine's messages and tools."""

from dataclasses import replace
from typing import cast

from unspool.text.messages import Image, Message, to_json_text
from unspool.wire.items import Item, Json
from unspool.wire.messages import ROLES, read_image
from unspool.wire.tools import ClientTool, Toolbox, ToolKind, availability

_CALLS: dict[str, ToolKind] = {
    "function_call": "function",
    "custom_tool_call": "custom",
    "tool_search_call": "tool_search",
}
_TOOL_TYPES = ("function", "custom", "namespace", "tool_search")
_RESULTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
_SETTINGS = ("additional_tools", "configuration_update")
_HOSTED_CALLS = ("web_search_call", "file_search_call", "image_generation_call", "code_interpreter_call")
"""A conversation that began on OpenAI's servers has these. The model must not imitate calls that it cannot make."""
_ITEM_TYPES = ("message", "agent_message", "reasoning", *_CALLS, *_RESULTS, *_SETTINGS, *_HOSTED_CALLS)
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}


def read_input(items: list[Item], instructions: str | None, tools: Toolbox) -> list[Message]:
    """Some items add to `tools`."""
    messages = [Message("system", (instructions,))] if instructions else []
    for item in items:
        if (message := _read_item(item, tools)) is None:
            continue
        if messages and _goes_on(messages[-1], message):
            start = messages.pop()
            message = replace(start, parts=start.parts + message.parts, calls=start.calls + message.calls)
        messages.append(message)
    return messages


def _read_item(item: Item, tools: Toolbox) -> Message | None:
    kind = item.one_of("type", _ITEM_TYPES, default="message")
    if kind in ("additional_tools", "tool_search_output"):
        added = add_tools(tools, item.children("tools"), replaces=True)
        if kind == "tool_search_output" and item.fields.get("execution") != "server":
            return Message("tool", (availability(added),), call_id=item.need("call_id", str))
    if kind in (*_SETTINGS, *_HOSTED_CALLS) or item.fields.get("execution") == "server":
        return None
    if kind == "reasoning":
        return Message("assistant", reasoning=_read_thought(item) or None)
    if kind in _CALLS:
        call = tools.call(_named(item, _CALLS[kind]), _read_written(item, _CALLS[kind]), item.need("call_id", str))
        return Message("assistant", calls=(call,))
    if kind in _RESULTS:
        return Message("tool", _read_parts(item, "output"), call_id=item.need("call_id", str))
    if kind == "agent_message":  # Codex's agents write to each other.
        return Message("user", (f"From {item.need('author', str)}:", *_read_parts(item, "content")))
    return Message(ROLES[item.one_of("role", ROLES)], _read_parts(item, "content"))


def _goes_on(last: Message, message: Message) -> bool:
    """An assistant's turn is spread over several items: its thought, its content and each call."""
    if not last.role == message.role == "assistant":
        return False
    return message.reasoning is None and not (last.parts and message.parts and not last.calls)


def add_tools(tools: Toolbox, definitions: list[Item], *, replaces: bool = False) -> list[str]:
    """Return the names that the model sees."""
    names = []
    for tool in definitions:
        if tools.leaves_out(tool):
            continue
        if tool.one_of("type", _TOOL_TYPES) != "namespace":
            names.append(tools.add(_named(tool), _read_definition(tool), replaces=replaces))
            continue
        namespace, about = tool.need("name", str), tool.get("description", str)
        for position, member in enumerate(tool.children("tools")):
            member.one_of("type", ("function", "custom"))
            fields = _read_definition(member)
            if about and position == 0:  # Templates have no place for it, and it is too long to repeat.
                fields["description"] = f"{fields.get('description', '')}\n\nAll tools of {namespace}: {about}".lstrip()
            names.append(tools.add(_named(member)._replace(namespace=namespace), fields, replaces=replaces))
    return names


def read_tool_choice(choice: str | Json | None, tools: Toolbox) -> str | Json | None:
    if not isinstance(choice, dict):
        return choice
    item = Item(choice, "tool_choice")
    if choice.get("type") == "allowed_tools":
        named, namespaces = [], set()
        for tool in (tool for tool in item.children("tools") if not tools.leaves_out(tool)):
            if tool.one_of("type", _TOOL_TYPES) == "namespace":
                namespaces.add(tool.need("name", str))
            else:
                named.append(_named(tool))
        return tools.allow(item.one_of("mode", ("auto", "required")), named, namespaces)
    tools.refuse_built_in(item)
    item.one_of("type", ("function", "custom", "allowed_tools"))
    return tools.demand(_named(item))


def _named(item: Item, kind: ToolKind | None = None) -> ClientTool:
    """The tool of a definition or a choice, or with `kind` that of a call."""
    kind = kind or cast(ToolKind, item.fields["type"])
    name = kind if kind == "tool_search" else item.need("name", str)
    return ClientTool(name, kind, item.get("namespace", str) or None)


def _read_definition(tool: Item) -> Json:
    if tool.fields["type"] != "custom":
        return tool.only("description", "parameters", "strict")
    if tool.get("format", dict) is None or tool.child("format").one_of("type", ("text", "grammar")) == "text":
        return tool.only("description")
    grammar = {name: tool.child("format").need(name, str) for name in ("syntax", "definition")}
    return tool.only("description") | {"format": {"type": "grammar", "grammar": grammar}}


def _read_written(call: Item, kind: ToolKind) -> str:
    if kind == "tool_search":
        return to_json_text(call.need("arguments", dict))
    return call.need("input", str) if kind == "custom" else call.need("arguments", str) or "{}"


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

"""The content blocks and tools of Anthropic's Messages API, as the engine's messages and tools."""

from typing import Any

from unspool.text.messages import Call, Image, Message, to_json_text
from unspool.wire.items import Item, Json, items_of
from unspool.wire.messages import read_image

_CONTENT_TYPES = ("text", "image", "document")
_BLOCK_TYPES = {
    "system": ("text",),
    "user": (*_CONTENT_TYPES, "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}


def read_conversation(system: str | list[Json] | None, messages: list[Json]) -> list[Message]:
    turns: list[tuple[str, list[Item]]] = []
    if system:
        blocks = [{"type": "text", "text": system}] if isinstance(system, str) else system
        turns.append(("system", items_of(blocks, "system")))
    for item in items_of(messages, "messages"):
        role = item.one_of("role", _BLOCK_TYPES)
        if not turns or turns[-1][0] != role:  # Neighbours with one role are one turn.
            turns.append((role, []))
        turns[-1][1].extend(item.parts("content"))
    return [read for role, blocks in turns for read in _read_turn(role, blocks)]


def read_tools(tools: list[Json] | None) -> list[Json]:
    read = []
    for tool in items_of(tools or [], "tools"):
        tool.one_of("type", ["custom"], default="custom")  # The other types have a schema that only Anthropic knows.
        function = {"name": tool.need("name", str), **tool.only("description")}
        read.append({"type": "function", "function": function | {"parameters": tool.need("input_schema", dict)}})
    return read


def read_tool_choice(choice: str | Json | None) -> tuple[str | Json | None, bool]:
    """The choice, and whether several calls may be made."""
    if choice is None:
        return None, True
    item = Item(choice, "tool_choice")
    kind = item.one_of("type", ("auto", "any", "tool", "none"))
    parallel = not item.get("disable_parallel_tool_use", bool)
    if kind == "tool":
        return {"type": "function", "function": {"name": item.need("name", str)}}, parallel
    return "required" if kind == "any" else kind, parallel


def mentions_cache(*fields: Any) -> bool:
    """Whether any of these lists holds a block with `cache_control`, itself or in its content."""
    blocks = [block for field in fields if isinstance(field, list) for block in field if isinstance(block, dict)]
    return any(block.get("cache_control") or mentions_cache(block.get("content")) for block in blocks)


def _read_turn(role: str, blocks: list[Item]) -> list[Message]:
    """Each result of a tool is a message of its own, and they stand before the rest of the user's turn."""
    results, parts, thoughts, calls = [], [], [], []
    for block in blocks:
        kind = block.one_of("type", _BLOCK_TYPES[role])
        if kind == "tool_result":
            results.append(_read_result(block))
        elif kind == "tool_use":
            calls.append(Call(block.need("name", str), to_json_text(block.need("input", dict)), block.need("id", str)))
        elif kind == "thinking":
            thoughts.append(block.need("thinking", str))
        elif kind != "redacted_thinking":
            parts.append(_read_content(block))
    if results and not parts:
        return results
    return [*results, Message(role, tuple(parts), "\n".join(thoughts) or None, tuple(calls))]


def _read_result(block: Item) -> Message:
    blocks = [] if block.fields.get("content") is None else block.parts("content")
    failure = ["The tool failed."] if block.get("is_error", bool) else []  # No template has a place for the flag.
    return Message("tool", (*failure, *map(_read_content, blocks)), call_id=block.need("tool_use_id", str))


def _read_content(block: Item) -> str | Image:
    kind = block.one_of("type", _CONTENT_TYPES)
    if kind == "text":
        return block.need("text", str)
    source = block.child("source")
    if kind == "document":
        source.one_of("type", ["text"])
        return "\n".join(filter(None, [block.get("title", str), block.get("context", str), source.need("data", str)]))
    if source.one_of("type", ("base64", "url")) == "url":
        return read_image(source.need("url", str), block.where)
    return Image(f"data:{source.need('media_type', str)};base64,{source.need('data', str)}")

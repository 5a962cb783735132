"""The content blocks and tools of Anthropic's Messages API, as the engine's messages and tools."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from unspool.text.messages import Call, Image, Message, to_json_text
from unspool.wire.items import Item, Json, items_of
from unspool.wire.messages import read_image
from unspool.wire.tools import ClientTool, Toolbox, availability

_CONTENT_TYPES = ("text", "image", "document", "search_result", "tool_reference", "browser_state")
_HOSTED_TOOLS = ("web_search", "web_fetch", "tool_search", "mcp", "advisor")
_CODE_TOOLS = ("code_execution", "bash_code_execution", "text_editor_code_execution")
_HOSTED_RESULTS = tuple(f"{tool}_tool_result" for tool in _HOSTED_TOOLS + _CODE_TOOLS)
_UNSHOWN = ("redacted_thinking", "server_tool_use", "mcp_tool_use", "mcp_tool_listing", "fallback")
"""A conversation that began on Anthropic's servers has these. The model must not imitate calls that it cannot make."""
_BLOCK_TYPES = {
    "system": ("text", "tool_addition", "tool_removal"),
    "user": (*_CONTENT_TYPES, "tool_result", "mcp_tool_result"),
    "assistant": ("text", "thinking", "tool_use", "compaction", *_HOSTED_RESULTS, *_UNSHOWN),
}
_TEXT_KEYS = ("title", "source", "url", "context", "text", "stdout", "stderr", "content", "tool_references", "tabs")
_REMINDER = "<system-reminder>"


def read_conversation(system: str | list[Json] | None, messages: list[Item], tools: Toolbox) -> list[Message]:
    """System messages may add to `tools`, and take from them."""
    turns: list[tuple[str, list[Item]]] = []
    if system:
        blocks = [{"type": "text", "text": system}] if isinstance(system, str) else system
        turns.append(("system", items_of(blocks, "system")))
    roles = [item.one_of("role", _BLOCK_TYPES) for item in messages]
    last_user = max((position for position, role in enumerate(roles) if role == "user"), default=0)
    for position, (role, item) in enumerate(zip(roles, messages, strict=True)):
        has_expired = item.fields.get("clear_at") == "next_user_message" and position < last_user
        if role == "system" and (has_expired or not item.fields.get("content")):
            continue
        if not turns or turns[-1][0] != role:  # Neighbours with one role are one turn.
            turns.append((role, []))
        turns[-1][1].extend(item.parts("content"))
    return [read for role, blocks in turns for read in _read_turn(role, blocks, tools)]


def read_tools(definitions: list[Json] | None) -> Toolbox:
    tools = Toolbox()
    for tool in items_of(definitions or [], "tools"):
        _add_tool(tools, tool, replaces=False)
    return tools


def read_tool_choice(choice: str | Json | None, tools: Toolbox) -> tuple[str | Json | None, bool]:
    """The choice, and whether several calls may be made."""
    if choice is None:
        return None, True
    item = Item(choice, "tool_choice")
    kind = item.one_of("type", ("auto", "any", "tool", "none"))
    parallel = not item.get("disable_parallel_tool_use", bool)
    if kind == "tool":
        return tools.demand(ClientTool(item.need("name", str))), parallel
    return "required" if kind == "any" else kind, parallel


def mentions_cache(*fields: Any) -> bool:
    """Whether any of these lists holds a block with `cache_control`, itself or in its content."""
    blocks = [block for field in fields if isinstance(field, list) for block in field if isinstance(block, dict)]
    return any(block.get("cache_control") or mentions_cache(block.get("content")) for block in blocks)


def _add_tool(tools: Toolbox, tool: Item, *, replaces: bool) -> list[str]:
    if tools.leaves_out(tool):
        return []
    tool.one_of("type", ["custom"], default="custom")
    named = ClientTool(tool.need("name", str))
    fields = tool.only("description") | {"parameters": tool.need("input_schema", dict)}
    return [tools.add(named, fields, replaces=replaces)]


def _change_tools(block: Item, tools: Toolbox) -> str:
    tool = block.child("tool")
    if tool.one_of("type", ("tool_reference", "tool_definition")) == "tool_definition":
        return availability(_add_tool(tools, tool.child("definition"), replaces=True))
    name = tool.need("name", str)
    if block.fields["type"] == "tool_addition":
        tools.withdrawn.discard(name)
        return availability([name])
    tools.withdrawn.add(name)
    return f"You can no longer call: {name}."


def _read_turn(role: str, blocks: list[Item], tools: Toolbox) -> list[Message]:
    """Each result of a tool is a message of its own, and they stand before the rest of the user's turn."""
    results, thoughts, calls = [], [], []
    parts: list[str | Image] = []
    for block in blocks:
        kind = block.one_of("type", _BLOCK_TYPES[role])
        if kind == "tool_result":
            results.append(_read_result(block))
        elif kind == "tool_use":
            calls.append(Call(block.need("name", str), to_json_text(block.need("input", dict)), block.need("id", str)))
        elif kind == "thinking":
            thoughts.append(block.need("thinking", str))
        elif kind in ("tool_addition", "tool_removal"):
            parts.append(_change_tools(block, tools))
        elif kind not in _UNSHOWN:
            parts += _shown(block)
    # Claude Code's reminders are no new question, at which many templates would drop the thoughts that led here.
    if results and all(isinstance(part, str) and part.lstrip().startswith(_REMINDER) for part in parts):
        return [*results[:-1], replace(results[-1], parts=(*results[-1].parts, *parts))]
    return [*results, Message(role, tuple(parts), "\n".join(thoughts) or None, tuple(calls))]


def _read_result(block: Item) -> Message:
    # No template has a place for the flag.
    parts: list[str | Image] = ["The tool failed."] if block.get("is_error", bool) else []
    for inner in [] if block.fields.get("content") is None else block.parts("content"):
        inner.one_of("type", _CONTENT_TYPES)
        parts += _shown(inner)
    return Message("tool", tuple(parts), call_id=block.need("tool_use_id", str))


def _shown(block: Item) -> Iterator[str | Image]:
    """All the text and the pictures that a block holds."""
    kind = block.fields.get("type")
    if kind == "text":
        yield block.need("text", str)
    elif kind == "image":
        yield _read_picture(block)
    elif kind == "tool_reference":
        yield availability([block.need("tool_name", str)])
    elif kind == "document":
        source = block.child("source")
        yield from filter(None, [block.get("title", str), block.get("context", str)])
        if source.one_of("type", ("text", "content")) == "text":
            yield source.need("data", str)
        else:
            yield from _shown(source)
    else:
        for name, value in block.only(*_TEXT_KEYS).items():
            if not isinstance(value, str):
                for inner in block.children(name) if isinstance(value, list) else [block.child(name)]:
                    yield from _shown(inner)
            elif value:
                yield value


def _read_picture(block: Item) -> Image:
    source = block.child("source")
    if source.one_of("type", ("base64", "url")) == "url":
        return read_image(source.need("url", str), block.where)
    return Image(f"data:{source.need('media_type', str)};base64,{source.need('data', str)}")

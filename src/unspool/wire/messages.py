"""OpenAI's chat messages as the engine's, and what the other APIs share with them."""

import re
from dataclasses import replace
from typing import Any

from unspool.errors import InputError
from unspool.text.messages import THOUGHT_KEYS, Image, Message, read_messages
from unspool.wire.failures import WireError
from unspool.wire.items import Item, Json, items_of
from unspool.wire.tools import custom_arguments

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_CHAT_ROLES = ROLES | {"tool": "tool", "function": "tool"}
_KEPT = ("content", "refusal", "name", "tool_calls", "tool_call_id", *THOUGHT_KEYS)
_BOOKKEEPING = re.compile(
    r"^x-anthropic-billing-header:(?:[ \t]*[^\s;]+;)*+[ \t]*(?:[\w-]+=\S*\r?$)?\s*"
    r"|\n{0,2}^<total_tokens>\d+ tokens left</total_tokens>$",
    re.MULTILINE,
)
"""What Claude Code writes anew into the system prompt of each request. Proxies pass it on in every API."""


def read_chat(messages: list[Any], param: str = "messages") -> list[Message]:
    """Drop the bookkeeping that clients send back with an earlier answer, which a template might print."""
    plain: list[Json] = []
    for position, item in enumerate(items_of(messages, param)):
        role = item.one_of("role", _CHAT_ROLES)
        if item.fields.get("audio"):
            raise item.wrong("audio", "is not supported")
        message = {"role": _CHAT_ROLES[role], **item.only(*_KEPT)}
        if isinstance(message.get("tool_calls"), list):
            message["tool_calls"] = list(map(_as_function_call, item.children("tool_calls")))
        # The older spelling of calls has no ids: a result follows its call.
        if function := item.get("function_call", dict):
            message["tool_calls"] = [{"id": f"call_{position}", "function": function}]
        if role == "function":
            message = {"content": "", **message, "tool_call_id": f"call_{position - 1}"}
        plain.append(message)
    try:
        return read_messages(plain, param, files=False)
    except InputError as error:
        raise WireError(str(error), param=param) from None


def _as_function_call(call: Item) -> Json:
    if call.fields.get("type") != "custom":
        return call.fields
    custom = call.child("custom")
    function = {"name": custom.need("name", str), "arguments": custom_arguments(custom.need("input", str))}
    return call.only("id") | {"function": function}


def without_bookkeeping(messages: list[Message]) -> list[Message]:
    """Those lines say nothing to the model, and no request could use the prefix cache beyond them."""
    kept = []
    for message in messages:
        if message.role != "system" or not _BOOKKEEPING.search(message.text):
            kept.append(message)
            continue
        parts = (_BOOKKEEPING.sub("", part) if isinstance(part, str) else part for part in message.parts)
        if rest := tuple(filter(None, parts)):
            kept.append(replace(message, parts=rest))
    return kept


def read_image(url: str, where: str) -> Image:
    if url[:5].lower() != "data:":
        raise WireError(f"{where} must hold the image itself; no URL is ever fetched", param=where)
    return Image(url)

"""OpenAI's chat messages as the engine's, and what the other APIs share with them."""

from typing import Any

from unspool.errors import InputError
from unspool.text.messages import THOUGHT_KEYS, Image, Message, read_messages
from unspool.wire.failures import WireError
from unspool.wire.items import Json, items_of

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_CHAT_ROLES = ROLES | {"tool": "tool", "function": "tool"}
_KEPT = ("content", "refusal", "name", "tool_calls", "tool_call_id", *THOUGHT_KEYS)


def read_chat(messages: list[Any], param: str = "messages") -> list[Message]:
    """Drop the bookkeeping that clients send back with an earlier answer, which a template might print."""
    plain: list[Json] = []
    for position, item in enumerate(items_of(messages, param)):
        role = item.one_of("role", _CHAT_ROLES)
        if item.fields.get("audio"):
            raise item.wrong("audio", "is not supported")
        message = {"role": _CHAT_ROLES[role], **item.only(*_KEPT)}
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


def read_image(url: str, where: str) -> Image:
    if url[:5].lower() != "data:":
        raise WireError(f"{where} must hold the image itself; no URL is ever fetched", param=where)
    return Image(url)

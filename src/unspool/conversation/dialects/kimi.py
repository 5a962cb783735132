"""Kimi K2. A call names its tool only in its id, as "functions.NAME:NUMBER", which the template prints as given."""

from dataclasses import replace
from itertools import count

from unspool.conversation.dialect import ID, CallFormat, Dialect
from unspool.text.messages import Message

RECOGNISED_BY = ["<|tool_call_argument_begin|>"]
_CALLS = CallFormat(
    opening="<|tool_calls_section_begin|><|tool_call_begin|>functions.",
    middle=f":{ID}<|tool_call_argument_begin|>",
    between="<|tool_call_end|><|tool_call_begin|>functions.",
    closing="<|tool_call_end|><|tool_calls_section_end|>",
)


def dialect(derived: Dialect) -> Dialect:
    return replace(derived, calls=_CALLS, rewrite=_with_own_ids)


def _with_own_ids(messages: list[Message]) -> list[Message]:
    ids: dict[str | None, str | None] = {}
    numbers, rewritten = count(), []
    for message in messages:
        calls = tuple(replace(call, id=f"functions.{call.name}:{next(numbers)}") for call in message.calls)
        ids |= {given.id: own.id for given, own in zip(message.calls, calls, strict=True) if given.id}
        rewritten.append(replace(message, calls=calls, call_id=ids.get(message.call_id, message.call_id)))
    return rewritten

"""Shortens a long chat by whole turns."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate

from unspool.text.messages import Message

_SYSTEM_ROLES = ("system", "developer")
_DROPPED_AT_ONCE = 0.4
"""As a share of the room. Each new cut costs the whole prompt, since the prefix cache holds none of it."""
_FRAME_TOKENS = 5
"""About what a template adds to a message."""


def drop_turns(
    messages: list[Message],
    keep: str,
    longest: int,
    *,
    chat_length: Callable[[list[Message]], int],
    text_length: Callable[[str], int],
) -> list[Message]:
    """System messages and the last question always stay, and a call stays or goes with its results."""
    if chat_length(messages) <= longest:
        return messages
    turns = [at for at, message in enumerate(messages) if message.role == "user" and message.call_id is None]
    if not turns:
        return messages
    # Under one question, an agent's rounds of calls and results can outgrow the context too.
    answers = (at for at in range(turns[-1] + 2, len(messages)) if messages[at].role == "assistant")
    cuts = [*turns, *(at for at in answers if messages[at - 1].role != "assistant")]

    def without(start: int, end: int) -> list[Message]:
        return [
            message
            for at, message in enumerate(messages)
            if not start <= at < end or at == turns[-1] or message.role in _SYSTEM_ROLES
        ]

    if keep == "keep_start":
        spans = [(start, cuts[-1]) for start in reversed(cuts)]
    else:
        sizes = [_size(message, text_length) for message in messages]
        fixed = sum(size for size, message in zip(sizes, messages, strict=True) if message.role in _SYSTEM_ROLES)
        stride = max(1, int((longest - fixed) * _DROPPED_AT_ONCE))
        spans = [(0, end) for end in _steady_cuts(cuts, sizes, stride)]
    first_fit = bisect_left(spans, True, key=lambda span: chat_length(without(*span)) <= longest)
    return without(*spans[min(first_fit, len(spans) - 1)])


def _size(message: Message, text_length: Callable[[str], int]) -> int:
    return _FRAME_TOKENS + text_length(message.text + "".join(call.arguments for call in message.calls))


def _steady_cuts(cuts: list[int], sizes: list[int], stride: int) -> list[int]:
    """Cuts at least `stride` tokens apart, then the last. They count from the start, so a new turn moves none."""
    offsets = [0, *accumulate(sizes)]
    steady = cuts[:1]
    for cut in cuts[1:]:
        if offsets[cut] - offsets[steady[-1]] >= stride or cut == cuts[-1]:
            steady.append(cut)
    return steady

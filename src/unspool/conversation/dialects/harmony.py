"""gpt-oss. The model mostly names a call's recipient after the channel, where the template names it before."""

from dataclasses import replace

from unspool.conversation.dialect import CallFormat, Dialect, Thought
from unspool.text.messages import Message

RECOGNISED_BY = ["<|channel|>analysis<|message|>", "<|call|>"]


def _rewrite(messages: list[Message]) -> list[Message]:
    """Beside a call, the template has room for a thought or for content, and refuses both."""
    return [
        replace(message, parts=(), reasoning=f"{message.reasoning}\n\n{message.text}")
        if message.calls and message.reasoning and message.text
        else message
        for message in messages
    ]


_OPENINGS = [
    header
    for channel in ("<|channel|>commentary", "<|channel|>analysis")
    for header in ((" to=functions.", channel), (f"{channel} to=functions.", ""))
]
_CONTENT_TYPES = (" json", " <|constrain|>json", " <|constrain|> json", "<|constrain|>json", "")
_FORMATS = [
    CallFormat(opening, f"{channel}{kind}<|message|>", between=None, closing="")
    for opening, channel in _OPENINGS
    for kind in _CONTENT_TYPES
]
_NEXT_MESSAGE = "<|end|><|start|>assistant"


def dialect(derived: Dialect) -> Dialect:
    return Dialect(
        calls=replace(_FORMATS[0], variants=tuple(_FORMATS[1:])),
        thought=Thought("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
        preamble=Thought("<|channel|>commentary<|message|>", _NEXT_MESSAGE),
        content_header="<|channel|>final<|message|>",
        ends=("<|return|>", "<|call|>"),
        rewrite=_rewrite,
    )

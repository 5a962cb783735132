"""gpt-oss. The model mostly names a call's recipient after the channel, where the template names it before."""

from dataclasses import replace

from unspool.conversation.dialect import CallFormat, Dialect, Thought
from unspool.text.messages import Message


def recognises(source: str) -> bool:
    return "<|channel|>analysis<|message|>" in source and "<|call|>" in source


def _rewrite(messages: list[Message]) -> list[Message]:
    """Beside a call, the template has room for a thought or for content, and refuses both."""
    return [
        replace(message, parts=(), reasoning=f"{message.reasoning}\n\n{message.text}")
        if message.calls and message.reasoning and message.text
        else message
        for message in messages
    ]


_OPENINGS = {" to=functions.": "<|channel|>commentary", "<|channel|>commentary to=functions.": ""}
_CONTENT_TYPES = (" json", " <|constrain|>json", "<|constrain|>json", "")
_HEADERS = [(start, f"{channel}{kind}<|message|>") for start, channel in _OPENINGS.items() for kind in _CONTENT_TYPES]


def dialect(derived: Dialect) -> Dialect:
    return Dialect(
        calls=CallFormat(*_HEADERS[0], between=None, closing="", other_headers=(*_HEADERS[1:],)),
        thought=Thought("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        content_header="<|channel|>final<|message|>",
        ends=("<|return|>", "<|call|>"),
        rewrite=_rewrite,
    )

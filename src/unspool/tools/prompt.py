"""Puts tools, earlier calls and their results into a conversation."""

from collections.abc import Sequence
from dataclasses import replace

from unspool.text.messages import Message, to_json_text
from unspool.tools.definitions import Offer
from unspool.tools.formats import OWN_FORMAT

_AFTER_RESULTS = "If you can now answer my question, do so in plain words."
"""Without this, a model that was not trained on tools repeats its last call."""


def for_own_format(messages: Sequence[Message], offer: Offer) -> list[Message]:
    """Use only the roles and the plain content that every template knows."""
    names = {call.id: call.name for message in messages for call in message.calls}
    turns: list[Message] = []
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if message.calls:
            written = OWN_FORMAT.write([(call.name, call.arguments) for call in message.calls])
            message = replace(message, parts=(*filter(None, message.parts), written), calls=())
        if message.role == "tool":
            text = f"Result of {names.get(message.call_id, 'the call')}:\n```\n{message.text}\n```"
            if following is None or following.role != "tool":
                text += "\n\n" + _AFTER_RESULTS
            # It keeps a call's id, so that truncation does not take it for the start of a turn.
            message = Message("user", (*message.images, text), call_id=message.call_id or "")
        if message.role == "user" and turns and turns[-1].call_id is not None:  # Many templates insist on taking turns.
            turns[-1] = replace(turns[-1], parts=(*turns[-1].parts, "", *message.parts))
        else:
            turns.append(message)
    return with_instructions(turns, _instructions(offer)) if offer.shown else turns


def with_instructions(messages: list[Message], instructions: str) -> list[Message]:
    if messages[0].role != "system":
        return [Message("system", (instructions,)), *messages]
    return [replace(messages[0], parts=(*messages[0].parts, "", instructions)), *messages[1:]]


def _instructions(offer: Offer) -> str:
    listed = "\n".join(to_json_text({k: v for k, v in tool.function.items() if k != "strict"}) for tool in offer.shown)
    example = OWN_FORMAT.write([("the function's name", '{"a parameter": "its value"}')])
    return (
        f"You can call these functions:\n<tools>\n{listed}\n</tools>\n\n"
        f"To call a function, reply in this form and with nothing else:\n{example}"
    )

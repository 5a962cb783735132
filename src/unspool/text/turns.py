"""Arranges a chat's messages in an order of speakers that its template shows."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from unspool.text.messages import SYSTEM_ROLES, Image, Message

Shows = Callable[..., bool]
"""Whether the template shows the last of some speakers, who are roles or `CALL`."""
CALL = "call"
"""As a speaker: the assistant, with a call and no words."""
_NEIGHBOURS = {
    ("user", "user"): ("user", "user"),
    ("tool", "user"): ("user", CALL, "tool", "user"),
    ("assistant", "assistant"): ("user", "assistant", "assistant"),
    ("assistant", CALL): ("user", "assistant", CALL),
}
"""The speakers that can be joined, each pair with the shortest chat in which it occurs."""


def with_instructions_shown(messages: Sequence[Message], shows_instructions: Shows) -> list[Message]:
    """An instruction that the template would lose or refuse joins the one before it, or else a user's turn."""
    kept: list[Message] = []
    waiting: tuple[str | Image, ...] = ()
    speakers = deque(message.role for message in messages if message.role not in SYSTEM_ROLES)
    spoken: tuple[str, ...] = ()
    for message in messages:
        if message.role not in SYSTEM_ROLES:
            spoken = ("user",) if speakers.popleft() == "user" else ("user", "assistant")
            if waiting and message.role == "user":
                message, waiting = replace(message, parts=joined(waiting, message.parts)), ()
            elif waiting and message.role != "tool":  # Nothing may come between a call and its results.
                kept.append(Message("user", waiting))
                waiting = ()
            kept.append(message)
        elif role := _role_for(message, kept, spoken, speakers, shows_instructions):
            kept.append(replace(message, role=role))
        elif kept and kept[-1].role in (*SYSTEM_ROLES, "user"):
            kept[-1] = replace(kept[-1], parts=joined(kept[-1].parts, message.parts))
        else:
            waiting = joined(waiting, message.parts)
    return [*kept, Message("user", waiting)] if waiting else kept


def taking_turns(messages: Sequence[Message], shows: Shows) -> list[Message]:
    """Join the neighbours that the template refuses. Many insist that the user and the assistant alternate."""

    def refuses(*speakers: str) -> bool:
        return not shows(*speakers) and shows(*speakers[:-1])

    turns: list[Message] = []
    for message in messages:
        last = turns[-1] if turns else Message("system")
        pair = _speaker(last), _speaker(message)
        if pair in _NEIGHBOURS and refuses(*_NEIGHBOURS[pair]):
            turns[-1] = merged(last, message)
        elif pair == (CALL, "user") and not shows("user", CALL, "user") and shows("user", CALL, "tool"):
            turns.append(Message("tool", message.parts, call_id=last.calls[0].id))
        elif message.role == "assistant" and _nobody_spoke(turns) and not shows("assistant", "user") and shows("user"):
            turns += [Message("user", ("",)), message]
        else:
            turns.append(message)
    return turns


def merged(first: Message, second: Message) -> Message:
    """One turn of the first speaker that holds both messages."""
    thought = "\n\n".join(filter(None, (first.reasoning, second.reasoning))) or None
    parts = joined(first.parts if any(first.parts) else (), second.parts) if any(second.parts) else first.parts
    return replace(first, parts=parts, reasoning=thought, calls=first.calls + second.calls)


def joined(first: tuple[str | Image, ...], second: tuple[str | Image, ...]) -> tuple[str | Image, ...]:
    return (*first, "", *second) if first else second


def _role_for(
    instruction: Message, kept: Sequence[Message], spoken: tuple[str, ...], later: Sequence[str], shows: Shows
) -> str | None:
    """The role under which the template shows an instruction, tried in a short chat with the same neighbours."""
    before = [*_instructing(kept[:1]), *spoken, *_instructing(kept[-1:] if len(kept) > 1 else ())]
    after = [] if not later else ["assistant", "user"] if later[0] == "assistant" else ["user"]
    if later and later[-1] == "tool":  # Some templates show instructions only if the user spoke last.
        after += [CALL, "tool"]
    return next((role for role in (instruction.role, "system") if shows(*before, role, *after)), None)


def _instructing(messages: Sequence[Message]) -> list[str]:
    return [message.role for message in messages if message.role in SYSTEM_ROLES]


def _speaker(message: Message) -> str:
    return CALL if message.calls else message.role


def _nobody_spoke(turns: Sequence[Message]) -> bool:
    return all(message.role in SYSTEM_ROLES for message in turns)

"""What a chat template can show, and in which shape it wants its messages. Both are learnt by rendering samples."""

import hashlib
import json
import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from unspool.text.messages import SYSTEM_ROLES, THOUGHT_KEYS, Call, Image, Message

Json = dict[str, Any]

QUESTION, ANSWER, RESULT = "probe_question", "probe_answer", "probe_result"
USER = {"role": "user", "content": QUESTION}
NAMES = ("probe_first", "probe_second")
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "probe_description",
            "parameters": {"type": "object", "properties": {"probe_a": {"type": "string", "description": "A key."}}},
        },
    }
    for name in NAMES
]
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
"""Mistral's templates insist on such ids."""


@dataclass(frozen=True)
class TemplateCapabilities:
    """Each is probed when a conversation first needs it."""

    _sample: Callable[..., str]
    _markers: re.Pattern[str]
    _shown_roles: dict[tuple[str, ...], bool] = field(default_factory=dict, compare=False)

    def present(self, messages: Sequence[Message]) -> list[Json]:
        """The messages as this template reads them."""
        return [self._present(message) for message in self._with_instructions_shown(messages)]

    @cached_property
    def end_of_turn(self) -> str:
        """The marker that follows an answer, if there is one. In some templates it is the next speaker's."""
        turn = [Message("user", (QUESTION,)), Message("assistant", (ANSWER,))]
        for messages in (turn, [*turn, turn[0]]):
            after = self._sample(*self.present(messages)).partition(ANSWER)[2].lstrip()
            if after:
                marker = self._markers.match(after)
                return marker[0] if marker else ""
        return ""

    def _with_instructions_shown(self, messages: Sequence[Message]) -> list[Message]:
        """An instruction that the template would lose or refuse joins the one before it, or else a user's turn."""
        kept: list[Message] = []
        waiting: tuple[str | Image, ...] = ()
        speakers = deque(message.role for message in messages if message.role not in SYSTEM_ROLES)
        spoken: tuple[str, ...] = ()
        for message in messages:
            if message.role not in SYSTEM_ROLES:
                spoken = ("user",) if speakers.popleft() == "user" else ("user", "assistant")
                if waiting and message.role == "user":
                    message, waiting = replace(message, parts=_joined(waiting, message.parts)), ()
                elif waiting and message.role != "tool":  # Nothing may come between a call and its results.
                    kept.append(Message("user", waiting))
                    waiting = ()
                kept.append(message)
            elif role := self._role_for(message, kept, spoken, speakers[0] if speakers else None):
                kept.append(replace(message, role=role))
            elif kept and kept[-1].role in (*SYSTEM_ROLES, "user"):
                kept[-1] = replace(kept[-1], parts=_joined(kept[-1].parts, message.parts))
            else:
                waiting = _joined(waiting, message.parts)
        return [*kept, Message("user", waiting)] if waiting else kept

    def _role_for(
        self, instruction: Message, kept: Sequence[Message], spoken: tuple[str, ...], next_speaker: str | None
    ) -> str | None:
        """The role under which the template shows an instruction, tried in a short chat with the same neighbours."""
        before = [*_instructing(kept[:1]), *spoken, *_instructing(kept[-1:] if len(kept) > 1 else ())]
        after = () if next_speaker is None else ("assistant", "user") if next_speaker == "assistant" else ("user",)
        return next((role for role in (instruction.role, "system") if self._shows(*before, role, *after)), None)

    def _shows(self, *roles: str) -> bool:
        if roles not in self._shown_roles:
            messages = [Message(role, (f"probe_{number}",)) for number, role in enumerate(roles)]
            shown = self._sample(*map(self._present, messages), add_generation_prompt=True)
            self._shown_roles[roles] = all(each.text in shown for each in messages if each.role in SYSTEM_ROLES)
        return self._shown_roles[roles]

    def _present(self, message: Message) -> Json:
        shown: Json = {**message.extra, "role": message.role, "content": self._content(message)}
        if message.reasoning is not None:
            shown |= dict.fromkeys(THOUGHT_KEYS, message.reasoning)
        if message.calls:
            shown["tool_calls"] = [self._call(call) for call in message.calls]
        if message.role == "tool" and message.call_id is not None:
            shown["tool_call_id"] = self._id(message.call_id)
        return shown

    def _content(self, message: Message) -> str | list[Json]:
        if message.images:
            parts = (part for part in message.parts if part != "")
            return [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
        if self._needs_parts and (message.role not in SYSTEM_ROLES or self._system_needs_parts):
            return _as_parts(message.text)
        return message.text

    def _call(self, call: Call) -> Json:
        shown: Json = {"type": "function", "function": {"name": call.name, "arguments": self._arguments(call)}}
        return shown if call.id is None else {"id": self._id(call.id), **shown}

    def _arguments(self, call: Call) -> str | Json:
        """Broken arguments are shown too, so that the model can see its mistake and try again."""
        try:
            arguments = json.loads(call.arguments)
            json.dumps(arguments, ensure_ascii=False).encode()  # An escape may spell half of a surrogate pair.
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            return call.arguments if self._shows_argument_text else {"invalid_arguments": call.arguments}
        return call.arguments if self._needs_argument_text else arguments

    def _id(self, given: str) -> str:
        if _SHORT_ID.fullmatch(given) or not self._needs_short_ids:
            return given
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]

    @cached_property
    def _needs_parts(self) -> bool:
        return self._user_is_lost(QUESTION) and not self._user_is_lost(_as_parts(QUESTION))

    @cached_property
    def _system_needs_parts(self) -> bool:
        system, user = {"role": "system", "content": "probe_system"}, {"role": "user", "content": _as_parts(QUESTION)}
        return "probe_system" not in self._sample(system, user, add_generation_prompt=True)

    @cached_property
    def _shows_argument_text(self) -> bool:
        return '{"probe_a": 1}' in self._with_call('{"probe_a": 1}')

    @cached_property
    def _needs_argument_text(self) -> bool:
        shown = self._with_call({"probe_a": 1})
        return (not shown or "{'probe_a': 1}" in shown) and self._shows_argument_text

    @cached_property
    def _needs_short_ids(self) -> bool:
        arguments = "{}" if self._needs_argument_text else {"probe_a": 1}
        return not self._with_call(arguments, "call_0123456789") and bool(self._with_call(arguments))

    def _user_is_lost(self, content: Any) -> bool:
        return QUESTION not in self._sample({"role": "user", "content": content}, add_generation_prompt=True)

    def _with_call(self, arguments: Any, call_id: str = "probe0000") -> str:
        call = {"id": call_id, "type": "function", "function": {"name": NAMES[0], "arguments": arguments}}
        return self._sample(USER, {"role": "assistant", "content": "", "tool_calls": [call]}, tools=TOOLS)


def _as_parts(text: str) -> list[Json]:
    return [{"type": "text", "text": text}]


def _instructing(messages: Sequence[Message]) -> list[str]:
    return [message.role for message in messages if message.role in SYSTEM_ROLES]


def _joined(first: tuple[str | Image, ...], second: tuple[str | Image, ...]) -> tuple[str | Image, ...]:
    return (*first, "", *second) if first else second

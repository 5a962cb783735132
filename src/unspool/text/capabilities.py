"""What a chat template can show, and in which shape it wants its messages. Both are learnt by rendering samples."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from unspool.text.messages import SYSTEM_ROLES, THOUGHT_KEYS, Call, Message
from unspool.text.turns import CALL, taking_turns, with_instructions_shown

Json = dict[str, Any]

QUESTION, ANSWER = "probe_question", "probe_answer"
USER = {"role": "user", "content": QUESTION}
NAMES = ("probe_first", "probe_second")
_FUNCTION = {
    "name": NAMES[0],
    "description": "probe_description",
    "parameters": {"type": "object", "properties": {"probe_a": {"type": "string", "description": "A key."}}},
}
TOOLS = [{"type": "function", "function": _FUNCTION | {"name": name}} for name in NAMES]
SWITCHES = ("enable_thinking", "thinking")
"""The template arguments that turn thought on and off."""
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
"""Mistral's templates insist on such ids."""


class TemplateCapabilities:
    """Each is probed when a conversation first needs it."""

    def __init__(self, sample: Callable[..., str], markers: re.Pattern[str]) -> None:
        self._sample = sample
        self._markers = markers
        self._dialogue = cache(self._render_dialogue)

    def present(self, messages: Sequence[Message]) -> list[Json]:
        """The messages as this template reads them."""
        instructed = with_instructions_shown(messages, self._shows_instructions)
        return [self._present(message) for message in taking_turns(instructed, self._shows)]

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

    @cached_property
    def follows_references(self) -> bool:
        """Whether a tool's fields and choices are shown from behind `$ref` and `anyOf`."""
        choices = {"anyOf": [{"type": "string", "enum": ["probe_choice"]}, {"type": "null"}]}
        parameters = {
            "type": "object",
            "properties": {"a": {"$ref": "#/$defs/A", "description": "A."}, "b": choices | {"description": "B."}},
            "$defs": {"A": {"type": "object", "properties": {"probe_field": {"type": "string"}}}},
        }
        shown = self.show_tool(_FUNCTION | {"parameters": parameters})
        return ("probe_field" in shown and "probe_choice" in shown) or "probe_a" not in self.show_tool(_FUNCTION)

    @cached_property
    def needs_words_apart(self) -> bool:
        """Whether words beside a call make the template lose the call, or end the model's turn after the result."""
        call, result = _speaking(CALL, 1), _speaking("tool", 2)

        def ending(*turns: Message) -> str | None:
            shown = self._chat(_speaking("user", 0), *turns, result)
            return shown.rpartition(result.text)[2] if "probe_value" in shown else None

        together, apart = ending(replace(call, parts=(ANSWER,))), ending(Message("assistant", (ANSWER,)), call)
        return together != ending(call) and apart == ending(call)

    def show_tool(self, function: Json) -> str:
        """A short prompt with this tool. It is empty where the template fails on it."""
        return self._chat(_speaking("user", 0), tools=[{"type": "function", "function": function}])

    def nearest_effort(self, effort: str) -> str:
        """Of the efforts that the template knows, the nearest, and the higher of two."""
        if effort not in EFFORTS or not self._efforts:
            return effort
        asked = EFFORTS.index(effort)
        return min(reversed(self._efforts), key=lambda each: abs(EFFORTS.index(each) - asked))

    @cached_property
    def _efforts(self) -> list[str]:
        def shown(effort: str) -> str:
            return self._chat(_speaking("user", 0), reasoning_effort=effort, **dict.fromkeys(SWITCHES, True))

        unknown = shown("probe_effort")
        if "probe_effort" in unknown:  # It prints any word, but its model has learnt only the usual three.
            return ["low", "medium", "high"]
        known = [effort for effort in EFFORTS if shown(effort) not in ("", unknown)]
        # A template that ignores other words may stand for a lower effort by saying nothing.
        return list(EFFORTS[: EFFORTS.index(known[-1]) + 1]) if unknown and known else known

    def _shows_instructions(self, *speakers: str) -> bool:
        shown = self._dialogue(speakers)
        return all(f"probe_{at}" in shown for at, speaker in enumerate(speakers) if speaker in SYSTEM_ROLES)

    def _shows(self, *speakers: str) -> bool:
        shown, last = self._dialogue(speakers), len(speakers) - 1
        wanted = ["probe_value" if speakers[last] == CALL else f"probe_{last}"]
        wanted += [f"probe_{at}" for at, speaker in enumerate(speakers) if speaker == "user"]
        return all(text in shown for text in wanted)

    def _render_dialogue(self, speakers: tuple[str, ...]) -> str:
        messages = [_speaking(speaker, number) for number, speaker in enumerate(speakers)]
        return self._chat(*messages, tools=TOOLS if CALL in speakers else None)

    def _chat(self, *messages: Message, **template_args: Any) -> str:
        return self._sample(*map(self._present, messages), add_generation_prompt=True, **template_args)

    def _present(self, message: Message) -> Json:
        shown: Json = {**message.extra, "role": message.role, "content": self._content(message)}
        if message.reasoning and self._needs_thought_part:
            parts = _as_parts(shown["content"]) if isinstance(shown["content"], str) else shown["content"] or []
            shown["content"] = [{"type": "thinking", "thinking": message.reasoning}, *parts]
        elif message.reasoning is not None or (message.role == "assistant" and self._needs_thought):
            shown |= dict.fromkeys(THOUGHT_KEYS, message.reasoning or "")
        if message.calls:
            shown["tool_calls"] = [self._call(call) for call in message.calls]
        if message.role == "tool" and message.call_id is not None:
            shown["tool_call_id"] = self._id(message.call_id)
        return shown

    def _content(self, message: Message) -> str | list[Json] | None:
        if message.calls and not any(message.parts) and self._writes_empty_content:
            return None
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
        arguments = call.parsed()
        if arguments is None:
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
    def _needs_thought(self) -> bool:
        return ANSWER not in self._answering() and ANSWER in self._answering(**dict.fromkeys(THOUGHT_KEYS, ""))

    @cached_property
    def _needs_thought_part(self) -> bool:
        if "probe_thought" in self._answering(**dict.fromkeys(THOUGHT_KEYS, "probe_thought")):
            return False
        shown = self._answering(content=[{"type": "thinking", "thinking": "probe_thought"}, *_as_parts(ANSWER)])
        # A template that knows no parts may print them as they are.
        return "probe_thought" in shown and not re.search(r"""thinking['"]: ['"]probe_thought""", shown)

    def _answering(self, **fields: Any) -> str:
        return self._sample(USER, {"role": "assistant", "content": ANSWER} | fields)

    @cached_property
    def _writes_empty_content(self) -> bool:
        """Whether an empty text beside a call gets markers of its own, which the model never writes."""
        markers = [self._markers.findall(self._with_call({"probe_a": 1}, content=each)) for each in (None, "")]
        return 0 < len(markers[0]) < len(markers[1])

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

    def _with_call(self, arguments: Any, call_id: str = "probe0000", content: str | None = "") -> str:
        call = {"id": call_id, "type": "function", "function": {"name": NAMES[0], "arguments": arguments}}
        thought = dict.fromkeys(THOUGHT_KEYS if self._needs_thought else (), "")
        return self._sample(
            USER, {"role": "assistant", "content": content, "tool_calls": [call], **thought}, tools=TOOLS
        )


def _as_parts(text: str) -> list[Json]:
    return [{"type": "text", "text": text}]


def _speaking(speaker: str, number: int) -> Message:
    if speaker == CALL:
        return Message("assistant", calls=(Call(NAMES[0], '{"probe_a": "probe_value"}', "probe0000"),))
    if speaker == "tool":
        return Message("tool", (f"probe_{number}",), call_id="probe0000", extra={"name": NAMES[0]})
    return Message(speaker, (f"probe_{number}",))

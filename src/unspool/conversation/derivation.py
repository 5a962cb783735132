"""Finds a template's dialect, by rendering sample turns and seeing what stands around their parts."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from unspool.conversation.alphabet import common_start
from unspool.conversation.dialect import ID, NAME, OWN_FORMAT, TAG, CallFormat, Dialect, Json, Keyed, Notation, Thought
from unspool.text.capabilities import ANSWER, NAMES, QUESTION, SWITCHES, TOOLS
from unspool.text.chat import ChatTemplate
from unspool.text.messages import Call, Message

_THOUGHT, _RESULT = "probe_thought", "probe_result"
_KEYS, _TEXTS, _NUMBERS = ("probe_a", "probe_b"), ("probe_x", "probe_y"), (4217, 5328)
_IDS = ("probe0000", "probe0001")
_ASKS_FOR_OURS = re.compile(r'<tool_call>\s*\{"name": .*"arguments": ')
_THOUGHT_WORDS = re.compile("think|thought|reason", re.IGNORECASE)
_THOUGHT_CLOSERS = re.compile(r"</(?:\w+:)?think(?:ing)?>|\[/THINK\]")


class _UnreadableError(Exception):
    """The samples do not fit the form that is being tried."""


def derive(template: ChatTemplate) -> Dialect:
    samples = _Samples(template)
    result = Message("tool", (_RESULT,), call_id=_IDS[0], extra={"name": NAMES[0]})
    with_result = samples.whole(_calling({_KEYS[0]: _TEXTS[0]}), result)
    calls, end = _calls(samples) if _RESULT in with_result else (None, "")
    if calls is not None and not end:  # Such a turn ends with the marker of the next speaker.
        turn = samples.whole(_calling({_KEYS[0]: _TEXTS[0]}))
        marker = template.markers.match(with_result.removeprefix(turn).lstrip())
        end = marker[0] if marker and with_result.startswith(turn) else ""
    closing = samples.thought.closing if samples.thought else ""
    prompt = samples.whole(add_generation_prompt=True)
    asks_for_ours = calls is None and _RESULT in with_result and bool(_ASKS_FOR_OURS.search(prompt))
    return Dialect(
        OWN_FORMAT if asks_for_ours else calls,
        samples.thought,
        samples.content_header(),
        samples.content_trailer(),
        lists_tools="probe_description" in prompt,
        prints_calls=not asks_for_ours,
        ends=tuple(each for each in dict.fromkeys([samples.end_of_turn, end]) if each not in closing),
        unread_opening="" if calls else samples.call_opening(),
    )


def _calling(*arguments: dict[str, Any], content: str = "", thought: str | None = None) -> Message:
    calls = (Call(NAMES[at], json.dumps(each), _IDS[at]) for at, each in enumerate(arguments))
    return Message("assistant", (content,), thought, tuple(calls))


class _Samples:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.end_of_turn = template.capabilities.end_of_turn
        self._atom = re.compile(f"{template.markers.pattern}|{TAG.pattern}|.", re.DOTALL)
        self._prompt = self._after_question(add_generation_prompt=True)
        self.thought = self._shown_thought() or self._mentioned_thought()
        if self.thought:
            thinking = self._after_question(add_generation_prompt=True, **dict.fromkeys(SWITCHES, True))
            self.thought = replace(self.thought, opens_in_prompt=self.thought.is_open_after(thinking))
        self.plain = self.turn(Message("assistant", (ANSWER,)))
        if self.thought and self.end_of_turn and self.end_of_turn in self.thought.closing:
            # That marker ends a part of the turn, and the last one ends the turn.
            self.end_of_turn = [self.end_of_turn, *template.markers.findall(self.plain.partition(ANSWER)[2])][-1]
        if self.thought and (header := self.content_header()).strip():
            closing = self.thought.closing
            start = next(at for at in range(1, len(closing) + 1) if header.startswith(closing[at:]))
            self.thought = replace(self.thought, closing=closing[:start])

    def whole(self, *messages: Message, **template_args: Any) -> str:
        shown = self._template.capabilities.present([Message("user", (QUESTION,)), *messages])
        return self._template.sample(*shown, tools=TOOLS, **template_args)

    def turn(self, message: Message) -> str:
        """What the model would write for this message, without an empty thought."""
        text, header = self._after_question(message), self._prompt
        if self.thought and self.thought.is_closed_after(header):
            header = header.rpartition(self.thought.closing.strip())[0]
        if self.thought and self.thought.is_open_after(header):
            header = header.rpartition(self.thought.opening.strip())[0]
        if not text.startswith(header):  # The prompt may add instructions before the marker of the model's turn.
            speaker = "".join(self.atoms(header)[-1:])
            text = text.removeprefix(self.common_start(header, text))
            text = text.removeprefix(speaker) if self._template.markers.fullmatch(speaker) else text
        else:
            text = text.removeprefix(header)
        if self.thought is None:
            return text
        opening, closing = (re.escape(marker.strip()) for marker in (self.thought.opening, self.thought.closing))
        return re.sub(rf"^\s*(?:{opening})?\s*{closing}\s*", "", text)

    def content_header(self) -> str:
        header, found, _ = self.plain.partition(ANSWER)
        if not found or (self.thought is not None and self.thought.is_open_after(header)):
            return ""
        if self.thought is None:
            follows_prompt = self._after_question(Message("assistant", (ANSWER,))).startswith(self._prompt + header)
            return header if self._prompt.strip() and follows_prompt and header.strip() else ""
        # A template that closes the thought in the prompt may leave the white space after it to the model.
        prompt = self._after_question(add_generation_prompt=True, **dict.fromkeys(SWITCHES, False))
        is_left_open = self.thought.is_closed_after(prompt) and not prompt[-1].isspace()
        return header or self.thought.closing[len(self.thought.closing.rstrip()) :] * is_left_open

    def content_trailer(self) -> str:
        """Markup that closes the content, if it holds words. Markers alone never reach the reader anyway."""
        trailer, end, _ = self.plain.partition(ANSWER)[2].partition(self.end_of_turn or ANSWER)
        return trailer if end and self._template.markers.sub("", trailer).strip() else ""

    def call_opening(self) -> str:
        """What precedes a tool's name, if a marker in it tells a call from content, and the turn does not end there."""
        opening, name, _ = self.turn(_calling({})).partition(NAMES[0])
        opening = opening.partition(_IDS[0])[0].lstrip()
        ends_turn = self.end_of_turn and self.end_of_turn in opening
        is_marked = "<" in opening or TAG.search(opening)
        return opening if name and is_marked and opening not in self.plain and not ends_turn else ""

    def atoms(self, text: str) -> list[str]:
        """Markers and single characters. No seam may fall inside a marker."""
        return [match[0] for match in self._atom.finditer(text)]

    def common_start(self, first: str, second: str) -> str:
        return "".join(common_start([self.atoms(first), self.atoms(second)]))

    def common_end(self, first: str, second: str) -> str:
        return "".join(reversed(common_start([self.atoms(first)[::-1], self.atoms(second)[::-1]])))

    def _after_question(self, *messages: Message, **template_args: Any) -> str:
        return self.whole(*messages, **template_args).rpartition(QUESTION)[2]

    def _shown_thought(self) -> Thought | None:
        switches = dict.fromkeys(SWITCHES, True)
        answering = self._after_question(Message("assistant", (ANSWER,), _THOUGHT), **switches)
        calling = self._after_question(_calling({}, thought=_THOUGHT), **switches)
        before, _, rest = (answering if _THOUGHT in answering else calling).partition(_THOUGHT)
        if (tag := TAG.search(rest)) is None and ANSWER not in rest:
            return None
        if ANSWER in rest:
            # What does not also come between a thought and a call belongs to the content.
            closing = rest.partition(ANSWER)[0]
            shared = self.common_start(closing, calling.partition(_THOUGHT)[2])
            closing = shared if TAG.search(shared) and closing.removeprefix(shared).strip() else closing
        else:  # Some templates show a thought only before a call.
            closing = rest[: tag.end()] if tag else ""
        opening = self._opening(before, self._after_question(add_generation_prompt=True, **switches))
        return Thought(opening, closing) if opening.strip() and closing.strip() else None

    @staticmethod
    def _opening(before: str, prompt: str) -> str:
        """Of all that comes `before` a thought, the part that opens it."""
        if before.startswith(prompt) and before.removeprefix(prompt).strip():
            return before.removeprefix(prompt)
        if prompt.startswith(before) and prompt.removeprefix(before).strip() and not TAG.search(prompt, len(before)):
            return prompt.removeprefix(before)
        tails = [before[tag.start() :] for tag in TAG.finditer(before)][::-1]
        return next(filter(_THOUGHT_WORDS.search, tails), "".join(tails[:1]))

    def _mentioned_thought(self) -> Thought | None:
        """Many templates never show a thought, and only cut it out of earlier answers or open it in the prompt."""
        opened = self._prompt.rstrip().endswith("<think>")
        if (closer := _THOUGHT_CLOSERS.search(self._template.source + "</think>" * opened)) is None:
            return None
        return Thought(closer[0].replace("/", ""), f"\n{closer[0]}\n\n" if "<" in closer[0] else closer[0])


def _calls(samples: _Samples) -> tuple[CallFormat | None, str]:
    """The format, and the marker that ends a turn of calls."""
    for numbered in (False, True):
        try:
            reader = _CallSamples(samples, numbered)
            return reader.format(), reader.end
        except _UnreadableError:
            continue
    return None, ""


class _CallSamples:
    def __init__(self, samples: _Samples, numbered: bool) -> None:
        """Where calls are `numbered`, small numbers in their fixed text count as ids."""
        self._samples = samples
        self._ids = re.compile("|".join([*_IDS, *[r"\b[012]\b"] * numbered]))
        turn, after_answer = samples.turn(_calling({_KEYS[0]: _TEXTS[0]})), samples.plain.partition(ANSWER)[2]
        self._suffix = samples.common_end(turn, after_answer)
        if (end := samples.end_of_turn) and end in turn.partition(_TEXTS[0])[2]:
            self._suffix = turn[turn.index(end, turn.index(_TEXTS[0])) :]
        elif not self._suffix.strip() and after_answer.strip():  # Calls have an end marker of their own.
            last = "".join(samples.atoms(turn.rstrip())[-1:])
            self._suffix = turn[len(turn.rstrip()) - len(last) :] if len(last) > 1 else ""
        self.end = "".join(samples.atoms(self._suffix.strip())[:1])

    def format(self) -> CallFormat:
        one = {_KEYS[0]: _TEXTS[0]}
        opening, rest = self._around(self._text(one), NAMES[0])
        as_json = re.search(rf'\{{\s*"{_KEYS[0]}":\s*"{_TEXTS[0]}"\s*\}}', rest)
        if as_json:
            middle, closing = rest[: as_json.start()], rest[as_json.end() :]
            arguments: Json | Keyed = Json()
        else:
            middle, arguments, closing = self._keyed()
        is_told_from_content = opening.strip() or middle.strip() or self._samples.content_header().strip()
        if "probe" in opening + middle + closing + repr(arguments) or not is_told_from_content:
            raise _UnreadableError
        if self._samples.end_of_turn and self._samples.end_of_turn in opening:  # The output would end there.
            raise _UnreadableError
        between = None
        if NAMES[1] in (two := self._text(one, one)):
            call = rest.removesuffix(closing)
            before, between, after = self._around(two, NAMES[0] + call, NAMES[1] + call)
            if (before, after) != (opening, closing) or "probe" in between:
                raise _UnreadableError
        with_content = self._samples.turn(_calling(one, content=ANSWER))
        content_follows = 0 <= with_content.find(NAMES[0]) < with_content.find(ANSWER)
        form = CallFormat(opening, middle, between or None, closing, arguments, content_follows=content_follows)
        shared = self._samples.atoms(self._samples.common_start(opening, self._samples.content_trailer()))
        return replace(form, long_marker="".join(self._samples.atoms(opening)[: len(shared) + 1])) if shared else form

    def _keyed(self) -> tuple[str, Keyed, str]:
        """What precedes the arguments, how they are written, and what closes the calls."""
        samples = self._samples
        texts, numbers = self._gaps(_TEXTS), self._gaps(_NUMBERS)
        start, before_number, between, end = numbers
        after_key = samples.common_start(texts[1], before_number)
        quote = texts[2].removesuffix(between)
        if not after_key or not between or (texts[0], texts[2], texts[3]) != (start, quote + between, quote + end):
            raise _UnreadableError
        # With no quotes, the tag that follows every value is what ends a string.
        tag = TAG.search(samples.common_start(between, end))
        after_value = between[: tag.end()] if tag and not quote else ""
        if not (quote or after_value):
            raise _UnreadableError
        between, end = between.removeprefix(after_value), end.removeprefix(after_value)

        empty = self._around(self._text({}), NAMES[0])[1]
        middle = samples.common_start(start, empty)
        closing = samples.common_end(end, empty.removeprefix(middle))
        keyed = Keyed(
            opening=start.removeprefix(middle),
            after_key=after_key,
            between=between,
            closing=end.removesuffix(closing),
            empty=empty.removeprefix(middle).removesuffix(closing),
            string=(texts[1].removeprefix(after_key), quote + after_value),
            other=(before_number.removeprefix(after_key), after_value),
            escapes=quote in ("'", '"') and "probe\\n" in self._text({_KEYS[0]: "probe\n"}),
            sorts_keys=self._sorts_keys(),
        )
        return middle, replace(keyed, nested=self._notations(quote), typed_openers=self._typed_openers(keyed)), closing

    def _gaps(self, values: Sequence[Any]) -> tuple[str, str, str, str]:
        """What stands before the first key, before a value, between two arguments and after the last."""
        text = self._text(dict(zip(_KEYS, values, strict=True)))
        parts = NAMES[0], _KEYS[0], str(values[0]), _KEYS[1], str(values[1])
        _, start, before_value, between, again, end = self._around(text, *parts)
        if again != before_value:
            raise _UnreadableError
        return start, before_value, between, end

    def _typed_openers(self, keyed: Keyed) -> tuple[str, ...]:
        if not keyed.other[0]:
            return ()
        openers = []
        values: list[Any] = [True, None, [], {}]
        for value in values:
            after_key = self._text({_KEYS[0]: value}).partition(_KEYS[0] + keyed.after_key)[2]
            opener, found, _ = after_key.partition(keyed.other[1])[0].rpartition(json.dumps(value))
            openers += [opener] if found and opener != keyed.other[0] else []
        return tuple(dict.fromkeys(openers))

    def _sorts_keys(self) -> bool:
        text = self._text(dict.fromkeys(reversed(_KEYS), 5))
        return text.find(_KEYS[0]) < text.find(_KEYS[1])

    def _notations(self, quote: str) -> tuple[Notation, ...]:
        """A template may write lists in one way and objects in another."""
        spellings = {notation: notation.value.replace("Q", quote) for notation in Notation}
        value, found = {"a": ["b", True]}, []
        for sample in (value, [value]):
            text = self._text({_KEYS[0]: sample})
            found.append(next((notation for notation, spelling in spellings.items() if spelling in text), None))
        if None in found:
            raise _UnreadableError
        return tuple(dict.fromkeys(filter(None, found)))

    def _text(self, *arguments: dict[str, Any]) -> str:
        text = self._ids.sub(ID, self._samples.turn(_calling(*arguments)).removesuffix(self._suffix))
        for name in NAMES:
            before, found, after = text.partition(name)
            text = before + found + after.replace(name, NAME)
        return text

    @staticmethod
    def _around(text: str, *parts: str) -> tuple[str, ...]:
        if (match := re.fullmatch("(.*?)".join(["", *map(re.escape, parts), ""]), text, re.DOTALL)) is None:
            raise _UnreadableError
        return match.groups()

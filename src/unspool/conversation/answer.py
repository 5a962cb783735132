"""One description of an assistant's turn: perhaps a thought, then content or a value, then perhaps calls."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from unspool.constraints.protocol import Constraint, ConstraintState, Lookahead, Setup
from unspool.constraints.schema.spelling import normalised
from unspool.constraints.token_set import Allowed, TokenSet
from unspool.conversation.alphabet import Alphabet, alphabet_for
from unspool.conversation.calls import FreeAnswer, Text
from unspool.conversation.combinators import Either, Fixed, Segment, Then, Until, Value
from unspool.conversation.dialect import TAG, Thought
from unspool.conversation.toolset import Toolset
from unspool.errors import InputError, UnspoolError
from unspool.options import ANSWER_MAX_TOKENS

CLOSING_SENTENCE = "\n\nTime is up, so I answer now."
"""A model answers better after a thought that ends in words than after one that breaks off."""
_LEAST_SLACK, _MOST_SLACK = 16, 2048
"""What a thought leaves the answer beyond its shortest form: a quarter of the room, up to one of these."""


@dataclass(frozen=True)
class Thinking:
    """How one request's thought begins and ends."""

    markers: Thought
    start: Literal["in the prompt", "optional", "required"]
    limit: int | None = None
    may_use_all: bool = False
    """Whether the thought is left alone, even if it then leaves no room for an answer."""


@dataclass(frozen=True, eq=False)
class Answer(Constraint):
    value: Constraint | None
    tools: Toolset | None
    thinking: Thinking | None
    content_header: str

    @property
    def textual(self) -> bool:  # type: ignore[override]
        return self.value is not None and self.value.textual

    @property
    def has_visual(self) -> bool:  # type: ignore[override]
        return self.value is not None and self.value.has_visual

    def start(self, setup: Setup) -> "AnswerState":
        return _Builder(self, setup).state()

    def parse_with(self, setup: Setup, tokens: Sequence[int]) -> Any:
        if self.tools is None and self.value is None:
            return None
        last = self.start(setup).segment.after(tokens)
        if last is None or not last.complete:
            raise UnspoolError("the output is not a whole answer")
        if self.tools is not None and (calls := last.read(final=True).calls):
            return self.tools.value(calls, setup)
        if self.value is None or not isinstance(value := last.current, Value):
            return None
        return self.value.parse_with(value.setup, value.tokens)

    def default_max_tokens(self, setup: Setup) -> int | None:
        """A thought's own budget comes on top of what the answer would get."""
        own = self.value.default_max_tokens(setup) if self.value and self.tools is None else None
        if self.thinking is None:
            return own
        if self.thinking.limit is None:
            # A value that may be long, such as an image, leaves as much again for the thought.
            return None if own is None or 2 * own <= ANSWER_MAX_TOKENS else 2 * own
        markers = self.thinking.markers.opening + self.thinking.markers.closing + self.content_header
        alphabet = alphabet_for(setup)
        thought = self.thinking.limit + len(alphabet.spell(alphabet.encode(markers)))
        return (own or ANSWER_MAX_TOKENS) + thought + _LEAST_SLACK

    def nearest(self, setup: Setup, text: str) -> list[int] | None:
        return self.value.nearest(setup, text) if self.value else None

    def text_tokens(self) -> Allowed | None:
        return self.value.text_tokens() if self.value else None

    def negative_suffix(self, setup: Setup) -> Sequence[int]:
        return self.value.negative_suffix(setup) if self.value else ()


class _Builder:
    """Puts the combinators together for one request."""

    def __init__(self, answer: Answer, setup: Setup) -> None:
        self._answer = answer
        self._setup = setup
        self._alphabet: Alphabet = alphabet_for(setup)
        thinking = answer.thinking
        closing = thinking.markers.closing if thinking else ""
        self._gap = closing[len(closing.rstrip()) :]
        self._header = answer.content_header.strip() and answer.content_header
        spaces = [space for space in (self._gap, answer.content_header) if space.isspace()]
        if answer.value is not None and answer.tools is not None and not answer.tools.required:
            spaces += ["\n", "\n\n", " "]  # Else only the value could follow them, and the call would be lost.
        self._calls = answer.tools.start(self._alphabet, setup, spaces) if answer.tools else None
        self._value = self._start_value(setup.budget)

    def state(self) -> "AnswerState":
        thinking = self._answer.thinking
        root = self._reply(after_thought=False) if thinking is None else self._with_thought(thinking)
        return AnswerState(root, self._value, self._alphabet.size)

    def _start_value(self, budget: int) -> Value | None:
        constraint, tools = self._answer.value, self._answer.tools
        if constraint is None or (tools is not None and tools.required):
            return None
        # A prefix that starts the value is the value's own.
        is_first = self._answer.thinking is None and not self._header and tools is None
        setup = replace(self._setup, budget=budget, prefix=self._setup.prefix if is_first else ())
        state = constraint.start(setup)
        if tools is not None and state.keeps_budget:
            raise InputError(f'{type(constraint).__name__} cannot be combined with tools; set tool_choice="none"')
        text_tokens = constraint.text_tokens()
        return Value(
            self._alphabet, state, setup, None if text_tokens is None else TokenSet.of(text_tokens, setup.vocab_size)
        )

    def _reply(self, *, after_thought: bool) -> Segment:
        """What follows the thought."""
        calls, tools = self._calls, self._answer.tools
        if calls is not None and tools is not None and tools.required:
            return calls
        if self._value is not None:
            content = self._after(self._header or self._gap * after_thought, self._value, decides=bool(self._header))
            return content if calls is None else Either([calls, content])
        has_marker = calls is not None and bool(calls.rules.marker)
        trims = after_thought or self._answer.content_header.isspace()
        text = Text(self._alphabet, trims, calls if has_marker else None)
        content = self._after(self._header, text, decides=True, may_end=True)
        # With no marker, a call in the middle of a text could not be told from JSON that the text quotes.
        return content if calls is None or (has_marker and not self._header) else Either([calls, content])

    def _after(self, markup: str, rest: Segment, *, decides: bool = False, may_end: bool = False) -> Segment:
        if not markup:
            return rest
        return Then(self._alphabet, Fixed(self._alphabet, self._alphabet.encode(markup), decides), rest, may_end)

    def _with_thought(self, thinking: Thinking) -> Segment:
        alphabet, may_end = self._alphabet, thinking.may_use_all
        opening = "" if thinking.start == "in the prompt" else thinking.markers.opening.rstrip()
        before, marker, after = _split(thinking.markers.closing)
        overhead = sum(len(self._spell(each)) for each in (opening, before + marker, after))
        limit = self._limit(thinking, self._setup.budget - overhead)

        sentence, cut = self._spell(CLOSING_SENTENCE), self._spell(marker)
        if limit > len(sentence):
            cut = self._spell(CLOSING_SENTENCE + before + marker)
            limit -= len(sentence)
        # Where an end token closes the thought, the model must be free to choose it.
        free = alphabet.everything.including(self._spell(marker))
        until = Until(alphabet, alphabet.encode(marker), max(limit, len(self._setup.prefix)), cut, free)
        rest = self._after(after, self._reply(after_thought=True), may_end=may_end)
        thought = Then(alphabet, until, rest, may_end)

        if thinking.start == "in the prompt":
            calls, is_marked = self._calls, bool(thinking.markers.opening)
            if calls is None or (is_marked and not calls.rules.marker):
                return thought
            if calls.rules.marker and not is_marked:
                return FreeAnswer(until, rest, calls)
            # Some models call at once, and never close the thought that their prompt opened.
            return Either([calls, thought])
        if thinking.start == "required":
            return self._after(opening, thought)
        openings = dict.fromkeys([opening, opening.lstrip()])
        options = [self._after(each, thought, decides=True, may_end=may_end) for each in openings]
        return Either([*options, self._reply(after_thought=False)])

    def _limit(self, thinking: Thinking, room: int) -> float:
        """The most tokens of thought after which the answer still has what it needs, and some to spare."""
        asked = math.inf if thinking.limit is None else thinking.limit
        if thinking.may_use_all:
            return asked
        constraint = self._answer.value
        longest = constraint.default_max_tokens(self._setup) if constraint and self._calls is None else None
        if self._value is not None and self._value.state.keeps_budget:
            # Such a constraint must know its budget from the start.
            room -= len(self._alphabet.encode(self._header or self._gap))
            limit = max(0, int(min(asked, room - (longest or room // 2))))
            self._value = self._start_value(max(0, room - limit))
            return limit
        shortest = len(self._reply(after_thought=True).ending(room, ()) or ())
        spare = max(0, room - shortest)
        slack = min(spare // 4, _MOST_SLACK) if longest is None else min(spare // 2, longest)
        return asked if asked + min(slack, _LEAST_SLACK) <= spare else spare - slack

    def _spell(self, markup: str) -> list[int]:
        return self._alphabet.spell(self._alphabet.encode(markup))


def _split(closing: str) -> tuple[str, str, str]:
    """White space, the marker that ends a thought, and any further markers. White space after those is the answer's."""
    text = closing.strip()
    if not text:
        return "", closing, ""
    tag = TAG.match(text)
    marker = tag[0] if tag else text.partition("\n")[0]
    return closing[: closing.index(text)], marker, text.removeprefix(marker)


class AnswerState(ConstraintState):
    """A segment, as the loop sees a constraint."""

    loose = True

    def __init__(self, segment: Segment, value: Value | None, size: int) -> None:
        self.segment = segment
        self._value = value
        """The caller's constraint, as far as it has come."""
        self._size = size
        self._is_dead = False
        self.keeps_budget = value is not None and bool(value.state.keeps_budget)

    def copy(self) -> "AnswerState":
        twin = object.__new__(AnswerState)
        twin.__dict__.update(self.__dict__)
        return twin

    def advance(self, token: int) -> None:
        after = self.segment.step(token)
        self.segment, self._is_dead = after or self.segment, self._is_dead or after is None
        if self._value is not None and isinstance(current := self.segment.current, Value):
            self._value = current

    def allowed(self) -> TokenSet:
        return TokenSet.of(() if self._is_dead else self.segment.allowed(), self._size)

    def permits(self, token: int, setup: Setup) -> bool:
        return 0 <= token < self._size and not self._is_dead and self.segment.step(token) is not None

    def completed_by(self, tokens: Sequence[int], setup: Setup) -> bool:
        return not self._is_dead and self.segment.completed_by(tokens)

    def shortest_completion(self, setup: Setup, room: int, hint: Sequence[int]) -> list[int] | None:
        return None if self._is_dead else self.segment.ending(room, hint)

    def forced(self) -> Sequence[int]:
        return self.segment.forced()

    def likely(self) -> Sequence[int]:
        return self.segment.likely()

    def poor_substitutes(self, wanted: int | None) -> TokenSet | None:
        return self.segment.poor_substitutes(wanted)

    def lookahead(self, token: int) -> Lookahead | None:
        return self.segment.lookahead(token)

    def neutral(self) -> TokenSet | None:
        # An answer that may end needs no ending, so no token has to be checked against one.
        return None if self.segment.in_free_text else self.segment.neutral()

    def withheld(self) -> Sequence[int]:
        withheld: Sequence[int] = self._of_value("withheld", tuple)()
        return withheld

    def partial(self) -> Any:
        return self._value.state.partial() if self._value else None

    @property
    def complete(self) -> bool:
        return not self._is_dead and self.segment.complete

    @property
    def in_free_text(self) -> bool:  # type: ignore[override]
        return self.segment.in_free_text

    @property
    def is_tentative(self) -> bool:  # type: ignore[override]
        return self.segment.current.is_tentative

    @property
    def in_thought(self) -> bool:  # type: ignore[override]
        return not self.segment.answering

    @property
    def takes_end_tokens(self) -> bool:  # type: ignore[override]
        return isinstance(self.segment.current, Until | Fixed)

    @property
    def meaning(self) -> Hashable:
        """What tells one finished answer with calls from another."""
        parts = self.segment.read(final=self.complete)
        if not parts.calls or not self.complete:
            return None
        return parts.thought, parts.content, *((tool, normalised(json)) for tool, json in parts.calls)

    @property
    def steered(self) -> bool:  # type: ignore[override]
        return bool(self._of_value("steered", False))

    @property
    def visual(self) -> bool:  # type: ignore[override]
        return bool(self._of_value("visual", False))

    def _of_value(self, name: str, otherwise: Any) -> Any:
        current = self.segment.current
        return getattr(current.state, name) if isinstance(current, Value) else otherwise

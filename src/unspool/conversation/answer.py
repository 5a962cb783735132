"""The constraint for an assistant's whole turn: perhaps a thought, then content or a value, then perhaps calls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

from unspool.constraints.guide import Guide, start_state
from unspool.constraints.protocol import Constraint, ConstraintState, Setup
from unspool.constraints.token_set import Allowed, TokenSet
from unspool.conversation.alphabet import alphabet_for
from unspool.conversation.calls import Calls
from unspool.conversation.dialect import TAG, Thought
from unspool.conversation.parts import Content, Marker, Part, Preamble, Reasoning
from unspool.conversation.reader import Said, is_whole
from unspool.conversation.state import AnswerState, StartedValue
from unspool.conversation.tools import Toolset
from unspool.errors import InputError, UnspoolError
from unspool.options import ANSWER_MAX_TOKENS

CLOSING_SENTENCE = "\n\nTime is up, so I answer now."
"""A model answers better after a thought that ends in words than after one that breaks off."""
_LEAST_SLACK, _MOST_SLACK = 16, 2048
"""A thought leaves the answer its shortest form and a quarter of the other room, within these bounds."""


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
    content_header: str = ""
    content_trailer: str = ""
    preamble: Thought | None = None

    @property
    def textual(self) -> bool:  # type: ignore[override]
        return self.value is not None and self.value.textual

    @property
    def has_visual(self) -> bool:  # type: ignore[override]
        return self.value is not None and self.value.has_visual

    def start(self, setup: Setup) -> AnswerState:
        return _Builder(self, setup).build()

    def read(self, guide: Guide, replayed: Sequence[int] | None, before_closing: Sequence[int] | None) -> Said:
        """A finished answer with its value, from the state that has constrained it.

        `replayed` is the answer's tokens if the guide's state took others, as when a stop string has cut them.
        `before_closing` is the tokens before a limit changed the output: a call that was not whole by then is left out.
        """
        state = guide.state if replayed is None else guide.state_after(replayed)
        assert isinstance(state, AnswerState)
        if not state.complete:
            raise UnspoolError("the output is not a whole answer")
        said = state.path.read(final=True)

        if self.tools is not None and said.calls:
            calls = said.calls
            if before_closing is not None:
                meant = guide.state_after(before_closing)
                assert isinstance(meant, AnswerState)
                calls = meant.path.read(final=True).calls if meant.complete else meant.partial().calls
            calls = tuple(takewhile(is_whole, calls))
            return said._replace(calls=calls, value=self.tools.value(calls, guide.setup) or None)
        if self.value is None or state.value is None or isinstance(state.path.part, Part | Calls):
            return said
        return said._replace(value=self.value.parse_with(state.value.setup, state.path.value_tokens))

    def default_max_tokens(self, setup: Setup) -> int | None:
        """A thought's own budget comes on top of what the answer would get."""
        own = self.value.default_max_tokens(setup) if self.value and self.tools is None else None
        if self.thinking is None:
            return own
        if self.thinking.limit is None:
            # A value that may be long, such as an image, leaves as much again for the thought.
            return None if own is None or 2 * own <= ANSWER_MAX_TOKENS else 2 * own
        markup = self.thinking.markers.opening + self.thinking.markers.closing + self.content_header
        thought = self.thinking.limit + len(alphabet_for(setup).tokenize_markup(markup))
        return (own or ANSWER_MAX_TOKENS) + thought + _LEAST_SLACK

    def nearest(self, setup: Setup, text: str) -> list[int] | None:
        return self.value.nearest(setup, text) if self.value else None

    def text_tokens(self) -> Allowed | None:
        return self.value.text_tokens() if self.value else None

    def negative_suffix(self, setup: Setup) -> Sequence[int]:
        return self.value.negative_suffix(setup) if self.value else ()


class _Builder:
    """Links the parts of one request's answer. Each method returns the parts that may come first."""

    def __init__(self, answer: Answer, setup: Setup) -> None:
        self._answer = answer
        self._setup = setup
        self._alphabet = alphabet_for(setup)
        closing = answer.thinking.markers.closing if answer.thinking else ""
        self._gap = closing[len(closing.rstrip()) :]
        """The white space between a thought and the answer."""
        self._header = answer.content_header if answer.content_header.strip() else ""

        spaces = [space for space in (self._gap, answer.content_header) if space.isspace()]
        if answer.value is not None and answer.tools is not None and not answer.tools.required:
            spaces += ["\n", "\n\n", " "]  # Otherwise only the value could follow them, and the call would be lost.
        self._calls = answer.tools.start(self._alphabet, setup, spaces) if answer.tools else None
        self._value = self._start_value(setup.budget)

    def build(self) -> AnswerState:
        thinking = self._answer.thinking
        return self._state(self._reply(after_thought=False) if thinking is None else self._with_thought(thinking))

    def _state(self, first: Sequence[ConstraintState]) -> AnswerState:
        return AnswerState(first, self._alphabet, self._setup, self._value)

    def _start_value(self, budget: int) -> StartedValue | None:
        constraint, tools = self._answer.value, self._answer.tools
        if constraint is None or (tools is not None and tools.required):
            return None
        # A prefix that starts the value is the value's own.
        is_first = self._answer.thinking is None and not self._header and tools is None
        setup = replace(self._setup, budget=budget, prefix=self._setup.prefix if is_first else ())
        state = start_state(constraint, setup)
        if tools is not None and state.keeps_budget:
            raise InputError(f'{type(constraint).__name__} cannot be combined with tools; set tool_choice="none"')
        text_tokens = constraint.text_tokens()
        return StartedValue(state, setup, None if text_tokens is None else TokenSet.of(text_tokens, setup.vocab_size))

    def _reply(self, *, after_thought: bool, omitted: str = "") -> Sequence[ConstraintState]:
        """What follows the thought. Free content loses the markup that is to be `omitted`."""
        calls, tools = self._calls, self._answer.tools
        if calls is not None and tools is not None and tools.required:
            return [calls]
        if self._value is not None:
            lead = self._header or (self._gap if after_thought else "")
            content = self._marked(lead, [self._value.state], decides=bool(self._header))
            return content if calls is None else [calls, *content]

        # Without a marker, a call in the middle of a text could not be told from JSON that the text quotes.
        within_text = calls if calls is not None and calls.markers else None
        trims = after_thought or self._answer.content_header.isspace()
        markup = [self._alphabet.encode(each) for each in (omitted, self._answer.content_trailer) if each]
        text = Content(alphabet=self._alphabet, trims=trims, calls=within_text, omitted=markup)
        if after_thought and self._answer.thinking is not None and self._answer.thinking.markers.opening:
            text.repeated = self._alphabet.encode(_split(self._answer.thinking.markers.closing)[1])
        if calls is not None:
            text.drafts, text.draft_markers = calls, calls.rules.draft_markers
        content = self._marked(self._header, [text], decides=True, may_end=True)
        if calls is None or (calls.rules.needs_marker and not self._header):
            return content
        return [calls, *self._preamble(calls, text), *content]

    def _preamble(self, calls: Calls, content: Content) -> Sequence[ConstraintState]:
        if (markers := self._answer.preamble) is None:
            return []
        _, marker, further = _split(markers.closing)
        answer = self._marked(self._header, [replace(content, trims=False, text=b"\n\n")], decides=True, may_end=True)
        words = Preamble(
            alphabet=self._alphabet,
            marker=self._alphabet.encode(marker),
            left=math.inf,
            cut=(),
            free=self._alphabet.everything.including(self._alphabet.tokenize_markup(marker)),
            then=self._marked(further, [calls, *answer], may_end=True),
            may_end=True,
        )
        return self._marked(markers.opening, [words], decides=True, may_end=True)

    def _marked(
        self, markup: str, then: Sequence[ConstraintState], *, decides: bool = False, may_end: bool = False
    ) -> Sequence[ConstraintState]:
        if not markup:
            return then
        text = self._alphabet.encode(markup)
        return [Marker(alphabet=self._alphabet, text=text, then=then, decides=decides, may_end=may_end)]

    def _with_thought(self, thinking: Thinking) -> Sequence[ConstraintState]:
        opening = "" if thinking.start == "in the prompt" else thinking.markers.opening.rstrip()
        thought = self._thought(thinking, opening)
        if thinking.start == "required":
            return self._marked(opening, [thought])
        if thinking.start == "optional":
            first: list[ConstraintState] = []
            for spelling in dict.fromkeys([opening, opening.lstrip()]):
                first += self._marked(spelling, [thought], decides=True, may_end=thinking.may_use_all)
            return [*first, *self._reply(after_thought=False)]

        calls, is_marked = self._calls, bool(thinking.markers.opening)
        if calls is None or (is_marked and not calls.markers):
            return [thought]
        if calls.markers and not is_marked:
            # A model without markers for a thought takes it for its answer, so it means a call that it writes there.
            return [replace(thought, calls=calls, may_end=False)]
        # Some models call at once, and never close the thought that their prompt opened.
        return [calls, thought]

    def _thought(self, thinking: Thinking, opening: str) -> Reasoning:
        alphabet, tokenize = self._alphabet, self._alphabet.tokenize_markup
        space, marker, further = _split(thinking.markers.closing)
        overhead = sum(len(tokenize(markup)) for markup in (opening, space + marker, further))
        limit = self._limit(thinking, self._setup.budget - overhead)

        cut = tokenize(marker)
        if limit > len(tokenize(CLOSING_SENTENCE)):
            cut = tokenize(CLOSING_SENTENCE + space + marker)
            limit -= len(tokenize(CLOSING_SENTENCE))
        drafts = self._calls if thinking.markers.opening else None
        # A model whose thought was cut often goes on to close it itself.
        after_cut = self._reply(after_thought=True, omitted=marker + further + self._header if marker.strip() else "")
        return Reasoning(
            alphabet=alphabet,
            marker=alphabet.encode(marker),
            left=max(limit, len(self._setup.prefix)),
            cut=cut,
            free=alphabet.everything.including(tokenize(marker)),  # The marker may be an end token.
            then=self._marked(further, self._reply(after_thought=True), may_end=thinking.may_use_all),
            after_cut=self._marked(further, after_cut, may_end=thinking.may_use_all),
            given=len(self._setup.prefix),
            drafts=drafts,
            draft_markers=[*drafts.markers, *drafts.rules.draft_markers] if drafts else (),
            may_end=thinking.may_use_all,
        )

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
        shortest = self._state(self._reply(after_thought=True)).shortest_completion(self._setup, room, ())
        spare = max(0, room - len(shortest or ()))
        slack = min(spare // 4, _MOST_SLACK) if longest is None else min(spare // 2, longest)
        return asked if asked + min(slack, _LEAST_SLACK) <= spare else spare - slack


def _split(closing: str) -> tuple[str, str, str]:
    """White space, the marker that ends a thought, and any further markers. White space after those is the answer's."""
    text = closing.strip()
    if not text:
        return "", closing, ""
    tag = TAG.match(text)
    marker = tag[0] if tag else text.partition("\n")[0]
    return closing[: closing.index(text)], marker, text.removeprefix(marker)

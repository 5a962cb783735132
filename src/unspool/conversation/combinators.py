"""The pieces that an answer is described with. One description both constrains the tokens and reads them.

A segment is a place in an answer. It never changes: a token leads to another segment, so forks share them freely.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import NamedTuple

from unspool.constraints.guide import find_ending
from unspool.constraints.protocol import ConstraintState, Lookahead, Setup, can_end_with
from unspool.constraints.token_set import TokenSet
from unspool.conversation.alphabet import Alphabet, overlap, unmarked


class Parts(NamedTuple):
    """What has been said. From one token to the next, each part only grows."""

    thought: bytes = b""
    content: bytes = b""
    calls: tuple[tuple[str, bytes], ...] = ()
    """Each call's tool, and its arguments as JSON."""
    thought_tokens: int = 0

    def then(self, later: "Parts") -> "Parts":
        thought, tokens = self.thought + later.thought, self.thought_tokens + later.thought_tokens
        return Parts(thought, self.content + later.content, self.calls + later.calls, tokens)


class Segment(ABC):
    @abstractmethod
    def step(self, token: int) -> "Segment | None":
        """None if the token is not legal here."""

    @abstractmethod
    def allowed(self) -> TokenSet:
        """The legal tokens, and perhaps some that `step` refuses."""

    @abstractmethod
    def ending(self, room: int, hint: Sequence[int]) -> list[int] | None:
        """Tokens that take it to its end: at most `room` of them, else the fewest found."""

    @property
    def complete(self) -> bool:
        """Whether the output may end here."""
        return False

    @property
    def overflow(self) -> bytes | None:
        """Once what follows has taken over: the part of the last token that belongs to that."""
        return None

    @property
    def decided(self) -> bool:
        """Whether enough has been written to rule out the other options of an `Either`."""
        return False

    @property
    def current(self) -> "Segment":
        """The innermost segment that takes the next token."""
        return self

    @property
    def answering(self) -> bool:
        """Whether the thought and its markers lie behind."""
        return False

    @property
    def in_free_text(self) -> bool:
        return False

    @property
    def is_tentative(self) -> bool:
        return False

    def forced(self) -> Sequence[int]:
        return ()

    def likely(self) -> Sequence[int]:
        return ()

    def poor_substitutes(self, wanted: int | None) -> TokenSet | None:
        return None

    def lookahead(self, token: int) -> Lookahead | None:
        return None

    def neutral(self) -> TokenSet | None:
        """Tokens after which every ending still serves."""
        return None

    def read(self, final: bool) -> Parts:
        """Unless this is `final`, what may yet turn out to be a marker is held back."""
        return Parts()

    def after(self, tokens: Iterable[int]) -> "Segment | None":
        segment: Segment | None = self
        for token in tokens:
            segment = segment and segment.step(token)
        return segment

    def completed_by(self, tokens: Sequence[int]) -> bool:
        last = self.after(tokens)
        return last is not None and last.complete


def union(sets: Iterable[TokenSet]) -> TokenSet:
    return functools.reduce(TokenSet.__or__, sets)


@dataclass(eq=False)
class Fixed(Segment):
    """These bytes, in any tokens."""

    alphabet: Alphabet
    text: bytes
    decides: bool = False
    spill: bytes = b""

    def step(self, token: int) -> "Fixed | None":
        piece = self.alphabet.piece(token)
        if not (self.text.startswith(piece) or piece.startswith(self.text)):
            return None
        return Fixed(self.alphabet, self.text[len(piece) :], self.decides, piece[len(self.text) :])

    def allowed(self) -> TokenSet:
        return TokenSet.of(self.alphabet.prefixes(self.text), self.alphabet.size)

    def ending(self, room: int, hint: Sequence[int]) -> list[int]:
        return self.alphabet.spell(self.text)

    def forced(self) -> Sequence[int]:
        return self.alphabet.spell_start(self.text)

    @property
    def overflow(self) -> bytes | None:
        return None if self.text else self.spill

    @property
    def decided(self) -> bool:
        return self.decides and not self.text


@dataclass(eq=False)
class Until(Segment):
    """A thought: free text up to a marker. After `left` more tokens, the tokens of `cut` end it."""

    alphabet: Alphabet
    marker: bytes
    left: float
    cut: Sequence[int]
    free: TokenSet
    text: bytes = b""
    count: int = 0
    spill: bytes | None = None

    def step(self, token: int) -> "Until | None":
        piece, cut = self.alphabet.piece(token), self.cut
        text = self.text + piece
        at = text.find(self.marker, max(0, len(self.text) - len(self.marker) + 1))
        if at >= 0:
            return replace(self, text=text[:at], count=self.count + 1, spill=text[at + len(self.marker) :])
        if self.left <= 0 and token == cut[0]:
            cut = cut[1:]
        elif self.left <= 0:  # Where the room is tight, the bare marker must do.
            if (written := overlap(text, self.marker)) < len(piece):
                return None
            cut = self.alphabet.spell(self.marker[written:])
        return Until(self.alphabet, self.marker, self.left - 1, cut, self.free, text, self.count + 1)

    def allowed(self) -> TokenSet:
        return self.free if self.left > 0 else TokenSet.of(self.cut[:1], self.alphabet.size)

    def ending(self, room: int, hint: Sequence[int]) -> list[int]:
        return self.alphabet.spell(self.marker[overlap(self.text, self.marker) :])

    def forced(self) -> Sequence[int]:
        return () if self.left > 0 else self.cut

    def neutral(self) -> TokenSet | None:
        if self.left <= 0 or overlap(self.text, self.marker):
            return None
        return self.alphabet.made_of(all_but(self.marker[0]))

    def read(self, final: bool) -> Parts:
        held = 0 if final or self.spill is not None else overlap(self.text, self.marker)
        return Parts(thought=unmarked(self.text[: len(self.text) - held]).strip(), thought_tokens=self.count)

    @property
    def overflow(self) -> bytes | None:
        return self.spill


@functools.cache
def all_but(byte: int) -> bytes:
    return bytes(other for other in range(256) if other != byte)


@dataclass(eq=False)
class Value(Segment):
    """The caller's own constraint."""

    alphabet: Alphabet
    state: ConstraintState
    setup: Setup
    text_tokens: TokenSet | None
    tokens: tuple[int, ...] = ()
    text: bytes = b""
    _ending: list[int] | None = None

    def step(self, token: int) -> "Value | None":
        is_forced_end = token in self.setup.eos_tokens and token in self.forced()[:1]
        if not (is_forced_end or self.state.permits(token, self.setup)):
            return None
        state = self.state.copy()
        state.advance(token)
        is_text = self.text_tokens is None or token in self.text_tokens
        text = self.text + self.alphabet.vocabulary.pieces[token] * is_text
        return Value(self.alphabet, state, self.setup, self.text_tokens, (*self.tokens, token), text)

    def allowed(self) -> TokenSet:
        return TokenSet.of(self.state.allowed(), self.alphabet.size)

    def ending(self, room: int, hint: Sequence[int]) -> list[int] | None:
        # Behind a thought, the same segment is asked again and again.
        if self._ending is None or len(self._ending) > room:
            self._ending = find_ending(self.state, self.setup, room, hint)
        return self._ending

    def completed_by(self, tokens: Sequence[int]) -> bool:
        return tokens == self._ending or can_end_with(self.state, tokens, self.setup)

    def forced(self) -> Sequence[int]:
        return [int(token) for token in self.state.forced()]

    def likely(self) -> Sequence[int]:
        return [int(token) for token in self.state.likely()]

    def poor_substitutes(self, wanted: int | None) -> TokenSet | None:
        tokens: TokenSet | None = self.state.poor_substitutes(wanted)
        return tokens

    def lookahead(self, token: int) -> Lookahead | None:
        lookahead: Lookahead | None = self.state.lookahead(token)
        return lookahead

    def neutral(self) -> TokenSet | None:
        neutral: TokenSet | None = self.state.neutral()
        return neutral

    def read(self, final: bool) -> Parts:
        return Parts(content=self.text)

    @property
    def complete(self) -> bool:
        return self.state.complete

    @property
    def answering(self) -> bool:
        return bool(self.tokens)

    @property
    def in_free_text(self) -> bool:
        return bool(self.state.in_free_text)

    @property
    def is_tentative(self) -> bool:
        return bool(self.state.is_tentative)


@dataclass(eq=False)
class Then(Segment):
    """One segment after another. With `may_end`, the output may also end within the first, as free text does."""

    alphabet: Alphabet
    first: Segment
    second: Segment
    may_end: bool = False

    def step(self, token: int) -> Segment | None:
        if self._in_second:
            second = self.second.step(token)
            return second and Then(self.alphabet, self.first, second)
        if (first := self.first.step(token)) is None:
            return None
        second = self.second.after(self.alphabet.spell(first.overflow)) if first.overflow else self.second
        return second and Then(self.alphabet, first, second, self.may_end)

    def allowed(self) -> TokenSet:
        if not self._in_second and isinstance(self.first, Fixed) and isinstance(self.second.current, Until):
            return self.first.allowed().including(self.alphabet.extensions(self.first.text))
        return self._active.allowed()

    def ending(self, room: int, hint: Sequence[int]) -> list[int] | None:
        if self._in_second:
            return self.second.ending(room, hint)
        if self.may_end:
            return []
        first = self.first.ending(room, ())
        second = None if first is None else self.second.ending(room - len(first), ())
        return None if first is None or second is None else first + second

    def completed_by(self, tokens: Sequence[int]) -> bool:
        if self._in_second:
            return self.second.completed_by(tokens)
        segment: Segment | None = self
        for at, token in enumerate(tokens):
            segment = segment and segment.step(token)
            if not isinstance(segment, Then):
                return False
            if segment._in_second:
                return segment.second.completed_by(tokens[at + 1 :])
        return self.may_end

    def forced(self) -> Sequence[int]:
        return self._active.forced()

    def likely(self) -> Sequence[int]:
        return self._active.likely()

    def poor_substitutes(self, wanted: int | None) -> TokenSet | None:
        return self._active.poor_substitutes(wanted)

    def lookahead(self, token: int) -> Lookahead | None:
        return self._active.lookahead(token)

    def neutral(self) -> TokenSet | None:
        return self._active.neutral()

    def read(self, final: bool) -> Parts:
        return self.first.read(final).then(self.second.read(final)) if self._in_second else self.first.read(final)

    @property
    def complete(self) -> bool:
        return self.second.complete if self._in_second else self.may_end

    @property
    def decided(self) -> bool:
        return self.first.decided or (self._in_second and self.second.decided)

    @property
    def current(self) -> Segment:
        return self._active.current

    @property
    def answering(self) -> bool:
        return self._in_second and self.second.answering

    @property
    def in_free_text(self) -> bool:
        return self.second.in_free_text if self._in_second else self.may_end

    @property
    def _in_second(self) -> bool:
        return self.first.overflow is not None

    @property
    def _active(self) -> Segment:
        return self.second if self._in_second else self.first


@dataclass(eq=False)
class Either(Segment):
    """All options are followed while the output fits them. Where it ends undecided, the last that is complete holds."""

    options: Sequence[Segment]

    def step(self, token: int) -> Segment | None:
        alive = [after for option in self.options if (after := option.step(token)) is not None]
        alive = [option for option in alive if option.decided][:1] or alive
        return Either(alive) if len(alive) > 1 else alive[0] if alive else None

    def allowed(self) -> TokenSet:
        if self.options[-1].current.in_free_text:  # Any token will do, so the others' masks are not needed.
            return self.options[-1].allowed()
        return union(option.allowed() for option in self.options)

    def ending(self, room: int, hint: Sequence[int]) -> list[int] | None:
        if self.complete:
            return []
        endings = (option.ending(room, hint) for option in self.options)
        checked = (tokens for tokens in endings if tokens is not None and self.completed_by(tokens))
        return min(checked, key=len, default=None)

    def poor_substitutes(self, wanted: int | None) -> TokenSet | None:
        """Those of the content, which is the last option, unless they begin a thought or a call."""
        poor = self.options[-1].poor_substitutes(wanted)
        return None if poor is None else poor - union(option.allowed() for option in self.options[:-1])

    def lookahead(self, token: int) -> Lookahead | None:
        if self.in_free_text:
            return None
        takers = [option for option in self.options if option.step(token) is not None]
        return takers[0].lookahead(token) if len(takers) == 1 else None

    def read(self, final: bool) -> Parts:
        if final:
            return self._holding.read(final)
        readings = [option.read(final) for option in self.options]
        return Parts(content=commonprefix([parts.content for parts in readings]) or b"")  # noqa: RUF071 (not paths)

    @property
    def complete(self) -> bool:
        return any(option.complete for option in self.options)

    @property
    def current(self) -> Segment:
        return self._holding.current

    @property
    def answering(self) -> bool:
        return self._holding.answering

    @property
    def in_free_text(self) -> bool:
        return self._holding.in_free_text

    @property
    def _holding(self) -> Segment:
        return next((option for option in reversed(self.options) if option.complete), self.options[-1])

"""The states for the parts of an answer.

Each part is a `ConstraintState`, as the caller's own constraint is. A marker or a thought names the parts that may
follow it.
"""

import codecs
import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from unspool.constraints.protocol import ConstraintState, Setup
from unspool.constraints.token_set import Allowed, TokenSet
from unspool.conversation.alphabet import Alphabet, overlap, unmarked
from unspool.conversation.calls import Calls
from unspool.conversation.reader import Said

_LONGEST_CHARACTER = 4


@dataclass(eq=False, kw_only=True)
class Part(ConstraintState):
    """A part that reads bytes. With `calls`, their marker may interrupt it."""

    alphabet: Alphabet
    text: bytes = b""
    calls: Calls | None = None
    then: Sequence[ConstraintState] = ()
    """The parts that may come next."""
    may_end: bool = False
    """Whether the output may end within this part."""
    overflow: bytes | None = None
    """Once the part is over: what of its last token belongs to the next."""
    drafts: Calls | None = None
    """Calls that may follow one of `draft_markers`. They count only if the model ends its turn with them."""
    draft_markers: Sequence[bytes] = ()
    draft: Calls | None = None
    draft_start: int = 0

    def copy(self) -> Self:
        return copy.copy(self)

    def permits(self, token: int, setup: Setup) -> bool:
        return True

    @property
    def complete(self) -> bool:
        return self.may_end

    def read(self, final: bool) -> Said:
        """Unless this is `final`, what may yet turn out to be a marker is held back."""
        return Said()

    def _before(self, markers: Sequence[bytes]) -> bytes:
        """The text without an end that begins one of the markers."""
        return self.text[: len(self.text) - max((overlap(self.text, marker) for marker in markers), default=0)]

    def _far_from(self, markers: Sequence[bytes]) -> TokenSet | None:
        """The tokens that neither begin one of the markers nor go on with one."""
        if any(overlap(self.text, marker) for marker in markers):
            return None
        return self.alphabet.without(bytes(marker[0] for marker in markers))

    @property
    def _call_markers(self) -> list[bytes]:
        return [*(self.calls.markers if self.calls else ()), *self.draft_markers]

    def _follow_draft(self, piece: bytes) -> None:
        """The text has just gained this piece."""
        if self.draft is not None:
            before, self.draft = self.draft, self.draft.after(piece)
            if self.draft is None and piece.isspace() and before.complete:
                self.draft = before
        if self.draft is not None or self.drafts is None:
            return
        if found := find_marker(self.text, len(self.text) - len(piece), self.draft_markers):
            self.draft_start = found[0]
            self.draft = self.drafts.begun(self.text[self.draft_start :])

    def _text_and_calls(self, final: bool, markers: Sequence[bytes]) -> tuple[bytes, Said]:
        if self.draft is not None and (self.draft.complete or not final):
            return self.text[: self.draft_start].rstrip(), self.draft.read(final=True) if final else Said()
        return self.text if final else self._before([*self._call_markers, *markers]), Said()


def find_marker(text: bytes, searched: int, markers: Sequence[bytes]) -> tuple[int, bytes] | None:
    """The first marker that ends after the `searched` start of a text, and its position."""
    found = ((text.find(marker, max(0, searched - len(marker) + 1)), marker) for marker in markers)
    return min((each for each in found if each[0] >= 0), default=None)


@dataclass(eq=False, kw_only=True)
class Marker(Part):
    """Fixed bytes, in any tokens. `text` is what is left of them."""

    decides: bool = False
    """Whether it rules out the other parts that were possible, once it is whole."""

    def permits(self, token: int, setup: Setup) -> bool:
        piece = self.alphabet.piece(token)
        return self.text.startswith(piece) or piece.startswith(self.text)

    def advance(self, token: int) -> None:
        piece = self.alphabet.piece(token)
        if len(piece) >= len(self.text):
            self.overflow = piece[len(self.text) :]
        self.text = self.text[len(piece) :]

    def allowed(self) -> list[int]:
        tokens = self.alphabet.prefixes(self.text)
        if isinstance(self.then[0], Reasoning):  # A thought may start with anything, so a token may reach into it.
            tokens += self.alphabet.extensions(self.text)
        return tokens

    def forced(self) -> list[int]:
        return self.alphabet.tokenize_start(self.text)

    def finish(self) -> list[int]:
        return self.alphabet.tokenize(self.text)


@dataclass(eq=False, kw_only=True)
class Reasoning(Part):
    """Free text up to a marker. After `left` more tokens, the tokens of `cut` end it."""

    marker: bytes
    left: float
    cut: Sequence[int]
    free: TokenSet
    after_cut: Sequence[ConstraintState] = ()
    """What follows in place of `then`, if the thought is cut."""
    given: int = 0
    """How many tokens the caller's prefix may have written."""
    count: int = 0

    def permits(self, token: int, setup: Setup) -> bool:
        piece = self.alphabet.piece(token)
        if self.left > 0:
            return not self._is_near_limit or _missing_bytes(self._open_character + piece) < self.left
        if token == self.cut[0]:
            return True
        # Where the room is too tight for `cut`, the bare marker will do.
        return self.marker in self.text + piece or overlap(self.text + piece, self.marker) >= len(piece)

    def advance(self, token: int) -> None:
        searched = max(0, len(self.text) - len(self.marker) + 1)
        piece = self.alphabet.piece(token)
        self.text += piece
        self.count += 1
        if self.left <= 0:
            self.then = self.after_cut
        start = self.text.find(self.marker, searched)
        if start >= 0:
            self.text, self.overflow = self.text[:start], self.text[start + len(self.marker) :]
        elif self.left <= 0:
            self.cut = self.cut[1:] if token == self.cut[0] else self.finish()
        self.left -= 1
        self._follow_draft(piece)
        if self.left <= 0 or self.overflow is not None:
            self.draft = None

    @property
    def complete(self) -> bool:
        return self.may_end or (self.draft is not None and self.draft.complete)

    def allowed(self) -> Allowed:
        if self.left <= 0:
            return self.cut[:1]
        if not (self._is_near_limit and (begun := self._open_character)):
            return self.free
        tokens = (token for byte in range(0x80, 0xC0) for token in self.alphabet.extensions(bytes([byte])))
        return [each for each in tokens if _missing_bytes(begun + self.alphabet.piece(each)) < self.left] or self.free

    def forced(self) -> Sequence[int]:
        return () if self.left > 0 else self.cut

    def finish(self) -> list[int]:
        return self.alphabet.tokenize(self.marker[overlap(self.text, self.marker) :])

    def neutral(self) -> TokenSet | None:
        is_free = self.left > 0 and not self._is_near_limit and self.draft is None
        return self._far_from([*self._call_markers, self.marker]) if is_free else None

    def read(self, final: bool) -> Said:
        text, calls = self._text_and_calls(final, [self.marker])
        return Said(thought=unmarked(text).strip(), thought_tokens=self.count).then(calls)

    @property
    def _is_near_limit(self) -> bool:
        """Whether a character that begins now might not end before the cut, at one byte a token."""
        return self.left < _LONGEST_CHARACTER and self.count >= self.given

    @property
    def _open_character(self) -> bytes:
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        decoder.decode(self.text[-_LONGEST_CHARACTER:])
        return decoder.getstate()[0]


class Preamble(Reasoning):
    """Words for the reader, between markers of their own, that announce a call."""

    def read(self, final: bool) -> Said:
        return Said(content=super().read(final).thought)


def _missing_bytes(data: bytes) -> float:
    """How many more bytes the last character needs. That is infinite where the bytes are no UTF-8."""
    data = unmarked(data)
    try:
        rest = data[codecs.utf_8_decode(data, "strict", False)[1] :]
    except UnicodeDecodeError:
        return math.inf
    return (2 if rest[0] < 0xE0 else 3 if rest[0] < 0xF0 else 4) - len(rest) if rest else 0


@dataclass(eq=False, kw_only=True)
class Content(Part):
    """Free text for the reader."""

    trims: bool
    """Whether white space at its start belongs to the markers before it."""
    omitted: Sequence[bytes] = ()
    """Markup that the model may write here, and that is not for the reader."""
    repeated: bytes = b""
    """The marker that has ended the thought. Some models write it twice."""
    may_end: bool = True
    in_free_text = True

    def advance(self, token: int) -> None:
        piece = self.alphabet.piece(token)
        self.text += piece
        self._follow_draft(piece)

    def allowed(self) -> TokenSet:
        return self.alphabet.everything

    def neutral(self) -> TokenSet | None:
        return self._far_from(self._call_markers) if self.draft is None else None

    def read(self, final: bool) -> Said:
        content, calls = self._text_and_calls(final, self.omitted)
        if self.repeated and content.lstrip().startswith(self.repeated):
            content = content.lstrip().removeprefix(self.repeated)
        elif not final and self.repeated and self.repeated.startswith(content.lstrip()):
            content = b""
        for markup in self.omitted:
            content = content.replace(markup, b"")
        content = unmarked(content) if final or self.calls is None else unmarked(content).rstrip()
        return Said(content=content.lstrip() if self.trims else content).then(calls)

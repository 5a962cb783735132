"""An output that is a span of a given text."""

from collections.abc import Sequence
from typing import Annotated, Any, Self, TypeAlias

from unspool.constraints.alignment import nearest_span
from unspool.constraints.matcher import TextConstraint, first_space
from unspool.constraints.protocol import ConstraintState, Lookahead, Setup
from unspool.constraints.source import QuoteSource, source_of
from unspool.constraints.token_set import TokenSet
from unspool.constraints.vocabulary import Vocabulary, vocabulary_for
from unspool.errors import InputError, UnspoolError
from unspool.text.tokenizer import check_length


class _QuoteMark:
    """Adds the keyword to a pydantic field's schema, without importing pydantic."""

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Any) -> Any:
        return handler(core_schema) | {"x-quote": True}


Quoted: TypeAlias = Annotated[str, _QuoteMark()]
"""A pydantic field that holds words of the user's and tools' messages."""


class Quote(TextConstraint):
    """The output is a span of `source`: by default, of the user's and tools' messages. `value` is the text."""

    takes_lead = False

    def __init__(self, source: str | None = None) -> None:
        if not isinstance(source, str | None):
            raise InputError(f"Quote takes the source as one string, not {type(source).__name__}")
        if source is not None:
            check_length("the source", len(source))
            if not source:
                raise InputError("the source is empty, so there is nothing to quote")
        self.source = self._definition = source
        self._own = None if source is None else QuoteSource([source])

    def start(self, setup: Setup) -> ConstraintState:
        vocabulary, source = vocabulary_for(setup), self._own or source_of(setup)
        if not len(source.next_tokens(b"", vocabulary)):
            raise InputError("there is nothing to quote: the source has no text that this model's tokens can spell")
        return _QuoteState(source, vocabulary, first_space(setup))

    def nearest(self, setup: Setup, text: str) -> list[int] | None:
        vocabulary, asked = vocabulary_for(setup), source_of(setup)
        span = nearest_span(text, (self._own or asked).texts, asked.texts)
        return vocabulary.tokenize(first_space(setup) + span.encode()) if span else None

    def _value(self, text: str, setup: Setup) -> str:
        if not text or text not in (self._own or source_of(setup)):
            raise UnspoolError(f"the output is not in the source: {text[:200]!r}")
        return text


class _QuoteState(ConstraintState):
    loose = True  # A tokenizer may lack the byte that ends a character.

    def __init__(self, source: QuoteSource, vocabulary: Vocabulary, unwritten: bytes, span: bytes = b"") -> None:
        """`unwritten` is the word marker with which a SentencePiece text opens."""
        self._source, self._vocabulary, self._unwritten, self._span = source, vocabulary, unwritten, span

    def allowed(self) -> TokenSet:
        if self._unwritten:
            pieces = self._vocabulary.ids.items()
            return TokenSet.of([token for piece, token in pieces if self._opens(piece)], self._vocabulary.size)
        return self._source.next_tokens(self._span, self._vocabulary)

    def permits(self, token: int, setup: Setup) -> bool:
        if not 0 <= token < self._vocabulary.size or not (piece := self._vocabulary.pieces[token]):
            return False
        return self._opens(piece) if self._unwritten else self._source.has_start(self._span + piece)

    def advance(self, token: int) -> None:
        self._span += self._vocabulary.pieces[token].removeprefix(self._unwritten)
        self._unwritten = b""

    def copy(self) -> Self:
        return type(self)(self._source, self._vocabulary, self._unwritten, self._span)

    @property
    def complete(self) -> bool:
        return bool(self._span) and self._span.decode(errors="ignore").encode() == self._span

    def finish(self) -> Sequence[int] | None:
        if self.complete:
            return []
        return self._vocabulary.tokenize_shortest(self._unwritten + self._source.rest_of_character(self._span))

    def poor_substitutes(self, wanted: int | None) -> TokenSet | None:
        """No token is poor. At the start, an empty set makes the model compute all logits, for the free answer."""
        return None if self._span else TokenSet.of((), self._vocabulary.size)

    def lookahead(self, token: int) -> Lookahead | None:
        return None if self._span else Lookahead.ALIGN

    def _opens(self, piece: bytes) -> bool:
        return piece.startswith(self._unwritten) and self._source.has_start(piece[len(self._unwritten) :])

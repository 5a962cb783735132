"""One sequence's progress through a compiled schema."""

from collections.abc import Sequence

from unspool.constraints.matcher import TextState
from unspool.constraints.protocol import Lookahead, Setup
from unspool.constraints.schema import hints
from unspool.constraints.schema.cursor import Cursor, Expect
from unspool.constraints.schema.effort import MAX_DEPTH
from unspool.constraints.schema.spelling import normalised
from unspool.constraints.schema.strings import OpenString
from unspool.constraints.source import QuoteSource
from unspool.constraints.token_set import TokenSet

_MAX_SCREENED = 128


class JsonState(TextState):
    """llguidance gives the mask. The cursor finds the shortest completion, and rejects what a grammar cannot, such as a
    repeated item, a number that is no multiple, or a string that is not in the source."""

    def __init__(
        self, lark: str, spare: str, cursor: Cursor, source: QuoteSource | None, fixed_layout: bool, setup: Setup
    ) -> None:
        # Forced text has one tokenization, which need not be the model's own. Drafts save the same steps.
        self.forces = fixed_layout
        super().__init__(lark, setup, spare=spare)
        self._behind: Cursor | None = cursor
        self._unread = b""
        """The cursor catches up only when it is asked, so a forced run is read in one go."""
        self._source = source
        self._may_stray = setup.looks_ahead
        """Whether undeclared keys may precede required ones. Only a look-ahead shows that the required ones follow."""
        self._plain: bool | None = None
        """Whether this is within an unconstrained string, where plain text changes nothing. None until it is asked."""
        self._plain_text = self.vocabulary.plain_text

    @property
    def _cursor(self) -> Cursor | None:
        if self._unread:
            self._behind, self._unread = self._behind and self._behind.read(self._unread), b""
        return self._behind

    def allowed(self) -> TokenSet:
        if self._allowed is None:
            allowed, self.screened = super().allowed(), 0
            self._allowed = allowed if self._cursor is None else self._narrowed(allowed, self._cursor)
        return super().allowed()

    def advance(self, token: int) -> None:
        same = self._plain and token in self._plain_text
        allowed = self._allowed
        super().advance(token)
        self._plain = None
        if same:
            self._plain, self._allowed, self._forced = True, allowed, ()

    @property
    def complete(self) -> bool:
        return not self._plain and super().complete and self._cursor is not None and self._cursor.complete

    def completed_by(self, tokens: Sequence[int], setup: Setup) -> bool:
        if self._cursor is None or not super().completed_by(tokens, setup):
            return False
        return self._cursor.read(self.vocabulary.join(tokens)[len(self.unwritten) :], to_the_end=True) is not None

    def neutral(self) -> TokenSet | None:
        if self._plain is None:
            self._plain = not self._forced and self._cursor is not None and self._cursor.in_plain_string
        return self._plain_text if self._plain else None

    def shortest_completion(self, setup: Setup, room: int, hint: Sequence[int]) -> list[int] | None:
        # Any deeper, and the validator or the user's own code might run out of stack.
        if self._cursor is None or self._cursor.level.depth > MAX_DEPTH:
            return None
        if (rest := self._cursor.completion()) is None:
            # The cursor can miss a way to make an item unique. Anywhere else, no completion exists.
            return super().shortest_completion(setup, room, hint) if self._cursor.inside_unique_item else None
        # The cursor wrote this completion, so only llguidance has yet to check it.
        tokens = self.vocabulary.tokenize_within(self.unwritten + rest, room)
        if tokens and super().completed_by(tokens, self.setup):
            return tokens
        return super().shortest_completion(setup, room, hint)

    def likely(self) -> Sequence[int]:
        if self.forces:
            return super().likely()
        text = hints.likely_text(self._cursor) if self._cursor is not None and not self._plain else b""
        return self.vocabulary.tokenize(text) or ()

    def lookahead(self, token: int) -> Lookahead | None:
        if (self._plain and token in self._plain_text) or self._cursor is None or self.is_tentative:
            return None
        after = self._cursor_after(token)
        return Lookahead.CONFIRM if after is not None and hints.is_tentative(after) else None

    def poor_substitutes(self, wanted: int | None) -> TokenSet | None:
        if self.unwritten or (cursor := self._cursor) is None:
            return None
        if wanted is not None and not self.forces:
            is_end = wanted in self.setup.eos_tokens
            if poor := hints.poor_for_closing(cursor, self.vocabulary, None if is_end else wanted, self.allowed()):
                return poor
        if self._plain:
            return None if self.forces else TokenSet.of((), self.vocabulary.size)
        if self._source is not None and hints.in_quote(cursor):
            return hints.poor_in_quote(cursor, self.vocabulary, self._source, wanted, self.allowed())
        # The fixed layout leaves the model little to fall back on, and its narrow masks spare most of the logits.
        if self.forces and not hints.awaits_required_key(cursor):
            return None
        return hints.poor_substitutes(cursor, self.vocabulary, wanted)

    @property
    def meaning(self) -> str | None:
        return normalised(self._cursor.text) if self._cursor is not None and self.complete else None

    @property
    def is_tentative(self) -> bool:  # type: ignore[override]
        return self._cursor is not None and hints.is_tentative(self._cursor)

    def _narrowed(self, allowed: TokenSet, cursor: Cursor) -> TokenSet:
        """Remove dead ends from the mask where they can be most of it. Elsewhere, drawing again is cheaper."""
        level = cursor.level
        if level.parent is None and level.expect is Expect.COMMA:
            return TokenSet.of((), allowed.size)  # White space after the value is not worth a step of its own.
        if cursor.in_number and not any(node.accepts(cursor.scalar) for node in level.awaited()):
            allowed &= self.vocabulary.starting_like(r"[-+.eE0-9]")
        elif not self._may_stray and hints.awaits_required_key(cursor) and not hints.strays(cursor):
            allowed &= self._declared_keys(cursor)
        elif self._source is not None and hints.in_quote(cursor):
            allowed &= self._quoting(self._source, OpenString.read(cursor.scalar))
        if len(allowed) <= _MAX_SCREENED and any(fit.shape.unique for fit in level.fits):
            self.screened = len(allowed)
            return allowed.excluding([token for token in allowed.ids.tolist() if not self._leads_on(token)])
        return allowed

    def _declared_keys(self, cursor: Cursor) -> TokenSet:
        """The tokens that go on with a declared key."""
        vocabulary, tokens = self.vocabulary, []
        for rest in hints.listed_rests(cursor):
            tokens += [vocabulary.ids[rest[:end]] for end in range(1, len(rest)) if rest[:end] in vocabulary.ids]
            closers = vocabulary.string_breaks.get(rest[:-1], ())
            tokens += [token for token in closers if vocabulary.pieces[token].startswith(rest)]
        return TokenSet.of(tokens, vocabulary.size)

    def _quoting(self, source: QuoteSource, string: OpenString) -> TokenSet:
        """The tokens that go on with a quote, or do so up to an escape or the closing quotation mark."""
        vocabulary = self.vocabulary
        if string.unfinished.startswith(b"\\"):
            return TokenSet.of(range(vocabulary.size), vocabulary.size)
        span = string.value.encode() + string.unfinished
        plain = source.next_tokens(span, vocabulary)
        breaks = []
        for head, tokens in vocabulary.string_breaks.items():
            if vocabulary.ids[head] in plain if head in vocabulary.ids else source.has_start(span + head):
                breaks += tokens
        return plain | TokenSet.of(breaks, vocabulary.size)

    def _cursor_after(self, token: int) -> Cursor | None:
        return self._cursor and self._cursor.read(self.vocabulary.pieces[token][len(self.unwritten) :])

    def _leads_on(self, token: int) -> bool:
        after = self._cursor_after(token)
        return after is not None and (after.inside_unique_item or after.completion() is not None)

    def _read(self, piece: bytes) -> None:
        self._unread += piece

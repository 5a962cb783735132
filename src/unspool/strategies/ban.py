"""Strings that must not appear in the text, however they are split into tokens."""

import re
import threading
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from unspool.constraints.guide import Guide
from unspool.constraints.token_set import TokenSet
from unspool.constraints.vocabulary import Vocabulary
from unspool.errors import InputError
from unspool.strategies.healing import Healing
from unspool.text.tokenizer import Tokenizer

LOOKAHEAD = 64
"""How many tokens are tried in looking for a way through a constraint that avoids the strings."""


@cached(
    LRUCache(8),
    key=lambda strings, _, vocabulary, text: (strings, vocabulary, None if text is None else text.bits.tobytes()),
    lock=threading.Lock(),
)
def ban_for(strings: Sequence[str], tokenizer: Tokenizer, vocabulary: Vocabulary, text: TokenSet | None) -> "Ban":
    """`text` is the tokens that reach the text, if not all do."""
    for string in strings:
        _check_visible(string, tokenizer, vocabulary)
    return Ban(strings, vocabulary, text)


class Ban:
    """Immutable, and shared by requests. A sequence's state is its `tail`: the longest end of its text that a banned
    string starts with, as in the Aho-Corasick automaton."""

    def __init__(self, strings: Iterable[str], vocabulary: Vocabulary, text_tokens: TokenSet | None) -> None:
        self._strings = sorted({string.encode() for string in strings})
        self._whole = frozenset(self._strings)
        self._pieces = vocabulary.pieces
        self._vocabulary = vocabulary
        self._silent = np.zeros(vocabulary.size, np.bool_) if text_tokens is None else ~text_tokens.mask
        self._clean = np.ones(vocabulary.size, np.bool_)
        self._clean[vocabulary.holding(self._strings)] = False
        self.permitted = lru_cache(256)(self._permitted)
        self._completing = lru_cache(4096)(self._tokens_that_complete)

    def permitted_after(self, hidden: bytes, tokens: TokenSet) -> TokenSet:
        """Those of `tokens` that may open the text, where their first bytes, `hidden`, belong to the prompt."""
        suspects = tokens.ids[~self._clean[tokens.ids]].tolist()
        return tokens.excluding(token for token in suspects if self.completes(b"", token, len(hidden)))

    def after(self, tail: bytes, token: int, hidden: int = 0) -> bytes:
        """The next tail. The token's first `hidden` bytes are not text."""
        return next(self._openings(tail + self._text_of(token, hidden)), b"")

    def completes(self, tail: bytes, token: int, hidden: int = 0) -> bool:
        """Whether a banned string ends inside the token."""
        text = tail + self._text_of(token, hidden)
        ends = range(len(tail) + 1, len(text) + 1)
        return any(text[start:end] in self._whole for end in ends for start in range(end))

    def passes(self, tail: bytes, tokens: Iterable[int], healing: Healing | None = None) -> bool:
        """Whether no banned string ends inside these tokens. With `healing`, they are a prefix that it has opened."""
        for position, token in enumerate(tokens):
            hidden = 0 if healing is None else len(healing.hidden_at(position))
            if self.completes(tail, token, hidden):
                return False
            tail = self.after(tail, token, hidden)
        return True

    def leads_into(self, tail: bytes, guide: Guide, token: int, hidden: int = 0) -> bool:
        """Whether the constraint would force a banned string after this token, while it is known not to without."""
        after = guide.copy()
        if not after.try_advance(token):
            return False
        if self._escapes(self.after(tail, token, hidden), after, iter(range(LOOKAHEAD))) is not False:
            return False
        return hidden > 0 or self._escapes(tail, guide, iter(range(4 * LOOKAHEAD)), any_width=True) is True

    def stand_ins(self, tail: bytes, token: int, legal: TokenSet) -> list[int]:
        """Permitted tokens to try in place of `token`. Short ones leave the most ways open, and neighbours in the
        vocabulary, such as digits, tend to fit the same places."""
        ids = (legal & self.permitted(tail)).ids
        best: list[int] = ids[np.lexsort((np.abs(ids - token), self._lengths[ids]))[: 4 * LOOKAHEAD]].tolist()
        return best

    @cached_property
    def _lengths(self) -> NDArray[np.int64]:
        return np.array([len(piece) for piece in self._pieces])

    def _escapes(self, tail: bytes, guide: Guide, effort: Iterator[int], *, any_width: bool = False) -> bool | None:
        """Whether the value can be completed without a banned string; None if a short search cannot tell."""
        if guide.complete or (guide.completion is not None and self.passes(tail, guide.completion)):
            return True
        options = guide.forced()[:1]
        if not len(options):
            if len(guide.allowed()) > LOOKAHEAD and not any_width:
                return None
            options = guide.allowed().ids[: 4 * LOOKAHEAD + 1].tolist()
        verdict: bool | None = False
        for token in map(int, options):
            if next(effort, None) is None:
                return None
            if self.completes(tail, token) or not (after := guide.copy()).try_advance(token):
                continue
            if found := self._escapes(self.after(tail, token), after, effort):
                return True
            verdict = None if found is None else verdict
        return verdict

    def _text_of(self, token: int, hidden: int) -> bytes:
        return b"" if self._silent[token] else self._pieces[token][hidden:]

    def _openings(self, text: bytes) -> Iterator[bytes]:
        """The ends of `text` that some banned string starts with, longest first."""
        for start in range(len(text)):
            place = bisect_left(self._strings, text[start:])
            if place < len(self._strings) and self._strings[place].startswith(text[start:]):
                yield text[start:]

    def _permitted(self, tail: bytes) -> TokenSet:
        """The tokens that complete no banned string."""
        mask = self._clean.copy()
        for opening in self._openings(tail):
            mask[self._completing(opening)] = False
        return TokenSet.of(mask | self._silent, len(mask))

    def _tokens_that_complete(self, opening: bytes) -> NDArray[np.int32]:
        begun = self._strings[bisect_left(self._strings, opening) : bisect_left(self._strings, opening + b"\xff")]
        return self._vocabulary.starting_with(string[len(opening) :] for string in begun if string != opening)


def _check_visible(string: str, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
    """Refuse a string that could reach the text unseen, since the ban reads each token's own bytes."""
    if string.isascii():
        return
    if re.search("[\ud800-\udfff\ufffd]", string):
        raise InputError("ban cannot hold a lone surrogate, nor U+FFFD, which stands for any bytes that are not text")
    try:
        is_spelt = tokenizer.to_json() is not None or vocabulary.tokenize_shortest(string.encode()) is not None
        is_writable = is_spelt or tokenizer.decode(tokenizer.encode(string)) == string
    except InputError:  # The tokenizer has no such characters, so the model cannot write them.
        return
    if is_writable and not is_spelt:
        raise InputError(f"cannot ban {string!r}: this tokenizer does not tell the bytes of a part of a character")

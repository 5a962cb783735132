"""Every token as bytes, so that markers and text can be matched in one way."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from unspool.constraints.cache import Recent
from unspool.constraints.protocol import Setup
from unspool.constraints.token_set import TokenSet
from unspool.constraints.vocabulary import Vocabulary, vocabulary_for
from unspool.errors import InputError
from unspool.text.tokenizer import Tokenizer

MARK = re.compile(rb"\xff(\d+)\xfe")
"""A token that is no text reads as its id between two bytes that UTF-8 lacks. So no text can pose as it."""

_alphabets: Recent["Alphabet"] = Recent(4)


def alphabet_for(setup: Setup) -> "Alphabet":
    vocabulary, tokenizer = vocabulary_for(setup), setup.tokenizer
    assert tokenizer is not None
    return _alphabets.get((vocabulary, setup.eos_tokens), lambda: Alphabet(vocabulary, tokenizer, setup.eos_tokens))


def mark(token: int) -> bytes:
    return b"\xff%d\xfe" % token


def unmarked(data: bytes) -> bytes:
    return MARK.sub(b"", data) if b"\xff" in data else data


def overlap(text: bytes, marker: bytes) -> int:
    """How much of `marker` the text ends with, short of all."""
    start = text.find(marker[:1], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[:1], start + 1)
    return 0 if start < 0 else len(text) - start


class Alphabet:
    def __init__(self, vocabulary: Vocabulary, tokenizer: Tokenizer, ends: tuple[int, ...]) -> None:
        self.vocabulary = vocabulary
        self.size = vocabulary.size
        self.ends = ends
        self.everything = TokenSet.of(np.ones(self.size, dtype=np.bool_), self.size).excluding(ends)
        """Without end tokens, which the engine adds where the output may end."""
        markers = {name: token for name, token in tokenizer.markers.items() if token < self.size}
        self.markers = frozenset(markers.values())
        self._marks = {name: mark(token) for name, token in markers.items() if not vocabulary.pieces[token]}
        self._names = re.compile("(" + "|".join([*map(re.escape, sorted(self._marks, key=len)[::-1]), "(?!)"]) + ")")
        self._next_bytes: Recent[bytes] = Recent(4096)
        self._sets: Recent[TokenSet] = Recent(32)

    def piece(self, token: int) -> bytes:
        return self.vocabulary.pieces[token] or mark(token)

    def token(self, data: bytes) -> int | None:
        found = MARK.fullmatch(data) if data[:1] == b"\xff" else None
        return int(found[1]) if found else self.vocabulary.ids.get(data)

    def encode(self, markup: str) -> bytes:
        """A template's text, in which the names of control tokens stand for those tokens."""
        pieces = enumerate(self._names.split(markup))
        return b"".join(self._marks[piece] if number % 2 else piece.encode() for number, piece in pieces)

    def spell(self, data: bytes, *, shortest: bool = False) -> list[int]:
        """The tokens that the model has learnt for these bytes, or the fewest."""
        spell = self.vocabulary.spell_shortest if shortest else self.vocabulary.spell
        tokens: list[int] = []
        for number, piece in enumerate(MARK.split(data)):
            spelt = [int(piece)] if number % 2 else spell(piece) if piece else []
            if spelt is None:
                raise InputError(f"the tokenizer cannot spell {piece!r}, which this answer needs")
            tokens += spelt
        return tokens

    def spell_start(self, data: bytes) -> list[int]:
        """The tokens for bytes that more will follow. The last may merge with those, so it is left to the model."""
        tokens = self.spell(re.sub(rb"\xff\d*$", b"", data))
        return tokens if tokens and tokens[-1] in self.markers else tokens[:-1]

    def prefixes(self, data: bytes) -> Iterator[int]:
        """The tokens with which these bytes may start."""
        tokens = (self.token(data[:length]) for length in range(1, min(len(data), 128) + 1))
        return (token for token in tokens if token is not None)

    def extensions(self, data: bytes) -> list[int]:
        """The text tokens that start with these bytes."""
        longer = self._sorted[bisect_left(self._sorted, data) : bisect_left(self._sorted, data + b"\xff")]
        return [token for piece in longer if (token := self.vocabulary.ids.get(piece)) is not None]

    def next_bytes(self, start: bytes) -> bytes:
        """The bytes with which some token goes on after `start`."""
        return self._next_bytes.get(start, lambda: bytes(self._following(start)))

    def made_of(self, allowed: bytes) -> TokenSet:
        """The text tokens that hold only these bytes."""
        pieces = self.vocabulary.pieces

        def gather() -> TokenSet:
            return TokenSet.of(
                np.array([bool(each) and not each.translate(None, allowed) for each in pieces]), self.size
            )

        return self._sets.get(allowed, gather)

    @cached_property
    def past_a_brace(self) -> list[tuple[int, int, bytes]]:
        """Tokens that go on after a "}": the token, the first token of what leads up to there, and the bytes after."""
        return [
            (token, head[0], piece[cut:])
            for piece, token in self.vocabulary.ids.items()
            if b"}" in piece[:-1]
            for cut in range(1, len(piece))
            if piece[:cut].endswith(b"}") and (head := self.vocabulary.spell_shortest(piece[:cut]))
        ]

    @cached_property
    def _sorted(self) -> list[bytes]:
        return sorted([*self.vocabulary.ids, *self._marks.values()])

    def _following(self, start: bytes) -> Iterator[int]:
        pieces = self._sorted
        at = bisect_left(pieces, start + b"\x00")
        while at < len(pieces) and pieces[at].startswith(start):
            byte = pieces[at][len(start)]
            yield byte
            at = len(pieces) if byte == 255 else bisect_left(pieces, start + bytes([byte + 1]), at)

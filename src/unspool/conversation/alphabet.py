"""Every token as bytes, so that markers and text can be matched in one way."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import TypeVar, cast

import numpy as np

from unspool.constraints.protocol import Setup
from unspool.constraints.token_set import TokenSet
from unspool.constraints.vocabulary import Vocabulary, vocabulary_for
from unspool.errors import InputError
from unspool.text import names_pattern
from unspool.text.tokenizer import Tokenizer

MARK = re.compile(rb"\xff(\d+)\xfe")
"""A control token reads as its id between two bytes that UTF-8 never uses, so no text can be mistaken for it."""
_ALL_BYTES = bytes(range(256))
_Run = TypeVar("_Run", bytes, list[str])


def alphabet_for(setup: Setup) -> "Alphabet":
    return _shared_alphabet(vocabulary_for(setup), setup.tokenizer, setup.eos_tokens)


def mark(token: int) -> bytes:
    return b"\xff%d\xfe" % token


def unmarked(data: bytes) -> bytes:
    return MARK.sub(b"", data) if b"\xff" in data else data


def common_start(runs: Sequence[_Run]) -> _Run:
    """Of one or more."""
    return cast(_Run, commonprefix(runs))  # noqa: RUF071 (These are not file paths.)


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
        self.everything = TokenSet.of(np.ones(self.size, dtype=np.bool_), self.size).excluding(ends)
        """Without end tokens, which the engine adds where the output may end."""
        markers = {name: token for name, token in tokenizer.markers.items() if token < self.size}
        self.markers = frozenset(markers.values())
        self._marks = {name: mark(token) for name, token in markers.items() if not vocabulary.pieces[token]}
        self._names = names_pattern(self._marks)

    def piece(self, token: int) -> bytes:
        return self.vocabulary.pieces[token] or mark(token)

    def token(self, data: bytes) -> int | None:
        found = MARK.fullmatch(data) if data[:1] == b"\xff" else None
        return int(found[1]) if found else self.vocabulary.ids.get(data)

    def encode(self, markup: str) -> bytes:
        """A template's text, in which the names of control tokens stand for those tokens."""
        pieces = enumerate(self._names.split(markup))
        return b"".join(self._marks[piece] if number % 2 else piece.encode() for number, piece in pieces)

    def tokenize(self, data: bytes, *, shortest: bool = False) -> list[int]:
        """The tokens that the model has learnt for these bytes, or the fewest."""
        tokenize = self.vocabulary.tokenize_shortest if shortest else self.vocabulary.tokenize
        tokens: list[int] = []
        for number, piece in enumerate(MARK.split(data)):
            if number % 2:
                tokens.append(int(piece))
            elif piece:
                if (found := tokenize(piece)) is None:
                    raise InputError(f"the tokenizer has no tokens for {piece!r}, which this answer needs")
                tokens += found
        return tokens

    def tokenize_markup(self, markup: str) -> list[int]:
        return self.tokenize(self.encode(markup))

    def tokenize_start(self, data: bytes) -> list[int]:
        """The tokens for bytes that more will follow. The last may merge with those, so it is left to the model."""
        tokens = self.tokenize(re.sub(rb"\xff\d*$", b"", data))
        return tokens if tokens and tokens[-1] in self.markers else tokens[:-1]

    def prefixes(self, data: bytes) -> list[int]:
        """The tokens with which these bytes may start."""
        tokens = (self.token(data[:length]) for length in range(1, min(len(data), 128) + 1))
        return [token for token in tokens if token is not None]

    def extensions(self, data: bytes) -> list[int]:
        """The text tokens that start with these bytes."""
        vocabulary = self.vocabulary
        return [vocabulary.ids[vocabulary.pieces[token]] for token in vocabulary.starting_with([data]).tolist()]

    def next_bytes(self, start: bytes) -> bytes:
        """The bytes with which some token goes on after `start`, ascending."""
        if not start.startswith(b"\xff"):
            return self.vocabulary.next_bytes(start)
        marks = (each for each in self._marks.values() if each.startswith(start) and each != start)
        return bytes(sorted({each[len(start)] for each in marks}))

    def without(self, excluded: bytes) -> TokenSet:
        """The text tokens that hold none of these bytes."""
        return self.vocabulary.made_of(_ALL_BYTES.translate(None, excluded))

    @cached_property
    def past_a_brace(self) -> list[tuple[int, int, bytes]]:
        """Tokens that go on after a "}": the token, the first token of what leads up to there, and the bytes after."""
        return [
            (token, head[0], piece[cut:])
            for piece, token in self.vocabulary.ids.items()
            if b"}" in piece[:-1]
            for cut in range(1, len(piece))
            if piece[:cut].endswith(b"}") and (head := self.vocabulary.tokenize_shortest(piece[:cut]))
        ]


_shared_alphabet = lru_cache(maxsize=4)(Alphabet)

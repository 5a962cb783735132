"""Find the tokens that hold given bytes, without a pass over the vocabulary."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from unspool.constraints.vocabulary import Vocabulary

_START = b"\xff"
"""Stands before each token's bytes. No token holds it, as UTF-8 has no such byte."""
_KEY_BYTES = 8

_indexes: WeakKeyDictionary[Vocabulary, "PieceIndex"] = WeakKeyDictionary()


def index_for(vocabulary: Vocabulary) -> "PieceIndex":
    return _indexes.get(vocabulary) or _indexes.setdefault(vocabulary, PieceIndex(vocabulary.pieces))


class PieceIndex:
    """A suffix array over all tokens' bytes, sorted by only the first eight of each suffix, which fit an integer."""

    def __init__(self, pieces: list[bytes]) -> None:
        self._text = _START + _START.join(pieces)
        padded = self._text + _START * _KEY_BYTES
        keys = np.ndarray(len(self._text), ">u8", padded, strides=1).astype(np.uint64)
        self._positions = np.argsort(keys).astype(np.int32)
        self._keys = keys[self._positions]
        owners = np.repeat(np.arange(len(pieces), dtype=np.int32), [len(piece) + 1 for piece in pieces])
        self._tokens = owners[self._positions]

    def starting_with(self, patterns: Iterable[bytes]) -> NDArray[np.int32]:
        return self.holding([_START + pattern for pattern in patterns])

    def holding(self, patterns: list[bytes]) -> NDArray[np.int32]:
        """The tokens in which any of the patterns occurs, in no order and perhaps several times."""
        lows = np.searchsorted(self._keys, _keys(patterns, b"\x00"), side="left")
        highs = np.searchsorted(self._keys, _keys(patterns, b"\xff"), side="right")
        found = [self._tokens[:0]]
        for number in np.flatnonzero(lows < highs):
            pattern, matches = patterns[number], slice(lows[number], highs[number])
            tokens = self._tokens[matches]
            if len(pattern) > _KEY_BYTES:
                tokens = tokens[[self._text.startswith(pattern, at) for at in self._positions[matches].tolist()]]
            found.append(tokens)
        return np.concatenate(found)


def _keys(patterns: list[bytes], filler: bytes) -> NDArray[np.uint64]:
    joined = b"".join([pattern[:_KEY_BYTES].ljust(_KEY_BYTES, filler) for pattern in patterns])
    return np.frombuffer(joined, ">u8").astype(np.uint64)

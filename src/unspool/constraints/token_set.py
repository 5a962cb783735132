"""A set of token ids, convertible between the forms that constraints give and that kernels take."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from unspool.errors import InputError


class TokenSet:
    """Immutable. Each form is computed once, so a constraint that keeps its sets pays for no conversion twice."""

    __slots__ = ("_bytes", "_count", "_ids", "bits", "size")

    def __init__(self, bits: NDArray[np.uint32], size: int) -> None:
        """Token i is bit i % 32 of word i // 32; there are ceil(size / 32) words and no bit at or past `size`."""
        self.bits = bits
        self._bytes = bits.tobytes()  # With the CPU's caches cold after a model step, a numpy call costs 20 us.
        self.size = size
        self._ids: NDArray[np.int32] | None = None
        self._count: int | None = None

    @classmethod
    def of(cls, allowed: "Allowed", size: int) -> "TokenSet":
        """Read ids, a range, a list of ranges or a boolean mask, for a vocabulary of `size` ids."""
        if isinstance(allowed, TokenSet):
            return allowed if allowed.size == size else cls.of(allowed.ids, size)
        if hasattr(allowed, "shape"):
            return cls._of_array(np.asarray(allowed), size)
        parts: tuple[Any, ...] = (allowed,) if isinstance(allowed, range) else tuple(allowed)
        if len(parts) <= _FEW_PARTS and all(type(part) in (int, range) for part in parts):
            return _remembered(parts, size)
        return cls._of_parts(parts, size)

    @classmethod
    def _of_parts(cls, parts: tuple[Any, ...], size: int) -> "TokenSet":
        if any(isinstance(part, range) for part in parts):
            return cls._of_array(np.concatenate([_spell_out(part) for part in parts]), size)
        return cls._of_array(np.asarray(parts), size)

    @classmethod
    def _of_array(cls, ids: NDArray[Any], size: int) -> "TokenSet":
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "biu"):
            raise InputError("a constraint's allowed() must give ids, ranges or a one-dimensional boolean mask")
        mask = np.zeros(-(-size // 32) * 32, dtype=np.bool_)
        if ids.dtype.kind == "b" and len(ids) != size:
            ids = np.flatnonzero(ids)
        if ids.dtype.kind == "b":
            mask[:size] = ids
        elif ids.size:
            if (worst := ids.min()) < 0 or (worst := ids.max()) >= size:
                raise InputError(f"the constraint allows id {worst}, outside the model's vocabulary of {size} ids")
            mask[ids] = True
        return cls(np.packbits(mask, bitorder="little").view(np.uint32), size)

    @property
    def mask(self) -> NDArray[np.bool_]:
        return np.unpackbits(self.bits.view(np.uint8), count=self.size, bitorder="little").view(np.bool_)

    @property
    def ids(self) -> NDArray[np.int32]:
        """Ascending."""
        if self._ids is None:
            self._ids = np.flatnonzero(self.mask).astype(np.int32)
        return self._ids

    def __len__(self) -> int:
        if self._count is None:
            self._count = int.from_bytes(self._bytes, "little").bit_count()
        return self._count

    def __contains__(self, token: int) -> bool:
        return 0 <= token < self.size and bool(self._bytes[token >> 3] >> (token & 7) & 1)

    def __and__(self, other: "TokenSet") -> "TokenSet":
        return TokenSet(self.bits & other.bits, self.size)

    def __or__(self, other: "TokenSet") -> "TokenSet":
        return TokenSet(self.bits | other.bits, self.size)

    def __sub__(self, other: "TokenSet") -> "TokenSet":
        return TokenSet(self.bits & ~other.bits, self.size)

    def including(self, tokens: Iterable[int]) -> "TokenSet":
        return self._flipped({token for token in tokens if 0 <= token < self.size and token not in self})

    def excluding(self, tokens: Iterable[int]) -> "TokenSet":
        return self._flipped({token for token in tokens if token in self})

    def _flipped(self, tokens: set[int]) -> "TokenSet":
        if not tokens:
            return self
        bits = self.bits.copy()
        for token in tokens:
            bits[token >> 5] ^= np.uint32(1 << (token & 31))
        return TokenSet(bits, self.size)


Allowed: TypeAlias = TokenSet | range | Iterable[int] | Iterable[range] | NDArray[Any]

_FEW_PARTS = 32
# A small state machine gives the same few ranges over and over.
_remembered = lru_cache(maxsize=256)(TokenSet._of_parts)


def _spell_out(part: range | int) -> NDArray[np.int64]:
    return np.arange(part.start, part.stop, part.step) if isinstance(part, range) else np.array([part])

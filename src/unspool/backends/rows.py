"""The few operations that strategies need on a row of logits, for rows in host memory."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unspool import _choose

NOT_FINITE = -2
"""What `draw` returns for a row that holds NaN or +inf."""
NOTHING_LEFT = -1
"""What `draw` returns for a row that is all -inf."""


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class RowOps:
    """A back end whose logits live on a device overrides every method. Rows also need + - * with rows and floats."""

    def adopt(self, values: Any, like: Any) -> Any:
        """Return a private float32 copy of `values`, on the device of the row `like`."""
        return np.array(values, dtype=np.float32)

    def take(self, row: Any, columns: NDArray[np.integer[Any]]) -> NDArray[np.float32]:
        """Read some columns into host memory."""
        values: NDArray[np.float32] = row[columns]
        return values

    def put(self, row: Any, columns: NDArray[np.integer[Any]], values: NDArray[np.float32] | float) -> None:
        row[columns] = values

    def keep(self, row: Any, bits: NDArray[np.uint32]) -> None:
        """Set to -inf every column whose bit is clear; column i is bit i % 32 of word i // 32."""
        _choose.keep(row, bits)

    def log_normaliser(self, row: Any) -> float:
        """log(sum(exp(row))); not finite where the row holds NaN or +inf, or is all -inf."""
        return _choose.log_normaliser(row)

    def top(self, row: Any, count: int) -> tuple[list[int], list[float]]:
        """The best columns above -inf and their values, best first, ties to the lowest column."""
        return _choose.top(row, count)

    def draw(self, row: Any, sampling: Sampling, key: int) -> int:
        """Choose a token, or return NOT_FINITE or NOTHING_LEFT.

        Temperature 0 takes the best. Otherwise top-k, top-p and min-p cut in that order, and the survivor with the
        largest `(logit - best) / temperature + noise(key, id)` wins, where, in 32-bit unsigned arithmetic,

            mix(h): h ^= h >> 16; h *= 0x85EBCA6B; h ^= h >> 13; h *= 0xC2B2AE35; h ^= h >> 16
            noise = -log(-log1p(-(mix(mix(id + low(key)) ^ high(key)) + 0.5) / 2**32))

        With noise by id, rounding seldom changes the token, and a draft model tends to draw the same one.
        """
        return _choose.draw(row, *sampling, key)

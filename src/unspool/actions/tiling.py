"""Which tokens can tile what is left of a chunk, and in how few.

Every built-in codec lays a chunk out as one row of units. A token covers the next `length` units, and fits only where
the position modulo the period is its `phase`. A sequence's whole state is thus the number of units left.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from unspool.actions.checks import Ints, token_list
from unspool.errors import InputError

NEVER = 1 << 40
"""The token count of a remainder that cannot be tiled."""


class Tiling:
    """The phase and the length of each token of a vocabulary. A token with phase -1 fits nowhere."""

    def __init__(self, phases: Sequence[int], lengths: Sequence[int], period: int) -> None:
        self.phases = np.array(phases, dtype=np.int64)
        self.lengths = np.array(lengths, dtype=np.int64)
        self.period = period
        # Tokens of one phase and length are legal in the same places, so a step looks only at the distinct lengths.
        self._tokens = [np.flatnonzero(self.phases == phase) for phase in range(period)]
        self._distinct = [np.unique_inverse(self.lengths[tokens]) for tokens in self._tokens]

    def phase(self, left: int) -> int:
        return -left % self.period

    def remainders(self, left: int) -> Ints:
        """For each distinct length that may come next, the units left after it, or -1 if it is too long."""
        return np.maximum(left - self._distinct[self.phase(left)].values, -1)

    def tokens(self, phase: int, chosen: NDArray[np.bool_]) -> Ints:
        """The tokens of a phase whose lengths are chosen, by a mask in the order of `remainders`."""
        return self._tokens[phase][chosen[self._distinct[phase].inverse_indices]]

    def covered(self, tokens: Sequence[int]) -> int:
        """The units that a sequence covers. Raises if a token is unknown or out of place."""
        ids = token_list(tokens, "tokens", len(self.lengths))
        lengths = self.lengths[ids]
        starts = np.cumsum(lengths) - lengths
        if len(wrong := np.flatnonzero(self.phases[ids] != starts % self.period)):
            raise InputError(f"token {wrong[0]} (codec id {ids[wrong[0]]}) cannot stand where it is")
        return int(lengths.sum())


class ChunkGrammar:
    """The token sequences that cover one chunk exactly, in the codec's own ids."""

    def __init__(self, tiling: Tiling, units: int) -> None:
        self.tiling, self.units, self.vocab_size = tiling, units, len(tiling.lengths)
        # The fewest and the most tokens that tile each remainder. The last entry stands for the remainder -1.
        self.fewest, self.most = np.full(units + 2, NEVER), np.full(units + 2, -NEVER)
        self.fewest[0] = self.most[0] = 0
        for left in range(1, units + 1):
            after = tiling.remainders(left)
            if (best := self.fewest[after].min(initial=NEVER)) < NEVER:
                self.fewest[left], self.most[left] = best + 1, self.most[after].max() + 1
        self.min_tokens, self.max_tokens = int(self.fewest[units]), int(self.most[units])
        if self.min_tokens == NEVER:
            raise InputError("no sequence of this codec's tokens covers a chunk of that shape")

    def needs(self, left: int) -> Ints:
        """For each distinct length that may come next, the fewest tokens that must follow it."""
        return self.fewest[self.tiling.remainders(left)]

    def next_token_mask(self, prefix: Sequence[int]) -> NDArray[np.bool_]:
        """The tokens after which the chunk can still be completed; none once it is complete."""
        left = self.units - self.tiling.covered(prefix)
        if left < 0 or self.fewest[left] == NEVER:
            raise InputError("no chunk of this shape starts with these tokens")
        mask = np.zeros(self.vocab_size, dtype=np.bool_)
        mask[self.tiling.tokens(self.tiling.phase(left), self.needs(left) < NEVER)] = True
        return mask

    def is_complete(self, tokens: Sequence[int]) -> bool:
        try:
            return self.tiling.covered(tokens) == self.units
        except InputError:
            return False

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
    """The shapes of one vocabulary. A token with phase -1 fits nowhere."""

    def __init__(self, phases: Sequence[int], lengths: Sequence[int], period: int) -> None:
        self.phases = np.array(phases, dtype=np.int64)
        self.lengths = np.array(lengths, dtype=np.int64)
        self.period = period
        self.vocab_size = len(self.lengths)
        # Tokens of one phase and length are legal in the same places, so a step looks only at lengths.
        self._tokens = [np.flatnonzero(self.phases == phase) for phase in range(period)]
        self._kinds = [np.unique(self.lengths[tokens], return_inverse=True) for tokens in self._tokens]
        self._counts = np.array([0, NEVER]), np.array([0, -NEVER])

    def counts(self, units: int) -> tuple[Ints, Ints]:
        """The fewest and the most tokens for each remainder up to `units`. Index -1 stands for all negative ones."""
        known_fewest, known_most = self._counts
        if (done := len(known_fewest) - 1) > units:
            return known_fewest, known_most
        fewest, most = np.full(units + 2, NEVER), np.full(units + 2, -NEVER)
        fewest[:done], most[:done] = known_fewest[:done], known_most[:done]
        for left in range(done, units + 1):
            after = self._remainders(left)
            if (best := fewest[after].min(initial=NEVER)) < NEVER:
                fewest[left], most[left] = best + 1, most[after].max() + 1
        # Replaced in one assignment, so that other threads see a whole table.
        self._counts = fewest, most
        return fewest, most

    def needs(self, left: int, fewest: Ints) -> Ints:
        """For each length that may come next, the fewest tokens that must follow it."""
        return fewest[self._remainders(left)]

    def phase(self, left: int) -> int:
        return -left % self.period

    def tokens(self, phase: int, lengths: NDArray[np.bool_]) -> Ints:
        """The tokens of a phase whose lengths are chosen, in the order of `needs`."""
        return self._tokens[phase][lengths[self._kinds[phase][1]]]

    def covered(self, tokens: Ints) -> int:
        """The units that a sequence covers; raises if a token is out of place."""
        lengths = self.lengths[tokens]
        ends = np.cumsum(lengths)
        if len(wrong := np.flatnonzero(self.phases[tokens] != (ends - lengths) % self.period)):
            raise InputError(f"token {wrong[0]} (codec id {tokens[wrong[0]]}) cannot stand where it is")
        return int(lengths.sum())

    def _remainders(self, left: int) -> Ints:
        return np.maximum(left - self._kinds[self.phase(left)][0], -1)


class ChunkGrammar:
    """The token sequences that cover one chunk exactly, in the codec's own ids."""

    def __init__(self, tiling: Tiling, units: int) -> None:
        self._tiling = tiling
        self._units = units
        self._fewest, most = tiling.counts(units)
        if self._fewest[units] == NEVER:
            raise InputError("no sequence of this codec's tokens covers a chunk of that shape")
        self.vocab_size = tiling.vocab_size
        self.min_tokens = int(self._fewest[units])
        self.max_tokens = int(most[units])

    def next_token_mask(self, prefix: Sequence[int]) -> NDArray[np.bool_]:
        """The tokens after which the chunk can still be completed; none once it is complete."""
        left = self._left(prefix)
        if left < 0 or self._fewest[left] == NEVER:
            raise InputError("no chunk of this shape starts with these tokens")
        mask = np.zeros(self.vocab_size, dtype=np.bool_)
        mask[self._tiling.tokens(self._tiling.phase(left), self._tiling.needs(left, self._fewest) < NEVER)] = True
        return mask

    def is_complete(self, tokens: Sequence[int]) -> bool:
        try:
            return self._left(tokens) == 0
        except InputError:
            return False

    def _left(self, tokens: Sequence[int]) -> int:
        return self._units - self._tiling.covered(token_list(tokens, "tokens", self.vocab_size))

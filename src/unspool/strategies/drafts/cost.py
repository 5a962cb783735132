"""What one more drafted token costs, from the times of the model's calls."""

import math
from collections.abc import Callable
from dataclasses import dataclass

_MARGIN = 0.035
"""Chances are only estimates, so a token must promise this much more than its cost."""
_SECONDS_A_GUESS = 1e-4
"""The work on a drafted token outside the model."""
_UNTIMED_SECONDS = 2e-3
"""Until a call has been timed, the model is taken to be a small one."""
_SHARPNESS = 6
"""High, so that a size that has not run looks cheap enough to be tried."""
_PROMPT_TOKENS = 32
"""A step with this many tokens is taken for a part of a prompt."""
_LEAST_GAIN = 0.05
_LARGEST_ERROR = math.log(1.5)
"""The machine may stall in any step, so one reading corrects a cost by at most this much."""
_PLAIN_STEP_EVERY = 48
_FIRST_PLAIN_STEPS = 3
_REMEMBERED_STEPS = 1024
"""A size that has not run for this long is tried afresh, since one that looked too slow by chance would never run."""


@dataclass
class _Size:
    """What is known of the steps with one count of tokens."""

    log_cost: float
    last_step: int
    readings: int = 0


class StepCost:
    """Learns what each size of step costs beside the others.

    Kernels have tiles, so cost does not grow smoothly with the tokens. The machine's speed drifts, and attention grows
    with the context, so only two steps in a row are compared. A size that has not run is estimated from the nearest
    one that has.
    """

    def __init__(self, relative_reads: Callable[[int], float]) -> None:
        """`relative_reads` gives the weights that a step reads, over those for one token. Experts make it grow."""
        self._relative_reads = relative_reads
        self._per_token: float | None = None
        self._fixed: float | None = None
        self._sizes: dict[int, _Size] = {}
        self._steps = 0
        self._sequences = 0
        self._previous: tuple[int, float] | None = None
        """The tokens and seconds of the last step, if the next can be compared with it."""

    def may_draft(self, sequences: int) -> bool:
        """Begin a step. Now and then one has no drafts, since their cost shows only beside such a step."""
        if sequences != self._sequences:
            self._sequences, self._previous = sequences, None
        if self._previous is None or self._previous[0] == sequences:
            return True
        plain = self._sizes.get(sequences)
        if plain is None or plain.readings < 2 * _FIRST_PLAIN_STEPS:
            return False
        return self._steps - plain.last_step < _PLAIN_STEP_EVERY

    def observe(self, tokens: int, seconds: float) -> None:
        self._steps += 1
        previous, self._previous = self._previous, None
        if tokens >= _PROMPT_TOKENS:
            self._per_token = _blend(self._per_token, seconds / tokens)
            return
        self._fixed = _blend(self._fixed, seconds / self._estimate(tokens))
        self._previous = tokens, seconds
        self._sizes = {n: size for n, size in self._sizes.items() if self._steps - size.last_step < _REMEMBERED_STEPS}
        size = self._sizes.setdefault(tokens, _Size(math.log(self._cost(tokens)), self._steps))
        size.last_step = self._steps
        if previous is None or previous[0] == tokens or min(seconds, previous[1]) <= 0:
            return

        before = self._sizes[previous[0]]
        error = math.log(seconds / previous[1]) - (size.log_cost - before.log_cost)
        error = max(-_LARGEST_ERROR, min(_LARGEST_ERROR, error))
        for each, sign in (size, 1), (before, -1):
            each.readings += 1
            each.log_cost += sign * error * max(_LEAST_GAIN, 1 / (each.readings + 1))

    def break_even(self, sequences: int, drafted: int = 0, drafting_seconds: float = 0.0) -> float:
        """What one more drafted token adds to a step, in plain steps. It cannot pay with a lower chance than that."""
        added = self._cost(sequences * (drafted + 2)) - self._cost(sequences * (drafted + 1))
        outside = (drafting_seconds + sequences * _SECONDS_A_GUESS) / (self._fixed or _UNTIMED_SECONDS)
        return _MARGIN + added / self._cost(sequences) + outside / self._estimate(sequences)

    def _cost(self, tokens: int) -> float:
        """In no unit: only ratios of these mean anything."""
        if tokens in self._sizes:
            # A size that looked dearer than a larger one did so by chance, and would never run again to show it.
            return math.exp(min(size.log_cost for larger, size in self._sizes.items() if larger >= tokens))
        if not self._sizes:
            return self._estimate(tokens)
        nearest = min(self._sizes, key=lambda size: abs(size - tokens))
        return self._cost(nearest) * self._estimate(tokens) / self._estimate(nearest)

    def _estimate(self, tokens: int) -> float:
        """A smooth maximum of waiting for memory, which more tokens hardly lengthen, and of arithmetic."""
        reads, arithmetic = self._relative_reads(tokens), tokens / self._free_tokens()
        return float((reads**_SHARPNESS + arithmetic**_SHARPNESS) ** (1 / _SHARPNESS))

    def _free_tokens(self) -> float:
        """How many tokens cost as much as the call itself."""
        if not self._fixed or not self._per_token:
            return 8.0
        return min(32.0, max(2.0, self._fixed / self._per_token))


def _blend(average: float | None, value: float) -> float:
    # The machine may stall in any step, so one reading counts as at most twice the average.
    return value if average is None else 0.8 * average + 0.2 * min(value, 2 * average)

"""What one more drafted token costs, from the times of the model's calls."""

from collections.abc import Callable

_MARGIN = 0.015
_SECONDS_A_GUESS = 1e-4
"""The work on a drafted token outside the model."""
_UNTIMED_SECONDS = 2e-3
"""Until a call has been timed, the model is taken to be a small one."""
_SHARPNESS = 2.5
_TOKENS_A_STEP = 1.4
"""What a step yields with drafts, which is what its time is worth."""


class StepCost:
    """Fits the model calls' seconds to a smooth maximum of `fixed * reads` and `per_token * tokens`.

    A step first waits for memory, so a few more tokens are nearly free; later it is bound by arithmetic. With
    experts they are not free, since they wake more of them: `reads` is the weights read, over those for one token.
    """

    def __init__(self, relative_reads: Callable[[int], float]) -> None:
        self._relative_reads = relative_reads
        self._per_token: float | None = None
        self._fixed: float | None = None

    def observe(self, tokens: int, seconds: float) -> None:
        if tokens >= 32:
            # A drafted token also needs its logits, which a prompt's token does not.
            self._per_token = _blend(self._per_token, 1.2 * seconds / tokens)
        else:
            self._fixed = _blend(self._fixed, seconds / self._relative(tokens))

    def break_even(self, sequences: int, drafted: int = 0, drafting_seconds: float = 0.0) -> float:
        """The chance of acceptance above which one more drafted token pays. It passes 1 as the batch fills."""
        added = self._relative(sequences * (drafted + 2)) - self._relative(sequences * (drafted + 1))
        added += (drafting_seconds + sequences * _SECONDS_A_GUESS) / (self._fixed or _UNTIMED_SECONDS)
        return _MARGIN + _TOKENS_A_STEP * added / self._relative(sequences)

    def _relative(self, tokens: int) -> float:
        reads, arithmetic = self._relative_reads(tokens), tokens / self._free_tokens()
        return float((reads**_SHARPNESS + arithmetic**_SHARPNESS) ** (1 / _SHARPNESS))

    def _free_tokens(self) -> float:
        """How many tokens cost as much as the call itself."""
        if not self._fixed or not self._per_token:
            return 8.0
        return min(32.0, max(2.0, self._fixed / self._per_token))


def _blend(average: float | None, value: float) -> float:
    # A stall says nothing about the model, so one reading may at most double the estimate's target.
    return value if average is None else 0.8 * average + 0.2 * min(value, 2 * average)

"""The log-probabilities of a hypothesis's tokens, and of sets of tokens, under the model alone."""

import math

import numpy as np

from unspool.backends.protocol import Array, RowOps
from unspool.constraints.token_set import TokenSet
from unspool.results import LOWEST_LOGPROB, TraceEntry
from unspool.strategies.plan import Plan, shallow_copy
from unspool.strategies.sequence import Row, not_finite


class Logprobs:
    """They may lag behind the output, since forced tokens are scored by the next model call."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.values: list[float] = []
        self.top: list[dict[int, float]] = []
        self.is_greedy = True
        self.forced_log_mass = 0.0
        """For particles: the log-probability of forced tokens that is not yet part of a weight."""

    def fork(self) -> "Logprobs":
        clone = shallow_copy(self)
        clone.values, clone.top = self.values.copy(), self.top.copy()
        return clone

    def add(self, row: Row, token: int) -> None:
        self.values.append(row.logprob(token))
        count = self._plan.options.logprobs or 0
        if count or self._plan.task == "score":
            best, logits = row.ops.top(row.logits, max(count, 1))
            self.is_greedy &= best[0] == token
            logprobs = np.array(logits[:count], dtype=np.float32) - np.float32(row.log_normaliser)
            self.top.append(dict(zip(best, logprobs.tolist(), strict=False)))

    def weigh_as_only_choice(self, row: Row, entry: TraceEntry) -> None:
        """The token that was added last was forced, so its probability is all of the step's legal mass."""
        options = self._plan.options
        if self._plan.traces_legal_mass:
            entry["legal_mass"] = min(1.0, math.exp(self.values[-1]))
        if options.particles:
            logit = self.values[-1] + row.log_normaliser
            self.forced_log_mass += log_share(row, logit / options.temperature, options.temperature)


def log_mass(row: Row, tokens: TokenSet | None, temperature: float = 1.0) -> float:
    """The log of the probability that the model gives to these tokens, where None stands for all."""
    if tokens is None:
        return 0.0
    masked = row.ops.adopt(row.logits, row.logits)
    row.ops.keep(masked, tokens.bits)
    return log_share(row, log_sum(row.ops, masked, temperature), temperature)


def log_share(row: Row, log_part: float, temperature: float) -> float:
    """A part of a row's mass over all of it. It has a floor, so that weights still compare where all are zero."""
    whole = row.log_normaliser if temperature == 1 else log_sum(row.ops, row.logits, temperature)
    if not math.isfinite(whole):
        raise not_finite(row.step)
    return min(0.0, max(LOWEST_LOGPROB, log_part - whole))


def log_sum(ops: RowOps, logits: Array, temperature: float) -> float:
    with np.errstate(over="ignore"):  # The lowest float becomes -inf, which is what it stands for.
        return ops.log_normaliser(logits if temperature == 1 else logits * (1 / temperature))

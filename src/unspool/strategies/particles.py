"""Sequential Monte Carlo (Loula et al., 2025): samples from the model's own distribution over valid outputs.

A mask alone renormalises every step, and so forgets how unlikely the model found what was left. Here that is kept as a
weight, and particles that the model would not have finished give way to copies of the others.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from unspool.backends.protocol import NOT_FINITE, NOTHING_LEFT, Array
from unspool.results import Result, Stats
from unspool.strategies.choosing import COMPLETION, check_not_blanked, take_forced_run
from unspool.strategies.hypothesis import Hypothesis, Steps
from unspool.strategies.logprobs import log_mass, log_share, log_sum
from unspool.strategies.plan import Plan
from unspool.strategies.processing import nothing_left, only_masks, process_logits, request_rows
from unspool.strategies.rules import Refusal
from unspool.strategies.sequence import not_finite
from unspool.strategies.strategy import Progress, Strategy

_RESAMPLE_BELOW = 0.5
"""The effective sample size, as a share of the particles, under which they are resampled."""


class Particles(Strategy):
    """Particles with the same tokens share one hypothesis, so the model's work grows only with how much they differ.

    They move in rounds of one choice each. A round waits for every row, which makes it independent of the batch.
    """

    def __init__(self, plan: Plan, stats: Stats) -> None:
        super().__init__(plan, stats)
        self._particles = self.live * plan.width
        self._log_weights = np.zeros(plan.width)
        self._round = 0

    def run(self) -> Steps[None]:
        while True:
            for hypothesis in self.live:
                yield from take_forced_run(hypothesis)
                hypothesis.read_rows()
            self.retired += [sequence for each in self.live if each.done for sequence in each.sequences]
            self.live = [hypothesis for hypothesis in self.live if not hypothesis.done]
            if not self.live:
                return
            if all(hypothesis.has_logits for hypothesis in self.live):
                yield from self._step()
                continue
            for hypothesis in self.live:
                request_rows(hypothesis)
            yield None

    def progress(self) -> Iterator[Progress]:
        return self._shared_start(list(dict.fromkeys(self._particles)))

    def results(self) -> list[tuple[Hypothesis, Result]]:
        """In the order of weighted draws without replacement, by the Gumbel trick."""
        self._weigh_forced_tokens()
        weights = self._weights()
        noise = [-math.log(-math.log(self._uniform(f"order {number}"))) for number in range(len(weights))]
        results = []
        for number in np.argsort(-(self._log_weights + noise), kind="stable"):
            particle = self._particles[number]
            results.append((particle, replace(particle.result(), weight=float(weights[number]))))
        return results

    def _step(self) -> Steps[None]:
        # A step's legal mass does not depend on the token drawn. So resampling comes first, and copies draw apart.
        next_tokens = {hypothesis: _NextToken(hypothesis) for hypothesis in self.live}
        self._weigh_forced_tokens()
        self._log_weights += [next_tokens[each].log_mass if each in next_tokens else 0.0 for each in self._particles]
        if self._log_weights.max() == -math.inf:
            raise nothing_left(len(self.live[0].output))
        self._resample()

        tokens: dict[Hypothesis, dict[int, int]] = {hypothesis: {} for hypothesis in self.live}
        for number, hypothesis in enumerate(self._particles):
            if hypothesis in next_tokens:
                tokens[hypothesis][number], log_weight = yield from next_tokens[hypothesis].draw(number)
                self._log_weights[number] += log_weight
        for hypothesis, drawn in tokens.items():
            yield from self._branch(hypothesis, drawn)
        self._round += 1

    def _weigh_forced_tokens(self) -> None:
        logprobs = [hypothesis.logprobs for hypothesis in self._particles if hypothesis.logprobs]
        self._log_weights += [each.forced_log_mass for each in logprobs]
        for each in logprobs:
            each.forced_log_mass = 0.0

    def _weights(self) -> NDArray[np.float64]:
        weights: NDArray[np.float64] = np.exp(self._log_weights - self._log_weights.max())
        weights /= weights.sum()
        return weights

    def _resample(self) -> None:
        """Systematic resampling, which keeps each particle within one of its expected number of copies."""
        weights, count = self._weights(), len(self._particles)
        if weights.all() and 1 / np.square(weights).sum() >= _RESAMPLE_BELOW * count:
            return
        alive = np.flatnonzero(weights)
        points = (np.arange(count) + self._uniform(f"resample {self._round}")) / count
        chosen = alive[np.searchsorted(weights[alive].cumsum()[:-1], points)]
        self._particles = [self._particles[number] for number in chosen]
        self._log_weights[:] = 0.0

    def _branch(self, parent: Hypothesis, drawn: dict[int, int]) -> Steps[None]:
        """Give each token that the parent's particles drew a hypothesis. The commonest goes on in the parent itself."""
        if not drawn:
            parent.release()
            self.live.remove(parent)
            return
        commonest, *others = (token for token, _ in Counter(drawn.values()).most_common())
        children = {commonest: parent}
        for token in others:
            children[token] = parent.fork()
            self.live.append(children[token])  # Before the fork, so that its states are released if that raises.
            children[token].fork_states(parent)
        for number, token in reversed(drawn.items()):
            self._particles[number] = children[token]
            children[token].index = number  # A draft model then draws with the noise of one of its particles.
        for token, child in children.items():
            if token == COMPLETION or not (yield from child.take(token)):
                yield from child.follow_completion()

    def _uniform(self, purpose: str) -> float:
        return ((self.plan.random_bits(purpose) >> 12) + 0.5) / 2**52


class _NextToken:
    """The masked distribution of one hypothesis's next token, from which each of its particles draws."""

    def __init__(self, hypothesis: Hypothesis) -> None:
        self._hypothesis = hypothesis
        self._plan = plan = hypothesis.plan
        self._step = len(hypothesis.output)
        self._row = process_logits(hypothesis, hypothesis.rules.legal())
        self._refusals: dict[int, Refusal | None] = {}
        temperature = plan.options.temperature
        self._log_sum = self._log_sum_without([])
        if self._log_sum == -math.inf:
            self.log_mass = -math.inf
        elif only_masks(hypothesis):
            self.log_mass = log_share(hypothesis.row, self._log_sum, temperature)
        else:
            self.log_mass = log_mass(hypothesis.row, hypothesis.rules.legal(), temperature)

    def draw(self, particle: int) -> Steps[tuple[int, float]]:
        """A token, and the log of an unbiased estimate of the share of the legal mass that would not be refused.

        The mask still holds tokens after which no valid output fits the budget, and only trying one tells. Adaptive
        weighted rejection sampling (Lipkin et al., 2025) gets their share from a second draw.
        """
        refused: list[int] = []
        token = yield from self._first_accepted(self._plan.key(particle, self._step), refused)
        self._hypothesis.rules.note_closing(any(self._refusals[each] == "budget" for each in refused))
        if token == COMPLETION:
            return token, -self.log_mass  # That token is forced, and is weighed as such.
        if self._hypothesis.rules.guide is None:
            return token, 0.0
        check_not_blanked(self._hypothesis, token)
        log_kept = self._log_sum_without(refused) - self._log_sum if refused else 0.0
        yield from self._first_accepted(self._plan.random_bits(f"probe {particle}:{self._step}"), refused)
        return token, log_kept - math.log(len(refused) + 1)

    def _first_accepted(self, key: int, refused: list[int]) -> Steps[int]:
        """Draw without replacement, adding to `refused`."""
        rules = self._hypothesis.rules
        for _ in range(self._plan.most_refusals):
            token = self._plan.backend.row_ops.draw(self._without(refused), self._plan.sampling, key)
            if token == NOT_FINITE:
                raise not_finite(self._step)
            if token == NOTHING_LEFT:
                break
            if token not in self._refusals:
                refusal = partial(rules.refusal, token)
                self._refusals[token] = refusal() if rules.is_quick(token) else (yield refusal)
            if self._refusals[token] is None:
                return token
            refused.append(token)
        return COMPLETION

    def _without(self, tokens: list[int]) -> Array:
        if not tokens:
            return self._row
        ops = self._plan.backend.row_ops
        row = ops.adopt(self._row, self._row)
        ops.put(row, np.array(tokens), -math.inf)
        return row

    def _log_sum_without(self, tokens: list[int]) -> float:
        return log_sum(self._plan.backend.row_ops, self._without(tokens), self._plan.options.temperature)

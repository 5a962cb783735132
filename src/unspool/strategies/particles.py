"""Sequential Monte Carlo (Loula et al., 2025): samples from the model's own distribution over valid outputs.

A mask alone renormalises every step, and so forgets how unlikely the model found what was left. Here that is kept as a
weight, and particles that the model would not have finished give way to copies of the others.
"""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from unspool.backends.protocol import Array
from unspool.backends.rows import NOT_FINITE, NOTHING_LEFT
from unspool.results import Result
from unspool.strategies.choosing import take_forced_run
from unspool.strategies.hypothesis import WAY_OUT, Hypothesis, Refusal, not_finite
from unspool.strategies.lane import Lane
from unspool.strategies.plan import Plan
from unspool.strategies.shaping import nothing_left, only_masks, shape
from unspool.strategies.strategy import Progress, SharedStart, Strategy

_RESAMPLE_BELOW = 0.5
"""The effective sample size, as a share of the particles, under which they are resampled."""


class Particles(Strategy):
    """Particles with the same tokens share one hypothesis, so the model's work grows only with how much they differ.

    They move in rounds of one choice each. A round waits for every row, which makes it independent of the batch.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.live = [Hypothesis(plan, 0)]
        self._particles = self.live * plan.width
        self._log_weights = np.zeros(plan.width)
        self._round = 0
        self._shared = SharedStart()

    def advance(self, retired: list[Lane]) -> None:
        while True:
            for hypothesis in self.live:
                take_forced_run(hypothesis)
                hypothesis.read_rows()
            retired += [lane for hypothesis in self.live if hypothesis.done for lane in hypothesis.lanes]
            self.live = [hypothesis for hypothesis in self.live if not hypothesis.done]
            if not self.live or not all(hypothesis.has_logits for hypothesis in self.live):
                break
            self._step()
        for hypothesis in self.live:
            hypothesis.ask()

    def progress(self) -> Iterator[Progress]:
        return self._shared.progress(list(dict.fromkeys(self._particles)))

    def results(self) -> list[tuple[Hypothesis, Result]]:
        """In the order of weighted draws without replacement, by the Gumbel trick."""
        self._weigh_forced_tokens()
        weights = self._weights()
        noise = [-math.log(-math.log(self._uniform(f"order {number}"))) for number in range(len(weights))]
        results = []
        for number in np.argsort(-(self._log_weights + noise), kind="stable"):
            result = self._particles[number].result()
            result.weight = float(weights[number])
            results.append((self._particles[number], result))
        return results

    def _step(self) -> None:
        # A step's legal mass does not depend on the token drawn. So resampling comes first, and copies draw apart.
        choices = {hypothesis: _Choice(hypothesis) for hypothesis in self.live}
        self._weigh_forced_tokens()
        self._log_weights += [choices[each].log_mass if each in choices else 0.0 for each in self._particles]
        if self._log_weights.max() == -math.inf:
            raise nothing_left(len(self.live[0].output))
        self._resample()

        tokens: dict[Hypothesis, dict[int, int]] = {hypothesis: {} for hypothesis in self.live}
        for number, hypothesis in enumerate(self._particles):
            if hypothesis in choices:
                tokens[hypothesis][number], log_share = choices[hypothesis].draw(number)
                self._log_weights[number] += log_share
        for hypothesis, drawn in tokens.items():
            self._branch(hypothesis, drawn)
        self._round += 1

    def _weigh_forced_tokens(self) -> None:
        self._log_weights += [hypothesis.forced_log_mass for hypothesis in self._particles]
        for hypothesis in self._particles:
            hypothesis.forced_log_mass = 0.0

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

    def _branch(self, parent: Hypothesis, drawn: dict[int, int]) -> None:
        """Give each token that the parent's particles drew a hypothesis. The commonest goes on in the parent itself."""
        if not drawn:
            parent.release()
            self.live.remove(parent)
            return
        commonest, *others = (token for token, _ in Counter(drawn.values()).most_common())
        children = {commonest: parent}
        for token in others:
            children[token] = parent.twin()
            self.live.append(children[token])  # Before the fork, so that its states are released if that raises.
            children[token].fork_states(parent)
        for number, token in reversed(drawn.items()):
            self._particles[number] = children[token]
            children[token].index = number  # A draft model then draws with the noise of one of its particles.
        for token, child in children.items():
            if token == WAY_OUT or not child.take(token):
                child.take_way_out()

    def _uniform(self, purpose: str) -> float:
        return ((self._plan.random_bits(purpose) >> 12) + 0.5) / 2**52


class _Choice:
    """One hypothesis's next token, as each of its particles draws it."""

    def __init__(self, hypothesis: Hypothesis) -> None:
        self._hypothesis = hypothesis
        self._plan = plan = hypothesis.plan
        self._step = len(hypothesis.output)
        self._row = shape(hypothesis, hypothesis.legal())
        self._refusals: dict[int, Refusal | None] = {}
        temperature = plan.options.temperature
        self._log_sum = hypothesis.log_sum(self._row, temperature)
        if self._log_sum == -math.inf:
            self.log_mass = -math.inf
        elif only_masks(hypothesis):
            self.log_mass = hypothesis.log_share(self._step, self._log_sum, temperature)
        else:
            self.log_mass = hypothesis.log_legal_mass(temperature)

    def draw(self, particle: int) -> tuple[int, float]:
        """A token, and the log of an unbiased estimate of the share of the legal mass that would not be refused.

        The mask still holds tokens after which no valid output fits the budget, and only trying one tells. Adaptive
        weighted rejection sampling (Lipkin et al., 2025) gets their share from a second draw.
        """
        refused: list[int] = []
        token = self._first_accepted(self._plan.key(particle, self._step), refused)
        self._hypothesis.note_closing(any(self._refusals[each] == "budget" for each in refused))
        if token == WAY_OUT:
            return token, -self.log_mass  # That token is forced, and is weighed as such.
        if self._hypothesis.guide is None:
            return token, 0.0
        log_share = self._log_mass_without(refused) - self._log_sum if refused else 0.0
        self._first_accepted(self._plan.random_bits(f"probe {particle}:{self._step}"), refused)
        return token, log_share - math.log(len(refused) + 1)

    def _first_accepted(self, key: int, refused: list[int]) -> int:
        """Draw without replacement, adding to `refused`."""
        for _ in range(self._plan.most_refusals):
            token = self._plan.backend.row_ops.draw(self._without(refused), self._plan.sampling, key)
            if token == NOT_FINITE:
                raise not_finite(self._step)
            if token == NOTHING_LEFT:
                break
            if token not in self._refusals:
                self._refusals[token] = self._hypothesis.refusal(token)
            if self._refusals[token] is None:
                return token
            refused.append(token)
        return WAY_OUT

    def _without(self, tokens: list[int]) -> Array:
        if not tokens:
            return self._row
        ops = self._plan.backend.row_ops
        row = ops.adopt(self._row, self._row)
        ops.put(row, np.array(tokens), -math.inf)
        return row

    def _log_mass_without(self, tokens: list[int]) -> float:
        return self._hypothesis.log_sum(self._without(tokens), self._plan.options.temperature)

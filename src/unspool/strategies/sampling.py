"""Greedy decoding, sampling and scoring: candidates that advance independently."""

import math
from collections.abc import Iterator

import numpy as np

from unspool.backends.rows import NOT_FINITE, NOTHING_LEFT
from unspool.results import Result
from unspool.strategies.hypothesis import Hypothesis, not_finite
from unspool.strategies.lane import Lane
from unspool.strategies.plan import Plan
from unspool.strategies.shaping import nothing_left, only_masks, shape
from unspool.strategies.strategy import Progress, Strategy


class Sampler(Strategy):
    def __init__(self, plan: Plan) -> None:
        self._candidates = [Hypothesis(plan, index) for index in range(len(plan.prefixes))]
        self.live = self._candidates

    def advance(self, retired: list[Lane]) -> None:
        for hypothesis in self.live:
            hypothesis.read_rows()
            take_forced_run(hypothesis)
            while hypothesis.finish_reason is None and hypothesis.has_logits:
                _choose(hypothesis)
                take_forced_run(hypothesis)
            hypothesis.ask()
        retired += [lane for hypothesis in self.live if hypothesis.done for lane in hypothesis.lanes]
        self.live = [hypothesis for hypothesis in self.live if not hypothesis.done]

    def progress(self) -> Iterator[Progress]:
        for hypothesis in self._candidates:
            text = None
            if (transcript := hypothesis.transcript) is not None:
                # Text waits for the log-probabilities of its tokens, so that they come in one chunk.
                lags = hypothesis.scored < len(hypothesis.output)
                text = transcript.text if hypothesis.done else "" if lags else transcript.safe_text()
            caught_up = hypothesis.scored == len(hypothesis.output)
            yield Progress(hypothesis.index, hypothesis, len(hypothesis.output) if caught_up else 0, text)

    def results(self) -> list[tuple[Hypothesis, Result]]:
        return [(hypothesis, hypothesis.result()) for hypothesis in self._candidates]


def take_forced_run(hypothesis: Hypothesis) -> None:
    while hypothesis.finish_reason is None and (token := hypothesis.forced_token()) is not None:
        if not hypothesis.take(token, forced=True):
            hypothesis.take_way_out()


def _best_if_legal(hypothesis: Hypothesis, key: int) -> int | None:
    """A mask cannot change a greedy choice that it allows, and applying it costs more than the draw."""
    plan, legal = hypothesis.plan, hypothesis.legal()
    if legal is None or plan.sampling.temperature or not only_masks(hypothesis):
        return None
    token = plan.backend.row_ops.draw(shape(hypothesis, None), plan.sampling, key)
    return token if token >= 0 and token in legal else None


def _choose(hypothesis: Hypothesis) -> None:
    plan, step = hypothesis.plan, len(hypothesis.output)
    key = plan.key(hypothesis.index, step)
    if plan.checks_ban_after_draw and hypothesis.is_free:
        token = plan.backend.row_ops.draw(shape(hypothesis, None), plan.sampling, key)
        if token >= 0 and not hypothesis.is_banned(token) and hypothesis.take(token):
            return
    best = _best_if_legal(hypothesis, key)
    if best is not None and hypothesis.take(best):
        return
    row = shape(hypothesis, hypothesis.legal())
    if best is not None:
        plan.backend.row_ops.put(row, np.array([best]), -math.inf)
    for refusals in range(best is not None, plan.most_refusals):
        token = plan.backend.row_ops.draw(row, plan.sampling, key)
        if token == NOT_FINITE:
            raise not_finite(step)
        if token == NOTHING_LEFT:
            if refusals:
                break
            raise nothing_left(step)
        if hypothesis.take(token):
            return
        plan.backend.row_ops.put(row, np.array([token]), -math.inf)
    hypothesis.take_way_out()

"""No choice at all: the row that follows a prompt, for a search of the caller's own."""

from collections.abc import Iterator

import numpy as np

from unspool.results import Result, Stats
from unspool.strategies.hypothesis import Hypothesis, Steps
from unspool.strategies.plan import Plan
from unspool.strategies.processing import request_rows
from unspool.strategies.sequence import not_finite
from unspool.strategies.strategy import Progress, Strategy


class NextLogits(Strategy):
    def __init__(self, plan: Plan, stats: Stats) -> None:
        self._prompt = Hypothesis(plan, stats)
        self.live, self.retired = [self._prompt], []

    def run(self) -> Steps[None]:
        while not self._prompt.has_logits:
            request_rows(self._prompt)
            yield None
        row = self._prompt.sequence.rows.pop(0)
        self._logits = row.ops.take(row.logits, np.arange(self._prompt.plan.backend.vocab_size))
        if not (self._logits < np.inf).all():  # A model may rule a token out with -inf.
            raise not_finite(0)
        self.live, self.retired = [], [self._prompt.sequence]

    def progress(self) -> Iterator[Progress]:
        return iter(())

    def results(self) -> list[tuple[Hypothesis, Result]]:
        return [(self._prompt, Result(value=self._logits))]

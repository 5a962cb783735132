"""No choice at all: the row that follows a prompt, for a search of the caller's own or for an embedding."""

import numpy as np

from unspool.results import Result
from unspool.strategies.hypothesis import Hypothesis, Steps
from unspool.strategies.processing import wait_for_logits
from unspool.strategies.sequence import not_finite
from unspool.strategies.strategy import Strategy


class NextLogits(Strategy):
    def run(self) -> Steps[None]:
        yield from wait_for_logits(self.live)
        self._prompt = self.live[0]
        row = self._prompt.sequence.rows.pop(0)
        self._logits = row.ops.take(row.logits, np.arange(self.plan.backend.vocab_size))
        if not (self._logits < np.inf).all():  # A model may rule a token out with -inf.
            raise not_finite(0)
        self.live, self.retired = [], [self._prompt.sequence]

    def results(self) -> list[tuple[Hypothesis, Result]]:
        return [(self._prompt, Result(value=self._logits))]

"""No choice at all: the row that follows a prompt, for a search of the caller's own."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from unspool.results import Result
from unspool.strategies.hypothesis import Hypothesis
from unspool.strategies.lane import Lane
from unspool.strategies.plan import Plan
from unspool.strategies.strategy import Progress, Strategy


class _Prompt(Hypothesis):
    """A hypothesis that writes nothing, and whose value is its first row."""

    row: NDArray[np.float32]

    def value(self) -> NDArray[np.float32]:
        return self.row


class NextLogits(Strategy):
    def __init__(self, plan: Plan) -> None:
        self._prompt = _Prompt(plan, 0)
        self.live = [self._prompt]

    def advance(self, retired: list[Lane]) -> None:
        prompt, backend = self._prompt, self._prompt.plan.backend
        if not prompt.has_logits:
            prompt.ask()
            return
        prompt.row = backend.row_ops.take(prompt.lane.rows.pop(0).logits, np.arange(backend.vocab_size))
        retired.append(prompt.lane)
        self.live = []

    def progress(self) -> Iterator[Progress]:
        return iter(())

    def results(self) -> list[tuple[Hypothesis, Result]]:
        return [(self._prompt, Result())]

"""What the loop asks of a way to choose tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from os.path import commonprefix
from typing import NamedTuple

from unspool.results import Result, Stats
from unspool.strategies.hypothesis import Hypothesis, Steps
from unspool.strategies.plan import Plan
from unspool.strategies.sequence import Sequence


class Progress(NamedTuple):
    """The part of one candidate that can no longer change."""

    candidate: int
    hypothesis: Hypothesis
    tokens: int
    text: str | None


class Strategy(ABC):
    def __init__(self, plan: Plan, stats: Stats) -> None:
        self.plan = plan
        self.live = [Hypothesis(plan, stats, index) for index in range(len(plan.prefixes))]
        """The hypotheses that hold or need states of the model. A search starts with one."""
        self.retired: list[Sequence] = []
        """Finished sequences whose states are worth caching. The loop takes them out."""
        self._settled = 0

    @abstractmethod
    def run(self) -> Steps[None]:
        """Decode the whole request. Before each wait for the model, the live hypotheses request their rows."""

    @abstractmethod
    def results(self) -> list[tuple[Hypothesis, Result]]:
        """The finished candidates, in order."""

    def progress(self) -> Iterator[Progress]:
        """What a stream may give out."""
        return iter(())

    def _shared_start(self, everyone: list[Hypothesis]) -> Iterator[Progress]:
        """A search's progress is what all hypotheses start with. It goes to candidate 0, which is sure to exist."""
        shortest = min(len(hypothesis.output) for hypothesis in everyone)
        while self._settled < shortest and len({hypothesis.output[self._settled] for hypothesis in everyone}) == 1:
            self._settled += 1
        if self._settled <= everyone[0].scored:  # Text waits for the log-probabilities of its tokens.
            texts = [each.detokenizer.safe_text() for each in everyone if each.detokenizer is not None]
            yield Progress(0, everyone[0], self._settled, commonprefix(texts) if texts else None)  # noqa: RUF071

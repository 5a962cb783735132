"""What the loop asks of a way to choose tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from os.path import commonprefix
from typing import NamedTuple

from unspool.results import Result
from unspool.strategies.hypothesis import Hypothesis
from unspool.strategies.lane import Lane


class Progress(NamedTuple):
    """The part of one candidate that can no longer change."""

    candidate: int
    hypothesis: Hypothesis
    tokens: int
    text: str | None


class SharedStart:
    """The progress of a search: what all its hypotheses start with. It goes to candidate 0, which is sure to exist."""

    def __init__(self) -> None:
        self._settled = 0

    def progress(self, everyone: list[Hypothesis]) -> Iterator[Progress]:
        shortest = min(len(hypothesis.output) for hypothesis in everyone)
        while self._settled < shortest and len({hypothesis.output[self._settled] for hypothesis in everyone}) == 1:
            self._settled += 1
        if self._settled <= everyone[0].scored:  # Text waits for the log-probabilities of its tokens.
            texts = [each.transcript.safe_text() for each in everyone if each.transcript is not None]
            yield Progress(0, everyone[0], self._settled, commonprefix(texts) if texts else None)  # noqa: RUF071


class Strategy(ABC):
    live: list[Hypothesis]
    """The hypotheses that need the model; the request is done when there are none."""

    @abstractmethod
    def advance(self, retired: list[Lane]) -> None:
        """Use the rows that have come and ask for the next. Lanes worth caching that are over go into `retired`."""

    @abstractmethod
    def progress(self) -> Iterator[Progress]: ...

    @abstractmethod
    def results(self) -> list[tuple[Hypothesis, Result]]:
        """The finished candidates, in order."""

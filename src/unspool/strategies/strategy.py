"""What the loop asks of a way to choose tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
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

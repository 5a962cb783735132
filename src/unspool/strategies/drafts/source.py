"""What the drafter asks of a source of guesses."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from unspool.strategies.hypothesis import Hypothesis


class Guess(NamedTuple):
    tokens: list[int]
    chances: list[float]
    """Of each token, once those before it are right. The drafter corrects them by how the source has fared."""


class Wish(NamedTuple):
    longest: int
    least_chance: float
    """A token that is less likely to be reached and accepted will not be drafted."""


class Source(Protocol):
    def guess(self, wishes: Mapping[Hypothesis, Wish]) -> Mapping[Hypothesis, list[Guess]]:
        """Guesses that differ in their first token, the likeliest first."""


class Hints:
    """What a constraint expects to come next."""

    def guess(self, wishes: Mapping[Hypothesis, Wish]) -> dict[Hypothesis, list[Guess]]:
        guesses = {}
        for hypothesis, wish in wishes.items():
            if hypothesis.guide is not None and len(hint := hypothesis.guide.likely()[: wish.longest]):
                guesses[hypothesis] = [Guess([int(token) for token in hint], [0.75] * len(hint))]
        return guesses

"""What the drafter asks of a source of proposals."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from unspool.strategies.hypothesis import Hypothesis


class Proposal(NamedTuple):
    tokens: list[int]
    chances: list[float]
    """Of each token, once those before it are right. The drafter corrects them by how the source has fared."""


class DraftRequest(NamedTuple):
    longest: int
    least_chance: float
    """A token that is less likely to be reached and accepted will not be drafted."""


class DraftSource(Protocol):
    def propose(self, requests: Mapping[Hypothesis, DraftRequest]) -> Mapping[Hypothesis, list[Proposal]]:
        """Proposals that differ in their first token, the likeliest first."""

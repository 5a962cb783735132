"""Constraints as a user would write them, with only the four members that are required."""

import copy

from unspool.constraints import Constraint, ConstraintState


class Sum(Constraint):
    """Ids 10 to 14 are worth 1 to 5, and must add up to `total`."""

    def __init__(self, total, state=None):
        self.total, self.state = total, state or SumState

    def start(self, setup):
        return self.state(self.total)

    def parse(self, tokens):
        assert sum(token - 9 for token in tokens) == self.total
        return [token - 9 for token in tokens]


class SumState(ConstraintState):
    def __init__(self, left):
        self.left = left

    def allowed(self):
        return range(10, 10 + min(5, self.left))

    def advance(self, token):
        self.left -= token - 9

    def copy(self):
        return copy.copy(self)

    @property
    def complete(self):
        return self.left == 0

"""Default speculation on a simulated clock, against plain decoding and against known costs of each size of step."""

import math
import random

import numpy as np
import pytest

import unspool
from tests.support.models import ToyBackend
from unspool.engine import loop
from unspool.strategies.drafts.cost import StepCost

SIZES = [1, 2, 4, 8, 32]
MILLISECONDS = {
    "rows are nearly free": [52, 52, 55, 79, 330],
    "a cliff after two rows": [41, 48, 88, 120, 400],
    "each row costs": [29, 51, 80, 128, 330],
}


def seconds_of(kind, tokens):
    return float(np.interp(tokens, [*SIZES, 512], [*MILLISECONDS[kind], 16 * MILLISECONDS[kind][-1]])) / 1000


@pytest.mark.parametrize("kind", MILLISECONDS)
def test_the_price_of_a_row_follows_measured_steps_through_noise_and_drift(kind):
    chance, cost = random.Random(0), StepCost(lambda tokens: 1.0)
    for step in range(600):
        cost.may_draft(1)
        tokens = chance.choice([1, 2, 3, 4])
        cost.observe(tokens, seconds_of(kind, tokens) * (1 + step / 300) * math.exp(chance.gauss(0, 0.05)))
    for tokens in (2, 3, 4):
        price = sum(cost.break_even(1, drafted) for drafted in range(tokens - 1))
        assert 1 + price == pytest.approx(seconds_of(kind, tokens) / seconds_of(kind, 1), rel=0.1)


class Timed(ToyBackend):
    """It often repeats what followed the last token, and its calls advance a clock of its own."""

    def __init__(self, kind):
        super().__init__(40, memory=1, speculates=True)
        self.kind, self.now, self.chance = kind, 0.0, random.Random(0)

    def perf_counter(self):
        return self.now

    def forward(self, feeds):
        tokens = sum(len(feed.tokens) for feed in feeds) - len(feeds) + 1  # Draft branches share their first token.
        self.now += seconds_of(self.kind, tokens) * math.exp(self.chance.gauss(0, 0.05))
        return super().forward(feeds)


@pytest.mark.parametrize("kind", MILLISECONDS)
def test_default_speculation_is_level_with_the_best_fixed_length_or_none(kind, monkeypatch):
    seconds = {}
    for speculate in (False, 1, 3, "auto"):
        model = Timed(kind)
        monkeypatch.setattr(loop, "time", model)
        with unspool.load(model) as engine:
            engine.generate([*range(1, 40)] * 2, max_tokens=400, temperature=1.0, seed=0, speculate=speculate)
        seconds[speculate] = model.now
    assert min(seconds.values()) / seconds["auto"] >= 0.97, seconds

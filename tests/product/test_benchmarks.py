"""The benchmarks' shortcuts give what the long way gives. Nothing here is timed."""

import numpy as np
import pytest

from benchmarks.peers import SMALL_MODEL, tasks
from benchmarks.peers.runner import Job
from benchmarks.peers.unspool_runner import Unspool

pytestmark = pytest.mark.download

PROMPT = list(range(100, 180))


@pytest.fixture
def runner():
    runner = Unspool(SMALL_MODEL, "int8", 1, "")
    with runner.engine:
        yield runner


def test_logits_after_a_kept_prompt_are_those_of_a_cold_one(runner, monkeypatch):
    cold = runner.logits(PROMPT, 8)
    runner.extend(PROMPT[:40])
    assert runner.extend(PROMPT) == 40
    runner.decode_seconds(Job([PROMPT], 3))
    forward, fed = runner.engine.backend.forward, []

    def counted(feeds):
        fed.extend(token for feed in feeds for token in feed.tokens)
        return forward(feeds)

    monkeypatch.setattr(runner.engine.backend, "forward", counted)
    np.testing.assert_array_equal(runner.logits(PROMPT, 8), cold)
    assert set(fed) == set(PROMPT[-8:])


def test_a_prompt_whose_start_was_lost_is_not_timed_as_an_extension(runner):
    runner.extend(PROMPT[:40])
    runner.engine.clear_cache()
    with pytest.raises(RuntimeError, match="computed 80 tokens"):
        tasks.time_extension(runner, PROMPT, 40)

"""A caller that leaves: what was computed for it stays, and its planning stops."""

import asyncio
import threading

import pytest

from tests.support.models import ToyBackend
from tests.support.toys import Letters, Listed, assert_no_leak, toy_engine, wait_until
from unspool.errors import stop_if_abandoned

STEP = 50
PROMPT = [1 + number * number % 15 for number in range(1000)]
RECURRENT = {"trims": False, "trimmable_length": 0}


def toy(**attributes):
    return toy_engine(ToyBackend(Letters.vocab_size, memory=3, step_tokens=STEP, **attributes))


def attempt(engine, calls, **options):
    """Leave during the last of so many model calls. Return the result, if it came before."""
    forward, streams, last = engine.backend.forward, [], len(engine.backend.feeds) + calls
    started, left = threading.Event(), threading.Event()

    def leaving(feeds):
        if len(engine.backend.feeds) + 1 == last:
            started.wait(60)
            streams[0]._call.cancel()
            left.set()
        return forward(feeds)

    engine.backend.forward = leaving
    streams.append(engine.stream(PROMPT, **options))
    [job] = streams[0]._call.jobs
    started.set()
    wait_until(lambda: job.finished)
    engine.backend.forward = forward
    return None if left.is_set() else list(streams[0])[-1].result


@pytest.mark.parametrize("attributes", [{}, RECURRENT], ids=["attention", "recurrent"])
@pytest.mark.parametrize(
    "options",
    [{}, {"n": 3, "seed": 0, "temperature": 1}, {"beams": 2}, {"negative_prompt": PROMPT[::-1], "guidance_scale": 2}],
    ids=["greedy", "n", "beams", "guidance"],
)
def test_a_caller_that_keeps_leaving_and_trying_again_gets_its_answer(attributes, options):
    options = {"max_tokens": 2, "ignore_eos": True, "speculate": False} | options
    with toy(**attributes) as engine:
        expected, fed = engine.generate(PROMPT, **options), engine.backend.tokens_fed
    with toy(**attributes) as engine:
        results = (attempt(engine, 6, **options) for _ in range(20))
        attempts, result = next((number, result) for number, result in enumerate(results, 1) if result)
        assert attempts >= 4 and result.tokens == expected.tokens
        assert engine.backend.tokens_fed <= fed + 8
        assert_no_leak(engine)


@pytest.mark.parametrize("attributes", [{}, RECURRENT], ids=["attention", "recurrent"])
@pytest.mark.parametrize("calls", [20, 21, 22, 25])
def test_the_prompt_of_a_stream_that_is_closed_among_drafts_stays(attributes, calls):
    options = {"max_tokens": 200, "ignore_eos": True, "speculate": 4}
    with toy(**attributes) as engine:
        expected = engine.generate(PROMPT, **options)
        engine.clear_cache()
        assert attempt(engine, calls, **options) is None
        again = engine.generate(PROMPT, **options)
        assert (again.stats.cached_tokens, again.tokens) == (len(PROMPT) - 1, expected.tokens)
        assert_no_leak(engine)


def test_slow_planning_holds_up_nobody_and_ends_when_its_caller_leaves():
    planning, pause = set(), threading.Event()

    class Endless(Listed):
        def start(self, setup):
            planning.add(self)
            try:
                while not pause.wait(0.01):
                    stop_if_abandoned()
            finally:
                planning.remove(self)

    async def main(engine):
        slow = [asyncio.create_task(engine.agenerate("a", constraint=Endless([[1]]))) for _ in range(40)]
        await asyncio.to_thread(wait_until, lambda: len(planning) == 40)
        assert len((await engine.agenerate("a", max_tokens=2, ignore_eos=True)).tokens) == 2
        for task in slow:
            task.cancel()
        await asyncio.to_thread(wait_until, lambda: not planning)

    with toy() as engine:
        try:
            asyncio.run(main(engine))
        finally:
            pause.set()

"""No request keeps another waiting: not by a long prompt, not by a large batch, and not by a slow constraint."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.models import ToyBackend
from tests.support.toys import Letters, Listed, assert_no_leak, assert_stream_joins, toy_engine, wait_until
from unspool import InputError, UnspoolError
from unspool.engine.scheduler import share_out

STEP = 256
FREE = {"ignore_eos": True, "speculate": False}


def toy(**settings):
    return toy_engine(ToyBackend(Letters.vocab_size, memory=3, step_tokens=STEP), **settings)


def run_together(engine, *calls):
    """Post the calls in order before the loop takes a step, and return their results."""
    with ThreadPoolExecutor(len(calls)) as pool:
        with engine.borrow_backend():
            futures = []
            for call in calls:
                futures.append(pool.submit(call))
                wait_until(lambda: engine._runner._inbox.qsize() == len(futures))
        return [future.result() for future in futures]


def steps_of(engine, token):
    """The model calls that fed the prompt which is all this token."""
    calls = enumerate(engine.backend.feeds)
    return [step for step, feeds in calls if any(feed.state.tokens[0] == token for feed in feeds)]


def sizes(engine):
    return [sum(len(feed.tokens) for feed in feeds) for feeds in engine.backend.feeds]


def test_short_and_middling_requests_pass_long_prompts():
    with toy() as engine:
        prompts = [[1] * 4000, [2] * 4000, [3] * 400, [4] * 2]
        results = run_together(engine, *(lambda p=p: engine.generate(p, max_tokens=2, **FREE) for p in prompts))
        assert steps_of(engine, 4) == [0, 1] and max(sizes(engine)[:2]) < STEP / 3
        assert steps_of(engine, 3)[-1] <= 6
        assert steps_of(engine, 1) == list(range(len(steps_of(engine, 1)))), "the oldest never waits"
        assert steps_of(engine, 2)[0] >= steps_of(engine, 1)[-1] - 1, "prompts of like length go one by one"
        assert max(sizes(engine)) == STEP and len(sizes(engine)) <= 8402 / STEP + 7
        engine.clear_cache()
        assert [r.tokens for r in results] == [engine.generate(p, max_tokens=2, **FREE).tokens for p in prompts]


def test_a_step_stays_short_while_one_long_prompt_ends_and_the_next_begins():
    ending, next_one, short = Asker(caller=0), Asker(caller=1), Asker(caller=2)
    shares, _ = share_out({ending: 476, next_one: 1500, short: 2}, 512)
    assert shares[short] == 2 and sum(shares.values()) == 2 + 512 // 4


@pytest.mark.slow
def test_a_long_prompt_advances_under_a_flood_of_short_ones():
    with toy() as engine:
        flood = [[2, 1 + number % 15, 1 + number // 15 % 15, 1 + number // 225] * 10 for number in range(900)]
        run_together(
            engine,
            lambda: engine.generate_batch(flood, max_tokens=1),
            lambda: engine.generate([1] * 2000, max_tokens=1),
        )
        assert steps_of(engine, 1)[-1] < 2000 / (STEP / 8) < steps_of(engine, 2)[-1]


def test_a_batch_of_long_prompts_leaves_room_for_another_caller():
    with toy(max_sequences=8) as engine:
        prompts = [[token] * 1500 for token in range(1, 13)]
        assert ask_during(engine, 0, lambda: engine.generate_batch(prompts, max_tokens=1))[1] == [1, 2]


def ask_during(engine, call_number, other):
    """Post a short request during one model call of another, and return the calls that fed it."""
    late = []

    def ask_meanwhile(feeds, forward=engine.backend.forward):
        if len(engine.backend.feeds) == call_number:
            late.append(pool.submit(engine.generate, [15], max_tokens=2, **FREE))
            wait_until(lambda: not engine._runner._inbox.empty())
        return forward(feeds)

    engine.backend.forward = ask_meanwhile
    with ThreadPoolExecutor(1) as pool:
        result = other()
    return result, steps_of(engine, 15)


def test_a_new_caller_takes_the_place_of_a_full_batchs_youngest_request():
    prompts, options = [[token] for token in range(1, 9)], {"n": 4, "seed": 0, "temperature": 1, "max_tokens": 30}
    with toy(max_sequences=8) as engine:
        results, steps = ask_during(engine, 3, lambda: engine.generate_batch(prompts, **options, **FREE))
        assert steps == [4, 5] and max(map(len, engine.backend.feeds)) <= 9
        assert results == [engine.generate(prompt, **options, **FREE) for prompt in prompts]
        assert_no_leak(engine)


def test_candidates_that_have_ended_leave_their_places():
    def only_one_goes_on(tokens, logits):
        first_steps.append(len(tokens) == 1)
        logits[0] = 1000 if first_steps[-1] and len(first_steps) > 1 else -1000
        return logits

    first_steps = []
    options = {"n": 8, "seed": 0, "max_tokens": 30, "speculate": False, "logits_processors": [only_one_goes_on]}
    with toy(max_sequences=8) as engine:
        result, steps = ask_during(engine, 3, lambda: engine.generate([1], **options))
        assert sorted(len(candidate.tokens) for candidate in result.candidates) == [1] * 7 + [30]
        assert steps == [4, 5]


def test_a_new_turn_of_a_cached_conversation_counts_as_short():
    with toy() as engine:
        engine.generate([1] * 3000, max_tokens=1)
        engine.backend.feeds.clear()
        prompts = [[2] * 3000, [1] * 3000 + [5] * 20]
        run_together(engine, *(lambda p=p: engine.generate(p, max_tokens=1) for p in prompts))
        assert steps_of(engine, 1) == [0]


def test_a_common_start_is_computed_once_in_a_batch():
    with toy() as engine:
        engine.generate_batch([[1] * 2000 + [2 + n] * (100 - 9 * n) for n in range(10)], max_tokens=1)
        assert engine.backend.tokens_fed == 2000 + sum(range(100, 10, -9))


class Asker(SimpleNamespace):
    __hash__, __eq__ = object.__hash__, object.__eq__


def test_shares_keep_to_the_budget_and_serve_the_oldest():
    rng = random.Random(0)
    for _ in range(2000):
        budget = rng.choice([1, 2, 16, 64, 512])
        needs = {
            Asker(caller=rng.randrange(2)): rng.choice([0, 1, 1, 3, 40, 300, 5000]) for _ in range(rng.randrange(40))
        }
        shares, spare = share_out(needs, budget)
        assert all(0 <= shares[job] <= need for job, need in needs.items())
        assert spare >= 0 and min(sum(needs.values()), budget // 4) <= sum(shares.values()) <= budget - spare
        oldest = next((job for job in needs if shares[job] < needs[job]), None)
        assert oldest is None or shares[oldest] or any(shares[job] >= budget // 8 for job in needs)
        assert all(shares[job] for job in [job for job in needs if needs[job]][:1])


@pytest.mark.parametrize("limit", [1, 3, 100])
def test_max_sequences(limit):
    with toy(max_sequences=limit) as engine:
        engine.generate_batch([[1 + number % 15] for number in range(150)], max_tokens=3, **FREE)
        assert max(map(len, engine.backend.feeds)) == limit
        assert len(engine.generate([1], n=4, max_tokens=2).candidates) == 4
    with pytest.raises(InputError, match="max_sequences"):
        toy(max_sequences=0)


WORDS = [[first, second, third, 4] for first in (1, 2) for second in (1, 2, 3) for third in (5, 6)]


class Stalling(Listed):
    """Its states stall on their second token, wherever that is taken other than on a caller's thread."""

    def __init__(self):
        super().__init__(WORDS)
        self.stalled, self.go_on = threading.Event(), threading.Event()

    def start(self, setup):
        constraint, plain = self, super().start(setup)

        class State(type(plain)):
            def copy(self):
                return State(self.words, self.written)

            def advance(self, token):
                if len(self.written) == 1 and threading.current_thread().name.startswith("unspool"):
                    constraint.stalled.set()
                    assert constraint.go_on.wait(60)
                super().advance(token)

        return State(plain.words, ())


@pytest.mark.parametrize("options", [{}, {"beams": 3}, {"n": 3, "seed": 0}, {"speculate": 2, "logprobs": 1}])
def test_a_stalled_constraint_holds_up_nobody(options):
    with toy() as engine:
        threads, slow = set(), Stalling()

        def watched(method):
            return lambda *arguments: (threads.add(threading.current_thread().name), method(*arguments))[1]

        for name in ("fork", "close", "forward"):
            setattr(engine.backend, name, watched(getattr(engine.backend, name)))
        options = {"logits_processors": [watched(lambda tokens, logits: logits)], **options}
        stream = engine.stream("ab", constraint=slow, **options)
        assert slow.stalled.wait(60)
        expected = engine.generate("ab", constraint=Listed(WORDS), **options)
        slow.go_on.set()
        assert_stream_joins(stream, expected)
        assert threads == {"unspool-loop"}
        assert_no_leak(engine)


def test_a_stalled_request_can_be_cancelled_and_its_engine_closed():
    before = set(threading.enumerate())
    engine, first, second = toy(), Stalling(), Stalling()
    cancelled, failed = (engine.stream("ab", constraint=slow, beams=2) for slow in (first, second))
    assert first.stalled.wait(60) and second.stalled.wait(60)
    cancelled.close()
    engine.clear_cache()
    first.go_on.set()
    wait_until(lambda: engine.load_report().running == 1)
    threading.Timer(0.05, second.go_on.set).start()
    engine.close()
    with pytest.raises(UnspoolError, match="closed"):
        list(failed)
    assert not engine.backend.states
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_memory_that_a_stalled_request_holds_is_not_given_twice():
    with toy(cache_bytes=60) as engine:
        slow = Stalling()
        stream = engine.stream([1] * 40, constraint=slow, max_tokens=4)
        assert slow.stalled.wait(60)
        threading.Timer(0.1, slow.go_on.set).start()
        assert len(engine.generate([2] * 40, max_tokens=4, **FREE).tokens) == 4
        assert list(stream)[-1].result.value in WORDS
        assert engine.backend.peak_bytes <= 60


def test_a_constraint_cannot_call_its_own_engine():
    with toy() as engine:
        slow = Stalling()
        slow.go_on.wait = lambda seconds: engine.generate("a")
        with pytest.raises(UnspoolError, match="from inside"):
            engine.generate("ab", constraint=slow)


@pytest.mark.parametrize(
    "options", [{"stop": ["d"]}, {"n": 3, "seed": 0}, {"beams": 3}, {"particles": 3, "seed": 0}, {"ban": ["ba"]}]
)
def test_no_mask_is_computed_on_the_loops_thread(options):
    threads, plain = set(), type(Listed(WORDS).start(None))

    class State(plain):
        def copy(self):
            return State(self.words, self.written)

        def allowed(self):
            threads.add(threading.current_thread().name)
            return super().allowed()

    class Watched(Listed):
        def start(self, setup):
            return State(self.words, ())

    with toy() as engine:
        assert engine.generate("ab", constraint=Watched(WORDS), **options).value in WORDS
    assert threads == {threading.current_thread().name, "unspool-worker"}

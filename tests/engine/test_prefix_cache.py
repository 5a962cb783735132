"""The prefix cache is bounded by bytes, finds the longest match, and keeps no state that another can stand in for."""

import random
from array import array

import pytest

from tests.support.models import ToyBackend
from tests.support.toys import Letters, assert_no_leak, toy_engine
from unspool.engine.prefix_cache import SortedKeys
from unspool.engine.prompts import common_start

TURN = {"max_tokens": 4, "ignore_eos": True}


def rotate(engine, count, turns=3):
    """How many conversations reuse their whole last prompt, in each turn."""
    rng, histories, reused = random.Random(0), [[] for _ in range(count)], []
    for _ in range(turns):
        reused.append(0)
        for history in histories:
            earlier = len(history)
            history += rng.choices(range(1, 16), k=20)
            result = engine.generate(history, **TURN)
            reused[-1] += result.stats.cached_tokens >= earlier - 5 > 0
            history += result.tokens
    return reused


@pytest.mark.slow
def test_all_conversations_are_kept_in_the_bytes_of_their_last_states():
    with toy_engine(ToyBackend(Letters.vocab_size, memory=2), cache_bytes=302 * 72) as engine:
        assert rotate(engine, 300) == [0, 300, 300]
        engine.generate([1], max_tokens=0)
        assert len(engine.backend.states) == 300
        assert_no_leak(engine)


@pytest.mark.slow
def test_a_hybrid_gives_up_the_snapshots_of_earlier_turns_first():
    backend = ToyBackend(Letters.vocab_size, memory=2, trims=False, trimmable_length=0)
    backend.used_bytes = lambda: len(backend.states)
    backend.bytes_needed = lambda length, shared=0: 1
    with toy_engine(backend, cache_bytes=2 * 150 + 4) as engine:
        assert rotate(engine, 150, turns=4) == [0, 150, 150, 150]
        assert_no_leak(engine)


def test_a_back_end_that_reports_no_memory_keeps_few_states():
    with toy_engine(ToyBackend(Letters.vocab_size, memory=2, used_bytes=lambda: 0)) as engine:
        rotate(engine, 200, turns=1)
        assert len(engine.backend.states) == 128


@pytest.mark.slow
@pytest.mark.parametrize("trims", [True, False])
def test_reuse_is_that_of_a_cache_that_forgets_nothing(trims):
    rng, kept = random.Random(1), []
    with toy_engine(ToyBackend(Letters.vocab_size, trims=trims)) as engine:
        for _ in range(300):
            stem = rng.choice(kept) if kept and rng.random() < 0.8 else []
            prompt = stem[: rng.randint(len(stem) // 2, len(stem) + 3)] + rng.choices([1, 2], k=rng.randint(1, 4))
            shared = [common_start(prompt[:-1], tokens) for tokens in kept]
            usable = [length for length, tokens in zip(shared, kept, strict=True) if trims or length == len(tokens)]
            result = engine.generate(prompt, **TURN)
            assert result.stats.cached_tokens == max(usable, default=0)
            assert result.tokens[0] == engine.backend.logits(prompt).argmax()
            kept += [prompt, prompt + result.tokens[:-1]]
        runs = {tuple(tokens) for tokens in kept}
        longest = {run for run in runs if not any(other[: len(run)] == run != other for other in runs)}
        assert {tuple(state.tokens) for state in engine.backend.states} == (longest if trims else runs)


def test_the_sorted_keys_agree_with_a_search_of_all():
    rng, keys, runs = random.Random(2), SortedKeys(), set()

    def packed(run):
        return array("q", run).tobytes()

    for _ in range(3000):
        run = tuple(rng.choices([1, 256, 257, -1], k=rng.randint(1, 7)))
        shared = max((common_start(run, other) for other in runs), default=0)
        assert keys.shared_start(packed(run)) == packed(run[:shared])
        prefixes = sorted((other for other in runs if run[: len(other)] == other != run), reverse=True)
        assert list(keys.prefixes(packed(run))) == list(map(packed, prefixes))
        extensions = [packed(other) for other in runs if other[: len(run)] == run != other]
        assert keys.extension(packed(run)) in (extensions or [None])
        if runs and rng.random() < 0.4:
            runs.remove(rng.choice(sorted(runs)))
        else:
            runs.add(run)
        keys[:] = sorted(map(packed, runs))

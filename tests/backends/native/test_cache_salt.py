"""A request under one salt learns nothing from the counts of what others have sent."""

import numpy as np
import pytest

import unspool
from tests.backends.native.checkpoints import random_tokens, write
from unspool.errors import InputError
from unspool.strategies.drafts import ngram

PROMPT = random_tokens(150)
SETTINGS = {"max_tokens": 40, "ignore_eos": True, "logprobs": 0, "speculate": 4}


@pytest.fixture
def engine(tmp_path):
    with unspool.load(write(tmp_path / "model"), threads=1, precision="exact") as engine:
        yield engine


def seen(result):
    stats = result.stats
    return result.tokens, result.logprobs, stats.cached_tokens, stats.drafted_tokens, stats.accepted_tokens


def test_each_salt_starts_as_on_a_fresh_engine_and_then_gains(engine):
    fresh = {}
    for salt in None, "a", "b", "\ud800":
        engine.clear_cache()
        fresh[salt] = engine.generate(PROMPT, **SETTINGS, cache_salt=salt)
    engine.clear_cache()
    for salt, expected in fresh.items():
        assert seen(engine.generate(PROMPT, **SETTINGS, cache_salt=salt)) == seen(expected)
    for salt, first in fresh.items():
        again = engine.generate(PROMPT, **SETTINGS, cache_salt=salt)
        assert (again.logprobs, again.stats.cached_tokens) == (fresh[None].logprobs, len(PROMPT) - 1)
        assert again.stats.accepted_tokens > first.stats.accepted_tokens + 10


def test_a_batch_shares_only_within_a_salt(engine):
    requests = [unspool.Request(PROMPT, cache_salt=salt) for salt in "abc"]
    assert [result.stats.cached_tokens for result in engine.generate_batch(requests, max_tokens=1)] == [0, 0, 0]


def test_a_negative_prompt_is_salted(engine):
    engine.generate([1, 2], negative_prompt=PROMPT, guidance_scale=2.0, max_tokens=1, cache_salt="a")
    cached = [engine.generate(PROMPT, max_tokens=1, cache_salt=salt).stats.cached_tokens for salt in (None, "a")]
    assert cached == [0, len(PROMPT) - 1]


def test_scores_and_logits_are_salted(engine):
    rows = engine.logits([PROMPT], cache_salt="a")
    cached = [engine.score(PROMPT, [[1]], cache_salt=salt)[0].stats.cached_tokens for salt in ("b", None, "a", "b")]
    assert cached == [0, 0, len(PROMPT) - 1, len(PROMPT) - 1]
    assert np.array_equal(rows, engine.logits([PROMPT]))


def test_many_salts_keep_few_memories(engine):
    for salt in range(3 * ngram._MOST_SALTS):
        engine.generate([1, 2, 3], max_tokens=3, ignore_eos=True, speculate=2, cache_salt=str(salt))
    assert len(engine._loop._drafter.ngrams._salted) == ngram._MOST_SALTS


@pytest.mark.parametrize("salt", ["", 5, b"a", "a" * 1001], ids=["empty", "number", "bytes", "long"])
def test_a_bad_salt_is_refused(engine, salt):
    with pytest.raises(InputError, match="cache_salt must be"):
        engine.generate(PROMPT, cache_salt=salt)

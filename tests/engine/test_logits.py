"""`engine.logits`, and the search that is built on it."""

import itertools
import warnings

import numpy as np
import pytest

from examples.tree_search import best_first
from tests.support.models import ToyBackend
from tests.support.reference import log_softmax
from tests.support.toys import Letters, assert_no_leak, toy_engine
from unspool import InputError, Request, UnspoolWarning


def test_logits_are_the_models_own_and_come_in_one_call():
    with toy_engine(backend := ToyBackend(Letters.vocab_size, context_length=4)) as engine:
        rows = engine.logits(["abc", [5], np.array([1, 2, 3, 4])], context={"mood": 1})
        expected = [backend.logits(tokens, {"mood": 1}) for tokens in ([1, 2, 3], [5], [1, 2, 3, 4])]
        assert rows.dtype == np.float32 and np.array_equal(rows, expected)
        assert len(backend.feeds) == 1
        assert engine.logits([]).shape == (0, Letters.vocab_size)
        for bad, cause in [("abc", "list of prompts"), ([[1] * 5], "5 tokens"), ([[99]], "id 99")]:
            with pytest.raises(InputError, match=cause):
                engine.logits(bad)
        assert_no_leak(engine)


@pytest.mark.parametrize("trims", [True, False])
def test_the_example_finds_the_likeliest_outputs_and_computes_each_prefix_once(trims):
    backend, prompt = ToyBackend(5, spread=1.0, trims=trims), [1, 2, 3]
    with toy_engine(backend, tokenizer=None) as engine:
        found = list(itertools.islice(best_first(engine, prompt, max_tokens=4, branches=5), 20))

    def score(output):
        return sum(log_softmax(backend.logits(prompt + output[:at]))[token] for at, token in enumerate(output))

    runs = [list(run) for length in range(1, 5) for run in itertools.product(range(5), repeat=length)]
    outputs = [run for run in runs if 0 not in run[:-1] and (run[-1] == 0 or len(run) == 4)]
    assert [tokens for _, tokens in found] == sorted(outputs, key=score, reverse=True)[:20]
    feeds = [feed for call in backend.feeds for feed in call]
    assert len(feeds) > 20 and [len(feed.tokens) for feed in feeds] == [3] + [1] * (len(feeds) - 1)


def test_equal_samples_in_a_batch_are_warned_of():
    with toy_engine() as engine:
        with pytest.warns(UnspoolWarning, match="n="):
            engine.generate_batch(["ab"] * 4, seed=0, temperature=1, max_tokens=2)
        with warnings.catch_warnings(action="error"):
            engine.generate_batch(["ab"] * 4, temperature=1, max_tokens=2)
            engine.generate_batch(["ab"] * 4, seed=0, max_tokens=2)
            engine.generate_batch(["ab", "ba", Request("ab", top_k=2)], seed=0, temperature=1, max_tokens=2)

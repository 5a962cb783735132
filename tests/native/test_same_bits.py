"""A token's logits depend on its own prefix, and on nothing else."""

import os
import random
from itertools import takewhile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.native.checkpoints import (
    GPT2,
    INSTRUCTION_SETS,
    LLAMA,
    PRECISIONS,
    WINDOWED,
    all_logits,
    load,
    random_tokens,
    write,
)
from tests.support.models import SMOL
from unspool.backends.protocol import Feed

ROUNDS = int(os.environ.get("UNSPOOL_TEST_ROUNDS", "1"))


def shuffle_work(backend, texts, expected, chooser, steps):
    """Feed, fork and close at random, checking every row. Return how many forks cut a page, and the rows checked."""
    live = [(backend.open(None), index) for index in range(len(texts))]
    cuts = checked = 0
    for _ in range(steps):
        feeds, batch = [], chooser.sample(live, chooser.randint(1, len(live)))
        for state, index in batch:
            tokens = texts[index][state.length :][: chooser.choice([1, 1, 1, 2, 5, 17, 100, 300])]
            ids = sorted(chooser.sample(range(backend.vocab_size), chooser.choice([0, 1, 7, 50])))
            vocab = np.array(ids, np.int32) if chooser.random() < 0.3 else None
            feeds.append(Feed(state, tokens, min(len(tokens), chooser.choice([0, 1, 1, 3, 300])), vocab))
        for feed, (state, index), logits in zip(feeds, batch, backend.forward(feeds), strict=True):
            rows = expected[index][state.length - feed.rows : state.length]
            assert_array_equal(logits, rows if feed.vocab is None else rows[:, feed.vocab], strict=True)
            checked += feed.rows
        # A fork goes on with any text that agrees with its parent's so far, so that the two write different keys.
        state, index = chooser.choice(live)
        other = chooser.randrange(len(texts))
        pairs = zip(texts[index][: state.length], texts[other], strict=False)
        common = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        length = chooser.choice([common, chooser.randint(0, common)])
        live.append((backend.fork(state, length), other))
        cuts += length % 16 > 0
        if len(live) > 6:
            backend.close(live.pop(chooser.randrange(len(live)))[0])
    for state, _ in live:
        backend.close(state)
    return cuts, checked


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("config", [LLAMA, WINDOWED, GPT2], ids=["llama", "windowed", "gpt2"])
def test_any_batch_chunking_fork_and_thread_count(tmp_path, config, precision, instruction_set):
    folder, first = write(tmp_path / "model", config), random_tokens(540)
    texts = [first, first[:263] + random_tokens(30, 1), first[:21] + random_tokens(40, 2)]
    alone = load(folder, precision, 1, instruction_set)
    expected = [all_logits(alone, text) for text in texts]
    assert all(np.isfinite(rows).all() for rows in expected)
    for seed in range(ROUNDS):
        chooser = random.Random(f"{seed} {config} {precision} {instruction_set}")
        backend = load(folder, precision, chooser.choice([2, 3]), instruction_set)
        cuts, checked = shuffle_work(backend, texts, expected, chooser, 30)
        assert cuts > 3
        assert checked > 30
        assert backend.used_bytes() == 0


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS[:-1])
@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize(
    "config",
    [
        LLAMA | {"hidden_size": 200, "head_dim": 32, "intermediate_size": 800, "vocab_size": 1700},
        GPT2 | {"n_embd": 200, "vocab_size": 1700},
    ],
    ids=["llama", "gpt2"],
)
def test_a_few_tokens_through_matrices_that_are_read_as_two_streams(tmp_path, config, precision, instruction_set):
    backend, tokens = load(write(tmp_path / "model", config), precision, 2, instruction_set), random_tokens(15)
    expected, vocab = all_logits(backend, tokens), np.arange(0, 1700, 37, dtype=np.int32)
    state = backend.open(None)
    for count in range(1, 6):
        start = state.length
        other = Feed(backend.open(None), tokens[:1], 1, vocab)
        whole, *some = backend.forward([Feed(state, tokens[start : start + count], count), *[other] * (count % 2)])
        assert_array_equal(whole, expected[start : start + count])
        assert_array_equal(some, [expected[:1, vocab]] * (count % 2))


def test_a_real_model():
    first = random_tokens(290, vocab=49152)
    texts = [first, first[:21] + random_tokens(20, 1)]
    alone = load(SMOL, "int8", 1)
    expected = [all_logits(alone, text) for text in texts]
    assert shuffle_work(load(SMOL, "int8", 2), texts, expected, random.Random(0), 12)[1] > 12


@pytest.mark.skipif(len(INSTRUCTION_SETS) < 3, reason="this CPU runs only one tuned instruction set")
@pytest.mark.parametrize("precision", PRECISIONS)
def test_tuned_instruction_sets_agree(tmp_path, precision):
    folder, tokens = write(tmp_path / "model", WINDOWED), random_tokens(300)
    first, *others = (all_logits(load(folder, precision, 1, name), tokens) for name in INSTRUCTION_SETS[:-1])
    for logits in others:
        assert_array_equal(logits, first)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("config", [LLAMA, GPT2], ids=["llama", "gpt2"])
def test_the_head_of_hidden_states_is_forward(tmp_path, config, precision):
    backend, tokens = load(write(tmp_path / "model", config), precision, 2), random_tokens(530)
    logits = all_logits(backend, tokens)
    short, hidden = backend.hidden([Feed(backend.open(None), tokens[:3], 0), Feed(backend.open(None), tokens)])
    assert_array_equal(short, hidden[:3])
    assert_array_equal(backend.head(hidden), logits)
    vocab = np.array([0, 15, 16, 127, 128, 202], np.int32)
    assert_array_equal(backend.head(hidden[::2], vocab), logits[::2, vocab])
    error = np.linalg.norm(hidden @ backend.head_weights().T - logits) / np.linalg.norm(logits)
    assert error < {"exact": 1e-6, "int8": 0.01, "int4": 0.03}[precision]


def test_later_calls_leave_earlier_results_alone(tmp_path):
    backend = load(write(tmp_path / "model"))
    kept = all_logits(backend, [1, 2, 3])
    copy = kept.copy()
    all_logits(backend, [4, 5, 6])
    backend.shutdown()
    del backend
    assert_array_equal(kept, copy)

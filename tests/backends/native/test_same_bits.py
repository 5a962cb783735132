"""A token's logits depend on its own prefix, and on nothing else."""

import os
import random
from itertools import product, takewhile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.backends.native.checkpoints import (
    CACHES,
    INSTRUCTION_SETS,
    PRECISIONS,
    all_logits,
    load,
    random_tokens,
    write,
)
from tests.backends.native.configs import FAMILIES, GEMMA4_MOE, GPT2, LLAMA, QWEN3_5_MOE
from tests.support.models import SMOL
from unspool.backends.protocol import Feed
from unspool.testing import check_backend

ROUNDS = int(os.environ.get("UNSPOOL_TEST_ROUNDS", "1"))
EVERY_KERNEL = ("qwen3", "gpt2", "gpt_oss", "qwen3_5_moe_text", "granitemoehybrid")


def shuffle_work(backend, texts, expected, chooser, steps):
    """Feed, fork and close at random, checking every row. Return how many forks cut a page, and the rows checked."""
    live = [(backend.open(None), index) for index in range(len(texts))]
    trimmable = float("inf") if backend.trimmable_length is None else backend.trimmable_length
    cuts = checked = 0
    for _ in range(steps):
        feeds, batch = [], chooser.sample(live, chooser.randint(1, len(live)))
        for state, index in batch:
            tokens = texts[index][state.length :][: chooser.choice([1, 1, 1, 2, 5, 17, 100, 300])]
            ids = sorted(chooser.sample(range(backend.vocab_size), chooser.choice([0, 1, 7, 50])))
            vocab = np.array(ids, np.int32) if chooser.random() < 0.3 else None
            rows, drafts = (min(len(tokens), chooser.choice([0, 0, 1, 1, 3, 300])) for _ in range(2))
            feeds.append(Feed(state, tokens, rows, vocab, drafts))
        for feed, (state, index), logits in zip(feeds, batch, backend.forward(feeds), strict=True):
            rows = expected[index][state.length - feed.rows : state.length]
            assert_array_equal(logits, rows if feed.vocab is None else rows[:, feed.vocab], strict=True)
            checked += feed.rows
        # A fork goes on with any text that agrees with its parent's so far, so that the two write different keys.
        state, index = chooser.choice(live)
        other = chooser.choice([index, chooser.randrange(len(texts))])
        pairs = zip(texts[index][: state.length], texts[other], strict=False)
        common = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        length = chooser.choice([common, common, max(0, common - 1), chooser.randint(0, common)])
        live.append((child := backend.fork(state, length), other))
        assert child.length == length or (child.length < length < state.length and state.length > trimmable)
        cuts += child.length % 16 > 0
        if len(live) > 6:
            backend.close(live.pop(chooser.randrange(len(live)))[0])
    for state, _ in live:
        backend.close(state)
    return cuts, checked


def same_bits_cases():
    """The fastest set has every family at every precision. The others have each operation at each precision."""
    for family, precision, name in product(FAMILIES, PRECISIONS, INSTRUCTION_SETS):
        if name == INSTRUCTION_SETS[0] or family in EVERY_KERNEL or ROUNDS > 1:
            yield pytest.param(FAMILIES[family], precision, name, id=f"{family}-{precision}-{name}")


@pytest.mark.sweep
@pytest.mark.parametrize(("config", "precision", "instruction_set"), list(same_bits_cases()))
def test_any_batch_chunking_fork_draft_and_thread_count(tmp_path, config, precision, instruction_set):
    folder, first = write(tmp_path / "model", config), random_tokens(540)
    texts = [first, first[:263] + random_tokens(30, 1), first[:21] + random_tokens(40, 2)]
    alone = load(folder, precision, 1, instruction_set, CACHES[precision])
    expected = [all_logits(alone, text) for text in texts]
    assert all(np.isfinite(rows).all() for rows in expected)
    for seed in range(ROUNDS):
        chooser = random.Random(f"{seed} {config} {precision} {instruction_set}")
        backend = load(folder, precision, chooser.choice([2, 3]), instruction_set, CACHES[precision])
        cuts, checked = shuffle_work(backend, texts, expected, chooser, 30)
        assert cuts > 3
        assert checked > 30
        assert backend.used_bytes() == 0


@pytest.mark.sweep
@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS[:-1])
@pytest.mark.parametrize("precision", ["int8", "int6", "int4"])
@pytest.mark.parametrize(
    "config",
    [
        LLAMA | {"hidden_size": 200, "head_dim": 32, "intermediate_size": 800, "vocab_size": 1700},
        GPT2 | {"n_embd": 200, "vocab_size": 1700},
        GEMMA4_MOE
        | {"hidden_size": 200, "moe_intermediate_size": 400, "vocab_size": 1700, "vocab_size_per_layer_input": 1700},
    ],
    ids=["llama", "gpt2", "experts"],
)
def test_each_small_count_of_tokens_through_wide_matrices(tmp_path, config, precision, instruction_set):
    """Each count has a tile of its own, and some CPUs read such matrices as two streams."""
    backend, tokens = load(write(tmp_path / "model", config), precision, 2, instruction_set), random_tokens(171)
    expected, vocab = all_logits(backend, tokens), np.arange(0, 1700, 37, dtype=np.int32)
    state = backend.open(None)
    for count in range(1, 19):
        start = state.length
        other = Feed(backend.open(None), tokens[:1], 1, vocab)
        whole, *some = backend.forward([Feed(state, tokens[start : start + count], count), *[other] * (count % 2)])
        assert_array_equal(whole, expected[start : start + count])
        assert_array_equal(some, [expected[:1, vocab]] * (count % 2))


@pytest.mark.sweep
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("heads", [(4, 4), (4, 2), (64, 1)])
@pytest.mark.parametrize("cache", ["int8", "float16"])
def test_many_sequences_that_share_some_segments(tmp_path, heads, threads, cache):
    config = LLAMA | {"num_attention_heads": heads[0], "num_key_value_heads": heads[1], "head_dim": 16}
    config["hidden_size"] = 64
    backend, text = load(write(tmp_path / "model", config), "int8", threads, cache=cache), random_tokens(600)
    parent, chooser = backend.open(None), random.Random(0)
    backend.forward([Feed(parent, text, 0)])
    lengths = [chooser.choice([200, 255, 256, 257, 511, 512, 600]) for _ in range(40)]
    runs = [random_tokens(chooser.choice([1, 1, 2, 7, 16, 17]), seed) for seed in range(40)]

    def feeds():
        return [Feed(backend.fork(parent, length), run, len(run)) for length, run in zip(lengths, runs, strict=True)]

    for together, feed in zip(backend.forward(feeds()), feeds(), strict=True):
        assert_array_equal(together, backend.forward([feed])[0])


@pytest.mark.sweep
@pytest.mark.parametrize("family", FAMILIES)
def test_a_tree_of_drafts_whose_branches_begin_with_the_same_token(tmp_path, family):
    backend, text = load(write(tmp_path / "model", FAMILIES[family]), "int8", 2, cache="int8"), random_tokens(50)
    for length in (1, 15, 16, 47):
        trunk = backend.open(None)
        backend.forward([Feed(trunk, text[:length], 0)])
        runs = [[7, 1, 2], [7, 3], [7, 4, 5, 6], [8, 3]]
        states = [trunk, *(backend.fork(trunk, length) for _ in runs[1:])]
        feeds = [Feed(state, run, len(run) - 1, None, len(run) - 1) for state, run in zip(states, runs, strict=True)]
        for state, run, logits in zip(states, runs, backend.forward(feeds), strict=True):
            expected = all_logits(backend, [*text[:length], *run, 9])
            assert_array_equal(logits, expected[length + 1 : -1])
            assert_array_equal(backend.forward([Feed(state, [9])])[0], expected[-1:])


@pytest.mark.download
def test_a_real_model():
    first = random_tokens(290, vocab=49152)
    texts = [first, first[:21] + random_tokens(20, 1)]
    alone = load(SMOL, "int8", 1)
    expected = [all_logits(alone, text) for text in texts]
    assert shuffle_work(load(SMOL, "int8", 2), texts, expected, random.Random(0), 12)[1] > 12


@pytest.mark.skipif(len(INSTRUCTION_SETS) < 3, reason="this CPU runs only one tuned instruction set")
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", [*EVERY_KERNEL, "gemma4_text"])
def test_tuned_instruction_sets_agree(tmp_path, family, precision):
    folder, tokens = write(tmp_path / "model", FAMILIES[family]), random_tokens(300)
    first, *others = (
        all_logits(load(folder, precision, 1, name, CACHES[precision]), tokens) for name in INSTRUCTION_SETS[:-1]
    )
    for logits in others:
        assert_array_equal(logits, first)


@pytest.mark.sweep
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("config", [LLAMA, GPT2, QWEN3_5_MOE], ids=["llama", "gpt2", "hybrid"])
def test_the_head_of_hidden_states_is_forward(tmp_path, config, precision):
    backend, tokens = load(write(tmp_path / "model", config), precision, 2), random_tokens(530)
    logits = all_logits(backend, tokens)
    short, hidden = backend.hidden([Feed(backend.open(None), tokens[:3], 0), Feed(backend.open(None), tokens)])
    assert_array_equal(short, hidden[:3])
    assert_array_equal(backend.head(hidden), logits)
    vocab = np.array([0, 15, 16, 127, 128, 202], np.int32)
    assert_array_equal(backend.head(hidden[::2], vocab), logits[::2, vocab])
    error = np.linalg.norm(hidden @ backend.head_weights().T - logits) / np.linalg.norm(logits)
    assert error < {"exact": 1e-6, "int8": 0.01, "int6": 0.03, "int4": 0.03}[precision]


@pytest.mark.sweep
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_keeps_the_protocol(tmp_path, family):
    check_backend(load(write(tmp_path / "model", FAMILIES[family]), "int8", 2), length=60)


def test_later_calls_leave_earlier_results_alone(tmp_path):
    backend = load(write(tmp_path / "model"))
    kept = all_logits(backend, [1, 2, 3])
    copy = kept.copy()
    all_logits(backend, [4, 5, 6])
    backend.shutdown()
    del backend
    assert_array_equal(kept, copy)

"""A feed's embeddings, positions, spans and layers: against transformers, and with the same bits in any batch."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.backends.native.checkpoints import INSTRUCTION_SETS, load, write
from tests.backends.native.configs import (
    CAUSAL_LMS,
    FAMILIES,
    GEMMA3,
    GEMMA4,
    GPT2,
    LLAMA,
    LONGROPE,
    NEMOTRON,
    PHI3,
    QWEN3_5,
)
from tests.backends.native.test_against_transformers import open_reference
from tests.backends.wide_steps import (
    BAD_FIELDS,
    assert_like_transformers,
    assert_near,
    draw,
    each_field_and_all,
    reference,
)
from unspool.backends import Feed
from unspool.backends.protocol import HEAD_INPUT, OPTIONAL_FIELDS
from unspool.errors import InputError

MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True, "mrope_section": [3, 2, 1]}
LONG_SPANS = ((4, 20), (250, 262), (300, 840), (841, 870))
"""They cross segments of attention, and one is longer than a pass."""


@pytest.mark.sweep
@pytest.mark.parametrize("family", CAUSAL_LMS)
def test_each_field_alone_and_in_a_batch(tmp_path, family):
    folder = write(tmp_path / "model", PHI3 if family == "phi3" else FAMILIES[family])
    backend = load(folder)
    assert_like_transformers(backend, open_reference(folder), each_field_and_all(backend, 50))


def test_three_rows_of_positions(tmp_path):
    folder = write(tmp_path / "model", QWEN3_5 | {"rope_parameters": MROPE | {"partial_rotary_factor": 0.5}})
    backend = load(folder)
    sequences = [draw(backend, 30, ["positions", "embeddings"], seed, axes=axes) for seed, axes in enumerate((3, 1, 3))]
    assert_like_transformers(backend, open_reference(folder), sequences)


@pytest.mark.slow
@pytest.mark.parametrize("config", [LLAMA, GEMMA3], ids=["full", "windows"])
def test_long_spans(tmp_path, config):
    folder = write(tmp_path / "model", config | {"max_position_embeddings": 900})
    backend = load(folder, threads=2)
    sequences = [draw(backend, 880, ["spans"], spans=LONG_SPANS), draw(backend, 200, ["spans", "layers"])]
    assert_like_transformers(backend, open_reference(folder), sequences)


@pytest.mark.slow
@pytest.mark.parametrize("instruction_set", [INSTRUCTION_SETS[0], "portable"])
@pytest.mark.parametrize("config", [LLAMA, GPT2, GEMMA4], ids=["llama", "gpt2", "gemma4"])
def test_the_same_bits_in_any_batch_and_with_any_cuts(tmp_path, config, instruction_set):
    limit = "n_positions" if config is GPT2 else "max_position_embeddings"
    folder = write(tmp_path / "model", config | {limit: 900})
    alone, backend = (load(folder, "int8", threads, instruction_set, cache="int8") for threads in (1, 3))
    sequences = [
        draw(alone, 880, names, seed, LONG_SPANS) for seed, names in enumerate([[], OPTIONAL_FIELDS, ["spans"]])
    ]
    wholes = [wide.feed(alone.open(None)) for wide in sequences]
    expected = [alone.forward([feed])[0] for feed in wholes]
    states = [backend.open(None) for _ in sequences]
    for end, rows in [(1, 1), (20, 0), (249, 2), (262, 13), (263, 1), (840, 100), (870, 1), (880, 10)]:
        feeds = [wide.feed(state, end, rows) for wide, state in zip(sequences, states, strict=True)]
        for feed, logits, whole, all_logits in zip(feeds, backend.forward(feeds), wholes, expected, strict=True):
            assert_array_equal(logits, all_logits[end - rows : end])
            for layer in feed.layers:
                assert_array_equal(feed.hidden_states[layer], whole.hidden_states[layer][end - len(feed.tokens) : end])


@pytest.mark.parametrize("own", [{"embeddings": {0: np.ones(72)}}, {"positions": [50, 51]}, {"spans": [(0, 2)]}])
def test_forks_that_begin_with_one_token_share_it_only_if_it_is_plain(tmp_path, own):
    backend = load(write(tmp_path / "model"), "int8")
    parent = backend.open(None)
    backend.forward([Feed(parent, [1, 2, 3])])

    def feeds():
        return [Feed(backend.fork(parent, 3), [7, 8], **fields) for fields in (own, {}, own)]

    for together, feed in zip(backend.forward(feeds()), feeds(), strict=True):
        assert_array_equal(together, backend.forward([feed])[0])


def test_hidden_states_follow_each_rows_own_prefix_under_long_rope(tmp_path):
    folder = write(tmp_path / "model", LONGROPE)
    backend, model = load(folder), open_reference(folder)
    wide = draw(backend, 50, ["layers"])
    feed = wide.feed(backend.open(None), rows=2)
    (logits,) = backend.forward([feed])
    long_logits, long_states = reference(model, wide)
    wide.tokens = wide.tokens[:40]
    _, short_states = reference(model, wide)
    assert_near(logits, long_logits[-2:])
    for layer in feed.layers:
        assert_near(feed.hidden_states[layer], np.concatenate([short_states[layer], long_states[layer][40:]]))


def test_the_heads_input_is_the_last_layer(tmp_path):
    backend = load(write(tmp_path / "model"), "int8")
    feed = Feed(backend.open(None), [1, 2, 3], 3, layers=[HEAD_INPUT, 2])
    (logits,) = backend.forward([feed])
    assert_array_equal(feed.hidden_states[HEAD_INPUT], feed.hidden_states[2])
    assert_array_equal(backend.head(feed.hidden_states[2]), logits)


@pytest.mark.parametrize(
    ("config", "name"),
    [(QWEN3_5, "spans"), (NEMOTRON, "positions"), *((LONGROPE, name) for name in ("embeddings", "positions", "spans"))],
)
def test_a_field_that_the_model_cannot_honour_is_refused_by_name(tmp_path, config, name):
    backend = load(write(tmp_path / "model", config))
    with pytest.raises(InputError, match=f"cannot take a feed's {name}"):
        backend.forward([draw(backend, 12, [name]).feed(backend.open(None))])


def test_bad_values_are_refused_before_any_state_changes(tmp_path):
    backend = load(write(tmp_path / "model", LLAMA | {"hidden_size": 32, "num_attention_heads": 4}))
    odd = [{"embeddings": [1]}, {"embeddings": {0: "a"}}, {"positions": 1}, {"spans": [1]}, {"spans": [(0, 1, 2)]}]
    for fields in [*BAD_FIELDS, *odd, {"layers": 1}]:
        good = Feed(backend.open(None), [1, 2], layers=[0])
        with pytest.raises(InputError, match=f"a feed's {next(iter(fields))} must"):
            backend.forward([good, Feed(backend.open(None), [1, 2, 3], **fields)])
        assert (good.state.length, good.hidden_states, backend.used_bytes()) == (0, {}, 0)

"""Attention in integers over the 8-bit cache, and the calibration that allows it."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import unspool
from tests.backends.native.checkpoints import INSTRUCTION_SETS, all_logits, load, random_tensors, random_tokens, write
from tests.backends.native.configs import FAMILIES, LLAMA
from tests.backends.native.test_code_limits import worst_rows
from unspool.backends.protocol import Feed


def bare_attention(folder, size, window=None):
    """One head without positions, whose query, key and value are the first three parts of a token's embedding.

    The result goes to the fourth part. The embedding's last number is so large that the norm only divides by it.
    """
    width = 4 * size + 1
    config = LLAMA | {"model_type": "smollm3", "no_rope_layers": [0], "num_hidden_layers": 1, "hidden_size": width}
    config |= {"head_dim": size, "num_attention_heads": 1, "num_key_value_heads": 1, "pad_token_id": 0}
    if window:
        config |= {"use_sliding_window": True, "sliding_window": window, "layer_types": ["sliding_attention"]}
    tensors, identity = random_tensors(config), np.eye(width, dtype=np.float32)
    layer = "model.layers.0."
    for part, name in enumerate("qkv"):
        tensors[f"{layer}self_attn.{name}_proj.weight"] = identity[part * size :][:size].copy()
    tensors[f"{layer}self_attn.o_proj.weight"] = identity[3 * size :][:size].T.copy()
    tensors[f"{layer}input_layernorm.weight"][:] = 1e6 / width**0.5
    tensors["model.norm.weight"][:] = 1e6 / width**0.5
    tensors[f"{layer}mlp.down_proj.weight"][:] = 0
    return write(folder, config, tensors)


def attend(backend, queries, keys, values):
    count, size = queries.shape
    rows = np.hstack([queries, keys, values, np.zeros_like(values), np.full((count, 1), 1e6)]).astype(np.float32)
    feed = Feed(backend.open(None), [0] * count, embeddings=dict(enumerate(rows)), layers=[-1])
    backend.forward([feed])
    return feed.hidden_states[-1][:, 3 * size : -1]


def by_hand(queries, keys, values, window=None):
    distances = np.subtract.outer(*[np.arange(len(keys))] * 2)
    scores = np.where(
        (distances >= 0) & (distances < (window or np.inf)), queries @ keys.T / keys.shape[1] ** 0.5, -np.inf
    )
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights @ values / weights.sum(axis=1, keepdims=True)


@pytest.mark.sweep
@pytest.mark.parametrize("window", [None, 37])
@pytest.mark.parametrize("size", [64, 8, 24, 48, 80, 96, 128, 256])
def test_each_head_size_against_attention_by_hand(tmp_path, size, window):
    generator = np.random.RandomState(0)
    queries, keys, values = generator.normal(size=(3, 300, size))
    values *= np.exp(generator.normal(size=(300, 1)))
    values[:, 3] *= 10  # The rotation spreads such an outlier.
    expected, folder = by_hand(queries, keys, values, window), bare_attention(tmp_path / "model", size, window)
    for name in INSTRUCTION_SETS:
        errors = attend(load(folder, "exact", 1, name, cache="int8"), queries, keys, values) - expected
        assert 0.001 < np.linalg.norm(errors) / np.linalg.norm(expected) < 0.025


@pytest.mark.parametrize("sharpness", [0, 0.001, 0.02])
def test_the_worst_codes_stay_within_sums_of_16_bits(tmp_path, sharpness):
    """Even weights on values that are all at their peak strain the second product, and patterns the first."""
    rows, folder = worst_rows(), bare_attention(tmp_path / "model", 64)
    values = np.zeros_like(rows)
    values[:, 0] = np.where(np.arange(len(rows)) // 32 % 3, 1, -1)
    values[:, 1] = np.arange(len(rows)) % 2 * 0.01
    arguments = rows * sharpness, rows, values
    *tuned, portable = (attend(load(folder, "exact", 1, name, cache="int8"), *arguments) for name in INSTRUCTION_SETS)
    assert_allclose(portable, by_hand(*arguments), atol=0.06)
    for result in tuned:  # `portable` sums in 32 bits.
        assert_allclose(result, portable, atol=0.005)


@pytest.mark.sweep
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_stays_close_to_its_float_cache(tmp_path, family):
    config, tokens = FAMILIES[family], random_tokens(300)
    folder = write(tmp_path / "model", config, random_tensors(config, spread=0.08))
    expected, logits = (all_logits(load(folder, cache=cache), tokens) for cache in ("float32", "int8"))
    errors = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert 0 < np.median(errors) < 0.05


def test_calibration_keeps_16_bits_for_a_model_that_8_would_harm(tmp_path):
    config = LLAMA | {"model_type": "qwen2", "head_dim": 64}
    tensors = random_tensors(config, spread=0.12)
    calm = write(tmp_path / "calm", config, tensors)
    # A large bias on the slowest pair of the keys adds about the same to every score, but takes up all the codes.
    tensors["model.layers.0.self_attn.k_proj.bias"][31::32] = 500
    biased = write(tmp_path / "biased", config, tensors)

    half = 16 * 2 * 4 * 2 * 64  # A page of two layers, with two heads each.
    assert load(biased, "int8").bytes_needed(16) == half
    assert 0.5 * half < load(calm, "int8").bytes_needed(16) < 0.55 * half
    assert load(calm, "exact").bytes_needed(16) == 2 * half
    assert [load(folder, "int8").cache_precision for folder in (biased, calm)] == ["float16", "int8"]


def test_values_that_overflow_float16_get_8_bits(tmp_path):
    tensors, tokens = random_tensors(LLAMA, spread=0.12), random_tokens(60)
    tensors["model.layers.0.self_attn.v_proj.weight"] *= 1e5
    tensors["model.layers.0.self_attn.o_proj.weight"] /= 1e5
    folder = write(tmp_path / "model", LLAMA, tensors)
    assert np.isnan(all_logits(load(folder, "int8", cache="float16"), tokens)).any()
    with unspool.load(load(folder, "int8", cache="float16")) as engine:
        for request in (
            lambda: engine.logits([tokens]),
            lambda: engine.score(tokens, [[1, 2]]),
            *(partial(engine.generate, tokens, **options) for options in ({}, {"temperature": 1}, {"beams": 2})),
        ):
            with pytest.raises(unspool.UnspoolError, match='precision="exact"'):
                request()
    expected, logits = (all_logits(load(folder, precision), tokens) for precision in ("exact", "int8"))
    assert np.linalg.norm(logits - expected) < 0.1 * np.linalg.norm(expected)

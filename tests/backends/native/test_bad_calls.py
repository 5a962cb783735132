"""No call from Python crashes the compiled code, and NaN is never hidden."""

import copy
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.backends.native.checkpoints import (
    CACHES,
    INSTRUCTION_SETS,
    PRECISIONS,
    all_logits,
    load,
    random_tensors,
    random_tokens,
    write,
)
from tests.backends.native.configs import FAMILIES, GPT2, GRANITE_HYBRID, LFM2, LLAMA, NEMOTRON, QWEN3_5, QWEN3_MOE
from unspool import _native
from unspool.backends.native.families import read_model
from unspool.backends.native.model import describe
from unspool.backends.native.packing import store
from unspool.backends.native.sources.safetensors import Safetensors
from unspool.backends.protocol import Feed
from unspool.checkpoint import open_checkpoint
from unspool.errors import InputError


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "model")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": [203]}, "token id 203 is not an integer from 0 to 202"),
        ({"tokens": [-1]}, "token id -1"),
        ({"tokens": [2**70]}, "token id 1180591620717411303424"),
        ({"tokens": [1.0]}, "token id 1.0"),
        ({"tokens": "a"}, "token id 'a'"),
        ({"tokens": [1] * 701}, "701 tokens do not fit the model's context of 700"),
        ({"tokens": []}, "rows"),
        ({"rows": 3}, "rows"),
        ({"rows": -1}, "rows"),
        ({"rows": None}, "rows"),
        ({"tentative": 3}, "tentative"),
        ({"tentative": -1}, "tentative"),
        ({"vocab": np.array([203], np.int32)}, "token id 203"),
        ({"vocab": np.array([-1], np.int32)}, "token id -1"),
        ({"vocab": np.array([2**32 + 1])}, "token id 4294967297"),
        ({"vocab": np.array([1.5])}, "vocab must be"),
        ({"vocab": np.array([2, 1], np.int32)}, "ascending"),
        ({"vocab": np.zeros((2, 2), np.int32)}, "vocab must be"),
        ({"state": None}, "state must come from"),
        ({"state": object()}, "state must come from"),
    ],
)
def test_a_bad_feed_is_refused_before_any_state_changes(folder, change, message):
    backend = load(folder)
    good = Feed(backend.open(None), [1, 2, 3], 3)
    with pytest.raises(InputError, match=message):
        backend.forward([good, Feed(**{"state": backend.open(None), "tokens": [1, 2]} | change)])
    assert (good.state.length, backend.used_bytes()) == (0, 0)
    assert_array_equal(backend.forward([good])[0], all_logits(backend, [1, 2, 3]))


def test_misused_states(folder):
    backend, other = load(folder), load(folder)
    state = backend.open(None)
    with pytest.raises(InputError, match="twice"):
        backend.forward([Feed(state, [1]), Feed(state, [2])])
    with pytest.raises(InputError, match="negative"):
        backend.fork(state, -1)
    for misuse in (lambda: other.forward([Feed(state, [1])]), lambda: other.fork(state, 0), lambda: other.close(state)):
        with pytest.raises(InputError, match="another model"):
            misuse()
    backend.close(state)
    backend.close(state)
    for misuse in (lambda: backend.forward([Feed(state, [1])]), lambda: backend.fork(state, 0)):
        with pytest.raises(InputError, match="closed"):
            misuse()


def test_states_outlive_their_model(folder):
    backend = load(folder, threads=2)
    first, second = backend.open(None), backend.open(None)
    backend.forward([Feed(first, [1]), Feed(second, [2])])
    backend.shutdown()
    backend.shutdown()
    with pytest.raises(InputError, match="shut down"):
        backend.forward([Feed(first, [1])])
    backend.close(first)
    del backend
    assert second.length == 1


def test_empty_and_unusual_feeds(folder):
    backend = load(folder, "int8")
    assert backend.forward([]) == []
    assert backend.forward([Feed(backend.open(None), [], 0)])[0].shape == (0, 203)
    assert backend.head(np.zeros((0, 72))).shape == (0, 203)
    assert_array_equal(all_logits(backend, np.array([4, 5], np.uint8)), all_logits(backend, range(4, 6)))
    strided = np.arange(20, dtype=np.int32)[::4]
    assert_array_equal(
        backend.forward([Feed(backend.open(None), [4], 1, strided)])[0], all_logits(backend, [4])[:, strided]
    )
    assert len(all_logits(backend, [1] * 700)) == 700
    for hidden in (np.zeros(72), np.zeros((1, 71))):
        with pytest.raises(InputError, match="hidden states must be"):
            backend.head(hidden)


def test_a_context_is_refused(folder):
    backend = load(folder)
    assert backend.prepare([1], {}) == ([1], None)
    with pytest.raises(InputError, match="pixel_values"):
        backend.prepare([1], {"pixel_values": 0})


def fields(spec):
    for key, value in spec.items() if isinstance(spec, dict) else enumerate(spec):
        if key != "frequencies":
            yield from fields(value) if isinstance(value, dict | list) else ()
        yield spec, key


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "gemma4_text", "gpt_oss", "qwen3_5_moe_text", "lfm2", "nemotron_h"])
def test_a_model_checks_its_description_against_its_tensors(tmp_path, family):
    checkpoint = open_checkpoint(write(tmp_path / "model", FAMILIES[family]))
    model, pool = read_model(checkpoint.config), _native.Pool(1)
    data, tensors = store.packed_weights(checkpoint, Safetensors(checkpoint.folder), model, "int8", 1)
    chooser, refused, spec = random.Random(0), 0, describe(model)
    values = [-(2**31), -1, 0, 1, 2, 3, 16, 64, 70, 200, 2**20, 2**31 - 1, np.inf, np.nan, [np.inf] * 9, {}, "lm_head"]
    for _ in range(200):
        name = chooser.choice(list(tensors))
        entry, field = list(tensors[name]), chooser.randrange(3)
        entry[field] = chooser.choice(
            ["int4", "Q4_K", "bfloat16", "float32", "?"] if field == 2 else [0, 1, 4, 64, len(data), 2**64 - 4]
        )
        changed = copy.deepcopy(spec)
        holder, key = chooser.choice(list(fields(changed)))
        holder[key] = chooser.choice(values)
        arguments = chooser.choice(
            [
                *[(changed, data, tensors)] * 4,
                (spec, data[field : chooser.randrange(len(data))], tensors),
                (spec, data, tensors | {name: tuple(entry)}),
                (spec, data, {key: value for key, value in tensors.items() if key != name}),
            ]
        )
        try:
            compiled = _native.Model(*arguments, chooser.choice(INSTRUCTION_SETS), pool)
            compiled.forward([Feed(compiled.open(), [0] * 20)])
        except InputError:
            refused += 1
    assert 70 < refused < 200


def test_packing_and_observing_check_their_arguments(folder):
    model, rows = load(folder, "int8")._model, np.ones((3, 70), np.float32)
    for call in (
        lambda: _native.pack("int3", rows),
        lambda: _native.pack("int4", rows[:, :0]),
        lambda: _native.pack("Q4_0", rows),
        lambda: _native.pack_blocks("int4", np.zeros((3, 18), np.uint8)),
        lambda: _native.pack_blocks("Q4_0", np.zeros((3, 19), np.uint8)),
        lambda: _native.Observer({"matrix": 63}),
        lambda: model.observe([[203]], _native.Observer({})),
        lambda: model.observe([[1] * 701], _native.Observer({})),
        lambda: model.growth(model.open(), 1, 2),
    ):
        with pytest.raises(InputError):
            call()


@pytest.mark.sweep
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("config", "name"),
    [
        (LLAMA, "model.layers.0.self_attn.k_proj.weight"),
        (LLAMA, "model.layers.1.self_attn.v_proj.weight"),
        (LLAMA | {"hidden_act": "relu"}, "model.layers.1.mlp.up_proj.weight"),
        (LLAMA, "model.layers.1.mlp.down_proj.weight"),
        (LLAMA, "model.layers.1.input_layernorm.weight"),
        (GPT2, "transformer.h.1.mlp.c_proj.bias"),
        (QWEN3_MOE, "model.layers.1.mlp.gate.weight"),
        (NEMOTRON, "model.layers.4.mixer.gate.e_score_correction_bias"),
        (GRANITE_HYBRID, "model.layers.2.mamba.in_proj.weight"),
        (QWEN3_5, "model.layers.2.linear_attn.in_proj_qkv.weight"),
        (LFM2, "model.layers.2.conv.conv.weight"),
    ],
)
def test_a_weight_that_is_not_finite_gives_nan_logits(tmp_path, config, name, precision, poison):
    tensors = random_tensors(config)
    tensors[name].flat[5] = poison
    folder = write(tmp_path / "model", config, tensors)
    for instruction_set in INSTRUCTION_SETS:
        assert np.isnan(all_logits(load(folder, precision, 1, instruction_set, CACHES[precision]), [1, 2, 3])).all()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_nan_reaches_only_what_depends_on_it(tmp_path, precision):
    tensors = random_tensors(LLAMA)
    tensors["model.embed_tokens.weight"][202, 3] = tensors["lm_head.weight"][9, 3] = np.nan
    folder, tokens = write(tmp_path / "model", LLAMA, tensors), random_tokens(20, vocab=200)
    for instruction_set in INSTRUCTION_SETS:
        backend = load(folder, precision, 1, instruction_set, CACHES[precision])
        state = backend.open(None)
        bad, good = backend.forward([Feed(state, [*tokens[:9], 202, 5], 11), Feed(backend.open(None), tokens, 20)])
        assert np.isnan(bad[9:]).all()
        assert (np.isnan(good) == (np.arange(203) == 9)).all()
        assert_array_equal(bad[:9], good[:9])
        # The poisoned positions are still in the page that the fork copies.
        assert_array_equal(backend.forward([Feed(backend.fork(state, 8), tokens[8:9])])[0], good[8:9])

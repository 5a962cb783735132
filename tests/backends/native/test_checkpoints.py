"""What cannot be run whole is refused by name, and damaged files get a clear error."""

import json
import random
from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import unspool
from tests.backends.native.checkpoints import all_logits, load, random_tensors, write
from tests.backends.native.configs import (
    FAMILIES,
    GEMMA3,
    GEMMA4,
    GPT2,
    GPT_OSS,
    GRANITE_HYBRID,
    LFM2,
    LLAMA,
    LONGROPE,
    MINISTRAL3,
    NEMOTRON,
    QWEN3_5,
    QWEN3_MOE,
    WINDOWED,
)
from unspool.backends import native
from unspool.backends.native.families import UnsupportedError, read_model
from unspool.checkpoint import Checkpoint
from unspool.errors import InputError


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "model")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("config", "key"),
    [
        (LLAMA | {"model_type": "gemma2"}, "model_type"),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        (LLAMA | {"quantization_config": {"bits": 4}}, "quantization_config"),
        (LLAMA | {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        (LLAMA | {"transformers_weights": "tuned.safetensors"}, "transformers_weights"),
        (LLAMA | {"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        (LLAMA | {"rope_theta": None}, "rope_theta"),
        (LLAMA | {"rope_theta": 500, "rope_parameters": {"rope_theta": None}}, "rope_parameters.rope_theta"),
        (LLAMA | {"rope_scaling": {"rope_type": None, "type": "linear", "factor": 2}}, "rope_scaling.rope_type"),
        (LLAMA | {"rms_norm_eps": None}, "rms_norm_eps"),
        (GPT2 | {"layer_norm_epsilon": None}, "layer_norm_epsilon"),
        (LLAMA | {"is_causal": False}, "is_causal"),
        (LLAMA | {"hidden_act": "mish"}, "hidden_act"),
        (LLAMA | {"rope_scaling": {"type": "longrope"}}, "rope_scaling.type"),
        (LLAMA | {"rope_scaling": {"rope_type": "linear"}}, "rope_scaling.factor"),
        (LLAMA | {"rope_parameters": {"full_attention": {}}}, "rope_parameters"),
        (LLAMA | {"rope_parameters": {"partial_rotary_factor": 0.5}}, "rope_parameters.partial_rotary_factor"),
        (LLAMA | {"rope_interleaved": True}, "rope_interleaved"),
        (LLAMA | {"num_key_value_heads": 4}, "num_key_value_heads"),
        (LLAMA | {"head_dim": 7}, "head_dim"),
        (LLAMA | {"hidden_size": "72"}, "hidden_size"),
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        (LLAMA | {"sliding_window": 8}, "sliding_window"),
        (WINDOWED | {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        (GPT2 | {"add_cross_attention": True}, "add_cross_attention"),
        (GPT2 | {"n_head": 4}, "n_head"),
        (GEMMA3 | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (GEMMA4 | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (GEMMA4 | {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        (GEMMA4 | {"per_layer_config": {"1": {"intermediate_size": 9}}}, "per_layer_config"),
        (GEMMA4 | {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        (LONGROPE | {"partial_rotary_factor": 1}, "rope_scaling.short_factor"),
        (MINISTRAL3 | {"quantization_config": {"quant_method": "mxfp4"}}, "quantization_config.quant_method"),
        (QWEN3_MOE | {"num_experts_per_tok": 20}, "num_experts_per_tok"),
        (GPT_OSS | {"quantization_config": {"quant_method": "awq"}}, "quantization_config.quant_method"),
        (QWEN3_5 | {"linear_num_key_heads": 3}, "linear_num_key_heads"),
        (LFM2 | {"layer_types": ["conv", "conv", "sliding_attention"]}, "layer_types"),
        (GRANITE_HYBRID | {"mamba_d_head": 7}, "mamba_d_head"),
        (GRANITE_HYBRID | {"time_step_limit": [1, 0]}, "time_step_limit"),
        (NEMOTRON | {"hybrid_override_pattern": "MX"}, "hybrid_override_pattern"),
        (NEMOTRON | {"n_group": 3}, "n_group"),
        (
            {"model_type": "gemma3", "text_config": GEMMA3 | {"hidden_activation": "mish"}},
            "text_config.hidden_activation",
        ),
        ({"model_type": "mistral3", "text_config": {"model_type": "gemma2"}}, "text_config.model_type"),
    ],
)
def test_a_config_is_refused_by_key(folder, config, key):
    checkpoint = Checkpoint("tiny", folder, config, {})
    assert native.unsupported(checkpoint).startswith(f"{key} is ")
    with pytest.raises(InputError, match=f"cannot run tiny: {key} is"):
        native.load(checkpoint, None, None)


@pytest.mark.slow
@pytest.mark.parametrize("config", [WINDOWED | {"rope_scaling": {"type": "yarn", "factor": 2}}, GPT2])
def test_any_value_in_a_config_runs_or_is_refused(tmp_path, config):
    folder = write(tmp_path / "model", config)
    extra = ["rope_theta", "layer_types", "architectures", "hidden_act", "rms_norm_eps", "tie_word_embeddings"]
    outcomes = set()
    for key in [*config, *extra]:
        for value in (None, True, -1, 0, 1, 2.5, 10**30, float("nan"), "", "x", [], [[]], {}, {"type": []}):
            try:
                backend = native.load(Checkpoint("tiny", folder, config | {key: value}, {}), "exact", 1)
                outcomes.add(bool(np.isfinite(all_logits(backend, [0])).all()))
            except InputError:
                outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.sweep
@pytest.mark.parametrize("family", FAMILIES)
def test_any_value_for_any_key_of_a_family_is_read_or_refused(family):
    config, refusals = FAMILIES[family], 0
    defaults = import_module(f"unspool.backends.native.families.{family}").DEFAULTS
    for key in {*config, *defaults, "layer_types", "rope_scaling", "per_layer_config"}:
        for value in (None, True, -1, 0, 1, 2.5, 10**30, float("nan"), "", "x", [], [[]], {}, {"type": []}):
            if not (value is None and key.startswith(("num_", "n_"))):  # The defaults are large, and slow to build.
                try:
                    read_model(config | {key: value})
                except UnsupportedError:
                    refusals += 1
    assert refusals > 100


def test_only_safetensors_are_read(folder):
    checkpoint = Checkpoint("tiny", folder, LLAMA, {})
    assert native.unsupported(checkpoint) is None
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "model.safetensors" in native.unsupported(checkpoint)


def test_an_unknown_precision(folder):
    with pytest.raises(InputError, match=r"int8.*int6.*int4.*exact.*'int2'"):
        unspool.load(folder, precision="int2")


@pytest.mark.parametrize("keep", [0, 5, 100, 5000, -1])
def test_a_truncated_file(folder, keep, cache):
    load(folder)
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=r"model\.safetensors is truncated or damaged"):
        load(folder)
    assert not list(cache.glob("*.partial"))


def test_a_damaged_header_never_gives_other_weights(folder):
    path, chooser = folder / "model.safetensors", random.Random(0)
    whole, expected, refused = path.read_bytes(), all_logits(load(folder), [1, 2]), 0
    for _ in range(100):
        damaged = bytearray(whole)
        damaged[chooser.randrange(8 + int.from_bytes(whole[:8], "little"))] = chooser.choice(b'0179"[{-.x\xff')
        path.write_bytes(damaged)
        try:
            assert_array_equal(all_logits(load(folder), [1, 2]), expected)
        except InputError:
            refused += 1
    assert refused > 80


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (None, "lack the tensor model.norm.weight"),
        (np.ones(73, np.float32), r"model.norm.weight in .* is \[73\], but config.json implies \[72\]"),
        (np.ones(72, np.int32), "model.norm.weight in .* is I32"),
    ],
)
def test_a_tensor_that_does_not_match(tmp_path, tensor, message):
    tensors = random_tensors(LLAMA) | {"model.norm.weight": tensor}
    with pytest.raises(InputError, match=message):
        load(write(tmp_path / "model", LLAMA, {name: value for name, value in tensors.items() if value is not None}))


@pytest.mark.parametrize("shards", [{"a": "gone.safetensors"}, {"a": "../model/part.safetensors"}, {"a": 1}, []])
def test_a_bad_index(folder, shards):
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with pytest.raises(InputError, match=r"index\.json"):
        load(folder)

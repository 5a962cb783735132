"""The exact precision gives transformers' float32 log-probabilities, and the others stay close to it."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.native.checkpoints import (
    GPT2,
    INSTRUCTION_SETS,
    LLAMA,
    WINDOWED,
    all_logits,
    load,
    log_softmax,
    mean_kl,
    random_tensors,
    random_tokens,
    write,
)
from tests.support import models
from unspool.backends.protocol import Feed

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 175}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
QWEN2 = LLAMA | {"model_type": "qwen2"}
CONFIGS = {
    "llama": LLAMA,
    "tied": LLAMA | {"tie_word_embeddings": True, "rms_norm_eps": 0.1, "rope_theta": 500.0},
    "biases": LLAMA | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    "wide heads": LLAMA | {"head_dim": 64, "num_key_value_heads": 6, "hidden_act": "relu"},
    "one key head": LLAMA | {"num_attention_heads": 9, "num_key_value_heads": 1, "head_dim": 34},
    "linear": LLAMA | {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "dynamic": LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 3.0}},
    "llama3": LLAMA | {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}},
    "yarn": LLAMA | {"rope_parameters": YARN | {"rope_theta": 300.0}},
    "yarn tuned": LLAMA
    | {"rope_scaling": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "mscale": 2, "mscale_all_dim": 0.5}},
    "yarn factor": LLAMA | {"rope_scaling": YARN | {"attention_factor": 0.7}},
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": 21},
    "mistral full": LLAMA | {"model_type": "mistral", "sliding_window": None},
    "qwen2": QWEN2 | {"sliding_window": 5, "max_window_layers": 0},
    "qwen2 window": QWEN2
    | {"use_sliding_window": True, "sliding_window": 1, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3": WINDOWED,
    "qwen3 biases": LLAMA | {"model_type": "qwen3", "head_dim": 10, "attention_bias": True},
    "gpt2": GPT2,
    "gpt2 by layer": GPT2 | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 33, "activation_function": "gelu"},
    "gpt2 unscaled": GPT2 | {"scale_attn_weights": False, "tie_word_embeddings": False, "layer_norm_epsilon": 0.1},
}
TEXT = (
    "The lighthouse stood on a spit of shingle that moved a little every winter. Its keeper wrote the weather in a "
    "ledger three times a day, trimmed the lamp at dusk, and rowed to the village on Saturdays for flour, tea and "
    "the newspaper. In 1911 the sea took the boathouse; in 1923 it took the garden. When the board finally built a "
    "new tower, two miles inland, he asked only that the old ledgers be carried there, since nobody else had "
    "measured the wind on that coast for forty years."
)


def reference(source, tokens):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def assert_close(logits, expected):
    assert np.abs(log_softmax(logits) - log_softmax(expected)).max() < 1e-3


@pytest.mark.parametrize("name", CONFIGS)
def test_each_architecture_on_each_instruction_set(tmp_path, name):
    folder, tokens = write(tmp_path / "model", CONFIGS[name]), random_tokens(300)
    expected = reference(folder, tokens)
    for instruction_set in INSTRUCTION_SETS:
        assert_close(all_logits(load(folder, instruction_set=instruction_set), tokens), expected)


# Rounding adds about 1% of noise at int8, and 9% at int4, in each of the nine products on the way to the logits.
@pytest.mark.parametrize("name", ["tied", "biases", "qwen3", "gpt2"])
@pytest.mark.parametrize(("precision", "most"), [("int8", 0.06), ("int4", 0.45)])
def test_quantised_logits_stay_close(tmp_path, name, precision, most):
    folder = write(tmp_path / "model", CONFIGS[name], random_tensors(CONFIGS[name], spread=0.12))
    tokens = random_tokens(300)
    expected = reference(folder, tokens)
    for instruction_set in INSTRUCTION_SETS:
        logits = all_logits(load(folder, precision, instruction_set=instruction_set), tokens)
        assert 0 < np.linalg.norm(logits - expected) / np.linalg.norm(expected) < most


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_sharded_files_of_each_float_type(tmp_path, dtype):
    model = AutoModelForCausalLM.from_pretrained(write(tmp_path / "model", CONFIGS["llama3"]), dtype=torch.float32)
    weights = {name: tensor.to(getattr(torch, dtype)) for name, tensor in model.state_dict().items()}
    model.load_state_dict({name: tensor.float() for name, tensor in weights.items()})
    model.save_pretrained(tmp_path / "sharded", state_dict=weights, max_shard_size="30KB")
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 1
    tokens = random_tokens(40)
    with torch.no_grad():
        assert_close(all_logits(load(tmp_path / "sharded"), tokens), model(torch.tensor([tokens])).logits[0].numpy())


def test_a_stored_head_that_differs_from_a_tied_embedding_is_used(tmp_path):
    folder = write(tmp_path / "model", LLAMA | {"tie_word_embeddings": True}, random_tensors(LLAMA))
    tokens = random_tokens(20)
    assert_close(all_logits(load(folder), tokens), reference(folder, tokens))


# The bounds are llama.cpp's KL on the benchmark's text: Q8_0 for int8, and well under Q4_0 for int4.
@pytest.mark.parametrize(
    ("model", "bounds"), [(models.SMOL, {"int8": 0.0034, "int4": 0.15}), (models.GPT2, {"int8": 0.043})]
)
def test_real_models(model, bounds):
    tokens = AutoTokenizer.from_pretrained(model)(TEXT).input_ids
    expected = reference(model, tokens)
    backend = load(model, threads=2)
    state = backend.open(None)
    rows = [backend.forward([Feed(state, run, len(run))])[0] for run in (tokens[:-2], tokens[-2:-1], tokens[-1:])]
    assert_close(np.concatenate(rows), expected)
    for precision, most in bounds.items():
        backend = load(model, precision, threads=2)
        assert mean_kl(expected, all_logits(backend, tokens)) < most
        if precision == "int4":
            assert backend.weight_bytes < 91_726_528  # llama.cpp's Q4_0 file.

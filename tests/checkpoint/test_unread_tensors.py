"""A tensor that nothing reads refuses the load, unless it is known to be harmless."""

import numpy as np
import pytest

import unspool
from tests.backends.native.checkpoints import load, random_tensors, write
from tests.backends.native.configs import GEMMA4, LLAMA
from tests.checkpoint.lora.adapters import our_logprobs
from unspool import InputError


@pytest.mark.sweep
@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.0.mlp.up_proj.pre_quant_scale",
        "model.layers.2.input_layernorm.weight",
        "lm_head.bias",
    ],
)
def test_a_tensor_that_nothing_reads_is_refused(tmp_path, name, backend):
    folder = write(tmp_path / "model", LLAMA, random_tensors(LLAMA) | {name: np.ones(72, np.float32)})
    with pytest.raises(InputError, match=f"has the tensor {name},"):
        unspool.load(folder, backend=backend)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_harmless_tensors_change_nothing(tmp_path, backend):
    names = [
        *("model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.0.self_attn.k_scale", "v_head.summary.weight"),
        *("model.vision_tower.encoder.weight", "model.mm_projector.0.weight", "visual.merger.bias", "mtp.fc.weight"),
    ]
    folder = write(tmp_path / "more", LLAMA, random_tensors(LLAMA) | dict.fromkeys(names, np.ones(6, np.float32)))
    assert np.array_equal(our_logprobs(folder, backend=backend), our_logprobs(write(tmp_path / "own"), backend=backend))


def test_gemma_4_may_keep_weights_for_the_keys_that_a_layer_borrows(tmp_path):
    def with_keys_in(layer):
        extra = {f"model.layers.{layer}.self_attn.v_norm.weight": np.ones(6, np.float32)}
        extra |= {f"model.layers.2.self_attn.{role}_proj.weight": np.ones((12, 72), np.float32) for role in "kv"}
        return write(tmp_path / str(layer), GEMMA4, random_tensors(GEMMA4) | extra)

    assert np.array_equal(our_logprobs(with_keys_in(2)), our_logprobs(write(tmp_path / "own", GEMMA4)))
    with pytest.raises(InputError, match=r"layers\.0\.self_attn\.v_norm"):
        load(with_keys_in(0))

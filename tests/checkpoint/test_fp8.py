"""FP8 weights in each published layout give the logits of the floats that they stand for, on both back ends."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import unspool
from tests.backends.native.checkpoints import all_logits, load, write
from tests.backends.native.configs import LFM2_MOE, LLAMA, PHI3, QWEN3_MOE
from tests.checkpoint.lora.adapters import (
    TOKENS,
    assert_both_match,
    peft_logprobs,
    read_base,
    write_adapter,
)
from unspool import InputError
from unspool.backends.native.packing import layout

EAGER = {"experts_implementation": "eager"}
WHOLE = 10**6


def compressed(format="float-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8} | weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def modelopt(algorithm):
    return {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}}


def by_matrix(scales):
    return scales[..., 0, 0]


def as_exponents(scales):
    return scales.to(torch.float8_e8m0fnu)


# The declaration, the ending of a scale's name, the rows and columns under a scale, and how the scales are stored.
LAYOUTS = {
    "modelopt": (modelopt("FP8"), "_scale", (WHOLE, WHOLE), by_matrix),
    "modelopt in config.json": ({"quant_method": "modelopt", "quant_algo": "FP8"}, "_scale", (WHOLE, WHOLE), by_matrix),
    "modelopt by row": (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), "_scale", (1, WHOLE), lambda scales: scales[..., 0]),
    "modelopt by block": (modelopt("FP8_PB_WO"), "_scale", (4, 4), lambda scales: scales[:, None, :, None]),
    "undeclared": (None, "_scale", (WHOLE, WHOLE), by_matrix),
    "fp8 by tensor": ({"quant_method": "fp8", "weight_block_size": None}, "_scale_inv", (WHOLE, WHOLE), by_matrix),
    # 72 columns make 3 blocks of 32, which is not the 24 that dividing them would give.
    "fp8 by block": ({"quant_method": "fp8", "weight_block_size": [16, 32]}, "_scale_inv", (16, 32), torch.clone),
    "fp8 with exponents": ({"quant_method": "fp8", "weight_block_size": [1, 32]}, "_scale_inv", (1, 32), as_exponents),
    "compressed by channel": (compressed(strategy="channel"), "_scale", (1, WHOLE), torch.Tensor.bfloat16),
    "compressed by block": (compressed(block_structure=[32, 32]), "_scale", (32, 32), torch.clone),
}


def declare(folder, declaration):
    if declaration and "producer" in declaration:
        (folder / "hf_quant_config.json").write_text(json.dumps(declaration))
    elif declaration:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": declaration}))


def quantise(root, name, config=LLAMA, experts_apart=False):
    """Write a checkpoint in FP8, and one with the floats that it stands for."""
    declaration, ending, (height, width), as_stored = LAYOUTS[name]
    plain = write(root / "plain", config | EAGER)
    if experts_apart:
        read_base(plain).save_pretrained(plain)
        (plain / "config.json").write_text(json.dumps(config | EAGER))
    floats = {key: values.clone() for key, values in load_file(plain / "model.safetensors").items()}
    stored, random = dict(floats), torch.Generator().manual_seed(0)
    for key, values in stored.copy().items():
        if not key.endswith(("proj.weight", "proj", "w1.weight", "w2.weight", "w3.weight")):
            continue
        *stack, rows, columns = values.shape
        grid = (*stack, -(-rows // height), -(-columns // width))
        scales = 2.0 ** -torch.randint(3, 8, grid, generator=random)
        scales *= 1 if as_stored is as_exponents else 1.25
        spread = scales[..., torch.arange(rows) // height, :][..., torch.arange(columns) // width]
        stored[key] = (values / spread).to(torch.float8_e4m3fn)
        floats[key] = stored[key].float() * spread
        stored[key + ending] = as_stored(scales).contiguous()
        stored[key.removesuffix("weight") + ("input_scale" if "weight" in key else "_activation_scale")] = torch.ones(
            ()
        )
    stored["model.layers.1.self_attn.k_proj.k_scale"] = torch.full((), 0.3)
    folder = write(root / "fp8", config | EAGER)
    save_file(floats, plain / "model.safetensors", {"format": "pt"})
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    declare(folder, declaration)
    return folder, plain


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(layout, "_CHUNK_WEIGHTS", 1)


@pytest.mark.sweep
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout(tmp_path, name):
    folder, plain = quantise(tmp_path, name)
    assert_both_match(peft_logprobs(read_base(plain)), folder)
    assert np.array_equal(all_logits(load(folder, "int8"), TOKENS), all_logits(load(plain, "int8"), TOKENS))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["fp8 by block", "modelopt", "compressed by channel"])
@pytest.mark.parametrize(("config", "apart"), [(PHI3, False), (QWEN3_MOE, False), (QWEN3_MOE, True), (LFM2_MOE, True)])
def test_joined_matrices_and_experts(tmp_path, name, config, apart):
    folder, plain = quantise(tmp_path, name, config, apart)
    assert_both_match(peft_logprobs(read_base(plain)), folder)


@pytest.mark.slow
def test_blocks_as_transformers_reads_them(tmp_path):
    config = LLAMA | {"hidden_size": 96, "intermediate_size": 64}
    folder, _ = quantise(tmp_path, "fp8 by block", config)
    assert_both_match(peft_logprobs(read_base(folder).float()), folder)


@pytest.mark.slow
def test_an_adapter_over_fp8(tmp_path):
    folder, plain = quantise(tmp_path, "fp8 by block")
    model = write_adapter(read_base(plain), tmp_path / "lora", target_modules="all-linear")
    assert_both_match(peft_logprobs(model), folder, adapter=tmp_path / "lora")


def test_torch_keeps_the_generation_config(tmp_path):
    folder, _ = quantise(tmp_path, "modelopt")
    (folder / "generation_config.json").write_text('{"max_new_tokens": 3, "eos_token_id": 77}')
    with unspool.load(folder, backend="torch") as engine:
        assert len(engine.generate([5], ignore_eos=True).tokens) == 3 and 77 in engine.info.eos_tokens


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(
    ("scale", "message"),
    [(None, r"up_proj.weight in .* its scale.* is missing"), (torch.ones(3, 7), r"_scale_inv in .* is \[3, 7\]")],
)
def test_a_scale_that_is_missing_or_misshapen(tmp_path, backend, scale, message):
    folder, _ = quantise(tmp_path, "fp8 by block")
    stored = load_file(folder / "model.safetensors") | {"model.layers.0.mlp.up_proj.weight_scale_inv": scale}
    save_file(
        {key: values.clone() for key, values in stored.items() if values is not None}, folder / "model.safetensors"
    )
    with pytest.raises(InputError, match=message):
        unspool.load(folder, backend=backend)


@pytest.mark.parametrize(
    ("declaration", "key", "backends"),
    [
        (modelopt("NVFP4"), "hf_quant_config.json: quantization.quant_algo is 'NVFP4'", ["auto", "native", "torch"]),
        (modelopt("W4A8_AWQ"), "quant_algo is 'W4A8_AWQ'", ["auto"]),
        ({"quant_method": "novel"}, "quantization_config.quant_method is 'novel'", ["auto", "native", "torch"]),
        ({"quant_method": "gptq", "bits": 4}, "quant_method is 'gptq'", ["native"]),
        (compressed("pack-quantized"), "format is 'pack-quantized'", ["native"]),
        (compressed(type="int"), "config_groups.group_0 is", ["native"]),
        (compressed() | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config is", ["native"]),
    ],
)
def test_other_layouts_are_refused_by_name(tmp_path, declaration, key, backends):
    declare(folder := write(tmp_path / "model"), declaration)
    for backend in backends:
        with pytest.raises(InputError, match=key):
            unspool.load(folder, backend=backend)

"""Adapters give PEFT's log-probabilities on both back ends."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import save_file
from safetensors.torch import load_file
from safetensors.torch import save_file as save_torch

import unspool
from tests.backends.native import test_multimodal as multimodal
from tests.backends.native.checkpoints import mean_kl, random_tensors, write
from tests.backends.native.configs import CAUSAL_LMS, FAMILIES, GPT2, GPT_OSS, LLAMA, NEMOTRON, QWEN3_MOE
from tests.checkpoint.lora.adapters import (
    TOKENS,
    assert_both_match,
    our_logprobs,
    peft_logprobs,
    read_base,
    write_adapter,
)
from tests.support.gguf_files import llama, write_gguf
from unspool.backends.native.packing import layout

TIED = LLAMA | {"tie_word_embeddings": True}
BIASED = LLAMA | {"attention_bias": True}
EAGER = {"experts_implementation": "eager"}  # The grouped one takes no odd sizes.
Q4_0 = gguf.GGMLQuantizationType.Q4_0
QV = ["q_proj", "v_proj"]
CASES = {
    "rslora": (LLAMA, {"use_rslora": True}),
    "patterns": (LLAMA, {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {r"layers\.1\..*": 2, "^q_proj": 40}}),
    "one layer": (LLAMA, {"layers_to_transform": [1]}),
    "dora": (BIASED, {"use_dora": True}),
    "dora, transposed": (GPT2, {"use_dora": True, "target_modules": ["c_attn", "c_proj"]}),
    "biases": (BIASED, {"bias": "all"}),
    "the bias of B": (BIASED, {"lora_bias": True}),
    "saved modules": (LLAMA, {"modules_to_save": ["norm", "lm_head"]}),
    "a tied head, saved": (TIED, {"modules_to_save": ["lm_head"]}),
    "a tied embedding, saved": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "a tied embedding, saved and kept tied": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "a tied head": (TIED, {"target_modules": ["lm_head"]}),
    "a tied embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "a tied embedding, kept tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "a scaled embedding": (FAMILIES["gemma3_text"], {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied tokens": (TIED, {"trainable_token_indices": TOKENS[:3]}),
    "tokens": (LLAMA, {"trainable_token_indices": {"embed_tokens": TOKENS[:3], "lm_head": [200, 7]}}),
    "experts": (QWEN3_MOE, {"target_parameters": ["experts.down_proj", "experts.gate_up_proj", "mlp.gate.weight"]}),
    "experts by their former names": (QWEN3_MOE, {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
    "one stack of experts": (QWEN3_MOE, {"target_parameters": ["1.mlp.experts.down_proj"]}),
    "transposed experts": (GPT_OSS, {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}),
    "experts with no gate": (NEMOTRON, {"target_parameters": ["experts.up_proj", "experts.down_proj"]}),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that chunks begin inside a tiny matrix, as they do inside a real one."""
    monkeypatch.setattr(layout, "_CHUNK_WEIGHTS", 1)
    monkeypatch.setattr("unspool.backends.torch.lora._CHUNK_WEIGHTS", 2000)


@pytest.mark.slow
def test_an_adapter_that_peft_trained(tmp_path):
    base = write(tmp_path / "base")
    model = write_adapter(read_base(base), tmp_path / "lora", target_modules="all-linear").train()
    optimiser, ids = torch.optim.AdamW(model.parameters(), 0.01), torch.tensor([TOKENS])
    for _ in range(4):
        model(input_ids=ids, labels=ids).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.eval().save_pretrained(tmp_path / "lora")
    expected = peft_logprobs(model)
    assert_both_match(expected, base, adapter=tmp_path / "lora")
    assert_both_match(expected, tmp_path / "lora")
    rounded = our_logprobs(tmp_path / "lora", precision="int8")
    assert mean_kl(expected, rounded) < mean_kl(expected, our_logprobs(base)) / 20


@pytest.mark.sweep
@pytest.mark.parametrize("case", CASES)
def test_settings(tmp_path, case):
    config, settings = CASES[case]
    base = write(tmp_path / "base", config | EAGER)
    model = write_adapter(read_base(base), tmp_path / "lora", **{"target_modules": QV} | settings)
    assert_both_match(peft_logprobs(model), base, adapter=tmp_path / "lora")


@pytest.mark.sweep
@pytest.mark.parametrize("family", CAUSAL_LMS)
def test_every_family(tmp_path, family):
    base = write(tmp_path / "base", FAMILIES[family] | EAGER)
    # PEFT refuses Mamba's out_proj.
    settings = {"exclude_modules": ["out_proj"]} if family in ("granitemoehybrid", "nemotron_h") else {}
    model = write_adapter(read_base(base), tmp_path / "lora", target_modules="all-linear", **settings)
    assert_both_match(peft_logprobs(model), base, adapter=tmp_path / "lora")


@pytest.mark.sweep
@pytest.mark.parametrize("saved", [None, ["embed_tokens"], ["embed_tokens", "lm_head"]])
@pytest.mark.parametrize("config", [LLAMA, TIED], ids=["untied", "tied"])
def test_added_tokens(tmp_path, config, saved):
    base = write(tmp_path / "base", config)
    model, tokens = read_base(base), [*TOKENS, 205, 3, 203]
    model.resize_token_embeddings(206, mean_resizing=False)
    model = write_adapter(model, tmp_path / "lora", target_modules=QV, modules_to_save=saved)
    assert_both_match(peft_logprobs(model, tokens), tmp_path / "lora", tokens)


def test_experts_that_were_modules_of_their_own(tmp_path):
    """As adapters from before transformers 5 have them. The reference adds the products by hand."""
    tensors, trained, random = random_tensors(QWEN3_MOE), {}, np.random.default_rng(0)
    base = write(tmp_path / "base", QWEN3_MOE | EAGER, tensors)
    for expert in range(0, 19, 2):
        name = "model.layers.1.mlp.experts"
        gate, up = np.split(tensors[f"{name}.gate_up_proj"][expert], 2)
        for role, matrix in {"gate": gate, "up": up, "down": tensors[f"{name}.down_proj"][expert]}.items():
            b, a = (random.normal(0, 0.2, shape).astype("f") for shape in ((len(matrix), 2), (2, matrix.shape[1])))
            matrix += 3 * b @ a
            module = f"base_model.model.{name}.{expert}.{role}_proj"
            trained |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    (lora := tmp_path / "lora").mkdir()
    (lora / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 6}))
    save_file(trained, lora / "adapter_model.safetensors")
    assert_both_match(peft_logprobs(read_base(write(tmp_path / "merged", QWEN3_MOE, tensors))), base, adapter=lora)


@pytest.mark.parametrize("tied", [False, True])
def test_over_a_gguf_file(tmp_path, tied):
    """Its Q and K have their rows in another order. The reference has the file's own rounded weights."""
    config = LLAMA | {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "tie_word_embeddings": tied}
    weights = random_tensors(config)
    matrices = [name for name, values in weights.items() if values.ndim == 2]
    blocks = {name: gguf.quantize(weights[name], Q4_0) for name in matrices}
    metadata, tensors = llama(config, weights)
    tensors |= {name: (gguf.quantize(values, Q4_0), Q4_0) for name, values in tensors.items() if values.ndim == 2}
    file = write_gguf(tmp_path / "model.gguf", metadata, tensors)
    rounded = write(
        tmp_path / "base", config, weights | {name: gguf.dequantize(blocks[name], Q4_0) for name in matrices}
    )
    model, tokens = read_base(rounded), [*TOKENS, 204]
    model.resize_token_embeddings(205, mean_resizing=False)
    expected = peft_logprobs(write_adapter(model, tmp_path / "lora", target_modules=[*QV, "k_proj", "up_proj"]), tokens)
    assert np.abs(our_logprobs(file, tokens, adapter=tmp_path / "lora") - expected).max() < 1e-3
    by_default = our_logprobs(file, tokens, adapter=tmp_path / "lora", precision=None)
    assert mean_kl(expected, by_default) < 0.05


def test_over_a_granite_4_file_that_is_filed_as_granite(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    weights = random_tensors(LLAMA | sizes)
    metadata, tensors = llama(LLAMA | sizes, weights)
    metadata = {key.replace("llama.", "granite."): value for key, value in metadata.items()}
    file = write_gguf(tmp_path / "model.gguf", metadata | {"general.architecture": "granite"}, tensors)
    depth = LLAMA["num_hidden_layers"]
    for layer in (f"model.layers.{index}" for index in range(depth)):
        gate, up, down = (weights.pop(f"{layer}.mlp.{name}_proj.weight") for name in ("gate", "up", "down"))
        weights[f"{layer}.shared_mlp.input_linear.weight"] = np.concatenate([gate, up])
        weights[f"{layer}.shared_mlp.output_linear.weight"] = down
    config = {"model_type": "granitemoehybrid", "layer_types": ["attention"] * depth, "position_embedding_type": "rope"}
    config |= {"num_local_experts": 0, "shared_intermediate_size": 96, "attention_multiplier": 16**-0.5}
    model = read_base(write(tmp_path / "base", LLAMA | sizes | config, weights))
    expected = peft_logprobs(write_adapter(model, tmp_path / "lora", target_modules="all-linear"))
    assert np.abs(our_logprobs(file, adapter=tmp_path / "lora") - expected).max() < 1e-3


def test_an_adapter_beside_its_base_weights_is_applied_once(tmp_path):
    base = write(tmp_path / "base")
    expected = peft_logprobs(write_adapter(read_base(base), base, target_modules=QV))
    moved = base.rename(tmp_path / "moved")
    assert_both_match(expected, moved)
    assert_both_match(expected, moved, adapter=moved)


def test_a_config_without_weights_is_not_the_base_model(tmp_path):
    base = write(tmp_path / "base")
    expected = peft_logprobs(write_adapter(read_base(base), tmp_path / "lora", target_modules=QV))
    shutil.copy(base / "config.json", tmp_path / "lora")
    assert_both_match(expected, tmp_path / "lora")


def test_an_adapter_in_bfloat16(tmp_path):
    base, file = write(tmp_path / "base"), tmp_path / "lora" / "adapter_model.safetensors"
    model = write_adapter(read_base(base), file.parent, target_modules=QV)
    save_torch({name: values.bfloat16() for name, values in load_file(file).items()}, file)
    model.load_adapter(file.parent, "default")
    assert_both_match(peft_logprobs(model), file.parent)


def test_a_model_in_memory_is_left_as_it_is(tmp_path):
    base = write(tmp_path / "base")
    expected = peft_logprobs(write_adapter(read_base(base), tmp_path / "lora", target_modules=QV))
    before = peft_logprobs(model := read_base(base))
    assert np.abs(our_logprobs(model, adapter=tmp_path / "lora") - expected).max() < 1e-3
    assert np.array_equal(peft_logprobs(model), before)


def test_an_encoder_decoder(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 203, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    base = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path / "base")
    model = write_adapter(base, tmp_path / "lora", target_modules=["q", "v", "wo"])
    with unspool.load(tmp_path / "lora") as engine:
        result = engine.generate(TOKENS, max_tokens=1, logprobs=0, ignore_eos=True)
    logits = model(input_ids=torch.tensor([TOKENS]), decoder_input_ids=torch.tensor([[0]])).logits[0, 0]
    assert result.logprobs == pytest.approx([logits.log_softmax(0)[result.tokens[0]].item()], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_text_runs_natively_and_an_image_gets_the_vision_towers_part_too(tmp_path, kind):
    base = multimodal.save(tmp_path / "base", kind)
    model = write_adapter(base, tmp_path / "lora", target_modules="all-linear")
    context = multimodal.picture(kind)
    assert_both_match(peft_logprobs(model), tmp_path / "base", adapter=tmp_path / "lora")
    with unspool.load(tmp_path / "base", adapter=tmp_path / "lora") as engine:
        result = engine.generate(multimodal.PROMPT, context=context, max_tokens=1, logprobs=0, ignore_eos=True)
    logits = model(input_ids=torch.tensor([multimodal.PROMPT]), **context).logits[0, -1]
    assert result.logprobs == pytest.approx([logits.log_softmax(0)[result.tokens[0]].item()], abs=1e-4)

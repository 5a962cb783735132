"""A multimodal checkpoint's text model runs natively, and torch comes in for what the native back end lacks."""

import json
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import unspool
from tests.backends.native import towers
from tests.backends.native.checkpoints import all_logits, load, log_softmax, random_tokens, write
from tests.backends.native.configs import (
    GEMMA3,
    GEMMA4,
    GEMMA4_UNIFIED,
    GRANITE,
    LLAMA,
    MINISTRAL3,
    PHI3,
    QWEN3_5,
    QWEN3_5_MOE,
    QWEN3_VL,
    QWEN3_VL_MOE,
)
from tests.backends.wide_steps import assert_like_transformers, draw, each_field_and_all
from tests.checkpoint.lora.adapters import our_logprobs, peft_logprobs, write_adapter
from unspool.cli import main

IMAGE = 202
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 72}
QWEN_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 2, 1]}}
DEEPSTACK_VISION = QWEN_VISION | {"patch_size": 2, "temporal_patch_size": 1, "deepstack_visual_indexes": [0]}
CONFIGS = {
    "gemma3": {
        "text_config": GEMMA3 | {"final_logit_softcapping": 2.0},
        "vision_config": VISION | {"image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE,
    },
    "gemma4": {"text_config": GEMMA4},
    "mistral3": {"text_config": MINISTRAL3, "vision_config": VISION | {"head_dim": 8}, "tie_word_embeddings": False},
    "qwen3_5": {
        "text_config": QWEN3_5,
        "vision_config": QWEN_VISION | {"patch_size": 2, "temporal_patch_size": 1},
        "image_token_id": IMAGE,
        "tie_word_embeddings": True,
    },
    "qwen3_5_moe": {"text_config": QWEN3_5_MOE, "vision_config": QWEN_VISION},
    "gemma4_unified": {
        "text_config": GEMMA4_UNIFIED,
        "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
        "audio_config": {"audio_embed_dim": 8},
    },
    "qwen3_vl": {
        "text_config": QWEN3_VL | {"attention_bias": True},
        "vision_config": DEEPSTACK_VISION,
        "image_token_id": IMAGE,
        "tie_word_embeddings": True,
    },
    "qwen3_vl_moe": {
        # One stack of experts is square, so its shape does not say whether it is transposed.
        "text_config": QWEN3_VL_MOE | QWEN_AXES | {"moe_intermediate_size": 36, "mlp_only_layers": [0]},
        "vision_config": DEEPSTACK_VISION,
    },
}
PROMPT = [5, 6, IMAGE, IMAGE, IMAGE, IMAGE, 7, 8]
MARKS = torch.tensor([PROMPT]).eq(IMAGE).long()


def save(folder, kind, **how):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    model = transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.2).add_(parameter.ndim == 1)
    model.save_pretrained(folder, **how)
    return model


def picture(kind):
    generator = torch.Generator().manual_seed(0)
    if kind == "gemma3":
        return {"pixel_values": torch.randn(1, 3, 8, 8, generator=generator), "token_type_ids": MARKS}
    grid = torch.tensor([[1, 4, 4]])
    return {
        "pixel_values": torch.randn(16, 12, generator=generator),
        "image_grid_thw": grid,
        "mm_token_type_ids": MARKS,
    }


@pytest.mark.sweep
@pytest.mark.parametrize("published", [True, False])
@pytest.mark.parametrize("kind", CONFIGS)
def test_the_text_model(tmp_path, kind, published):
    model, tokens = save(tmp_path / "model", kind, save_original_format=published), random_tokens(60, vocab=200)
    with torch.no_grad():
        expected = model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
    with unspool.load(tmp_path / "model", precision="exact") as engine:
        assert engine.info.backend == "native"
        assert np.abs(log_softmax(all_logits(engine.backend, tokens)) - log_softmax(expected)).max() < 1e-3


def test_experts_as_qwen3_vl_publishes_them(tmp_path):
    model, tokens = save(tmp_path / "model", "qwen3_vl_moe"), random_tokens(30, vocab=200)
    expected = all_logits(load(tmp_path / "model"), tokens)
    tensors = load_file(tmp_path / "model" / "model.safetensors")
    for name, values in model.state_dict().items():
        if ".experts." in name:
            tensors[name] = values.mT.contiguous().numpy()
    save_file(tensors, tmp_path / "model" / "model.safetensors")
    assert np.array_equal(all_logits(load(tmp_path / "model"), tokens), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_vl_moe"])
def test_qwen3_vl_with_each_field_and_with_an_adapter(tmp_path, kind):
    model, backend = save(tmp_path / "model", kind), load(tmp_path / "model")
    three_axes = draw(backend, 30, ["positions"], axes=3)
    assert_like_transformers(backend, model, [*each_field_and_all(backend, 50), three_axes])
    adapted = write_adapter(model, tmp_path / "lora", target_modules=["q_proj", "o_proj"])
    expected = peft_logprobs(adapted)
    assert np.abs(our_logprobs(tmp_path / "model", adapter=tmp_path / "lora") - expected).max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5", "qwen3_vl"])
def test_images_and_text_in_one_batch(tmp_path, kind):
    model, context = save(tmp_path / "model", kind), picture(kind)
    settings = {"max_tokens": 8, "ignore_eos": True, "logit_bias": {IMAGE: -100}}
    output = model.generate(
        torch.tensor([PROMPT]), **context, max_new_tokens=8, eos_token_id=None, suppress_tokens=[IMAGE]
    )
    with unspool.load(tmp_path / "model") as engine:
        alone = engine.generate([5, 6, 7], **settings)
        assert engine.backend._other is None
        with pytest.warns(unspool.UnspoolWarning, match="a second copy of .* on torch"):
            with_image, text = engine.generate_batch([unspool.Request(PROMPT, context=context), [5, 6, 7]], **settings)
        assert (with_image.tokens, text.tokens) == (output[0, len(PROMPT) :].tolist(), alone.tokens)
        engine.clear_cache()
        assert engine.backend.used_bytes() == 0
    with unspool.load(tmp_path / "model", backend="native") as engine, pytest.raises(unspool.InputError, match="torch"):
        engine.generate(PROMPT, context=context)


@pytest.mark.slow
def test_without_torch_text_works_and_an_image_names_the_extra(tmp_path):
    save(tmp_path / "model", "gemma3")
    script = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import unspool
engine = unspool.load(sys.argv[1])
try:
    engine.generate([5, 6], context={"pixel_values": [0]})
except ImportError as error:
    print(len(engine.generate([5, 6], max_tokens=3, ignore_eos=True).tokens), error)
"""
    printed = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "model"], stdout=subprocess.PIPE, text=True
    ).stdout
    assert printed.startswith("3 the torch back end (the request has a context) needs torch")
    assert "[torch]" in printed


@pytest.mark.parametrize("backend", ["auto", "native"])
def test_a_tokenizers_output_runs_natively_and_other_keys_load_nothing(tmp_path, backend):
    with unspool.load(write(tmp_path / "model", GRANITE), backend=backend) as engine:
        with pytest.raises(unspool.InputError, match="pixel_values"):
            engine.generate([5, 6], context={"pixel_values": [0]})
        for output in ({"attention_mask": [1, 1]}, {"input_ids": torch.tensor([[5, 6]]), "attention_mask": [[1, 1]]}):
            given = engine.generate([5, 6], context=output, max_tokens=4, logprobs=0)
            assert given.logprobs == engine.generate([5, 6], max_tokens=4, logprobs=0).logprobs
        assert getattr(engine.backend, "_other", None) is None
        for wrong in ({"input_ids": [[5, 7]]}, {"attention_mask": [[0, 1]]}):
            with pytest.raises(unspool.InputError, match=next(iter(wrong))), warnings.catch_warnings(action="ignore"):
                engine.generate([5, 6], context=wrong)


def test_a_second_copy_that_does_not_fit_is_refused(tmp_path, monkeypatch):
    with unspool.load(write(tmp_path / "model", GRANITE)) as engine:
        monkeypatch.setattr("unspool.backends.native.context.usable_memory", lambda: 2 * engine.backend.weight_bytes)
        with pytest.raises(unspool.InputError, match=r"second copy .* do not fit"):
            engine.generate([5, 6], context={"position_ids": [[3, 4]]})
        assert len(engine.generate([5, 6], max_tokens=2, ignore_eos=True).tokens) == 2


def test_pictures_never_meet_weights_that_were_saved_after_the_load(tmp_path):
    towers.save(tmp_path / "model", "gemma3")
    path = tmp_path / "model" / "model.safetensors"
    with unspool.load(tmp_path / "model", precision="exact") as engine:
        tensors = load_file(path)
        save_file({name: 2 * values for name, values in tensors.items()}, path, {"format": "pt"})
        chat = [towers.turn(towers.picture(9, 9))]
        for prompt, context in ((chat, None), ([5, 6], picture("gemma3"))):
            with pytest.raises(unspool.InputError, match="changed while they were in use; load them again"):
                engine.generate(prompt, context=context, max_tokens=1)
        save_file(tensors, path, {"format": "pt"})  # The same content at a later date is no change.
        assert len(engine.generate(chat, max_tokens=1, ignore_eos=True).tokens) == 1


def test_published_code_is_run_only_when_it_is_trusted(tmp_path):
    folder = write(tmp_path / "model", PHI3 | {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}})
    for trusted, backend in [(False, "native"), (True, "torch")]:
        with unspool.load(folder, trust_remote_code=trusted) as engine:
            assert engine.info.backend == backend


@pytest.mark.parametrize(
    ("activation", "flags", "notes"), [("mish", [], 1), ("mish", ["--backend", "torch"], 0), ("silu", [], 0)]
)
def test_the_command_line_says_why_it_fell_back_to_torch(tmp_path, capsys, activation, flags, notes):
    folder = write(tmp_path / "model", LLAMA)
    (folder / "config.json").write_text(json.dumps(LLAMA | {"hidden_act": activation}))
    with pytest.raises(SystemExit) as ended:
        main(["generate", "5 6", "--model", str(folder), "--max-tokens", "2", *flags])
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("note: ")]
    assert (ended.value.code, len(lines)) == (0, notes)
    assert all("runs on torch, not natively: hidden_act is 'mish'" in line for line in lines)

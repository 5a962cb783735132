"""Checkpoints, precision, devices and remote code."""

import json
import sys

import pytest
import safetensors.torch
import torch
import transformers

import unspool
from tests.backends.torch.compare import PROMPTS, assert_same, generated
from tests.backends.torch.tiny import DEVICE, build, tiny
from unspool.backends.torch.backend import TorchBackend

REMOTE_CODE = """
import pathlib
import transformers

pathlib.Path({marker!r}).touch()

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["mamba", "t5", "bart", "imagegpt", "emu3_text_model"])
def test_a_folder_falls_to_torch_and_decodes_as_its_model(model_type, tmp_path):
    tiny(model_type).save_pretrained(tmp_path)
    with unspool.load(tmp_path, device=DEVICE) as engine:
        assert engine.info.backend == "torch"
        assert_same(engine.generate(PROMPTS[1], max_tokens=4, logprobs=0), generated(tiny(model_type), PROMPTS[1], 4))


def test_a_16_bit_checkpoint_runs_in_float32_on_the_cpu(tmp_path):
    build("bloom").bfloat16().save_pretrained(tmp_path)
    assert unspool.load(tmp_path).info.precision == "exact"


def test_a_16_bit_model_runs_as_it_is_or_in_an_exact_copy():
    model = build("llama").bfloat16()
    assert unspool.load(model).info.precision == "bfloat16"
    assert len(unspool.load(model).generate(PROMPTS[1], max_tokens=4, beams=2, ignore_eos=True).tokens) == 4
    result = unspool.load(model, precision="exact").generate(PROMPTS[1], max_tokens=4, logprobs=0)
    assert model.dtype == torch.bfloat16
    assert_same(result, generated(model.float(), PROMPTS[1], 4))


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    folder, marker = tmp_path / "model", tmp_path / "ran"
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    tiny("llama").save_pretrained(folder)
    (folder / "own.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    edit_config(folder, auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"})
    unspool.load(folder, backend="torch").close()  # transformers has code of its own for this model type.
    edit_config(folder, model_type="own", architectures=["OwnModel"])
    with pytest.raises(unspool.InputError, match="trust_remote_code=True"):
        unspool.load(folder)
    assert not marker.exists()
    result = unspool.load(folder, trust_remote_code=True).generate(PROMPTS[1], max_tokens=4, logprobs=0)
    assert marker.exists()
    assert_same(result, generated(tiny("llama"), PROMPTS[1], 4))


def test_missing_weights_are_not_made_up(tmp_path):
    tiny("bloom").save_pretrained(tmp_path)
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del weights["transformer.ln_f.weight"]
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(unspool.InputError, match=r"lacks 1 weights .* transformer\.ln_f\.weight"):
        unspool.load(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [{"model_type": "unheard_of"}, {"hidden_size": 64}, {"n_head": "four"}, {"attn_implementation": "some/kernel"}],
)
def test_a_bad_config_is_an_input_error(changes, tmp_path):
    tiny("bloom").save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(unspool.InputError, match=tmp_path.name):
        unspool.load(tmp_path)


def test_a_wrapper_is_refused_with_the_path_of_its_model():
    wrapper = torch.nn.ModuleDict({"base_model": torch.nn.ModuleDict({"model": tiny("llama")})})
    wrapper.config = tiny("llama").config
    with pytest.raises(unspool.InputError, match=r"pass model\.base_model\.model if"):
        unspool.load(wrapper)


def test_a_model_without_a_head_is_refused():
    with pytest.raises(unspool.InputError, match="LlamaModel does not generate tokens"):
        unspool.load(tiny("llama").model)


@pytest.mark.parametrize("device", ["cuda:99", "gpu", "meta"])
def test_an_unusable_device_is_named(device):
    with pytest.raises(unspool.InputError, match=f"cannot use device '{device}'"):
        unspool.load(tiny("llama"), device=device)


def test_a_missing_extra_names_the_install_command(tmp_path, monkeypatch):
    tiny("bloom").save_pretrained(tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"unspool\[torch\]: pip install"):
        unspool.load(tmp_path)


@pytest.mark.parametrize(("model_type", "length"), [("gpt2", 128), ("bart", 128), ("t5", None), ("rwkv", None)])
def test_context_length(model_type, length):
    assert unspool.load(tiny(model_type)).info.context_length == length


def test_a_diverged_model_is_named_as_such():
    model = build("llama")
    torch.nn.init.constant_(model.model.norm.weight, torch.nan)
    with pytest.raises(unspool.InputError, match="LlamaForCausalLM gives NaN logits"):
        unspool.load(model)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name", ["CsmForConditionalGeneration", "MusicgenForCausalLM", "DiaForConditionalGeneration", "BarkCoarseModel"]
)
def test_a_model_with_a_loop_of_its_own_is_refused(name):
    kind = getattr(transformers, name)
    with torch.device("meta"):
        model = kind(kind.config_class())
    with pytest.raises(unspool.InputError, match=f"{name} decodes in a way of its own"):
        TorchBackend(model)


def test_a_users_wrapper_around_generate_is_no_loop_of_its_own():
    class Wrapped(transformers.LlamaForCausalLM):
        def generate(self, *arguments, **settings):
            return super().generate(*arguments, **settings)

    model = Wrapped(tiny("llama").config).eval()
    assert_same(unspool.load(model).generate(PROMPTS[1], max_tokens=4, logprobs=0), generated(model, PROMPTS[1], 4))

"""Living beside the model's owner, reusing state, and accounting for memory."""

import copy
import threading
import types

import numpy as np
import pytest
import torch

import unspool
from tests.backends.torch.compare import PROMPTS, assert_same, generated
from tests.backends.torch.tiny import DEVICE, build, plain_logits, tiny, tiny_config
from unspool.backends import Feed
from unspool.backends.adapters.arrays import checksum
from unspool.backends.torch import linear, load
from unspool.testing import check_backend

PROMPT = PROMPTS[2]


def run(engine, prompt=PROMPT, **options):
    return engine.generate(prompt, **{"max_tokens": 5, "logprobs": 0} | options)


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["gpt2", "bloom", "rwkv", "t5"])
def test_a_model_in_training_decodes_without_dropout_and_stays_as_it_was(model_type):
    model = build(model_type).train()
    before, config = copy.deepcopy(model.state_dict()), model.config.to_dict()
    attention = model.config._attn_implementation
    result = run(unspool.load(model))
    assert all(module.training for module in model.modules())
    assert (model.config.to_dict(), model.config._attn_implementation) == (config, attention)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    ids = torch.tensor([PROMPT], device=DEVICE)
    model(ids, labels=ids, use_cache=False).loss.backward()
    assert_same(result, generated(model.eval(), PROMPT, 5), tolerance=5e-3)


def test_the_owner_can_call_the_model_while_it_decodes():
    model = tiny("llama")
    expected = plain_logits(model, PROMPT)
    with unspool.load(model) as engine:
        for _ in engine.stream(PROMPT, max_tokens=20, ignore_eos=True):
            assert torch.equal(plain_logits(model, PROMPT), expected)


def test_rwkv_rescales_its_weights_once():
    model, untouched = build("rwkv"), build("rwkv")
    result = run(unspool.load(model))
    assert_same(result, generated(untouched, PROMPT, 5))
    assert torch.equal(plain_logits(model, PROMPT), plain_logits(untouched, PROMPT))


def in_place(model):
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight[3, 5] += 2


def through_data(model):
    model.model.layers[0].self_attn.v_proj.weight.data.mul_(2)


def one_value_through_data(model):
    model.model.layers[0].self_attn.v_proj.weight.data[3, 5] += 2


def rows_swapped_through_data(model):
    table = model.model.embed_tokens.weight.data
    table[[PROMPT[0], 95]] = table[[95, PROMPT[0]]]


def new_module(model):
    model.model.layers[0].self_attn.v_proj = torch.nn.Linear(32, 16, device=DEVICE)


def new_hook(model):
    model.model.layers[0].register_forward_hook(lambda _, __, output: output + 1)


@pytest.mark.parametrize(
    "change", [in_place, through_data, one_value_through_data, rows_swapped_through_data, new_module, new_hook]
)
def test_a_change_to_the_model_is_followed_and_empties_the_prefix_cache(change):
    model = build("llama")
    with unspool.load(model) as engine:
        run(engine)
        assert run(engine).stats.cached_tokens == len(PROMPT) - 1
        change(model)
        result = run(engine)
    assert result.stats.cached_tokens == 0
    assert_same(result, generated(model, PROMPT, 5))


SETTINGS = types.SimpleNamespace(scale=1.0)


class Scaled(torch.nn.Module):
    """Keeps its settings as LoRA layers and steering wrappers do."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.number, self.named, self.listed, self.tensor = inner, -1, {"a": 1.0}, [1.0], torch.ones(1)

    def forward(self, inputs):
        return self.inner(inputs) * self.number * self.named["a"] * self.listed[0] * self.tensor * SETTINGS.scale


@pytest.mark.sweep
@pytest.mark.parametrize(
    "change",
    [
        lambda _, layer: setattr(layer, "number", -2),  # Python gives -1 and -2 one hash.
        lambda _, layer: layer.named.update(a=3.0),
        lambda _, layer: layer.listed.insert(0, 3.0),
        lambda _, layer: layer.tensor.mul_(3),
        lambda _, __: setattr(SETTINGS, "scale", 3.0),
        lambda model, _: setattr(model.config, "final_logit_softcapping", 1.0),
    ],
)
def test_a_change_to_a_setting_is_followed(change, monkeypatch):
    monkeypatch.setattr(SETTINGS, "scale", 1.0)
    model = build("gemma2")
    attention = model.model.layers[0].self_attn
    attention.k_proj = Scaled(attention.k_proj)
    attention.k_proj.tensor = torch.ones(1, device=DEVICE)
    with unspool.load(model) as engine:
        run(engine)
        assert run(engine).stats.cached_tokens
        change(model, attention.k_proj)
        result = run(engine)
    model.set_attn_implementation("eager")
    assert result.stats.cached_tokens == 0
    assert_same(result, generated(model, PROMPT, 5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex64])
@pytest.mark.parametrize("part", [slice(None), slice(1, None), slice(3, 9), slice(None, None, 2), slice(5, 6, 2)])
def test_a_checksum_sees_a_change_to_any_one_value(dtype, part):
    tensor = torch.zeros(5000, dtype=dtype, device=DEVICE)[part]
    seen = {checksum(tensor)}
    places = {0, len(tensor) // 2, len(tensor) - 1}
    for place in places:
        tensor[place] = 1
        seen.add(checksum(tensor))
    assert len(seen) == 1 + len(places)


def test_no_state_is_reused_under_a_hook_whose_effect_may_change():
    model, strength = build("llama"), [0.0]
    model(torch.tensor([PROMPT], device=DEVICE), output_hidden_states=True)  # This leaves hooks of transformers' own.
    with unspool.load(model) as engine:
        with model.model.layers[0].register_forward_hook(lambda _, __, output: output + strength[0]):
            run(engine)
            strength[0] = 3.0
            assert_same(run(engine), generated(model, PROMPT, 5))
        run(engine)
        assert run(engine).stats.cached_tokens == len(PROMPT) - 1


@pytest.mark.sweep
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("before_load", [False, True])
def test_a_patched_forward_is_followed(before_load, training):
    model = build("gpt2").train(training)
    engine = None if before_load else unspool.load(model)
    block = model.transformer.h[0]
    original = block.forward
    block.forward = lambda *arguments, **keywords: original(*arguments, **keywords) * 2
    if training:
        with pytest.raises(unspool.InputError, match=r"transformer\.h\.0.*eval\(\)"):
            run(engine or unspool.load(model))
        model.eval()
    assert_same(run(engine or unspool.load(model)), generated(model, PROMPT, 5))


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["llama", "bloom", "mamba", "mamba2", "rwkv", "jamba"])
def test_a_longer_prompt_reuses_the_state_of_a_shorter_one(model_type):
    model = tiny(model_type)
    with unspool.load(model) as engine:
        engine.generate_batch([PROMPT[:12], PROMPTS[1]], max_tokens=3)
        result = run(engine)
        assert result.stats.cached_tokens >= 12
        assert_same(result, generated(model, PROMPT, 5))
        assert_same(run(engine, PROMPT[:9]), generated(model, PROMPT[:9], 5))


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{"beams": 4}, {"n": 3, "temperature": 1.0}, {"window": 2}])
@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_the_encoder_runs_once_a_request(model_type, options):
    model, calls = tiny(model_type), []
    with model.get_encoder().register_forward_hook(lambda *_: calls.append(1)):
        unspool.load(model).generate_batch(PROMPTS, max_tokens=6, **options)
    assert len(calls) == len(PROMPTS)


def test_sources_that_share_the_start_token_do_not_share_state():
    with unspool.load(tiny("t5")) as engine:
        for source in [*PROMPTS, PROMPTS[0]]:
            assert_same(run(engine, source), generated(tiny("t5"), source, 5))


@pytest.mark.parametrize("model_type", ["llama", "mamba"])
def test_beams_compute_the_prompt_once(model_type):
    model, fed = tiny(model_type), []
    with model.get_input_embeddings().register_forward_hook(lambda _, ids, __: fed.append(ids[0].numel())):
        unspool.load(model).generate(PROMPT, beams=4, max_tokens=6, ignore_eos=True)
    assert fed == [len(PROMPT)] + [4] * 5


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["llama", "bloom", "jamba", "t5"])
def test_memory_pressure_changes_no_result_and_leaks_nothing(model_type):
    model, prompts = tiny(model_type), PROMPTS * 3
    with unspool.load(model, cache_bytes=3 * load(model).bytes_needed(40)) as engine:
        results = engine.generate_batch(prompts, max_tokens=12, beams=2)
        engine.clear_cache()
        assert engine.backend.used_bytes() == 0
    assert sum(result.stats.preemptions for result in results) > 0
    for index, prompt in enumerate(PROMPTS):
        expected = generated(model, prompt, 12, num_beams=2)
        for result in results[index::3]:
            assert_same(result, expected)


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["llama", "bloom", "jamba", "mamba"])
def test_bytes_needed_bounds_bytes_used(model_type):
    backend = load(tiny(model_type))
    state = backend.open(None)
    for token in PROMPT * 2:
        backend.forward([Feed(state, [token])])
        assert backend.bytes_needed(state.length) / 2 <= backend.used_bytes() <= backend.bytes_needed(state.length)


def test_a_fork_takes_no_memory_until_it_writes():
    backend = load(tiny("llama"))
    state = backend.open(None)
    backend.forward([Feed(state, PROMPT)])
    before = backend.used_bytes()
    shorter = backend.fork(state, 10)
    backend.close(state)
    backend.forward([Feed(shorter, [4, 5])])
    assert backend.used_bytes() == before


@pytest.mark.parametrize("model_type", ["gemma2", "cohere", "gpt2", "opt", "imagegpt", "mamba"])
def test_the_head_alone_gives_the_models_logits(model_type):
    model = tiny(model_type)
    backend = load(model)
    hidden = backend.hidden([Feed(backend.open(None), prompt) for prompt in PROMPTS])
    columns = np.array([1, 7, 30], np.int32)
    for prompt, states in zip(PROMPTS, hidden, strict=True):
        expected = plain_logits(model, prompt).numpy()
        np.testing.assert_allclose(torch.as_tensor(backend.head(states)).cpu(), expected, atol=1e-3)
        np.testing.assert_allclose(
            torch.as_tensor(backend.head(states, columns)).cpu(), expected[:, columns], atol=1e-3
        )
    assert backend.head_weights().shape == (backend.vocab_size, hidden[0].shape[1])


def test_threads_apply_to_the_loop_only():
    model, seen, before = tiny("llama"), [], torch.get_num_threads()
    with model.register_forward_hook(lambda *_: seen.append(torch.get_num_threads())):
        run(unspool.load(model, threads=before + 1), max_tokens=1)
    later = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
    later.start()
    later.join()
    assert (seen, torch.get_num_threads()) == ([before + 1, before], before)


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "settings"), [("gpt2", {"n_embd": 384}), ("qwen2", {"hidden_size": 384})])
def test_layers_large_enough_for_onednn_give_the_models_logits(model_type, settings, monkeypatch):
    monkeypatch.setattr(linear, "_is_faster", torch.backends.mkldnn.is_available)
    model = type(tiny(model_type))(tiny_config(model_type, **settings)).eval()
    check_backend(load(model), reference=lambda tokens: plain_logits(model, tokens), length=12)

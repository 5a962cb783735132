"""`steer` and `hidden_states` on both back ends, and the owner's own hooks, against `generate()` with a hook."""

from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_array_equal

import unspool
from tests.backends.native.checkpoints import random_tokens, write
from tests.backends.native.configs import GEMMA3, LLAMA, QWEN3_5
from tests.backends.native.heads import write_with_head
from tests.backends.torch.compare import PROMPTS, assert_same, generated
from tests.backends.torch.tiny import build
from tests.backends.wide_steps import assert_near
from tests.support.models import ToyBackend
from tests.support.toys import Listed, assert_no_leak, assert_stream_joins
from unspool import InputError, Request

CONFIGS = {"llama": LLAMA, "windows": GEMMA3, "hybrid": QWEN3_5}
PROMPT = [5, 9, 7] * 6


@pytest.fixture(autouse=True)
def packed_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("UNSPOOL_CACHE", str(tmp_path / "cache"))


@pytest.fixture(params=[f"{kind} {name}" for name in CONFIGS for kind in ("native", "torch")])
def pair(request, tmp_path):
    """An engine, and the same model in transformers."""
    kind, name = request.param.split()
    folder = write(tmp_path / "model", CONFIGS[name])
    with unspool.load(folder, backend=kind, precision="exact") as engine:
        yield engine, transformers.AutoModelForCausalLM.from_pretrained(folder)


def vector(width, seed=0):
    return np.random.default_rng(seed).normal(0, 6, width).astype(np.float32)


def nudge(output, direction):
    hidden = output if isinstance(output, torch.Tensor) else output[0]
    hidden[:, -1] += torch.as_tensor(direction, device=hidden.device)
    return output


@contextmanager
def hooked(blocks, steer):
    with ExitStack() as stack:
        for layer, direction in steer.items():
            hook = blocks[layer].register_forward_hook(lambda _, __, out, v=direction: nudge(out, v), prepend=True)
            stack.enter_context(hook)
        yield


def bits(result):
    states = [[state.tobytes() for state in entry.get("hidden_states", {}).values()] for entry in result.trace]
    return result.tokens, result.logprobs, states


@pytest.mark.sweep
def test_each_request_of_a_batch_gets_its_own_steering(pair):
    engine, model = pair
    width = model.config.hidden_size
    guided = {"guidance_scale": 2.0}
    cases = [
        ({}, {}, {}),
        ({0: vector(width)}, {"speculate": 4}, {}),
        ({0: vector(width, 1), -1: torch.tensor(vector(width, 2))}, {}, {}),
        ({1: vector(width)}, {"beams": 3}, {"num_beams": 3}),
        ({1: vector(width)}, guided, guided),
    ]
    expected = []
    for steer, _, options in cases:
        with hooked(model.model.layers, steer):
            expected.append(generated(model, PROMPT, 8, **options))
    assert len({str(each) for each in expected}) == len(cases)
    requests = [Request(PROMPT, steer=steer, **options) for steer, options, _ in cases]
    for _ in range(2):  # The second round finds the first one's states in the cache.
        for result, reference in zip(engine.generate_batch(requests, max_tokens=8, logprobs=0), expected, strict=True):
            assert_same(result, reference)
    tokens, logprobs, _ = expected[1][0]
    assert engine.score(PROMPT, [tokens], steer=cases[1][0])[0].logprobs == pytest.approx(logprobs, abs=2e-3)
    assert_no_leak(engine)


@pytest.mark.sweep
def test_hidden_states_are_those_that_predicted_each_token(pair):
    engine, model = pair
    layers = [0, 1, -1]
    options = [{}, {"speculate": 4}, {"beams": 2, "n": 2}, {"constraint": Listed([[4, 8, 8, 3], [6, 8, 8, 3]])}]
    requests = [Request(PROMPT[index:], hidden_states=layers, **each) for index, each in enumerate(options)]
    plain, *results = engine.generate_batch([PROMPT, *requests], max_tokens=6)
    assert "hidden_states" not in plain.trace[0] and results[0].logprobs is None
    for request, result in zip(requests, results, strict=True):
        for candidate in result.candidates:
            with torch.no_grad():
                states = model(torch.tensor([request.prompt + candidate.tokens]), output_hidden_states=True)
            for layer in layers:
                given = np.array([entry.hidden_states[layer] for entry in candidate.trace])
                assert_near(given, states.hidden_states[layer][0, len(request.prompt) - 1 : -1].numpy())
    assert_stream_joins(engine.stream(PROMPT, max_tokens=6, hidden_states=layers), results[0])


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["gpt2", "bloom", "mamba", "gemma4_text"])
def test_other_shapes_of_torch_models_are_steered(model_type):
    model, steer = build(model_type), {0: vector(32)}
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    with hooked(blocks, steer):
        expected = [generated(model, prompt, 6) for prompt in PROMPTS]
    with unspool.load(model) as engine:
        results = engine.generate_batch(PROMPTS, max_tokens=6, logprobs=0, steer=steer)
    for result, reference in zip(results, expected, strict=True):
        assert_same(result, reference)


@pytest.mark.sweep
@pytest.mark.parametrize("drafts", ["ngrams", "draft model", "head"])
def test_natively_the_bits_do_not_depend_on_batch_cache_drafts_or_preemption(tmp_path, drafts):
    folder = write_with_head(tmp_path / "model", QWEN3_5) if drafts == "head" else write(tmp_path / "model")
    settings = {"draft_model": folder} if drafts == "draft model" else {}
    options = {"max_tokens": 70, "ignore_eos": True, "logprobs": 0, "temperature": 6.0, "seed": 0}
    with unspool.load(folder, **settings) as engine:
        width = engine.backend.hidden_size
        requests = [
            Request(PROMPT, steer={1: vector(width, seed)} if seed else {}, hidden_states=[2, -1][seed % 3 :])
            for seed in range(6)
        ]
        alone = []
        for request in requests:
            engine.clear_cache()
            alone.append(bits(engine.generate(request, speculate=False, **options)))
        together = engine.generate_batch(requests, speculate=3, **options)
        room = 3 * engine.backend.bytes_needed(100)
    with unspool.load(folder, cache_bytes=room, **settings) as engine:
        engine.backend.step_tokens = 5
        squeezed = engine.generate_batch(requests, **options)
    assert list(map(bits, together)) == alone == list(map(bits, squeezed))
    assert any(result.stats.accepted_tokens for result in together[1:])
    assert sum(result.stats.preemptions for result in squeezed)


@pytest.mark.parametrize("on_disk", [False, True])
def test_only_the_unsteered_start_of_a_prompt_is_shared(tmp_path, on_disk):
    folder, prompt = write(tmp_path / "model"), random_tokens(100)
    settings = {"cache_dir": tmp_path / "kept"} if on_disk else {}
    with unspool.load(folder, **settings) as engine, unspool.load(folder) as fresh:
        steer = {0: vector(engine.backend.hidden_size)}

        def cached_tokens(tokens, **options):
            if on_disk:
                engine.clear_cache()
            fresh.clear_cache()
            given, expected = (each.generate(tokens, max_tokens=40, logprobs=0, **options) for each in (engine, fresh))
            assert_array_equal(given.logprobs, expected.logprobs)
            return given.stats.cached_tokens

        longer = prompt + engine.generate(prompt, max_tokens=40, steer=steer).tokens
        assert cached_tokens(longer, steer=steer) == len(prompt) - 1
        assert cached_tokens(longer) == len(longer) - 1
        assert cached_tokens(prompt, steer=steer) in (len(prompt) - 1, 64)


def test_what_does_not_fit_the_model_is_refused_before_any_call(tmp_path):
    with unspool.load(write(tmp_path / "model")) as engine:
        width, depth = engine.backend.hidden_size, engine.backend.block_count
        for options, cause in [
            ({"steer": {depth: vector(width)}}, f"layer {depth}, but the model has only -{depth} to {depth - 1}"),
            ({"steer": {0: vector(width + 1)}}, f"has {width + 1} numbers"),
            ({"steer": {0: np.ones((2, width))}}, "one vector"),
            ({"steer": {0: [np.nan] * width}}, "finite"),
            ({"steer": {0: "up"}}, "one vector"),
            ({"steer": {"first": vector(width)}}, "a key of steer"),
            ({"steer": vector(width)}, "a mapping"),
            ({"hidden_states": [depth + 1]}, f"layer {depth + 1}"),
            ({"hidden_states": True}, "a list of layers"),
        ]:
            with pytest.raises(InputError, match=cause):
                engine.plan(PROMPT, options)
    for options in {"steer": {0: [1.0]}}, {"hidden_states": [0]}:
        with pytest.raises(InputError, match=f"does not support {next(iter(options))}"):
            unspool.load(ToyBackend(10)).generate([1], **options)


class Steered(torch.nn.Module):
    """Wraps a block, as libraries for steering do. It does nothing until it is given a vector."""

    def __init__(self, block):
        super().__init__()
        self.block, self.direction = block, np.zeros(32, np.float32)

    def forward(self, *arguments, **keywords):
        return nudge(self.block(*arguments, **keywords), self.direction)


@pytest.mark.sweep
@pytest.mark.parametrize("way", ["hook", "hook before load", "patch", "wrapper"])
def test_the_owners_code_on_the_last_position_gives_the_text_of_generate(way):
    model, direction = build("llama"), np.zeros(32, np.float32)
    engine = None if way == "hook before load" else unspool.load(model)
    plain, block = generated(model, PROMPT, 12), model.model.layers[0]
    if way == "patch":
        original = block.forward
        block.forward = lambda *arguments, **keywords: nudge(original(*arguments, **keywords), direction)
    elif way == "wrapper":
        model.model.layers[0] = Steered(block)
        direction = model.model.layers[0].direction
    else:
        block.register_forward_hook(lambda _, __, output: nudge(output, direction))
    engine = engine or unspool.load(model)
    direction += vector(32)
    engine.backend.step_tokens = 8
    prompts = [PROMPT, PROMPT, *PROMPTS]
    for options in {}, {"speculate": 4}:
        results = engine.generate_batch(prompts, max_tokens=12, logprobs=0, **options)
        for prompt, result in zip(prompts, results, strict=True):
            assert_same(result, generated(model, prompt, 12))
    assert results[0].tokens != plain[0][0]

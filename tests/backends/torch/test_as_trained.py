"""Windows and bans against plain loops, and generation configs against transformers."""

import pytest
import torch

import unspool
from tests.backends.torch.compare import PROMPTS, assert_same, generated, plain_greedy
from tests.backends.torch.tiny import build, plain_logits, tiny


def next_logits(model, source=None):
    return lambda tokens: plain_logits(model, tokens, source)[-1]


def test_window_and_carried_state_agree_on_mamba_until_the_window_slides():
    model, prompt, window = tiny("mamba"), PROMPTS[0], 6
    with unspool.load(model) as engine:
        carried, windowed = (
            engine.generate(prompt, max_tokens=14, ignore_eos=True, logprobs=0, window=size) for size in (None, window)
        )
    whole = window - len(prompt) + 1
    assert windowed.tokens[:whole] == carried.tokens[:whole]
    assert windowed.logprobs[:whole] == pytest.approx(carried.logprobs[:whole], abs=1e-4)
    assert windowed.logprobs[whole:] != pytest.approx(carried.logprobs[whole:], abs=1e-4)
    assert carried.tokens == plain_greedy(next_logits(model), prompt, 14)
    assert windowed.tokens == plain_greedy(next_logits(model), prompt, 14, window)


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["gpt2", "bloom", "rwkv"])
def test_a_window_writes_past_the_context(model_type):
    model = build(model_type, n_positions=12) if model_type == "gpt2" else tiny(model_type)
    results = unspool.load(model).generate_batch(PROMPTS, max_tokens=14, ignore_eos=True, window=8)
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert result.tokens == plain_greedy(next_logits(model), prompt, 14, 8)


@pytest.mark.sweep
@pytest.mark.parametrize(("skip_best_first", "no_repeat_token"), [(True, False), (False, True), (True, True)])
def test_bans_equal_a_plain_loop(skip_best_first, no_repeat_token):
    model = tiny("gpt2")
    engine = unspool.load(model)
    for prompt in PROMPTS:

        def banned(tokens, prompt=prompt):
            logits = plain_logits(model, tokens)[-1]
            if skip_best_first and len(tokens) == len(prompt):
                logits[logits.argmax()] = -torch.inf
            if no_repeat_token:
                logits[tokens[-1]] = -torch.inf
            return logits

        options = {"skip_best_first": skip_best_first, "no_repeat_token": no_repeat_token}
        result = engine.generate(prompt, max_tokens=10, ignore_eos=True, **options)
        assert result.tokens == plain_greedy(banned, prompt, 10)


@pytest.mark.sweep
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("model_type", ["bart", "gpt2"])
@pytest.mark.parametrize(
    "settings",
    [
        {"forced_bos_token_id": 9, "forced_eos_token_id": 2, "no_repeat_ngram_size": 2},
        {"suppress_tokens": list(range(3, 50)), "begin_suppress_tokens": list(range(50, 90))},
        {"eos_token_id": list(range(2, 60)), "min_new_tokens": 3, "repetition_penalty": 1.5},
        {"eos_token_id": list(range(2, 60)), "min_length": 5},
    ],
)
def test_a_generation_config_acts_as_in_transformers(settings, model_type, beams):
    model = build(model_type)
    model.generation_config.update(**settings, num_beams=beams, num_return_sequences=beams)
    prompts = PROMPTS[:2]
    results = unspool.load(model).generate_batch(prompts, max_tokens=7, logprobs=0)
    for prompt, result in zip(prompts, results, strict=True):
        assert_same(result, generated(model, prompt, 7))

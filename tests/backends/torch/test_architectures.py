"""Tiny random checkpoints of the real classes decode as they do under transformers."""

import pytest
import torch
import transformers
from transformers.masking_utils import and_masks, causal_mask_function, packed_sequence_mask_function

import unspool
from tests.backends.torch.compare import PROMPTS, assert_like_generate, assert_same, generated, plain_greedy
from tests.backends.torch.tiny import DEVICE, build, plain_logits, randomise, tiny, tiny_config
from unspool.backends.torch import load
from unspool.backends.torch.attention import MaskRule
from unspool.testing import check_backend

METHODS = {
    "packed": [
        "llama",
        "gpt2",
        "gpt_neox",
        "phi",
        "qwen3",
        "mixtral",
        "mistral",  # sliding window
        "gemma2",  # soft caps, in attention and after the head
        "gemma3_text",  # sliding and full layers
        "cohere",  # scaling after the head
        "gpt_oss",  # attention sinks
        "deepseek_v3",  # keys wider than values
        "emu3_text_model",
    ],
    "ragged batches": ["bloom", "gpt_neo", "imagegpt", "mamba", "mamba2", "jamba", "lfm2", "t5"],
    "level batches": ["bart", "llama4_text"],
    "one by one": ["rwkv"],
}
ALL = [model_type for model_types in METHODS.values() for model_type in model_types]


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "method"), [(name, key) for key, names in METHODS.items() for name in names])
def test_back_end_keeps_the_protocol(model_type, method):
    model = tiny(model_type)
    backend = load(model)
    assert backend.method == method
    if backend.encoder_decoder:
        check_backend(backend)
    source = PROMPTS[1] if backend.encoder_decoder else None
    check_backend(backend, prompt=source, reference=lambda tokens: plain_logits(model, tokens, source), length=16)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [name for name in ALL if name != "rwkv"])
def test_tokens_beams_and_scores_equal_generate(model_type):
    with unspool.load(tiny(model_type)) as engine:
        assert_like_generate(engine, tiny(model_type), PROMPTS, max_tokens=8)


def test_rwkv_equals_generate():
    model = tiny("rwkv")
    with unspool.load(model) as engine:
        for prompt, result in zip(PROMPTS, engine.generate_batch(PROMPTS, max_tokens=8, logprobs=0), strict=True):
            assert_same(result, generated(model, prompt, 8))
        # With a cache, transformers' RWKV cannot step more than one sequence.
        expected = generated(model, PROMPTS[1], 8, num_beams=3, num_return_sequences=3, use_cache=False)
        assert_same(engine.generate(PROMPTS[1], max_tokens=8, beams=3, n=3), expected)


def test_imagegpt_takes_a_start_token_that_it_cannot_predict():
    model = tiny("imagegpt")
    with unspool.load(model) as engine:
        assert (engine.info.vocab_size, engine.backend.input_vocab_size) == (512, 513)
        assert_same(engine.generate([512], max_tokens=16, logprobs=0), generated(model, [512], 16))


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["mistral", "gemma2", "bloom", "mamba", "jamba", "rwkv"])
def test_prompts_cut_into_chunks_and_scored(model_type):
    model, prompt, continuation = tiny(model_type), PROMPTS[2], PROMPTS[1]
    expected = plain_logits(model, prompt + continuation).log_softmax(-1)[len(prompt) - 1 : -1]
    with unspool.load(model) as engine:
        engine.backend.step_tokens = 3
        (result,) = engine.score(prompt, [continuation])
    assert result.logprobs == pytest.approx(expected[range(len(continuation)), continuation].tolist(), abs=1e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["mistral", "bloom", "mamba", "jamba"])
def test_a_draft_model_changes_no_token(model_type):
    with unspool.load(tiny(model_type)) as plain:
        expected = plain.generate(PROMPTS[1], max_tokens=20, ignore_eos=True, speculate=False)
    with unspool.load(tiny(model_type), draft_model=tiny("llama")) as engine:
        assert engine.generate(PROMPTS[1], max_tokens=20, ignore_eos=True).tokens == expected.tokens


def test_dynamic_rope_ignores_longer_neighbours():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    settings = {"max_position_embeddings": 12, "rope_parameters": rope}
    with unspool.load(build("llama", **settings)) as engine:
        assert engine.info.context_length == 48
        for prompt, result in zip(PROMPTS, engine.generate_batch(PROMPTS, max_tokens=9, logprobs=0), strict=True):
            assert_same(result, generated(build("llama", **settings), prompt, 9))


def test_long_rope_switches_for_each_sequence_alone():
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0, 5.0, 7.0, 9.0], "original_max_position_embeddings": 12}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    model = build("phi3", original_max_position_embeddings=12, rope_parameters=rope, sliding_window=None)
    with unspool.load(model) as engine:
        # The second round starts from the cache, and its last prompt from keys with the long frequencies.
        for prompts in (PROMPTS, [*PROMPTS, PROMPTS[2][:6]]):
            for prompt, result in zip(prompts, engine.generate_batch(prompts, max_tokens=9, logprobs=0), strict=True):
                assert_same(result, generated(model, prompt, 9))


def test_a_model_without_a_cache_runs_with_a_warning():
    model = tiny("openai-gpt")
    with pytest.warns(unspool.UnspoolWarning, match="OpenAIGPTLMHeadModel runs without a cache"):
        engine = unspool.load(model)
    expected = plain_greedy(lambda tokens: plain_logits(model, tokens)[-1], PROMPTS[1], 6)
    assert engine.generate(PROMPTS[1], max_tokens=6).tokens == expected


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma2", "mamba2"])
def test_autocast_around_load_changes_nothing(model_type):
    with torch.autocast(DEVICE, torch.bfloat16):
        engine = unspool.load(tiny(model_type))
    with engine:
        assert model_type in METHODS[engine.backend.method]
        assert_like_generate(engine, tiny(model_type), PROMPTS, max_tokens=4)


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["llama", "bloom", "mamba", "t5"])
def test_tf32_does_not_mislead_the_choice_of_method(model_type):
    model = build(model_type, **{"d_model" if model_type == "t5" else "hidden_size": 256})
    expected = load(model).method
    torch.set_float32_matmul_precision("high")
    try:
        assert load(model).method == expected
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_mask_that_indexes_the_step_is_not_applied_to_a_sequences_positions():
    """On CUDA, an index out of range would end all work in the process."""
    with pytest.raises(unspool.UnspoolError, match="cannot be packed"):
        MaskRule(
            and_masks(causal_mask_function, packed_sequence_mask_function(torch.zeros(1, 4))), torch.device(DEVICE)
        )


def test_a_model_that_looks_ahead_is_refused_by_name():
    model = randomise(transformers.BertLMHeadModel(tiny_config("bert", is_decoder=False)))
    with pytest.raises(unspool.InputError, match="BertLMHeadModel, which must be a causal model"):
        unspool.load(model)


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "bloom", "mamba", "jamba", "t5", "bart"])
@pytest.mark.parametrize("weights", ["small", "bfloat16"])
def test_faint_signs_do_not_mislead_the_choice_of_method(model_type, weights):
    reference = load(tiny(model_type))
    torch.manual_seed(0)
    fresh = type(tiny(model_type))(tiny_config(model_type)).to(DEVICE)
    backend = load(fresh if weights == "small" else build(model_type).bfloat16())
    assert backend.method == reference.method
    assert getattr(backend._plain, "abilities", None) == getattr(reference._plain, "abilities", None)

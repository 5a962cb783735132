"""Images and other tensors as `context`, on tiny random vision-language models."""

import pytest
import torch
import transformers

import unspool
from tests.backends.torch.compare import PROMPTS, assert_like_generate, assert_same, generated
from tests.backends.torch.tiny import plain_logits, randomise, tiny, tiny_config
from tests.backends.torch.vision import IMAGE, OPENING, VISION, vision_model
from unspool.backends.torch import load
from unspool.testing import check_backend

KINDS = ["llava", "paligemma", "qwen2_vl", "gemma3"]


def request(kind, text, seed):
    """A prompt and the other tensors, as the model's processor would give them."""
    generator = torch.Generator().manual_seed(seed)
    prompt = [OPENING, *[IMAGE] * 4, *text]
    if kind == "qwen2_vl":
        return prompt, {
            "pixel_values": torch.randn(16, 24, generator=generator),
            "image_grid_thw": torch.tensor([[1, 4, 4]]),
            "mm_token_type_ids": (torch.tensor([prompt]) == IMAGE).long(),
        }
    context = {"pixel_values": torch.randn(1, 3, 8, 8, generator=generator)}
    if kind == "paligemma":
        context["token_type_ids"] = torch.zeros(1, len(prompt), dtype=torch.long)
    elif kind == "gemma3":
        context["token_type_ids"] = (torch.tensor([prompt]) == IMAGE).long()
    return prompt, context


@pytest.mark.sweep
@pytest.mark.parametrize("kind", KINDS)
def test_a_ragged_batch_of_images_equals_generate(kind):
    model = vision_model(kind)
    requests = [request(kind, text, seed) for seed, text in enumerate(PROMPTS)] + [(PROMPTS[1], None)]
    with unspool.load(model) as engine:
        engine.backend.step_tokens = 8  # Shorter than the prompts, which must go in whole all the same.
        items = [unspool.Request(prompt, context=context) for prompt, context in requests]
        greedy = engine.generate_batch(items, max_tokens=6, logprobs=0)
        searched = engine.generate_batch(items, max_tokens=6, beams=3, n=3)
    for (prompt, context), result, search in zip(requests, greedy, searched, strict=True):
        assert_same(result, generated(model, prompt, 6, context))
        assert_same(search, generated(model, prompt, 6, context, num_beams=3, num_return_sequences=3))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_back_end_keeps_the_protocol_with_an_image(kind):
    prompt, context = request(kind, PROMPTS[1], 0)
    check_backend(load(vision_model(kind)), prompt=prompt, context=context, length=16)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", KINDS)
def test_steps_after_different_images_share_a_call(kind):
    sizes = []
    model = vision_model(kind)
    items = [unspool.Request(prompt, context=context) for prompt, context in (request(kind, p, 0) for p in PROMPTS)]
    with model.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(len(logits))):
        unspool.load(model).generate_batch(items, max_tokens=4, ignore_eos=True, speculate=False)
    assert sizes == [1, 1, 1, 3, 3, 3]


@pytest.mark.parametrize("kind", ["llava", "paligemma"])
def test_state_made_under_one_image_is_not_reused_under_another(kind):
    model = vision_model(kind)
    with unspool.load(model) as engine:
        for text, seed in [(PROMPTS[1], 0), (PROMPTS[1], 1), (PROMPTS[1] + PROMPTS[0], 1)]:
            prompt, context = request(kind, text, seed)
            result = engine.generate(prompt, context=context, max_tokens=5, logprobs=0)
            assert_same(result, generated(model, prompt, 5, context))


def test_a_scored_continuation_stays_out_of_the_two_way_prompt():
    model, continuation = vision_model("paligemma"), [30, 31, 32]
    prompt, context = request("paligemma", PROMPTS[1], 0)
    types = torch.tensor([[0] * len(prompt) + [1] * 3])
    logits = plain_logits(model, prompt + continuation, **context | {"token_type_ids": types})
    expected = logits.log_softmax(-1)[range(len(prompt) - 1, len(prompt) + 2), continuation]
    (result,) = unspool.load(model).score(prompt, [continuation], context=context)
    assert result.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_text_alone_is_packed():
    with unspool.load(vision_model("llava")) as engine:
        assert engine.backend.method == "packed"
        assert_like_generate(engine, vision_model("llava"), PROMPTS[:2], max_tokens=4)


def test_a_processors_whole_output_serves_as_context_also_in_numpy():
    model = vision_model("llava")
    prompt, context = request("llava", PROMPTS[1], 0)
    whole = {"input_ids": [prompt], "attention_mask": [[1] * len(prompt)]}
    whole["pixel_values"] = context["pixel_values"].double().numpy()
    result = unspool.load(model).generate(prompt, context=whole, max_tokens=4, logprobs=0)
    assert_same(result, generated(model, prompt, 4, context))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pixel_value": torch.zeros(1)}, r"does not take \['pixel_value'\]"),
        ({"labels": torch.zeros(1)}, "cannot set labels"),
        ({"input_ids": torch.tensor([[1, 2]])}, "differ from the prompt"),
        ({"attention_mask": torch.tensor([[0, 1]])}, "padding"),
        ({"token_type_ids": torch.zeros(1, 3)}, r"must have shape \[1, 12\]"),
    ],
)
def test_bad_context_is_refused(change, message):
    prompt, context = request("paligemma", PROMPTS[1], 0)
    with pytest.raises(unspool.InputError, match=message):
        unspool.load(vision_model("paligemma")).generate(prompt, context=context | change)


def test_a_text_model_refuses_an_image():
    with pytest.raises(unspool.InputError, match=r"LlamaForCausalLM does not take \['pixel_values'\]"):
        unspool.load(tiny("llama")).generate([3], context={"pixel_values": torch.zeros(1, 3, 8, 8)})


def test_an_image_of_the_wrong_size_fails_alone():
    model = vision_model("llava")
    prompt, context = request("llava", PROMPTS[1], 0)
    items = [unspool.Request(prompt, context=each) for each in ({"pixel_values": torch.zeros(1, 3, 5, 5)}, context)]
    with unspool.load(model) as engine:
        bad, good = engine.generate_batch(items, max_tokens=4, logprobs=0)
        assert engine.backend.used_bytes() == 0
    assert bad.finish_reason == "error"
    assert_same(good, generated(model, prompt, 4, context))


def captioner():
    decoder = tiny_config("gpt2", add_cross_attention=True)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**VISION), decoder
    )
    model = transformers.VisionEncoderDecoderModel(config)
    model.generation_config.decoder_start_token_id = 1
    return model, [{"pixel_values": torch.randn(1, 3, 8, 8)} for _ in range(3)]


def transcriber():
    config = tiny_config("speech_to_text", conv_channels=8, input_feat_per_channel=4)
    contexts = [{"input_features": torch.randn(1, frames, 4)} for frames in (20, 20, 37, 37)]
    contexts[-1]["attention_mask"] = (torch.arange(37) < 20).long()[None]
    return transformers.Speech2TextForConditionalGeneration(config), contexts


@pytest.mark.parametrize("make", [captioner, transcriber])
def test_an_encoder_of_images_or_audio_equals_generate(make):
    torch.manual_seed(0)
    model, contexts = make()
    randomise(model)
    items = [unspool.Request(None, context=context) for context in contexts]
    for context, result in zip(contexts, unspool.load(model).generate_batch(items, max_tokens=5, beams=2), strict=True):
        assert_same(result, generated(model, None, 5, context, num_beams=2))


def test_an_image_that_takes_no_placeholder_tokens_equals_generate():
    torch.manual_seed(0)
    model = randomise(transformers.GitForCausalLM(tiny_config("git", vision_config=VISION | {"hidden_size": 32})))
    contexts = [{"pixel_values": torch.randn(1, 3, 8, 8)} for _ in PROMPTS]
    items = [unspool.Request(prompt, context=context) for prompt, context in zip(PROMPTS, contexts, strict=True)]
    results = unspool.load(model).generate_batch(items, max_tokens=5, logprobs=0)
    for prompt, context, result in zip(PROMPTS, contexts, results, strict=True):
        assert_same(result, generated(model, prompt, 5, context))

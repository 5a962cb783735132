"""Published checkpoints decode as they do under transformers, in float32."""

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
import torch
import transformers

import unspool
from tests.backends.torch.compare import assert_like_generate, assert_same, generated
from tests.backends.torch.tiny import plain_logits, randomise, tiny_config
from tests.support.models import BART, GPT2, SMOL, SMOLVLM, T5, WHISPER
from unspool.testing import check_backend

GATE = "translate English to German: The gate is shut."
STORY = (
    "The town council voted on Monday to rebuild the old footbridge over the river, which was closed after last "
    "winter's floods. Work will begin in May and is expected to cost two million pounds. Residents of the east bank "
    "have had to walk three miles to reach the school and the shops."
)


def opened(name):
    """An engine loaded by id, and its model for transformers to run."""
    engine = unspool.load(name, backend="torch")
    return engine, engine.backend._model


@pytest.fixture(scope="module")
def t5(hub):
    engine, model = opened(T5)
    with engine:
        yield engine, model


@pytest.fixture(scope="module")
def whisper(hub):
    engine, model = opened(WHISPER)
    with engine:
        yield engine, model


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_decoders_equal_generate(name):
    engine, model = opened(name)
    with engine:
        assert (engine.info.backend, engine.info.precision, engine.backend.method) == ("torch", "exact", "packed")
        assert_like_generate(engine, model, [engine.encode("Rain"), engine.encode(STORY)[:30]], max_tokens=6, beams=2)


def test_t5_equals_generate_alone_and_beside_a_long_source(t5):
    engine, model = t5
    sources = [engine.encode(GATE), engine.encode(f"summarize: {STORY}")]
    assert sources[0] == transformers.AutoTokenizer.from_pretrained(T5)(GATE).input_ids
    assert_like_generate(engine, model, sources, max_tokens=9, beams=4)


def test_t5_beam_scores_match_a_plain_forward_pass(t5):
    engine, model = t5
    for candidate in engine.generate(GATE, beams=4, n=4, max_tokens=12).candidates:
        logprobs = plain_logits(model, [0, *candidate.tokens[:-1]], engine.encode(GATE)).log_softmax(-1)
        expected = logprobs[range(len(candidate.tokens)), candidate.tokens]
        assert candidate.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
        assert candidate.score == pytest.approx(float(expected.sum()), abs=1e-3)


def test_t5_streams_with_its_spaces(t5):
    chunks = list(t5[0].stream("translate English to French: The small dog sleeps."))
    text = "".join(chunk.text for chunk in chunks)
    assert text == transformers.AutoTokenizer.from_pretrained(T5).decode(chunks[-1].result.tokens, True)
    assert text.count(" ") >= 3


def test_t5_at_a_low_temperature_gives_no_nan(t5):
    result = t5[0].generate(GATE, temperature=0.1, seed=0, max_tokens=100, ignore_eos=True, logprobs=0)
    assert len(result.tokens) == 100
    assert np.isfinite(result.logprobs).all()


@pytest.mark.download
def test_bart_follows_its_own_generation_config():
    engine, model = opened(BART)
    with engine:
        assert (engine.info.context_length, engine.backend.source_length) == (1024, 1024)
        source = engine.encode(STORY[:126])
        # Four beams, a forced first and last token, banned trigrams and a length penalty all come from the config.
        assert_same(engine.generate(source, max_tokens=8), generated(model, source, 8))


def features(seed):
    """A few seconds of gliding tones."""
    time = np.arange(48_000) / 16_000
    audio = np.sin(2 * np.pi * (200 + 150 * seed) * time * (1 + 0.2 * np.sin(3 * time))) * (np.sin(9 * time) > 0)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    return {"input_features": extractor(audio, sampling_rate=16_000, return_tensors="pt").input_features}


def test_whisper_equals_generate_with_a_language_and_without(whisper):
    engine, model = whisper
    french = "<|fr|><|transcribe|><|notimestamps|>"
    items = [unspool.Request(None, context=features(0), prefix=french), unspool.Request(None, context=features(1))]
    results = engine.generate_batch(items, max_tokens=9, logprobs=0)
    for item, result, language in zip(items, results, ["fr", None], strict=True):
        context = item.options["context"]
        output = model.generate(**context, language=language, max_new_tokens=6, return_dict_in_generate=True)
        assert result.tokens == output.sequences[0, 1:].tolist()
        logprobs = plain_logits(model, output.sequences[0, :-1].tolist(), **context).log_softmax(-1)
        assert result.logprobs == pytest.approx(logprobs[range(len(result.tokens)), result.tokens].tolist(), abs=2e-3)


def test_whisper_beams_equal_generate(whisper):
    engine, model = whisper
    result = engine.generate(
        None, context=features(0), prefix="<|en|><|transcribe|><|notimestamps|>", beams=2, max_tokens=9
    )
    output = model.generate(
        **features(0), language="en", num_beams=2, max_new_tokens=6, return_dict_in_generate=True, output_scores=True
    )
    assert result.tokens == output.sequences[0, 1:].tolist()
    assert result.rank_score == pytest.approx(float(output.sequences_scores[0]), abs=2e-3)


def test_whisper_names_what_it_needs(whisper):
    with pytest.raises(unspool.InputError, match=r"None as the prompt and context=\{'input_features'"):
        whisper[0].generate("hello")
    with pytest.raises(unspool.InputError, match="batch of one"):
        whisper[0].generate(None, context={"input_features": torch.zeros(80, 3000)})


@pytest.mark.slow
def test_tiny_whisper_keeps_the_protocol():
    config = tiny_config("whisper", max_source_positions=10, num_mel_bins=4)
    model = randomise(transformers.WhisperForConditionalGeneration(config))
    context = {"input_features": torch.randn(1, 4, 20, generator=torch.Generator().manual_seed(0))}
    with unspool.load(model) as engine, engine.borrow_backend() as backend:
        check_backend(backend, context=context, reference=lambda tokens: plain_logits(model, tokens, **context))


def test_smolvlm_answers_two_questions_about_a_picture(hub):
    image = PIL.Image.new("RGB", (640, 320), "white")
    PIL.ImageDraw.Draw(image).ellipse((60, 60, 260, 260), "red")
    PIL.ImageDraw.Draw(image).rectangle((380, 60, 580, 260), "blue")
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)  # One tile, for speed.
    with unspool.load(SMOLVLM, tokenizer=processor, backend="torch") as engine:
        for shape, colour in (("circle", "red"), ("square", "blue")):
            content = [{"type": "image", "image": image}, {"type": "text", "text": f"What colour is the {shape}?"}]
            chat = [{"role": "user", "content": content}]
            result = engine.generate(chat, max_tokens=8, logprobs=0)
            assert colour in result.text.lower()
        inputs = processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        assert engine.encode(chat) == inputs["input_ids"][0].tolist()
        assert_same(result, generated(engine.backend._model, engine.encode(chat), 8, inputs))
    assert result.stats.cached_tokens > 64

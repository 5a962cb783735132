"""Processors with state, transformers' own, and `stop_when`, under every strategy."""

import numpy as np
import pytest
import torch
import transformers

import unspool
from tests.backends.torch.compare import PROMPTS, generated
from tests.backends.torch.tiny import DEVICE, VOCAB, tiny
from tests.support.models import ToyBackend
from tests.support.toys import Letters, Listed, assert_stream_joins, toy_engine
from unspool import InputError, UnspoolError

PROMPT = [1, 2, 3] * 3
STRATEGIES = {
    "greedy": {},
    "samples": {"n": 3, "temperature": 0.7},
    "beams": {"beams": 3, "n": 3},
    "particles": {"particles": 4},
    "guided": {"guidance_scale": 1.5, "negative_prompt": [4]},
    "banned": {"ban": ["a", "cd"]},
    "constrained": {"constraint": unspool.Regex("[a-h]{20}"), "beams": 2},
}


class Tiring:
    """Each token that was written costs 2 more. It counts by its own calls, so a stray one shows."""

    def __init__(self, counts=None):
        self.counts = counts

    def __call__(self, tokens, logits):
        if self.counts is None:
            self.counts = np.zeros(len(logits), np.float32)
        else:
            self.counts[tokens[-1]] += 1
        return logits - 2 * self.counts

    def copy(self):
        return Tiring(None if self.counts is None else self.counts.copy())


def tiring(tokens, logits):
    return logits - 2 * np.bincount(tokens[len(PROMPT) :], minlength=len(logits)).astype(np.float32)


class ThirdOdd:
    def __init__(self, seen=0):
        self.seen = seen

    def __call__(self, tokens):
        self.seen += tokens[-1] % 2
        return self.seen >= 3

    def copy(self):
        return ThirdOdd(self.seen)


def third_odd(tokens):
    return sum(token % 2 for token in tokens[len(PROMPT) :]) >= 3


def outputs(result):
    return [(each.tokens, each.finish_reason) for each in result.candidates]


@pytest.fixture
def engine():
    with toy_engine(ToyBackend(Letters.vocab_size, memory=2, speculates=True)) as engine:
        yield engine


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_state_follows_each_sequence_and_drafts_leave_it_alone(engine, strategy):
    options = {"max_tokens": 30, "ignore_eos": True, "seed": 0} | STRATEGIES[strategy]
    plain = outputs(engine.generate(PROMPT, **options))
    processor, stopper = Tiring(), ThirdOdd()
    cases = [({"logits_processors": [tiring]}, {"logits_processors": [processor]})]
    cases += [({"stop_when": third_odd}, {"stop_when": stopper})] * (strategy != "constrained")
    for stateless, stateful in cases:
        expected = outputs(engine.generate(PROMPT, speculate=False, **stateless, **options))
        assert expected != plain
        results = engine.generate_batch([unspool.Request(PROMPT, speculate=k) for k in (0, 4)], **stateful, **options)
        assert list(map(outputs, results)) == [expected] * 2
        assert results[1].stats.drafted_tokens or "beams" in options
    assert processor.counts is None and stopper.seen == 0


def test_stop_when_ends_an_output_only_where_a_stop_string_could(engine):
    options = {"max_tokens": 30, "ignore_eos": True}
    whole = engine.generate(PROMPT, **options).tokens
    end = next(at for at in range(30) if third_odd(PROMPT + whole[:at]))
    result = assert_stream_joins(engine.stream(PROMPT, stop_when=third_odd, **options))
    assert (result.tokens, result.finish_reason, result.text) == (whole[:end], "stop", Letters().decode(whole[:end]))
    options["stop_when"] = lambda tokens: True
    assert len(engine.generate(PROMPT, min_tokens=4, **options).tokens) == 4
    assert len(engine.generate(PROMPT, prefix=[1, 1, 1], **options).tokens) == 4
    assert engine.generate(PROMPT, constraint=Listed([[1, 2, 3], [1, 2, 3, 4]]), **options).tokens == [1, 2, 3]
    criterion = transformers.MaxLengthCriteria(len(PROMPT) + 5)
    assert engine.generate(PROMPT, **options | {"stop_when": criterion}).tokens == whole[:5]


def test_faults_in_the_callers_code_fail_only_their_request(engine):
    forgetful = Tiring()
    forgetful.copy = lambda: None
    faults = [{"stop_when": lambda tokens: 1 / 0}, {"stop_when": 3}, {"logits_processors": [forgetful]}, {}]
    *failed, sound = engine.generate_batch([unspool.Request(PROMPT, **each) for each in faults], max_tokens=3)
    for result, cause in zip(failed, ["stop_when raised ZeroDivision", "one callable", r"copy\(\) must"], strict=True):
        with pytest.raises(UnspoolError, match=cause):
            raise result.error
    assert sound.error is None


def test_a_negative_prompt_or_context_without_a_scale_is_refused(engine):
    for options in {"negative_prompt": "b"}, {"negative_prompt": ""}, {"negative_context": {}}:
        with pytest.raises(InputError, match="needs a guidance_scale"):
            engine.generate("a", **options)
    assert engine.generate("a", negative_prompt="b", guidance_scale=1, max_tokens=1).tokens


def synth_id(_):
    return transformers.SynthIDTextWatermarkLogitsProcessor(3, [7, 11, 13, 17], 64, 0, 16, DEVICE)


THEIRS = {
    "synth id": synth_id,
    "watermark": lambda _: transformers.WatermarkLogitsProcessor(VOCAB, DEVICE, bias=4.0),
    "guidance": lambda model: transformers.UnbatchedClassifierFreeGuidanceLogitsProcessor(3.0, model),
    "repetition": lambda _: transformers.RepetitionPenaltyLogitsProcessor(5.0),
    "n-grams": lambda _: transformers.NoRepeatNGramLogitsProcessor(1),
    "bad words": lambda _: transformers.NoBadWordsLogitsProcessor([[token] for token in range(3, 50)]),
    "bias": lambda _: transformers.SequenceBiasLogitsProcessor([[[5, 6], 9.0], [[7], 3.0]]),
    "suppress": lambda _: transformers.SuppressTokensLogitsProcessor(range(50), DEVICE),
    "prefixes": lambda _: transformers.PrefixConstrainedLogitsProcessor(lambda _, ids: [len(ids), 40, 41], 1),
    "forced end": lambda _: transformers.ForcedEOSTokenLogitsProcessor(9, 2, DEVICE),
    "typical": lambda _: transformers.TypicalLogitsWarper(0.2),
    "a list": lambda _: transformers.LogitsProcessorList(
        [
            transformers.MinLengthLogitsProcessor(25, list(range(40)), DEVICE),
            transformers.TemperatureLogitsWarper(0.5),
            transformers.TopKLogitsWarper(20),
            transformers.TopPLogitsWarper(0.95),
            transformers.MinPLogitsWarper(0.01),
            transformers.EtaLogitsWarper(0.001, device=DEVICE),
        ]
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", THEIRS)
def test_transformers_own_processors_give_the_tokens_of_generate(name):
    model = tiny("llama")

    def theirs(prompt, **options):
        processors = transformers.LogitsProcessorList([THEIRS[name](model)])
        flat = processors[0] if name == "a list" else processors
        return generated(model, prompt, 10, logits_processor=flat, **options)[0][0]

    expected = [theirs(prompt) for prompt in PROMPTS]
    assert expected != [generated(model, prompt, 10)[0][0] for prompt in PROMPTS]
    options = {"max_tokens": 10, "logits_processors": [THEIRS[name](model)]}
    with unspool.load(model) as engine:
        assert [result.tokens for result in engine.generate_batch(PROMPTS, speculate=3, **options)] == expected
        # In transformers, a processor's state does not follow its beam.
        if name in ("watermark", "repetition", "bias", "bad words"):
            assert engine.generate(PROMPTS[1], beams=3, **options).tokens == theirs(PROMPTS[1], num_beams=3)


def test_a_processor_of_transformers_with_state_follows_beams():
    def replayed(tokens, logits):
        processor = synth_id(None)
        for end in range(len(PROMPT), len(tokens) + 1):
            scores = processor(torch.tensor([tokens[:end]], device=DEVICE), torch.tensor(logits, device=DEVICE)[None])
        return scores[0].cpu().numpy()

    with toy_engine() as engine:
        given, expected = (
            outputs(engine.generate(PROMPT, beams=3, n=3, max_tokens=8, logits_processors=[processor]))
            for processor in (synth_id(None), replayed)
        )
    assert given == expected

"""`combine`, against a function that mixes the models' uncached logits."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unspool
from tests.backends.native.checkpoints import write
from tests.backends.torch.compare import PROMPTS
from tests.backends.torch.tiny import plain_logits, tiny
from tests.support.models import ToyBackend
from tests.support.toys import Letters, assert_no_leak, toy_engine
from unspool import InputError, Request, UnspoolError
from unspool.backends import combine, from_function
from unspool.testing import check_backend

SIZE = Letters.vocab_size


def mix(first, second):
    return 1.5 * first - 0.5 * second


def tokens_of(results):
    return [result.error or [each.tokens for each in result.candidates] for result in results]


@pytest.mark.parametrize("other", [{}, {"trims": False}, {"cuts": "fixed", "trims": False}], ids=str)
def test_any_request_gets_the_mix_and_shares_each_models_calls(other):
    toys = [ToyBackend(SIZE, 1, memory=2), ToyBackend(SIZE, 2, **other)]
    engines = [toy_engine(toy) for toy in toys]
    check_backend(combine(engines, mix), reference=lambda tokens: mix(*(toy.logits(tokens) for toy in toys)))
    options = [{}, {"beams": 3, "n": 2}, {"n": 3, "seed": 0}, {"speculate": 3}, {"constraint": unspool.Regex("[a-d]+")}]
    requests = [Request("abab" * 2, **each) for each in options]
    plain = toy_engine(from_function(lambda tokens: mix(*(toy.logits(tokens) for toy in toys)), SIZE))
    expected = tokens_of(plain.generate_batch(requests, max_tokens=9))
    alone = engines[0].generate("ab", max_tokens=200, ignore_eos=True).tokens
    with unspool.load(combine(engines, mix)) as engine, ThreadPoolExecutor() as pool:
        beside = pool.submit(engines[0].generate, "ab", max_tokens=200, ignore_eos=True)
        for _ in range(2):
            assert tokens_of(engine.generate_batch(requests, max_tokens=9)) == expected
        assert beside.result().tokens == alone
        toys[1].feeds.clear()
        engine.generate_batch(["c", "dd", "efg"], max_tokens=4, ignore_eos=True)
        assert [len(call) for call in toys[1].feeds] == [3] * 4
        assert_no_leak(engine)
    for each in engines:
        assert_no_leak(each)


def test_native_and_torch_models_mix_and_the_first_is_steered(tmp_path, monkeypatch):
    monkeypatch.setenv("UNSPOOL_CACHE", str(tmp_path / "cache"))
    folder = write(tmp_path / "model")
    native, on_torch = (unspool.load(folder, backend=kind, precision="exact") for kind in ("native", "torch"))
    steer = {0: np.linspace(-9, 9, native.backend.hidden_size)}
    with native, on_torch, unspool.load(combine([native, on_torch], mix)) as engine:
        [result] = engine.score(PROMPTS[1], [[5]], steer=steer, logprobs=203)
        rows = [native.score(PROMPTS[1], [[5]], steer=each, logprobs=203)[0].top_logprobs[0] for each in (steer, {})]
    expected = mix(*(np.array([row[token] for token in range(203)]) for row in rows))
    assert result.score == pytest.approx(expected[5] - np.logaddexp.reduce(expected), abs=1e-3)


@pytest.mark.slow
def test_an_ensemble_of_encoder_decoder_models():
    models = [tiny("t5"), tiny("bart")]
    with unspool.load(combine([unspool.load(model) for model in models], sum)) as engine:
        results = engine.generate_batch(PROMPTS, max_tokens=4, ignore_eos=True)
    for source, result in zip(PROMPTS, results, strict=True):
        logits = sum(plain_logits(model, [1, *result.tokens[:-1]], source) for model in models)
        assert result.tokens == logits.argmax(-1).tolist() and len(result.tokens) == 4


def test_what_cannot_be_mixed_is_refused():
    first, second, wider = (unspool.load(ToyBackend(size)) for size in (5, 5, 6))
    for engines, cause in ([first, wider], "another vocabulary"), ([first.backend], "list of engines"), ([], "list"):
        with pytest.raises(InputError, match=cause):
            combine(engines, mix)
    for wrong, cause in (lambda a, b: a[:3], r"shape \[5\]"), (lambda a, b: 1 / 0, "mix raised ZeroDivisionError"):
        with unspool.load(combine([first, second], wrong)) as engine, pytest.raises(UnspoolError, match=cause):
            engine.generate([1])
    with unspool.load(combine([first, second], mix)) as engine:
        engine.generate([1], max_tokens=2)
        second.close()
        with pytest.raises(UnspoolError, match=r"engine 1 .* was closed"):
            engine.generate([1])

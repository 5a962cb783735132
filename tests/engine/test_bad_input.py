"""A mistake gets an error that names its cause, and harms no other request."""

import json

import numpy as np
import pytest

import unspool
from tests.support.models import ToyBackend
from tests.support.toys import Letters, assert_no_leak, toy_engine
from unspool import InputError, Request, UnspoolError


@pytest.fixture
def engine():
    with toy_engine(ToyBackend(Letters.vocab_size, context_length=40)) as engine:
        yield engine
        assert_no_leak(engine)


BAD_OPTIONS = [
    *({"max_tokens": value} for value in (-1, 2.5, "8", True, 10**400)),
    *({"temperature": value} for value in (-1, np.nan, np.inf, "hot", 10**400)),
    *({"top_p": 1.5}, {"top_k": -1}, {"min_p": 2}, {"seed": 2**70}, {"logprobs": -1}, {"logprobs": True}),
    *({"n": 0}, {"n": 10**9}, {"beams": 10**6}, {"beams": 2, "temperature": 1}, {"beams": 2, "top_k": 3}),
    *({"n": 3, "beams": 2}, {"min_tokens": 9, "max_tokens": 3}, {"repetition_penalty": 0}, {"early_stopping": 1}),
    *({"logit_bias": value} for value in ({99: 1}, {1: np.nan}, {"x": 1}, [1])),
    *({"stop": ""}, {"stop": [3]}, {"stop_tokens": [99]}, {"prefix": [-1]}, {"prefix": "abc", "max_tokens": 2}),
    *({"logits_processors": [3]}, {"constraint": {"type": "object"}}, {"truncate": True}, {"speculate": "yes"}),
    *({"window": 0}, {"window": 41}, {"context": 3}, {"routing": object()}, {"ignore_eos": "no"}, {"tools": [{}]}),
    *(
        {"negative_prompt": [99], "guidance_scale": 2},
        {"guidance_on": "visual", "guidance_scale": 2},
        {"tempreture": 1},
    ),
]


@pytest.mark.sweep
@pytest.mark.parametrize("options", BAD_OPTIONS, ids=lambda options: next(iter(options)))
def test_a_bad_option_is_named(engine, options):
    with pytest.raises(ValueError, match=next(iter(options))) as caught:
        engine.generate("ab", **options)
    assert isinstance(caught.value, UnspoolError) and not engine.backend.feeds


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty and the model has no start token"),
        ([], "empty and the model has no start token"),
        ([1, 16], "id 16, out of range"),
        ([-1], "id -1, out of range"),
        ([1.5], "token ids"),
        (["a", "b"], "token ids; generate_batch"),
        (np.ones((2, 3), int), "one sequence"),
        (None, "not NoneType"),
        (b"ab", "not bytes"),
        ("a" * 45, "45 tokens.*context of 40"),
        ("a" * 10**6, "1000000 characters"),
        ([{"role": "user", "content": "a" * 10**6}], "1000000 characters"),
        ("xyz", "tokenizer cannot encode"),
        ("\ud800", "lone surrogate"),
        ([{"role": "user", "content": "a"}], "no chat template"),
        ([{"content": "a"}], "message 0"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_prompt_fails_alone(engine, prompt, message):
    with pytest.raises(InputError, match=message):
        engine.generate(prompt)
    good, bad = engine.generate_batch(["ab", prompt], max_tokens=4, seed=0)
    assert (bad.finish_reason, isinstance(bad.error, InputError), good) == (
        "error",
        True,
        engine.generate("ab", max_tokens=4, seed=0),
    )


def test_mistaken_calls(engine):
    with pytest.raises(InputError, match="did you mean 'max_tokens'"):
        engine.generate_batch(["a"], max_new_tokens=3)
    with pytest.raises(InputError, match="list of prompts"):
        engine.generate_batch("ab")
    with pytest.raises(InputError, match="must be a list"):
        engine.score("a", "bc")
    with pytest.raises(InputError, match="'beams' does not apply"):
        engine.score("a", ["b"], beams=2)
    with pytest.raises(InputError, match="30 tokens"):
        engine.score("a" * 30, ["b" * 12])
    assert engine.generate_batch([]) == engine.score("a", []) == []


def raises(tokens, logits):
    return 1 / 0


def nan_at_third_step(tokens, logits):
    return logits * np.nan if len(tokens) == 4 else logits


@pytest.mark.parametrize("strategy", [{}, {"temperature": 1, "n": 2}, {"beams": 2}])
@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (raises, "processor raised ZeroDivisionError"),
        (nan_at_third_step, "NaN or infinity at step 2"),
        (lambda tokens, logits: logits[:3], r"expected \(16,\)"),
        (lambda tokens, logits: None, r"expected \(16,\)"),
        (lambda tokens, logits: logits - np.inf, "no token is left at step 0"),
    ],
)
def test_a_failing_processor_fails_alone(engine, processor, message, strategy):
    options = {"max_tokens": 6, "seed": 0, "ignore_eos": True, **strategy}
    bad, good = engine.generate_batch([Request("ab", logits_processors=[processor]), "cd"], **options)
    assert good == engine.generate("cd", **options)
    with pytest.raises(UnspoolError, match=message):
        raise bad.error


@pytest.mark.parametrize("fault", ["raises", "nan"])
@pytest.mark.parametrize("step_tokens", [4, 512])
def test_a_model_that_fails_on_one_request_fails_only_that(engine, fault, step_tokens):
    sound = engine.backend.logits

    def logits(tokens, context=None):
        if tokens[0] == 1 and len(tokens) == 14:
            return 1 / 0 if fault == "raises" else sound(tokens) * np.nan
        return sound(tokens)

    options = {"max_tokens": 8, "ignore_eos": True, "seed": 0}
    expected = engine.generate_batch(["cd", "dc"], **options)
    engine.backend.logits, engine.backend.step_tokens = logits, step_tokens
    first, bad, last = engine.generate_batch(["cd", "ab" * 6, "dc"], **options)
    assert [first, last] == expected
    assert ("ZeroDivisionError" if fault == "raises" else "step 2") in str(bad.error)


def test_a_request_that_cannot_fit_the_cache_is_refused():
    with toy_engine(cache_bytes=50) as engine:
        assert engine.generate("ab", max_tokens=20).finish_reason in ("stop", "length")
        for options in ({"beams": 3}, {"n": 3}, {"guidance_scale": 2, "negative_prompt": "a" * 30}):
            with pytest.raises(InputError, match="cache_bytes is 50"):
                engine.generate("ab" * 10, **options)
            with pytest.raises(InputError, match="cache_bytes is 50"):
                engine.generate("ab", min_tokens=20, **options)


def test_the_edge_of_the_context(gpt2):
    result = gpt2.generate([13] * 1020, max_tokens=50, ignore_eos=True)
    assert (len(result.tokens), result.finish_reason) == (4, "length")
    with pytest.raises(InputError, match=r"1030 tokens.*1024"):
        gpt2.generate([13] * 1030, max_tokens=50)
    prompt = list(range(1030))
    assert gpt2.encode(prompt, max_tokens=50, truncate="keep_end") == prompt[-974:]
    assert gpt2.encode(prompt, max_prompt_tokens=9, truncate="keep_start") == prompt[:9]
    assert gpt2.generate(prompt, max_tokens=2, max_prompt_tokens=9, truncate="keep_end").stats.prompt_tokens == 9


def test_what_cannot_be_loaded(tmp_path, monkeypatch):
    def unknown_to_the_hub(*arguments, **settings):
        raise OSError("404 Repository Not Found\nmore")

    monkeypatch.setattr("huggingface_hub.snapshot_download", unknown_to_the_hub)
    for model, settings, message in [
        ("nobody/nothing", {}, "unknown model 'nobody/nothing'.*404 Repository Not Found"),
        ("./missing", {}, "no such folder"),
        (tmp_path, {}, "no config.json"),
        (3, {}, "cannot load a int"),
        (tmp_path, {"precision": "fp8"}, "precision"),
        (tmp_path, {"threads": 0}, "threads"),
        (ToyBackend(4), {"eos_tokens": [4]}, "eos_tokens"),
        (ToyBackend(4), {"tokenizer": 3}, "tokenizer"),
        (ToyBackend(4), {"draft_model": ToyBackend(5)}, "draft_model has 5 ids"),
    ]:
        with pytest.raises(InputError, match=message):
            unspool.load(model, **settings)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"})[:-3])
    with pytest.raises(InputError, match=r"cannot read .*config\.json"):
        unspool.load(tmp_path)


def test_truncation_leaves_room_and_treats_continuations_alike(engine):
    for length in (33, 39, 90):
        assert len(engine.generate("a" * length, max_tokens=8, truncate="keep_end", ignore_eos=True).tokens) == 8
    short, long = engine.score("ab" * 40, ["a", "abcdef"], truncate="keep_end")
    assert short.logprobs[0] == long.logprobs[0]


def test_a_warning_names_the_callers_line(engine):
    with pytest.warns(unspool.UnspoolWarning, match="equal prompts") as caught:
        engine.generate_batch(["a", "a"], temperature=1, seed=0, max_tokens=1)
    assert caught[0].filename == __file__


def test_an_incomplete_download_is_not_remembered(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "tokenizer.json").touch()
    monkeypatch.setenv("UNSPOOL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *arguments, **settings: tmp_path)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *arguments, **settings: ["model.safetensors"])
    with pytest.raises(InputError, match="incomplete"):
        unspool.load("somebody/something")
    assert not (tmp_path / "cache").exists()


def test_a_back_end_that_cannot_give_its_version_fails_only_that_request():
    with toy_engine(ToyBackend(np.int64(Letters.vocab_size))) as engine:
        engine.backend.weights_version = lambda: 1 / 0
        with pytest.raises(UnspoolError, match="ZeroDivisionError"):
            engine.generate("a")
        del engine.backend.weights_version
        assert engine.generate("a", max_tokens=2).tokens

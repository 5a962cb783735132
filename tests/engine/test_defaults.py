"""A model's generation config fills in what the caller leaves out."""

import pytest

import unspool
from tests.support.models import SMOL, ToyBackend, script
from tests.support.toys import Letters, toy_engine


def engine_with(defaults="model", **config):
    return toy_engine(ToyBackend(Letters.vocab_size, generation_config=config), defaults=defaults)


def tokens(engine, **options):
    return [candidate.tokens for candidate in engine.generate("abc", seed=1, **options).candidates]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("config", "given", "meaning"),
    [
        (
            {"max_length": 8, "num_beams": 3, "length_penalty": 2.0},
            {},
            {"max_tokens": 5, "beams": 3, "length_penalty": 2},
        ),
        ({"max_new_tokens": 6, "temperature": 0.5, "top_k": 3}, {}, {"max_tokens": 6}),
        ({"do_sample": True, "top_k": 3}, {}, {"top_k": 3}),
        ({"do_sample": True, "temperature": 0.5}, {"top_p": 0.8}, {"temperature": 0.5, "top_p": 0.8}),
        ({"do_sample": True, "top_k": 3}, {"beams": 2}, {"beams": 2}),
        ({"do_sample": True, "top_k": 3}, {"temperature": 0}, {}),
        ({"num_beams": 3}, {"temperature": 0.7}, {"temperature": 0.7}),
        ({"num_beams": 3}, {"n": 2}, {"beams": 3, "n": 2}),
        ({"num_beams": 4, "num_return_sequences": 4}, {"beams": 1}, {}),
        ({"num_beams": 4, "num_return_sequences": 4}, {"beams": 2}, {"beams": 2, "n": 2}),
        ({"repetition_penalty": 9.0}, {"repetition_penalty": None}, {}),
        ({"suppress_tokens": [1, 2, 3, 4, 5]}, {}, {"logit_bias": dict.fromkeys(range(1, 6), -1e9)}),
    ],
)
def test_inherited_options(config, given, meaning):
    assert tokens(engine_with(**config), **given) == tokens(engine_with(), **meaning)
    assert tokens(engine_with("none", **config), max_tokens=9) == tokens(engine_with(), max_tokens=9)


def test_lengths_and_forced_tokens():
    eager = {"logit_bias": {0: 99}}
    assert len(tokens(engine_with(), min_tokens=5, **eager)[0]) == 5
    assert (
        len(tokens(engine_with(min_new_tokens=5), **eager)[0])
        == len(tokens(engine_with(min_length=8), **eager)[0])
        == 6
    )
    result = engine_with(forced_bos_token_id=7, forced_eos_token_id=0).generate("a", max_tokens=4, min_tokens=4)
    assert (result.tokens[::3], result.finish_reason) == ([7, 0], "length")


def test_a_sampler_that_is_not_applied_warns():
    with pytest.warns(unspool.UnspoolWarning, match="typical_p"):
        engine_with(do_sample=True, typical_p=0.5)


@pytest.mark.parametrize("config", [{"force_words_ids": [[3]]}, {"watermarking_config": {"bias": 2.0}}])
def test_a_promise_that_would_not_be_kept_is_refused(config):
    with pytest.raises(unspool.InputError, match=f"sets {next(iter(config))}.*defaults='none'"):
        engine_with(**config)
    assert tokens(engine_with("none", **config), max_tokens=3) == tokens(engine_with(force_words_ids=[]), max_tokens=3)


@pytest.mark.filterwarnings("error")
def test_a_config_that_was_saved_with_every_key_unset_changes_nothing():
    unset = dict.fromkeys(["constraints", "force_words_ids", "watermarking_config", "sequence_bias", "token_healing"])
    neutral = {"encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1.0, "remove_invalid_values": False}
    engine = engine_with(**unset, **neutral, exponential_decay_length_penalty=None)
    assert tokens(engine, max_tokens=5) == tokens(engine_with("none"), max_tokens=5)


def test_token_healing_heals_the_prompt():
    def generate(engine, **options):
        return engine.generate("dca", max_tokens=3, logit_bias={9: 99}, **options).tokens  # Id 9 is "ab".

    assert generate(engine_with(token_healing=True)) == generate(engine_with(), heal=True)
    assert engine_with(token_healing=True).encode("dca") != engine_with(token_healing=False).encode("dca")


def test_a_length_decay_stays_finite_where_the_output_must_go_on():
    engine = engine_with(exponential_decay_length_penalty=[1, 50.0])
    assert len(tokens(engine, min_tokens=200, max_tokens=220)[0]) == 200


@pytest.mark.parametrize("end", [0, 2, 5])
@pytest.mark.download
def test_every_end_token_stops(end):
    backend = ToyBackend(49152, generation_config={"eos_token_id": [0]}, config={"eos_token_id": 5})
    result = unspool.load(backend, tokenizer=SMOL).generate("Hi", logits_processors=[script([100, 101, 102, end])])
    assert (result.tokens, result.finish_reason, result.stop_reason) == ([100, 101, 102, end], "stop", end)


def test_a_model_without_a_tokenizer_works_on_ids():
    engine = unspool.load(ToyBackend(9), bos_token=1)
    result = engine.generate([], max_tokens=3)
    assert (result.text, result.tokens) == (None, engine.generate([1], max_tokens=3).tokens)
    assert engine.generate([1], max_tokens=0).stats.model_calls == 0
    with pytest.raises(unspool.InputError, match="needs a tokenizer"):
        engine.generate([1], stop=".")


@pytest.mark.download
def test_the_models_opening_comes_before_a_prefix_a_constraint_and_a_score():
    def engine_for(config):
        backend = ToyBackend(49152, generation_config=config, encoder_decoder=True)
        backend.prepare = lambda prompt, context: ([1], {"source": prompt})
        return unspool.load(backend, tokenizer=SMOL)

    engine, text = engine_for({"forced_decoder_ids": [[1, None], [2, 5]]}), "<repo_name>Hi"  # Id 3 is that tag.
    word = engine.encode("Hi")
    assert (
        engine.generate("x", prefix=text, max_tokens=3).tokens == engine.score("x", [text])[0].tokens == [3, 5, *word]
    )
    assert engine.generate("x", prefix="<repo_name>", max_tokens=2).tokens == [3, 5]
    engine.clear_cache()
    engine.backend.feeds.clear()
    assert engine.generate("x", prefix="<repo_name>", constraint=unspool.Choice(["a", "b"])).value in ("a", "b")
    assert engine.backend.feeds[0][0].tokens == [1, 3, 5]
    for options in ({"prefix": "Hi"}, {"constraint": unspool.Choice(["a", "b"])}):
        with pytest.raises(unspool.InputError, match="opens with a tag"):
            engine.generate("x", **options)
    assert engine_for({"forced_bos_token_id": 7}).generate("x", prefix="Hi", max_tokens=2).tokens == [7, *word]


@pytest.mark.parametrize(
    "config",
    [
        {"max_length": "20"},
        {"min_new_tokens": "2"},
        {"bad_words_ids": [5]},
        {"forced_decoder_ids": [1]},
        {"forced_eos_token_id": 99},
        {"sequence_bias": [[[1, 99], 2.0]]},
        {"sequence_bias": [[[], 2.0]]},
        {"sequence_bias": [[[1], "high"]]},
        {"exponential_decay_length_penalty": [3]},
        {"encoder_repetition_penalty": 0},
    ],
)
def test_a_broken_config_is_refused_at_load(config):
    with pytest.raises(unspool.InputError, match="generation config"):
        engine_with(**config)


def test_a_requests_strategy_overrides_its_batchs():
    engine = engine_with()
    (result,) = engine.generate_batch([unspool.Request("a", beams=2)], temperature=0.8, max_tokens=5, seed=0)
    assert result == engine.generate("a", beams=2, max_tokens=5, seed=0)

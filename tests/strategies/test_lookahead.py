"""Tokens that are legal but were meant for other words, under a model whose preferences are written out."""

import numpy as np
import pytest

import unspool
from tests.constraints.drive import BYTES, LLAMA, tokenizer_of
from tests.support.models import ToyBackend
from tests.support.toys import assert_no_leak, assert_stream_joins
from unspool import Choice, JsonSchema, Quote
from unspool.backends import from_function

END = 256
PROMPT = [ord(">")]


class Opinions(ToyBackend):
    """Gives each next byte the logit of the best of `lines` that has it there. Any other byte has -30."""

    def __init__(self, lines, **settings):
        super().__init__(257, speculates=True, **settings)
        self.lines = lines

    def logits(self, tokens, context=None):
        row, said = np.full(257, -30, np.float32), bytes(tokens[1:])
        for line, logit in self.lines.items():
            if line.encode().startswith(said):
                token = [*line.encode(), END][len(said)]
                row[token] = max(row[token], logit)
        return row


def decode(lines, constraint, backend=None, **options):
    with unspool.load(Opinions(lines, **backend or {}), tokenizer=tokenizer_of(BYTES), eos_tokens=[END]) as engine:
        result = engine.generate(PROMPT, constraint=constraint, **options)
        assert_stream_joins(engine.stream(PROMPT, constraint=constraint, **options | {"seed": result.seed}), result)
        assert_no_leak(engine)
    return result


CAPITAL = {"The capital is Paris": 0, "Paris": -4, "Lyon": -5}
SETTINGS = pytest.mark.parametrize(
    ("backend", "options"),
    [
        ({}, {}),
        ({}, {"speculate": False}),
        ({}, {"speculate": 4, "logprobs": 2}),
        ({}, {"guidance_scale": 1.5, "negative_prompt": PROMPT}),
        ({}, {"window": 40}),
        ({"trims": False}, {}),
        ({"cuts": "fixed"}, {}),
    ],
)


@SETTINGS
def test_a_choice_is_not_settled_by_a_first_token_that_was_meant_for_other_words(backend, options):
    result = decode(CAPITAL, Choice(["The Hague", "Lyon", "Paris"]), backend, **options)
    assert (result.value, result.finish_reason) == ("Paris", "stop")
    assert [entry["source"] for entry in result.trace] == ["sampled", *["forced"] * 4]


def test_the_log_probabilities_are_those_of_the_chosen_option():
    result = decode(CAPITAL, Choice(["The Hague", "Paris"]), logprobs=0)
    assert result.logprobs == pytest.approx([-4 - np.logaddexp.reduce([0, -4, -5]), 0, 0, 0, 0], abs=1e-4)


@pytest.mark.parametrize(
    ("lines", "chosen"),
    [
        ({"A good answer is B": 0, "B": -3}, "B"),
        ({"A. It is": 0, "B": -3}, "A"),
        ({"Absolutely": 0, "B.": -3}, "B"),
        ({"A": 0, "B": -0.1}, "A"),
    ],
)
def test_an_option_that_only_begins_other_words_loses(lines, chosen):
    assert decode(lines, Choice(["A", "B"])).value == chosen


def test_a_long_option_is_not_at_a_disadvantage():
    lines = {"reminder update": 0, "no": -0.5} | {"reminder update"[:end] + "#": 0 for end in range(2, 15)}
    assert decode(lines, Choice(["reminder update", "no"])).value == "reminder update"


def test_samples_keep_the_distribution_of_the_mask():
    result = decode(CAPITAL, Choice(["The Hague", "Paris"]), temperature=1.0, n=20, seed=0)
    assert sum(candidate.value == "The Hague" for candidate in result.candidates) >= 18


SHARE = JsonSchema({"type": "array", "items": {"type": "number", "minimum": 0, "maximum": 1}})


@pytest.mark.sweep
@SETTINGS
def test_a_digit_out_of_range_is_kept_only_where_the_model_writes_an_exponent(backend, options):
    assert decode({"[3.2e-08]": 0, "[0]": -5}, SHARE, backend, **options).value == [3.2e-08]
    assert decode({"[95]": 0, "[0.95]": -5}, SHARE, backend, **options).value == [0.95]
    assert decode({"[1.2]": 0, "[1.0]": -5}, SHARE, backend, **options).text == "[1.0]"


@pytest.mark.parametrize("options", [{"temperature": 0.5, "n": 4, "seed": 0}, {"beams": 2}])
def test_so_it_is_for_samples_and_beams(options):
    assert decode({"[3.2e-08]": 0, "[0]": -9}, SHARE, **options).value == [3.2e-08]
    assert decode({"[95]": 0, "[85]": -1, "[75]": -1, "[0.95]": -5}, SHARE, **options).value == [0.95]


def test_an_overruled_model_gets_no_escape_white_space_or_further_digit():
    schema = {"properties": {"pens": {"type": "integer"}}, "required": ["pens"], "additionalProperties": False}
    lines = {"```": 0, "\n": -1, "{": -2, "{Tom": -2, "{\n": -3, '{"x': -4, '{"\\u0070': -5}
    lines |= {'{"pens":88.15': -6, '{"pens":880': -7, '{"pens":88}': -8}
    assert decode(lines, JsonSchema(schema)).text == '{"pens":88}'


def test_beams_keep_the_models_second_choices():
    result = decode({"[15]": 0, "[1]": -1, "[12]": -2}, JsonSchema(list[int]), beams=3, n=3, length_penalty=0)
    assert [candidate.value for candidate in result.candidates] == [[15], [1], [12]]


def test_a_look_ahead_that_the_limit_cuts_closes_the_value():
    result = decode({"[3.2e-08]": 0, "[0]": -5}, SHARE, max_tokens=8)
    assert (result.value, result.finish_reason) == ([0], "closed")


def test_a_model_that_wants_to_end_its_turn_gets_to_close_its_value():
    schema = JsonSchema({"properties": {"a": {"type": "string"}}, "required": ["a"], "type": "object"})
    lines = {'{"a":"Canberra.': 0, '{"a":"Canberra. And': -1, '{"a":"Canberra."And': -2, '{"a":"Canberra.","b":1}': -3}
    assert decode(lines | {'{"a":"Canberra."}': -9}, schema).text == '{"a":"Canberra."}'


@pytest.mark.sweep
@SETTINGS
def test_a_key_that_the_schema_lacks_does_not_become_a_field_that_was_left_out(backend, options):
    schema = JsonSchema({"properties": {"a": {}, "b": {}}, "additionalProperties": False})
    assert decode({'{"b":1,"a":2}': 0}, schema, backend, **options).value == {"b": 1, "a": 2}
    assert decode({'{"b":1,"note":2}': 0, '{"b":12}': -1}, schema, backend, **options).value == {"b": 1}
    assert decode({'{"b":1,"b":1}': 0}, schema, backend, **options).value == {"b": 1}


def test_a_string_ends_where_the_model_ends_it_even_if_no_comma_may_follow():
    tokenizer = tokenizer_of(LLAMA)
    closer, comma = tokenizer.encode_continuation('"'), tokenizer.encode_continuation('",')

    def logits(tokens):
        row = np.zeros(300, np.float32)
        row[[*comma, ord("x"), *closer]] = (30, 20, 10) if len(tokens) > 3 else (0, 20, 10)
        return row

    with unspool.load(from_function(logits, vocab_size=300), tokenizer=tokenizer, eos_tokens=[END]) as engine:
        assert engine.generate(PROMPT, constraint=JsonSchema({"type": "string"}), max_tokens=20).text == '"xx"'


OPEN = JsonSchema({"properties": {"pens": {"type": "integer"}}, "required": ["pens"], "type": "object"})


@SETTINGS
def test_an_undeclared_key_comes_first_only_if_the_model_writes_the_required_ones_too(backend, options):
    assert decode({'{"why":"3x4","pens":12}': 0}, OPEN, backend, **options).value == {"why": "3x4", "pens": 12}
    assert decode({'{"answer":12}': 0, '{"pens":12}': -9}, OPEN, backend, **options).value == {"pens": 12}


@pytest.mark.parametrize("options", [{"beams": 2}, {"particles": 2, "seed": 0}])
def test_a_search_writes_the_required_keys_first(options):
    assert decode({'{"answer":12}': 0, '{"pens":12}': -9}, OPEN, max_tokens=20, **options).value == {"pens": 12}


@SETTINGS
def test_a_quote_is_aligned_on_any_back_end(backend, options):
    result = decode({"Surely in ROME": 0, "I": -5}, Quote("I went to Rome."), backend, **options)
    assert (result.value, result.finish_reason) == ("Rome", "stop")


def test_a_logits_processor_runs_once_a_step_under_a_schema():
    seen = []
    with unspool.load(Opinions({"[1,2]": 0}), tokenizer=tokenizer_of(BYTES), eos_tokens=[END]) as engine:
        watch = [lambda tokens, logits: seen.append(len(tokens)) or logits]
        assert engine.generate(PROMPT, constraint=JsonSchema(list[int]), logits_processors=watch).value == [1, 2]
    assert seen == [1, 2, 3, 4, 5]


def test_scouts_survive_being_preempted():
    with unspool.load(Opinions(CAPITAL), tokenizer=tokenizer_of(BYTES), eos_tokens=[END], cache_bytes=24) as engine:
        results = engine.generate_batch([PROMPT] * 8, constraint=Choice(["The Hague", "Lyon", "Paris"]))
        assert [result.value for result in results] == ["Paris"] * 8
        assert any(result.stats.preemptions for result in results)
        assert_no_leak(engine)


def test_a_request_that_fails_during_a_look_ahead_frees_its_scouts():
    def fail_later(tokens, logits):
        assert len(tokens) < 3
        return logits

    with unspool.load(Opinions(CAPITAL), tokenizer=tokenizer_of(BYTES), eos_tokens=[END]) as engine:
        with pytest.raises(unspool.UnspoolError, match="a logits processor"):
            engine.generate(PROMPT, constraint=Choice(["The Hague", "Paris"]), logits_processors=[fail_later])
        assert_no_leak(engine)

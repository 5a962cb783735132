"""Constraints in the engine: against brute force, and on the faults that users of other engines met."""

import itertools
import json
import re
import threading

import numpy as np
import pytest
from jsonschema import validate

import unspool
from tests.constraints.drive import BYTES, GPT2, SMOL, tokenizer_of
from tests.support.models import ToyBackend
from unspool import Choice, Grammar, InputError, JsonSchema, Regex, Request
from unspool.constraints.schema.effort import Effort


def record(**properties):
    properties = {name: {"type": kind} for name, kind in properties.items()}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


NOTE = record(note="string", n="integer")
END = 256
LANGUAGES = [
    (Choice(["ab1", "ac22", "b333", "a"]), ["ab1", "ac22", "b333", "a"]),
    (Regex("[ab]{1,2}c?"), [a + b + c for a in "ab" for b in ["", *"ab"] for c in ["", "c"]]),
    (Grammar('start: "(" ("(" ")")? ")" | "x" | "xy"'), ["()", "(())", "x", "xy"]),
    (
        JsonSchema({"type": "array", "items": {"enum": [1, 2, 12]}, "uniqueItems": True}, whitespace=False),
        [json.dumps(items) for size in range(4) for items in itertools.permutations([1, 2, 12], size)],
    ),
]


@pytest.fixture(scope="module")
def toy(hub):
    """Random logits over gpt2's tokens."""
    with unspool.load(ToyBackend(50257, memory=3), tokenizer=tokenizer_of(GPT2)) as engine:
        yield engine


@pytest.fixture(scope="module")
def bytewise():
    with unspool.load(ToyBackend(257), tokenizer=tokenizer_of(BYTES), eos_tokens=[END]) as engine:
        yield engine


def paths_of(strings, budget):
    """A string ends with the end token only if a longer one starts with it, and there is room."""
    fitting = [text for text in strings if len(text) <= budget]
    goes_on = {
        text for text in fitting if len(text) < budget and any(o != text and o.startswith(text) for o in strings)
    }
    return {(*text.encode(), *[END] * (text in goes_on)): text for text in fitting}


@pytest.mark.sweep
# A greedy Choice looks ahead, which tests/strategies/test_lookahead.py checks.
@pytest.mark.parametrize(("constraint", "strings"), [(Regex("ab1|ac22|b333|a"), LANGUAGES[0][1]), *LANGUAGES[1:]])
@pytest.mark.parametrize("budget", [3, 6, 20])
def test_greedy_equals_brute_force(bytewise, constraint, strings, budget):
    paths = paths_of(strings, budget)
    for prompt in range(10):
        tokens = ()
        while tokens not in paths:
            options = {path[len(tokens)] for path in paths if path[: len(tokens)] == tokens}
            tokens += (max(options, key=bytewise.backend.logits([prompt, *tokens]).__getitem__),)
        assert bytewise.generate([prompt], constraint=constraint, max_tokens=budget).text == paths[tokens]


@pytest.mark.parametrize(("constraint", "strings"), LANGUAGES)
def test_wide_beams_equal_brute_force(bytewise, constraint, strings):
    def score(path):
        rows = [bytewise.backend.logits([7, *path[:step]]).astype(np.float64) for step in range(len(path))]
        return sum(row[token] - np.logaddexp.reduce(row) for row, token in zip(rows, path, strict=True))

    paths = paths_of(strings, 20)
    ranked = sorted(paths, key=score, reverse=True)
    result = bytewise.generate([7], constraint=constraint, beams=24, n=24, length_penalty=0, max_tokens=20)
    assert [candidate.text for candidate in result.candidates] == [paths[path] for path in ranked]
    assert [candidate.score for candidate in result.candidates] == pytest.approx(list(map(score, ranked)), abs=1e-3)


@pytest.mark.parametrize("constraint", [Choice(["ab1", "ac22", "b333"]), Regex("ab1|ac22|b333")])
def test_three_legal_strings_and_eight_beams_give_three_candidates(gpt2, constraint):
    result = gpt2.generate("Code:", constraint=constraint, beams=8, n=8)
    assert sorted(candidate.value for candidate in result.candidates) == ["ab1", "ac22", "b333"]


def test_the_limit_never_cuts_json_short(gpt2):
    constraint = JsonSchema(NOTE)
    results = gpt2.generate_batch(
        [Request("A note as JSON:", max_tokens=n) for n in range(1, 41)], constraint=constraint
    )
    least = int(re.search(r"max_tokens=(\d+) would do", str(results[0].error))[1])
    assert least <= len(gpt2.tokenizer.encode('{"note": "", "n": 0}'))
    assert [result.error is None for result in results] == [limit >= least for limit in range(1, 41)]
    for limit, result in enumerate(results[least - 1 :], least):
        validate(json.loads(result.text), NOTE)
        assert len(result.tokens) <= limit and result.value == json.loads(result.text)
    assert results[least - 1].finish_reason == "closed"
    chunks = list(gpt2.stream("A note as JSON:", constraint=constraint, max_tokens=least + 3))
    assert "".join(chunk.text for chunk in chunks) == results[least + 2].text


def test_a_refusal_costs_no_model_call(toy):
    calls = len(toy.backend.feeds)
    with pytest.raises(InputError, match="would do"):
        toy.generate("x", constraint=JsonSchema(NOTE), max_tokens=3)
    assert len(toy.backend.feeds) == calls


def test_with_room_the_fixed_layout_is_that_of_plain_masking(gpt2):
    """The reference is llguidance alone, with its own reading of the tokenizer and of the schema."""
    from llguidance import LLMatcher, LLTokenizer

    schema = record(city="string", capital="boolean", people="integer")
    fixed = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
    matcher = LLMatcher(LLTokenizer(gpt2.tokenizer.to_json()), LLMatcher.grammar_from_json_schema(schema, fixed))
    prompt = gpt2.encode('{"city": "Rome", "capital": true, "people": 3}\n')

    def mask(tokens, logits):
        masked = matcher.deep_copy()
        masked.consume_tokens(list(tokens[len(prompt) :]))
        return np.where(np.frombuffer(masked.compute_logit_bias(), np.uint8) > 0, logits, -np.inf)

    result = gpt2.generate(prompt, constraint=JsonSchema(schema, whitespace=False), max_tokens=60, speculate=False)
    assert result.finish_reason == "stop"
    assert result.text == gpt2.generate(prompt, logits_processors=[mask], max_tokens=60).text
    assert result.stats.model_calls == len(result.tokens) - result.stats.forced_tokens < len(result.tokens) * 0.7


@pytest.mark.parametrize("whitespace", [False, True])
def test_whitespace_cannot_run_to_the_limit(toy, whitespace):
    constraint = JsonSchema(record(ok="boolean"), whitespace=whitespace)
    result = toy.generate("x", constraint=constraint, logit_bias={198: 20}, max_tokens=200)
    assert (result.finish_reason, result.text[-1], "\n" in result.text) == ("stop", "}", whitespace)
    assert "\n" * 25 not in result.text


@pytest.mark.download
def test_end_and_control_tokens_wait_until_the_value_is_complete():
    with unspool.load(ToyBackend(49152, memory=1), tokenizer=tokenizer_of(SMOL), eos_tokens=[2, 0]) as engine:
        options = {"logit_bias": {0: 100, 1: 100}, "max_tokens": 16}
        result = engine.generate("x", constraint=JsonSchema(record(note="string")), **options)
        assert {0, 1, 2}.isdisjoint(result.tokens) and isinstance(result.value["note"], str)
        result = engine.generate("x", constraint=Regex("[a-z]+"), **options)
        assert (len(result.tokens), result.stop_reason) == (2, 0)


def test_a_constraint_beats_a_minimum_length_and_a_ban(toy):
    assert toy.generate("x", constraint=JsonSchema({"type": "boolean"}), min_tokens=20).text in ("true", "false")
    assert toy.generate("x", constraint=Choice(["a"]), logit_bias={64: -float("inf")}).tokens == [64]


@pytest.mark.parametrize(
    ("schema", "every"),
    [
        ({"type": "integer", "minimum": 10, "maximum": 20, "multipleOf": 5}, {"10", "15", "20"}),
        (
            {"type": "array", "items": {"enum": ["a", "b", "c"]}, "minItems": 3, "uniqueItems": True},
            {json.dumps(order) for order in itertools.permutations("abc")},
        ),
    ],
)
def test_no_keyword_is_dropped(toy, schema, every):
    requests = [Request([seed], seed=seed) for seed in range(50)]
    results = toy.generate_batch(requests, constraint=JsonSchema(schema), temperature=3.0)
    assert {(json.dumps(result.value), result.finish_reason) for result in results} == {
        (text, "stop") for text in every
    }


def test_illegal_drafts_leave_the_output_as_it_was(gpt2):
    prompt = '{"note": "a b",, "n": x1}} {"note": "a c"] "n": 12.5, {"note": "a d\n"n": 12 12} '
    options = {"constraint": JsonSchema(NOTE), "max_tokens": 20}
    drafted = gpt2.generate(prompt, speculate=4, **options)
    assert drafted.stats.drafted_tokens > drafted.stats.accepted_tokens
    assert drafted.tokens == gpt2.generate(prompt, speculate=False, **options).tokens


def test_a_slow_compile_holds_up_no_other_request(toy, monkeypatch):
    started, released, spend = threading.Event(), threading.Event(), Effort.spend

    def stall(effort, steps=1):
        if threading.current_thread() is slow:
            started.set()
            assert released.wait(60)
        spend(effort, steps)

    monkeypatch.setattr(Effort, "spend", stall)
    slow = threading.Thread(target=lambda: toy.generate("x", constraint=JsonSchema({"const": "slow"})))
    slow.start()
    try:
        assert started.wait(60)
        assert toy.generate("x", constraint=JsonSchema({"const": "quick"})).value == "quick"
    finally:
        released.set()
        slow.join()

"""A constraint changes only what is invalid: a model that wants a valid value, in any spelling, gets that value."""

import datetime
import json
import random
import re
import warnings
from decimal import Decimal
from fractions import Fraction
from typing import Annotated

import pydantic
import pytest
from jsonschema import Draft202012Validator

from benchmarks.accuracy import read_rows
from benchmarks.random_constraints import VALUES, random_schema
from benchmarks.spellings import SPELLINGS, Scripted
from tests.constraints.drive import BYTES, SMOL, reaches, setup_for, smallest_budget, tokenizer_of, wander
from tests.conversation.support import tokenizer_for
from unspool import InputError, JsonSchema, Regex
from unspool.constraints.guide import Guide

WORDS = ["", "a", "José García", "https://example.org/a", 'say "hi"\\', "日本語", "🦉\n\t", "\x7f\x01", "<b>&"]
NUMBERS = [0, 7, -12, 19.99, 3.2e-08, 1.5e300, -0.25, 10**20]


@pytest.fixture(scope="module")
def scripted():
    tokenizer = tokenizer_for("")
    model = Scripted(tokenizer, len(tokenizer), tokenizer.eos_token_id)
    with model.engine:
        yield model


def value_with_schema(rng, depth):
    """A random value, and a schema that holds it to about what it is."""
    kind = rng.choice(["string", "number", "constant", *["object", "object", "array"] * bool(depth)])
    if kind == "string":
        word = rng.choice(WORDS)
        rules = [{}, {"enum": WORDS}, {"minLength": len(word), "maxLength": len(word)}, {"not": {"const": "b"}}]
        return word, {"type": "string", **rng.choice([*rules, {"pattern": f"^{re.escape(word)}x?$"}])}
    if kind == "number":
        number = rng.choice(NUMBERS)
        return number, {"type": "number", **rng.choice([{}, {"minimum": number}, {"maximum": number}])}
    if kind == "constant":
        return rng.choice([True, False, None]), {"type": ["boolean", "null"]}
    members = [value_with_schema(rng, depth - 1) for _ in range(rng.randint(0, 4))]
    if kind == "array":
        return [value for value, _ in members], {"type": "array", "prefixItems": [schema for _, schema in members]}
    keys = [f"{word}{rng.random():.4f}" for word in rng.sample(WORDS, len(members))]
    value = {key: value for key, (value, _) in zip(keys, members, strict=True)}
    properties = {key: schema for key, (_, schema) in zip(keys, members, strict=True)} | {"unused": {"type": "null"}}
    required = [key for key in keys if rng.random() < 0.4]
    return value, {"properties": properties, "required": required, "additionalProperties": rng.random() < 0.5}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_any_valid_value_comes_out_as_the_model_spells_it(scripted, seed):
    rng = random.Random(seed)
    for _ in range(12):
        value, schema = value_with_schema(rng, 3)
        assert Draft202012Validator(schema).is_valid(value)
        for spell in SPELLINGS.values():
            text = spell(value, schema, rng)
            result = scripted.wants(text, constraint=JsonSchema(schema))
            assert (result.text, result.value, result.finish_reason) == (text, value, "stop"), schema


@pytest.mark.slow
def test_every_valid_scalar_of_a_random_schema_is_reached_in_every_spelling():
    rng = random.Random(0)
    for _ in range(40):
        schema = random_schema(rng, 1)
        with warnings.catch_warnings(record=True, action="always") as narrowed:
            try:
                constraint = JsonSchema(schema)
            except InputError:
                continue
        for value in (value for value in rng.sample(VALUES, 30) if not isinstance(value, dict)):
            reached = {reaches(constraint, spell(value, schema, rng), BYTES) for spell in SPELLINGS.values()}
            assert reached == {Draft202012Validator(schema).is_valid(value)} or (narrowed and reached == {False})


@pytest.mark.download
def test_real_instances_come_out_as_the_model_spells_them(data_folder):
    tokenizer, rng = tokenizer_of(SMOL), random.Random(0)
    scripted, outcomes = Scripted(tokenizer, tokenizer.vocab_size, 2), []
    for row in read_rows(data_folder / "schemas" / "real-world.jsonl")[3::25]:
        for value in [test["data"] for test in row["tests"] if test["valid"]][:1]:
            with warnings.catch_warnings(action="ignore"):
                constraint = JsonSchema(row["schema"])
            texts = [spell(value, row["schema"], rng) for spell in SPELLINGS.values()]
            outcomes += [scripted.wants(text, constraint=constraint).value == value for text in texts]
    assert sum(outcomes) >= 0.98 * len(outcomes) > 50


def test_required_keys_keep_their_order_and_optional_ones_come_anywhere_once():
    properties = {name: {"type": "integer"} for name in "abcd"}
    constraint = JsonSchema({"properties": properties, "required": ["d", "b"], "dependentRequired": {"c": ["a"]}})

    def is_reached(keys):
        return reaches(constraint, "{" + ", ".join(f'"{key}": 1' for key in keys) + "}", BYTES)

    assert all(map(is_reached, ["bd", "abd", "bda", "cbad", "bdca", "xbdy"]))
    assert not any(map(is_reached, ["db", "adb", "b", "abda", "bdxx", "bdc"]))


def test_a_listed_object_has_no_order_of_keys():
    assert reaches(JsonSchema({"enum": [{"a": 2, "b": 1}, {"b": 5}]}), '{"b":1,"a":2}', BYTES)


def test_more_optional_keys_than_the_grammar_has_bits_for():
    names = [f"k{number}" for number in range(80)]
    constraint = JsonSchema({"properties": dict.fromkeys(names, True), "additionalProperties": False})
    assert reaches(constraint, json.dumps(dict.fromkeys(names[::-1], 0)), BYTES)
    assert not reaches(constraint, '{"k79": 0, "k3": 0, "k79": 0}', BYTES)


@pytest.mark.parametrize("schema", [True, {"enum": ["x", "é🦉/\n"]}, {"type": "string", "pattern": "^é.{2}\n$"}])
def test_an_ending_exists_after_every_byte_of_an_escape(schema):
    text = '"\\u00E9\\ud83E\\udd89\\/\\u000a"'
    guide = Guide(JsonSchema(schema), setup_for(BYTES))
    for count, byte in enumerate(text.encode(), 1):
        assert guide.try_advance(byte)
        assert Draft202012Validator(schema).is_valid(json.loads(text.encode()[:count] + bytes(guide.state.finish())))


@pytest.mark.parametrize("text", ['"\\ud83e"', '"\\udd89"', '"\\ud83e\\u0041"', '"\\x41"'])
def test_half_a_surrogate_pair_is_no_character(text):
    assert not reaches(JsonSchema({"type": "string"}), text, BYTES)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "rules",
    [
        {"minimum": 0},
        {"minimum": 0, "maximum": 1},
        {"exclusiveMinimum": -1.5, "maximum": 1.5},
        {"minimum": 12, "exclusiveMaximum": 250},
        {"minimum": 1.5e-8, "maximum": 1.6e-8},
        {"maximum": -3},
        {"multipleOf": 0.01},
        {"multipleOf": 0.25, "maximum": 100},
        {"multipleOf": 5},
        {"enum": [1, 1.5, 0.001]},
    ],
)
def test_numbers_agree_with_exact_arithmetic(rules):
    tests = {
        "minimum": lambda number, edge: number >= Fraction(str(edge)),
        "maximum": lambda number, edge: number <= Fraction(str(edge)),
        "exclusiveMinimum": lambda number, edge: number > Fraction(str(edge)),
        "exclusiveMaximum": lambda number, edge: number < Fraction(str(edge)),
        "multipleOf": lambda number, step: number % Fraction(str(step)) == 0,
        "enum": lambda number, values: number in [Fraction(str(value)) for value in values],
    }
    constraint = JsonSchema({"type": "number", **rules})
    sizes = "1 1.0 1.5 1.50 1.51 15.0 19.99 19.990 19.995 249.9 250 0.001 1e-3 3.2e-08 1.55E-8 1.5e+2 2e1 7 7e-1"
    for text in (sign + size for sign in ("", "-") for size in sizes.split()):
        is_valid = all(tests[keyword](Fraction(text), value) for keyword, value in rules.items())
        assert reaches(constraint, text, BYTES) == is_valid, text


@pytest.mark.slow
def test_every_price_is_a_multiple_of_a_cent():
    constraint = JsonSchema({"type": "number", "multipleOf": 0.01})
    for cents in range(1, 10_000, 7):
        text = f"{cents // 100}.{cents % 100:02}"
        assert reaches(constraint, text, BYTES)
        assert constraint.parse_with(setup_for(BYTES), list(text.encode())) == float(text)


def test_an_integer_may_have_an_exponent_but_no_point(scripted):
    value = scripted.wants('["1e3", 1e6, 2E+2]', constraint=JsonSchema(tuple[str, int, pydantic.StrictInt])).value
    assert value == ("1e3", 10**6, 200) and type(value[1]) is int
    assert not reaches(JsonSchema({"type": "integer"}), "1.0", BYTES)
    draft4 = {"$schema": "http://json-schema.org/draft-04/schema#", "type": "integer"}
    assert not reaches(JsonSchema(draft4), "1e3", BYTES)


@pytest.mark.parametrize(("text", "schema"), [(" \n[1]", {"type": "array"}), ("12\n", {"type": "integer"})])
def test_white_space_may_surround_the_value(scripted, text, schema):
    assert scripted.wants(text, constraint=JsonSchema(schema)).text == text


@pytest.mark.slow
def test_deep_indentation_is_within_the_bound(scripted):
    value = json.loads("[" * 20 + "1" + "]" * 20)
    assert scripted.wants(json.dumps(value, indent=4), constraint=JsonSchema(True)).value == value


@pytest.mark.sweep
@pytest.mark.parametrize("pattern", [r"\w+", r"\d+", r"\S+\s\S+", r"[^\W\d]+\b.*", r"\W+", r"(?a)\w+", r".\B.+"])
def test_a_regex_means_what_python_means(pattern):
    for text in ["Müller", "Muller", "東京", "٣٤", "a\u2003b", "é é", "a\r", "²", "_!", "-\u0301"]:
        assert reaches(Regex(pattern), text, BYTES) == bool(re.fullmatch(pattern, text)), text


@pytest.mark.sweep
@pytest.mark.parametrize("pattern", [r"^\w+$", r"^\d+$", r"^\W+$", r"^\S+$", r"\bü"])
def test_a_pydantic_pattern_means_what_pydantic_means(pattern):
    kind = Annotated[str, pydantic.Field(pattern=pattern)]
    for text in ["Müller", "über", "राम", "٣", "²", "a b", "\x1c", "-"]:
        try:
            is_valid = pydantic.TypeAdapter(kind).validate_python(text) is not None
        except pydantic.ValidationError:
            is_valid = False
        assert reaches(JsonSchema(kind), json.dumps(text), BYTES) == is_valid, text


def test_a_plain_schema_keeps_the_ascii_meaning():
    constraint = JsonSchema({"type": "string", "pattern": r"^\w+$"})
    assert [reaches(constraint, text, BYTES) for text in ('"Muller"', '"Müller"')] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern",
    [
        r"^-?(?:0|(?=.{1,6}$)\d+\.\d+)$",
        r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)",
        r"^((?!00).)*$",
        r"^(?:(?!--)[0-9]*-?)+$",
        r"^(?:(?=1)|2)*1",
        r"1(?=\.)|^-(?!0)",
        r"^1(?!2(?!3))\d*$",
    ],
)
def test_look_ahead_anywhere_agrees_with_re(pattern):
    constraint, rng = JsonSchema({"type": "string", "pattern": pattern}), random.Random(0)
    texts = ["0", "-1.5", "123.45", "123.456", "1234", "12", "123"]
    for text in texts + ["".join(rng.choices("0123.-", k=rng.randint(0, 8))) for _ in range(100)]:
        assert reaches(constraint, json.dumps(text), BYTES) == bool(re.search(pattern, text)), text
    for seed in range(6):
        setup = setup_for(BYTES, smallest_budget(constraint, BYTES) + 3 * seed)
        assert re.search(pattern, constraint.parse_with(setup, wander(constraint, setup, seed)[0]))


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (datetime.datetime, "2024-05-03T14:30:00"),
        (datetime.datetime, "2024-05-03T14:30:00Z"),
        (datetime.datetime, "2024-05-03 14:30+02:00"),
        (datetime.time, "14:30"),
        (datetime.time, "14:30:00.5Z"),
        (Decimal, "19.99"),
    ],
)
def test_pydantic_values_need_no_more_than_pydantic_does(scripted, kind, text):
    expected = pydantic.TypeAdapter(kind).validate_json(json.dumps(text))
    assert scripted.wants(json.dumps(text), constraint=JsonSchema(kind)).value == expected


def test_an_aware_datetime_still_needs_its_zone():
    assert not reaches(JsonSchema(pydantic.AwareDatetime), '"2024-05-03T14:30:00"', BYTES)


@pytest.mark.parametrize("inner", [{"type": "integer"}, {"enum": [1]}, {"allOf": [{"$ref": "#/$defs/n"}]}])
def test_nullable_allows_null(scripted, inner):
    schema = {"items": inner | {"nullable": True}, "$defs": {"n": {"type": "integer"}}}
    assert scripted.wants("[null, 1]", constraint=JsonSchema(schema)).value == [None, 1]
    assert not reaches(JsonSchema(schema), '["a"]', BYTES)

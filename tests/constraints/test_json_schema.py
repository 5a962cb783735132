"""What JsonSchema reads, allows and refuses, without a model."""

import dataclasses
import datetime
import gc
import json
import pickle
import random
import uuid
import weakref
from decimal import Decimal
from typing import Literal

import pydantic
import pytest
from jsonschema import Draft202012Validator

from tests.constraints.drive import BYTES, GPT2, SMOL, reaches, setup_for, smallest_budget, tokenizer_of, wander
from unspool import InputError, JsonSchema, UnspoolError, UnspoolWarning
from unspool.constraints import from_fields, matcher
from unspool.constraints.guide import Guide
from unspool.constraints.schema import compiled
from unspool.constraints.schema.formats import FORMATS

DRAFT4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
A_IS_INTEGER = {"type": "object", "properties": {"a": {"type": "integer"}}}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}, "required": ["kids"]}


def values(constraint, model=BYTES, extras=(0, 1, 4, 40), seeds=2):
    least = smallest_budget(constraint, model)
    for seed, setup in enumerate(setup_for(model, least + extra) for extra in extras for _ in range(seeds)):
        yield constraint.parse_with(setup, wander(constraint, setup, seed)[0])


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": r"^\b[A-Z]{3}\b$"}, '"EUR"', '"EURO"'),
        ({"type": "string", "pattern": r"\bcat\b"}, '"a cat."', '"a cats"'),
        ({"type": "string", "pattern": r"^(?!.*\bcat\b)"}, '"a cats"', '"a cat."'),
        ({"anyOf": [{"type": "integer"}, {"type": "number"}], "ge": 1, "le": 5}, "4.5", "40"),
        ({"type": "integer", "gt": 2, "lt": 9, "multiple_of": 2, "maximum": 20}, "4", "2"),
        ({"prefixItems": [{"type": "string"}], "items": True, "unevaluatedItems": False}, '["a", 1]', "[1]"),
        ({"patternProperties": {"^a": {}}, "unevaluatedProperties": False}, '{"ab": 1}', '{"b": 1}'),
        (
            {
                "anyOf": [{"patternProperties": {"^a": {}}}],
                "unevaluatedProperties": False,
                "enum": [{"a": 1}, {"b": 1}],
            },
            '{"a": 1}',
            '{"b": 1}',
        ),
        ({"allOf": [{"unevaluatedItems": {"type": "null"}}], "unevaluatedItems": False}, "[null]", "[1]"),
        ({"type": "string", "format": "ipv6"}, '"::ffff:192.168.0.1"', '"::ffff:192.168.0.256"'),
        ({"type": "string", "format": "iri"}, '"http://é.example/日本"', '"http://é.example/ "'),
        ({"type": "string", "format": "date"}, '"2024-02-29"', '"2023-02-29"'),
        ({"type": "string", "format": "date"}, '"2000-02-29"', '"1900-02-29"'),
        ({"type": "object", "minProperties": 2}, '{"a": 1, "b": 2}', '{"a": 1, "a": 2}'),
        (A_IS_INTEGER, '{"a": 1, "b": "x"}', '{"a": 1, "\\u0061": "x"}'),
        ({"type": "number", "exclusiveMaximum": 1}, "0.999999999999", "0.99999999999999999999"),
        ({"uniqueItems": True, "x-guidance": {"lenient": True}}, "[1, 2]", "[1, 1]"),
        ({"uniqueItems": True}, "[1, true]", "[1, 1.0]"),
        ({"uniqueItems": True}, '[{"a": 1}, {"a": 12}]', '[{"a": 1, "b": 2}, {"b": 2, "a": 1}]'),
        ({"type": "number"}, "1e300", "1e999"),
        ({"type": "integer", "maximum": 2**63 - 1}, "9223372036854775807", "9223372036854775808"),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 1e-7}, "0.00000005", "0.0000002"),
        ({**DRAFT4, "minimum": 1, "exclusiveMinimum": True}, "2", "1"),
        ({**DRAFT4, "items": [{"const": 1}], "additionalItems": False}, "[1]", "[2]"),
        ({"type": "string", "maxLength": 2}, '"🦉\\n"', '"🦉🦉🦉"'),
        ({"type": "string", "pattern": r"^\p{Lu}\W$"}, '"É!"', '"Éé"'),
        ({"const": 'a/"\\\x7f\x01é'}, '"a/\\"\\\\\\u007f\\u0001é"', '"a"'),
        (TREE, '{"kids": [{"kids": []}]}', '{"kids": [{}]}'),
        ({"$id": "urn:x#", "$ref": "#n", "$defs": {"n": {"$anchor": "n", "type": "null"}}}, "null", "1"),
    ],
)
def test_only_valid_text_is_reached_or_parsed(schema, good, bad):
    constraint = JsonSchema(schema)
    assert reaches(constraint, good, BYTES)
    assert constraint.parse_with(setup_for(BYTES), list(good.encode())) == json.loads(good)
    assert not reaches(constraint, bad, BYTES)
    with pytest.raises(UnspoolError, match="the output does not"):
        constraint.parse_with(setup_for(BYTES), list(bad.encode()))


@pytest.mark.slow
def test_no_host_name_claims_to_be_punycode():
    constraint = JsonSchema({"type": "string", "format": "hostname"})
    assert reaches(constraint, '"abc--d.example"', BYTES)
    assert not any(reaches(constraint, text, BYTES) for text in ('"xn--x"', '"a.XN--x"'))


def test_text_on_which_regex_dialects_differ_is_left_out():
    constraint = JsonSchema({"type": "string", "not": {"pattern": r"^\w$"}})
    assert [reaches(constraint, text, BYTES) for text in ('"ab"', '"a"', '"é"', '"a\\n"')] == [
        True,
        False,
        False,
        False,
    ]


@pytest.mark.sweep
@pytest.mark.parametrize("name", FORMATS)
def test_formats_pass_the_validators(name):
    others = {"ipvanyaddress": pydantic.IPvAnyAddress, **{f"uuid{n}": getattr(pydantic, f"UUID{n}") for n in "1345678"}}
    for value in values(JsonSchema({"type": "string", "format": name}), extras=(0, 9, 60)):
        if name in others:
            pydantic.TypeAdapter(others[name]).validate_python(value)
        else:
            Draft202012Validator.FORMAT_CHECKER.check(value, name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("date-time", "2024-12-31T23:59:59.25+01:00"),
        ("duration", "P1Y2M3DT4H"),
        ("email", "a.b+c@mail-1.example.org"),
        ("ipv6", "2001:db8::1"),
        ("uri", "https://u@example.org:80/a%20b?c=d#e"),
        ("uri-reference", "../a#b"),
        ("regex", "^[a-z]+$"),
    ],
)
def test_ordinary_formatted_values_are_reachable(name, text):
    assert reaches(JsonSchema({"format": name}), json.dumps(text), BYTES)


@pytest.mark.parametrize("model", [GPT2, SMOL])
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "uniqueItems": True, "minItems": 3, "items": {**A_IS_INTEGER, "required": ["a"]}},
        {"type": "array", "uniqueItems": True, "minItems": 4, "items": {"type": "string", "maxLength": 1}},
        {"type": "object", "minProperties": 3, "propertyNames": {"pattern": "^[ab]{1,2}$"}},
        {"type": "number", "minimum": -1000.5, "exclusiveMaximum": -999, "multipleOf": 0.25},
        {"type": "string", "minLength": 30, "maxLength": 32, "pattern": "é.*🦉$"},
        {"type": "string", "oneOf": [{"pattern": word} for word in ("customer", "maker", "operator", "admin")]},
        TREE,
    ],
)
def test_hard_endings_are_found_at_every_budget(schema, model):
    assert all(map(Draft202012Validator(schema).is_valid, values(JsonSchema(schema), model, seeds=1)))


@pytest.mark.download
def test_conditions_that_exhaust_the_lexer_are_still_enforced(monkeypatch):
    from llguidance import LLParserLimits

    monkeypatch.setattr(matcher, "_limits", lambda: LLParserLimits(step_lexer_fuel=20_000, verbose_errors=False))
    schema = {"type": "string", "format": "email", "pattern": "a.{3}b", "minLength": 12, "maxLength": 40}
    constraint, setup = JsonSchema(schema), setup_for(GPT2, 20)
    tokens, guide = wander(constraint, setup, 0)
    assert guide.state._key[0] == constraint._compiled.simple_lark != constraint._compiled.lark
    assert Draft202012Validator(schema).is_valid(constraint.parse_with(setup, tokens))


def test_an_ending_exists_after_every_byte_of_a_valid_value():
    text = json.dumps({"é\n": ['🦉\x01"', -1.5e-7, [], {"": None}], "b": True}, ensure_ascii=False)
    constraint = JsonSchema(True)
    guide = Guide(constraint, setup_for(BYTES))
    for count, byte in enumerate(text.encode(), 1):
        assert guide.try_advance(byte)
        json.loads(text.encode()[:count] + bytes(guide.state.finish()))


def test_the_smallest_budget_is_that_of_the_shortest_value():
    schema = {"required": ["a", "b"], "type": "object", "properties": {"a": {"enum": ["long", "x"]}, "b": TREE}}
    schema["properties"]["b"] = {"type": "array", "minItems": 2, "items": {"type": "integer", "minimum": 10}}
    assert smallest_budget(JsonSchema(schema), BYTES) == len('{"a":"x","b":[10,10]}')


def test_values_nest_only_as_deep_as_they_can_be_validated():
    constraint = JsonSchema({"anyOf": [{"type": "null"}, {"type": "array", "items": {"allOf": [{"$ref": "#"}]}}]})
    assert constraint.parse_with(setup_for(BYTES), list(b"[" * 64 + b"]" * 64))
    assert [reaches(constraint, "[" * depth + "]" * depth, BYTES) for depth in (64, 65)] == [True, False]


def test_whitespace_is_fixed_or_bounded():
    schema = {"type": "object", "properties": {"a": {"type": "array", "items": {"type": "integer", "minimum": 1}}}}
    value = {"a": [1, 2]}
    texts = [
        json.dumps(value),
        json.dumps(value, separators=(",", ":")),
        json.dumps(value, indent=2),
        json.dumps(value, indent=3),
    ]
    assert [reaches(JsonSchema(schema, False), text, BYTES) for text in texts] == [True, False, False, False]
    assert all(reaches(JsonSchema(schema), text, BYTES) for text in texts)
    assert [reaches(JsonSchema(schema, whitespace=5), text, BYTES) for text in texts] == [True, True, True, False]
    assert all(map(Draft202012Validator(schema).is_valid, values(JsonSchema(schema, whitespace=True))))
    with pytest.raises(InputError, match="whitespace must be"):
        JsonSchema(schema, whitespace=-1)


@pytest.mark.download
def test_the_name_of_a_control_token_is_plain_text():
    constraint, setup = JsonSchema({"const": "<|im_end|>"}), setup_for(SMOL)
    tokens, _ = wander(constraint, setup, 0)
    assert constraint.parse_with(setup, tokens) == "<|im_end|>"
    assert tokenizer_of(SMOL).special_ids.isdisjoint(tokens)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    born: datetime.date


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    chip: uuid.UUID


class Owner(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    tags: set[int]
    place: tuple[float, str]
    fee: Decimal
    friend: "Owner | None" = None


@dataclasses.dataclass
class Point:
    x: int


def test_pydantic_types_give_instances():
    constraint = pickle.loads(pickle.dumps(JsonSchema(Owner)))
    assert all(isinstance(value, Owner) for value in values(constraint))
    assert JsonSchema(list[Point]).parse_with(setup_for(BYTES), list(b'[{"x": 1}]')) == [Point(1)]
    assert not reaches(JsonSchema(Point), '{"x": 1, "y": 2}', BYTES)


def test_a_validator_that_the_schema_cannot_express_gives_an_error():
    class Even(pydantic.BaseModel):
        n: int

        @pydantic.field_validator("n")
        @classmethod
        def check(cls, n):
            assert n % 2 == 0, "n is odd"
            return n

    with pytest.raises(UnspoolError, match="n is odd"):
        JsonSchema(Even).parse_with(setup_for(BYTES), list(b'{"n": 1}'))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    path = tmp_path / "schema.json"
    path.write_text('{\r\n "const": "é"\r\n}\r\n', encoding=encoding)
    assert JsonSchema(path).schema == JsonSchema(str(path)).schema == {"const": "é"}


def test_fields_are_data_and_never_paths(tmp_path):
    (path := tmp_path / "schema.json").write_text("{}")
    for field, text in ("schema", str(path)), ("schema", json.dumps(str(path))), ("grammar", str(path)):
        with pytest.raises(InputError, match=r"not JSON|must be a JSON object|neither a Lark"):
            from_fields(**{field: text})
    assert from_fields() is None
    assert from_fields(schema=' {"type": "null"}').schema == {"type": "null"}
    with pytest.raises(InputError, match="not regex and choice"):
        from_fields(regex="a", choice=["a"])


def test_the_caller_may_change_the_dict_afterwards():
    schema = {"enum": [1]}
    constraint = JsonSchema(schema)
    schema["enum"][0] = 2
    assert (set(values(constraint)), set(values(JsonSchema(schema)))) == ({1}, {2})


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"contains": {"const": 1}}, "'contains' at #: "),
        ({"contains": {"const": 1}, "minContains": 0, "unevaluatedItems": False}, "'unevaluatedItems' at #"),
        ({"type": "string", "ge": "2020-01-01"}, "'ge' at #: a request fails"),
        ({"properties": {"a": {"format": "sha1"}}}, "'format' at #/properties/a: 'sha1' is no standard format"),
    ],
)
def test_what_is_not_exact_is_reported_every_time(schema, message):
    for _ in range(2):
        with pytest.warns(UnspoolWarning, match=message):
            JsonSchema(schema)


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"type": "array", "minItems": 1, "items": schema}
    return schema


def doubling(keyword):
    """A few hundred bytes that stand for 2**30 subschemas."""
    twice = {
        "allOf": lambda ref: {"allOf": [ref, dict(ref)]},
        "items": lambda ref: {"type": "array", "minItems": 2, "items": ref},
    }[keyword]
    return {
        "$ref": "#/$defs/0",
        "$defs": {str(n): twice({"$ref": f"#/$defs/{n + 1}"}) for n in range(30)} | {"30": {"const": 1}},
    }


def shared():
    schema = {}
    for _ in range(40):
        schema = {"anyOf": [schema, schema]}
    return schema


def puzzle():
    rng = random.Random(0)
    return {
        "type": "object",
        "allOf": [{"oneOf": [{"required": [f"k{rng.randrange(40)}"]} for _ in range(3)]} for _ in range(60)],
    }


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"items": {"$ref": "https://schemas.invalid/a.json"}}, r"'\$ref' at #/items: .* never fetched"),
        ({"$ref": "other.json"}, "never fetched"),
        ({"$ref": "#/$defs/gone"}, "is not in the schema"),
        ({"$ref": "#"}, "refers to itself"),
        ({"properties": {"a": {"pattern": r"(a)\1"}}}, "'pattern' at #/properties/a: .*backreference"),
        ({"items": {"$dynamicRef": "#a"}}, r"'\$dynamicRef' at #/items"),
        ({"type": "text"}, "'type' at #: it must be"),
        ({"minLength": "3"}, "'minLength' at #: it must be a whole number"),
        ({"properties": {"a": "string"}}, "#/properties/a must be an object or a boolean"),
        ({"properties": {"a": {"required": True}}}, "'required' at #/properties/a"),
        (
            {**A_IS_INTEGER, "required": ["a"], "properties": {"a": {"type": "integer", "minimum": 2, "maximum": 1}}},
            "allows at #/properties/a",
        ),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "found no value"),
        ({"type": "array", "items": {"enum": [1, 2]}, "minItems": 3, "uniqueItems": True}, "uniqueItems"),
        (False, "found no value"),
        ({"type": "string", "pattern": "a$b"}, "found no value"),
        ({"const": float("nan")}, "not JSON"),
        ({"const": {1, 2}}, "not JSON"),
        ([{"type": "null"}], "must be a dict"),
        ("missing.json", "cannot read the schema file missing.json"),
        (nested(5000), "limit of 128 levels"),
        ("{" + '"not": {' * 5000, "limit of 128 levels"),
        ({"description": "x" * 3_000_000}, "limit of 2,000,000 bytes"),
        (shared(), "limit of 2,000,000 bytes"),
        (doubling("items"), "limit of 20,000 bytes"),
        ({"type": "array", "minItems": 10**9}, "limit of 20,000 bytes"),
        ({"type": "object", "minProperties": 10**9}, "limit of 128 members"),
        ({"type": "string", "minLength": 10**9}, "limit of 20,000 bytes"),
        (puzzle(), "limit of [0-9,]+ steps"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_refusals_name_the_cause(schema, message):
    with pytest.raises(InputError, match=message):
        JsonSchema(schema)


def test_shared_references_and_backtracking_patterns_validate_in_linear_time():
    assert set(values(JsonSchema(doubling("allOf")))) == {1}
    text = json.dumps("a" * 200 + "b")
    assert JsonSchema({"pattern": "^((a+)+c|a*b)$"}).parse_with(setup_for(BYTES), list(text.encode())) == text[1:-1]


@pytest.mark.download
def test_the_grammar_does_not_grow_with_length_bounds():
    def bounded(items, length):
        return JsonSchema({"type": "array", "maxItems": items, "items": {"type": "string", "maxLength": length}})

    assert len(bounded(12_000, 15_000)._compiled.lark) < len(bounded(12, 150)._compiled.lark) + 20
    assert reaches(bounded(12, 150), json.dumps(["ab " * 50] * 12), GPT2)
    assert not reaches(bounded(12, 150), json.dumps(["a"] * 13), GPT2)
    assert not reaches(bounded(12, 150), json.dumps(["ab " * 50 + "c"]), GPT2)


@pytest.mark.sweep
@pytest.mark.parametrize("name", FORMATS)
def test_formats_are_checked_without_the_optional_packages(name, monkeypatch):
    good = next(values(JsonSchema({"type": "string", "format": name})))
    monkeypatch.setattr(Draft202012Validator.FORMAT_CHECKER, "checkers", {})
    listed = JsonSchema({"format": name, "enum": [good, "(~ ~"]})
    assert [reaches(listed, json.dumps(text), BYTES) for text in (good, "(~ ~")] == [True, False]
    with pytest.raises(UnspoolError, match="keyword 'format'"):
        JsonSchema({"format": name}).parse_with(setup_for(BYTES), list(b'"(~ ~"'))


@pytest.mark.parametrize(
    "schema", [{"age": "integer"}, {"age": {"type": "integer"}}, {"type": "object", "age": "integer"}]
)
def test_something_that_only_looks_like_a_schema_is_refused(schema):
    with pytest.raises(InputError, match="'age' is no keyword"):
        JsonSchema(schema)


def test_openais_wrappers_are_opened():
    named = {"name": "person", "strict": True, "schema": A_IS_INTEGER}
    for wrapper in named, {"type": "json_schema", "json_schema": named}, {"type": "json_schema", **named}:
        assert JsonSchema(wrapper).schema == A_IS_INTEGER


@pytest.mark.parametrize("schema", [{}, {"title": "t", "definitions": {}}, {"readOnly": True}, {"properties": []}])
def test_a_schema_may_allow_anything(schema):
    assert reaches(JsonSchema(schema), '{"a": [1]}', BYTES)


@pytest.mark.slow
def test_many_small_schemas_are_compiled_once(monkeypatch):
    schemas = [{"type": "object", "properties": {f"tool {number}": {"type": "boolean"}}} for number in range(300)]
    for schema in schemas:
        JsonSchema(schema)
    monkeypatch.setattr(compiled, "read", lambda *arguments: pytest.fail("a schema was compiled again"))
    for schema in schemas:
        JsonSchema(schema)


def test_few_large_schemas_are_kept():
    schemas = [{"type": "null", "title": f"{number:700000}"} for number in range(40)]
    kept = [weakref.ref(JsonSchema(schema)._compiled) for schema in schemas]
    gc.collect()
    assert [each() is not None for each in kept] == [False] * 8 + [True] * 32


def test_changing_a_schema_afterwards_changes_no_constraint():
    schema = {"enum": [["kept"]], "description": "As it was."}
    first = JsonSchema(schema)
    schema["enum"][0][0], schema["description"] = "lost", "Changed."
    for constraint in first, JsonSchema({"enum": [["kept"]], "description": "As it was."}):
        assert constraint.descriptions == ("As it was.",)
        assert constraint.parse_with(setup_for(BYTES), list(b'["kept"]')) == ["kept"]

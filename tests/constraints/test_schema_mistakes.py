"""A schema with a misspelt or misplaced key enforces what its author meant, or is refused. Other keys stay harmless."""

import json
import warnings

import pytest
from jsonschema import Draft202012Validator

from benchmarks.random_constraints import SCALARS
from benchmarks.schemas import read_rows
from tests.constraints.drive import BYTES, reaches, setup_for
from unspool import Grammar, InputError, JsonSchema, UnspoolError, UnspoolWarning
from unspool.constraints.schema.effort import Effort
from unspool.constraints.schema.reader import read

INTEGER = {"type": "integer"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "integer", "mininum": 0}, 0, -1),
        ({"type": "string", "maxLenght": 2}, "ab", "abc"),
        ({"type": "string", "max_length": 2}, "ab", "abc"),
        ({"tpye": "string"}, "a", 1),
        ({"description": "An address.", "type:": "string"}, "a", 1),
        ({"type": "array", "item": INTEGER, "MinItems": 1}, [1], ["a"]),
        ({"properties": {"a": INTEGER}, "requird": ["a"]}, {"a": 1}, {}),
        ({"properties": {"a": INTEGER}, "additional_properties": False}, {"a": 1}, {"b": 1}),
        ({"any_of": [INTEGER, {"type": "null"}]}, None, "a"),
        ({"type": "string", "format": "emial"}, "a@b.org", "nobody"),
        ({"type": "string", "fromat": "E-Mail"}, "a@b.org", "nobody"),
        ({"type": "string", "format": "url"}, "https://example.org/a", "a page"),
        ({"type": "string", "format": "url"}, "https://example.org/Köln", "Köln"),
        ({"type": "object", "example": INTEGER, "required": ["example"]}, {"example": 1}, {"example": "a"}),
        ({"type": "string", "format": "UUID"}, "6ba7b811-9dad-11d1-80b4-00c04fd430c8", "7"),
        ({"type": "string", "format": "datetime"}, "2024-05-03 14:30", "tomorrow"),
        ({"type": "string", "format": "date_time"}, "2024-05-03T14:30:00Z", "2024-05-03"),
        ({"type": "object", "age": INTEGER}, {"age": 1}, {"age": "a"}),
        ({"age": "integer", "town": {"enum": ["Oslo"]}}, {"age": 1, "town": "Oslo"}, {"age": 1, "town": "Rome"}),
        ({"type": "object", "item": INTEGER, "id": INTEGER}, {"item": 1, "id": 2}, {"item": "a"}),
        ({"properties": {"a": INTEGER}, "b": INTEGER, "required": ["a", "b"]}, {"a": 1, "b": 2}, {"a": 1, "b": "x"}),
    ],
)
def test_a_mistake_is_read_as_it_was_meant(schema, good, bad):
    whole = {"type": "array", "items": schema}
    with pytest.warns(UnspoolWarning, match="at #/items: .* read as"):
        constraint = JsonSchema(whole)
    assert reaches(constraint, json.dumps([good]), BYTES) and Draft202012Validator(whole).is_valid([good])
    assert not reaches(constraint, json.dumps([bad]), BYTES)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "object", "propertis": {"a": INTEGER}}, "'propertis' at #: .* write 'properties'"),
        ({"items": {"type": "string", "x_quote": True}}, "write 'x-quote'"),
        ({"items": {"type": "object", "a": INTEGER, "additionalProperties": False}}, "'a' is no keyword .* at #/items"),
        ({"type": "object", "nullable": True, "a": INTEGER}, "'a' is no keyword"),
    ],
)
def test_a_mistake_that_cannot_be_read_safely_is_refused(schema, message):
    with pytest.raises(InputError, match=message):
        JsonSchema(schema)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string", "_format": "date", "axPattern": "^a$", "readonly": True, "x-pattern": "^a$"}, "b"),
        ({"type": "array", "_uniqueItems": True, "patterns": ["a"], "types": ["list"], "cost": 3}, [1, 1]),
        ({"type": "object", "multiple": False, "propertyName": "a", "pbj": {"type": "message"}}, {"pbj": 1}),
        ({"type": "object", "additionalProperties": INTEGER, "pbj": {"type": "string"}}, {"pbj": 1}),
        ({"properties": {"a": INTEGER}, "Other": {"type": "string"}}, {"Other": 1}),
        ({"type": "string", "x-quota": True, "x-quotes": ["a"], "Properties": "none", "patterns": "*.txt"}, "b"),
        ({"type": "object", "requires": ["numpy"], "allow": [False], "formal": "Sie"}, {}),
        ({"type": "object", "example": {"type": "string"}, "externalDocs": {"description": "More."}}, {"example": 1}),
        ({"type": "object", "form": {"description": "A pet.", "required": True}}, {"form": 1}),
    ],
)
def test_the_keys_of_other_tools_are_ignored_in_silence(schema, value):
    with warnings.catch_warnings(action="error"):
        assert reaches(JsonSchema({"items": schema}), json.dumps([value]), BYTES)


@pytest.mark.parametrize(
    "schema",
    [
        *({"format": name} for name in ("data", "uid", "uuid2", "duration-ms", "regexp", "partial-date", "emails")),
        {"format": "datetime", "pattern": "^soon"},
    ],
)
def test_other_formats_are_not_guessed_at(schema):
    with pytest.warns(UnspoolWarning, match="any string passes"):
        assert reaches(JsonSchema(schema), '"soon ("', BYTES)


@pytest.mark.parametrize("keyword", ["oneOf", "not"])
def test_under_a_negation_the_output_also_passes_the_schema_as_it_is_written(keyword):
    options = [{"type": "integer", "mininum": 2}, {"maximum": 1}]
    schema = {keyword: options if keyword == "oneOf" else options[0]}
    with pytest.warns(UnspoolWarning, match="read as"):
        constraint = JsonSchema(schema)
    reached = [value for value in SCALARS if reaches(constraint, json.dumps(value), BYTES)]
    assert reached and all(map(Draft202012Validator(schema).is_valid, reached))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"additional_properties": INTEGER, "unevaluatedProperties": False}, {}, {"a": 1}),
        ({"type": "array", "item": INTEGER, "unevaluatedItems": False}, [], [1]),
        ({"type": "array", "contains": INTEGER, "min_contains": 0}, [1], []),
    ],
)
def test_a_correction_allows_nothing_that_the_written_schema_rejects(schema, good, bad):
    with pytest.warns(UnspoolWarning, match="read as"):
        constraint = JsonSchema(schema)
    for value, is_valid in (good, True), (bad, False):
        assert reaches(constraint, json.dumps(value), BYTES) == Draft202012Validator(schema).is_valid(value) == is_valid


def test_a_mistake_in_a_json_block_is_named_before_it_can_fail_a_request():
    with pytest.warns(UnspoolWarning, match="%json block, 'maxLenght' .* read as 'maxLength'"):
        grammar = Grammar('start: %json {"type": "string", "maxLenght": 2}')
    with pytest.raises(UnspoolError, match="does not validate"):
        grammar.parse_with(setup_for(BYTES), list(b'"abc"'))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "format": "date", "ge": "2030-01-01"}, "2030-01-01", "2029-12-31"),
        ({"format": "date-time", "lt": "2030-01-01T00:00:00Z"}, "2030-01-01T00:30:00+01:00", "2030-01-01T00:00:00Z"),
        ({"type": "string", "gt": "b"}, "c", "b"),
    ],
)
def test_a_bound_that_is_text_is_checked_on_the_finished_value(schema, good, bad):
    with pytest.warns(UnspoolWarning, match="a request fails"):
        constraint = JsonSchema(schema)
    assert constraint.parse_with(setup_for(BYTES), list(json.dumps(good).encode())) == good
    with pytest.raises(UnspoolError, match="does not keep the bound"):
        constraint.parse_with(setup_for(BYTES), list(json.dumps(bad).encode()))


def test_a_number_that_is_written_as_text_is_a_bound():
    constraint = JsonSchema({"type": "number", "ge": "1.5"})
    assert [reaches(constraint, text, BYTES) for text in ("1.5", "1.4")] == [True, False]


@pytest.mark.slow
def test_no_real_tool_or_schema_is_refused_for_a_mistake(data_folder):
    schemas = [row["schema"] for row in read_rows(data_folder / "schemas" / "real-world.jsonl")]
    rows = read_rows(data_folder / "tools" / "bfcl.jsonl")
    refusals = []
    for schema in schemas + [tool["function"]["parameters"] for row in rows for tool in row["tools"]]:
        try:
            read(schema, Effort())
        except InputError as error:
            refusals.append(str(error))
    assert [text for text in refusals if "no keyword" in text or "no such keyword" in text] == []

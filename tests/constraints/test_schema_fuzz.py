"""Random schemas against the jsonschema package: nothing invalid gets through, and nothing valid is lost in silence."""

import itertools
import json
import os
import random
import warnings

import pytest
from jsonschema import Draft202012Validator

from tests.constraints.drive import BYTES, reaches, setup_for, smallest_budget, wander
from unspool import InputError, JsonSchema

ROUNDS = int(os.environ.get("UNSPOOL_FUZZ_ROUNDS", "1"))
SCALARS = [None, True, False, 0, 1, 2, 3, 6, -4, 10, 0.5, 2.5, -1.5, "", "a", "b", "ab", "ba", "abc", "7", 'é"', "a\n"]
FEW = [None, 1, 2, "a", "b"]
VALUES = [
    *SCALARS,
    *([value] for value in SCALARS),
    *(list(items) for size in (0, 2) for items in itertools.product(FEW, repeat=size)),
    [1, 2, 1],
    ["a", 1, None],
    [[1], [1]],
    [{"a": 1}, {"a": 2}],
    {},
    *({key: value} for key in "abc" for value in [*FEW, [], {}, {"a": 1}]),
    *({"a": a, "b": b} for a in FEW for b in FEW),
    {"a": 1, "b": 2, "c": "a"},
]


def random_schema(rng, depth):
    def sub():
        return random_schema(rng, depth - 1)

    def several():
        return [sub() for _ in range(rng.randint(2, 3))]

    plain = {
        "type": lambda: rng.sample(
            ["object", "array", "string", "integer", "number", "null", "boolean"], rng.randint(1, 2)
        ),
        "enum": lambda: rng.sample(VALUES, 3) + rng.sample(SCALARS, 2),
        "const": lambda: rng.choice(FEW),
        "pattern": lambda: rng.choice(["a", "^a", "b$", r"^\d+$", "^(ab|ba)$", "[^a]"]),
        "multipleOf": lambda: rng.choice([2, 3, 0.5]),
        "required": lambda: rng.sample("abc", rng.randint(1, 2)),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {rng.choice("ab"): [rng.choice("bc")]},
    }
    for name in "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum":
        plain[name] = lambda: rng.choice([-2, 0, 1, 2.5, 6])
    for end, what in itertools.product(["min", "max"], ["Length", "Items", "Properties"]):
        plain[end + what] = lambda: rng.randint(0, 3)
    nested = dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], several)
    nested |= dict.fromkeys(["not", "items", "additionalProperties", "contains", "propertyNames", "if"], sub)
    nested["properties"] = lambda: {key: sub() for key in rng.sample("abc", rng.randint(1, 2))}
    nested["patternProperties"] = lambda: {key: sub() for key in rng.sample(["^a", "b", "^[a-c]$"], rng.randint(1, 2))}
    nested["unevaluatedProperties"] = lambda: False
    if rng.random() < 0.06:
        return rng.random() < 0.5
    schema = {}
    for _ in range(rng.randint(1, 3)):
        makers = nested if depth and rng.random() < 0.6 else plain
        name = "type" if makers is plain and rng.random() < 0.3 else rng.choice(list(makers))
        schema[name] = makers[name]()
    return schema | ({"then": sub(), "else": sub()} if "if" in schema else {})


def spellings(value):
    """Keys have one order, which the schema decides."""
    orders = itertools.permutations(value.items()) if isinstance(value, dict) else None
    return [json.dumps(form, ensure_ascii=False) for form in (map(dict, orders) if orders else [value])]


@pytest.mark.parametrize("seed", range(4 * ROUNDS))
def test_agrees_with_jsonschema(seed):
    rng = random.Random(seed)
    for _ in range(25):
        schema = random_schema(rng, rng.randint(1, 3))
        is_valid = Draft202012Validator(schema).is_valid
        try:
            with warnings.catch_warnings(record=True, action="always") as narrowed:
                constraint = JsonSchema(schema)
        except InputError as error:
            assert "found no value" in str(error), schema
            assert "offered" in str(error) or "together" in str(error) or not any(map(is_valid, VALUES)), schema
            continue
        for value in rng.sample(VALUES, 40):
            reached = any(reaches(constraint, text, BYTES) for text in spellings(value))
            assert reached == is_valid(value) or (narrowed and not reached), (schema, value)
        least = smallest_budget(constraint, BYTES)
        for extra in 0, 3, 30:
            setup = setup_for(BYTES, least + extra)
            tokens, _ = wander(constraint, setup, extra)
            assert is_valid(constraint.parse_with(setup, tokens)), (schema, bytes(tokens))

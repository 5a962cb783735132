"""Random schemas against the jsonschema package: nothing invalid gets through, and nothing valid is lost in silence."""

import itertools
import json
import os
import random
import warnings

import pytest
from jsonschema import Draft202012Validator

from benchmarks.random_constraints import VALUES, random_schema
from tests.constraints.drive import BYTES, reaches, setup_for, smallest_budget, wander
from unspool import InputError, JsonSchema

ROUNDS = int(os.environ.get("UNSPOOL_FUZZ_ROUNDS", "1"))


def spellings(value):
    """Keys have one order, which the schema decides."""
    orders = itertools.permutations(value.items()) if isinstance(value, dict) else None
    return [json.dumps(form, ensure_ascii=False) for form in (map(dict, orders) if orders else [value])]


@pytest.mark.slow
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

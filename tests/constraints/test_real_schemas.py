"""A slice of the real schemas; benchmarks/schemas.py runs them all."""

from collections import Counter

import pytest

from benchmarks import schemas
from tests.constraints.drive import SMOL, tokenizer_of


@pytest.mark.download
def test_real_schemas_give_valid_outputs_and_reach_no_invalid_sample(data_folder):
    rows = schemas.read_rows(data_folder / "schemas" / "real-world.jsonl")[::12]
    tokenizer, tally, problems = tokenizer_of(SMOL), Counter(), []
    accepted = list(schemas.accept(rows, tokenizer, tally, problems.append))
    for case in accepted:
        schemas.check_samples(*case, tokenizer, tally, problems.append)
    with schemas.random_engine(tokenizer) as engine:
        schemas.check_outputs(engine, accepted, [0, 30], "x", tally, problems.append)
    assert tally["accepted"] >= 0.93 * len(rows), problems
    assert tally["valid outputs"] == 2 * len(accepted), problems
    assert tally["invalid reached"] == 0 < tally["invalid"], problems
    assert tally["valid reached"] >= 0.95 * tally["valid"], problems
    assert tally["budget within sample"] >= 0.95 * tally["with a valid sample"]

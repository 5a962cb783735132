"""The compiled sampler, against sorts in float64."""

import numpy as np
import pytest
from scipy.stats import chisquare

import unspool
from tests.support.models import ToyBackend
from tests.support.reference import truncated
from unspool import _choose
from unspool.backends.protocol import NOT_FINITE, NOTHING_LEFT, RowOps, Sampling

OPS = RowOps()
SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.6, "top_k": 7},
    {"temperature": 1.3, "top_p": 0.7},
    {"temperature": 1.0, "min_p": 0.1},
    {"temperature": 2.0, "top_k": 200, "top_p": 0.8, "min_p": 0.05},
]


def assert_fits(tokens, probabilities):
    counts = np.bincount(tokens, minlength=len(probabilities))
    assert not counts[probabilities == 0].any()
    expected = probabilities * len(tokens)
    rare = expected < 5
    pooled = [np.append(each[~rare], [each[rare].sum()] * int(expected[rare].any())) for each in (counts, expected)]
    assert chisquare(*pooled).pvalue > 1e-3


def row_of(*values):
    return np.array(values, dtype=np.float32)


@pytest.mark.sweep
@pytest.mark.parametrize("settings", SETTINGS)
def test_draws_follow_the_truncated_distribution(settings):
    generator = np.random.default_rng(0)
    row = generator.normal(0, 2, 1000).astype(np.float32)
    row[::7] = -np.inf
    keys = generator.integers(2**64, size=30_000, dtype=np.uint64).tolist()
    assert_fits([OPS.draw(row, Sampling(**settings), key) for key in keys], truncated(row, **settings))


@pytest.mark.slow
@pytest.mark.parametrize("settings", SETTINGS[::2])
def test_the_engine_samples_it_across_seeds_candidates_and_positions(settings):
    backend = ToyBackend(30)
    row = backend.logits([1])
    backend.logits = lambda tokens, context=None: row
    with unspool.load(backend) as engine:
        results = engine.generate_batch(
            [unspool.Request([1], seed=s) for s in range(20)], n=15, max_tokens=15, **settings
        )
    assert_fits([t for r in results for c in r.candidates for t in c.tokens], truncated(row, **settings))


def test_the_fit_notices_a_wrong_temperature():
    row = np.random.default_rng(0).normal(0, 2, 50).astype(np.float32)
    with pytest.raises(AssertionError):
        assert_fits([OPS.draw(row, Sampling(1.1), key * 7919) for key in range(30_000)], truncated(row, 1.0))


def drawn(row, **settings):
    return {OPS.draw(row, Sampling(**settings), key) for key in range(300)}


def test_ties_go_to_the_lowest_id():
    row = row_of(0, 3, 3, 3, 3)
    assert drawn(row) == drawn(row, temperature=1, top_p=0) == drawn(row, temperature=1e-40) == {1}
    assert drawn(row, temperature=1, top_k=2) == drawn(row, temperature=1, top_p=0.4) == {1, 2}
    assert OPS.top(row, 3) == ([1, 2, 3], [3, 3, 3])


def test_top_p_keeps_the_smallest_set_that_reaches_it():
    assert drawn(row_of(0, 0, 0, 0), temperature=1, top_p=0.5) == {0, 1}
    assert drawn(row_of(0, 0, 0, 0), temperature=1, top_p=0.51) == {0, 1, 2}


@pytest.mark.parametrize("size", [1, 31, 256, 257, 5000])
def test_top_normaliser_and_mask_at_any_size(size):
    generator = np.random.default_rng(size)
    row = generator.normal(0, 8, size).astype(np.float32)
    assert OPS.top(row, 40)[0] == np.argsort(-row, kind="stable")[:40].tolist()
    assert OPS.log_normaliser(row) == pytest.approx(np.logaddexp.reduce(row.astype(float)), abs=1e-5)
    mask = generator.random(-(-size // 32) * 32) < 0.5
    expected = np.where(mask[:size], row, -np.inf)
    OPS.keep(row, np.packbits(mask, bitorder="little").view(np.uint32))
    np.testing.assert_array_equal(row, expected)


@pytest.mark.parametrize("temperature", [0, 1e-20, 1, 1e6])
def test_extreme_rows(temperature):
    sampling = Sampling(temperature, 2, 0.9, 0.1)
    assert OPS.draw(row_of(1, np.nan), sampling, 0) == OPS.draw(row_of(np.inf, 1), sampling, 0) == NOT_FINITE
    assert OPS.draw(row_of(-np.inf), sampling, 0) == OPS.draw(row_of(), sampling, 0) == NOTHING_LEFT
    assert OPS.draw(row_of(-3e38, -np.inf, 3e38), sampling, 0) == 2


def test_no_argument_crashes_the_compiled_code():
    row = row_of(*range(40))
    for value in (np.nan, -1.0, np.inf):
        assert 0 <= _choose.draw(row, value, -5, value, value, 0) < 40
        assert 0 <= _choose.draw(row, 1.0, 2**62, value, value, 0) < 40
    assert _choose.top(row, -1) == _choose.top(row_of(np.nan), 2**62) == ([], [])
    with pytest.raises(ValueError, match="one bit a column"):
        _choose.keep(row, np.zeros(1, np.uint32))
    with pytest.raises(TypeError):
        _choose.keep(row[::2], np.zeros(1, np.uint32))

"""AVX2 adds products in 16 bits, so codes must keep to limits that ordinary weights and inputs seldom come near."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.backends.native.checkpoints import with_head
from unspool import _native

ROWS = 512
HADAMARD = np.array([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)], np.float32)


def worst_rows():
    """Rows that, once rotated, repeat a short pattern: flat ones strain a strand, and sparse ones a pair."""
    generator = np.random.RandomState(0)
    patterns = []
    for _ in range(ROWS):
        period = generator.choice([1, 2, 4, 16, 16, 16])
        levels = generator.choice([1, 1, 1, -1, 0.7, 0.5, 0.34, 0.2], period)
        levels[generator.randint(1, period + 1) :] = 0
        patterns.append(np.tile(levels, 64 // period) * generator.choice([1, -1]))
    return (np.array(patterns) @ HADAMARD).astype(np.float32)


@pytest.mark.sweep
@pytest.mark.parametrize("size", [1, 1e-25, 1e25])
@pytest.mark.parametrize(("format", "most"), [("int8", 0.02), ("int6", 0.05), ("int4", 0.15)])
def test_the_worst_weights_times_the_worst_inputs(tmp_path, format, most, size):
    rows = worst_rows()
    models = with_head(tmp_path, rows.shape, format, _native.pack(format, rows))
    *tuned, portable = (model.head(rows * np.float32(size), None) for model in models)

    lengths = np.linalg.norm(rows, axis=1)
    assert (abs(portable / size - rows @ rows.T) < most * np.outer(lengths, lengths)).all()
    for logits in tuned:  # `portable` sums in 32 bits. One unit off in the largest sum is 2e-6 of it.
        assert_allclose(logits, portable, rtol=1e-6)


def test_bytes_that_make_up_for_each_others_errors_keep_to_the_limits_too(tmp_path):
    generator = np.random.RandomState(0)
    rows = worst_rows() + generator.normal(0, 0.05, (ROWS, 64)).astype(np.float32)
    plain = _native.pack("int8", rows)
    (model, *_), observer = with_head(tmp_path, rows.shape, "int8", plain), _native.Observer({"lm_head": 64})
    model.observe([[token % 3] * 8 for token in range(200)], observer)  # Inputs of low rank make large corrections.
    improved = _native.pack("int8", rows, observer.take_feedback("lm_head", np.ones((1, 64), np.float32)))
    assert (improved != plain).mean() > 0.05
    *tuned, portable = (model.head(rows, None) for model in with_head(tmp_path, rows.shape, "int8", improved))
    for logits in tuned:
        assert_allclose(logits, portable, rtol=1e-6)

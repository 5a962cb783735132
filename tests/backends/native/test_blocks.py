"""The kernels for GGUF's own block types, against the `gguf` package's reading of the same bytes."""

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.backends.native.checkpoints import with_head
from unspool import _native

# Where a block has float16 scales. Any other byte may hold anything.
SCALES = {"Q4_0": [0], "Q5_0": [0], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}


def random_blocks(block_type, rows, columns):
    generator = np.random.RandomState(0)
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[block_type]]
    blocks = generator.randint(256, size=(rows, columns // weights, size), dtype=np.uint8)
    blocks[0], blocks[1] = 255, 0  # The extreme codes.
    for start in SCALES[block_type]:
        scales = generator.normal(0, 0.01, (*blocks.shape[:2], 1)).astype(np.float16)
        blocks[..., start : start + 2] = scales.view(np.uint8)
    return blocks.reshape(rows, -1)


@pytest.mark.sweep
@pytest.mark.parametrize(("block_type", "columns"), [(name, 512) for name in SCALES] + [("Q4_0", 96), ("Q5_0", 160)])
def test_a_files_weights_are_multiplied_as_they_are(tmp_path, block_type, columns):
    blocks = random_blocks(block_type, 1100, columns)
    weights = gguf.dequantize(blocks, gguf.GGMLQuantizationType[block_type])
    # Inputs that 8 bits hold exactly: each run of 32 has a peak of 127.
    inputs = np.random.RandomState(1).randint(-127, 128, (101, columns)).astype(np.float32)
    inputs[:, ::32], inputs[0], inputs[1] = 127, 127, -127
    expected = inputs.astype(np.float64) @ weights.T
    *tuned, portable = with_head(tmp_path, weights.shape, block_type, _native.pack_blocks(block_type, blocks))

    for model in (*tuned, portable):
        logits = model.head(inputs, None)
        assert_allclose(model.head_weights(), weights, rtol=1e-6, atol=1e-7)
        assert_allclose(logits, expected, atol=1e-6 * abs(expected).max())
        for count in range(1, 19):
            assert_array_equal(model.head(inputs[:count], None), logits[:count])
    for model in tuned[1:]:
        assert_array_equal(model.head(inputs, None), tuned[0].head(inputs, None))

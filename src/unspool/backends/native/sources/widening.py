"""Rewrite GGUF blocks that the kernels lack as wider ones that they have, with the very same values."""

from collections.abc import Callable

import numpy as np

from unspool.checkpoint.tensors import Bytes

_FP4_DOUBLED = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
_FP4_AS_Q5 = (_FP4_DOUBLED + 16).astype(np.uint8)
_HALF_ONE = np.ones(1, "<f2").view(np.uint8)


@np.errstate(over="ignore")
def _mxfp4_as_q5_0(rows: Bytes) -> Bytes:
    """A block is an exponent and 32 four-bit floats. One whose scale is below float16's range, 6e-8, becomes zeros."""
    blocks = rows.reshape(-1, 17)
    scales = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128).astype("<f2")
    first, second = _FP4_AS_Q5[blocks[:, 1:] & 15], _FP4_AS_Q5[blocks[:, 1:] >> 4]
    fifth_bits = np.packbits(np.hstack([first, second]) >> 4, axis=1, bitorder="little")
    return np.hstack([scales.view(np.uint8), fifth_bits, first & 15 | second << 4]).reshape(len(rows), -1)


def _q3_k_as_q6_k(rows: Bytes) -> Bytes:
    """Both multiply a block's scale, an integer scale for each 16 weights, and an integer for each weight.

    Dequantising with two of the three set to 1 gives the third.
    """
    import gguf

    blocks = rows.reshape(-1, 110)
    unscaled, unweighted = blocks.copy(), blocks.copy()
    unscaled[:, 108:] = unweighted[:, 108:] = _HALF_ONE
    unscaled[:, 96:104], unscaled[:, 104:108] = 0x11, 0xAA
    unweighted[:, :32], unweighted[:, 32:96] = 0xFF, 0x55
    weights = (gguf.dequantize(unscaled, gguf.GGMLQuantizationType.Q3_K) + 32).astype(np.uint8)
    scales = gguf.dequantize(unweighted, gguf.GGMLQuantizationType.Q3_K)[:, ::16].astype(np.int8)

    low, high = (weights & 15).reshape(-1, 2, 2, 64), (weights >> 4).reshape(-1, 2, 4, 32)
    low_bytes = low[:, :, 0] | low[:, :, 1] << 4
    high_bytes = high[:, :, 0] | high[:, :, 1] << 2 | high[:, :, 2] << 4 | high[:, :, 3] << 6
    fields = [low_bytes.reshape(-1, 128), high_bytes.reshape(-1, 64), scales.view(np.uint8), blocks[:, 108:]]
    return np.hstack(fields).reshape(len(rows), -1)


WIDENINGS: dict[str, tuple[str, Callable[[Bytes], Bytes]]] = {
    "MXFP4": ("Q5_0", _mxfp4_as_q5_0),
    "Q3_K": ("Q6_K", _q3_k_as_q6_k),
}

"""Pack an encoder. It cannot sample inputs of its own, so its family makes some up."""

from collections.abc import Callable
from typing import Any

import numpy as np

from unspool import _native
from unspool.backends.native.model import Attention, Encoder, Matrix, describe, walk
from unspool.backends.native.packing.calibration import covariance_blocks
from unspool.backends.native.packing.layout import PANEL, MatrixRows, padded
from unspool.backends.native.packing.packer import Packer
from unspool.backends.native.packing.store import CACHE, Packed
from unspool.checkpoint.tensors import Floats

MOST_ADDED_ERROR = 4e-4
"""The squared error that 8-bit keys and values may add to the outputs, as a share of their energy."""


class EncoderPacker(Packer):
    _model: Encoder

    def __init__(self, sample: Callable[[_native.Encoder], Floats], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sample = sample

    def _observe(self, first: Packed) -> None:
        self._report("Calibrating", 0)
        matrices = [node for node in walk(self._model.layers) if isinstance(node, Matrix) and self._model.pooled]
        columns = {matrix.name: MatrixRows(self._source, matrix).columns for matrix in matrices if matrix.quantised}
        self._observer = _native.Observer(covariance_blocks(columns))
        self._run(first, "float16", self._observer)

    @np.errstate(all="ignore")
    def _cache_format(self, packed: Packed) -> str:
        """As for a decoder, float16 shows how much any change at all moves the outputs."""
        self._report("Checking", 0)
        exact, half, rounded = (self._run(packed, format) for format in ("float32", "float16", "int8"))
        added = (np.square(rounded - exact).sum() - np.square(half - exact).sum()) / np.square(exact).sum()
        return "float16" if added > MOST_ADDED_ERROR else "int8"

    def _centred(self, matrix: Matrix, means: Floats) -> Floats:
        """A softmax ignores what all keys have in common, so their 8 bits are better spent on the rest."""
        for op in (layer.op for layer in self._model.layers):
            if isinstance(op, Attention) and op.qkv is matrix and op.rope is None and op.key_norm is None:
                size = padded(op.head_size, PANEL)
                means[:, op.heads * size : (op.heads + op.kv_heads) * size] = 0
        return means

    def _run(self, packed: Packed, cache_format: str, observer: _native.Observer | None = None) -> Floats:
        tensors, pool = packed.tensors | {CACHE: (0, 0, cache_format)}, _native.Pool(self._threads)
        fastest = _native.instruction_sets()[0]
        return self._sample(_native.Encoder(describe(self._model), packed.data, tensors, fastest, pool, observer))

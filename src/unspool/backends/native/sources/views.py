"""Tensors that are other tensors rearranged or decoded."""

import math
import threading
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from unspool.backends.native.sources import Floats, Tensor
from unspool.errors import InputError

_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_FP4_PAIRS = np.stack([np.tile(_FP4, 16), np.repeat(_FP4, 16)], axis=1)  # By byte: its low half comes first.


def _read_across(pieces: Callable[[int, int, int], Floats], piece_rows: int, start: int, stop: int) -> Floats:
    """Read rows that may lie in several equal pieces, with `pieces(number, start, stop)`."""
    numbers = range(start // piece_rows, (stop - 1) // piece_rows + 1)
    rows = [pieces(n, max(start - n * piece_rows, 0), min(stop - n * piece_rows, piece_rows)) for n in numbers]
    return rows[0] if len(rows) == 1 else np.concatenate(rows)


class Stacked(Tensor):
    """[experts, rows, columns], from the same count of matrices for each expert."""

    def __init__(self, matrices: Sequence[Tensor], experts: int) -> None:
        first = matrices[0]
        for matrix in matrices:
            if len(matrix.shape) != 2 or matrix.shape != first.shape:
                raise InputError(f"{matrix.origin} is {list(matrix.shape)}; all experts must be matrices of one shape")
        self.origin = f"{first.origin}, stacked with the other experts,"
        self.shape = (experts, len(matrices) // experts * first.shape[0], first.shape[1])
        self.bfloat = all(matrix.bfloat for matrix in matrices)
        self._matrices = matrices

    def read(self, start: int, stop: int) -> Floats:
        rows = self._matrices[0].shape[0]
        return _read_across(lambda number, low, high: self._matrices[number].read(low, high), rows, start, stop)


class Transposed(Tensor):
    """With the last two axes swapped. It holds one whole matrix, since each of its rows crosses all of that."""

    def __init__(self, original: Tensor) -> None:
        self.original = original
        self.origin, self.bfloat = original.origin, original.bfloat
        self.shape = (*original.shape[:-2], original.shape[-1], original.shape[-2])
        self._held: tuple[int, Floats] | None = None
        self._lock = threading.Lock()

    def read(self, start: int, stop: int) -> Floats:
        return _read_across(lambda number, low, high: self._matrix(number)[low:high], self.shape[-2], start, stop)

    def _matrix(self, number: int) -> Floats:
        with self._lock:
            if self._held is None or self._held[0] != number:
                self._held = number, self.original.read(number * self.shape[-1], (number + 1) * self.shape[-1]).T
            return self._held[1]


def transposed(tensor: Tensor) -> Tensor:
    return tensor.original if isinstance(tensor, Transposed) else Transposed(tensor)


class Mxfp4(Tensor):
    """Blocks of 32 four-bit floats in 16 bytes, each block with a power of two as its scale."""

    bfloat = True

    def __init__(
        self,
        origin: str,
        blocks_shape: tuple[int, ...],
        blocks: Callable[[int, int], NDArray[np.uint8]],
        scales: Callable[[int, int], NDArray[np.uint8]],
    ) -> None:
        """The two functions read a range of bytes."""
        self.origin = origin
        self.shape = (*blocks_shape[:-2], math.prod(blocks_shape[-2:]) * 2)
        self._blocks, self._scales = blocks, scales

    @np.errstate(over="ignore")
    def read(self, start: int, stop: int) -> Floats:
        first, end = start * self.shape[-1] // 32, stop * self.shape[-1] // 32
        values = _FP4_PAIRS[self._blocks(16 * first, 16 * end)].reshape(-1, 32)
        exponents = self._scales(first, end).astype(np.int32)[:, None] - 127
        scaled: Floats = np.ldexp(values, exponents, out=values)
        return scaled.reshape(stop - start, -1)

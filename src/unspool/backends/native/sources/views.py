"""Tensors that are other tensors rearranged or decoded."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from unspool.backends.native.sources import Floats, Tensor
from unspool.errors import InputError

T = TypeVar("T", bound=np.generic)

_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_FP4_PAIRS = np.stack([np.tile(_FP4, 16), np.repeat(_FP4, 16)], axis=1)  # By byte: its low half comes first.


def _read_across(pieces: Callable[[int, int, int], NDArray[T]], piece_rows: int, start: int, stop: int) -> NDArray[T]:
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


class Gathered(Tensor):
    """Chosen rows of some matrices that lie one below the other, or of each matrix of some stacks."""

    def __init__(self, tensors: Sequence[Tensor], rows: NDArray[np.intp]) -> None:
        first = tensors[0]
        self.origin, self.shape = first.origin, (*first.shape[:-2], len(rows), first.shape[-1])
        self.bfloat = all(tensor.bfloat for tensor in tensors)
        self.block_type = first.block_type if len({tensor.block_type for tensor in tensors}) == 1 else None
        self._tensors, self._rows = tensors, rows

    def read(self, start: int, stop: int) -> Floats:
        return self._gather([tensor.read for tensor in self._tensors], start, stop)

    def read_blocks(self, start: int, stop: int) -> NDArray[np.uint8]:
        return self._gather([tensor.read_blocks for tensor in self._tensors], start, stop)

    def _gather(self, readers: Sequence[Callable[[int, int], NDArray[T]]], start: int, stop: int) -> NDArray[T]:
        def of_one_matrix(number: int, low: int, high: int) -> NDArray[T]:
            rows, pieces, places = self._rows[low:high], [], []
            for tensor, read in zip(self._tensors, readers, strict=True):
                height = tensor.shape[-2]
                own = np.flatnonzero((rows >= 0) & (rows < height))
                if len(own):
                    wanted = number * height + rows[own]
                    pieces.append(read(int(wanted.min()), int(wanted.max()) + 1)[wanted - wanted.min()])
                    places.append(own)
                rows = rows - height
            return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)[np.argsort(np.concatenate(places))]

        return _read_across(of_one_matrix, len(self._rows), start, stop)


class ColumnsGathered(Tensor):
    """With its columns in another order."""

    def __init__(self, tensor: Tensor, columns: NDArray[np.intp]) -> None:
        self.origin, self.shape, self.bfloat = tensor.origin, tensor.shape, tensor.bfloat
        self._tensor, self._columns = tensor, columns

    def read(self, start: int, stop: int) -> Floats:
        return self._tensor.read(start, stop).take(self._columns, axis=1)


class Held(Tensor):
    """A small one, in memory."""

    bfloat = False

    def __init__(self, origin: str, values: Floats) -> None:
        self.origin, self.shape = origin, values.shape
        self._rows = values.reshape(-1, values.shape[-1])

    def read(self, start: int, stop: int) -> Floats:
        return self._rows[start:stop].copy()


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

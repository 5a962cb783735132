"""Tensors that are other tensors rearranged or decoded."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from unspool.checkpoint.tensors import Blocks, Floats, Tensor, TensorInfo
from unspool.errors import InputError

T = TypeVar("T", bound=np.generic)

_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_FP4_PAIRS = np.stack([np.tile(_FP4, 16), np.repeat(_FP4, 16)], axis=1)  # By byte: its low half comes first.


def _read_across(pieces: Callable[[int, int, int], NDArray[T]], piece_rows: int, start: int, stop: int) -> NDArray[T]:
    """Read rows that may lie in several equal pieces, with `pieces(number, start, stop)`."""
    numbers = range(start // piece_rows, (stop - 1) // piece_rows + 1)
    rows = [pieces(n, max(start - n * piece_rows, 0), min(stop - n * piece_rows, piece_rows)) for n in numbers]
    return rows[0] if len(rows) == 1 else np.concatenate(rows)


def stacked(matrices: Sequence[Tensor], experts: int) -> Tensor:
    """[experts, rows, columns], from the same count of matrices for each expert."""
    first = matrices[0]
    for matrix in matrices:
        if len(matrix.shape) != 2 or matrix.shape != first.shape:
            raise InputError(f"{matrix.origin} is {list(matrix.shape)}; all experts must be matrices of one shape")
    rows, columns = first.shape
    shape = (experts, len(matrices) // experts * rows, columns)
    read = partial(_read_across, lambda number, low, high: matrices[number].read(low, high), rows)
    origin = f"{first.origin}, stacked with the other experts,"
    return Tensor(origin, shape, read, all(matrix.bfloat for matrix in matrices))


def gathered(tensors: Sequence[Tensor], rows: NDArray[np.intp]) -> Tensor:
    """Chosen rows of some matrices that lie one below the other, or of each matrix of some stacks.

    It has blocks if all the matrices that the rows come from have one type.
    """
    if len(tensors) == 1 and tensors[0].gathered_from is not None:
        inner, places = tensors[0].gathered_from
        return gathered(inner, places[rows])

    def gather(readers: Mapping[int, Callable[[int, int], NDArray[T]]]) -> Callable[[int, int], NDArray[T]]:
        def of_one_matrix(number: int, low: int, high: int) -> NDArray[T]:
            chosen, pieces, places = rows[low:high], [], []
            for index, tensor in enumerate(tensors):
                height = tensor.shape[-2]
                own = np.flatnonzero((chosen >= 0) & (chosen < height))
                if len(own):
                    wanted = number * height + chosen[own]
                    span = readers[index](int(wanted.min()), int(wanted.max()) + 1)
                    is_whole_span = (np.diff(wanted) == 1).all()  # Most are, and then need no copy.
                    pieces.append(span if is_whole_span else span[wanted - wanted.min()])
                    places.append(own)
                chosen = chosen - height
            return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)[np.argsort(np.concatenate(places))]

        return partial(_read_across, of_one_matrix, len(rows))

    first, blocks = tensors[0], None
    ends = np.cumsum([tensor.shape[-2] for tensor in tensors])
    used = {index: tensors[index] for index in np.unique(np.searchsorted(ends, rows, "right")).tolist()}
    quantised = {index: tensor.blocks for index, tensor in used.items() if tensor.blocks}
    types = {each.type for each in quantised.values()}
    if len(quantised) == len(used) and len(types) == 1:
        blocks = Blocks(types.pop(), gather({index: each.read for index, each in quantised.items()}))
    shape = (*first.shape[:-2], len(rows), first.shape[-1])
    read = gather({index: tensor.read for index, tensor in used.items()})
    bfloat = all(tensor.bfloat for tensor in tensors)
    return Tensor(first.origin, shape, read, bfloat, blocks, gathered_from=(tensors, rows))


def columns_gathered(tensor: Tensor, columns: NDArray[np.intp]) -> Tensor:
    """With its columns in another order."""
    return Tensor(tensor.origin, tensor.shape, lambda *rows: tensor.read(*rows).take(columns, axis=1), tensor.bfloat)


def held(origin: str, values: Floats) -> Tensor:
    """A small tensor, in memory."""
    rows = values.reshape(-1, values.shape[-1])
    return Tensor(origin, values.shape, lambda start, stop: rows[start:stop].copy())


def transposed(tensor: Tensor) -> Tensor:
    """With the last two axes swapped. It holds one whole matrix, since each of its rows crosses all of that."""
    if tensor.transpose_of is not None:
        return tensor.transpose_of
    *stack, rows, columns = tensor.shape
    matrix = lru_cache(1)(lambda number: tensor.read(number * rows, (number + 1) * rows).T)
    lock = threading.Lock()

    def of_one_matrix(number: int, low: int, high: int) -> Floats:
        with lock:  # Without it, every thread would read the whole matrix for itself.
            return matrix(number)[low:high]

    read = partial(_read_across, of_one_matrix, columns)
    return Tensor(tensor.origin, (*stack, columns, rows), read, tensor.bfloat, transpose_of=tensor)


def mxfp4(blocks: TensorInfo, scales: TensorInfo) -> Tensor:
    """Blocks of 32 four-bit floats in 16 bytes, each block with a power of two as its scale."""
    columns = math.prod(blocks.shape[-2:]) * 2

    @np.errstate(over="ignore")
    def read(start: int, stop: int) -> Floats:
        first, end = start * columns // 32, stop * columns // 32
        values = _FP4_PAIRS[blocks.read_bytes(16 * first, 16 * end)].reshape(-1, 32)
        exponents = scales.read_bytes(first, end).astype(np.int32)[:, None] - 127
        scaled: Floats = np.ldexp(values, exponents, out=values)
        return scaled.reshape(stop - start, -1)

    return Tensor(blocks.origin, (*blocks.shape[:-2], columns), read, bfloat=True)

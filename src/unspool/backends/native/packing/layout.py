"""Find a model's tensors in a source, and lay out their rows as the compiled operations expect them."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unspool.backends.native.model import Encoder, Matrix, Model, PredictionHead, Vector, Weight, walk
from unspool.backends.native.sources import Source, wanted_tensors
from unspool.backends.native.sources.views import gathered, transposed
from unspool.checkpoint.tensors import Bytes, Floats, Tensor
from unspool.errors import InputError

GROUP = 64
PANEL = 16
REST = ".rest"
"""Added to the name of a matrix for each later run of its rows that has another format."""
KEPT_BLOCK_TYPES = ("Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K")  # The kernels multiply these as they are.
_CHUNK_WEIGHTS = 2**19  # Bounds the memory that each thread takes.


class RowRange(NamedTuple):
    """Whole panels of one matrix of a stack."""

    expert: int
    start: int
    stop: int


def padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def plan(source: Source, model: Model | Encoder) -> list[Matrix | Vector]:
    """Check the source against the model, and list each tensor once, in about the order in which a step reads them."""
    own = model.own_tensors() if isinstance(model, PredictionHead) else model
    tensors = {node.name: node for node in walk(own) if isinstance(node, Matrix | Vector)}
    if isinstance(model, Model) and model.tied and model.head.matrix.name in tensors:
        head, embedding = model.head.matrix, model.embedding
        stored = [matrix for matrix in (embedding, head) if source.find(matrix.parts[0].name)] or [embedding]
        # Where both are stored and they differ, transformers uses both.
        if len(stored) == 1 or MatrixRows(source, head).equals(MatrixRows(source, embedding)):
            tensors[head.name] = replace(head, parts=stored[0].parts)
            tensors.pop(embedding.name, None)
    for name, wanted in wanted_tensors(tuple(tensors.values())).items():
        find_tensor(source, name, wanted.shape)
    if not isinstance(model, PredictionHead):  # Drafts cannot change the output.
        source.refuse_unread(model)
    return list(tensors.values())


def read_vector(source: Source, vector: Vector) -> Floats:
    """[columns, rows], with the rows padded to whole groups."""
    places, size = _places(vector.parts, interleaved=False)
    columns = math.prod(vector.parts[0].shape[1:])
    values = np.zeros((columns, padded(size, GROUP)), np.float32)
    for part, place in zip(vector.parts, places, strict=True):
        whole = find_tensor(source, part.name, part.shape).read_all().reshape(-1, columns)
        values[:, place] = whole[list(part.rows)].T + np.float32(vector.offset)
    return values


class MatrixRows:
    """Reads a matrix, or a stack of them, a chunk at a time."""

    def __init__(self, source: Source, matrix: Matrix) -> None:
        self._matrix = matrix
        self._places, self.rows = _places(matrix.parts, matrix.interleaved)
        self._tensors: dict[str, Tensor] = {}
        for name, wanted in wanted_tensors(matrix).items():
            tensor = find_tensor(source, name, wanted.shape)
            self._tensors[name] = transposed(tensor) if wanted.transposed else tensor
        self._parts = [gathered([self._tensors[part.name]], np.array(part.rows)) for part in matrix.parts]
        self.columns = self._parts[0].shape[-1]
        self.size = matrix.stack * self.rows * self.columns
        self.bfloat = all(part.bfloat for part in self._parts)

    def chunks(self) -> list[RowRange]:
        step = max(1, _CHUNK_WEIGHTS // self.columns // (2 * GROUP)) * 2 * GROUP
        starts = range(0, self.rows, step)
        return [RowRange(n, start, min(start + step, self.rows)) for n in range(self._matrix.stack) for start in starts]

    def read(self, chunk: RowRange) -> Floats:
        """[rows, columns], with zeros in the rows of padding. The caller may change it."""
        return self._gather(chunk, [part.read for part in self._parts])

    def read_blocks(self, chunk: RowRange) -> Bytes:
        """[rows, bytes], for a matrix with one block type."""
        return self._gather(chunk, [part.blocks.read for part in self._parts if part.blocks])

    def _gather(self, chunk: RowRange, readers: list[Callable[[int, int], NDArray[Any]]]) -> NDArray[Any]:
        pieces = []
        for places, read in zip(self._places, readers, strict=True):
            low, high = np.searchsorted(places, [chunk.start, chunk.stop]).tolist()
            if low < high:
                first = chunk.expert * len(places)
                pieces.append((places[low:high] - chunk.start, read(first + low, first + high)))
        values = np.zeros((chunk.stop - chunk.start, pieces[0][1].shape[1]), pieces[0][1].dtype)
        for places, piece in pieces:
            values[places] = piece
        return values

    def by_block_type(self) -> list[tuple[Matrix, str]]:
        """The matrix as runs of rows, each with its own block type if the kernels multiply that, or else "int8"."""
        matrix = self._matrix
        pairs = zip(matrix.parts, (tensor.blocks for tensor in self._parts), strict=True)
        types = {part: blocks.type for part, blocks in pairs if blocks and blocks.type in KEPT_BLOCK_TYPES}
        runs: list[tuple[Matrix, str]] = []
        for block_type, parts in groupby(matrix.parts, lambda part: types.get(part, "int8")):
            runs.append((replace(matrix, name=matrix.name + REST * len(runs), parts=tuple(parts)), block_type))
        return runs

    def biases(self, *, or_zeros: bool) -> Floats | None:
        """[stack, rows], with the rows padded to whole groups."""
        if not or_zeros and not any(part.bias for part in self._matrix.parts):
            return None
        values = np.zeros((self._matrix.stack, padded(self.rows, GROUP)), np.float32)
        for part, places in zip(self._matrix.parts, self._places, strict=True):
            if part.bias:
                values[:, places] = self._tensors[part.bias].read_all()[:, part.rows]
        return values

    def equals(self, other: "MatrixRows") -> bool:
        return all(np.array_equal(self.read(chunk), other.read(chunk)) for chunk in self.chunks())


def _places(parts: tuple[Weight, ...], interleaved: bool) -> tuple[list[NDArray[np.intp]], int]:
    """Where each part's rows go, and how many rows that makes with the padding."""
    places, size = [], 0
    for number, part in enumerate(parts):
        block = GROUP if interleaved else part.head_size or len(part.rows)
        blocks, within = np.divmod(np.arange(len(part.rows)), block)
        if interleaved:
            places.append((blocks * len(parts) + number) * GROUP + within)
            size += padded(len(part.rows), GROUP)
        else:
            places.append(size + blocks * padded(block, PANEL) + within)
            size += len(part.rows) // block * padded(block, PANEL)
    return places, size


def find_tensor(source: Source, name: str, shape: tuple[int, ...]) -> Tensor:
    tensor = source.find(name)
    if tensor is None:
        raise InputError(f"the weights in {source.name} lack the tensor {source.stored_name(name)}")
    if tensor.shape != shape:
        raise InputError(f"{tensor.origin} is {list(tensor.shape)}, but config.json implies {list(shape)}")
    return tensor

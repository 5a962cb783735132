"""Condition and round a model's tensors."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from unspool import _native
from unspool.backends.native.model import Matrix, Model, Vector, describe
from unspool.backends.native.packing.calibration import Moments, measure
from unspool.backends.native.packing.layout import GROUP, Chunk, Rows, padded, plan, read_vector
from unspool.backends.native.sources import Floats, Source

Piece = tuple[str, str, NDArray[np.uint8]]
"""A tensor's name and format, and some of its bytes. A tensor's pieces are consecutive."""
T = TypeVar("T")

_SPREAD_FLOORS = {"int8": 0.3, "int4": 0.05}  # int8 has less to gain, so it trusts the calibration less.
_EXPERT_PRIOR_TOKENS = 16  # An expert may have seen only a few.
_MOST_THREADS = 16  # Each holds a few chunks, and more would only wait for the disk.
_MOST_WEIGHTS_FOR_INT8_FIRST = 10**9


class Packer:
    def __init__(self, name: str, source: Source, model: Model, threads: int) -> None:
        self._name, self._source, self._model, self._threads = name, source, model, threads
        self._tensors = plan(source, model)
        readers = (Rows(source, tensor) for tensor in self._tensors if isinstance(tensor, Matrix))
        self._weights = sum((c.stop - c.start) * rows.columns for rows in readers for c in rows.chunks())
        self._pool = ThreadPoolExecutor(min(threads, _MOST_THREADS))
        self._shown = ""
        self._moments: dict[tuple[str, int], Moments] = {}
        self._energies: dict[str, Floats] = {}
        """The sum of each column's squared weights, [stack, columns], which the first packing notes."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._show("")

    def first_precision(self, precision: str) -> str:
        """That of the copy which calibration runs: int8, unless it would take much more memory than the result."""
        return "int8" if self._weights <= _MOST_WEIGHTS_FOR_INT8_FIRST else precision

    def calibrate(self, precision: str, data: NDArray[np.uint8], tensors: dict[str, tuple[int, int, str]]) -> None:
        """Learn the matrices' inputs, as well as `precision` needs, from a first packing."""
        fastest, pool = _native.instruction_sets()[0], _native.Pool(self._threads)
        compiled = _native.Model(describe(self._model), data, tensors, fastest, pool)
        self._moments = measure(compiled, self._model, precision, lambda done: self._report("Calibrating", done))

    def pack(self, precision: str) -> Iterator[Piece]:
        stage, done = "Packing" if self._moments or precision == "exact" else "Reading", 0
        for tensor in self._tensors:
            if isinstance(tensor, Vector):
                yield _floats(tensor.name, read_vector(self._source, tensor))
                continue
            for piece, weights in self._matrix(tensor, precision):
                yield piece
                done += weights
                self._report(stage, done / self._weights)

    def _matrix(self, matrix: Matrix, precision: str) -> Iterator[tuple[Piece, int]]:
        """W x is computed as (W / scale) ((x - shift) scale) + W shift.

        The last term is exact, so rounding errors are multiplied only by the part of the input that varies.
        """
        rows = Rows(self._source, matrix)
        is_float = precision == "exact" or not matrix.quantised
        format = ("bfloat16" if rows.bfloat else "float32") if is_float else precision
        conditioning = None if is_float else self._conditioning(matrix, rows.columns, _SPREAD_FLOORS[format])
        notes_energies = not is_float and not self._moments
        biases = rows.biases()
        if conditioning is not None and biases is None:
            biases = np.zeros((matrix.stack, padded(rows.rows, GROUP)), np.float32)

        @np.errstate(all="ignore")
        def pack(chunk: Chunk) -> tuple[Chunk, NDArray[np.uint8], Floats | int]:
            values = rows.read(chunk)
            energies = np.square(values).sum(axis=0) if notes_energies else 0
            if conditioning is not None and biases is not None:
                shift, scale = conditioning[:, 0 if matrix.same_input else chunk.expert, : rows.columns]
                biases[chunk.expert, chunk.start : chunk.stop] += (values * shift).sum(axis=1)
                values /= scale
            return chunk, _native.pack(format, values), energies

        energies = np.zeros((matrix.stack, rows.columns), np.float32)
        for chunk, packed, more in self._in_order(pack, rows.chunks()):
            energies[chunk.expert] += more
            yield (matrix.name, format, packed), (chunk.stop - chunk.start) * rows.columns
        if notes_energies:
            self._energies[matrix.name] = energies.sum(axis=0, keepdims=True) if matrix.same_input else energies
        if conditioning is not None:
            yield _floats(f"{matrix.name}.shift", conditioning[0]), 0
            yield _floats(f"{matrix.name}.scale", conditioning[1]), 0
        if biases is not None:
            yield _floats(f"{matrix.name}.bias", biases), 0

    @np.errstate(all="ignore")
    def _conditioning(self, matrix: Matrix, columns: int, floor: float) -> Floats | None:
        """The shift and the scale of each input of a stack, [2, inputs, columns padded to whole groups].

        After the rotation, rounding noise grows with |W / scale| |x scale|. That is least where each column's weights
        and inputs are equally large. The floors keep a column that was idle during calibration from being stretched.
        """
        inputs = [self._inputs(matrix, expert, columns) for expert in range(1 if matrix.same_input else matrix.stack)]
        if not any(inputs):
            return None
        conditioning = np.zeros((2, len(inputs), padded(columns, GROUP)), np.float32)
        conditioning[1, :, :columns] = 1
        for expert, (shift, spread) in ((n, known) for n, known in enumerate(inputs) if known):
            sizes = np.sqrt(self._energies[matrix.name][expert]) if self._moments else np.ones_like(spread)
            scale = np.sqrt((sizes / sizes.mean() + 0.01) / (spread / spread.mean() + floor))
            if np.isfinite(scale).all() and np.isfinite(shift).all():
                conditioning[:, expert, :columns] = shift, scale
        return conditioning

    def _inputs(self, matrix: Matrix, expert: int, columns: int) -> tuple[Floats, Floats] | None:
        """The mean and the spread of what each column is multiplied by, if they are known."""
        if moments := self._moments.get((matrix.name, expert)):
            return moments.mean_and_spread(columns, 0 if matrix.same_input else _EXPERT_PRIOR_TOKENS)
        norm = self._model.norm
        if matrix.name == self._model.head.matrix.name and norm.bias and norm.gain:
            # GPT-2's last norm has a few huge gains, which would spoil the text that calibration samples.
            bias, gain = (read_vector(self._source, vector)[0, :columns] for vector in (norm.bias, norm.gain))
            return bias, np.abs(gain)
        return None

    def _in_order(self, work: Callable[[Chunk], T], chunks: Iterable[Chunk]) -> Iterator[T]:
        """Like the pool's `map`, which would hold every result at once."""
        pending: deque[Future[T]] = deque()
        for chunk in chunks:
            pending.append(self._pool.submit(work, chunk))
            if len(pending) > 2 * _MOST_THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def _report(self, stage: str, done: float) -> None:
        self._show(f"{stage} {self._name}: {done:.0%}")

    def _show(self, line: str) -> None:
        if line != self._shown and hasattr(sys.stderr, "isatty") and sys.stderr.isatty():
            print(f"\r{' ' * len(self._shown)}\r{line}", end="", file=sys.stderr, flush=True)
            self._shown = line


def _floats(name: str, values: Floats) -> Piece:
    return name, "vector", values.ravel().view(np.uint8)

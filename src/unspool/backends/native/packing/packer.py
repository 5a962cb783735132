"""Condition and round a model's tensors."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np

from unspool import _native
from unspool.backends.native.model import Attention, Encoder, Matrix, Model, Vector, describe, walk
from unspool.backends.native.packing.cache_format import choose_cache_format
from unspool.backends.native.packing.calibration import covariance_blocks, mean_and_spread, sample_and_observe
from unspool.backends.native.packing.layout import (
    GROUP,
    KEPT_BLOCK_TYPES,
    REST,
    MatrixRows,
    RowRange,
    padded,
    plan,
    read_vector,
)
from unspool.backends.native.packing.store import CACHE, Packed
from unspool.backends.native.sources import Source
from unspool.checkpoint.tensors import Bytes, Floats

Piece = tuple[str, str, Bytes]
"""A tensor's name and format, and some of its bytes. A tensor's pieces are consecutive."""
T = TypeVar("T")

_SPREAD_FLOORS = {"int8": 0.3, "int6": 0.05, "int4": 0.05}  # int8 has less to gain, so it trusts the calibration less.
_LEAST_BITS = {"float32": 32, "bfloat16": 16, "int8": 8, "int6": 6, "int4": 4} | dict.fromkeys(KEPT_BLOCK_TYPES, 4)
_EXPERT_PRIOR_TOKENS = 16  # An expert may have seen only a few.
_MOST_THREADS = 16  # Each holds a few chunks, and more would only wait for the disk.
_MANY_WEIGHTS = 10**9


class Packer:
    def __init__(self, name: str, source: Source, model: Model | Encoder, threads: int) -> None:
        self._name, self._source, self._model, self._threads = name, source, model, threads
        self._tensors = plan(source, model)
        self._matrices = [tensor for tensor in self._tensors if isinstance(tensor, Matrix)]
        self._weights = sum(MatrixRows(source, matrix).size for matrix in self._matrices)
        self._sensitive = _sensitive_matrices(model) if isinstance(model, Model) else set()
        self._pool = ThreadPoolExecutor(min(threads, _MOST_THREADS))
        self._shown = ""
        self._observer: _native.Observer | None = None
        self._energies: dict[str, Floats] = {}
        """The sum of each column's squared weights, [stack, columns], which the first packing records."""

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._show("")

    def least_bytes(self, precision: str) -> int:
        """The size of the matrices without their scales. It errs low, so that a file that would just fit is tried."""
        runs = self._all_runs(precision)
        return sum(MatrixRows(self._source, run).size * _LEAST_BITS[format] for run, format in runs) // 8

    def first_precision(self, precision: str) -> str:
        """That of the copy which calibration runs: int8, unless it would take much more memory than the result."""
        return "int8" if precision != "file" and self._weights <= _MANY_WEIGHTS else precision

    def needs_calibration(self, precision: str) -> bool:
        return any(format in _SPREAD_FLOORS for _, format in self._all_runs(precision))

    def calibrate(self, precision: str, first: Packed) -> None:
        """From a first packing, learn the matrices' inputs as well as `precision` needs."""
        # An expert sees too few tokens for a covariance of its own.
        narrow = [run for run, format in self._all_runs(precision) if run.same_input and format in ("int6", "int4")]
        columns = {matrix.name: MatrixRows(self._source, matrix).columns for matrix in narrow}
        self._observer = _native.Observer(covariance_blocks(columns))
        sequences, length = (8, 48) if not narrow else (48, 96) if self._weights > _MANY_WEIGHTS else (96, 96)
        compiled = self._compile(first, _native.Pool(self._threads), "float32")
        assert isinstance(self._model, Model)
        report = partial(self._report, "Calibrating")
        sample_and_observe(compiled, self._model, self._observer, sequences, length, report)

    def cache_format(self, packed: Packed) -> str:
        """This needs the final weights: the rounding noise of an uncalibrated copy would drown the cache's."""
        compile_with = partial(self._compile, packed, _native.Pool(self._threads))
        report = partial(self._report, "Checking")
        assert isinstance(self._model, Model)
        return choose_cache_format(
            compile_with, sample_and_observe(compile_with("float32"), self._model, None, 8, 48, report)
        )

    def pack(self, precision: str) -> Iterator[Piece]:
        stage, done = "Reading" if self._observer is None and self.needs_calibration(precision) else "Packing", 0
        yield CACHE, "float32" if precision == "exact" else "float16", np.empty(0, np.uint8)
        for tensor in self._tensors:
            if isinstance(tensor, Vector):
                yield _floats(tensor.name, read_vector(self._source, tensor))
                continue
            for run, format in self._runs(tensor, precision):
                pack_run = self._blocks if format in KEPT_BLOCK_TYPES else self._matrix
                for piece, weights in pack_run(run, format):
                    yield piece
                    done += weights
                    self._report(stage, done / self._weights)

    def _compile(self, packed: Packed, pool: _native.Pool, cache_format: str) -> _native.Model:
        tensors = packed.tensors | {CACHE: (0, 0, cache_format)}
        return _native.Model(describe(self._model), packed.data, tensors, _native.instruction_sets()[0], pool)

    def _all_runs(self, precision: str) -> Iterator[tuple[Matrix, str]]:
        return (run for matrix in self._matrices for run in self._runs(matrix, precision))

    def _runs(self, matrix: Matrix, precision: str) -> list[tuple[Matrix, str]]:
        """The matrix with its format. Only a GGUF file's own types can cut it into several runs of rows."""
        rows = MatrixRows(self._source, matrix)
        if precision == "exact" or not matrix.quantised:
            return [(matrix, "bfloat16" if rows.bfloat else "float32")]
        if precision == "file":
            return rows.by_block_type()
        return [(matrix, "int6" if precision == "int4" and matrix.name in self._sensitive else precision)]

    def _blocks(self, matrix: Matrix, block_type: str) -> Iterator[tuple[Piece, int]]:
        """A GGUF file's own integers, which are only rearranged."""
        rows = MatrixRows(self._source, matrix)
        for chunk, packed in self._in_order(partial(_pack_blocks, rows, block_type), rows.chunks()):
            yield (matrix.name, block_type, packed), (chunk.stop - chunk.start) * rows.columns
        if (biases := rows.biases()) is not None:
            yield _floats(f"{matrix.name}.bias", biases), 0

    def _matrix(self, matrix: Matrix, format: str) -> Iterator[tuple[Piece, int]]:
        """W x is computed as (W / scale) ((x - shift) scale) + W shift.

        The last term is exact, so rounding errors are multiplied only by the part of the input that varies.
        """
        rows = MatrixRows(self._source, matrix)
        is_float = format not in _SPREAD_FLOORS
        conditioning = None if is_float else self._conditioning(matrix, rows.columns, _SPREAD_FLOORS[format])
        keeps_energies = not is_float and self._observer is None
        feedback = None
        if self._observer is not None and conditioning is not None:
            feedback = self._observer.take_feedback(matrix.name, conditioning[1])
        biases = rows.biases()
        if conditioning is not None and biases is None:
            biases = np.zeros((matrix.stack, padded(rows.rows, GROUP)), np.float32)

        @np.errstate(all="ignore")
        def pack(chunk: RowRange) -> tuple[RowRange, Bytes, Floats | int]:
            values = rows.read(chunk)
            energies = np.square(values).sum(axis=0) if keeps_energies else 0
            if conditioning is not None and biases is not None:
                shift, scale = conditioning[:, 0 if matrix.same_input else chunk.expert, : rows.columns]
                biases[chunk.expert, chunk.start : chunk.stop] += (values * shift).sum(axis=1)
                values /= scale
            return chunk, _native.pack(format, values, feedback), energies

        energies = np.zeros((matrix.stack, rows.columns), np.float32)
        for chunk, packed, more in self._in_order(pack, rows.chunks()):
            energies[chunk.expert] += more
            yield (matrix.name, format, packed), (chunk.stop - chunk.start) * rows.columns
        if keeps_energies:
            self._energies[matrix.name] = energies.sum(axis=0, keepdims=True) if matrix.same_input else energies
        if conditioning is not None:
            yield _floats(f"{matrix.name}.shift", conditioning[0]), 0
            yield _floats(f"{matrix.name}.scale", conditioning[1]), 0
        if biases is not None:
            yield _floats(f"{matrix.name}.bias", biases if conditioning is None else self._centred(matrix, biases)), 0

    def _centred(self, matrix: Matrix, means: Floats) -> Floats:
        """The biases of a conditioned matrix, which are the means of its outputs."""
        return means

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
            sizes = np.sqrt(self._energies[matrix.name][expert]) if self._observer else np.ones_like(spread)
            scale = np.sqrt((sizes / sizes.mean() + 0.01) / (spread / spread.mean() + floor))
            if np.isfinite(scale).all() and np.isfinite(shift).all():
                conditioning[:, expert, :columns] = shift, scale
        return conditioning

    def _inputs(self, matrix: Matrix, expert: int, columns: int) -> tuple[Floats, Floats] | None:
        """The mean and the spread of what each column is multiplied by, if they are known."""
        if self._observer is not None and (moments := self._observer.moments(matrix.name.partition(REST)[0], expert)):
            tokens, sums = moments  # The sums may run past the last column.
            return mean_and_spread(tokens, sums[:, :columns], 0 if matrix.same_input else _EXPERT_PRIOR_TOKENS)
        if not isinstance(self._model, Model) or matrix.name != self._model.head.matrix.name:
            return None
        norm = self._model.norm
        if norm.bias and norm.gain:
            # GPT-2's last norm has a few huge gains, which would spoil the text that calibration samples.
            bias, gain = (read_vector(self._source, vector)[0, :columns] for vector in (norm.bias, norm.gain))
            return bias, np.abs(gain)
        return None

    def _in_order(self, work: Callable[[RowRange], T], chunks: list[RowRange]) -> Iterator[T]:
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


def _sensitive_matrices(model: Model) -> set[str]:
    """Where a byte buys the most quality: the head, the first and last layers, and attention's small outputs."""
    count = len(model.layers)
    every, middle = (
        {node.name for node in walk(part) if isinstance(node, Matrix)}
        for part in (model.layers, model.layers[count // 24 : count - count // 6])
    )
    outputs = {node.out.name for node in walk(model.layers) if isinstance(node, Attention)}
    return (every - middle) | outputs | {model.head.matrix.name}


def _pack_blocks(rows: MatrixRows, block_type: str, chunk: RowRange) -> tuple[RowRange, Bytes]:
    return chunk, _native.pack_blocks(block_type, rows.read_blocks(chunk))


def _floats(name: str, values: Floats) -> Piece:
    return name, "vector", values.ravel().view(np.uint8)

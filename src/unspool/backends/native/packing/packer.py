"""Calibrate a model, and round its tensors to the formats that the kernels read."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np

from unspool import _native
from unspool.backends.native.model import Attention, Encoder, Matrix, Model, PredictionHead, Vector, describe, walk
from unspool.backends.native.packing.cache_format import choose_cache_format
from unspool.backends.native.packing.calibration import covariance_blocks, mean_and_spread, sample_and_observe
from unspool.backends.native.packing.checksums import refuse_changed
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
from unspool.backends.native.packing.store import CACHE, Keep, Packed, Piece
from unspool.backends.native.sources import Source
from unspool.checkpoint.tensors import Bytes, Floats

T = TypeVar("T")

_SPREAD_FLOORS = {"int8": 0.3, "int6": 0.05, "int4": 0.05}  # int8 has less to gain, so it trusts the calibration less.
_LEAST_BITS = {"float32": 32, "bfloat16": 16, "int8": 8, "int6": 6, "int4": 4} | dict.fromkeys(KEPT_BLOCK_TYPES, 4)
_EXPERT_PRIOR_TOKENS = 16  # An expert may have seen only a few.
_MOST_THREADS = 16  # Each holds a few chunks, and more would only wait for the disk.
_MANY_WEIGHTS = 10**9


class Packer:
    """Call `calibrate` and then `finish`. Each packs the model once, and stores the result with `keep`."""

    def __init__(self, name: str, source: Source, model: Model | Encoder, precision: str, threads: int) -> None:
        self._name, self._source, self._model, self._precision, self._threads = name, source, model, precision, threads
        self._tensors = plan(source, model)
        matrices = [tensor for tensor in self._tensors if isinstance(tensor, Matrix)]
        self._weights = sum(MatrixRows(source, matrix).size for matrix in matrices)
        self._sensitive = _sensitive_matrices(model) if isinstance(model, Model) else set()
        self._final_runs = [run for matrix in matrices for run in self._runs(matrix, precision)]
        self._runs_alone = not isinstance(model, PredictionHead)
        self._pool = ThreadPoolExecutor(min(threads, _MOST_THREADS))
        self._shown = ""
        self._observer: _native.Observer | None = None
        self._energies: dict[str, Floats] = {}
        """The sum of each column's squared weights, [stack, columns], which the first packing records."""

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._show("")

    def least_bytes(self) -> int:
        """The size of the matrices without their scales. It errs low, so that a file that would just fit is tried."""
        return sum(MatrixRows(self._source, run).size * _LEAST_BITS[format] for run, format in self._final_runs) // 8

    def calibrate(self, keep: Keep) -> None:
        """Measure the matrices' inputs on a first copy, which is int8 unless that would take much more memory."""
        if self._runs_alone and any(format in _SPREAD_FLOORS for _, format in self._final_runs):
            is_small = self._precision != "file" and self._weights <= _MANY_WEIGHTS
            self._observe(keep(self._pieces("Reading", "int8" if is_small else self._precision)))

    def finish(self, keep: Keep) -> Packed:
        packed = keep(self._pieces("Packing", self._precision))
        refuse_changed(self._source.files, self._source.checksums, self._name)
        if self._runs_alone and self._precision != "exact":
            packed.tensors[CACHE] = (0, 0, self._cache_format(packed))
        return packed

    def _observe(self, first: Packed) -> None:
        # An expert sees too few tokens for a covariance of its own.
        narrow = [run for run, format in self._final_runs if run.same_input and format in ("int6", "int4")]
        columns = {matrix.name: MatrixRows(self._source, matrix).columns for matrix in narrow}
        self._observer = _native.Observer(covariance_blocks(columns))
        sequences, length = (8, 48) if not narrow else (48, 96) if self._weights > _MANY_WEIGHTS else (96, 96)
        compiled = self._compile(first, _native.Pool(self._threads), "float32")
        assert isinstance(self._model, Model)
        report = partial(self._report, "Calibrating")
        sample_and_observe(compiled, self._model, self._observer, sequences, length, report)

    def _cache_format(self, packed: Packed) -> str:
        """This needs the final weights: the rounding noise of an uncalibrated copy would drown the cache's."""
        compile_with = partial(self._compile, packed, _native.Pool(self._threads))
        assert isinstance(self._model, Model)
        report = partial(self._report, "Checking")
        samples = sample_and_observe(compile_with("float32"), self._model, None, 8, 48, report)
        return choose_cache_format(compile_with, samples)

    def _pieces(self, stage: str, precision: str) -> Iterator[Piece]:
        done = 0

        def count(weights: int) -> None:
            nonlocal done
            done += weights
            self._report(stage, done / self._weights)

        yield CACHE, "float32" if precision == "exact" else "float16", np.empty(0, np.uint8)
        for tensor in self._tensors:
            if isinstance(tensor, Vector):
                yield _floats(tensor.name, read_vector(self._source, tensor))
                continue
            for run, format in self._runs(tensor, precision):
                yield from self._matrix(run, format, count)

    def _compile(self, packed: Packed, pool: _native.Pool, cache_format: str) -> _native.Model:
        tensors = packed.tensors | {CACHE: (0, 0, cache_format)}
        return _native.Model(describe(self._model), packed.data, tensors, _native.instruction_sets()[0], pool)

    def _runs(self, matrix: Matrix, precision: str) -> list[tuple[Matrix, str]]:
        """The matrix with its format. Only a GGUF file's own types can cut it into several runs of rows."""
        rows = MatrixRows(self._source, matrix)
        if precision == "exact" or not matrix.quantised:
            return [(matrix, "bfloat16" if rows.bfloat else "float32")]
        if precision == "file":
            return rows.by_block_type()
        return [(matrix, "int6" if precision == "int4" and matrix.name in self._sensitive else precision)]

    def _matrix(self, matrix: Matrix, format: str, count: Callable[[int], None]) -> Iterator[Piece]:
        """A matrix that we round computes W x as (W / scale) ((x - shift) scale) + W shift.

        The last term is exact, so rounding errors are multiplied only by the part of the input that varies.
        """
        rows, rounds = MatrixRows(self._source, matrix), format in _SPREAD_FLOORS
        conditioning = self._conditioning(matrix, rows.columns, _SPREAD_FLOORS[format]) if rounds else None
        keeps_energies = rounds and self._observer is None
        feedback = None
        if self._observer is not None and conditioning is not None:
            feedback = self._observer.take_feedback(matrix.name, conditioning[1])
        biases = rows.biases(or_zeros=conditioning is not None)

        @np.errstate(all="ignore")
        def pack(chunk: RowRange) -> tuple[RowRange, Bytes, Floats | int]:
            if format in KEPT_BLOCK_TYPES:  # A GGUF file's own integers are only rearranged.
                return chunk, _native.pack_blocks(format, rows.read_blocks(chunk)), 0
            values = rows.read(chunk)
            energies = np.square(values).sum(axis=0) if keeps_energies else 0
            if conditioning is not None and biases is not None:
                shift, scale = conditioning[:, 0 if matrix.same_input else chunk.expert, : rows.columns]
                biases[chunk.expert, chunk.start : chunk.stop] += (values * shift).sum(axis=1)
                values /= scale
            return chunk, _native.pack(format, values, feedback), energies

        energies = np.zeros((matrix.stack, rows.columns), np.float32)
        for chunk, packed, more in _in_order(self._pool, pack, rows.chunks()):
            energies[chunk.expert] += more
            yield matrix.name, format, packed
            count((chunk.stop - chunk.start) * rows.columns)
        if keeps_energies:
            self._energies[matrix.name] = energies.sum(axis=0, keepdims=True) if matrix.same_input else energies
        if conditioning is not None:
            yield _floats(f"{matrix.name}.shift", conditioning[0])
            yield _floats(f"{matrix.name}.scale", conditioning[1])
        if biases is not None:
            yield _floats(f"{matrix.name}.bias", biases if conditioning is None else self._centred(matrix, biases))

    def _centred(self, matrix: Matrix, means: Floats) -> Floats:
        """The biases of a conditioned matrix are the means of its outputs. A subclass may drop some."""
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


def _in_order(pool: ThreadPoolExecutor, work: Callable[[RowRange], T], chunks: list[RowRange]) -> Iterator[T]:
    """Like the pool's `map`, which would hold every result at once."""
    pending: deque[Future[T]] = deque()
    for chunk in chunks:
        pending.append(pool.submit(work, chunk))
        if len(pending) > 2 * _MOST_THREADS:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _floats(name: str, values: Floats) -> Piece:
    return name, "vector", values.ravel().view(np.uint8)

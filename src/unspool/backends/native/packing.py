"""Condition and pack a checkpoint's tensors."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from unspool import _native
from unspool.backends.native.calibration import Inputs, measure
from unspool.backends.native.layout import GROUP, PANEL, Floats, Matrix, Vector, plan
from unspool.backends.native.shape import Shape
from unspool.backends.native.tensors import TensorFiles

Piece = tuple[str, str, NDArray[np.uint8]]
"""A tensor's name and format, and some of its bytes. A tensor's pieces are consecutive."""

_TASK_WEIGHTS = 2**17
_SPREAD_FLOORS = {"int8": 0.3, "int4": 0.05}  # int8 has less to gain, so it trusts the calibration less.


class Packer:
    def __init__(self, name: str, paths: list[Path], shape: Shape, threads: int) -> None:
        self._name = name
        self._shape = shape
        self._threads = threads
        self._parts = plan(TensorFiles(paths), shape)
        self._pool = ThreadPoolExecutor(threads)
        self._shown = ""
        self._inputs: dict[str, Inputs] = {}
        if shape.layer_norm:
            # GPT-2's last norm has a few huge gains, which would spoil the text that calibration samples.
            vectors = {part.name: part.read for part in self._parts if isinstance(part, Vector)}
            self._inputs["head"] = Inputs(vectors["final_norm.bias"](), np.abs(vectors["final_norm"]()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._show("")

    def calibrate(self, precision: str, data: NDArray[np.uint8], tensors: dict[str, tuple[int, int, str]]) -> None:
        """Learn the matrices' inputs, as well as `precision` needs, from a first packing at int8."""
        self._show(f"Calibrating {self._name}")
        model = _native.Model(self._shape, data, tensors, _native.instruction_sets()[0], self._threads)
        for done, inputs in enumerate(measure(model, self._shape, precision)):
            self._show(f"Calibrating {self._name}: {done / len(self._shape.windows):.0%}")
            self._inputs |= inputs

    def pack(self, precision: str) -> Iterator[Piece]:
        for done, part in enumerate(self._parts):
            self._show(f"Packing {self._name} as {precision}: {done / len(self._parts):.0%}")
            if isinstance(part, Vector):
                yield _vector(part.name, part.read())
            elif precision == "exact" or part.name == "positions":
                yield from self._matrix(part, "bfloat16" if part.bfloat else "float32", None)
            else:
                yield from self._matrix(part, precision, self._inputs.get(part.name))

    def _matrix(self, matrix: Matrix, format: str, inputs: Inputs | None) -> Iterator[Piece]:
        """W x is computed as (W / scale) ((x - shift) scale) + W shift.

        The last term is exact, so rounding errors are multiplied only by the part of the input that varies.
        """
        shift, scale = _conditioning(matrix, inputs, _SPREAD_FLOORS[format]) if inputs else (None, None)
        shifted = []
        for chunk in matrix.chunks:
            rows = np.ascontiguousarray(chunk())
            if shift is not None and scale is not None:
                shifted.append((rows * shift).sum(axis=1))
                rows /= scale
            step = max(1, _TASK_WEIGHTS // rows.shape[1] // PANEL) * PANEL
            slices = (rows[start : start + step] for start in range(0, len(rows), step))
            for packed in self._pool.map(partial(_native.pack, format), slices):
                yield matrix.name, format, packed
        biases = [matrix.bias()] if matrix.bias else []
        if shift is not None and scale is not None:
            yield _vector(f"{matrix.name}.shift", shift)
            yield _vector(f"{matrix.name}.scale", scale)
            biases.append(np.concatenate(shifted))
        if biases:
            yield _vector(f"{matrix.name}.bias", np.sum(biases, axis=0))

    def _show(self, line: str) -> None:
        if line != self._shown and hasattr(sys.stderr, "isatty") and sys.stderr.isatty():
            print(f"\r{' ' * len(self._shown)}\r{line}", end="", file=sys.stderr, flush=True)
            self._shown = line


@np.errstate(all="ignore")
def _conditioning(matrix: Matrix, inputs: Inputs, floor: float) -> tuple[Floats, Floats] | tuple[None, None]:
    """The shift and the scale of a matrix's input.

    After the rotation, rounding noise grows with |W / scale| |x scale|. That is least where each column's weights and
    inputs are equally large. The floors keep a column that was idle during calibration from being stretched.
    """
    sizes = np.sqrt(np.sum([np.square(chunk()).sum(axis=0) for chunk in matrix.chunks], axis=0))
    shift, spread = inputs.mean[: len(sizes)], inputs.spread[: len(sizes)]
    scale = np.sqrt((sizes / sizes.mean() + 0.01) / (spread / spread.mean() + floor))
    return (shift, scale) if np.isfinite(scale).all() and np.isfinite(shift).all() else (None, None)


def _vector(name: str, values: Floats) -> Piece:
    return name, "vector", np.pad(values.astype(np.float32), (0, -len(values) % GROUP)).view(np.uint8)

"""Choose each matrix's format, and pack it."""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from unspool import _native
from unspool.backends.native.layout import GROUP, Floats, Matrix, Vector, plan
from unspool.backends.native.shape import Shape
from unspool.backends.native.tensors import TensorFiles

Piece = tuple[str, str, NDArray[np.uint8]]
"""A tensor's name and format, and some of its bytes. A tensor's pieces are consecutive."""


def pack(name: str, paths: list[Path], shape: Shape, precision: str, threads: int) -> Iterator[Piece]:
    parts = plan(TensorFiles(paths), shape)
    for done, part in enumerate(parts, 1):
        if isinstance(part, Vector):
            yield _vector(part.name, part.read())
        else:
            yield from _matrix(part, _format(part, precision))
        if sys.stderr is not None and sys.stderr.isatty():
            line = f"Packing {name} as {precision}, once: {done / len(parts):.0%}"
            print(f"\r{line}", end=f"\r{' ' * len(line)}\r" if done == len(parts) else "", file=sys.stderr, flush=True)


def _format(matrix: Matrix, precision: str) -> str:
    if precision == "exact" or matrix.name == "positions":
        return "bfloat16" if matrix.bfloat else "float32"
    return "int6" if precision == "int4" and matrix.name == "head" else precision


def _vector(name: str, values: Floats) -> Piece:
    return name, "vector", np.pad(values.astype(np.float32), (0, -len(values) % GROUP)).view(np.uint8)


def _matrix(matrix: Matrix, format: str) -> Iterator[Piece]:
    if matrix.bias:
        yield _vector(f"{matrix.name}.bias", matrix.bias())
    for chunk in matrix.chunks:
        yield matrix.name, format, _native.pack(format, np.ascontiguousarray(chunk()))

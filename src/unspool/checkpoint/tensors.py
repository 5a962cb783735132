"""Tensors that are read some rows at a time, whichever format holds them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unspool.errors import InputError

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]


class Blocks(NamedTuple):
    """A tensor's rows as quantised blocks."""

    type: str
    """The ggml type, such as "Q4_K"."""
    read: Callable[[int, int], Bytes]
    """From `start` and `stop` to [stop - start, bytes of a row]."""


@dataclass(frozen=True)
class Tensor:
    """A row runs along the last axis, and rows are counted through all the other axes."""

    origin: str
    """Its own name and its file, for messages."""
    shape: tuple[int, ...]
    read: Callable[[int, int], Floats]
    """From `start` and `stop` to [stop - start, shape[-1]]. Several threads may call it at once."""
    bfloat: bool = False
    """Whether bfloat16 holds all its values exactly."""
    blocks: Blocks | None = None
    transpose_of: "Tensor | None" = None
    gathered_from: "tuple[Sequence[Tensor], NDArray[np.intp]] | None" = None
    """The matrices that its rows come from, and the place of each row in them."""

    def read_all(self) -> Floats:
        return self.read(0, math.prod(self.shape[:-1]))


class TensorInfo(NamedTuple):
    """What the header of a safetensors or GGUF file says about one tensor."""

    name: str
    path: Path
    type: str
    shape: tuple[int, ...]
    offset: int
    size: int

    @property
    def origin(self) -> str:
        return f"{self.name} in {self.path}"

    def read_bytes(self, start: int, stop: int) -> Bytes:
        raw = np.empty(stop - start, np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start)
                count = file.readinto(raw.data)
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error}") from error
        if count != len(raw):
            raise InputError(f"{self.path} was truncated while it was being read")
        return raw


def damaged(path: Path, why: str) -> InputError:
    return InputError(f"{path} is truncated or damaged: {why}. Download or copy it again")

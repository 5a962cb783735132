"""Where weights come from: tensors by name, a slice at a time."""

from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


class Tensor(ABC):
    """A row runs along the last axis, and rows are counted through all the other axes."""

    origin: str
    """Its own name and its file, for messages."""
    shape: tuple[int, ...]
    bfloat: bool
    """Whether bfloat16 holds all its values exactly."""
    block_type: str | None = None
    """The ggml type, such as "Q4_K", if `read_blocks` can give the rows in blocks of that type."""

    @abstractmethod
    def read(self, start: int, stop: int) -> Floats:
        """[stop - start, shape[-1]]. Several threads may call it at once."""

    def read_blocks(self, start: int, stop: int) -> NDArray[np.uint8]:
        """[stop - start, bytes of a row]: the rows that `read` gives, in blocks of the `block_type`."""
        raise NotImplementedError(f"{self.origin} is not stored in blocks")


class Source(ABC):
    """Names and shapes are those of transformers' modules, less the model's prefix, however they are stored."""

    name: str
    """For messages."""
    files: list[Path]
    """All that the weights depend on."""

    @abstractmethod
    def find(self, name: str) -> Tensor | None: ...

    def stored_name(self, name: str) -> str:
        """What to call a tensor that is missing."""
        return name

"""The arithmetic of merging LoRA into one of a model's parameters, some rows at a time.

A row here is one output of a matrix, or one token of an embedding. Rows are counted through a stack of experts.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from unspool.checkpoint.tensors import Floats, Tensor
from unspool.errors import InputError


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    """As transformers stores it."""
    transposed: bool = False
    """Whether that is [inputs, outputs], as in GPT-2."""
    stacked: bool = False
    """Whether its first axis is the experts."""

    @property
    def layout(self) -> tuple[int, int, int]:
        """Experts, outputs and inputs. A convolution's taps count as inputs."""
        experts, outputs, *inputs = self.shape if self.stacked else (1, *self.shape)
        return (experts, inputs[0], outputs) if self.transposed else (experts, outputs, math.prod(inputs))


@dataclass
class LowRank:
    """scale * B A, for `experts` matrices that follow each other from the row `first`."""

    a: Tensor
    b: Tensor
    scale: float
    first: int = 0
    experts: int = 1
    is_embedding: bool = False
    """An embedding's rows are its inputs."""
    magnitude: Tensor | None = None
    """DoRA's length for each row."""

    @property
    def rank(self) -> int:
        return self.a.shape[0] // self.experts

    @property
    def shape(self) -> tuple[int, int]:
        """Of one matrix."""
        outputs, inputs = self.b.shape[0], math.prod(self.a.shape[1:])
        return (inputs, outputs) if self.is_embedding else (outputs, inputs)

    @cached_property
    def _factors(self) -> tuple[Floats, Floats]:
        """[experts, rows, rank] and [experts, rank, columns]."""
        a = read_whole(self.a).reshape(self.experts, self.rank, -1)
        b = read_whole(self.b).reshape(-1, self.rank, self.experts).transpose(2, 0, 1)
        return (a.mT, b.mT) if self.is_embedding else (b, a)

    def add_to(self, rows: Floats, start: int) -> None:
        height = self.shape[0]
        for expert in range(self.experts):
            top = self.first + expert * height
            low, high = max(start - top, 0), min(start + len(rows) - top, height)
            if low >= high:
                continue
            left, right = self._factors
            own = rows[top + low - start : top + high - start]
            # In float64, the order in which a BLAS library adds is lost in the rounding to float32.
            merged = own + (left[expert, low:high].astype(np.float64) * self.scale) @ right[expert].astype(np.float64)
            if self.magnitude is not None:
                lengths = np.maximum(np.linalg.norm(merged, axis=1), np.finfo(np.float32).tiny)
                merged *= (read_whole(self.magnitude).ravel()[low:high] / lengths)[:, None]
            own[:] = merged


@dataclass
class Change:
    """All that an adapter does to one parameter."""

    saved: Tensor | None = None
    """Its values were saved whole, as transformers stores them. `apply` then starts from these."""
    tokens: tuple[list[int], Tensor] | None = None
    """Rows that were trained on their own."""
    updates: list[LowRank] = field(default_factory=list)
    shift: tuple[float, Tensor] | None = None
    """For a bias: the scale and the bias of B."""

    @property
    def only_replaces(self) -> bool:
        return not (self.tokens or self.updates or self.shift)

    def apply(self, rows: Floats, start: int) -> Floats:
        """Change, in place, the rows from `start` on. A vector is one row."""
        if self.tokens:
            ids, trained = self.tokens
            for number, token in enumerate(ids):
                if start <= token < start + len(rows):
                    rows[token - start] = trained.read(number, number + 1)[0]
        for update in self.updates:
            update.add_to(rows, start)
        if self.shift:
            rows += self.shift[0] * read_whole(self.shift[1])
        return rows


def read_whole(tensor: Tensor) -> Floats:
    values = tensor.read_all().reshape(tensor.shape)
    if not np.isfinite(values).all():
        raise InputError(f"{tensor.origin} holds NaN or infinity: its training diverged; take an earlier checkpoint")
    return values

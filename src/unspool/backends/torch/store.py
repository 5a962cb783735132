"""Keys and values for the packed driver: one growing buffer a sequence, shared by forks and copied on write."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

_GRAIN = 16


def capacity_for(length: int) -> int:
    return -(-(length + length // 4) // _GRAIN) * _GRAIN


class Slot(NamedTuple):
    """The form of one token's keys, or values, in one attention call."""

    heads: int
    width: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Slot":
        return cls(tensor.shape[1], tensor.shape[3], tensor.dtype, tensor.device)


Layout: TypeAlias = list[tuple[Slot, Slot]]
"""The keys and the values of each attention call that the model makes."""


class Buffer:
    def __init__(self, capacity: int, layout: Layout) -> None:
        self.layout = layout
        slots = [keys for keys, _ in layout] + [values for _, values in layout]
        self._blocks = [
            torch.empty((len(list(alike)), 1, heads, capacity, width), dtype=dtype, device=device)
            for (heads, width, dtype, device), alike in groupby(slots)
        ]
        """Layers of one form share a tensor, so that a few calls copy or slice all of them."""
        self.size = sum(block.nbytes for block in self._blocks)
        self.tokens = np.zeros(capacity, np.int64)
        self.writes = np.zeros(capacity, np.int64)
        """Which write filled each position. Two buffers hold the same values as far as these agree."""
        self.holders: set[PackedState] = set()
        self.long_rope = False

    @property
    def capacity(self) -> int:
        return len(self.tokens)

    def layers(self, start: int, end: int) -> list[tuple[Tensor, Tensor]]:
        """For each attention call, views of the keys and the values, each [1, heads, end - start, width]."""
        views = [view for block in self._blocks for view in block.narrow(3, start, end - start).unbind()]
        return list(zip(views, views[len(self.layout) :], strict=False))

    @cached_property
    def addresses(self) -> list[int]:
        """Where each tensor of `layers` begins."""
        return [view.data_ptr() for pair in self.layers(0, self.capacity) for view in pair]

    def common_length(self, other: "Buffer", length: int) -> int:
        differing = np.flatnonzero(self.writes[:length] != other.writes[:length])
        return int(differing[0]) if len(differing) else length

    def copy_from(self, source: "Buffer", length: int) -> None:
        start = self.common_length(source, length)
        self.tokens[start:length] = source.tokens[start:length]
        self.writes[start:length] = source.writes[start:length]
        self.long_rope = source.long_rope
        for target, origin in zip(self._blocks, source._blocks, strict=True):
            target.narrow(3, start, length - start).copy_(origin.narrow(3, start, length - start))


@dataclass(eq=False)
class PackedState:
    length: int = 0
    buffer: Buffer | None = field(default=None, repr=False)


class Store:
    def __init__(self) -> None:
        self.used_bytes = 0
        self._writes = 0
        self._spares: list[Buffer] = []
        """Freed since the last step. A dropped beam's buffer differs from its siblings' in the last tokens only."""

    def fork(self, state: PackedState, length: int) -> PackedState:
        child = PackedState(min(length, state.length))
        if child.length and state.buffer:
            self._hold(child, state.buffer)
        return child

    def release(self, state: PackedState) -> None:
        buffer, state.buffer = state.buffer, None
        if buffer is None:
            return
        buffer.holders.remove(state)
        if not buffer.holders:
            self.used_bytes -= buffer.size
            self._spares.append(buffer)
            if not self.used_bytes:
                self.drop_spares()

    def drop_spares(self) -> None:
        self._spares.clear()

    def append(self, state: PackedState, tokens: list[int], layout: Layout) -> Buffer:
        """Make room for `tokens` where no other state reads, and count them as computed."""
        start, end = state.length, state.length + len(tokens)
        buffer = state.buffer
        if buffer is None:
            buffer = Buffer(capacity_for(end), layout)
            self._hold(state, buffer)
        elif any(holder.length > start for holder in buffer.holders):
            buffer = self._move([state], buffer, start, end)
        elif end > buffer.capacity:
            buffer = self._move(list(buffer.holders), buffer, start, end)
        self._writes += 1
        buffer.tokens[start:end] = tokens
        buffer.writes[start:end] = self._writes
        state.length = end
        return buffer

    def _hold(self, state: PackedState, buffer: Buffer) -> None:
        if not buffer.holders:
            self.used_bytes += buffer.size
        buffer.holders.add(state)
        state.buffer = buffer

    def _move(self, states: list[PackedState], source: Buffer, length: int, end: int) -> Buffer:
        related = [
            spare
            for spare in self._spares
            if end <= spare.capacity <= capacity_for(end) and spare.writes[0] == source.writes[0]
        ]
        if related:
            target = max(related, key=lambda spare: spare.common_length(source, length))
            self._spares.remove(target)
        else:
            target = Buffer(capacity_for(end), source.layout)
        target.copy_from(source, length)
        for state in states:
            source.holders.remove(state)
            self._hold(state, target)
        if not source.holders:
            self.used_bytes -= source.size
        return target

"""Drive a model whose attention can be replaced: all feeds go in as one row of tokens, and the cache is ours."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unspool.backends.protocol import Context, Feed, LayerId
from unspool.backends.torch import attention, fields, graphs
from unspool.backends.torch.description import rope_switch
from unspool.backends.torch.store import Layout, PackedState, Store, capacity_for
from unspool.backends.torch.view import Embeddings, Outputs, Steering, View
from unspool.errors import UnspoolError

_MOST_REREADS = 2**20
"""The fused kernels read a run's keys again for each of its tokens. Past this many, torch's attention is faster."""


class PackedDriver:
    attention_name: str | None = attention.NAME

    def __init__(self, view: View, *, fused: bool = False) -> None:
        """With `fused`, runs share the CUDA kernels of `kernels`, and do not get calls of their own."""
        self.view = view
        self.fused = fused
        self.graphs: graphs.Graphs | None = None
        self._layout: Layout = []
        self._uses_kernels = False
        self._store = Store()
        self._rope = rope_switch(view.model)
        self._token_bytes = 0

    def use(self, view: View) -> None:
        """Forget what was learnt from the last view, and go on with this one."""
        self.view, self.graphs, self._layout = view, None, []
        if self.fused and self._rope is None and graphs.is_plain(view.model):
            with suppress(Exception):  # A model that cannot be recorded is called in the usual way.
                self._record()

    def _find_layout(self) -> None:
        step, zero = attention.Step([]), self.view.ids([[0]])
        self._call(step, zero, zero, 1)
        self._layout = step.layout
        slots = [slot for pair in step.layout for slot in pair]
        self._token_bytes = sum(slot.heads * slot.width * slot.dtype.itemsize for slot in slots)
        device = self.view.device
        self._uses_kernels = self.fused and device.type == "cuda" and all(slot.device == device for slot in slots)

    def _record(self) -> None:
        self._find_layout()
        if self._uses_kernels:
            columns = 3 + 2 * len(self._layout)
            self.graphs = graphs.Graphs(self.view, lambda table, keep: self._call_fused(table, keep).logits[0], columns)

    def open(self, context: Context | None) -> PackedState:
        return PackedState()

    def fork(self, state: PackedState, length: int) -> PackedState:
        return self._store.fork(state, length)

    def close(self, state: PackedState) -> None:
        self._store.release(state)

    def used_bytes(self) -> int:
        return self._store.used_bytes

    def bytes_needed(self, length: int) -> int:
        return capacity_for(length) * self._token_bytes

    def supports_field(self, name: str) -> bool:
        # Frequencies that change follow the largest position, and LongRoPE computes a sequence again from its tokens.
        return self._rope is None or name == "layers"

    def forward(self, feeds: Sequence[Feed]) -> Tensor:
        """Make one call of the model. Return the rows of logits of all feeds, end to end."""
        if not self._layout:
            self._find_layout()
        runs = [self._reserve(feed) for feed in feeds]
        self._store.drop_spares()
        tokens = np.concatenate([run.buffer.tokens[run.start : run.end] for run in runs])
        slots = [slot for run in runs for slot in range(run.start, run.end)]
        ends = list(accumulate(run.size for run in runs))
        keep = [place for feed, end in zip(feeds, ends, strict=True) for place in range(end - feed.rows, end)]
        view = self.view
        if self._rope:
            view.reset_rope()
        trailing = not keep or keep[0] == len(tokens) - len(keep)
        kept = max(len(keep), 1) if trailing else view.ids(keep)
        layers = {layer for feed in feeds for layer in feed.layers}
        used_fields = {name for feed in feeds for name in feed.optional_fields()}
        rereads = sum((run.size - 1) * run.end for run in runs)
        if self._uses_kernels and rereads <= _MOST_REREADS and used_fields <= {"layers"}:
            buffers = np.array([[run.buffer.capacity, *run.buffer.addresses] for run in runs], np.int64)
            table = np.column_stack([tokens, slots, buffers.repeat([run.size for run in runs], 0)])
            if self.graphs and not layers and self.graphs.can_replay(len(table)):
                return self.graphs.replay(table, kept)[: len(keep)]
            outputs = self._call_fused(torch.from_numpy(table).to(view.device), kept, layers)
        else:
            positions, embeddings, steering = _own_inputs(feeds, runs) if used_fields else ([slots], {}, [])
            step = attention.Step(self._layout, runs)
            outputs = self._call(step, view.ids(tokens[None]), view.ids(positions), kept, layers, embeddings, steering)
        for feed, end in zip(feeds, ends, strict=True):
            for layer in feed.layers:
                feed.hidden_states[layer] = outputs.hidden_states[layer][0, end - len(feed.tokens) : end]
        return outputs.logits[0, : len(keep)]

    def _reserve(self, feed: Feed) -> attention.PackedRun:
        state, tokens = feed.state, list(feed.tokens)
        end, rope = state.length + len(tokens), self._rope
        long_rope = rope is not None and not rope.keeps_changing and end > rope.length
        if state.buffer is not None and state.buffer.layout != self._layout:
            raise UnspoolError("the model moved to another device or type in the middle of this request")
        if state.buffer is not None and state.buffer.long_rope != long_rope:
            # The stored keys were rotated by the other set of frequencies.
            tokens = state.buffer.tokens[: state.length].tolist() + tokens
            self._store.release(state)
            state.length = 0
        buffer = self._store.append(state, tokens, self._layout)
        buffer.long_rope = long_rope
        return attention.PackedRun(buffer, end - len(tokens), end, feed.spans)

    def _call_fused(self, table: Tensor, keep: int | Tensor, layers: Collection[LayerId] = ()) -> Outputs:
        """`kernels` describes the table."""
        tokens, positions = table.T[:2, None].contiguous()
        return self._call(attention.Step(self._layout, table=table), tokens, positions, keep, layers)

    def _call(self, step: attention.Step, tokens: Tensor, positions: Tensor, *request: Any) -> Outputs:
        """Take tokens [1, tokens] and their positions. `request` is the rest of the arguments of `View.run`."""
        inputs = {"input_ids": tokens, "position_ids": positions, "cache": attention.NoCache(), "use_cache": False}
        previous = attention.current_step.set(step)
        try:
            outputs = self.view.run(inputs, *request)
        finally:
            attention.current_step.reset(previous)
        if not step.layer:
            name = type(self.view.model).__name__
            raise UnspoolError(f"{name} no longer calls the attention function; load it again")
        return outputs


def _own_inputs(feeds: Sequence[Feed], runs: list[attention.PackedRun]) -> tuple[Any, Embeddings, list[Steering]]:
    """The positions, the given embeddings and the steering of the row that these feeds make."""
    pieces, embeddings, steering, end = [], {}, [], 0
    for feed, run in zip(feeds, runs, strict=True):
        start, end = end, end + run.size
        pieces.append(range(run.start, run.end) if feed.positions is None else feed.positions)
        embeddings.update({(0, start + index): vector for index, vector in (feed.embeddings or {}).items()})
        if feed.steer:
            steering.append(Steering(feed.steer, 0, slice(end - feed.steered, end)))
    return fields.position_ids(pieces, 1), embeddings, steering

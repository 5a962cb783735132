"""Drive a model whose attention can be replaced: all feeds go in as one row of tokens, and the cache is ours."""

from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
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
        self._on_one_gpu = False
        self._store = Store()
        self._rope = rope_switch(view.model)
        self._token_bytes = 0

    def use(self, view: View | None) -> None:
        """Forget what was learnt from the last view, and go on with this one."""
        self.graphs, self._layout = None, []
        if view is None:
            vars(self).pop("view", None)
            return
        self.view = view
        if self.fused and self._rope is None and graphs.is_plain(view.model):
            with suppress(Exception):  # A model that cannot be recorded is called in the usual way.
                self._record()

    def _record(self) -> None:
        state = self.open(None)
        try:
            self.forward([Feed(state, [0])])  # This shows the layout.
        finally:
            self.close(state)
        if self._fits([]):
            call = partial(_call_fused, self.view, self._layout)
            columns = 3 + 2 * len(self._layout)
            self.graphs = graphs.Graphs(self.view, lambda table, keep: call(table, keep).logits[0], columns)

    def open(self, context: Context | None) -> PackedState:
        return PackedState()

    def fork(self, state: PackedState, length: int) -> PackedState:
        return self._store.fork(state, length)

    def close(self, state: PackedState) -> None:
        self._store.release(state)

    def used_bytes(self) -> int:
        return self._store.used_tokens * self._token_bytes

    def bytes_needed(self, length: int) -> int:
        return capacity_for(length) * self._token_bytes

    def supports_field(self, name: str) -> bool:
        # Frequencies that change follow the largest position, and LongRoPE computes a sequence again from its tokens.
        return self._rope is None or name == "layers"

    def forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        runs = [self._reserve(feed) for feed in feeds]
        self._store.drop_spares()
        groups: dict[Hashable, list[int]] = {}
        for index, run in enumerate(runs):
            groups.setdefault(self._frequencies(run.start + run.size), []).append(index)
        results: dict[int, Tensor] = {}
        for group in groups.values():
            logits = self._run([runs[index] for index in group], [feeds[index] for index in group])
            results.update(zip(group, logits, strict=True))
        return [results[index] for index in range(len(feeds))]

    def _frequencies(self, end: int) -> Hashable:
        """Runs may share a call only where this agrees, since the model reads the largest position in the call."""
        if self._rope is None or end <= self._rope.length:
            return None
        return end if self._rope.keeps_changing else "long"

    def _reserve(self, feed: Feed) -> attention.PackedRun:
        state, tokens = feed.state, list(feed.tokens)
        long_rope = self._frequencies(state.length + len(tokens)) == "long"
        if state.buffer is not None and state.buffer.long_rope != long_rope:
            # The stored keys were rotated by the other set of frequencies.
            tokens = state.buffer.tokens[: state.length].tolist() + tokens
            self._store.release(state)
            state.length = 0
        start = state.length
        buffer = self._store.append(state, tokens)
        buffer.long_rope = long_rope
        return attention.PackedRun(buffer, start, len(tokens), feed.spans)

    def _run(self, runs: list[attention.PackedRun], feeds: list[Feed]) -> Sequence[Tensor]:
        """Make one call of the model. Return each feed's logits, and give it its hidden states."""
        tokens: list[int] = []
        slots: list[int] = []
        keep: list[int] = []
        ends: list[int] = []
        for run, feed in zip(runs, feeds, strict=True):
            tokens += run.buffer.tokens[run.start : run.start + run.size].tolist()
            slots += range(run.start, run.start + run.size)
            keep += range(len(tokens) - feed.rows, len(tokens))
            ends.append(len(tokens))
        view = self.view
        if self._rope:
            view.reset_rope()
        trailing = not keep or keep[0] == len(tokens) - len(keep)
        kept = max(len(keep), 1) if trailing else view.ids(keep)
        rows = [feed.rows for feed in feeds]
        layers = {layer for feed in feeds for layer in feed.layers}
        used_fields = {name for feed in feeds for name in feed.optional_fields()}
        rereads = sum((run.size - 1) * (run.start + run.size) for run in runs)
        if self._fits(runs) and rereads <= _MOST_REREADS and used_fields <= {"layers"}:
            table = self._table(runs, tokens, slots)
            if self.graphs and not layers and self.graphs.can_replay(len(table)):
                return self.graphs.replay(table, kept)[: len(keep)].split_with_sizes(rows)
            outputs = _call_fused(view, self._layout, torch.from_numpy(table).to(view.device), kept, layers)
        else:
            positions, embeddings = _own_inputs(feeds, slots, ends) if used_fields else ([slots], None)
            steering = [
                Steering(feed.steer, 0, slice(end - feed.steered, end))
                for feed, end in zip(feeds, ends, strict=True)
                if feed.steer
            ]
            step = attention.Step(runs)
            outputs = _call(view, step, view.ids([tokens]), view.ids(positions), kept, layers, embeddings, steering)
            self._learn(runs[0].buffer.layout)
        for feed, end in zip(feeds, ends, strict=True):
            for layer in feed.layers:
                feed.hidden_states[layer] = outputs.hidden_states[layer][0, end - len(feed.tokens) : end]
        return outputs.logits[0, : len(keep)].float().split_with_sizes(rows)

    def _learn(self, layout: Layout) -> None:
        if layout != self._layout:
            self.graphs, self._layout = None, list(layout)
            self._token_bytes = sum(slot.heads * slot.width * slot.dtype.itemsize for pair in layout for slot in pair)
            device = self.view.device
            self._on_one_gpu = device.type == "cuda" and all(slot.device == device for pair in layout for slot in pair)

    def _fits(self, runs: list[attention.PackedRun]) -> bool:
        """Whether the fused kernels can run on these buffers, which may date from before a change to the model."""
        if not (self.fused and self._layout and self._on_one_gpu):
            return False
        return all(run.buffer.layout == self._layout or not run.buffer.layout for run in runs)

    def _table(self, runs: list[attention.PackedRun], tokens: list[int], positions: list[int]) -> NDArray[np.int64]:
        """A row for each token: its id, its position, and its buffer's capacity and addresses."""
        for run in runs:
            if not run.buffer.layers:
                run.buffer.allocate(self._layout)
        buffers = np.array([[run.buffer.capacity, *run.buffer.addresses] for run in runs], np.int64)
        return np.column_stack([tokens, positions, buffers.repeat([run.size for run in runs], 0)])


def _own_inputs(feeds: list[Feed], slots: list[int], ends: list[int]) -> tuple[NDArray[np.int64], Embeddings]:
    """The positions and the given embeddings of a row in which the feeds end at `ends`."""
    pieces, embeddings = [], {}
    for feed, (start, end) in zip(feeds, pairwise([0, *ends]), strict=True):
        pieces.append(slots[start:end] if feed.positions is None else feed.positions)
        embeddings.update({(0, start + index): vector for index, vector in (feed.embeddings or {}).items()})
    return fields.position_ids(pieces, 1), embeddings


def _call_fused(
    view: View, layout: Layout, table: Tensor, keep: int | Tensor, layers: Collection[LayerId] = ()
) -> Outputs:
    tokens, positions = table.T[:2, None].contiguous()
    return _call(view, attention.Step([], table, layout), tokens, positions, keep, layers)


def _call(view: View, step: attention.Step, tokens: Tensor, positions: Tensor, *request: Any) -> Outputs:
    """Take tokens [1, tokens] and their positions. `request` is the rest of the arguments of `View.run`."""
    inputs: dict[str, Any] = {"input_ids": tokens, "position_ids": positions}
    inputs |= {"cache": attention.NoCache(), "use_cache": False}
    previous = attention.current_step.set(step)
    try:
        outputs = view.run(inputs, *request)
    finally:
        attention.current_step.reset(previous)
    if not step.layer:
        raise UnspoolError(f"{type(view.model).__name__} no longer calls the attention function; load it again")
    return outputs

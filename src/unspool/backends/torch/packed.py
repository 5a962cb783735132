"""Drive a model whose attention can be replaced: all feeds go in as one row of tokens, and the cache is ours."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from unspool.backends.protocol import Context, Feed
from unspool.backends.torch import attention
from unspool.backends.torch.description import rope_switch
from unspool.backends.torch.store import PackedState, Store, capacity_for
from unspool.backends.torch.view import View
from unspool.errors import UnspoolError


class PackedDriver:
    attention_name: str | None = attention.NAME

    def __init__(self, view: View) -> None:
        self.view = view
        self._store = Store()
        self._rope = rope_switch(view.model)
        self._token_bytes = 0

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

    def forward(self, feeds: Sequence[Feed], hidden: bool = False) -> list[Tensor]:
        groups: dict[Hashable, dict[int, attention.Run]] = {}
        for index, feed in enumerate(feeds):
            run = self._reserve(feed.state, list(feed.tokens))
            groups.setdefault(self._frequencies(run.start + run.size), {})[index] = run
        self._store.drop_spares()
        results: dict[int, Tensor] = {}
        for group in groups.values():
            rows = [feeds[index].rows for index in group]
            results.update(
                zip(group, self._run(list(group.values()), rows, hidden).split_with_sizes(rows), strict=True)
            )
        return [results[index] for index in range(len(feeds))]

    def _frequencies(self, end: int) -> Hashable:
        """Runs may share a call only where this agrees, since the model reads the largest position in the call."""
        if self._rope is None or end <= self._rope.length:
            return None
        return end if self._rope.keeps_changing else "long"

    def _reserve(self, state: PackedState, tokens: list[int]) -> attention.Run:
        long_rope = self._frequencies(state.length + len(tokens)) == "long"
        if state.buffer is not None and state.buffer.long_rope != long_rope:
            # The stored keys were rotated by the other set of frequencies.
            tokens = state.buffer.tokens[: state.length].tolist() + tokens
            self._store.release(state)
            state.length = 0
        start = state.length
        buffer = self._store.append(state, tokens)
        buffer.long_rope = long_rope
        return attention.Run(buffer, start, len(tokens))

    def _run(self, runs: list[attention.Run], rows: list[int], hidden: bool) -> Tensor:
        tokens: list[int] = []
        positions: list[int] = []
        keep: list[int] = []
        for (buffer, start, size), count in zip(runs, rows, strict=True):
            tokens += buffer.tokens[start : start + size].tolist()
            positions += range(start, start + size)
            keep += range(len(tokens) - count, len(tokens))
        view = self.view
        if self._rope:
            view.reset_rope()
        inputs: dict[str, Any] = {"input_ids": view.ids([tokens]), "position_ids": view.ids([positions])}
        inputs |= {"cache": attention.NoCache(), "use_cache": False}
        trailing = not keep or keep[0] == len(tokens) - len(keep)
        step = attention.Step(runs)
        token = attention.current_step.set(step)
        try:
            values, _ = view.run(inputs, max(len(keep), 1) if trailing else view.ids(keep), hidden)
        finally:
            attention.current_step.reset(token)
        if not step.layer:
            raise UnspoolError(f"{type(view.model).__name__} no longer calls the attention function; load it again")
        self._token_bytes = step.token_bytes
        return values[0, : len(keep)]

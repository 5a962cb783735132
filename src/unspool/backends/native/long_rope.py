"""LongRoPE, which turns all of a sequence's positions by other angles once it has passed the trained length.

Each row of logits is what transformers gives for that row's own prefix, so it depends on nothing that follows. A state
that crosses the length is computed again from its tokens.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unspool import _native
from unspool.backends.protocol import Array, Feed
from unspool.errors import InputError


@dataclass(eq=False)
class LongRopeState:
    model: _native.Model
    inner: _native.State
    tokens: list[int] = field(default_factory=list)
    steering: dict[int, Mapping[int, Array]] = field(default_factory=dict)
    """By position, for the tokens that were steered."""

    @property
    def length(self) -> int:
        return self.inner.length


class LongRopeModel:
    """Stands in for a compiled model, over two that share their weights and threads."""

    def __init__(self, short: _native.Model, long: _native.Model, longest_short: int) -> None:
        self._short, self._long, self._longest_short = short, long, longest_short
        self.bytes_needed, self.head, self.head_weights = short.bytes_needed, short.head, short.head_weights

    def used_bytes(self) -> int:
        return self._short.used_bytes() + self._long.used_bytes()

    def for_length(self, length: int) -> _native.Model:
        return self._long if length > self._longest_short else self._short

    def open(self) -> LongRopeState:
        return LongRopeState(self._short, self._short.open())

    def fork(self, state: LongRopeState, length: int) -> LongRopeState:
        # A fork near the start of a long sequence will most likely stay short, so the long model's keys are useless.
        is_useless = state.model is self._long and length < self._longest_short <= state.length
        inner = state.model.fork(state.inner, min(length, 0) if is_useless else length)
        steering = {position: steer for position, steer in state.steering.items() if position < inner.length}
        return LongRopeState(state.model, inner, state.tokens[: inner.length], steering)

    def close(self, state: LongRopeState) -> None:
        state.model.close(state.inner)

    def shutdown(self) -> None:
        self._short.shutdown()
        self._long.shutdown()

    def growth(self, state: LongRopeState, count: int, tentative: int) -> int:
        if state.model is self._long and state.length >= self._longest_short:
            return self._long.growth(state.inner, count, tentative)
        return self.bytes_needed(state.length + count, 0)

    def forward(self, feeds: Sequence[Feed]) -> list[NDArray[np.float32]]:
        if not all(isinstance(feed.state, LongRopeState) for feed in feeds):
            raise InputError("a feed's state must come from open or fork")
        results: list[list[NDArray[np.float32]]] = [[] for _ in feeds]
        pieces = [self._pieces(feed) for feed in feeds]
        for side, model in enumerate((self._short, self._long)):
            own = {index: piece for index, pair in enumerate(pieces) if (piece := pair[side])}
            for piece in own.values():
                self._move(piece.state, model)
            rows = model.forward([replace(piece, state=piece.state.inner) for piece in own.values()])
            for (index, piece), values in zip(own.items(), rows, strict=True):
                piece.state.tokens += map(int, piece.tokens)
                if piece.steer:
                    end = piece.state.length
                    piece.state.steering |= dict.fromkeys(range(end - piece.steered, end), piece.steer)
                results[index].append(values)
        for feed, (first, rest) in zip(feeds, pieces, strict=True):
            if first and rest:
                for layer in set(feed.layers):
                    feed.hidden_states[layer] = np.concatenate([first.hidden_states[layer], rest.hidden_states[layer]])
        return [values[0] if len(values) == 1 else np.concatenate(values) for values in results]

    def _pieces(self, feed: Feed) -> tuple[Feed | None, Feed | None]:
        """The part of a feed for the short model, and the part for the long one."""
        size = len(feed.tokens)
        short = min(size, max(0, self._longest_short - feed.state.length))
        long = size - short
        short_rows = max(0, feed.rows - long)
        reads_short_part = short_rows or (short and feed.layers)
        if not reads_short_part and (long or feed.prompt_length > self._longest_short):
            return None, feed
        if not long:
            return feed, None
        first = replace(feed, tokens=feed.tokens[:short], rows=short_rows, tentative=0, hidden_states={})
        first.steered = max(0, feed.steered - long)
        rows, tentative, steered = min(feed.rows, long), min(feed.tentative, long), min(feed.steered, long)
        return first, replace(feed, tokens=feed.tokens[short:], rows=rows, tentative=tentative, steered=steered)

    def _move(self, state: Any, model: _native.Model) -> None:
        if state.model is not model:
            state.model.close(state.inner)
            state.model, state.inner = model, model.open()
            for _, run in groupby(range(len(state.tokens)), lambda position: id(state.steering.get(position))):
                tokens = [state.tokens[position] for position in run]
                model.forward(
                    [Feed(state.inner, tokens, 0, steer=state.steering.get(state.length), steered=len(tokens))]
                )

"""A back end from a step function and its state."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unspool.backends.adapters import arrays
from unspool.backends.adapters.base import Adapter, UserCall, check_batch_axis, positions_by_key
from unspool.backends.protocol import Array, Backend, Context, Feed, check_fields
from unspool.errors import InputError


def from_recurrent(
    step: Callable[..., Any],
    initial_state: Any,
    vocab_size: int,
    *,
    batch_axis: int | None = None,
    prefix_cache: bool = False,
    context_length: int | None = None,
) -> Backend:
    """Wrap `step(token, state) -> (logits, state)`, which takes one id and may change the state in place.

    `initial_state` is any nesting of arrays or tensors, or a callable that makes one. With `batch_axis`, each array has
    size 1 on that axis, and `step` gets B ids as an array, gets B states joined on that axis, and returns logits
    [B, vocab_size]. Set `prefix_cache` only if the weights no longer change.
    """
    return RecurrentBackend(step, initial_state, vocab_size, batch_axis, prefix_cache, context_length)


@dataclass
class _Carried:
    context: Context | None
    length: int = 0
    value: Any = None
    size: int = 0
    before_drafts: "_Carried | None" = None

    def copy(self) -> "_Carried":
        return _Carried(self.context, self.length, arrays.duplicate_with_views(self.value), self.size)


class RecurrentBackend(Adapter):
    name = "recurrent"

    def __init__(
        self,
        step: Callable[..., Any],
        initial_state: Any,
        vocab_size: int,
        batch_axis: int | None,
        prefix_cache: bool,
        context_length: int | None,
    ) -> None:
        self._step = UserCall(step, "step", "token", "state")
        make = initial_state if callable(initial_state) else lambda: initial_state
        self._initial = UserCall(make, "initial_state")
        super().__init__([self._step, self._initial], vocab_size, context_length)
        self._batch_axis = check_batch_axis(batch_axis)
        self._module = next(iter(arrays.modules_behind(step)), None)
        self._prefix_cache = prefix_cache

    def weights_version(self) -> Hashable | None:
        return 0 if self._prefix_cache else None

    def open(self, context: Context | None) -> _Carried:
        return _Carried(context)

    def fork(self, state: _Carried, length: int) -> _Carried:
        for source in (state, state.before_drafts):
            if source is not None and source.length <= length:
                self._used += source.size
                return source.copy()
        return _Carried(state.context)

    def close(self, state: _Carried) -> None:
        self.resize(state, 0)
        state.value = state.before_drafts = None

    def forward(self, feeds: Sequence[Feed]) -> list[Array]:
        check_fields(self, feeds)
        logits = [np.empty((feed.rows, self.vocab_size), np.float32) for feed in feeds]
        with arrays.without_gradients():
            for feed in feeds:
                if not feed.state.length:
                    feed.state.value = arrays.duplicate_with_views(self._initial(feed.state.context))
            contexts = (self._step.context_key(feed.state.context) for feed in feeds)
            for group in positions_by_key(range(len(feeds)) if self._batch_axis is None else contexts):
                self._advance([feeds[index] for index in group], [logits[index] for index in group])
        for feed in feeds:
            self._state_bytes = arrays.size_of(feed.state.value)
            self.resize(feed.state, self._state_bytes)
        return logits

    def _advance(self, feeds: list[Feed], logits: list[Array]) -> None:
        for offset in range(max(len(feed.tokens) for feed in feeds)):
            active = [(feed, out) for feed, out in zip(feeds, logits, strict=True) if offset < len(feed.tokens)]
            for feed, _ in active:
                if offset == len(feed.tokens) - feed.tentative:
                    feed.state.before_drafts = feed.state.copy()
            states = [feed.state for feed, _ in active]
            tokens = [int(feed.tokens[offset]) for feed, _ in active]
            rows = self._step_one(states[0], tokens[0]) if self._batch_axis is None else self._step_many(states, tokens)
            for (feed, out), row in zip(active, rows, strict=True):
                feed.state.length += 1
                if (place := offset - len(feed.tokens) + feed.rows) >= 0:
                    out[place] = row

    def _call_step(self, context: Context | None, token: Any, value: Any) -> Sequence[Any]:
        output = self._step(context, token, value)
        if not isinstance(output, tuple | list) or len(output) != 2:
            raise InputError(f"step(token, state) must return (logits, state), not a {type(output).__name__}")
        return output

    def _step_one(self, state: _Carried, token: int) -> Array:
        output, state.value = self._call_step(state.context, token, state.value)
        return self.read_logits(output, self._step, 1, 1)[0]

    def _step_many(self, states: list[_Carried], tokens: list[int]) -> Array:
        """States that grow, or that count their steps in a number, can be joined only if their layouts are equal."""
        rows = np.empty((len(states), self.vocab_size), np.float32)
        for group in positions_by_key(arrays.layout(state.value) for state in states):
            rows[group] = self._step_joined([states[index] for index in group], [tokens[index] for index in group])
        return rows

    def _step_joined(self, states: list[_Carried], tokens: list[int]) -> Array:
        axis = self._batch_axis or 0
        joined = arrays.map_arrays(lambda *parts: arrays.concatenate(parts, axis), *(state.value for state in states))
        ids = arrays.ids_like(tokens, next(arrays.arrays_in(joined), self._module))
        output, joined = self._call_step(states[0].context, ids, joined)
        rows = self.read_logits(output, self._step, 1, 1, len(states))[:, 0]
        arrays.layout(joined)  # It refuses what cannot be split.
        for index, state in enumerate(states):
            state.value = arrays.map_arrays(lambda whole, row=index: _take(whole, axis, row, len(states)), joined)
        return rows


def _take(whole: Any, axis: int, row: int, count: int) -> Any:
    if not -whole.ndim <= axis < whole.ndim or whole.shape[axis] != count:
        raise InputError(f"each array of the state needs size {count} on batch_axis {axis}, not {list(whole.shape)}")
    return arrays.duplicate(arrays.row_of(whole, axis, row))

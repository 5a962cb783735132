"""A back end from a module that keeps its state in its own attributes."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from unspool.backends.adapters import arrays
from unspool.backends.adapters.attributes import Attributes, Copier, StateBatch, can_hold_state, has_own_attributes
from unspool.backends.adapters.base import Adapter, UserCall, check_batch_axis, positions_by_key
from unspool.backends.protocol import Array, Backend, Context, Cuts, Feed, check_fields
from unspool.errors import InputError

_MEASURE_EVERY = 16
_NOT_BEGUN = StateBatch([])
_BATCH_TOLERANCE = 0.03
"""Of the largest logit. In bfloat16, the kernels for a batch round that differently."""
_FLOOR = -1e4
_locks: "weakref.WeakValueDictionary[tuple[int, int], threading.RLock]" = weakref.WeakValueDictionary()
"""By process and module, since two back ends may wrap one module."""


def from_stateful(
    module: Any,
    step: Callable[..., Any],
    reset: Callable[..., Any],
    vocab_size: int,
    *,
    shared: Collection[str] = (),
    batch_axis: int | None = None,
    context_length: int | None = None,
) -> Backend:
    """Wrap a module whose `step(ids[1, T]) -> logits[1, T, V]` changes its attributes, and whose `reset()` clears them.

    Each sequence has its own copy of the attributes of the module and of the objects inside it, swapped in for a call.
    Torch parameters, read-only arrays and attributes named in `shared` are not copied. `step` gets the whole prompt in
    one call and then one token a call, as a tensor if the module holds any, else as a NumPy array.

    With `batch_axis`, `reset` leaves each array of the state with size 1 on that axis. `step` then gets ids [B, T], and
    finds B sequences' arrays joined on it.
    """
    return StatefulBackend(module, step, reset, vocab_size, shared, batch_axis, context_length)


@dataclass
class _Swapped:
    context: Context | None
    length: int = 0
    batch: StateBatch = _NOT_BEGUN
    row: int = 0
    size: int = 0


class StatefulBackend(Adapter):
    name = "stateful"

    def __init__(
        self,
        module: Any,
        step: Callable[..., Any],
        reset: Callable[..., Any],
        vocab_size: int,
        shared: Collection[str],
        batch_axis: int | None,
        context_length: int | None,
    ) -> None:
        if not has_own_attributes(module):
            raise InputError(
                f"module must be an instance of your class, with attributes of its own, not a {type(module).__name__}"
            )
        self._step = UserCall(step, "step", "ids")
        self._reset = UserCall(reset, "reset")
        super().__init__([self._step, self._reset], vocab_size, context_length)
        self._module = module
        self._shared = {shared} if isinstance(shared, str) else set(shared)
        self._lock = _locks.setdefault((os.getpid(), id(module)), threading.RLock())
        with self._lock:
            parts = self._parts()
        names = {name for part in parts for name in [*vars(part), *vars(part).get("_buffers", ())]}
        if missing := self._shared - names:
            raise InputError(f"shared names {sorted(missing)}, but the module has no such attribute")
        modules = [part for part in parts if arrays.is_module(part)]
        if modules:
            # What every torch module has (parameters, hooks) belongs to no sequence.
            self._shared |= set(vars(sys.modules["torch"].nn.Module())) - {"_buffers", "_modules", "training"}
        tensors = (item for part in parts for item in vars(part).values() if arrays.is_tensor(item))
        self._example = modules[0] if modules else next(tensors, None)
        self._batch_axis = check_batch_axis(batch_axis)
        self._copier = Copier(self._shared, batch_axis)
        self._is_checked = False

    def _check_mode(self) -> None:
        """Each sequence's attributes are in evaluation mode."""

    def cuts(self, context: Context | None) -> Cuts:
        return "fixed"

    def open(self, context: Context | None) -> _Swapped:
        return _Swapped(context)

    def fork(self, state: _Swapped, length: int) -> _Swapped:
        if length < state.length:
            return _Swapped(state.context)
        self._used += state.size
        return _Swapped(state.context, state.length, self._copier.gather([(state.batch, state.row)]), 0, state.size)

    def close(self, state: _Swapped) -> None:
        self.resize(state, 0)
        state.batch = _NOT_BEGUN

    def forward(self, feeds: Sequence[Feed]) -> list[Array]:
        check_fields(self, feeds)
        with self._lock, arrays.without_gradients():
            if self._batch_axis is not None and not self._is_checked:
                self._check_batching(feeds[0])
                self._is_checked = True
            if self._batch_axis is not None:
                return self._advance_in_batches(feeds)
            logits = [] if self._is_checked else [self._advance_watching(feeds[0])]
            self._is_checked = True
            return logits + [self._advance(feed) for feed in feeds[len(logits) :]]

    def _advance_in_batches(self, feeds: Sequence[Feed]) -> list[Array]:
        """Sequences stay joined between calls, so nothing is copied while the same ones go on together."""
        for feed in feeds:
            self._begin(feed.state)
        join_keys = self._copier.join_keys([feed.state.batch for feed in feeds])
        contexts = [self._step.context_key(feed.state.context) for feed in feeds]
        lengths = [len(feed.tokens) for feed in feeds]
        logits: dict[int, Array] = {}
        for positions in positions_by_key(zip(lengths, contexts, join_keys, strict=True)):
            group = [feeds[position] for position in positions]
            self._join(group)
            group.sort(key=lambda feed: feed.state.row)
            logits.update(zip(map(id, group), self._step_together(group), strict=True))
        return [logits[id(feed)] for feed in feeds]

    def _join(self, feeds: list[Feed]) -> None:
        states, batch = [feed.state for feed in feeds], feeds[0].state.batch
        if batch.rows != len(states) or any(state.batch is not batch for state in states):
            batch = self._copier.gather([(state.batch, state.row) for state in states])
            for row, state in enumerate(states):
                state.batch, state.row = batch, row

    def _check_batching(self, feed: Feed) -> None:
        """A sequence that starts in a batch and goes on alone must give what it gives alone throughout."""
        tokens = [feed.tokens[0], feed.tokens[-1]]
        others = [(token + 1) % self.vocab_size for token in tokens]

        def second_step(start: Callable[[Feed], object]) -> Array:
            with self._scratch(feed) as state:
                start(Feed(state, tokens))
                self._join([Feed(state, ())])
                return _finite(self._advance(Feed(state, tokens[-1:])))

        def start_alone(own: Feed) -> None:
            self._advance_watching(own)
            self._copier.learn_constants(own.state.batch)

        def start_in_batch(own: Feed) -> None:
            with self._scratch(feed) as other:
                self._advance_in_batches([Feed(other, others), own])

        advice = (
            f"with batch_axis={self._batch_axis}, reset() must leave each array of the state with size 1 on that axis, "
            "and step must treat the rows of ids[B, T] apart"
        )
        alone = second_step(start_alone)
        try:
            batched = second_step(start_in_batch)
        except Exception as error:
            raise InputError(f"{advice}; a batch of 2 gave {type(error).__name__}: {error}") from error
        differs = np.abs(alone - batched).max() > _BATCH_TOLERANCE * np.abs(alone[alone > _FLOOR]).max(initial=0)
        if differs and np.array_equal(alone, second_step(self._advance)):
            raise InputError(f"{advice}; in a batch of 2, a sequence got other logits than alone")

    @contextmanager
    def _scratch(self, like: Feed) -> Iterator[_Swapped]:
        state = self.open(like.state.context)
        try:
            yield state
        finally:
            self.close(state)

    def _advance_watching(self, feed: Feed) -> Array:
        """A first step that changes parameters, or no attribute, may keep its state where it cannot be swapped."""
        self._begin(feed.state)
        attributes, parameters = self._checksums(feed.state)
        logits = self._advance(feed)
        new_attributes, new_parameters = self._checksums(feed.state)
        if attributes == new_attributes or parameters != new_parameters:
            self._check_isolation(feed)
        return logits

    def _checksums(self, state: _Swapped) -> tuple[Hashable, Hashable]:
        parameters = [own.get("_parameters") for _, own in state.batch.attributes]
        return arrays.checksum(self._copier.own(state.batch)), arrays.checksum(parameters)

    def _check_isolation(self, feed: Feed) -> None:
        """Run a sequence alone, and with another one in between its steps."""
        tokens = list(feed.tokens)
        others = [(tokens[-1] + 1) % self.vocab_size]

        def second_step(*between: list[int]) -> Array:
            with self._scratch(feed) as own, self._scratch(feed) as other:
                for state, ids in [(own, tokens), *((other, ids) for ids in between)]:
                    self._advance(Feed(state, ids))
                return _finite(self._advance(Feed(own, tokens[-1:])))

        alone, disturbed, again = second_step(), second_step(tokens, others), second_step()
        # A model that does not repeat itself draws random numbers, and cannot be judged.
        if np.array_equal(alone, again) and not np.allclose(alone, disturbed, rtol=1e-5, atol=1e-6):
            raise InputError(
                f"step keeps state outside the attributes of this {type(self._module).__name__}, so sequences would "
                "leak into each other: move it out of torch parameters, globals and closures into a buffer or attribute"
            )

    def _begin(self, state: _Swapped) -> None:
        if state.batch is not _NOT_BEGUN:
            return
        state.batch = StateBatch(self._copier.copy([(part, vars(part)) for part in self._parts()]))
        for part, attributes in state.batch.attributes:
            if arrays.is_module(part):
                attributes["training"] = False
        with _swapped_in(state.batch.attributes):
            self._reset(state.context)

    def _advance(self, feed: Feed) -> Array:
        self._begin(feed.state)
        return self._step_together([feed])[0]

    def _step_together(self, feeds: list[Feed]) -> list[Array]:
        """The feeds are all the rows of one batch, in order."""
        first: _Swapped = feeds[0].state
        length, rows = len(feeds[0].tokens), max(feed.rows for feed in feeds)
        with _swapped_in(first.batch.attributes):
            output = self._step(first.context, arrays.ids_like([list(feed.tokens) for feed in feeds], self._example))
        is_measured = not first.length or (first.length + length) % _MEASURE_EVERY == 0
        if is_measured:
            self._state_bytes = arrays.size_of(self._copier.own(first.batch)) // len(feeds)
        for feed in feeds:
            feed.state.length += length
            if is_measured:
                self.resize(feed.state, self._state_bytes)
        logits = self.read_logits(output, self._step, length, rows, len(feeds) if len(feeds) > 1 else None)
        if logits.shape[1] < rows:
            raise InputError(f"scoring needs step(ids) to return logits of shape [1, T, {self.vocab_size}]")
        return [own[rows - feed.rows :] for feed, own in zip(feeds, logits, strict=True)]

    def _parts(self) -> list[Any]:
        """The module and the objects inside it. They keep their identity, since `step` may refer to any of them."""
        parts, seen, waiting = [], set(), [self._module]
        while waiting:
            value = waiting.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if value is self._module or can_hold_state(value):
                parts.append(value)
                waiting += [item for name, item in vars(value).items() if name not in self._shared]
            elif arrays.is_container(value):
                waiting += arrays.children(value)
        return parts


def _finite(logits: Array) -> Array:
    return np.nan_to_num(logits, posinf=0, neginf=0).clip(_FLOOR)


@contextmanager
def _swapped_in(attributes: Attributes) -> Iterator[None]:
    owners = [(part, part.__dict__) for part, _ in attributes]
    try:
        for part, own in attributes:
            object.__setattr__(part, "__dict__", own)
        yield
    finally:
        for part, own in owners:
            object.__setattr__(part, "__dict__", own)

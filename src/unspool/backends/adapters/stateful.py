"""A back end from a module that keeps its state in its own attributes. To the adapter, they are its cache."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from unspool.backends.adapters import arrays, probe
from unspool.backends.adapters.base import WHOLE_PROMPTS, Adapter, check_batch_axis
from unspool.backends.adapters.calls import UserCall
from unspool.backends.adapters.rows import CacheRows, Path, can_hold_state, has_own_attributes
from unspool.backends.batches import Batch, Work
from unspool.backends.protocol import Array, Backend, Context, Cuts, Feed
from unspool.errors import InputError

Attributes: TypeAlias = list[tuple[Any, dict[str, Any]]]
"""Each object inside the module, with the attributes that it has for some sequences."""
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


class _AttributeRows(CacheRows):
    """The objects themselves, their parameters and the attributes named in `shared` belong to no sequence."""

    def __init__(self, shared: set[str], axis: int | None) -> None:
        super().__init__(axis)
        self._shared = shared
        self._part_ids: set[int] = set()

    def copy(self, cache: Attributes, replacements: dict[int, Any] | None = None) -> Attributes:
        copies = {id(part): part for part, _ in cache} | (replacements or {})
        for _, own in cache:
            named = [*own.items(), *own.get("_buffers", {}).items()]
            copies.update({id(item): item for name, item in named if name in self._shared})
            copies.update({id(item): item for item in own.get("_parameters", {}).values()})
        owns = arrays.duplicate_with_views([own for _, own in cache], copies)
        return [(part, own) for (part, _), own in zip(cache, owns, strict=True)]

    def checksums(self, cache: Attributes) -> tuple[list[Any], list[Any]]:
        """Of the attributes, and of the parameters."""
        values = [value for _, value in self._walk(cache) if not arrays.is_container(value)]
        parameters = [each for _, own in cache for each in own.get("_parameters", {}).values()]
        return list(map(arrays.checksum, values)), list(map(arrays.checksum, parameters))

    def _root(self, cache: Attributes | None) -> Any:
        self._part_ids = {id(part) for part, _ in cache or ()}
        return tuple(own for _, own in cache or ())

    def _is_shared(self, path: Path, value: Any) -> bool:
        is_attribute = len(path) == 2 or (len(path) == 3 and path[1] == "_buffers")
        return id(value) in self._part_ids or (is_attribute and path[-1] in self._shared)


class StatefulBackend(Adapter):
    name = "stateful"
    cache_rows: _AttributeRows
    _starts_alone = True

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
        self._reset = UserCall(reset, "reset")
        user_calls = [UserCall(step, "step", "ids"), self._reset]
        super().__init__(user_calls, vocab_size, context_length, batched=batch_axis is not None)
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
        self.cache_rows = _AttributeRows(self._shared, batch_axis)
        self._has_stepped = False
        self._last_used = 0
        """The id of the cache that the user's code saw last."""
        self._leaks: bool | None = None
        """Whether the step keeps state where it cannot be swapped. It is tried only once there is a reason to."""
        if self._batched:
            self.step_tokens = WHOLE_PROMPTS

    def cuts(self, context: Context | None) -> Cuts:
        return "fixed"

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with self._lock, super()._computing():
            yield

    def _check(self, feed: Feed) -> None:
        if self._batched:
            advice = (
                f"with batch_axis={self._batch_axis}, reset() must leave each array of the state with size 1 on that "
                "axis, and step must treat the rows of ids[B, T] apart"
            )
            probe.check_batching(self, feed, advice)

    def _new_cache(self, context: Context | None, rows: int) -> Attributes:
        cache = self.cache_rows.copy([(part, vars(part)) for part in self._parts()])
        for part, attributes in cache:
            if arrays.is_module(part):
                attributes["training"] = False
        with self._swapped_in(cache):
            self._reset(context)
        return cache

    def _call(self, batch: Batch, ids: list[list[int]], context: Context | None) -> Any:
        with self._swapped_in(batch.cache):
            return self._step(context, arrays.ids_like(ids, self._example))

    @contextmanager
    def _swapped_in(self, cache: Attributes) -> Iterator[None]:
        self._last_used = id(cache)
        owners = [(part, part.__dict__) for part, _ in cache]
        try:
            for part, own in cache:
                object.__setattr__(part, "__dict__", own)
            yield
        finally:
            for part, own in owners:
                object.__setattr__(part, "__dict__", own)

    def _advance(self, group: list[Work]) -> None:
        cache = self._gather([work.state for work in group]).cache
        # State outside the attributes does harm once sequences take turns. With batches, `_check` has tried that.
        is_suspect = not self._batched and id(cache) != self._last_used
        if self._has_stepped:
            super()._advance(group)
        else:
            attributes, parameters = self.cache_rows.checksums(cache)
            super()._advance(group)
            new_attributes, new_parameters = self.cache_rows.checksums(cache)
            is_suspect |= attributes == new_attributes or parameters != new_parameters
            self._has_stepped = True
        if is_suspect and self._leaks is None:
            self._leaks = False  # The trial's own steps pass through here.
            self._leaks = self._try_turns(group[0].feed)
        if self._leaks:
            raise InputError(
                f"step keeps state outside the attributes of this {type(self._module).__name__}, so sequences would "
                "leak into each other: move it out of torch parameters, globals and closures into a buffer or attribute"
            )

    def _try_turns(self, feed: Feed) -> bool:
        """Whether a sequence gets other logits than alone, if another one runs in between its steps."""
        tokens = list(feed.tokens)
        others = [(tokens[-1] + 1) % self.vocab_size]

        def second_step(*between: list[int]) -> Array:
            with self.scratch(feed.state.context, 2) as (own, other):
                for step in [(own, tokens), *((other, ids) for ids in between)]:
                    probe.last_logits(self, step)
                return probe.last_logits(self, (own, tokens[-1:]))

        alone, disturbed, again = second_step(), second_step(tokens, others), second_step()
        # A model that does not repeat itself draws random numbers, and cannot be judged.
        return np.array_equal(alone, again) and probe.difference(disturbed, alone) > 1e-5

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

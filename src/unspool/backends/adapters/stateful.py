"""A back end from a module that keeps its state in its own attributes."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from unspool.backends.adapters import arrays
from unspool.backends.adapters.base import Adapter, UserCall
from unspool.backends.protocol import Array, Backend, Context, Cuts, Feed
from unspool.errors import InputError

_Attributes: TypeAlias = list[tuple[Any, dict[str, Any]]]
"""Each object inside the module, with the attributes that it has for one sequence."""
_MEASURE_EVERY = 16
_locks: "weakref.WeakValueDictionary[tuple[int, int], threading.RLock]" = weakref.WeakValueDictionary()
"""By process and module, since two back ends may wrap one module."""


def from_stateful(
    module: Any,
    step: Callable[..., Any],
    reset: Callable[..., Any],
    vocab_size: int,
    *,
    shared: Collection[str] = (),
    context_length: int | None = None,
) -> Backend:
    """Wrap a module whose `step(ids[1, T]) -> logits[1, T, V]` changes its attributes, and whose `reset()` clears them.

    Each sequence has its own copy of the attributes of the module and of the objects inside it, swapped in for a call.
    Torch parameters, read-only arrays and attributes named in `shared` are not copied. `step` gets the whole prompt in
    one call and then one token a call, as a tensor if the module holds any, else as a NumPy array.
    """
    return StatefulBackend(module, step, reset, vocab_size, shared, context_length)


@dataclass
class _Swapped:
    context: Context | None
    length: int = 0
    attributes: _Attributes = field(default_factory=list)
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
        context_length: int | None,
    ) -> None:
        if not _has_own_attributes(module):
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
        if missing := self._shared - {
            name for part in parts for name in [*vars(part), *vars(part).get("_buffers", ())]
        }:
            raise InputError(f"shared names {sorted(missing)}, but the module has no such attribute")
        modules = [part for part in parts if arrays.is_module(part)]
        if modules:
            # What every torch module has (parameters, hooks) belongs to no sequence.
            self._shared |= set(vars(sys.modules["torch"].nn.Module())) - {"_buffers", "_modules", "training"}
        tensors = (item for part in parts for item in vars(part).values() if arrays.is_tensor(item))
        self._example = modules[0] if modules else next(tensors, None)
        self._is_isolated = False
        self._used = 0
        self._state_bytes = 0

    def _check_mode(self) -> None:
        """Each sequence's attributes are in evaluation mode."""

    def cuts(self, context: Context | None) -> Cuts:
        return "fixed"

    def used_bytes(self) -> int:
        return self._used

    def bytes_needed(self, length: int, shared: int = 0) -> int:
        return self._state_bytes

    def open(self, context: Context | None) -> _Swapped:
        return _Swapped(context)

    def fork(self, state: _Swapped, length: int) -> _Swapped:
        if length < state.length:
            return _Swapped(state.context)
        self._used += state.size
        return _Swapped(state.context, state.length, self._copy(state.attributes), state.size)

    def close(self, state: _Swapped) -> None:
        self._used -= state.size
        state.attributes, state.size = [], 0

    def forward(self, feeds: Sequence[Feed]) -> list[Array]:
        with self._lock, arrays.without_gradients():
            return [self._advance(feed) if self._is_isolated else self._advance_watching(feed) for feed in feeds]

    def _advance_watching(self, feed: Feed) -> Array:
        """A first step that changes parameters, or no attribute, may keep its state where it cannot be swapped."""
        sums: list[tuple[Hashable, Hashable]] = []
        logits = self._advance(feed, sums)
        (attributes, parameters), (new_attributes, new_parameters) = sums
        if attributes == new_attributes or parameters != new_parameters:
            self._check_isolation(feed)
        self._is_isolated = True
        return logits

    def _checksums(self, state: _Swapped) -> tuple[Hashable, Hashable]:
        owns = [own for _, own in state.attributes]
        parameters = [own.get("_parameters") for own in owns]
        return arrays.checksum([self._own(own) for own in owns]), arrays.checksum(parameters)

    def _check_isolation(self, feed: Feed) -> None:
        """Run a sequence alone, and with another one in between its steps."""
        tokens = list(feed.tokens)
        others = [(tokens[-1] + 1) % self.vocab_size]

        def second_step(*between: list[int]) -> Array:
            own, other = self.open(feed.state.context), self.open(feed.state.context)
            try:
                for state, ids in [(own, tokens), *((other, ids) for ids in between)]:
                    self._advance(Feed(state, ids))
                return np.nan_to_num(self._advance(Feed(own, tokens[-1:])), posinf=0, neginf=0).clip(-1e4)
            finally:
                self.close(own)
                self.close(other)

        alone, disturbed, again = second_step(), second_step(tokens, others), second_step()
        # A model that does not repeat itself draws random numbers, and cannot be judged.
        if np.array_equal(alone, again) and not np.allclose(alone, disturbed, rtol=1e-5, atol=1e-6):
            raise InputError(
                f"step keeps state outside the attributes of this {type(self._module).__name__}, so sequences would "
                "leak into each other: move it out of torch parameters, globals and closures into a buffer or attribute"
            )

    def _advance(self, feed: Feed, sums: list[tuple[Hashable, Hashable]] | None = None) -> Array:
        """`sums` receives the checksums before and after the step."""
        state: _Swapped = feed.state
        fresh = not state.length
        if fresh:
            state.attributes = self._copy([(part, vars(part)) for part in self._parts()])
            for part, attributes in state.attributes:
                if arrays.is_module(part):
                    attributes["training"] = False
        with _swapped_in(state.attributes):
            if fresh:
                self._reset(state.context)
            if sums is not None:
                sums.append(self._checksums(state))
            output = self._step(state.context, arrays.ids_like([list(feed.tokens)], self._example))
            if sums is not None:
                sums.append(self._checksums(state))
        state.length += len(feed.tokens)
        if fresh or state.length % _MEASURE_EVERY == 0:
            self._state_bytes = sum(arrays.size_of(self._own(own)) for _, own in state.attributes)
            self._used += self._state_bytes - state.size
            state.size = self._state_bytes
        logits = self.read_logits(output, self._step, len(feed.tokens), feed.rows)
        if len(logits) < feed.rows:
            raise InputError(f"scoring needs step(ids) to return logits of shape [1, T, {self.vocab_size}]")
        return logits

    def _own(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """The attributes that belong to a sequence."""
        own = {name: item for name, item in attributes.items() if name not in self._shared}
        if "_buffers" in own:
            own["_buffers"] = self._own(own["_buffers"])
        return own

    def _copy(self, attributes: _Attributes) -> _Attributes:
        copies = {id(part): part for part, _ in attributes}
        for _, own in attributes:
            named = [*own.items(), *own.get("_buffers", {}).items()]
            copies.update({id(item): item for name, item in named if name in self._shared})
            copies.update({id(item): item for item in own.get("_parameters", {}).values()})
        owns = arrays.duplicate_with_views([own for _, own in attributes], copies)
        return [(part, own) for (part, _), own in zip(attributes, owns, strict=True)]

    def _parts(self) -> list[Any]:
        """The module and the objects inside it. They keep their identity, since `step` may refer to any of them."""
        parts, seen, waiting = [], set(), [self._module]
        while waiting:
            value = waiting.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if value is self._module or _can_hold_state(value):
                parts.append(value)
                waiting += [item for name, item in vars(value).items() if name not in self._shared]
            elif arrays.is_container(value):
                waiting += arrays.children(value)
        return parts


def _has_own_attributes(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, (*arrays.CODE, SimpleNamespace))


def _can_hold_state(value: Any) -> bool:
    if not _has_own_attributes(value) or arrays.is_array(value):
        return False
    # Loggers, threads and queues are in use elsewhere, so their attributes must stay put.
    return not arrays.is_container(value) and type(value).__module__.partition(".")[0] not in sys.stdlib_module_names


@contextmanager
def _swapped_in(attributes: _Attributes) -> Iterator[None]:
    owners = [(part, part.__dict__) for part, _ in attributes]
    try:
        for part, own in attributes:
            object.__setattr__(part, "__dict__", own)
        yield
    finally:
        for part, own in owners:
            object.__setattr__(part, "__dict__", own)

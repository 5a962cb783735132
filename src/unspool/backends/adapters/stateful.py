"""A back end from a module that keeps its state in its own attributes."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

from unspool.backends.adapters import arrays
from unspool.backends.adapters.base import Adapter, UserCall
from unspool.backends.protocol import Array, Backend, Context, Cuts, Feed
from unspool.errors import InputError

_Attributes: TypeAlias = list[tuple[Any, dict[str, Any]]]
"""Each object inside the module, with the attributes that it has for one sequence."""
_MEASURE_EVERY = 16
_CODE = (type, Enum, ModuleType, FunctionType, BuiltinFunctionType, MethodType)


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
        if isinstance(module, _CODE) or not hasattr(module, "__dict__"):
            raise InputError(f"module must be an object with attributes of its own, not a {type(module).__name__}")
        self._step = UserCall(step, "step", "ids")
        self._reset = UserCall(reset, "reset")
        super().__init__([self._step, self._reset], vocab_size, context_length)
        self._module = module
        self._shared = {shared} if isinstance(shared, str) else set(shared)
        parts = self._parts()
        if missing := self._shared - {
            name for part in parts for name in [*vars(part), *vars(part).get("_buffers", ())]
        }:
            raise InputError(f"shared names {sorted(missing)}, but the module has no such attribute")
        modules = [part for part in parts if arrays.is_module(part)]
        if modules:
            # What every torch module has (parameters, children, hooks) belongs to no sequence.
            self._shared |= set(vars(sys.modules["torch"].nn.Module())) - {"_buffers", "training"}
        tensors = (item for part in parts for item in vars(part).values() if arrays.is_tensor(item))
        self._example = modules[0] if modules else next(tensors, None)
        self._used = 0
        self._state_bytes = 0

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
        with arrays.without_gradients():
            return [self._advance(feed) for feed in feeds]

    def _advance(self, feed: Feed) -> Array:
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
            output = self._step(state.context, arrays.ids_like([list(feed.tokens)], self._example))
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
        return [(part, arrays.duplicate(own, copies)) for part, own in attributes]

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
                waiting += [
                    item for name, item in vars(value).items() if name not in self._shared or name == "_modules"
                ]
            elif arrays.is_container(value):
                waiting += arrays.children(value)
        return parts


def _can_hold_state(value: Any) -> bool:
    if not hasattr(value, "__dict__") or isinstance(value, _CODE) or arrays.is_array(value):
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

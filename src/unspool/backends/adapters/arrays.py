"""Copy, measure and convert nestings of NumPy arrays and torch tensors, without importing torch."""

import copy
import dataclasses
import enum
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import numpy as np

_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, frozenset, enum.Enum, ModuleType)


def _torch() -> Any:
    return sys.modules.get("torch")


def is_tensor(value: Any) -> bool:
    return (torch := _torch()) is not None and isinstance(value, torch.Tensor)


def is_module(value: Any) -> bool:
    return (torch := _torch()) is not None and isinstance(value, torch.nn.Module)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def without_gradients() -> AbstractContextManager[Any]:
    return torch.no_grad() if (torch := _torch()) else nullcontext()


def ids_like(ids: Sequence[Any], example: Any) -> Any:
    """An int64 tensor on the device of `example`, a tensor or module; otherwise a NumPy array."""
    if is_module(example):
        example = next(example.parameters(), next(example.buffers(), _torch().empty(0)))
    if is_tensor(example):
        return _torch().tensor(ids, dtype=_torch().int64, device=example.device)
    return np.array(ids, dtype=np.int64)


def concatenate(arrays: Sequence[Any], axis: int) -> Any:
    return _torch().cat(list(arrays), axis) if is_tensor(arrays[0]) else np.concatenate(arrays, axis)


def is_container(value: Any) -> bool:
    return isinstance(value, dict | list | tuple | deque)


def children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    if is_container(value):
        return list(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return []


def with_children(value: Any, items: list[Any]) -> Any:
    """A container or dataclass like `value` that holds `items` instead."""
    if isinstance(value, tuple):
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    result = copy.copy(value)
    if isinstance(value, dict):
        result.update(zip(value, items, strict=True))
    elif isinstance(value, list | deque):
        result.clear()
        result.extend(items)
    else:
        for field, item in zip(dataclasses.fields(value), items, strict=True):
            object.__setattr__(result, field.name, item)
    return result


def arrays_in(value: Any) -> Iterator[Any]:
    if is_array(value):
        yield value
    for child in children(value):
        yield from arrays_in(child)


def size_of(value: Any) -> int:
    return sum(array.nbytes for array in arrays_in(value))


def map_arrays(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to the matching arrays of nestings that have one shape."""
    first = trees[0]
    if is_array(first):
        return function(*trees)
    if children(first):
        return with_children(first, [map_arrays(function, *group) for group in zip(*map(children, trees), strict=True)])
    if any(tree != first for tree in trees[1:]):
        raise TypeError(f"a batched state may differ only in its arrays, but it holds a {type(first).__name__}")
    return first


def duplicate(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """A deep copy that drops autograd history and shares code, modules and read-only arrays.

    `copies` maps ids to what stands for them, so two names for one array stay two names for one array.
    """
    if isinstance(value, _IMMUTABLE):
        return value
    copies = {} if copies is None else copies
    if id(value) not in copies:
        copies[id(value)] = _duplicate(value, copies)
    return copies[id(value)]


def _duplicate(value: Any, copies: dict[int, Any]) -> Any:
    if is_tensor(value):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return value.copy() if value.flags.writeable or value.base is not None else value
    if is_container(value):
        return with_children(value, [duplicate(child, copies) for child in children(value)])
    if callable(value):
        return value
    try:
        result = copy.copy(value) if hasattr(value, "__dict__") else copy.deepcopy(value)
    except TypeError:
        return value  # A lock or an open file holds nothing of a sequence.
    if result is not value and hasattr(value, "__dict__"):
        copies[id(value)] = result
        vars(result).update({name: duplicate(item, copies) for name, item in vars(value).items()})
    return result

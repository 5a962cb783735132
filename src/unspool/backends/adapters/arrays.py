"""Copy, measure and convert nestings of NumPy arrays and torch tensors, without importing torch."""

import copy
import dataclasses
import enum
import functools
import sys
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

CODE = (type, enum.Enum, ModuleType, FunctionType, BuiltinFunctionType, MethodType, functools.partial)
IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, frozenset, np.number, np.bool_, *CODE)
_DIGEST_WORDS = 256


def _torch() -> Any:
    return sys.modules.get("torch")


def is_tensor(value: Any) -> bool:
    return (torch := _torch()) is not None and isinstance(value, torch.Tensor)


def is_module(value: Any) -> bool:
    return (torch := _torch()) is not None and isinstance(value, torch.nn.Module)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def to_float32(values: Any) -> NDArray[np.float32]:
    """A private copy in host memory."""
    return np.array(values.detach().float().cpu().numpy() if is_tensor(values) else values, np.float32, order="C")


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


def slots(value: Any) -> dict[str, Any]:
    """The attributes that lie outside an object's `__dict__`, also those that it inherits."""
    members = [each for kind in type(value).__mro__ if "__slots__" in vars(kind) for each in vars(kind).items()]
    names = [name for name, member in members if isinstance(member, MemberDescriptorType)]
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def with_children(value: Any, items: list[Any]) -> Any:
    """A container like `value` that holds `items` instead."""
    if isinstance(value, tuple):
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    result = copy.copy(value)
    if isinstance(value, dict):
        result.update(zip(value, items, strict=True))
    else:
        result.clear()
        result.extend(items)
    return result


def arrays_in(value: Any) -> Iterator[Any]:
    if is_array(value):
        yield value
    else:
        for child in children(value):
            yield from arrays_in(child)


def raw_bytes(tensor: Any) -> Any:
    """A flat uint8 tensor on the same device."""
    return tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(_torch().uint8)


def digest(tensor: Any) -> Any:
    """A small uint8 tensor that changes with any value. It is computed on the device, in integers, which is exact."""
    data = raw_bytes(tensor)
    start = min(-data.storage_offset() % 8, len(data))
    end = len(data) - (len(data) - start) % (8 * _DIGEST_WORDS)
    if start == end:
        return data
    sums = data[start:end].view(_torch().int64).view(-1, _DIGEST_WORDS).sum(1)
    # Each block has an odd weight of its own, so that rows which trade places change the total.
    total = (sums * _torch().arange(1, 2 * len(sums), 2, device=data.device)).sum(0, keepdim=True)
    return _torch().cat([data[:start], total.view(data.dtype), data[end:]])


def has_values(tensor: Any) -> bool:
    """Whether `raw_bytes` can read it. An expanded tensor, such as a mask, may be far too large to write out."""
    is_dense = tensor.layout == _torch().strided and 0 not in tensor.stride()
    return is_dense and not (tensor.is_meta or tensor.is_quantized)


def checksum(value: Any) -> int | str:
    """It almost surely changes with an array's contents or a plain value. Anything else counts by its identity."""
    if is_tensor(value) and has_values(value):
        value = digest(value).cpu().numpy()
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes())
    return repr(value) if isinstance(value, int | float | str) else id(value)


def duplicate(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """A deep copy that drops autograd history and shares code, the parameters of modules and read-only arrays.

    `copies` maps ids to what stands for them, so two names for one array stay two names for one array.
    """
    if isinstance(value, IMMUTABLE):
        return value
    copies = {} if copies is None else copies
    if id(value) not in copies:
        copies[id(value)] = _duplicate(value, copies)
    return copies[id(value)]


def duplicate_with_views(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """Like `duplicate`, but a view of another array in the nesting becomes a view of that array's copy."""
    copies = {} if copies is None else copies
    found = {id(array): array for array in arrays_in(value)}
    for key, view in found.items():
        base = view._base if is_tensor(view) else view.base
        if id(base) in found and key not in copies:
            copies[key] = _same_view(view, base, duplicate(base, copies))
    return duplicate(value, copies)


def _same_view(view: Any, base: Any, new_base: Any) -> Any:
    if new_base is base:
        return view
    if is_tensor(view) and (new_base.stride(), new_base.dtype) == (base.stride(), view.dtype):
        return new_base.as_strided(view.shape, view.stride(), view.storage_offset() - base.storage_offset())
    if not is_tensor(view) and not is_tensor(base) and base.flags.c_contiguous and view.size:
        return np.ndarray(view.shape, view.dtype, new_base, view.ctypes.data - base.ctypes.data, view.strides)
    return duplicate(view)


def is_constant(array: Any) -> bool:
    if is_tensor(array):
        return isinstance(array, _torch().nn.Parameter)
    return not array.flags.writeable and (not isinstance(array.base, np.ndarray) or is_constant(array.base))


def _duplicate(value: Any, copies: dict[int, Any]) -> Any:
    if is_tensor(value):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return value if is_constant(value) else value.copy()
    if is_container(value):
        return with_children(value, [duplicate(child, copies) for child in children(value)])
    if callable(value) and not hasattr(value, "__dict__"):
        return value
    if is_module(value):
        copies.update({id(parameter): parameter for parameter in value.parameters()})
    try:
        result = copy.copy(value) if hasattr(value, "__dict__") else copy.deepcopy(value, copies)
    except TypeError:
        return value  # A lock or an open file holds nothing of a sequence.
    if result is not value and hasattr(value, "__dict__"):
        copies[id(value)] = result
        vars(result).update({name: duplicate(item, copies) for name, item in vars(value).items()})
        for name, item in slots(value).items():
            object.__setattr__(result, name, duplicate(item, copies))
    return result

"""Turns a caller's numbers into checked arrays, or says what is wrong with them."""

import math
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from unspool.errors import InputError

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]


def frame_rate(value: Any, name: str = "fps") -> float:
    if value is None:
        raise InputError(f"{name} is missing: give the actions' frames per second, which is never guessed")
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a positive number of frames per second, not {value!r}")
    return float(value)


def floats(value: Any, name: str) -> Floats:
    """A copy, so that the caller may go on changing the original."""
    try:
        array = _array(value)
        if array.dtype.kind in "biuf":
            return array.astype(np.float64)
    except (TypeError, ValueError):
        pass
    raise InputError(f"{name} must be a rectangular array of real numbers")


def frames(value: Any, name: str, dims: int | None = None) -> Floats:
    """A finite (frames, axes) array."""
    array = floats(value, name)
    if array.ndim != 2 or array.size == 0:
        raise InputError(f"{name} must have the shape (frames, axes), with at least one of each, not {array.shape}")
    if dims is not None and array.shape[1] != dims:
        raise InputError(f"{name}: {array.shape[1]} axes, but {dims} are expected")
    if not np.isfinite(array).all():
        frame, axis = np.argwhere(~np.isfinite(array))[0]
        raise InputError(f"{name}: {_name_of(array[frame, axis])} at frame {frame}, axis {axis}")
    return array


def per_axis(value: Any, name: str, dims: int | None, *, broadcast: bool = True) -> Floats:
    """Finite numbers, one for each axis. With `broadcast`, a single number stands for all."""
    array = floats(value, name)
    if array.ndim == 0 and broadcast and dims is not None:
        array = np.full(dims, array)
    if array.ndim > 1 or array.size == 0 or (dims is not None and array.shape != (dims,)):
        count = "" if dims is None else f" of the {dims}"
        raise InputError(f"{name} needs one number for each{count} axes, but has the shape {array.shape}")
    if len(bad := np.flatnonzero(~np.isfinite(array))):
        raise InputError(f"{name}: {_name_of(array.flat[bad[0]])} at axis {bad[0]}")
    return array


def value_range(low: Any, high: Any) -> tuple[Floats, Floats]:
    """Bounds of equal shape: two numbers, or two numbers for each axis."""
    low, high = per_axis(low, "low", None), per_axis(high, "high", None)
    if low.ndim and high.ndim and low.shape != high.shape:
        raise InputError(f"low has {len(low)} axes, but high has {len(high)}")
    low, high = np.broadcast_arrays(low, high)
    if len(bad := np.flatnonzero(low >= high)):
        raise InputError(f"low must be below high, but is not at axis {bad[0]}")
    return low, high


def token_list(value: Any, name: str, vocab_size: int | None = None) -> Ints:
    try:
        array = _array(value)
    except (TypeError, ValueError):
        array = np.array(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"{name} must be a flat list of whole numbers")
    ids = array.astype(np.int64)
    if ids.size and ids.min() < 0:
        raise InputError(f"{name}: id {ids.min()} is negative")
    if ids.size and vocab_size is not None and ids.max() >= vocab_size:
        raise InputError(f"{name}: id {ids.max()} is outside the codec's {vocab_size} ids")
    return ids


def _array(value: Any) -> NDArray[Any]:
    if isinstance(value, range):
        return np.arange(value.start, value.stop, value.step)
    if np.ma.is_masked(value):  # Missing values, which must not pass for the numbers that lie under the mask.
        return np.ma.filled(value.astype(np.float64), np.nan)
    # A tensor may be on a GPU, need a gradient, or have a type that NumPy lacks.
    return np.asarray(value.tolist() if hasattr(value, "detach") else value)


def _name_of(value: float) -> str:
    return "NaN" if math.isnan(value) else "infinity"

"""Notice a change in anything that a user's code refers to, after which the prefix cache's states are stale."""

import functools
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from unspool.backends.adapters import arrays
from unspool.backends.adapters.calls import is_installed, named_by
from unspool.backends.adapters.rows import Path, children

_MOST_VALUES, _MOST_ARRAY_BYTES = 200_000, 2**30
"""The code may name a whole data set, which would take longer to read than the prefix cache saves."""
_CONSTANT_TYPES = ("torch.dtype", "torch.device", "numpy.ufunc", "numpy.dtypes.", "numpy._ArrayFunctionDispatcher")


class Watch:
    def __init__(self, *roots: Any) -> None:
        self._roots = roots
        self._ignored: set[Path] = set()
        self._marks: dict[Path, Hashable] | None = {}
        """None once there was something that cannot be watched."""
        self._version = 0

    def version(self) -> int | None:
        if (marks := self._read()) != self._marks:
            self._marks, self._version = marks, self._version + 1
        return None if marks is None else self._version

    @contextmanager
    def trial(self) -> Iterator[None]:
        """What the code changes meanwhile, such as a count of its calls, is no weight, and is ignored from then on."""
        before = self._read() or {}
        yield
        changed = {path for path, _ in (self._read() or {}).items() - before.items()}
        if changed and not any("_parameters" in path for path in changed):
            self._ignored |= changed
            self._marks = self._read()

    def _read(self) -> dict[Path, Hashable] | None:
        with suppress(Exception):  # The code may name any object, and none of them may fail a request.
            return None if self._marks is None else self._walk()
        return None

    def _walk(self) -> dict[Path, Hashable] | None:
        marks: dict[Path, Hashable] = {}
        seen: dict[int, tuple[Any, Hashable]] = {}
        waiting: deque[tuple[Path, Any]] = deque([((), self._roots)])
        array_bytes = 0
        while waiting:
            path, value = waiting.popleft()
            if id(value) not in seen:
                array_bytes += value.nbytes if isinstance(value, np.ndarray) else 0
                is_too_much = len(marks) + len(waiting) > _MOST_VALUES or array_bytes > _MOST_ARRAY_BYTES
                if is_too_much or (mark := _mark(value)) is None:
                    return None
                seen[id(value)] = value, mark
                parts = (((*path, key), part) for key, part in _parts(value))
                waiting += [(place, part) for place, part in parts if place not in self._ignored]
            marks[path] = seen[id(value)][1]
        return marks


def _mark(value: Any) -> Any:
    """It changes with the value, apart from its parts. It is None if compiled code hides the contents."""
    kind = type(value)
    if arrays.is_tensor(value):
        # A write through `.data` leaves the version alone, so the values are read as well.
        return id(value), value.dtype, 0 if value.is_inference() else value._version, arrays.checksum(value)
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, arrays.checksum(value)
    if isinstance(value, set | list | deque):
        return kind, frozenset(value) if isinstance(value, set) else len(value)
    if isinstance(value, MethodType | dict | tuple):
        return kind
    if isinstance(value, arrays.IMMUTABLE) or f"{kind.__module__}.{kind.__name__}".startswith(_CONSTANT_TYPES):
        return kind, value
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names:
        return kind, id(value)
    is_open = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    return kind if is_open and "pybind11" not in type(kind).__name__ else None


def _parts(value: Any) -> list[tuple[Hashable, Any]]:
    """A user's own code leads on to the globals that it names. An installed package's does not."""
    if isinstance(value, FunctionType | MethodType | functools.partial):
        return list(enumerate(named_by(value, in_packages=False)))
    if isinstance(value, staticmethod | classmethod | property):
        return [(0, value.fget if isinstance(value, property) else value.__func__)]
    if isinstance(value, type):
        own = [(name, part) for name, part in vars(value).items() if not name.startswith("__") or callable(part)]
        return [] if is_installed(value.__module__) else [*own, *enumerate(value.__bases__)]
    if type(value).__module__.startswith("unspool."):
        return []
    found = children(vars(value) if isinstance(value, Namespace) else value)
    if arrays.is_module(value):  # It runs in evaluation mode anyway, and most of its tables of hooks are empty.
        found = [(key, part) for key, part in found if key != "training" and (not isinstance(part, dict | set) or part)]
    return [*found, ("__class__", type(value))] if hasattr(value, "__dict__") else found

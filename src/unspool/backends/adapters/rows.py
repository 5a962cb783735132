"""Find where any cache keeps its rows, one for each sequence, and make a cache from the rows of others."""

import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from unspool.backends.adapters import arrays
from unspool.backends.context import content_key

Path: TypeAlias = tuple[Hashable, ...]
"""The keys, indices and attributes that lead to a value."""


class BatchAxis(NamedTuple):
    axis: int
    per_row: int = 1
    """More than 1 where the batch is folded with another axis, such as the heads."""

    def row(self, value: Any, row: int) -> Any:
        span = slice(row * self.per_row, (row + 1) * self.per_row)
        return value[span] if isinstance(value, list) else value[(slice(None),) * self.axis + (span,)]


Leaves: TypeAlias = dict[Path, tuple[Any, BatchAxis | None]]
"""A cache's arrays, plain values and lists with an item for each row."""


class UnseenError(Exception):
    """A part of the cache was not there, or had another form, when the batch axes were learnt."""


class CacheRows:
    def __init__(self, usual_axis: int | None = None) -> None:
        """`usual_axis` is taken for the arrays of which nothing has been learnt."""
        self._usual_axis = usual_axis
        self._seen: dict[tuple[Path, int], tuple[BatchAxis | None, tuple[int, ...]]] = {}
        """By path and count of axes: the batch axis, and the shape in a batch of one."""
        self._batch_sizes: set[Path] = set()

    def learn(self, alone: Any, batch: Any, rows: int) -> None:
        """Compare the cache of one sequence with that of `rows` equal ones."""
        others = dict(self._walk(batch))
        for path, value in self._walk(alone):
            shape, larger = _shape(value), _shape(others.get(path))
            if type(value) is type(others.get(path)) is int and (value, others[path]) == (1, rows):
                self._batch_sizes.add(path)
            if shape is None or larger is None or len(shape) != len(larger):
                continue
            grown = (axis for axis, size in enumerate(shape) if size and larger[axis] == rows * size)
            found = next((BatchAxis(axis, shape[axis]) for axis in grown), None)
            if found or all(shape):
                self._seen[path, len(shape)] = self._seen[_any_index(path), len(shape)] = found, shape

    def leaves(self, cache: Any, rows: int) -> Leaves:
        leaves: Leaves = {}
        row_list: Path | None = None
        for path, value in self._walk(cache):
            if path in self._batch_sizes or (row_list is not None and path[: len(row_list)] == row_list):
                continue
            axis = self._axis_of(path, value, rows)
            if axis and isinstance(value, list):
                row_list = path
            if axis or arrays.is_array(value) or isinstance(value, (set, *arrays.IMMUTABLE)):
                leaves[path] = value, axis
        return leaves

    def gather(self, cache: Any, sources: Sequence[tuple[Leaves, int]]) -> Any:
        """A cache with these rows of caches that have one `layout`. `cache` is the first one."""
        joined = {}
        for path, (value, axis) in sources[0][0].items():
            if axis is not None:
                pieces = [axis.row(leaves[path][0], row) for leaves, row in sources]
                if isinstance(value, list):
                    joined[id(value)] = [item for piece in pieces for item in arrays.duplicate(piece)]
                else:
                    joined[id(value)] = arrays.concatenate(pieces, axis.axis)
        result = self.copy(cache, joined)
        for path in self._batch_sizes:
            with suppress(LookupError, TypeError, AttributeError):  # A tuple cannot be changed.
                owner = reduce(lambda value, key: dict(children(value))[key], path[:-1], self._root(result))
                if isinstance(owner, dict | list):
                    owner[path[-1]] = len(sources)  # type: ignore[call-overload]
                else:
                    object.__setattr__(owner, str(path[-1]), len(sources))
        return result

    def copy(self, cache: Any, replacements: dict[int, Any] | None = None) -> Any:
        """`replacements` maps the ids of some of its parts to what stands for them in the copy."""
        return arrays.duplicate_with_views(cache, replacements)

    def own_arrays(self, cache: Any) -> list[Any]:
        """Those that a copy does not share."""
        return [value for _, value in self._walk(cache) if arrays.is_array(value) and not arrays.is_constant(value)]

    def integers(self, cache: Any) -> dict[Path, int]:
        return {path: value for path, value in self._walk(cache) if type(value) is int}

    def _root(self, cache: Any) -> Any:
        return cache

    def _is_shared(self, path: Path, value: Any) -> bool:
        return False

    def _walk(self, cache: Any) -> Iterator[tuple[Path, Any]]:
        """Every value in the cache, each before those inside it."""
        above: set[int] = set()

        def walk(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
            if id(value) in above or self._is_shared(path, value):
                return
            yield path, value
            above.add(id(value))
            for key, child in children(value):
                yield from walk((*path, key), child)
            above.remove(id(value))

        return walk((), self._root(cache))

    def _axis_of(self, path: Path, value: Any, rows: int) -> BatchAxis | None:
        if not (shape := _shape(value)):
            return None
        if seen := self._seen.get((path, len(shape))) or self._seen.get((_any_index(path), len(shape))):
            found, alone = seen
            if found and shape[found.axis] == found.per_row * rows:
                return found
            # An axis of size 1 may have been broadcast to the batch since.
            if not found and not any(before == 1 < now == rows for before, now in zip(alone, shape, strict=True)):
                return None
        if (usual := self._usual_axis) is not None:
            fits = arrays.is_array(value) and -len(shape) <= usual < len(shape) and shape[usual] == rows
            return BatchAxis(usual % len(shape)) if fits else None
        if all(shape) and (arrays.is_array(value) or shape == (rows,)):
            raise UnseenError(describe(path))
        return None


def layout(leaves: Leaves) -> dict[Path, Hashable]:
    """Equal for caches that can be joined, that is, where only the contents of the rows differ."""

    def mark(value: Any, axis: BatchAxis | None) -> Hashable:
        if not arrays.is_array(value):
            return axis or (frozenset(value) if isinstance(value, set) else value)
        if axis is None:
            # Weights, which all copies share, count by their identity.
            return id(value) if arrays.is_constant(value) else content_key(value) or arrays.checksum(value)
        return value.shape[: axis.axis], axis, value.shape[axis.axis + 1 :], value.dtype

    # `gather` keeps two names for one array, as in `h = c = zeros`, so they must be one array in every cache.
    names = {id(value): path for path, (value, axis) in leaves.items() if axis}
    return {path: (mark(value, axis), names.get(id(value))) for path, (value, axis) in leaves.items()}


def describe(path: Path) -> str:
    names = [key for key in path if isinstance(key, str) and key not in ("_buffers", "_modules")]
    return repr(".".join(names)) if names else "an item"


def has_own_attributes(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, (*arrays.CODE, SimpleNamespace))


def can_hold_state(value: Any) -> bool:
    if not has_own_attributes(value) or arrays.is_array(value):
        return False
    # Loggers, threads and queues are in use elsewhere, so their attributes must stay put.
    return not arrays.is_container(value) and type(value).__module__.partition(".")[0] not in sys.stdlib_module_names


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if arrays.is_array(value) else (len(value),) if isinstance(value, list) else None


def _any_index(path: Path) -> Path:
    """What a list gains later is taken to be like its earlier items."""
    return tuple(... if isinstance(key, int) else key for key in path)


def children(value: Any) -> list[tuple[Hashable, Any]]:
    if arrays.is_array(value) or isinstance(value, arrays.IMMUTABLE):
        return []
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, tuple):  # Unlike a list's, its items may each be of another kind.
        return [((index,), item) for index, item in enumerate(value)]
    if arrays.is_container(value):
        return list(enumerate(value))
    is_open = can_hold_state(value) or isinstance(value, SimpleNamespace)
    return [*(vars(value).items() if is_open else ()), *arrays.slots(value).items()]

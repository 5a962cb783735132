"""Copy the attributes that a module has for a sequence, and join and split those of several on their batch axis."""

import sys
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias

from unspool.backends.adapters import arrays

Attributes: TypeAlias = list[tuple[Any, dict[str, Any]]]
"""Each object inside the module, with the attributes that it has for some sequences."""
_Path: TypeAlias = tuple[Hashable, ...]


@dataclass(eq=False)
class StateBatch:
    attributes: Attributes
    rows: int = 1


class Copier:
    def __init__(self, shared: set[str], axis: int | None) -> None:
        self._shared = shared
        self._axis = axis
        self._constants: set[_Path] = set()

    def own(self, batch: StateBatch) -> list[dict[str, Any]]:
        """The attributes that belong to its sequences."""
        return [self._unshared(attributes) for _, attributes in batch.attributes]

    def copy(self, attributes: Attributes, replacements: dict[int, Any] | None = None) -> Attributes:
        """`replacements` maps the ids of some arrays to what stands for them in the copy."""
        copies = {id(part): part for part, _ in attributes} | (replacements or {})
        for _, own in attributes:
            named = [*own.items(), *own.get("_buffers", {}).items()]
            copies.update({id(item): item for name, item in named if name in self._shared})
            copies.update({id(item): item for item in own.get("_parameters", {}).values()})
        owns = arrays.duplicate_with_views([own for _, own in attributes], copies)
        return [(part, own) for (part, _), own in zip(attributes, owns, strict=True)]

    def learn_constants(self, alone: StateBatch) -> None:
        """Record the arrays that have no batch axis, since one of their sizes may match a later batch by chance."""
        self._constants = {path for path, leaf in self._leaves(alone) if self._rows_of(leaf) not in (None, 1)}

    def join_keys(self, batches: Sequence[StateBatch]) -> list[Hashable]:
        """Batches get equal keys if they can be joined, that is, if only the values of their batched arrays differ."""
        distinct = dict.fromkeys(batches)
        if len(distinct) == 1:
            return [0] * len(batches)
        numbers: dict[Hashable, int] = {}
        number_of = {batch: numbers.setdefault(tuple(self._join_key(batch)), len(numbers)) for batch in distinct}
        return [number_of[batch] for batch in batches]

    def gather(self, sources: Sequence[tuple[StateBatch, int]]) -> StateBatch:
        """A new batch of these rows, from batches that are alike."""
        first = sources[0][0]
        if self._axis is None or first.rows == len(sources) == 1:
            return StateBatch(self.copy(first.attributes))
        leaves = {batch: dict(self._leaves(batch)) for batch in dict(sources)}
        joined = {}
        for path, leaf in leaves[first].items():
            if self._is_batched(path, leaf, first):
                rows = [arrays.row_of(leaves[batch][path], self._axis, row) for batch, row in sources]
                joined[id(leaf)] = arrays.concatenate(rows, self._axis)
        return StateBatch(self.copy(first.attributes, joined), len(sources))

    def _join_key(self, batch: StateBatch) -> Iterator[Hashable]:
        for path, leaf in self._leaves(batch):
            if self._axis is not None and self._is_batched(path, leaf, batch):
                yield path, arrays.layout(arrays.row_of(leaf, self._axis, 0))
            elif arrays.is_array(leaf):
                yield path, arrays.layout(leaf), arrays.content_hash(leaf)
            else:
                yield path, frozenset(leaf) if isinstance(leaf, set) else leaf

    def _is_batched(self, path: _Path, leaf: Any, batch: StateBatch) -> bool:
        return self._rows_of(leaf) == batch.rows and path not in self._constants

    def _rows_of(self, leaf: Any) -> int | None:
        has_axis = arrays.is_array(leaf) and self._axis is not None and -leaf.ndim <= self._axis < leaf.ndim
        return leaf.shape[self._axis] if has_axis else None

    def _leaves(self, batch: StateBatch) -> Iterator[tuple[_Path, Any]]:
        """Its arrays and plain values, each with the keys that lead to it."""
        above = {id(part) for part, _ in batch.attributes}

        def walk(path: _Path, value: Any) -> Iterator[tuple[_Path, Any]]:
            if arrays.is_array(value) or isinstance(value, (set, *arrays.IMMUTABLE)):
                yield path, value
            elif id(value) not in above:
                above.add(id(value))
                for key, child in _named_children(value):
                    yield from walk((*path, key), child)
                above.remove(id(value))

        return walk((), self.own(batch))

    def _unshared(self, attributes: dict[str, Any]) -> dict[str, Any]:
        own = {name: item for name, item in attributes.items() if name not in self._shared}
        if "_buffers" in own:
            own["_buffers"] = self._unshared(own["_buffers"])
        return own


def has_own_attributes(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, (*arrays.CODE, SimpleNamespace))


def can_hold_state(value: Any) -> bool:
    if not has_own_attributes(value) or arrays.is_array(value):
        return False
    # Loggers, threads and queues are in use elsewhere, so their attributes must stay put.
    return not arrays.is_container(value) and type(value).__module__.partition(".")[0] not in sys.stdlib_module_names


def _named_children(value: Any) -> Iterator[tuple[Hashable, Any]]:
    if isinstance(value, dict):
        return iter(value.items())
    if can_hold_state(value) or isinstance(value, SimpleNamespace):
        return iter(dict(vars(value)).items())
    return enumerate(arrays.children(value))

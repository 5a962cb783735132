"""Look through decoded JSON from outside, which may be nested too deep for recursion."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

CONTAINERS = (dict, list, tuple, Mapping)
_SCALARS = (str, int, float)
"""They are ruled out first, since the test for a mapping is slow."""


def levels(values: list[Any]) -> Iterator[list[Any]]:
    """The values, then the keys and items directly inside them, and so on down."""
    while values:
        yield values
        outer, values = values, []
        for value in outer:
            if isinstance(value, list | tuple):
                values += value
            elif not isinstance(value, _SCALARS) and isinstance(value, Mapping):
                values += [*value, *value.values()]


def is_nested_beyond(value: Any, depth: int) -> bool:
    """Whether more than `depth` lists and objects lie one inside the other."""
    deepest = next(islice(levels([value]), depth, None), ())
    return any(isinstance(item, CONTAINERS) for item in deepest)


def referenced(root: Any, reference: Any) -> Any:
    """What a `$ref` such as "#/$defs/Town" points to within `root`, or None."""
    from referencing import Registry
    from referencing.jsonschema import DRAFT202012

    if isinstance(reference, str):
        with suppress(Exception):  # A faulty reference is refused with its cause when the schema is compiled.
            return Registry().resolver_with_root(DRAFT202012.create_resource(root)).lookup(reference).contents
    return None


def whole_as_int(value: Any) -> Any:
    """JSON does not tell 12.0 from 12, and pandas writes the former in a column that has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value

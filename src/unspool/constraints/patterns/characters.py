"""Sets of characters, as sorted ranges of code points."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import groupby
from typing import Literal, TypeAlias

Ranges: TypeAlias = tuple[tuple[int, int], ...]
"""Disjoint and ascending, both ends included."""
Side: TypeAlias = Literal["word", "other", "disputed", "edge"]
"""What stands on one side of a word boundary. A disputed character is a letter to Python and not to JSON Schema."""

EVERY: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return tuple(merged)


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Surrogates are in no set."""
    gaps, start = [], 0
    for low, high in union([*ranges, (0xD800, 0xDFFF), (0x110000, 0x110000)]):
        if low > start:
            gaps.append((start, low - 1))
        start = high + 1
    return tuple(gaps)


def intersect(first: Ranges, second: Ranges) -> Ranges:
    return complement([*complement(first), *complement(second)])


def of(text: str) -> Ranges:
    return union((ord(character), ord(character)) for character in text)


@cache
def ecma_class(letter: str) -> Ranges:
    """What JSON Schema means by \\d, \\w and \\s."""
    if letter == "s":
        return union([(9, 13), (0x2000, 0x200A), *of(" \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")])
    return ((48, 57),) if letter == "d" else ((48, 57), (65, 90), (95, 95), (97, 122))


@cache
def python_class(letter: str) -> Ranges:
    """What Python's validators mean by them."""
    characters = "".join(map(chr, range(0x3100 if letter == "s" else 0x32400)))
    return tuple((run.start(), run.end() - 1) for run in re.finditer(f"\\{letter}+", characters))


@cache
def sides() -> dict[Side, Ranges]:
    word, letters = ecma_class("w"), python_class("w")
    return {"word": word, "other": complement(letters), "disputed": intersect(letters, complement(word)), "edge": ()}


@lru_cache(maxsize=1024)
def any_case(ranges: Ranges, *, ascii_only: bool, rare: bool) -> Ranges:
    """What `re` matches when it ignores case; without `rare`, only where that is the plain other case of a member."""
    members = "[" + "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges) + "]"
    found = re.findall(members, _cased_letters(), re.IGNORECASE | (re.ASCII if ascii_only else 0))
    if not rare:
        found = list({letter.swapcase() for letter in re.findall(members, _cased_letters())}.intersection(found))
    return union([*ranges, *of("".join(found))])


@cache
def _cased_letters() -> str:
    return "".join(letter for letter in map(chr, range(0x1E944)) if letter.swapcase() != letter)


def category(name: str) -> Ranges:
    """A Unicode general category such as L or Lu; empty if there is none of that name."""
    return union(span for code, spans in _categories().items() if name and code.startswith(name) for span in spans)


@cache
def _categories() -> dict[str, list[tuple[int, int]]]:
    spans: dict[str, list[tuple[int, int]]] = {}
    start = 0
    for code, run in groupby(map(unicodedata.category, map(chr, range(0x32400)))):
        end = start + sum(1 for _ in run)
        spans.setdefault(code, []).append((start, end - 1))
        start = end
    return spans

"""Sets of characters, as sorted ranges of code points."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import groupby
from typing import Literal, TypeAlias, get_args

Ranges: TypeAlias = tuple[tuple[int, int], ...]
"""Disjoint and ascending, both ends included."""
Dialect: TypeAlias = Literal["ecma", "python", "rust"]
"""Whose regexes: JSON Schema's, those of `re`, or those of pydantic's default engine."""
Dialects: TypeAlias = tuple[Dialect, ...]
Side: TypeAlias = frozenset[Dialect] | Literal["edge"]
"""What stands beside a word boundary: a character, as the dialects in which it belongs to \\w, or the text's edge."""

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


def holds(ranges: Ranges, code: int) -> bool:
    place = bisect_right(ranges, (code, 0x110000))
    return place > 0 and ranges[place - 1][1] >= code


def of(text: str) -> Ranges:
    return union((ord(character), ord(character)) for character in text)


@cache
def named_class(letter: str, dialect: Dialect) -> Ranges:
    """What a dialect means by \\d, \\w or \\s."""
    if dialect == "ecma":
        spaces = [(9, 13), (0x2000, 0x200A), *of(" \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")]
        return union({"d": [(48, 57)], "w": [(48, 57), (65, 90), (95, 95), (97, 122)], "s": spaces}[letter])
    if dialect == "rust" and letter == "w":
        return union(span for name in ("L", "M", "Nd", "Nl", "Pc") for span in category(name))
    if dialect == "rust" and letter == "s":
        return intersect(named_class("s", "python"), complement([(0x1C, 0x1F)]))
    characters = "".join(map(chr, range(0x3100 if letter == "s" else 0x32400)))
    return tuple((run.start(), run.end() - 1) for run in re.finditer(f"\\{letter}+", characters))


@cache
def sides() -> dict[Side, Ranges]:
    """Splits all characters by which dialects count them as part of a word."""
    groups = {frozenset[Dialect](): EVERY}
    for dialect in get_args(Dialect):
        word = named_class("w", dialect)
        inside = {side | {dialect}: intersect(ranges, word) for side, ranges in groups.items()}
        outside = {side: intersect(ranges, complement(word)) for side, ranges in groups.items()}
        groups = inside | outside
    found: dict[Side, Ranges] = {side: ranges for side, ranges in groups.items() if ranges}
    return found | {"edge": ()}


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


def split_unfinished(data: bytes) -> tuple[str, bytes, Ranges | None]:
    """The whole characters of UTF-8 text, the bytes of an unfinished last one, and what that may become."""
    text = data.decode(errors="ignore")
    if not (tail := data[len(text.encode()) :]):
        return text, tail, None
    size = 2 if tail[0] < 0xE0 else 3 if tail[0] < 0xF0 else 4
    code = tail[0] & (0x7F >> size)
    for byte in tail[1:]:
        code = code << 6 | byte & 0x3F
    free = 6 * (size - len(tail))
    return text, tail, ((max(code << free, (0x80, 0x800, 0x10000)[size - 2]), min(((code + 1) << free) - 1, 0x10FFFF)),)

"""Sets of strings: which JSON texts belong, and the shortest completion of one that has begun."""

import heapq
import json
import re
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

from unspool.constraints.patterns import characters
from unspool.constraints.patterns.automaton import Automaton, Position
from unspool.constraints.patterns.characters import Ranges, split_unfinished
from unspool.constraints.patterns.tree import IMPOSSIBLE, Condition
from unspool.constraints.schema.spelling import ASTRAL, HIGH, JSON_ESCAPES, LOW
from unspool.constraints.source import QuoteSource

_MAX_QUOTE_STEPS = 1_000_000
_WHOLE_CHARACTERS = re.compile(rb"(?:[^\\]++|\\ud[89ab]..\\u....|\\u(?!d[89ab])....|\\[^u])*+", re.IGNORECASE)


def to_text(value: Any) -> bytes:
    """A scalar in its usual spelling."""
    return (f'"{value.translate(JSON_ESCAPES)}"' if isinstance(value, str) else json.dumps(value)).encode()


def is_between_characters(begun: bytes) -> bool:
    """True only if an open string ends neither within an escape nor within a character. It reads just the end."""
    return b"\\" not in begun[-6:] and not begun[-4:].decode(errors="replace").endswith("\ufffd")


class OpenString(NamedTuple):
    """A JSON string that has begun."""

    value: str
    """Its whole characters, decoded."""
    unfinished: bytes
    """The start of one more character or escape."""
    next_character: Ranges | None
    """What `unfinished` may become."""

    @staticmethod
    def read(begun: bytes) -> "OpenString":
        """`begun` is empty, or starts with the opening quote."""
        whole = _WHOLE_CHARACTERS.match(begun[1:])
        assert whole is not None
        written, tail, next_character = split_unfinished(whole[0])
        value = json.loads(f'"{written}"') if "\\" in written else written
        if escape := begun[1 + whole.end() :]:
            return OpenString(value, escape, _escape_may_become(escape))
        return OpenString(value, tail, next_character)

    def closed_by(self, rest: str) -> bytes | None:
        """The text that adds these characters and the closing quote, unless `unfinished` rules out the first."""
        spellings = [to_text(rest)[1:]]
        if rest and self.unfinished.startswith(b"\\"):
            units = rest[0].encode("utf-16-be").hex(" ", 2).split()
            spellings.append("".join(f"\\u{unit}" for unit in units).encode() + to_text(rest[1:])[1:])
        start = self.unfinished.lower()
        return next((text[len(start) :] for text in spellings if text.startswith(start)), None)

    def completion_as(self, word: str) -> bytes | None:
        """The text that makes this string `word`, if any does."""
        return self.closed_by(word[len(self.value) :]) if word.startswith(self.value) else None


def _escape_may_become(escape: bytes) -> Ranges:
    digits = escape.replace(b"\\", b"").replace(b"u", b"").decode()
    low, high = (int(digits[:4].ljust(4, filler), 16) for filler in "0f")
    if len(digits) > 4:
        first, last = (int(digits[4:].ljust(4, filler), 16) for filler in "0f")
        return ((_paired(low, max(first, LOW)), _paired(low, min(last, LOW + 0x3FF))),)
    ranges = [(low, high)]
    if low < LOW and high >= HIGH:
        ranges.append((_paired(max(low, HIGH), LOW), _paired(min(high, LOW - 1), LOW + 0x3FF)))
    return characters.intersect(characters.union(ranges), characters.EVERY)


def _paired(high: int, low: int) -> int:
    return ASTRAL + (high - HIGH << 10) + low - LOW


@dataclass(frozen=True)
class Strings:
    least: int
    most: int | None
    conditions: tuple[Condition, ...]
    excluded: frozenset[str]
    source: QuoteSource | None
    """The text that the string must be a span of."""
    automaton: Automaton = field(compare=False)

    @cached_property
    def unbounded(self) -> bool:
        return self.most is None and self.source is None and not (self.least or self.conditions or self.excluded)

    def accepts(self, text: bytes) -> bool:
        if text[:1] != b'"' or self.unbounded:
            return text[:1] == b'"'
        value = json.loads(text)
        if len(value) < self.least or (self.most is not None and len(value) > self.most):
            return False
        if self.source is not None and value not in self.source:
            return False
        return value not in self.excluded and self.automaton.run(value).accepts

    def completion(self, begun: bytes, avoid: Collection[Hashable]) -> bytes | None:
        if begun[:1] not in b'"':
            return None
        if self.unbounded and not avoid and is_between_characters(begun):
            return b'"' if begun else b'""'
        string = OpenString.read(begun)
        taken = self.excluded.union(word for word in avoid if isinstance(word, str)) if avoid else self.excluded
        if self.source is None:
            rest = self.automaton.completion(string.value, self.least, self.most, taken, string.next_character)
        else:
            rest = self._rest_of_quote(self.source, string, taken)
        if rest is None or (text := string.closed_by(rest)) is None:
            return None
        return text if begun else b'"' + text

    def _rest_of_quote(self, source: QuoteSource, string: OpenString, taken: Collection[str]) -> str | None:
        """Read on from the places where the string occurs until the conditions hold: A*, deepest first among equals."""
        value, first = string.value, string.next_character
        start = self.automaton.run(value)
        if first is None and start.accepts and len(value) >= self.least and value not in taken:
            return "" if value in source and (self.most is None or len(value) <= self.most) else None
        order, shortest = count(), max(self.least, len(value) + max(1, start.distance))
        queue = [(0, 0, next(order), text, end, start) for text, end in source.ends_of(value)]
        seen: set[tuple[int, int, Position, int]] = set()
        while queue and len(seen) < _MAX_QUOTE_STEPS:
            _, depth, _, text, begin, state = heapq.heappop(queue)
            end, length = begin - depth, len(value) - depth + 1
            if end == len(text) or (self.most is not None and length > self.most):
                continue
            if end == begin and first is not None and not characters.holds(first, ord(text[end])):
                continue
            state = self.automaton.run(text[end], state)
            if state.accepts and length >= self.least and value + text[begin : end + 1] not in taken:
                return text[begin : end + 1]
            key = id(text), end, state, min(length, self.least + len(taken))
            if state.distance < IMPOSSIBLE and key not in seen:
                seen.add(key)
                detour = max(0, max(self.least, length + state.distance) - shortest)
                heapq.heappush(queue, (detour, depth - 1, next(order), text, begin, state))
        return None

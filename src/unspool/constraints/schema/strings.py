"""Sets of strings: which JSON texts belong, and the shortest way to end one that has begun."""

import heapq
import json
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from itertools import count

from unspool.constraints.patterns import characters
from unspool.constraints.patterns.automaton import Automaton, State
from unspool.constraints.patterns.tree import IMPOSSIBLE, Condition
from unspool.constraints.schema.spelling import OpenString
from unspool.constraints.source import Source

_MAX_QUOTE_STEPS = 1_000_000


@dataclass(frozen=True)
class Strings:
    least: int
    most: int | None
    conditions: tuple[Condition, ...]
    excluded: frozenset[str]
    source: Source | None
    """The text that the string must be a span of."""
    automaton: Automaton = field(compare=False)

    @property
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

    def ending(self, begun: bytes, avoid: Collection[Hashable]) -> bytes | None:
        if begun[:1] not in b'"':
            return None
        string = OpenString.read(begun)
        taken = self.excluded.union(word for word in avoid if isinstance(word, str)) if avoid else self.excluded
        if self.source is None:
            rest = self.automaton.ending(string.value, self.least, self.most, taken, string.next_character)
        else:
            rest = self._rest_of_quote(self.source, string, taken)
        if rest is None or (text := string.closed_by(rest)) is None:
            return None
        return text if begun else b'"' + text

    def _rest_of_quote(self, source: Source, string: OpenString, taken: Collection[str]) -> str | None:
        """Read on from the places where the string occurs until the conditions hold: A*, deepest first among equals."""
        value, first = string.value, string.next_character
        start = self.automaton.run(value)
        if first is None and start.accepts and len(value) >= self.least and value not in taken:
            return "" if value in source and (self.most is None or len(value) <= self.most) else None
        order, shortest = count(), max(self.least, len(value) + max(1, start.distance))
        queue = [(0, 0, next(order), text, end, start) for text, end in source.ends_of(value)]
        seen: set[tuple[int, int, State, int]] = set()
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

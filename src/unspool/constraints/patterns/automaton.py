"""Follows a text through regex conditions without backtracking, and finds its shortest completion.

This is a lazily built DFA. A *way* is one state of the NFA behind it: what is left to match on one path.
"""

import heapq
import string
import time
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from operator import le
from typing import TypeAlias

from unspool.constraints.patterns import characters, tree
from unspool.constraints.patterns.characters import Ranges, Side, holds
from unspool.constraints.patterns.tree import IMPOSSIBLE, Chain, Chars, Expression, LookaheadAssertion, Repeat
from unspool.constraints.protocol import OutOfWorkError

MAX_WAYS = 5_000
"""How many ways of matching one text may be open at once."""
MAX_SEARCH_WAYS = 100_000
_MAX_STATES = 5_000
_MAX_SEARCH = 4_000
_FEW_WAYS = 4

_Rest: TypeAlias = "tuple[Expression | _Joint, int, _Rest] | None"
"""What remains to be matched, as a linked list: an expression, how many of its items or rounds are done, and more."""

_FAVOURITES = "a0Ax1" + string.ascii_lowercase + string.digits + string.ascii_uppercase + "_-. " + string.punctuation
_RANK = {character: rank for rank, character in reversed(list(enumerate(_FAVOURITES)))} | {'"': 200, "\\": 200}
_RANKED = sorted(_RANK, key=_RANK.__getitem__)


@dataclass(frozen=True)
class _Joint:
    """What remains of a pattern together with its open look-aheads. Each has its ways, and must match or must not."""

    rests: tuple[frozenset[_Rest], ...]
    wanted: tuple[bool, ...]

    @property
    def shortest(self) -> int:
        return _joint_distance(self.rests, self.wanted)


class Position:
    """Where each condition stands after some text."""

    __slots__ = ("accepts", "distance", "edges", "groups", "key", "next", "ways")

    def __init__(
        self,
        rests: tuple[frozenset[_Rest], ...],
        wanted: Sequence[bool],
        before: Side,
        entered: frozenset[LookaheadAssertion] = frozenset(),
    ) -> None:
        """`entered` are the look-aheads that are already being enforced at this place."""
        self.key = rests, before
        self.ways = sum(map(len, rests))
        opened = [_open(ways, before, entered) for ways in rests]
        self.edges = [edges for edges, _ in opened]
        self.accepts = all(done == want for (_, done), want in zip(opened, wanted, strict=True))
        self.distance = _joint_distance(rests, wanted)
        """No completion is shorter."""
        self.next: dict[str, Position] = {}
        self.groups: list[tuple[Ranges, str]] | None = None


class Automaton:
    """States are made as they are needed, and forgotten when there are too many."""

    def __init__(self, conditions: Sequence[tree.Condition]) -> None:
        self._wanted = [want for _, want in conditions]
        self._states: dict[tuple[tuple[frozenset[_Rest], ...], Side], Position] = {}
        self._has_assertion = any(tree.has_assertion(expression) for expression, _ in conditions)
        self._start = tuple(frozenset[_Rest]([(expression, 0, None)]) for expression, _ in conditions)
        self.ways_opened = 0
        self._completions: dict[tuple[Position, int], str] = {}

    def run(self, text: str, start: Position | None = None) -> Position:
        state = start or self._state(self._start, "edge")
        for character in text:
            state = state.next.get(character) or self._step(state, character)
        return state

    def completion(
        self,
        text: str,
        least: int = 0,
        most: int | None = None,
        avoid: Collection[str] = (),
        first: Ranges | None = None,
        start: Position | None = None,
    ) -> str | None:
        """The shortest addition that makes `text` a match of `least` to `most` characters that is not in `avoid`.

        Its first character is from `first`, if that is given.
        """
        state = self.run(text, start)
        need, room = max(0, least - len(text)), IMPOSSIBLE - 1 if most is None else most - len(text)
        if first is None:
            if (known := self._completions.get((state, need))) is None:
                known = self._search(state, need, room, (), None)
            if known is None or len(known) > room:
                return None
            if len(self._completions) > _MAX_STATES:
                self._completions = {}
            self._completions[state, need] = known
            if text + known not in avoid:
                return known
        return self._search(state, need, room, [word[len(text) :] for word in avoid if word.startswith(text)], first)

    def _search(self, start: Position, need: int, room: int, avoid: Sequence[str], first: Ranges | None) -> str | None:
        """A*, deepest first among equals, so a plain run of characters costs one visit each."""
        words = set(avoid)
        taken: dict[str, set[str]] = {}  # A trie of the words: the characters that follow each of their starts.
        for word in words:
            for end in range(len(word) + 1):
                taken.setdefault(word[:end], set()).add(word[end : end + 1])
        order = count()
        queue = [(0, 0, next(order), start, "")]
        seen: set[Hashable] = set()
        patience = _MAX_SEARCH + len(taken) + 2 * min(max(need, start.distance), _MAX_SEARCH * 10)
        # States that are already cached count as work too. Otherwise success would depend on earlier searches.
        reached, work = {start.key}, 0
        while queue and len(seen) < patience:
            if work > MAX_SEARCH_WAYS:
                raise OutOfWorkError(f"the regex is too ambiguous: a match takes more than {MAX_SEARCH_WAYS:,} steps")
            *_, state, added = heapq.heappop(queue)
            if (key := (state.key, min(len(added), need or 1), added if added in taken else None)) in seen:
                continue
            seen.add(key)
            if state.accepts and len(added) >= need and added not in words and (added or first is None):
                return added
            if len(seen) % 16 == 0:
                time.sleep(0)  # Lets the decode loop have the GIL.
            for character in self._worth_trying(state, taken.get(added, ()), None if added else first):
                after = state.next.get(character) or self._step(state, character)
                if after.key not in reached:
                    reached.add(after.key)
                    work += after.ways
                if (bound := max(need, len(added) + 1 + after.distance)) <= room:
                    heapq.heappush(queue, (bound, -len(added), next(order), after, added + character))
        return None

    def _worth_trying(self, state: Position, taken: Collection[str], within: Ranges | None) -> Iterator[str]:
        """One character of each kind that the state tells apart, and more while they lead to words to avoid."""
        if state.groups is None:
            state.groups = _group(state.edges, self._wanted, self._has_assertion)
        for ranges, best in state.groups:
            if within is None and best not in taken:
                yield best
                continue
            for character in by_preference(ranges if within is None else characters.intersect(ranges, within)):
                yield character
                if character not in taken:
                    break

    def _step(self, state: Position, character: str) -> Position:
        code = ord(character)
        after = self._state(_rests_after(state, code), _side_of(code) if self._has_assertion else "edge")
        if len(state.next) < 512:
            state.next[character] = after
        return after

    def _state(self, rests: tuple[frozenset[_Rest], ...], before: Side) -> Position:
        if (state := self._states.get((rests, before))) is None:
            if len(self._states) > _MAX_STATES:
                self._states, self._completions = {}, {}
            state = self._states[rests, before] = Position(rests, self._wanted, before)
            self.ways_opened += state.ways
        return state


def _open(
    ways: frozenset[_Rest], before: Side, entered: frozenset[LookaheadAssertion]
) -> tuple[dict[Chars, list[_Rest]], bool]:
    """What follows each class of characters that may come next, and whether the text may end here."""
    edges: dict[Chars, list[_Rest]] = {}
    may_end = False
    # Each way comes with what the word boundaries so far allow next. None allows anything.
    pending: list[tuple[_Rest, frozenset[Side] | None]] = [(way, None) for way in ways]
    seen: set[tuple[_Rest, frozenset[Side] | None]] = set()
    while pending:
        way, sides = step = pending.pop()
        if step in seen:
            continue
        seen.add(step)
        if len(seen) > MAX_WAYS:
            raise OutOfWorkError(f"the regex is too ambiguous: it has more than {MAX_WAYS:,} ways to match one text")
        if way is None:
            may_end |= sides is None or "edge" in sides
            continue
        expression, done, rest = way
        if isinstance(expression, Chars):
            edges.setdefault(expression if sides is None else _within(expression, sides), []).append(rest)
        elif isinstance(expression, tree.Boundary):
            possible = characters.sides() if sides is None else sides
            pending.append((rest, frozenset(after for after in possible if expression.holds(before, after))))
        elif expression in entered:  # A repeat has come round without reading anything.
            pending.append((rest, sides))
        elif isinstance(expression, LookaheadAssertion):
            rests = frozenset([rest]), frozenset[_Rest]([(expression.rest, 0, None)])
            joint = _Joint(rests, (True, expression.wanted))
            pending += [(onward, sides) for onward in _through_joint(joint, before, entered | {expression})]
        elif isinstance(expression, _Joint):
            pending += [(onward, sides) for onward in _through_joint(expression, before, entered)]
        elif isinstance(expression, tree.Either):
            pending += [((item, 0, rest), sides) for item in expression.items]
        elif isinstance(expression, Chain):
            more = (expression, done + 1, rest) if done + 1 < len(expression.items) else rest
            pending.append(((expression.items[done], 0, more) if expression.items else rest, sides))
        else:
            if done >= expression.low:
                pending.append((rest, sides))
            if expression.high is None or done < expression.high:
                rounds = min(done + 1, expression.low) if expression.high is None else done + 1
                pending.append(((expression.items[0], 0, (expression, rounds, rest)), sides))
    return edges, may_end


def _rests_after(state: Position, code: int) -> tuple[frozenset[_Rest], ...]:
    return tuple(
        _undominated({rest for chars, rests in edges.items() if holds(chars.ranges, code) for rest in rests})
        for edges in state.edges
    )


def _through_joint(joint: _Joint, before: Side, entered: frozenset[LookaheadAssertion]) -> Iterator[_Rest]:
    """The same as plain ways: the end of the text, and each kind of character with what remains after it."""
    state = Position(joint.rests, joint.wanted, before, entered)
    if state.accepts:
        yield None
    for ranges, character in _group(state.edges, joint.wanted, by_side=True):
        chars = Chars(ranges)
        yield from ((chars, 0, rest) for rest in _settled(_rests_after(state, ord(character)), joint.wanted))


def _settled(rests: Sequence[frozenset[_Rest]], wanted: Sequence[bool]) -> Collection[_Rest]:
    """Drop the look-aheads whose outcome is known, or one inside a repeat would add a joint at every character."""
    still_open = [(rests[0], True)]
    for ways, want in zip(rests[1:], wanted[1:], strict=True):
        has_matched = (tree.ANY_TEXT, 0, None) in ways
        if ways and not has_matched:
            still_open.append((ways, want))
        elif has_matched != want:
            return ()
    if len(still_open) == 1:
        return rests[0]
    return [(_Joint(*zip(*still_open, strict=True)), 0, None)]


def _joint_distance(rests: Sequence[frozenset[_Rest]], wanted: Sequence[bool]) -> int:
    needed = (ways for ways, want in zip(rests, wanted, strict=True) if want)
    return max((min(map(_distance, ways), default=IMPOSSIBLE) for ways in needed), default=0)


@lru_cache(maxsize=256)
def _within(chars: Chars, sides: frozenset[Side]) -> Chars:
    allowed = characters.union(span for side in sides for span in characters.sides()[side])
    return Chars(characters.intersect(chars.ranges, allowed))


def _side_of(code: int) -> Side:
    return next((side for side, ranges in characters.sides().items() if holds(ranges, code)), frozenset())


def _undominated(ways: set[_Rest]) -> frozenset[_Rest]:
    """Of ways at the same place, keep those that have used the fewest rounds. Nested counts would multiply them."""
    if len(ways) <= _FEW_WAYS:
        return frozenset(ways)
    alike: dict[tuple[tuple[Expression | _Joint, int], ...], dict[tuple[int, ...], _Rest]] = {}
    for way in ways:
        places, spent, rest = [], [], way
        while rest is not None:
            expression, done, rest = rest
            needed = min(done, expression.low) if isinstance(expression, Repeat) else done
            places.append((expression, needed))
            spent.append(done - needed)
        alike.setdefault(tuple(places), {})[tuple(spent)] = way
    kept = []
    for group in alike.values():
        best: list[tuple[int, ...]] = []
        for rounds in sorted(group):
            if not any(all(map(le, other, rounds)) for other in best):
                best.append(rounds)
                kept.append(group[rounds])
    return frozenset(kept)


def _distance(way: _Rest) -> int:
    total = 0
    while way is not None:
        expression, done, way = way
        if done == 0:
            total += expression.shortest
        elif isinstance(expression, Chain):
            total += expression.tails[done]
        elif isinstance(expression, Repeat):
            total += max(0, expression.low - done) * expression.items[0].shortest
    return min(total, IMPOSSIBLE)


def _group(
    edges: Sequence[dict[Chars, list[_Rest]]], wanted: Sequence[bool], by_side: bool
) -> list[tuple[Ranges, str]]:
    """Split the characters that can come next into kinds that lead to the same state, each with its plainest member."""
    possible = characters.EVERY
    for classes, want in zip(edges, wanted, strict=True):
        if want:
            possible = characters.intersect(possible, characters.union(r for chars in classes for r in chars.ranges))
    kinds = [possible] if possible else []
    distinctions = {chars.ranges for classes in edges for chars in classes}
    for ranges in distinctions.union(characters.sides().values() if by_side else ()):
        outside = characters.complement(ranges)
        kinds = [part for kind in kinds for side in (ranges, outside) if (part := characters.intersect(kind, side))]
    groups = [(kind, next(by_preference(kind))) for kind in kinds]
    return sorted(groups, key=lambda group: (_RANK.get(group[1], 300), group[1]))


def by_preference(ranges: Ranges) -> Iterator[str]:
    """Plain ASCII first: every tokenizer has it, and JSON needs no escape for it."""
    yield from (character for character in _RANKED if holds(ranges, ord(character)))
    for floor, ceiling in (0xE0, 0x10FFFF), (9, 0xDF), (0, 8):
        for low, high in ranges:
            yield from (c for c in map(chr, range(max(low, floor), min(high, ceiling) + 1)) if c not in _RANK)

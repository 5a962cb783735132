"""Follows JSON text through a schema's shapes, to find its shortest completion and to check what a grammar cannot.

The grammar has passed the text already, so it is known to be the start of well-formed JSON.
"""

import re
from collections.abc import Collection, Hashable, Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from unspool.constraints.schema.shapes import Arrays, Objects, SchemaNode, Style, identify, shortest_of
from unspool.constraints.schema.strings import Strings, is_between_characters

_LEXEME = re.compile(rb'[ \t\n\r]*+(?:([][{},:]|"(?:[^"\\]++|\\.)*+"|true|false|null|[-0-9][-+.eE0-9]*+(?=.)))?', re.S)
_MAX_RETRIES = 8
_MAX_REMEMBERED_MEMBERS = 64


class Expect(Enum):
    FIRST = "the first member, or the end of the container"
    MEMBER = "a member, after a comma"
    COLON = "the colon after a key"
    VALUE = "a value, after a colon or at the very start"
    COMMA = "a comma, or the end of the container"


class Fit(NamedTuple):
    """A shape that fits the open container so far. Under anyOf, several can."""

    owner: SchemaNode
    shape: Arrays | Objects
    position: int
    """How many of an object's ordered fields lie behind."""
    awaited: SchemaNode | None
    """What the next value must follow."""


class Level:
    """An open array or object, or the document itself. Immutable, apart from its caches."""

    __slots__ = ("_completions", "count", "depth", "expect", "fits", "in_unique", "last", "parent", "seen", "start")

    def __init__(
        self,
        parent: "Level | None",
        start: int,
        fits: Sequence[Fit],
        expect: Expect,
        count: int,
        seen: frozenset[Hashable],
    ) -> None:
        self.parent, self.start, self.fits, self.expect = parent, start, fits, expect
        self.count, self.seen = count, seen
        """The finished members, and their keys or, where they must be unique, their values."""
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.in_unique: bool = any(fit.shape.unique for fit in fits) or (parent is not None and parent.in_unique)
        """Whether this is, or lies within, an array of unique items."""
        self._completions: dict[SchemaNode | None, bytes | None] = {}
        self.last: tuple[Hashable, Level | None] | None = None
        """The latest step from here and where it led. A text is read once to check a token, and again to take it."""

    @property
    def wants_key(self) -> bool:
        return self.expect in (Expect.FIRST, Expect.MEMBER) and isinstance(self.fits[0].shape, Objects)

    def awaited(self) -> list[SchemaNode]:
        if len(self.fits) == 1:
            return [] if (node := self.fits[0].awaited) is None else [node]
        return list({fit.awaited: None for fit in self.fits if fit.awaited is not None})

    def objects(self) -> list[tuple[Objects, int]]:
        """For an object: each shape that it may have, with the position in that shape's ordered fields."""
        return [(fit.shape, fit.position) for fit in self.fits if isinstance(fit.shape, Objects)]

    def then(
        self, fits: Sequence[Fit], expect: Expect, more: int = 0, seen: Collection[Hashable] = ()
    ) -> "Level | None":
        known = self.seen.union(seen) if seen else self.seen
        return Level(self.parent, self.start, fits, expect, self.count + more, known) if fits else None

    def closing(self, fit: Fit, count: int, seen: Collection[Hashable], outward: bool) -> bytes | None:
        """What must follow `count` members: this container's end and, if `outward`, those of all around it."""
        if self.parent is None:
            return b""
        members = fit.shape.needed(count, seen)
        if members is None or (outer := self.parent.after(fit.owner)) is None:
            return None
        comma = fit.shape.style.comma
        return comma * bool(count and members) + comma.join(members) + fit.shape.closer + outer * outward

    def after(self, node: SchemaNode | None) -> bytes | None:
        """The rest of the document once a value of `node` is finished or, given None, from here."""
        if node not in self._completions:
            count = self.count + (node is not None)
            fits = [fit for fit in self.fits if node is None or fit.awaited is node]
            self._completions[node] = shortest_of([self.closing(fit, count, self.seen, True) for fit in fits])
        return self._completions[node]


class Cursor(NamedTuple):
    level: Level
    text: bytes
    begun: int
    """Where the unfinished scalar starts; the text's length if there is none."""

    @staticmethod
    def start(root: SchemaNode, style: Style) -> "Cursor":
        document = Arrays(style, (), root, 1, 1, False)
        return Cursor(Level(None, 0, [Fit(root, document, 0, root)], Expect.VALUE, 0, frozenset()), b"", 0)

    def read(self, data: bytes, *, to_the_end: bool = False) -> "Cursor | None":
        """The cursor after `data`, or None if it breaks the schema or, with `to_the_end`, leaves the value open."""
        level: Level | None = self.level
        text, place = self.text + data + b" " * to_the_end, self.begun
        while level is not None and (found := _LEXEME.match(text, place)):
            place = found.end()
            if not found[1]:
                done = level.parent is None and level.expect is Expect.COMMA
                return Cursor(level, text, place) if done or not to_the_end else None
            level = _take(level, found[1], text, found.start(1))
            # The rest need not be read if it is this level's own shortest completion.
            planned = to_the_end and level is not None and level.expect is Expect.COMMA and not level.in_unique
            if planned and level and level.after(None) == text[place:-1]:
                return Cursor(level, text, place)
        return None

    @property
    def complete(self) -> bool:
        return self.level.parent is None and self.read(b"", to_the_end=True) is not None

    @property
    def scalar(self) -> bytes:
        """The key or value that has begun and not ended."""
        return self.text[self.begun :]

    @property
    def in_number(self) -> bool:
        return self.scalar[:1].isdigit() or self.scalar[:1] == b"-"

    @property
    def inside_unique_item(self) -> bool:
        return self.level.parent is not None and self.level.parent.in_unique

    @property
    def in_plain_string(self) -> bool:
        """Whether plain characters added here change nothing about what must follow."""
        level, begun = self.level, self.scalar
        if begun[:1] != b'"' or level.wants_key or level.in_unique or not is_between_characters(begun):
            return False
        return all(any(isinstance(s, Strings) and s.unbounded for s in node.scalars) for node in level.awaited())

    def completion(self) -> bytes | None:
        """The shortest text that completes the document, if one is found."""
        if not self.level.in_unique:
            return self._step((), outward=True)
        # Whether an item repeats an earlier one shows only at its end. So close one container at a time, and after
        # a failure try another value for the first scalar.
        tried: set[Hashable] = set()
        for _ in range(_MAX_RETRIES):
            if (first := self._step(tried, outward=False)) is None:
                return None
            cursor = self.read(first)
            while cursor is not None and cursor.level.in_unique:
                step = cursor._step((), outward=False)
                cursor = None if step is None else cursor.read(step)
            if cursor is not None and (rest := cursor.completion()) is not None:
                return cursor.text[len(self.text) :] + rest
            scalar = _LEXEME.match(self.scalar + first.removeprefix(b":"))
            if not scalar or not scalar[1] or scalar[1] in b"[]{},":
                return None
            tried.add(identify(scalar[1]))
        return None

    def _step(self, avoid: Collection[Hashable], *, outward: bool) -> bytes | None:
        """The shortest text that closes the innermost container and, if `outward`, all around it."""
        level, begun = self.level, self.scalar
        style = level.fits[0].shape.style
        if level.expect is Expect.COMMA or (level.expect is Expect.FIRST and not begun):
            return shortest_of([level.closing(fit, level.count, level.seen, outward) for fit in level.fits])
        lead = b""
        if level.expect is Expect.COLON:
            lead = style.colon
        elif not begun and self.text[-1:] in (b",", b":"):
            lead = style.comma[1:]
        if level.wants_key:
            best = shortest_of(_key_completions(level, begun, outward))
        else:
            best = shortest_of(_value_completions(level, begun, avoid, outward))
        return None if best is None else lead + best


def _value_completions(level: Level, begun: bytes, avoid: Collection[Hashable], outward: bool) -> Iterator[bytes]:
    values: dict[tuple[SchemaNode, bool], bytes | None] = {}
    for fit in level.fits:
        if (node := fit.awaited) is None:
            continue
        unique = fit.shape.unique
        if (node, unique) not in values:
            taken = level.seen.union(avoid) if unique else avoid
            values[node, unique] = node.completion(begun, taken) if begun else node.other_than(taken)
        if (value := values[node, unique]) is not None:
            seen = level.seen | {identify(begun + value)} if unique else level.seen
            if (rest := level.closing(fit, level.count + 1, seen, outward)) is not None:
                yield value + rest


def _key_completions(level: Level, begun: bytes, outward: bool) -> Iterator[bytes]:
    for fit in level.fits:
        shape = fit.shape
        assert isinstance(shape, Objects)
        keys = shape.key_completions(fit.position, level.seen, begun)
        places = list(keys)
        if not shape.least:  # The best key is a required one, which must come anyway, or else the shortest.
            shortest = sorted(places, key=lambda place: len(shape.member(place)))
            places = [place for place in places if shape.fields[place].required][:1] or shortest[:1]
        options = [(keys[place], shape.fields[place].node) for place in places]
        for names, values in shape.others:
            if values.shortest is not None and (key := names.completion(begun, level.seen)) is not None:
                options.append((key, values))
        for key, node in options:
            seen = level.seen | {identify(begun + key)}
            rest = level.closing(fit, level.count + 1, seen, outward)
            if rest is not None and node.shortest is not None:
                yield key + shape.style.colon + node.shortest + rest


def _take(level: Level, lexeme: bytes, text: bytes, start: int) -> Level | None:
    """The level after one more lexeme, which stands at `start` in `text`. None if the schema rules it out."""
    is_value = lexeme not in b"[]{},:" and not level.wants_key
    step = tuple([node for node in level.awaited() if node.accepts(lexeme)]) if is_value else lexeme
    if (last := level.last) is not None and last[0] == step:
        return last[1]
    after = _finish_value(level, step, lexeme) if isinstance(step, tuple) else _pass(level, lexeme, text, start)
    # Within unique items the result also depends on the value's text, so it cannot be reused.
    if not level.in_unique and level.count < _MAX_REMEMBERED_MEMBERS:
        level.last = step, after
    return after


def _pass(level: Level, lexeme: bytes, text: bytes, start: int) -> Level | None:
    """The level after punctuation or a key."""
    if lexeme in b"[{":
        fits = [
            Fit(node, shape, 0, shape.item(0) if isinstance(shape, Arrays) else None)
            for node in level.awaited()
            for shape in node.containers
            if shape.opener == lexeme
        ]
        return Level(level, start, fits, Expect.FIRST, 0, frozenset()) if fits else None
    if lexeme in b"]}":
        whole = {fit.owner for fit in level.fits if fit.shape.needed(level.count, level.seen) == []}
        return level.parent and _finish_value(level.parent, whole, text[level.start : start + 1])
    if lexeme == b":":
        return level.then(level.fits, Expect.VALUE)
    if lexeme == b",":
        if isinstance(level.fits[0].shape, Objects):
            return level.then(level.fits, Expect.MEMBER)
        fits = [
            fit._replace(awaited=fit.shape.item(level.count)) for fit in level.fits if isinstance(fit.shape, Arrays)
        ]
        return level.then([fit for fit in fits if fit.awaited], Expect.MEMBER)
    name = identify(lexeme)
    return None if name in level.seen else level.then(list(_after_key(level, lexeme, name)), Expect.COLON, 0, [name])


def _after_key(level: Level, key: bytes, name: Hashable) -> Iterator[Fit]:
    for owner, shape, position, _ in level.fits:
        assert isinstance(shape, Objects) and isinstance(name, str)
        if (place := shape.places.get(name)) is None:
            yield from (Fit(owner, shape, position, values) for keys, values in shape.others if keys.accepts(key))
        elif not shape.fields[place].ordered:
            yield Fit(owner, shape, position, shape.fields[place].node)
        elif shape.ordered[position] == place:
            yield Fit(owner, shape, position + 1, shape.fields[place].node)


def _finish_value(level: Level, fitting: Collection[SchemaNode], text: bytes) -> Level | None:
    fits = [fit for fit in level.fits if fit.awaited in fitting]
    if not any(fit.shape.unique for fit in fits):
        return level.then(fits, Expect.COMMA, 1)
    name = identify(text)
    return level.then([fit for fit in fits if not (fit.shape.unique and name in level.seen)], Expect.COMMA, 1, [name])

"""Follows JSON text through a schema's shapes, to plan its shortest ending and to see what a grammar cannot.

The grammar has passed the text already, so it is known to be the start of well-formed JSON.
"""

import re
from collections.abc import Collection, Hashable, Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from unspool.constraints.schema.numbers import Numbers
from unspool.constraints.schema.shapes import Arrays, Node, Objects, Style, identify, shortest_of
from unspool.constraints.schema.spelling import OpenString
from unspool.constraints.schema.strings import Strings

_LEXEME = re.compile(rb'[ \t\n\r]*+(?:([][{},:]|"(?:[^"\\]++|\\.)*+"|true|false|null|[-0-9][-+.eE0-9]*+(?=.)))?', re.S)
_MAX_RETRIES = 8
_MAX_REMEMBERED_MEMBERS = 64


class Expect(Enum):
    FIRST = "the first member, or the end of the container"
    MEMBER = "a member, after a comma"
    COLON = "the colon after a key"
    VALUE = "a value, after a colon or at the very start"
    COMMA = "a comma, or the end of the container"


class Way(NamedTuple):
    """One shape that the open container may still turn out to have."""

    owner: Node
    shape: Arrays | Objects
    position: int
    """How many of an object's ordered fields lie behind."""
    awaited: Node | None


class Level:
    """An open array or object, or the document itself. Immutable but for its memory."""

    __slots__ = ("_endings", "count", "depth", "expect", "last", "parent", "seen", "start", "watched", "ways")

    def __init__(
        self,
        parent: "Level | None",
        start: int,
        ways: Sequence[Way],
        expect: Expect,
        count: int,
        seen: frozenset[Hashable],
    ) -> None:
        self.parent, self.start, self.ways, self.expect = parent, start, ways, expect
        self.count, self.seen = count, seen
        """The finished members, and their keys or, where they must be unique, their values."""
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.watched: bool = any(way.shape.unique for way in ways) or (parent is not None and parent.watched)
        """Whether this is, or lies within, an array of unique items."""
        self._endings: dict[Node | None, bytes | None] = {}
        self.last: tuple[Hashable, Level | None] | None = None
        """The latest step from here and where it led. A text is read once to check a token, and again to take it."""

    @property
    def wants_key(self) -> bool:
        return self.expect in (Expect.FIRST, Expect.MEMBER) and isinstance(self.ways[0].shape, Objects)

    def awaited(self) -> list[Node]:
        if len(self.ways) == 1:
            return [] if (node := self.ways[0].awaited) is None else [node]
        return list({way.awaited: None for way in self.ways if way.awaited is not None})

    def then(
        self, ways: Sequence[Way], expect: Expect, more: int = 0, seen: Collection[Hashable] = ()
    ) -> "Level | None":
        known = self.seen.union(seen) if seen else self.seen
        return Level(self.parent, self.start, ways, expect, self.count + more, known) if ways else None

    def closing(self, way: Way, position: int, count: int, seen: Collection[Hashable], outward: bool) -> bytes | None:
        """What must follow `count` members: this container's end and, if `outward`, those of all around it."""
        if self.parent is None:
            return b""
        members = way.shape.needed(position, count, seen)
        if members is None or (outer := self.parent.after(way.owner)) is None:
            return None
        comma = way.shape.style.comma
        return comma * bool(count and members) + comma.join(members) + way.shape.closer + outer * outward

    def after(self, node: Node | None) -> bytes | None:
        """The rest of the document once a value of `node` is finished or, given None, from here."""
        if node not in self._endings:
            count = self.count + (node is not None)
            ways = [way for way in self.ways if node is None or way.awaited is node]
            self._endings[node] = shortest_of([self.closing(way, way.position, count, self.seen, True) for way in ways])
        return self._endings[node]


class Cursor(NamedTuple):
    level: Level
    text: bytes
    begun: int
    """Where the unfinished scalar starts; the text's length if there is none."""

    @staticmethod
    def start(root: Node, style: Style) -> "Cursor":
        document = Arrays(style, (), root, 1, 1, False)
        return Cursor(Level(None, 0, [Way(root, document, 0, root)], Expect.VALUE, 0, frozenset()), b"", 0)

    def read(self, data: bytes, *, to_the_end: bool = False) -> "Cursor | None":
        """None if no value starts so. With `to_the_end`, None unless that completes the document."""
        level: Level | None = self.level
        text, place = self.text + data + b" " * to_the_end, self.begun
        while level is not None and (found := _LEXEME.match(text, place)):
            place = found.end()
            if not found[1]:
                done = level.parent is None and level.expect is Expect.COMMA
                return Cursor(level, text, place) if done or not to_the_end else None
            level = _take(level, found[1], text, found.start(1))
            planned = to_the_end and level is not None and level.expect is Expect.COMMA and not level.watched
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
    def in_quote(self) -> bool:
        """Whether this is within a string that can only be a span of the source."""
        if self.scalar[:1] != b'"' or self.level.wants_key:
            return False
        nodes = self.level.awaited()
        if any(text[:1] == b'"' for node in nodes for text in node.constants):
            return False
        return all(shape.source for node in nodes for shape in node.scalars if isinstance(shape, Strings))

    @property
    def needs_exponent(self) -> bool:
        """Whether this is within a number, such as 7 under a maximum of 5, that only an exponent can make valid."""
        if not self.in_number:
            return False
        nodes = self.level.awaited()
        shapes = [shape for node in nodes for shape in node.scalars if isinstance(shape, Numbers)]
        is_listed = any(next(node.constant_endings(self.scalar), None) is not None for node in nodes)
        return bool(shapes) and not is_listed and all(shape.needs_exponent(self.scalar) for shape in shapes)

    @property
    def strays(self) -> bool:
        """Whether an open object has, or is getting, an undeclared key while it still lacks a required one."""
        level, key = self.level, self.scalar if self.level.wants_key else b""
        while level.parent is not None:
            if all(_strays(way, level.seen, key) for way in level.ways):
                return True
            level, key = level.parent, b""
        return False

    @property
    def goes_back(self) -> bool:
        """Whether this is in or before a key of an object that has its last declared field, and could have ended."""
        level = self.level
        return level.expect is Expect.MEMBER and all(_could_have_ended(way, level) for way in level.ways)

    @property
    def inside_unique_item(self) -> bool:
        return self.level.parent is not None and self.level.parent.watched

    @property
    def in_plain_string(self) -> bool:
        """Whether plain characters added here change nothing about what must follow."""
        level, begun = self.level, self.scalar
        if begun[:1] != b'"' or level.wants_key or level.watched or b"\\" in begun[-6:]:
            return False
        if begun[-4:].decode(errors="replace").endswith("\ufffd"):
            return False
        return all(any(isinstance(s, Strings) and s.unbounded for s in node.scalars) for node in level.awaited())

    def ending(self) -> bytes | None:
        """The shortest text that completes the document, if one is found."""
        if not self.level.watched:
            return self._step((), outward=True)
        # Whether an item is new shows only at its end, so go container by container, and vary the first step.
        tried: set[Hashable] = set()
        for _ in range(_MAX_RETRIES):
            if (first := self._step(tried, outward=False)) is None:
                return None
            cursor = self.read(first)
            while cursor is not None and cursor.level.watched:
                step = cursor._step((), outward=False)
                cursor = None if step is None else cursor.read(step)
            if cursor is not None and (rest := cursor.ending()) is not None:
                return cursor.text[len(self.text) :] + rest
            scalar = _LEXEME.match(self.scalar + first.removeprefix(b":"))
            if not scalar or not scalar[1] or scalar[1] in b"[]{},":
                return None
            tried.add(identify(scalar[1]))
        return None

    def _step(self, avoid: Collection[Hashable], *, outward: bool) -> bytes | None:
        level, begun = self.level, self.scalar
        style = level.ways[0].shape.style
        if level.expect is Expect.COMMA or (level.expect is Expect.FIRST and not begun):
            return shortest_of(
                [level.closing(way, way.position, level.count, level.seen, outward) for way in level.ways]
            )
        lead = b""
        if level.expect is Expect.COLON:
            lead = style.colon
        elif not begun and self.text[-1:] in (b",", b":"):
            lead = style.comma[1:]
        options = (
            _key_endings(level, begun, outward) if level.wants_key else _value_endings(level, begun, avoid, outward)
        )
        best = shortest_of(list(options))
        return None if best is None else lead + best


def _value_endings(level: Level, begun: bytes, avoid: Collection[Hashable], outward: bool) -> Iterator[bytes]:
    values: dict[tuple[Node, bool], bytes | None] = {}
    for way in level.ways:
        if (node := way.awaited) is None:
            continue
        unique = way.shape.unique
        if (node, unique) not in values:
            taken = level.seen.union(avoid) if unique else avoid
            values[node, unique] = node.ending(begun, taken) if begun else node.other_than(taken)
        if (value := values[node, unique]) is not None:
            seen = level.seen | {identify(begun + value)} if unique else level.seen
            if (rest := level.closing(way, way.position, level.count + 1, seen, outward)) is not None:
                yield value + rest


def _key_endings(level: Level, begun: bytes, outward: bool) -> Iterator[bytes]:
    for way in level.ways:
        shape = way.shape
        assert isinstance(shape, Objects)
        rests = {place: key_ending(shape, place, begun) for place in shape.open_places(way.position, level.seen)}
        keys = {place: rest for place, rest in rests.items() if rest is not None}
        places = list(keys)
        if not shape.least:  # A required field must come anyway, and after any optional one the same must follow.
            shortest = sorted(places, key=lambda place: len(shape.member(place)))
            places = [place for place in places if shape.fields[place].required][:1] or shortest[:1]
        options = [(keys[place], shape.fields[place].node, shape.fields[place].ordered) for place in places]
        for names, values in shape.others:
            if values.shortest is not None and (key := names.ending(begun, level.seen)) is not None:
                options.append((key, values, False))
        for key, node, is_ordered in options:
            seen = level.seen | {identify(begun + key)}
            rest = level.closing(way, way.position + is_ordered, level.count + 1, seen, outward)
            if rest is not None and node.shortest is not None:
                yield key + shape.style.colon + node.shortest + rest


def _could_have_ended(way: Way, level: Level) -> bool:
    shape = way.shape
    if not isinstance(shape, Objects) or shape.others or not shape.fields or level.count < shape.least:
        return False
    return shape.fields[-1].name in level.seen and not shape.lacks_required(level.seen)


def _strays(way: Way, seen: Collection[Hashable], key: bytes) -> bool:
    shape = way.shape
    if not isinstance(shape, Objects) or not shape.others or not shape.lacks_required(seen):
        return False
    if any(name not in shape.places for name in seen):
        return True
    return len(key) > 1 and all(key_ending(shape, at, key) is None for at in shape.open_places(way.position, seen))


def key_ending(shape: Objects, place: int, begun: bytes) -> bytes | None:
    """What turns the start of a key into that of a field, if anything does."""
    if b"\\" in begun:
        return OpenString.read(begun).ending_as(shape.fields[place].name)
    return shape.keys[place][len(begun) :] if shape.keys[place].startswith(begun) else None


def _take(level: Level, lexeme: bytes, text: bytes, start: int) -> Level | None:
    is_value = lexeme not in b"[]{},:" and not level.wants_key
    step = tuple([node for node in level.awaited() if node.accepts(lexeme)]) if is_value else lexeme
    if (last := level.last) is not None and last[0] == step:
        return last[1]
    after = _finish_value(level, step, lexeme) if isinstance(step, tuple) else _pass(level, lexeme, text, start)
    # Under unique items it matters where a value stands and what it is.
    if not level.watched and level.count < _MAX_REMEMBERED_MEMBERS:
        level.last = step, after
    return after


def _pass(level: Level, lexeme: bytes, text: bytes, start: int) -> Level | None:
    """Punctuation or a key."""
    if lexeme in b"[{":
        ways = [
            Way(node, shape, 0, shape.item(0) if isinstance(shape, Arrays) else None)
            for node in level.awaited()
            for shape in node.containers
            if shape.opener == lexeme
        ]
        return Level(level, start, ways, Expect.FIRST, 0, frozenset()) if ways else None
    if lexeme in b"]}":
        whole = {way.owner for way in level.ways if way.shape.needed(way.position, level.count, level.seen) == []}
        return level.parent and _finish_value(level.parent, whole, text[level.start : start + 1])
    if lexeme == b":":
        return level.then(level.ways, Expect.VALUE)
    if lexeme == b",":
        if isinstance(level.ways[0].shape, Objects):
            return level.then(level.ways, Expect.MEMBER)
        ways = [
            way._replace(awaited=way.shape.item(level.count)) for way in level.ways if isinstance(way.shape, Arrays)
        ]
        return level.then([way for way in ways if way.awaited], Expect.MEMBER)
    name = identify(lexeme)
    return None if name in level.seen else level.then(list(_after_key(level, lexeme, name)), Expect.COLON, 0, [name])


def _after_key(level: Level, key: bytes, name: Hashable) -> Iterator[Way]:
    for owner, shape, position, _ in level.ways:
        assert isinstance(shape, Objects) and isinstance(name, str)
        if (place := shape.places.get(name)) is None:
            yield from (Way(owner, shape, position, values) for keys, values in shape.others if keys.accepts(key))
        elif not shape.fields[place].ordered:
            yield Way(owner, shape, position, shape.fields[place].node)
        elif shape.ordered[position] == place:
            yield Way(owner, shape, position + 1, shape.fields[place].node)


def _finish_value(level: Level, fitting: Collection[Node], text: bytes) -> Level | None:
    ways = [way for way in level.ways if way.awaited in fitting]
    if not any(way.shape.unique for way in ways):
        return level.then(ways, Expect.COMMA, 1)
    name = identify(text)
    return level.then([way for way in ways if not (way.shape.unique and name in level.seen)], Expect.COMMA, 1, [name])

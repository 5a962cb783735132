"""What a schema allows, with every combination and negation worked out, and the shortest value of each part."""

import json
from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from unspool.constraints.matcher import MAX_SHORTEST_BYTES
from unspool.constraints.schema.rules import identity
from unspool.constraints.schema.scalars import Numbers, Strings, to_text

_MAX_VARIETY_DEPTH = 4


class Style(NamedTuple):
    """The separators that planned text uses."""

    comma: bytes
    colon: bytes


class Node:
    """The values allowed in one place: a union of constants, sets of scalars, arrays and objects."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.constants: dict[bytes, Hashable] = {}
        """Each scalar's text and identity, shortest first."""
        self.scalars: list[Strings | Numbers] = []
        self.containers: list[Arrays | Objects] = []
        self.shortest: bytes | None = None
        """None where nothing is allowed."""

    def accepts(self, scalar: bytes) -> bool:
        return scalar in self.constants or any(shape.accepts(scalar) for shape in self.scalars)

    def ending(self, begun: bytes, avoid: Collection[Hashable] = ()) -> bytes | None:
        """The least that turns the start of a scalar into one that is allowed and not in `avoid`."""
        constant = next((t for t, name in self.constants.items() if t.startswith(begun) and name not in avoid), None)
        endings = [shape.ending(begun, avoid) for shape in self.scalars]
        return shortest_of([None if constant is None else constant[len(begun) :], *endings])

    def other_than(self, avoid: Collection[Hashable]) -> bytes | None:
        if self.shortest is None or not avoid:
            return self.shortest
        if (scalar := self.ending(b"", avoid)) is not None:
            return scalar
        return next((text for text in islice(self.values(0), len(avoid) * 2 + 50) if identify(text) not in avoid), None)

    def values(self, depth: int) -> Iterator[bytes]:
        """Short values, mostly different, for arrays whose items must be unique."""
        seen: set[Hashable] = set()
        while (scalar := self.ending(b"", seen)) is not None:
            yield scalar
            seen.add(identify(scalar))
        for shape in self.containers if depth < _MAX_VARIETY_DEPTH else ():
            yield from shape.values(depth + 1)


class Arrays:
    opener, closer = b"[", b"]"

    def __init__(
        self, style: Style, prefix: Sequence[Node], rest: Node, least: int, most: int | None, unique: bool
    ) -> None:
        self.style, self.prefix, self.rest, self.least, self.most, self.unique = (
            style,
            prefix,
            rest,
            least,
            most,
            unique,
        )

    @property
    def children(self) -> list[Node]:
        return [*self.prefix, self.rest]

    def item(self, place: int) -> Node | None:
        node = self.prefix[place] if place < len(self.prefix) else self.rest
        return None if node.shortest is None or (self.most is not None and place >= self.most) else node

    def needed(self, position: int, count: int, seen: Collection[Hashable]) -> list[bytes] | None:
        """The shortest items that must follow `count` others."""
        items: list[bytes] = []
        taken, size = set(seen) if self.unique and count < self.least else set(), 0
        for place in range(count, self.least):
            if (node := self.item(place)) is None or (text := node.other_than(taken)) is None:
                return None
            items.append(text)
            if self.unique:
                taken.add(identify(text))
            if (size := size + len(text) + len(self.style.comma)) > MAX_SHORTEST_BYTES:
                break
        return items

    def values(self, depth: int) -> Iterator[bytes]:
        if (items := self.needed(0, 0, ())) is None:
            return
        yield enclose(self, items)
        for place in range(len(items) + 1):
            for text in node.values(depth) if (node := self.item(place)) else ():
                changed = [*items[:place], text, *items[place + 1 :]]
                if not self.unique or len(set(map(identify, changed))) == len(changed):
                    yield enclose(self, changed)


class Field(NamedTuple):
    name: str
    node: Node
    required: bool


class Objects:
    """Named fields in a fixed order, then any number of others, each a pair of nodes for its key and its value."""

    opener, closer = b"{", b"}"
    unique = False

    def __init__(
        self, style: Style, fields: Sequence[Field], others: Sequence[tuple[Node, Node]], least: int, most: int | None
    ) -> None:
        self.style, self.fields, self.others, self.least, self.most = style, fields, others, least, most
        self.keys = [to_text(field.name) for field in fields]
        self.places = {key: place for place, key in enumerate(self.keys)}
        self._required = [place for place, field in enumerate(fields) if field.required]

    @property
    def children(self) -> list[Node]:
        return [field.node for field in self.fields] + [node for pair in self.others for node in pair]

    def reach(self, position: int) -> int:
        """The last place that a key may jump to from `position`; past the fields, that is one of the others."""
        return next((place for place in self._required if place >= position), len(self.fields))

    def needed(self, position: int, count: int, seen: Collection[Hashable]) -> list[bytes] | None:
        """The shortest members that must follow `count` others, with the fields before `position` passed."""
        places = [place for place in self._required if place >= position]
        if any(self.fields[place].node.shortest is None for place in places):
            return None
        if self.most is not None and max(self.least, count + len(places)) > self.most:
            return None
        others: list[bytes] = []
        if (missing := self.least - count - len(places)) > 0:
            spare = [p for p in range(position, len(self.fields)) if p not in places and self.fields[p].node.shortest]
            others = list(islice(self._other_members(seen), missing))
            ranked = sorted([(len(self.member(p)), p) for p in spare] + [(len(text), -1) for text in others])[:missing]
            if len(ranked) < missing:
                return None
            places = sorted(places + [place for _, place in ranked if place >= 0])
            others = others[: sum(place < 0 for _, place in ranked)]
        return [self.member(place) for place in places] + others

    def member(self, place: int, value: bytes | None = None) -> bytes:
        return self.keys[place] + self.style.colon + (value or self.fields[place].node.shortest or b"")

    def values(self, depth: int) -> Iterator[bytes]:
        if (members := self.needed(0, 0, ())) is None:
            return
        yield enclose(self, members)
        for place, field in enumerate(self.fields):
            before = [self.member(p) for p in self._required if p < place]
            if (after := self.needed(place + 1, len(before) + 1, ())) is not None:
                yield from (
                    enclose(self, [*before, self.member(place, text), *after]) for text in field.node.values(depth)
                )
        if len(members) == len(self._required) and len(members) != self.most:
            yield from (enclose(self, [*members, member]) for member in self._other_members(()))

    def _other_members(self, seen: Collection[Hashable]) -> Iterator[bytes]:
        taken = set(seen)
        for keys, values in self.others:
            while values.shortest is not None and (key := keys.ending(b"", taken)) is not None:
                taken.add(identify(key))
                yield key + self.style.colon + values.shortest


def enclose(shape: Arrays | Objects, members: Sequence[bytes]) -> bytes:
    return shape.opener + shape.style.comma.join(members) + shape.closer


def identify(text: bytes) -> Hashable:
    is_plain_string = text[:1] == b'"' and b"\\" not in text
    return text[1:-1].decode() if is_plain_string else identity(json.loads(text))


def shortest_of(texts: Sequence[bytes | None]) -> bytes | None:
    return min((text for text in texts if text is not None), key=len, default=None)

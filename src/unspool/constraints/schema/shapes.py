"""What a schema allows, with every combination and negation worked out, and the shortest value of each part."""

import json
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from unspool.constraints.matcher import MAX_SHORTEST_BYTES
from unspool.constraints.schema.numbers import Numbers
from unspool.constraints.schema.rules import Rule, identity
from unspool.constraints.schema.strings import OpenString, Strings, to_text

_MAX_VARIETY_DEPTH = 4


class Style(NamedTuple):
    """The separators that a completion uses."""

    comma: bytes
    colon: bytes


class SchemaNode:
    """The values allowed in one place: a union of constants, sets of scalars, arrays and objects."""

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self.rules = rules
        self.path = rules[0].path if rules else "#"
        self.constants: dict[bytes, Hashable] = {}
        """Each scalar's text and identity, shortest first."""
        self.scalars: list[Strings | Numbers] = []
        self.containers: list[Arrays | Objects] = []
        self.shortest: bytes | None = None
        """None where nothing is allowed."""

    def accepts(self, scalar: bytes) -> bool:
        usual = to_text(identify(scalar)) if self.constants and b"\\" in scalar else scalar
        return usual in self.constants or any(shape.accepts(scalar) for shape in self.scalars)

    def completion(self, begun: bytes, avoid: Collection[Hashable] = ()) -> bytes | None:
        """The shortest text that turns the start of a scalar into one that is allowed and not in `avoid`."""
        constant = next(self.constant_completions(begun, avoid), None)
        return shortest_of([constant, *(shape.completion(begun, avoid) for shape in self.scalars)])

    def constant_completions(self, begun: bytes, avoid: Collection[Hashable] = ()) -> Iterator[bytes]:
        """What turns the start of a scalar into each constant that it can become, shortest first."""
        wanted = ((text, value) for text, value in self.constants.items() if value not in avoid)
        if b"\\" not in begun:
            return (text[len(begun) :] for text, _ in wanted if text.startswith(begun))
        string = OpenString.read(begun)
        return filter(None, (string.completion_as(value) for _, value in wanted if isinstance(value, str)))

    def other_than(self, avoid: Collection[Hashable]) -> bytes | None:
        """A short value that is not in `avoid`, if one is found."""
        if self.shortest is None or not avoid:
            return self.shortest
        if (scalar := self.completion(b"", avoid)) is not None:
            return scalar
        return next((text for text in islice(self.values(0), len(avoid) * 2 + 50) if identify(text) not in avoid), None)

    def values(self, depth: int) -> Iterator[bytes]:
        """Short values, mostly different, for arrays whose items must be unique."""
        seen: set[Hashable] = set()
        while (scalar := self.completion(b"", seen)) is not None:
            yield scalar
            seen.add(identify(scalar))
        for shape in self.containers if depth < _MAX_VARIETY_DEPTH else ():
            yield from shape.values(depth + 1)


@dataclass(eq=False)
class Arrays:
    """Arrays whose first items follow `prefix`, and all later ones `rest`."""

    opener, closer = b"[", b"]"

    style: Style
    prefix: Sequence[SchemaNode]
    rest: SchemaNode
    least: int
    most: int | None
    unique: bool

    @property
    def children(self) -> list[SchemaNode]:
        return [*self.prefix, self.rest]

    def item(self, place: int) -> SchemaNode | None:
        node = self.prefix[place] if place < len(self.prefix) else self.rest
        return None if node.shortest is None or (self.most is not None and place >= self.most) else node

    def needed(self, count: int, seen: Collection[Hashable]) -> list[bytes] | None:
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
        if (items := self.needed(0, ())) is None:
            return
        yield enclose(self, items)
        for place in range(len(items) + 1):
            for text in node.values(depth) if (node := self.item(place)) else ():
                changed = [*items[:place], text, *items[place + 1 :]]
                if not self.unique or len(set(map(identify, changed))) == len(changed):
                    yield enclose(self, changed)


class Field(NamedTuple):
    name: str
    node: SchemaNode
    required: bool
    ordered: bool
    """Whether it must follow the ordered fields that are declared before it. Only a required one can be."""


class Objects:
    """Named fields, each at most once, and any others, each a pair of nodes for its key and its value."""

    opener, closer = b"{", b"}"
    unique = False

    def __init__(
        self,
        style: Style,
        fields: Sequence[Field],
        others: Sequence[tuple[SchemaNode, SchemaNode]],
        least: int,
        most: int | None,
    ) -> None:
        self.style, self.fields, self.others, self.least, self.most = style, fields, others, least, most
        self.keys = [to_text(field.name) for field in fields]
        self.places = {field.name: place for place, field in enumerate(fields)}
        self.ordered = [place for place, field in enumerate(fields) if field.ordered]
        self.required = [place for place, field in enumerate(fields) if field.required]
        self._unordered = [place for place, field in enumerate(fields) if not field.ordered]

    @property
    def children(self) -> list[SchemaNode]:
        return [field.node for field in self.fields] + [node for pair in self.others for node in pair]

    def lacks_required(self, seen: Collection[Hashable]) -> bool:
        return any(self.fields[place].name not in seen for place in self.required)

    def open_places(self, position: int, seen: Collection[Hashable]) -> list[int]:
        """The fields that may come next, after `position` ordered ones and the keys in `seen`."""
        unseen = (place for place in self._unordered if self.fields[place].name not in seen)
        places = sorted([*self.ordered[position : position + 1], *unseen])
        return [place for place in places if self.fields[place].node.shortest is not None]

    def key_completions(self, position: int, seen: Collection[Hashable], begun: bytes) -> dict[int, bytes]:
        """For each field that may come next and whose key starts with `begun`, the rest of that key."""
        places = self.open_places(position, seen)
        if b"\\" not in begun:
            return {place: self.keys[place][len(begun) :] for place in places if self.keys[place].startswith(begun)}
        string = OpenString.read(begun)
        rests = {place: string.completion_as(self.fields[place].name) for place in places}
        return {place: rest for place, rest in rests.items() if rest is not None}

    def needed(self, count: int, seen: Collection[Hashable]) -> list[bytes] | None:
        """The shortest members that must follow `count` others, whose keys are `seen`."""
        places = [place for place in self.required if self.fields[place].name not in seen]
        if any(self.fields[place].node.shortest is None for place in places):
            return None
        if self.most is not None and max(self.least, count + len(places)) > self.most:
            return None
        members = [self.member(place) for place in places]
        if (missing := self.least - count - len(places)) <= 0:
            return members
        spare = [self.member(place) for place in self.open_places(0, seen) if not self.fields[place].required]
        spare += islice(self._other_members(seen), missing)
        return members + sorted(spare, key=len)[:missing] if len(spare) >= missing else None

    def member(self, place: int, value: bytes | None = None) -> bytes:
        return self.keys[place] + self.style.colon + (value or self.fields[place].node.shortest or b"")

    def values(self, depth: int) -> Iterator[bytes]:
        if (members := self.needed(0, ())) is None:
            return
        yield enclose(self, members)
        for place, field in enumerate(self.fields):
            earlier = [p for p in self.required if p < place]
            before = [self.member(p) for p in earlier]
            seen = {self.fields[p].name for p in (*earlier, place)}
            if (after := self.needed(len(seen), seen)) is not None:
                yield from (
                    enclose(self, [*before, self.member(place, text), *after]) for text in field.node.values(depth)
                )
        if len(members) == len(self.required) and len(members) != self.most:
            yield from (enclose(self, [*members, member]) for member in self._other_members(()))

    def _other_members(self, seen: Collection[Hashable]) -> Iterator[bytes]:
        taken = set(seen)
        for keys, values in self.others:
            while values.shortest is not None and (key := keys.completion(b"", taken)) is not None:
                taken.add(identify(key))
                yield key + self.style.colon + values.shortest


def reachable(root: SchemaNode) -> Iterator[SchemaNode]:
    """Breadth first. A node's children are read after it is yielded, so the caller may fill it in meanwhile."""
    nodes, seen = [root], {root}
    for node in nodes:
        yield node
        for shape in node.containers:
            nodes += [child for child in dict.fromkeys(shape.children) if child not in seen]
            seen.update(shape.children)


def enclose(shape: Arrays | Objects, members: Sequence[bytes]) -> bytes:
    return shape.opener + shape.style.comma.join(members) + shape.closer


def identify(text: bytes) -> Hashable:
    """The `identity` of the value that this JSON text spells."""
    is_plain_string = text[:1] == b'"' and b"\\" not in text
    return text[1:-1].decode() if is_plain_string else identity(json.loads(text))


def shortest_of(texts: Iterable[bytes | None]) -> bytes | None:
    return min((text for text in texts if text is not None), key=len, default=None)

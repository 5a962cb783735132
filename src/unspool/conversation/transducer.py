"""Translates calls from a dialect's own syntax into JSON, byte by byte, and back.

So each tool's `JsonSchema` judges its arguments in every dialect. Where the syntax is ambiguous, as in whether 42 is
a string, all readings are followed, and those that the schema refuses drop out.
"""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

from unspool.constraints.matcher import TextState
from unspool.conversation.custom_tools import InputState
from unspool.text import continues_character

ArgumentsState: TypeAlias = TextState | InputState

_JSON_CHARACTER = re.compile(rb"\\u....|\\.|.", re.DOTALL)
_RECENT_BYTES = 160
_STRETCH_BYTES = 32
"""About how much JSON one stretch of written text stands for."""


@dataclass(frozen=True, slots=True)
class Literal:
    """Reads these bytes. Within a `soft` one, the calls are complete and the model is free to do something else."""

    text: bytes
    soft: bool = False
    is_doubtful: bool = False
    """Whether it closes a span that was doubtful."""


@dataclass(frozen=True, slots=True)
class Emit:
    """Adds to the JSON. It stands before the text that it translates, so that the schema can rule that text out."""

    json: bytes


@dataclass(frozen=True, slots=True)
class Begin:
    tool: str


@dataclass(frozen=True, slots=True)
class End:
    """Passes where the arguments are complete."""


@dataclass(frozen=True, slots=True)
class Whole:
    """Passes where the JSON ends in a whole number, and not in one such as "1." or "-"."""


@dataclass(eq=False)
class Characters:
    """What each byte of a span adds to the JSON."""

    table: Mapping[int, bytes]
    forbidden: re.Pattern[bytes] | None = None
    doubtful: re.Pattern[bytes] | None = None
    """Matches where the span has read its closing tag, and then nothing that shows it to be mere text."""

    @cached_property
    def unchanged(self) -> bytes:
        return bytes(byte for byte, json in self.table.items() if json == bytes([byte]))

    @cached_property
    def sources(self) -> dict[bytes, int]:
        return {json: byte for byte, json in self.table.items()}


@dataclass(frozen=True, slots=True)
class Span:
    """Reads any number of characters."""

    characters: Characters
    recent: bytes = b""
    """The last bytes that it has read, in which `forbidden` is looked for."""

    @property
    def is_doubtful(self) -> bool:
        return self.characters.doubtful is not None and self.characters.doubtful.search(self.recent) is not None


@dataclass(eq=False)
class Alternatives:
    """Earlier options win where two readings meet again. An option may lead back here."""

    options: list[Sequence["Node"]] = field(default_factory=list)


Node: TypeAlias = Literal | Emit | Begin | End | Whole | Span | Alternatives
Stack: TypeAlias = "tuple[Node, Stack] | None"

VERBATIM = Characters({byte: bytes([byte]) for byte in range(0xFE)})


def push(nodes: Sequence[Node], stack: Stack) -> Stack:
    for node in reversed(nodes):
        stack = node, stack
    return stack


class Written:
    """The calls so far. The schema of the open one has been given its JSON but for the `pending` end."""

    def __init__(
        self, calls: tuple[tuple[str, bytes], ...] = (), schema: ArgumentsState | None = None, pending: bytes = b""
    ) -> None:
        self.calls, self.schema, self.pending = calls, schema, pending

    def add(self, json: bytes) -> "Written":
        tool, text = self.calls[-1]
        return Written((*self.calls[:-1], (tool, text + json)), self.schema, self.pending + json)

    @cached_property
    def viable(self) -> bool:
        if self.schema is None or not self.pending:
            return True
        return self._tokens is not None and self.schema.permits_all(self._tokens)

    @property
    def complete(self) -> bool:
        if self.schema is None or not self.calls[-1][1].endswith(b"}"):
            return False
        return self._tokens is not None and self.schema.completed_by(self._tokens, self.schema.setup)

    @property
    def whole(self) -> bool:
        return self.calls[-1][1][-1:].isdigit() and any(self.add(closer).viable for closer in (b"}", b",", b"]"))

    @cached_property
    def settled(self) -> "Written":
        """With nothing pending. Only for one that is viable."""
        if self.schema is None or not self.pending:
            return self
        schema = self.schema.copy()
        for token in self._tokens or ():
            schema.advance(token)
        return Written(self.calls, schema)

    @cached_property
    def _tokens(self) -> list[int] | None:
        assert self.schema is not None
        vocabulary = self.schema.vocabulary
        if self.pending in vocabulary.ids:
            return [vocabulary.ids[self.pending]]
        return vocabulary.tokenize_shortest(self.pending)


class Reading(NamedTuple):
    """One reading of the text so far."""

    stack: Stack
    written: Written

    @property
    def is_doubtful(self) -> bool:
        return self.stack is not None and isinstance(self.stack[0], Literal | Span) and self.stack[0].is_doubtful


def _doubted(leaf: Reading) -> Reading:
    if leaf.stack is None or not isinstance(leaf.stack[0], Literal):
        return leaf
    return Reading((replace(leaf.stack[0], is_doubtful=True), leaf.stack[1]), leaf.written)


Remainder: TypeAlias = tuple[Stack, bytes]
"""The syntax and the JSON that are left to write."""


class Stretch(NamedTuple):
    start: Remainder
    text: bytes


@dataclass(frozen=True)
class Transducer:
    start: Callable[[str], ArgumentsState]
    """Each tool's schema, before its arguments."""
    shortest: Mapping[str, bytes]
    """Each tool's shortest arguments."""

    def leaves(self, readings: Iterable[Reading]) -> Iterator[Reading]:
        """Each way on that waits for a byte, or has reached the end, the preferred first."""
        ways = list(readings)[::-1]
        while ways:
            stack, written = way = ways.pop()
            if stack is None:
                yield way
                continue
            node, rest = stack
            match node:
                case Literal():
                    yield way
                case Span():
                    after = self.leaves([Reading(rest, written)])
                    yield from map(_doubted, after) if node.is_doubtful else after
                    yield way
                case Emit():
                    ways.append(Reading(rest, written.add(node.json)))
                case Alternatives():
                    ways += [Reading(push(option, rest), written) for option in reversed(node.options)]
                case Begin():
                    ways.append(self._begun(node, rest, written))
                case End() if written.complete:
                    ways.append(Reading(rest, Written(written.calls)))
                case Whole() if written.whole:
                    ways.append(Reading(rest, written))

    def read(self, leaves: Iterable[Reading], data: bytes) -> list[Reading]:
        """The readings that survive these bytes."""
        readings = list(self._read_byte(leaves, data[0]))
        for byte in data[1:]:
            readings = list(self._read_byte(self.leaves(readings), byte))
        first: dict[Stack, Reading] = {}
        for reading in readings:
            if reading.stack not in first and reading.written.viable:
                first[reading.stack] = reading
        return list(first.values())

    def write(self, stack: Stack, json: bytes, known: Container[Remainder] = ()) -> list[Stretch] | None:
        """Text that ends the calls from here, while it adds exactly `json` to the open one.

        The text comes in stretches, each cut soon after the JSON that is left passes a multiple of a fixed size. So
        writings from different starts soon cut at the same points. At a `known` one it stops, with an empty stretch.
        """
        ways: list[tuple[Stack, bytes, bytes, Remainder, tuple[Stretch, ...]]] = [(stack, json, b"", (stack, json), ())]
        while ways:
            stack, json, text, start, stretches = ways.pop()
            if stack is None or (isinstance(stack[0], Literal) and stack[0].soft):
                return [*stretches, Stretch(start, text)]
            may_cut = isinstance(stack[0], Literal) or stack[0] == Span(VERBATIM)
            for rest, left, added in self._writings(stack, json):
                if may_cut and 0 < len(left) // _STRETCH_BYTES != len(start[1]) // _STRETCH_BYTES:
                    done = (*stretches, Stretch(start, text + added))
                    if (rest, left) in known:
                        return [*done, Stretch((rest, left), b"")]
                    ways.append((rest, left, b"", (rest, left), done))
                else:
                    ways.append((rest, left, text + added, start, stretches))
        return None

    def _writings(self, stack: tuple[Node, Stack], json: bytes) -> Iterator[tuple[Stack, bytes, bytes]]:
        """Each way past the first node, the preferred last: the stack and the JSON that are left, and the text."""
        node, rest = stack
        match node:
            case Literal():
                yield rest, json, node.text
            case Span() if node.characters is VERBATIM:
                size = len(json) % _STRETCH_BYTES + 1
                while size < len(json) and continues_character(json[size]):  # Some tokenizers cannot split one.
                    size += 1
                yield stack if len(json) > size else rest, json[size:], json[:size]
            case Span():
                character = _JSON_CHARACTER.match(json)
                if character and (byte := node.characters.sources.get(character[0])) is not None:
                    yield stack, json[character.end() :], bytes([byte])
                yield rest, json, b""
            case Emit() if json.startswith(node.json):
                yield rest, json[len(node.json) :], b""
            case Alternatives():
                yield from ((push(option, rest), json, b"") for option in reversed(node.options))
            case Begin():
                yield rest, self.shortest[node.tool], b""
            case End() if not json:
                yield rest, json, b""
            case Whole():
                yield rest, json, b""

    def _read_byte(self, leaves: Iterable[Reading], byte: int) -> Iterator[Reading]:
        for stack, written in leaves:
            if stack is None:
                continue
            node, rest = stack
            if isinstance(node, Literal) and node.text[0] == byte:
                if len(node.text) > 1:
                    yield Reading((Literal(node.text[1:], node.soft, node.is_doubtful), rest), written)
                elif rest is not None and isinstance(rest[0], Begin):  # At once, as a call's name is news.
                    yield self._begun(rest[0], rest[1], written)
                else:
                    yield Reading(rest, written)
            elif isinstance(node, Span) and (json := node.characters.table.get(byte)) is not None:
                if (forbidden := node.characters.forbidden) is None:
                    yield Reading(stack, written.add(json))
                elif not forbidden.search(recent := node.recent[-_RECENT_BYTES:] + bytes([byte])):
                    yield Reading((Span(node.characters, recent), rest), written.add(json))

    def _begun(self, node: Begin, rest: Stack, written: Written) -> Reading:
        return Reading(rest, Written((*written.calls, (node.tool, b"")), self.start(node.tool)))

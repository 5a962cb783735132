"""Writes a grammar over characters as Lark, with the same language.

llguidance's lexer is greedy, so `[a-z]+ "ing"` as two lexemes matches nothing. Single characters are always right, but
make masks slow. So each part without recursion is one lexeme, and is split only if it could swallow what follows one.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from unspool.constraints.matcher import MAX_SHORTEST_BYTES
from unspool.constraints.patterns import characters, tree
from unspool.constraints.patterns.automaton import Automaton
from unspool.constraints.patterns.characters import Ranges
from unspool.constraints.patterns.gbnf import MAX_PARTS, Part
from unspool.constraints.patterns.shortest import Endings, endings_of, shortest_texts
from unspool.constraints.patterns.tree import Chain, Chars, Either, Expression, Repeat
from unspool.constraints.patterns.widening import loosened
from unspool.errors import InputError

MAX_STEPS = 3_000_000
_STEPS_A_COMPARISON = 200
_MAX_LEXEME_DEPTH = 24

# A set of characters is a bit for each of ASCII, one for all the others, and one for the edge of the text.
_BEYOND_ASCII, _EDGE = 128, 129


def to_lark(root: Part) -> tuple[str, Endings]:
    try:
        texts = shortest_texts(root)
        if root not in texts:
            raise InputError(f"the grammar matches no text within the limit of {MAX_SHORTEST_BYTES:,} characters")
        # llguidance would follow the forced text of a part that never ends for as long as it could.
        for part in texts:
            part.items = [item for item in part.items if item in texts]
            if part.kind == "repeat" and not part.items:
                part.kind, part.low, part.high = "chain", 1, 1
        endings = endings_of(root, texts)
        return _Lexemes(root).write(), endings
    except RecursionError:
        raise InputError("the grammar's rules are nested too deeply") from None


class _Extent(NamedTuple):
    size: int
    depth: int
    """Of the lexeme, with the rules that it uses written out."""
    longest: float
    alphabet: int


class _Lexemes:
    def __init__(self, root: Part) -> None:
        self._root, self._steps = root, 0
        self._whole: dict[Part, Expression] = {}
        """The parts that can be one lexeme."""
        self._extent: dict[Part, _Extent] = {}
        self._order: list[Part] = []
        self._visit(root, set())

    def write(self) -> str:
        if self._root not in self._whole:
            self._split_greedy_lexemes()
        parts = self._reached()
        names = {part: f"{'T' if part in self._whole else 'r'}{number}" for number, part in enumerate(parts)}
        lines, uses = [], dict(names)
        for part in parts:
            if (whole := self._whole.get(part)) is not None:
                self._spend(self._extent[part].size)
                if whole.shortest == 0:  # A lexeme is never empty.
                    uses[part] = f"({names[part]}?)"
                lines.append(f"{names[part]}: /{tree.write(whole, tree.as_text)}/")
        for part in parts:
            if part not in self._whole:
                body = (" | " if part.kind == "either" else " ").join(uses[item] for item in part.items)
                count = f"{{{part.low},{part.high or ''}}}" if part.kind == "repeat" else ""
                lines.append(f"{names[part]}: {body + count if part.high != 0 else ''}")
        return "\n".join([f"start: {uses[self._root]}", *lines, ""])

    def _visit(self, part: Part, seen: set[Part]) -> None:
        seen.add(part)
        self._spend(1)
        for item in part.items:
            if item not in seen:
                self._visit(item, seen)
        plain = [item for item in part.items if item in self._whole]
        if part.kind == "either" and 1 < len(plain) < len(part.items):  # A long list of words is best one lexeme.
            part.items = [Part("either", plain), *(item for item in part.items if item not in self._whole)]
            self._visit(part.items[0], seen)
        self._order.append(part)
        if not all(item in self._whole for item in part.items):
            return
        extent = _extent(part, [self._extent[item] for item in part.items])
        if extent.size <= 2 * MAX_PARTS and extent.depth <= _MAX_LEXEME_DEPTH:
            self._extent[part] = extent
            self._whole[part] = _expression(part, [self._whole[item] for item in part.items])

    def _reached(self) -> list[Part]:
        parts, seen = [self._root], {self._root}
        for part in parts:
            self._spend(1)
            for item in () if part in self._whole else part.items:
                if item not in seen:
                    seen.add(item)
                    parts.append(item)
        return parts

    def _split_greedy_lexemes(self) -> None:
        empty = self._may_be_empty()
        first, after = self._neighbours(empty, 1)
        _, before = self._neighbours(empty, -1)
        checked: set[Part] = set()
        while fresh := [part for part in self._reached() if part in self._whole and part not in checked]:
            for part in fresh:
                checked.add(part)
                self._spend(len(checked) // 4)
                # The lexer has both in hand only where they start alike, after the same text.
                rivals = [other for other in checked if first[part] & first[other] and before[part] & before[other]]
                for long, short in [pair for other in rivals for pair in {(part, other), (other, part)}]:
                    if long in self._whole and short in self._whole and self._swallows(long, short, after[short]):
                        del self._whole[long]

    def _swallows(self, long: Part, short: Part, following: int) -> bool:
        """Whether a match of `long` can start with one of `short` and the character after it."""
        extent = self._extent[long]
        if extent.longest <= max(self._whole[short].shortest, 1) or not extent.alphabet & following:
            return False
        self._spend(_STEPS_A_COMPARISON + 10 * (extent.size + self._extent[short].size))
        # Large counts are slow to compare. At worst a lexeme is then split needlessly.
        overrun = Chain([_not_empty(loosened(self._whole[short])), Chars(_ranges(following)), tree.ANY_TEXT])
        automaton = Automaton([(overrun, True), (loosened(self._whole[long]), True)])
        try:
            found = automaton.ending("") is not None
        except InputError:
            found = True
        self._spend(30 * automaton.ways_opened)
        return found

    def _may_be_empty(self) -> set[Part]:
        empty: set[Part] = set()
        known = -1
        while known != len(empty):
            known = len(empty)
            for part in self._order:
                self._spend(1)
                needed = any if part.kind in ("either", "chars") else all
                if part.low == 0 or needed(item in empty for item in part.items):
                    empty.add(part)
        return empty

    def _neighbours(self, empty: set[Part], side: int) -> tuple[dict[Part, int], dict[Part, int]]:
        """The characters that each part starts with, and that follow it. With `side` -1, the text is read backwards."""
        first = {part: _bits(part.ranges) for part in self._order}
        after = defaultdict(int, {self._root: 1 << _EDGE})
        known: tuple[int, int] | None = None
        while known != (known := (sum(first.values()), sum(after.values()))):
            for part in self._order:
                for item in part.items[::side]:
                    first[part] |= first[item]
                    if part.kind == "chain" and item not in empty:
                        break
            for part in reversed(self._order):
                self._spend(2)
                following = after[part] | (first[part] if part.high != 1 else 0)
                for item in part.items[::-side]:
                    after[item] |= following
                    if part.kind == "chain":
                        following = first[item] | (following if item in empty else 0)
        return first, after

    def _spend(self, steps: int) -> None:
        before, self._steps = self._steps, self._steps + steps
        if self._steps > MAX_STEPS:
            raise InputError(f"the grammar is too complex: compiling it exceeds the limit of {MAX_STEPS:,} steps")
        if before >> 9 != self._steps >> 9:
            time.sleep(0)  # Lets the decode loop have the GIL.


def _extent(part: Part, items: list[_Extent]) -> _Extent:
    if part.kind == "chars":
        return _Extent(1, 1, 1, _bits(part.ranges))
    lengths, alphabet = [item.longest for item in items], 0
    for item in items:
        alphabet |= item.alphabet
    longest = max(lengths) if part.kind == "either" else sum(lengths)
    return _Extent(
        1 + sum(item.size for item in items),
        (part.kind != "chain") + max((item.depth for item in items), default=0),
        math.inf if part.high is None else part.high and part.high * longest,
        alphabet,
    )


def _expression(part: Part, items: list[Expression]) -> Expression:
    if part.kind == "chars":
        return Chars(part.ranges)
    if part.kind == "repeat":
        return Repeat(items[0], part.low, part.high)
    return items[0] if len(items) == 1 else Either(items) if part.kind == "either" else Chain(items)


def _not_empty(expression: Expression) -> Expression:
    if isinstance(expression, Chars) or expression.shortest:
        return expression
    if isinstance(expression, Either):
        return Either(map(_not_empty, expression.items))
    if isinstance(expression, Chain):
        items = expression.items
        return Either(Chain([_not_empty(item), *items[place + 1 :]]) for place, item in enumerate(items))
    item, high = expression.item, expression.high
    return tree.NOTHING if high == 0 else Chain([_not_empty(item), Repeat(item, 0, high and high - 1)])


def _bits(ranges: Iterable[tuple[int, int]]) -> int:
    bits = 0
    for low, high in ranges:
        bits |= (2 << min(high, _BEYOND_ASCII)) - (1 << min(low, _BEYOND_ASCII))
    return bits


def _ranges(bits: int) -> Ranges:
    ascii_part = [(code, code) for code in range(_BEYOND_ASCII) if bits >> code & 1]
    return characters.union([*ascii_part, *(characters.complement([(0, 127)]) if bits >> _BEYOND_ASCII & 1 else ())])

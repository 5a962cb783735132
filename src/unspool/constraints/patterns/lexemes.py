"""Writes a grammar over characters as Lark, with the same language.

llguidance's lexer is greedy, so `[a-z]+ "ing"` as two lexemes matches nothing. Single characters are always right, but
make masks slow. So each part without recursion is one lexeme, and is split only if it could swallow what follows one.
"""

import math
import time
from collections import defaultdict
from typing import NamedTuple

from unspool.constraints.patterns import characters, tree
from unspool.constraints.patterns.automaton import Automaton
from unspool.constraints.patterns.characters import Ranges
from unspool.constraints.patterns.gbnf import MAX_PARTS
from unspool.constraints.patterns.tree import Chain, Chars, Either, Expression, Repeat, parts_of
from unspool.constraints.patterns.widening import loosened
from unspool.errors import InputError

MAX_STEPS = 3_000_000
_STEPS_A_COMPARISON = 200
_MAX_LEXEME_DEPTH = 24

# A set of characters is a bit for each of ASCII, one for all the others, and one for the edge of the text.
_BEYOND_ASCII, _EDGE = 128, 129


def to_lark(root: Expression, texts: dict[Expression, str]) -> str:
    """`texts` has the shortest text of each part that has one. The tree is changed on the way."""
    # llguidance would follow the forced text of a part that never ends for as long as it could, so those are left out.
    for part in texts:
        part.items = tuple(item for item in part.items if item in texts)
        if isinstance(part, Repeat) and not part.items:
            part.items, part.high = (Chain(),), 0
    try:
        return _Lexemes(root, {part for part, text in texts.items() if not text}).write()
    except RecursionError:
        raise InputError("the grammar's rules are nested too deeply") from None


class _Extent(NamedTuple):
    size: int
    depth: int
    """Of the lexeme, with the rules that it uses written out."""
    longest: float
    alphabet: int


class _Lexemes:
    def __init__(self, root: Expression, nullable: set[Expression]) -> None:
        self._root, self._nullable, self._steps = root, nullable, 0
        self._whole: dict[Expression, Expression] = {}
        """The parts that can be one lexeme, with the rules that they use written out."""
        self._extent: dict[Expression, _Extent] = {}
        self._order: list[Expression] = []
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
                body = (" | " if isinstance(part, Either) else " ").join(uses[item] for item in part.items)
                count = f"{{{part.low},{part.high or ''}}}" if isinstance(part, Repeat) else ""
                lines.append(f"{names[part]}: {body + count if part.high != 0 else ''}")
        return "\n".join([f"start: {uses[self._root]}", *lines, ""])

    def _visit(self, part: Expression, seen: set[Expression]) -> None:
        seen.add(part)
        self._spend(1)
        for item in part.items:
            if item not in seen:
                self._visit(item, seen)
        plain = [item for item in part.items if item in self._whole]
        # A long list of words is best one lexeme.
        if isinstance(part, Either) and 1 < len(plain) < len(part.items):
            part.items = (Either(plain), *(item for item in part.items if item not in self._whole))
            self._visit(part.items[0], seen)
        self._order.append(part)
        if not all(item in self._whole for item in part.items):
            return
        extent = _extent(part, [self._extent[item] for item in part.items])
        if extent.size <= 2 * MAX_PARTS and extent.depth <= _MAX_LEXEME_DEPTH:
            self._extent[part] = extent
            items = [self._whole[item] for item in part.items]
            is_alias = len(items) == 1 and not isinstance(part, Repeat)
            self._whole[part] = items[0] if is_alias else part.with_items(items)
            if self._whole[part].shortest == 0:
                self._nullable.add(part)

    def _reached(self) -> list[Expression]:
        parts = list(parts_of(self._root, closed=self._whole))
        self._spend(len(parts))
        return parts

    def _split_greedy_lexemes(self) -> None:
        first, after = self._neighbours(1)
        _, before = self._neighbours(-1)
        checked: set[Expression] = set()
        while fresh := [part for part in self._reached() if part in self._whole and part not in checked]:
            for part in fresh:
                checked.add(part)
                self._spend(len(checked) // 4)
                # Two lexemes compete only if they can start with the same character, after the same character.
                competing = [other for other in checked if first[part] & first[other] and before[part] & before[other]]
                for long, short in [pair for other in competing for pair in {(part, other), (other, part)}]:
                    if long in self._whole and short in self._whole and self._swallows(long, short, after[short]):
                        del self._whole[long]

    def _swallows(self, long: Expression, short: Expression, following: int) -> bool:
        """Whether a match of `long` can start with one of `short` and the character after it."""
        extent = self._extent[long]
        if extent.longest <= max(self._whole[short].shortest, 1) or not extent.alphabet & following:
            return False
        self._spend(_STEPS_A_COMPARISON + 10 * (extent.size + self._extent[short].size))
        # Large counts are slow to compare. At worst a lexeme is then split needlessly.
        overrun = Chain([_not_empty(loosened(self._whole[short])), Chars(_ranges(following)), tree.ANY_TEXT])
        automaton = Automaton([(overrun, True), (loosened(self._whole[long]), True)])
        try:
            found = automaton.completion("") is not None
        except InputError:
            found = True
        self._spend(30 * automaton.ways_opened)
        return found

    def _neighbours(self, side: int) -> tuple[dict[Expression, int], dict[Expression, int]]:
        """The characters that each part starts with, and that follow it. With `side` -1, the text is read backwards."""
        first = {part: _bits(part) for part in self._order}
        after = defaultdict(int, {self._root: 1 << _EDGE})
        known: tuple[int, int] | None = None
        while known != (known := (sum(first.values()), sum(after.values()))):
            for part in self._order:
                for item in part.items[::side]:
                    first[part] |= first[item]
                    if isinstance(part, Chain) and item not in self._nullable:
                        break
            for part in reversed(self._order):
                self._spend(2)
                following = after[part] | (first[part] if part.high != 1 else 0)
                for item in part.items[::-side]:
                    after[item] |= following
                    if isinstance(part, Chain):
                        following = first[item] | (following if item in self._nullable else 0)
        return first, after

    def _spend(self, steps: int) -> None:
        before, self._steps = self._steps, self._steps + steps
        if self._steps > MAX_STEPS:
            raise InputError(f"the grammar is too complex: compiling it exceeds the limit of {MAX_STEPS:,} steps")
        if before >> 9 != self._steps >> 9:
            time.sleep(0)  # Lets the decode loop have the GIL.


def _extent(part: Expression, items: list[_Extent]) -> _Extent:
    if isinstance(part, Chars):
        return _Extent(1, 1, 1, _bits(part))
    lengths, alphabet = [item.longest for item in items], 0
    for item in items:
        alphabet |= item.alphabet
    longest = max(lengths) if isinstance(part, Either) else sum(lengths)
    return _Extent(
        1 + sum(item.size for item in items),
        (not isinstance(part, Chain)) + max((item.depth for item in items), default=0),
        math.inf if part.high is None else part.high and part.high * longest,
        alphabet,
    )


def _not_empty(expression: Expression) -> Expression:
    if expression.shortest:
        return expression
    if isinstance(expression, Either):
        return Either(map(_not_empty, expression.items))
    if isinstance(expression, Chain):
        items = expression.items
        return Either(Chain([_not_empty(item), *items[place + 1 :]]) for place, item in enumerate(items))
    item, high = expression.items[0], expression.high
    return tree.NOTHING if high == 0 else Chain([_not_empty(item), Repeat(item, 0, high and high - 1)])


def _bits(part: Expression) -> int:
    bits = 0
    for low, high in part.ranges if isinstance(part, Chars) else ():
        bits |= (2 << min(high, _BEYOND_ASCII)) - (1 << min(low, _BEYOND_ASCII))
    return bits


def _ranges(bits: int) -> Ranges:
    ascii_part = [(code, code) for code in range(_BEYOND_ASCII) if bits >> code & 1]
    return characters.union([*ascii_part, *(characters.complement([(0, 127)]) if bits >> _BEYOND_ASCII & 1 else ())])

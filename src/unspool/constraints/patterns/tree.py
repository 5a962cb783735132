"""The tree that every regex and grammar is read into, and how llguidance writes its regular parts."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import TypeAlias

from unspool.constraints.patterns import characters
from unspool.constraints.patterns.characters import Dialect, Ranges, Side

IMPOSSIBLE = 1 << 60
"""The `shortest` of an expression that matches nothing."""


class Expression:
    """`low` to `high` rounds of its items. Expressions are compared by identity, and may be shared."""

    items: tuple["Expression", ...] = ()
    low = 1
    high: int | None = 1
    shortest: int
    """No match has fewer characters."""

    def with_items(self, items: Iterable["Expression"]) -> "Expression":
        """The same combination of other items. An assertion becomes the empty text."""
        return self


class Chars(Expression):
    def __init__(self, ranges: Ranges) -> None:
        self.ranges = ranges
        self.shortest = 1 if ranges else IMPOSSIBLE


class Chain(Expression):
    def __init__(self, items: Iterable[Expression] = ()) -> None:
        self.items = tuple(items)
        self.tails = list(accumulate((item.shortest for item in reversed(self.items)), initial=0))[::-1]
        """The shortest match of the items from each place on."""
        possible = all(item.shortest < IMPOSSIBLE for item in self.items)
        self.shortest = min(IMPOSSIBLE - 1, self.tails[0]) if possible else IMPOSSIBLE

    def with_items(self, items: Iterable[Expression]) -> Expression:
        return Chain(items)


class Either(Expression):
    def __init__(self, items: Iterable[Expression]) -> None:
        self.items = tuple(item for item in items if item.shortest < IMPOSSIBLE)
        self.shortest = min((item.shortest for item in self.items), default=IMPOSSIBLE)

    def with_items(self, items: Iterable[Expression]) -> Expression:
        return Either(items)


class Repeat(Expression):
    def __init__(self, item: Expression, low: int, high: int | None) -> None:
        self.items, self.low, self.high = (item,), low, high
        self.shortest = IMPOSSIBLE if low and item.shortest == IMPOSSIBLE else min(IMPOSSIBLE - 1, low * item.shortest)

    def with_items(self, items: Iterable[Expression]) -> Expression:
        (item,) = items
        return Repeat(item, self.low, self.high)


class Assertion(Chain):
    """A condition on a place in the text. Only the automaton enforces it: to the lexer it is the empty text."""


class Boundary(Assertion):
    """\\b or \\B. It must hold in all of `dialects` or, with `wide`, in any."""

    def __init__(self, dialects: Sequence[Dialect], *, negated: bool, wide: bool) -> None:
        super().__init__()
        self.dialects, self.negated, self.wide = dialects, negated, wide

    def holds(self, before: Side, after: Side) -> bool:
        if self.negated and before == after == "edge":  # The dialects differ on whether an empty text has a \B.
            return self.wide
        verdicts = ((_is_word(before, each) != _is_word(after, each)) != self.negated for each in self.dialects)
        return any(verdicts) if self.wide else all(verdicts)


def _is_word(side: Side, dialect: Dialect) -> bool:
    return side != "edge" and dialect in side


class LookaheadAssertion(Assertion):
    """All the rest of the text must match `rest` or, if that is not `wanted`, must not."""

    def __init__(self, rest: Expression, wanted: bool) -> None:
        super().__init__()
        self.rest, self.wanted = rest, wanted


Condition: TypeAlias = tuple[Expression, bool]
"""An expression, and whether the whole text must match it or must not."""

EMPTY = Chain()
NOTHING = Either(())
ANY_TEXT = Repeat(Chars(characters.EVERY), 0, None)


def parts_of(root: Expression, closed: Container[Expression] = ()) -> Iterator[Expression]:
    """The root and all that lies within it, once each and breadth first. Parts that are `closed` are not entered."""
    parts, seen = [root], {root}
    for part in parts:
        yield part
        for item in () if part in closed else part.items:
            if item not in seen:
                seen.add(item)
                parts.append(item)


def has_assertion(expression: Expression) -> bool:
    return any(isinstance(part, Assertion) for part in parts_of(expression))


def write(expression: Expression, spell: Callable[[Ranges], str]) -> str:
    """The syntax of Rust's regex crate, safe between Lark's slashes."""
    if expression.shortest == IMPOSSIBLE:
        return r"[^\x{0}-\x{10FFFF}]"
    if isinstance(expression, Chars):
        return spell(expression.ranges)
    if isinstance(expression, Chain):
        return "".join(write(item, spell) for item in expression.items) or "(?:)"
    if isinstance(expression, Either):
        return "(?:" + "|".join(write(item, spell) for item in expression.items) + ")"
    high = "" if expression.high is None else expression.high
    return f"(?:{write(expression.items[0], spell)}){{{expression.low},{high}}}"


def as_text(ranges: Ranges) -> str:
    parts = (_code(low) if low == high else f"{_code(low)}-{_code(high)}" for low, high in ranges)
    return f"[{''.join(parts)}]"


def _code(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:X}}}"

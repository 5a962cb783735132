"""The plain regular expressions that every pattern is reduced to, and how llguidance writes them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import TypeAlias

from unspool.constraints.patterns import characters
from unspool.constraints.patterns.characters import Dialect, Ranges, Side

IMPOSSIBLE = 1 << 60
"""The `shortest` of an expression that matches nothing."""


class Chars:
    def __init__(self, ranges: Ranges) -> None:
        self.ranges = ranges
        self.shortest = 1 if ranges else IMPOSSIBLE


class Chain:
    def __init__(self, items: Iterable["Expression"]) -> None:
        self.items = tuple(items)
        self.tails: list[int] = list(accumulate((item.shortest for item in reversed(self.items)), initial=0))[::-1]
        """The shortest match of the items from each place on."""
        possible = all(item.shortest < IMPOSSIBLE for item in self.items)
        self.shortest: int = min(IMPOSSIBLE - 1, self.tails[0]) if possible else IMPOSSIBLE


class Assertion(Chain):
    """A condition on a place in the text. Only the automaton enforces it: to the lexer it is the empty text."""

    def __init__(self) -> None:
        super().__init__(())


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


class Lookahead(Assertion):
    """All the rest of the text must match `rest` or, if that is not `wanted`, must not."""

    def __init__(self, rest: "Expression", wanted: bool) -> None:
        super().__init__()
        self.rest, self.wanted = rest, wanted


class Either:
    def __init__(self, items: Iterable["Expression"]) -> None:
        self.items = tuple(item for item in items if item.shortest < IMPOSSIBLE)
        self.shortest: int = min((item.shortest for item in self.items), default=IMPOSSIBLE)


class Repeat:
    def __init__(self, item: "Expression", low: int, high: int | None) -> None:
        self.item, self.low, self.high = item, low, high
        self.shortest: int = (
            IMPOSSIBLE if low and item.shortest == IMPOSSIBLE else min(IMPOSSIBLE - 1, low * item.shortest)
        )


Expression: TypeAlias = Chars | Chain | Either | Repeat
Condition: TypeAlias = tuple[Expression, bool]
"""An expression, and whether the whole text must match it or must not."""

EMPTY = Chain(())
NOTHING = Either(())
ANY_CHARACTER = Chars(characters.EVERY)
ANY_TEXT = Repeat(ANY_CHARACTER, 0, None)


def parts_of(expression: Expression) -> Iterator[Expression]:
    """The expression and all that lies within it. A part that is shared comes once."""
    pending, seen = [expression], {expression}
    while pending:
        yield (part := pending.pop())
        inner = () if isinstance(part, Chars) else (part.item,) if isinstance(part, Repeat) else part.items
        pending += [item for item in inner if item not in seen]
        seen.update(inner)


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
    return f"(?:{write(expression.item, spell)}){{{expression.low},{high}}}"


def as_text(ranges: Ranges) -> str:
    parts = (_code(low) if low == high else f"{_code(low)}-{_code(high)}" for low, high in ranges)
    return f"[{''.join(parts)}]"


def _code(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:X}}}"

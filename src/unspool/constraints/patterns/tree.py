"""The plain regular expressions that every pattern is reduced to, and how llguidance writes them."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import TypeAlias

from unspool.constraints.patterns import characters
from unspool.constraints.patterns.characters import Ranges, Side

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


class Boundary(Chain):
    """\\b or \\B. Only the automaton enforces it: to the lexer, which has no look-around, it is the empty text."""

    def __init__(self, *, negated: bool, wide: bool) -> None:
        super().__init__(())
        self.negated, self.wide = negated, wide

    def holds(self, before: Side, after: Side) -> bool:
        # The dialects differ on letters beyond ASCII, and on whether an empty text has a \B.
        if "disputed" in (before, after) or (self.negated and before == after == "edge"):
            return self.wide
        return ((before == "word") != (after == "word")) != self.negated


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

JSON_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in [*range(32), ord('"'), ord("\\")]} | {127: "\\u007f"}
"""Each character has one spelling in a JSON string, so that sets of strings can be intersected as they are written."""
_UNESCAPED = characters.complement((code, code) for code in JSON_ESCAPES)


def parts_of(expression: Expression) -> Iterator[Expression]:
    """The expression and all that lies within it. A part that is shared comes once."""
    pending, seen = [expression], {expression}
    while pending:
        yield (part := pending.pop())
        inner = () if isinstance(part, Chars) else (part.item,) if isinstance(part, Repeat) else part.items
        pending += [item for item in inner if item not in seen]
        seen.update(inner)


def has_boundary(expression: Expression) -> bool:
    return any(isinstance(part, Boundary) for part in parts_of(expression))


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


def in_json(ranges: Ranges) -> str:
    plain = characters.intersect(ranges, _UNESCAPED)
    escaped = [
        JSON_ESCAPES[code] for low, high in ranges for code in range(low, min(high, 127) + 1) if code in JSON_ESCAPES
    ]
    options = [as_text(plain)] if plain else []
    if escaped:
        stems: dict[str, str] = {}
        for escape in escaped:
            stems[escape[1:-1]] = stems.get(escape[1:-1], "") + escape[-1]
        options.append(r"\\(?:" + "|".join(stem + as_text(characters.of(last)) for stem, last in stems.items()) + ")")
    return f"(?:{'|'.join(options)})" if escaped else options[0]


def _code(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:X}}}"

"""Reduces a regex to conditions on the whole text.

Dialects disagree on a few characters, such as whether \\w holds é. Several of them may judge one output. Where a text
must match, a class means what they all agree on. Where it must not match, a class means what any of them would match.
"""

import importlib
import re
from collections.abc import Iterable
from functools import lru_cache, reduce
from itertools import chain
from typing import Any

from unspool.constraints.patterns import characters, tree
from unspool.constraints.patterns.characters import Dialect, Dialects, Ranges
from unspool.constraints.patterns.tree import ANY_TEXT, EMPTY, NOTHING, Chain, Chars, Either, Expression, Repeat
from unspool.errors import InputError

MAX_PATTERN_CHARACTERS = 100_000
MAX_PATTERN_DEPTH = 40
MAX_REPEAT = 100_000
SCHEMA_DIALECTS: Dialects = ("ecma", "python")
"""JSON Schema prescribes ECMAScript's regexes, but Python's validators use `re`."""

# The standard library's own parser, so that a pattern means here what it means to `re`.
_parser: Any = importlib.import_module("re._parser")
_START, _END = Chain(), Chain()
_CLASS_LETTERS = {"DIGIT": "d", "WORD": "w", "SPACE": "s"}
_UNSUPPORTED = {
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ASSERT": "look-behind",
    "ASSERT_NOT": "look-behind",
    "POSSESSIVE_REPEAT": "a possessive repeat",
    "ATOMIC_GROUP": "an atomic group",
}


@lru_cache(maxsize=512)
def conditions(
    pattern: str, dialects: Dialects = SCHEMA_DIALECTS, *, whole: bool = False, wide: bool = False
) -> tuple[tree.Condition, ...]:
    """All hold where the pattern is found in a text or, with `whole`, matches all of it.

    They may miss a match on which the dialects differ; with `wide` they may add one instead.
    """
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise InputError(f"the regex exceeds the limit of {MAX_PATTERN_CHARACTERS:,} characters")
    try:
        parsed = _parser.parse(_to_python(pattern))
    except RecursionError:
        raise InputError(f"the regex exceeds the limit of {MAX_PATTERN_DEPTH} nested groups") from None
    except (re.error, OverflowError) as error:
        raise InputError(f"the regex cannot be read: {error}") from None
    items, flags = list(parsed), parsed.state.flags
    anchored = bool(items) and str(items[0][1]).startswith("AT_BEGINNING") and not flags & re.MULTILINE
    found: list[tree.Condition] = []
    first = int(anchored)
    # Look-ahead at the very start is a condition on the whole text, which the lexer can enforce too.
    while (whole or anchored) and first < len(items) and items[first][0].name in ("ASSERT", "ASSERT_NOT"):
        operator, (direction, body) = items[first]
        if direction < 0:
            break
        wanted = operator.name == "ASSERT"
        found.append((_TreeBuilder(dialects, wide == wanted).placed(body, flags, EMPTY, ANY_TEXT), wanted))
        del items[first]
    around = EMPTY if whole else ANY_TEXT
    return ((_TreeBuilder(dialects, wide).placed(items, flags, around, around), True), *found)


class _TreeBuilder:
    def __init__(self, dialects: Dialects, wide: bool) -> None:
        self._dialects = dialects
        self._wide = wide

    def placed(self, items: Iterable[Any], flags: int, before: Expression, after: Expression) -> Expression:
        """The pattern with `before` and `after` around it, except where an anchor stands."""
        return self._anchored(self._chain(items, flags, 0), before, after)

    def _anchored(self, expression: Expression, before: Expression, after: Expression) -> Expression:
        # To Python, $ also matches before a final newline.
        end = Repeat(Chars(((10, 10),)), 0, 1) if self._wide and after is ANY_TEXT else EMPTY
        for anchor, free, held in (_START, before, EMPTY), (_END, after, end):
            # An anchor that is left has text on its outer side, and cannot match.
            expression = _replace(_pad(expression, anchor, free, held), anchor, EMPTY if self._wide else NOTHING)
        return expression

    def _chain(self, items: Iterable[Any], flags: int, depth: int) -> Expression:
        if depth > MAX_PATTERN_DEPTH:
            raise InputError(f"the regex exceeds the limit of {MAX_PATTERN_DEPTH} nested groups")
        parts = [self._item(operator.name, value, flags, depth) for operator, value in items]
        return parts[0] if len(parts) == 1 else Chain(parts)

    def _item(self, operator: str, value: Any, flags: int, depth: int) -> Expression:
        match operator:
            case "LITERAL":
                return Chars(characters.intersect(self._cased(((value, value),), flags), characters.EVERY))
            case "NOT_LITERAL":
                return Chars(characters.complement(self._cased(((value, value),), flags, negated=True)))
            case "ANY":
                breaks = "\n\r\u2028\u2029" if "ecma" in self._dialects and not self._wide else "\n"
                return Chars(characters.complement(characters.of("" if flags & re.DOTALL else breaks)))
            case "IN":
                return Chars(self._class(value, flags))
            case "BRANCH":
                return Either(self._chain(branch, flags, depth + 1) for branch in value[1])
            case "SUBPATTERN":
                return self._chain(value[3], (flags | value[1]) & ~value[2], depth + 1)
            case "MAX_REPEAT" | "MIN_REPEAT":
                low, high = value[0], None if value[1] is _parser.MAXREPEAT else value[1]
                if max(low, high or 0) > MAX_REPEAT:
                    raise InputError(f"the regex exceeds the limit of {MAX_REPEAT:,} repeats")
                return Repeat(self._chain(value[2], flags, depth + 1), low, high)
            case "AT" if "BOUNDARY" in value.name:
                dialects: Dialects = ("ecma",) if flags & re.ASCII else self._dialects
                return tree.Boundary(dialects, negated="NON" in value.name, wide=self._wide)
            case "ASSERT" | "ASSERT_NOT" if value[0] > 0:
                return self._lookahead(value[1], operator == "ASSERT", flags, depth + 1)
            case "AT" if self._wide and flags & re.MULTILINE:
                raise InputError("the regex has multi-line anchors, which cannot be excluded")
            case "AT":
                return _START if "BEGINNING" in value.name else _END
            case "FAILURE":
                return NOTHING
        raise InputError(f"the regex has {_UNSUPPORTED.get(operator, operator)}, which cannot be enforced")

    def _lookahead(self, items: Iterable[Any], wanted: bool, flags: int, depth: int) -> tree.LookaheadAssertion:
        reader = _TreeBuilder(self._dialects, self._wide == wanted)
        body = reader._chain(items, flags, depth)
        if _has(body, _START):
            raise InputError("the regex has ^ in a look-ahead that is not at its start, which cannot be enforced")
        return tree.LookaheadAssertion(reader._anchored(body, EMPTY, ANY_TEXT), wanted)

    def _class(self, members: list[Any], flags: int) -> Ranges:
        names = [value.name for operator, value in members if operator.name == "CATEGORY"]
        negated = members[0][0].name == "NEGATE"

        def reading(dialect: Dialect) -> Ranges:
            ranges = [(v, v) if op.name == "LITERAL" else v for op, v in members if op.name in ("LITERAL", "RANGE")]
            ranges = list(self._cased(characters.union(ranges), flags, negated=negated))
            for name in names:
                named = characters.named_class(_CLASS_LETTERS[name.rpartition("_")[2]], dialect)
                if flags & re.ASCII:
                    named = characters.intersect(named, ((9, 13), (32, 127)))
                ranges += characters.complement(named) if "NOT" in name else named
            outside = characters.complement(ranges)
            return outside if negated else characters.complement(outside)

        # The other dialects' \d and \w hold ECMAScript's, and their tables take a while to build.
        ecma_is_narrowest = not negated and set(names) <= {"CATEGORY_DIGIT", "CATEGORY_WORD"}
        if not names or ("ecma" in self._dialects and ecma_is_narrowest and not self._wide):
            return reading("ecma")
        readings = [reading(dialect) for dialect in self._dialects]
        return characters.union(chain(*readings)) if self._wide else reduce(characters.intersect, readings)

    def _cased(self, ranges: Ranges, flags: int, *, negated: bool = False) -> Ranges:
        """To `re`, the Kelvin sign is a k. Such rare forms are left out of what may be written, on either side."""
        if not flags & re.IGNORECASE or not ranges:
            return ranges
        return characters.any_case(ranges, ascii_only=bool(flags & re.ASCII), rare=negated != self._wide)


def _pad(expression: Expression, anchor: Expression, free: Expression, held: Expression) -> Expression:
    """Put `free` at the anchor's side of every branch that lacks the anchor, and `held` in the anchor's place."""
    side = 1 if anchor is _START else -1
    if expression is anchor:
        return held
    if not _has(expression, anchor):
        return expression if free is EMPTY else Chain([free, expression][::side])
    if isinstance(expression, Either):
        return Either(_pad(item, anchor, free, held) for item in expression.items)
    if isinstance(expression, Repeat):
        # Only the outermost round touches the edge.
        item, low, high = expression.items[0], expression.low, expression.high
        others = [] if high == 1 else [Repeat(item, max(low - 1, 0), high and high - 1)]
        rounds = NOTHING if high == 0 else Chain([_pad(item, anchor, free, held), *others][::side])
        return rounds if low else Either([rounds, free])
    assert isinstance(expression, Chain)
    outer, *inner = expression.items[::side]
    rest = Chain(inner[::side])
    padded = Chain([_pad(outer, anchor, free, held), rest][::side])
    if outer is anchor:
        return Chain([held, _pad(rest, anchor, EMPTY, EMPTY)][::side])
    if _has(rest, anchor) and outer.shortest == 0 and not _has(outer, _END if anchor is _START else _START):
        if tree.has_assertion(outer):
            raise InputError("the regex has a word boundary or look-ahead outside an anchor, which cannot be enforced")
        return Either([padded, _pad(rest, anchor, NOTHING, held)])
    return padded


def _replace(expression: Expression, anchor: Expression, stand_in: Expression) -> Expression:
    if expression is anchor:
        return stand_in
    if not _has(expression, anchor):
        return expression
    return expression.with_items([_replace(item, anchor, stand_in) for item in expression.items])


def _has(expression: Expression, anchor: Expression) -> bool:
    return anchor in tree.parts_of(expression)


def _to_python(pattern: str) -> str:
    """Respell what ECMAScript has and `re` lacks: \\p{L}, \\u{...}, \\cX, (?<name>...) and [^]."""

    def escape(text: str, in_class: bool) -> str:
        if text[1] in "pP" and len(text) > 2:
            ranges = characters.category({"Letter": "L", "Number": "N"}.get(text[3:-1], text[3:-1]))
            if not ranges:
                raise InputError(f"the regex has {text}; only general categories such as \\p{{L}} are known")
            ranges = characters.complement(ranges) if text[1] == "P" else ranges
            members = "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges)
            return members if in_class else f"[{members}]"
        if text.startswith("\\u{"):
            return f"\\U{int(text[3:-1], 16):08x}"
        return f"\\x{ord(text[2]) % 32:02x}" if len(text) == 3 else {"\\z": "\\Z"}.get(text, text)

    escapes = r"\\[pP]\{\w*\}|\\u\{[0-9a-fA-F]{1,6}\}|\\c[A-Za-z]|\\."

    def part(found: re.Match[str]) -> str:
        text = found[0]
        if text[0] == "\\":
            return escape(text, False)
        if text[0] == "(":
            return "(?P<"
        if re.search(r"\[:[a-z]+:\]", text[1:]):
            raise InputError("the regex has a POSIX class such as [:alpha:]; write its characters out")
        if text == "[^]":
            return r"[\s\S]"
        # Escaped, these are literal and draw no warning about nested sets.
        members = re.sub(escapes + r"|[\[&~|]", lambda m: escape(m[0], True) if m[0][1:] else "\\" + m[0], text[1:])
        return "[" + members

    return re.sub(escapes + r"|\(\?<(?![=!])|\[\^\](?![^\[]*\])|\[\^?\]?(?:[^\]\\]|\\.)*+\]", part, pattern, flags=re.S)

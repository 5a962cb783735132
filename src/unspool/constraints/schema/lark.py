"""Writes shapes as a grammar for llguidance, with one lexeme for each JSON token."""

import math
from typing import NamedTuple

from unspool.constraints.patterns import characters, tree
from unspool.constraints.patterns.widening import for_lexer
from unspool.constraints.schema.effort import Effort
from unspool.constraints.schema.numbers import Numbers
from unspool.constraints.schema.shapes import Arrays, Objects, SchemaNode, reachable
from unspool.constraints.schema.spelling import character_regex, string_regex, whole_number_regex
from unspool.constraints.schema.strings import Strings

_CHARACTER = character_regex(characters.EVERY)
_FRACTION = r"(?:\.[0-9]+)?"
_EXPONENT = "[eE][+-]?[0-9]{1,3}"
_MAX_WRITTEN_BOUND = 10**20
"""The regex for a larger bound would be long, and the cursor enforces it anyway."""
_MAX_COUNTED = 100_000
_MAX_ESCAPABLE_CHARACTERS = 20_000
"""Where keys and constants have more, the escapes of plain ASCII would make the lexer slow to build."""
_PARAMETER_BITS = 64


class Layout(NamedTuple):
    whitespace: int
    """The longest run of white space. With 0, the separators are ", " and ": "."""
    indent: int
    """A longer run may be one line break and up to this many spaces or tabs."""
    padded: bool
    """Whether white space may also stand before and after the whole value."""


def write_lark(root: SchemaNode, layout: Layout, effort: Effort, *, simple: bool = False) -> str:
    """The grammar may allow more than the shapes do, such as a repeated key; the cursor enforces the rest."""
    size = 0
    for node in reachable(root):
        size += sum(map(len, node.constants))
        size += sum(len(key) for shape in node.containers if isinstance(shape, Objects) for key in shape.keys)
    every_escape = layout.whitespace > 0 and size <= _MAX_ESCAPABLE_CHARACTERS
    return _GrammarWriter(layout, effort, simple, every_escape).write(root)


class _GrammarWriter:
    def __init__(self, layout: Layout, effort: Effort, simple: bool, every_escape: bool) -> None:
        self._effort = Effort() if simple else effort
        self._simple = simple
        self._every_escape = every_escape
        self._has_gaps = layout.whitespace > 0
        gap = rf"[ \t\n\r]{{0,{layout.whitespace}}}" if layout.whitespace else ""
        if layout.indent:
            gap = rf"(?:{gap}|\r?\n[ \t]{{0,{layout.indent}}})"
        after = gap or " "
        self._padding = rf"/[ \t\n\r]{{1,{layout.whitespace}}}/?" if gap and layout.padded else ""
        self._lines = [f"COMMA: /{gap},{after}/", f"COLON: /{gap}:{after}/"]
        self._edges = {mark: f"/\\{mark}{gap}/" for mark in "[{"} | {mark: f"/{gap}\\{mark}/" for mark in "]}"}
        self._names: dict[str, str] = {}
        self._nodes: dict[SchemaNode, str] = {}
        self._pending: list[SchemaNode] = []

    def write(self, root: SchemaNode) -> str:
        self._lines.append(f"start: {self._padding} {self._node(root)} {self._padding}")
        while self._pending:
            node = self._pending.pop()
            options = [self._string(s) if isinstance(s, Strings) else self._number(s) for s in node.scalars]
            if constants := node.constants.items():
                literals = (
                    self._word(value) if isinstance(value, str) else f'"{text.decode()}"' for text, value in constants
                )
                options.append(self._define("T", " | ".join(literals)))
            options += [self._array(s) if isinstance(s, Arrays) else self._object(s) for s in node.containers]
            self._lines.append(f"{self._nodes[node]}: {' | '.join(dict.fromkeys(options))}")
        return "\n".join(self._lines) + "\n"

    def _node(self, node: SchemaNode) -> str:
        if node not in self._nodes:
            self._nodes[node] = f"n{len(self._nodes)}"
            self._pending.append(node)
        return self._nodes[node]

    def _define(self, letter: str, body: str) -> str:
        """A capital letter makes a terminal. Equal bodies share a name, which keeps the parser's rows short."""
        if (key := letter + body) not in self._names:
            self._effort.spend()
            self._names[key] = f"{letter}{len(self._names)}"
            self._lines.append(f"{self._names[key]}: {body}")
        return self._names[key]

    def _word(self, word: str) -> str:
        return f"/{string_regex(word, every_escape=self._every_escape)}/"

    def _string(self, shape: Strings) -> str:
        # Several conditions that may match anywhere are too much for the lexer, so the cursor takes the rest.
        conditions = sorted(for_lexer(shape.conditions), key=lambda condition: not condition[1])
        floating = [part for part, _ in conditions if _is_unanchored(part)]
        kept = [(part, wanted) for part, wanted in conditions if part not in floating[1:]]
        if self._simple:
            kept = [condition for condition in kept[:1] if condition[1]]
        parts = [f"{'' if wanted else '~'}/{tree.write(part, character_regex)}/" for part, wanted in kept]
        most = "" if shape.most is None or shape.most > _MAX_COUNTED else shape.most
        if not any(wanted for _, wanted in kept) or ((shape.least or most != "") and not self._simple):
            parts.insert(0, f"/{_CHARACTER}{{{shape.least},{most}}}/")
        body = f'"\\"" ({" & ".join(parts)}) "\\""'
        if shape.excluded and not (self._simple and kept):
            body = f"({body}) & ~({' | '.join(map(self._word, sorted(shape.excluded)))})"
        return self._define("T", body)

    def _number(self, shape: Numbers) -> str:
        """The lexer holds only the digits before the point to the bounds. The cursor checks the whole number."""
        low = shape.low[0] if shape.low and abs(shape.low[0]) < _MAX_WRITTEN_BOUND else -math.inf
        high = shape.high[0] if shape.high and abs(shape.high[0]) < _MAX_WRITTEN_BOUND else math.inf
        fraction = "" if shape.integer else _FRACTION
        exponent = r"[eE]\+?[0-9]{1,2}" if shape.integer else _EXPONENT
        options = []
        for sign, near, far in ("", low, high), ("-", -high, -low):
            if far < 0 or (sign and far == 0):
                continue
            whole = whole_number_regex(math.floor(max(near, 0)), None if far == math.inf else math.floor(far))
            if shape.integer and shape.digits_only:
                options.append(sign + whole)
            else:
                # In scientific notation the digits say nothing of the size, as in 3.2e-08 under a maximum of 1.
                options += [f"{sign}{whole}{fraction}(?:{exponent})?", f"{sign}[0-9]{fraction}{exponent}"]
        return self._define("T", f"/{'|'.join(options)}/")

    def _array(self, shape: Arrays) -> str:
        items: list[str] = []
        while len(items) <= len(shape.prefix) and (node := shape.item(len(items))):
            items.append(self._node(node))
        rest = ""
        if len(items) > len(shape.prefix):
            rest = _repeated(items[-1], shape, len(items))
        for place in range(len(items) - 1, 0, -1):
            rest = self._define("r", f"COMMA {items[place]} {rest}") + "?" * (place >= shape.least)
        return self._enclosed("[]", f"{items[0]} {rest}" if items else None, shape.least == 0)

    def _object(self, shape: Objects) -> str:
        """Two rules with a parameter, which holds a count of the ordered fields and a bit for each other field."""
        if shape.most == 0:
            return self._enclosed("{}", None, True)
        members, after = (f"{letter}{len(self._lines)}" for letter in "ma")
        self._lines.append("")  # This reserves the two names, which come from the number of lines.
        width = len(shape.ordered).bit_length()
        counter = f"[0:{width}]"
        ranks = {place: rank for rank, place in enumerate(shape.ordered)}
        bits = iter(range(width, _PARAMETER_BITS))
        options, demands = [], [f"eq({counter}, {len(ranks)})"] if ranks else []
        self._effort.spend(len(shape.fields) // 4)
        for place, field in enumerate(shape.fields):
            if field.node.shortest is None:
                continue
            member = f"{self._define('T', self._word(field.name))} COLON {self._node(field.node)} {after}::"
            if field.ordered:
                options.append(f"{member}incr({counter}) %if eq({counter}, {ranks[place]})")
            elif (bit := next(bits, None)) is not None:
                options.append(f"{member}set_bit({bit}) %if bit_clear({bit})")
                demands += [f"bit_set({bit})"] * field.required
            else:
                options.append(f"{member}_")
        for key, value in shape.others:
            if key.shortest and value.shortest:
                options.append(f"{self._node(key)} COLON {self._node(value)} {after}::_")
        if not options:
            return self._enclosed("{}", None, True)
        ending = f'"" %if {_all_of(demands)}' if demands else '""'
        more = f"COMMA {members}::_"
        if len(options) == len(ranks) and not self._has_gaps:
            # No comma may follow the last field. That forces the closing brace, in one token with what follows it.
            more += f" %if ne({counter}, {len(ranks)})"
        self._lines += [f"{members}::_ : {' | '.join(options)}", f"{after}::_ : {more} | {ending}"]
        return self._enclosed("{}", f"{members}::0x0", shape.least == 0 and not shape.required)

    def _enclosed(self, marks: str, members: str | None, may_be_empty: bool) -> str:
        opener, closer = self._edges[marks[0]], self._edges[marks[1]]
        options = [f"{opener} {members} {closer}"] if members else []
        return self._define("r", " | ".join(options + [f"{opener} /\\{marks[1]}/"] * may_be_empty))


def _is_unanchored(expression: tree.Expression) -> bool:
    while isinstance(expression, tree.Chain) and expression.items:
        expression = expression.items[0]
    return expression is tree.ANY_TEXT


def _repeated(item: str, shape: Arrays, written: int) -> str:
    """The items that may follow the first `written` ones."""
    if shape.most == written:
        return ""
    most = "" if shape.most is None or shape.most - written > _MAX_COUNTED else shape.most - written
    return f"(COMMA {item}){{{max(shape.least - written, 0)},{most}}}"


def _all_of(conditions: list[str]) -> str:
    if len(conditions) == 1:
        return conditions[0]
    half = len(conditions) // 2
    return f"and({_all_of(conditions[:half])}, {_all_of(conditions[half:])})"

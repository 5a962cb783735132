"""A compiled schema: its grammar, its cursor and its validator."""

import json
import math
import re
from decimal import Decimal
from typing import Any

from unspool.constraints.matcher import check_lark
from unspool.constraints.patterns.parse import Pattern
from unspool.constraints.schema.cursor import Cursor
from unspool.constraints.schema.effort import Effort
from unspool.constraints.schema.lark import Layout, write_lark
from unspool.constraints.schema.numbers import MAX_EXACT_INTEGER
from unspool.constraints.schema.reader import read
from unspool.constraints.schema.shapes import Style
from unspool.constraints.schema.solver import Solver
from unspool.constraints.schema.validator import fault
from unspool.constraints.source import Source
from unspool.errors import InputError, UnspoolError

_STRING_OR_NUMBER = re.compile(r'"(?:[^"\\]++|\\.)*+"|(-?\d++[eE]\+?\d{1,2}(?!\d))|[-\d][-+.eE\d]*+')


class CompiledSchema:
    def __init__(self, schema: Any, layout: Layout, pattern: type[Pattern], source: Source | None) -> None:
        """`pattern` gives the dialect of its regexes. Without `source`, a quote may be any string."""
        effort = Effort()
        style = Style(b",", b":") if layout.whitespace else Style(b", ", b": ")
        self._rule = read(schema, effort, pattern, source)
        solver = Solver(style, effort)
        root = solver.solve(self._rule)
        self.layout = layout
        self.source = source
        self.lark = write_lark(root, layout, effort)
        self.simple_lark = write_lark(root, layout, effort, simple=True) if " & " in self.lark else self.lark
        """For where the lexer cannot intersect a string's conditions; the cursor then enforces them alone."""
        try:
            check_lark(self.lark, "the schema")
        except InputError:
            self.lark = self.simple_lark
            check_lark(self.lark, "the schema")
        self.cursor = Cursor.start(root, style)
        self.has_quotes = effort.met_quote
        self.notes = tuple(effort.notes)

    def validated(self, text: str) -> Any:
        try:
            value = json.loads(text, object_pairs_hook=_without_repeats, parse_float=_finite)
            problem = fault(self._rule, value)
        except (ValueError, RecursionError) as error:
            problem = str(error)
        if problem is not None:
            raise UnspoolError(f"the output does not validate against the schema: {problem}")
        return value


def with_plain_integers(text: str) -> str:
    """JSON text with 1e3 written as 1000, which a reader would otherwise make a float of."""

    def plain(found: re.Match[str]) -> str:
        is_integer = found[1] and abs(Decimal(found[1])) <= MAX_EXACT_INTEGER
        return str(int(Decimal(found[1]))) if is_integer else found[0]

    return _STRING_OR_NUMBER.sub(plain, text)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is too large for a float")
    return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("an object repeats a key")
    return members

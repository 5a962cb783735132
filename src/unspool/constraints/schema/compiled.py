"""Compiles a schema: its text is read into rules, solved into shapes, and written as a grammar."""

import json
from typing import Any

from unspool.constraints.matcher import check_lark
from unspool.constraints.patterns.characters import Dialects
from unspool.constraints.protocol import Setup
from unspool.constraints.schema.cursor import Cursor
from unspool.constraints.schema.effort import Effort
from unspool.constraints.schema.lark import Layout, write_lark
from unspool.constraints.schema.reader import read
from unspool.constraints.schema.shapes import Style
from unspool.constraints.schema.solver import Solver
from unspool.constraints.schema.state import JsonState
from unspool.constraints.schema.validator import read_valid
from unspool.constraints.source import QuoteSource, source_of
from unspool.errors import InputError

_CHARACTERS_A_SLOT = 20_000
_STEPS_A_SLOT = 1_000
_MOST_SLOTS = 32


class CompiledSchema:
    def __init__(self, text: str, layout: Layout, dialects: Dialects, source: QuoteSource | None) -> None:
        """`dialects` are those of its regexes. Without `source`, a quote may be any string."""
        self._text, self._layout, self._dialects, self._source = text, layout, dialects, source
        effort = Effort()
        style = Style(b",", b":") if layout.whitespace else Style(b", ", b": ")
        try:
            self._rule = read(json.loads(text), effort, dialects, source)
            root = Solver(style, effort).solve(self._rule)
            self.lark = write_lark(root, layout, effort)
            self.simple_lark = write_lark(root, layout, effort, simple=True) if " & " in self.lark else self.lark
            """For where the lexer cannot intersect a string's conditions. The cursor then enforces them alone."""
        except (RecursionError, OverflowError) as error:
            raise InputError(f"the schema is too deep or its numbers too large to compile: {error}") from None
        try:
            check_lark(self.lark, "the schema")
        except InputError:
            self.lark = self.simple_lark
            check_lark(self.lark, "the schema")
        self._cursor = Cursor.start(root, style)
        self._has_quotes = effort.met_quote
        self.notes = tuple(effort.notes)
        extra_slots = (len(text) + len(self.lark)) // _CHARACTERS_A_SLOT + effort.steps // _STEPS_A_SLOT
        self.cache_slots = min(1 + extra_slots, _MOST_SLOTS)
        """Its share of the cache. A typical tool takes one slot, and a large schema more, which bounds the memory."""

    def start(self, setup: Setup) -> JsonState:
        schema = self._for_request(setup)
        is_fixed = not self._layout.whitespace
        return JsonState(schema.lark, schema.simple_lark, schema._cursor, schema._source, is_fixed, setup)

    def read_valid(self, text: str, setup: Setup) -> Any:
        return read_valid(self._for_request(setup)._rule, text)

    def _for_request(self, setup: Setup) -> "CompiledSchema":
        """With quotes, the values depend on the request's source. The result is kept with that, and freed with it."""
        if not self._has_quotes:
            return self
        source = source_of(setup)
        if self not in source.compiled:
            source.compiled[self] = CompiledSchema(self._text, self._layout, self._dialects, source)
        return source.compiled[self]

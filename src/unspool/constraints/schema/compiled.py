"""Compiles a schema: its text is read into rules, solved into shapes, and written as a grammar."""

import json

from unspool.constraints.matcher import check_lark
from unspool.constraints.patterns.parse import Pattern
from unspool.constraints.schema import outline
from unspool.constraints.schema.cursor import Cursor
from unspool.constraints.schema.effort import Effort
from unspool.constraints.schema.lark import Layout, write_lark
from unspool.constraints.schema.reader import read
from unspool.constraints.schema.shapes import Style
from unspool.constraints.schema.solver import Solver
from unspool.constraints.source import QuoteSource
from unspool.errors import InputError

_CHARACTERS_A_SLOT = 20_000
_STEPS_A_SLOT = 1_000
_MOST_SLOTS = 32


class CompiledSchema:
    def __init__(self, text: str, layout: Layout, pattern: type[Pattern], source: QuoteSource | None) -> None:
        """`pattern` gives the dialect of its regexes. Without `source`, a quote may be any string."""
        self._text, self._pattern = text, pattern
        self.layout = layout
        self.source = source
        schema, effort = json.loads(text), Effort()
        style = Style(b",", b":") if layout.whitespace else Style(b", ", b": ")
        try:
            self.rule = read(schema, effort, pattern, source)
            root = Solver(style, effort).solve(self.rule)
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
        self.cursor = Cursor.start(root, style)
        self.has_quotes = effort.met_quote
        self.notes = tuple(effort.notes)
        self.descriptions = outline.descriptions(schema)
        extra_slots = (len(text) + len(self.lark)) // _CHARACTERS_A_SLOT + effort.steps // _STEPS_A_SLOT
        self.cache_slots = min(1 + extra_slots, _MOST_SLOTS)
        """Its share of the cache. A typical tool takes one slot, and a large schema more, which bounds the memory."""

    def quoting(self, source: QuoteSource) -> "CompiledSchema":
        """The same schema with its quotes held to `source`. The result is kept with the source, and freed with it."""
        if self not in source.compiled:
            source.compiled[self] = CompiledSchema(self._text, self.layout, self._pattern, source)
        return source.compiled[self]

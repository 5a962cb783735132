"""A compiled schema, and one sequence's progress through it."""

import json
import math
from collections.abc import Sequence
from typing import Any

from unspool.constraints.matcher import TextState, check_lark
from unspool.constraints.protocol import Setup
from unspool.constraints.schema.cursor import Cursor
from unspool.constraints.schema.effort import MAX_DEPTH, Effort
from unspool.constraints.schema.lark import write_lark
from unspool.constraints.schema.reader import read
from unspool.constraints.schema.shapes import Style
from unspool.constraints.schema.solver import Solver
from unspool.constraints.schema.validator import fault
from unspool.constraints.token_set import TokenSet
from unspool.errors import InputError, UnspoolError

_MAX_SCREENED = 128


class CompiledSchema:
    def __init__(self, schema: Any, whitespace: int) -> None:
        effort = Effort()
        style = Style(b",", b":") if whitespace else Style(b", ", b": ")
        self._rule = read(schema, effort)
        solver = Solver(style, effort)
        root = solver.solve(self._rule)
        self.lark = write_lark(root, whitespace, effort)
        self.simple_lark = write_lark(root, whitespace, effort, simple=True) if " & " in self.lark else self.lark
        """For where the lexer cannot intersect a string's conditions; the cursor then enforces them alone."""
        try:
            check_lark(self.lark, "the schema")
        except InputError:
            self.lark = self.simple_lark
            check_lark(self.lark, "the schema")
        self.cursor = Cursor.start(root, style)
        self.has_unique_items = solver.met_unique_items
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


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is too large for a float")
    return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("an object repeats a key")
    return members


class JsonState(TextState):
    """llguidance gives the mask. The cursor plans the ending, and rejects what a grammar cannot: a repeated key or
    item, or a number that rounds out of range."""

    def __init__(self, schema: CompiledSchema, setup: Setup) -> None:
        super().__init__(schema.lark, setup, spare=schema.simple_lark)
        self._behind: Cursor | None = schema.cursor
        self._unread = b""
        """The cursor catches up only when it is asked, so a forced run is read in one go."""
        self._screens = schema.has_unique_items
        self._plain: bool | None = None
        self._plain_text = self.vocabulary.plain_text

    @property
    def _cursor(self) -> Cursor | None:
        if self._unread:
            self._behind, self._unread = self._behind and self._behind.read(self._unread), b""
        return self._behind

    def allowed(self) -> TokenSet:
        if self._allowed is None:
            allowed, self.screened = super().allowed(), 0
            ways = self._cursor.level.ways if self._screens and self._cursor else ()
            if any(way.shape.unique for way in ways) and len(allowed) <= _MAX_SCREENED:
                # Among unique items from a short list, most tokens can be dead ends: too many to meet by redrawing.
                self.screened = len(allowed)
                self._allowed = allowed.excluding([t for t in allowed.ids.tolist() if not self._leads_on(t)])
        return super().allowed()

    def advance(self, token: int) -> None:
        same = self._plain and token in self._plain_text
        allowed = self._allowed
        super().advance(token)
        self._plain = None
        if same:
            self._plain, self._allowed, self._forced = True, allowed, ()

    @property
    def complete(self) -> bool:
        return not self._plain and super().complete and self._cursor is not None and self._cursor.complete

    def completed_by(self, tokens: Sequence[int], setup: Setup) -> bool:
        if self._cursor is None or not super().completed_by(tokens, setup):
            return False
        return self._cursor.read(self.vocabulary.join(tokens)[len(self.unwritten) :], to_the_end=True) is not None

    def neutral(self) -> TokenSet | None:
        if self._plain is None:
            self._plain = not self._forced and self._cursor is not None and self._cursor.in_plain_string
        return self._plain_text if self._plain else None

    def ending(self, room: int, hint: Sequence[int]) -> list[int] | None:
        # Any deeper, and the validator or the user's own code might run out of stack.
        if self._cursor is None or self._cursor.level.depth > MAX_DEPTH:
            return None
        if (rest := self._cursor.ending()) is None:
            # The plan can miss a way to make an item unique, but elsewhere it misses only what does not exist.
            return super().ending(room, hint) if self._cursor.inside_unique_item else None
        # The plan is the cursor's own, so only llguidance has yet to agree.
        tokens = self.vocabulary.spell_within(self.unwritten + rest, room)
        if tokens and super().completed_by(tokens, self.setup):
            return tokens
        return self.spelt(rest, room) or super().ending(room, hint)

    def _leads_on(self, token: int) -> bool:
        after = self._cursor and self._cursor.read(self.vocabulary.pieces[token][len(self.unwritten) :])
        return after is not None and (after.inside_unique_item or after.ending() is not None)

    def _read(self, piece: bytes) -> None:
        self._unread += piece

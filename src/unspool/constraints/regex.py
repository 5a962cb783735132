"""Regular expressions."""

import re
from collections.abc import Sequence
from typing import Self

from unspool.constraints.matcher import MAX_SHORTEST_BYTES, TextConstraint, TextState, check_lark
from unspool.constraints.patterns import tree
from unspool.constraints.patterns.automaton import Automaton, split_unfinished
from unspool.constraints.patterns.parse import conditions
from unspool.constraints.protocol import ConstraintState, Setup
from unspool.errors import InputError, UnspoolError

_FLAG_LETTERS = {re.IGNORECASE: "i", re.DOTALL: "s", re.VERBOSE: "x", re.MULTILINE: "m"}


class Regex(TextConstraint):
    """The whole output matches `pattern`, in the syntax of Python's `re`. `value` is the text."""

    def __init__(self, pattern: str | re.Pattern[str]) -> None:
        if isinstance(pattern, re.Pattern) and isinstance(pattern.pattern, str):
            flags = "".join(letter for flag, letter in _FLAG_LETTERS.items() if pattern.flags & flag)
            pattern = f"(?{flags}){pattern.pattern}" if flags else pattern.pattern
        if not isinstance(pattern, str):
            raise InputError(f"a regex must be a string, not {type(pattern).__name__}")
        self.pattern = pattern
        parts = conditions(pattern, whole=True)
        self._automaton = Automaton(parts)
        shortest = self._automaton.run("").distance
        if MAX_SHORTEST_BYTES < shortest < tree.IMPOSSIBLE:
            raise InputError(f"the regex's shortest match exceeds the limit of {MAX_SHORTEST_BYTES:,} characters")
        if self._automaton.ending("") is None:
            raise InputError("found no text that the regex matches")
        terminal = " & ".join(f"{'' if wanted else '~'}/{tree.write(part, tree.as_text)}/" for part, wanted in parts)
        # A lexeme is never empty, so the empty match is a rule of its own.
        self._lark = f"start: TEXT{'?' if self._automaton.run('').accepts else ''}\nTEXT: {terminal}\n"
        check_lark(self._lark, "the regex")

    def __repr__(self) -> str:
        return f"Regex({self.pattern!r})"

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.pattern,)

    def start(self, setup: Setup) -> ConstraintState:
        return _RegexState(self._lark, setup, self._automaton)

    def _value(self, text: str) -> str:
        if not self._automaton.run(text).accepts:
            raise UnspoolError(f"the output does not match the regex: {text[:200]!r}")
        return text


class _RegexState(TextState):
    def __init__(self, lark: str, setup: Setup, automaton: Automaton) -> None:
        super().__init__(lark, setup)
        self._automaton = automaton
        self._text = b""

    def ending(self, room: int, hint: Sequence[int]) -> list[int] | None:
        text, tail, first = split_unfinished(self._text)
        if (rest := self._automaton.ending(text, first=first)) is None:
            return None
        # The search is for a tokenizer that lacks a character of the plan.
        return self.spelt(rest.encode()[len(tail) :], room) or super().ending(room, hint)

    def _read(self, piece: bytes) -> None:
        self._text += piece

"""Regular expressions."""

import re
from collections.abc import Sequence

from unspool.constraints.matcher import MAX_SHORTEST_BYTES, TextConstraint, TextState, check_lark
from unspool.constraints.patterns import tree
from unspool.constraints.patterns.automaton import Automaton
from unspool.constraints.patterns.characters import split_unfinished
from unspool.constraints.patterns.parse import conditions
from unspool.constraints.patterns.widening import for_lexer, loosened
from unspool.constraints.protocol import ConstraintState, Setup
from unspool.constraints.token_set import TokenSet
from unspool.errors import InputError, UnspoolError

_FLAG_LETTERS = {re.IGNORECASE: "i", re.DOTALL: "s", re.VERBOSE: "x", re.MULTILINE: "m", re.ASCII: "a"}


class Regex(TextConstraint):
    """The whole output matches `pattern`, in the syntax of Python's `re`. `value` is the text."""

    def __init__(self, pattern: str | re.Pattern[str]) -> None:
        if isinstance(pattern, re.Pattern) and isinstance(pattern.pattern, str):
            flags = "".join(letter for flag, letter in _FLAG_LETTERS.items() if pattern.flags & flag)
            pattern = f"(?{flags}){pattern.pattern}" if flags else pattern.pattern
        if not isinstance(pattern, str):
            raise InputError(f"a regex must be a string, not {type(pattern).__name__}")
        self.pattern = self._definition = pattern
        parts = conditions(pattern, ("python",), whole=True)
        self._automaton = Automaton(parts)
        shortest = self._automaton.run("").distance
        if MAX_SHORTEST_BYTES < shortest < tree.IMPOSSIBLE:
            raise InputError(f"the regex's shortest match exceeds the limit of {MAX_SHORTEST_BYTES:,} characters")
        if self._automaton.completion("") is None:
            raise InputError("found no text that the regex matches")
        self._lark = self._as_lark(for_lexer(parts))
        self._spare = self._as_lark([(loosened(parts[0][0]), True)])
        check_lark(self._lark, "the regex")

    def start(self, setup: Setup) -> ConstraintState:
        return _RegexState(self._lark, self._spare, setup, self._automaton)

    def _as_lark(self, parts: Sequence[tree.Condition]) -> str:
        terminal = " & ".join(f"{'' if wanted else '~'}/{tree.write(part, tree.as_text)}/" for part, wanted in parts)
        # A lexeme is never empty, so the empty match is a rule of its own.
        return f"start: TEXT{'?' if self._automaton.run('').accepts else ''}\nTEXT: {terminal}\n"

    def _value(self, text: str, setup: Setup) -> str:
        if not self._automaton.run(text).accepts:
            raise UnspoolError(f"the output does not match the regex: {text[:200]!r}")
        return text


class _RegexState(TextState):
    """llguidance gives the mask, which may be too wide. The automaton says what matches, and plans the completion."""

    def __init__(self, lark: str, spare: str, setup: Setup, automaton: Automaton) -> None:
        super().__init__(lark, setup, spare=spare)
        self._automaton = automaton
        self._position = automaton.run("")
        self._unfinished = b""
        """The first bytes of a character."""

    def allowed(self) -> TokenSet:
        is_over = self.complete and not self._position.edges[0]
        return TokenSet.of((), self.vocabulary.size) if is_over else super().allowed()

    @property
    def complete(self) -> bool:
        return self._position.accepts and not self._unfinished and super().complete

    def completed_by(self, tokens: Sequence[int], setup: Setup) -> bool:
        if not super().completed_by(tokens, setup):
            return False
        text, tail, _ = split_unfinished(self._unfinished + self.vocabulary.join(tokens)[len(self.unwritten) :])
        return not tail and self._automaton.run(text, self._position).accepts

    def shortest_completion(self, setup: Setup, room: int, hint: Sequence[int]) -> list[int] | None:
        if self._position.distance > MAX_SHORTEST_BYTES:
            return None
        first = split_unfinished(self._unfinished)[2]
        if (rest := self._automaton.completion("", first=first, start=self._position)) is None:
            return None
        planned = self.tokenize_completion(rest.encode()[len(self._unfinished) :], room)
        # The search is for a tokenizer that lacks a character of the plan.
        return planned or super().shortest_completion(setup, room, hint)

    def _read(self, piece: bytes) -> None:
        text, self._unfinished, _ = split_unfinished(self._unfinished + piece)
        self._position = self._automaton.run(text, self._position)

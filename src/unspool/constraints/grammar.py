"""Context-free grammars, in Lark or GBNF."""

import codecs
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from unspool.constraints.files import read_text
from unspool.constraints.matcher import MAX_SHORTEST_BYTES, TextConstraint, TextState, check_lark, is_wide
from unspool.constraints.patterns.gbnf import read_gbnf
from unspool.constraints.patterns.lark import find_literals, read_options, read_outline, split_words
from unspool.constraints.patterns.lexemes import to_lark
from unspool.constraints.patterns.shortest import shortest_tails, shortest_texts
from unspool.constraints.protocol import OutOfWorkError, Setup
from unspool.errors import InputError

if TYPE_CHECKING:
    from unspool.constraints.schema.blocks import JsonBlocks

MAX_GRAMMAR_CHARACTERS = 1_000_000
_MAX_WORDS = 64
_MAX_TAILS = 192
_COMPLETIONS_KEPT = 4
_MAX_TAIL = 64


class Grammar(TextConstraint):
    """The output matches a grammar: Lark or GBNF text, or a `Path` to a file of it. `value` is the text."""

    def __init__(self, lark_or_gbnf: str | os.PathLike[str]) -> None:
        text = read_text(lark_or_gbnf, "grammar") if isinstance(lark_or_gbnf, os.PathLike) else lark_or_gbnf
        if not isinstance(text, str):
            raise InputError(f"a grammar must be Lark or GBNF text, not {type(text).__name__}")
        if len(text) > MAX_GRAMMAR_CHARACTERS:
            raise InputError(f"the grammar exceeds the limit of {MAX_GRAMMAR_CHARACTERS:,} characters")
        self.source = self._definition = text
        self._limited: dict[str, bool] = {}
        """The rules that have max_tokens=, and whether each matches wherever it is cut."""
        self._json_blocks: JsonBlocks | None = None
        text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
        if re.search(r"(?m)^[ \t]*(%llguidance\b|[?!]?start[ \t]*(\[.*\])?:(?!:=))", text):
            self._read_lark(text)
        elif "::=" in text:
            self._read_gbnf(text)
        else:
            advice = "; for a file, pass a Path" if re.fullmatch(r"[^\n#]*[./\\]\w+", text) else ""
            raise InputError(f"the grammar has neither a Lark rule 'start:' nor a GBNF rule 'root ::='{advice}")

    def start(self, setup: Setup) -> TextState:
        return _LimitedState(self, setup) if self._limited else _GrammarState(self, setup)

    def validate_blocks(self, tokens: Sequence[int], setup: Setup) -> None:
        """Raise an error if a %json block has an invalid value in these tokens, which match the grammar."""
        if self._json_blocks is not None:
            with suppress(OutOfWorkError):
                self._json_blocks.validate(tokens, setup)

    def _read_lark(self, text: str) -> None:
        self._lark = text
        words = list(split_words(text))
        self._limited = read_options(words)
        check_lark(text, "the grammar")
        root, texts = read_outline(words)
        self._shortest = texts.get(root)
        self._words = _search_words(shortest_tails(texts), find_literals(text))
        if any(word["block"] == "json" for word in words):
            from unspool.constraints.schema import blocks  # jsonschema is slow to import.

            self._json_blocks = blocks.JsonBlocks(text, words)

    def _read_gbnf(self, text: str) -> None:
        grammar = read_gbnf(text)
        texts = shortest_texts(grammar.root)
        self._shortest = texts.get(grammar.root)
        if self._shortest is None:
            raise InputError(f"the grammar matches no text within the limit of {MAX_SHORTEST_BYTES:,} characters")
        self._words = _search_words(shortest_tails(texts), grammar.literals)
        self._lark = to_lark(grammar.root, texts)
        check_lark(self._lark, "the grammar")

    def _admits(self, setup: Setup, tokens: list[int]) -> bool:
        # Where the work runs out, each token was still checked as it was taken, and so was the completion.
        with suppress(OutOfWorkError):
            if not self.start(setup).completed_by(tokens, setup):
                return False
        self.validate_blocks(tokens, setup)
        return True

    def _value(self, text: str, setup: Setup) -> str:
        return text


class _GrammarState(TextState):
    def __init__(self, grammar: Grammar, setup: Setup) -> None:
        super().__init__(grammar._lark, setup, grammar._words)
        self._shortest, self._limited = grammar._shortest, grammar._limited
        self._first: list[bytes] = []
        """The request's first completion. Copies share the list, since that completion is sought on a copy."""
        self._recent: tuple[bytes, ...] = ()
        self._unfinished: bytes | None = b""
        """The first bytes of a character, or None after bytes that are no UTF-8, which a negated terminal allows."""

    @property
    def complete(self) -> bool:
        return self._unfinished == b"" and super().complete

    def completed_by(self, tokens: Sequence[int], setup: Setup) -> bool:
        return super().completed_by(tokens, setup) and self._tail_after(self.vocabulary.join(tokens)) == b""

    def shortest_completion(self, setup: Setup, room: int, hint: Sequence[int]) -> list[int] | None:
        if self._unfinished is None:
            return None
        found = (
            self.tokenize_completion(self._shortest.encode(), room) if self._shortest and self._taken is None else None
        )
        if found is None and hint and not self.completed_by(hint, self.setup) and is_wide(self.allowed()):
            found = self._earlier_completion(room)
        if found := found or super().shortest_completion(setup, room, hint):
            text = self.vocabulary.join(found)
            self._first[:] = self._first or [text]
            self._recent = (*self._recent[1 - _COMPLETIONS_KEPT :], text)
        return found

    def _read(self, piece: bytes) -> None:
        self._unfinished = self._tail_after(piece)

    def _tail_after(self, more: bytes) -> bytes | None:
        if self._unfinished is None:
            return None
        data = self._unfinished + more
        try:
            return data[codecs.utf_8_decode(data, "strict", False)[1] :]
        except UnicodeDecodeError:
            return None

    def _earlier_completion(self, room: int) -> list[int] | None:
        """Masks do not show how free text ends. If the model breaks off a closing word, try earlier completions."""
        tails = {text[-size:] for text in (*self._first, *self._recent) for size in (*range(1, _MAX_TAIL), len(text))}
        for tail in sorted(tails, key=lambda tail: (len(tail), tail)):
            if (tokens := self.vocabulary.tokenize_within(tail, room)) and self.completed_by(tokens, self.setup):
                return tokens
        return None


class _LimitedState(_GrammarState):
    """For rules with max_tokens=. llguidance cuts such a rule off whether it matches or not, and it counts only the
    tokens that it takes, not those that it is asked about."""

    forces = False  # Text that llguidance has worked out ahead escapes the count.

    @property
    def complete(self) -> bool:
        if not super().complete:
            return False
        if all(self._limited.values()):
            return True
        # Where a cut may leave a rule unmatched, the text must also match without the limits.
        whole = [*self._history(), self.vocabulary.size]
        return self._ask(lambda _: self._lexer.start.validate_tokens(whole)) == len(whole)

    def shortest_completion(self, setup: Setup, room: int, hint: Sequence[int]) -> list[int] | None:
        found = super().shortest_completion(setup, room, hint)
        if found is None and self._taken is None:
            rules = " and ".join(map(repr, self._limited))
            raise InputError(f"found no text that matches the grammar within the max_tokens= of {rules}")
        return found

    def _passes(self, tokens: list[int]) -> bool:
        state = self.copy()
        for token in tokens:
            if token == self.vocabulary.size:
                return state.complete
            if not TextState._passes(state, [token]):
                return False
            state.advance(token)
        return True


def _search_words(tails: list[str], literals: list[str]) -> list[bytes]:
    """What a search tries whole, since masks do not show that free text ends at a word such as `</answer>`."""
    short = [literal for literal in dict.fromkeys(literals) if len(literal) < 200]
    return [word.encode(errors="ignore") for word in dict.fromkeys([*tails[:_MAX_TAILS], *short[:_MAX_WORDS]])]

"""Context-free grammars, in Lark or GBNF."""

import json
import os
import re
from contextlib import suppress

from unspool.constraints.files import read_text
from unspool.constraints.matcher import TextConstraint, check_lark
from unspool.errors import InputError

MAX_GRAMMAR_CHARACTERS = 1_000_000
_MAX_WORDS = 64


class Grammar(TextConstraint):
    """The output matches a grammar: Lark or GBNF text, or a `Path` to a file of it. `value` is the text."""

    def __init__(self, lark_or_gbnf: str | os.PathLike[str]) -> None:
        text = read_text(lark_or_gbnf, "grammar") if isinstance(lark_or_gbnf, os.PathLike) else lark_or_gbnf
        if not isinstance(text, str):
            raise InputError(f"a grammar must be Lark or GBNF text, not {type(text).__name__}")
        if len(text) > MAX_GRAMMAR_CHARACTERS:
            raise InputError(f"the grammar exceeds the limit of {MAX_GRAMMAR_CHARACTERS:,} characters")
        self.source = text
        self._lark = _to_lark(re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")))
        self._words = _words_of(self._lark)
        check_lark(self._lark, "the grammar")

    def __repr__(self) -> str:
        return f"Grammar({self.source!r})"

    def _value(self, text: str) -> str:
        return text


def _to_lark(text: str) -> str:
    if re.search(r"(?m)^[ \t]*(%llguidance\b|[?!]?start[ \t]*(\[.*\])?:(?!:=))", text):
        return text
    if "::=" not in text:
        raise InputError(
            "the grammar has neither a Lark rule 'start:' nor a GBNF rule 'root ::='; for a file, pass a Path"
        )
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        return gbnf_to_lark(text)
    except Exception as error:  # The converter raises plain Exception.
        raise InputError(f"the GBNF grammar cannot be read: {error}") from None


def _words_of(lark: str) -> list[bytes]:
    """Literal text in strings and regexes. Masks do not show that free text ends at a word such as `</answer>`."""
    words = []
    for quoted, pattern in re.findall(r'("(?:[^"\\\n]|\\.)*")|/((?:[^/\\\n]|\\.)+)/', lark):
        if quoted:
            with suppress(ValueError):
                words.append(json.loads(quoted))
        else:
            plain = re.sub(r"\[(?:[^\]\\]|\\.)*\]|\{[\d,]*\}|\(\?\w*:|\\[dDwWsS]", "|", pattern)
            for run in re.findall(r"(?:[^\\|()*+?.^$]|\\.)+", plain):
                words.append(re.sub(r"\\(.)", lambda escape: {"n": "\n", "t": "\t"}.get(escape[1], escape[1]), run))
    return [word.encode(errors="ignore") for word in dict.fromkeys(words) if len(word) < 200][:_MAX_WORDS]

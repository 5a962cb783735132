"""Looks over a Lark grammar for what llguidance cannot do here, and for its shortest texts.

llguidance remains the only judge of what the grammar means: a text found here is a guess, and is checked before use.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from unspool.constraints.matcher import MAX_SHORTEST_BYTES
from unspool.constraints.patterns.automaton import Automaton
from unspool.constraints.patterns.gbnf import Gbnf
from unspool.constraints.patterns.parse import conditions
from unspool.constraints.patterns.shortest import shortest_texts
from unspool.constraints.patterns.tree import Chain, Expression, Repeat, parts_of
from unspool.errors import InputError

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_REGEX = r"/(?:[^/\\\n]|\\.)++/"
_COMMENT = r"(?:\#|//).*"
_OPTIONS = rf"\[(?:{_STRING}|{_REGEX}|[^]\n])*+\]"
_WORD = re.compile(
    rf"""(?:\s|{_COMMENT}|%(?:import|ignore).*)*+
    (?:[?!]?(?P<rule>[\w-]++)(?:::_|\.-?\d+)*[\ \t]*(?P<options>{_OPTIONS})?[\ \t]*:(?!:)
    |(?P<name>[\w-]++)|(?P<text>{_STRING})i?|%(?P<block>json|regex|llguidance)\s*|(?P<token><[^>\s]+>)
    |(?P<regex>{_REGEX})[a-z]*|\{{(?P<count>[\d\s,]*)\}}|(?P<mark>\S)|(?P<end>\Z))""",
    re.VERBOSE,
)
_CHARACTER = r"\.|\\[dDsSwW]|\[(?:[^][\\]|\\.)++\]|\(\.\|\\n\)|\(\?s:\.\)"
_RUN = re.compile(rf"/(?:{_CHARACTER})(?:[*+]|\{{[01],\d*\}})/")
"""A regex that repeats one class of characters, and so matches wherever its text is cut."""
_MAX_REGEXES = 200
"""How many are searched for a match. The rest count as empty."""


def split_words(lark: str) -> Iterator[re.Match[str]]:
    """A block of JSON is one word, but that of %llguidance holds only settings, and is left out."""
    place = 0
    while word := _WORD.match(lark, place):
        if word["block"] != "llguidance":
            yield word
        if word["end"] is not None:
            return
        try:
            place = json.JSONDecoder().raw_decode(lark, word.end())[1] if word["block"] else word.end()
        except (ValueError, RecursionError):  # llguidance will refuse it, and say why.
            place = len(lark)


def read_options(words: Sequence[re.Match[str]]) -> dict[str, bool]:
    """Refuse what cannot be done. Give the rules that have max_tokens=, and whether each matches wherever it is cut."""
    limited: dict[str, bool] = {}
    for place, word in enumerate(words):
        if not word["options"]:
            continue
        rule, names = word["rule"], re.findall(r"[a-z_]+", re.sub(f"{_STRING}|{_REGEX}", "", word["options"]))
        if "stop" in names:
            raise InputError(f"the rule {rule!r} has stop=, which takes tokens back; use suffix= or lazy")
        if "temperature" in names:
            raise InputError(f"the rule {rule!r} has temperature=; remove it, and set the temperature of the request")
        if "max_tokens" in names:
            body, *after = words[place + 1 : place + 3]
            is_run = _RUN.fullmatch(body["regex"] or "") and all(each["rule"] or each["end"] == "" for each in after)
            is_plain = "lazy" not in names and "suffix" not in names and "%ignore" not in word.string
            limited[rule] = limited.get(rule, True) and bool(is_run) and is_plain
    return limited


def read_outline(words: Sequence[re.Match[str]]) -> tuple[Expression, dict[Expression, str]]:
    """The root and the shortest texts. There are none if the syntax is unknown here, such as a rule with parameters."""
    try:
        outline = _Outline(iter(words), "start")
    except (InputError, ValueError, RecursionError):
        return Chain(), {}
    texts, used = shortest_texts(outline.root), set(parts_of(outline.root))
    # llguidance would follow the forced text of a rule that never ends for as long as it could.
    for name, rule in outline.rules.items():
        if rule in used and rule not in texts:
            raise InputError(f"the rule {name!r} matches no text within the limit of {MAX_SHORTEST_BYTES:,} characters")
    return outline.root, texts


class _Outline(Gbnf):
    """Blocks of JSON, special tokens and imported terminals count as empty, and a regex as its shortest match."""

    _regexes = 0

    def _item(self, depth: int) -> Expression | None:
        word = self._word
        if word["name"]:
            return self.rules[word["name"]]
        if word["text"]:
            return self._literal(json.loads(word["text"]))
        if word["regex"]:
            return self._literal(self._match(word["regex"][1:-1]))
        if word["block"] or word["token"]:
            return Chain()
        if word["mark"] == "[":
            return Repeat(self._group(depth, "]"), 0, 1)
        return self._group(depth, ")") if word["mark"] == "(" else None

    def _match(self, pattern: str) -> str:
        self._regexes += 1
        with suppress(InputError):  # Rust's syntax is not quite Python's.
            if self._regexes <= _MAX_REGEXES:
                automaton = Automaton(conditions(pattern, whole=True))
                if automaton.run("").distance > MAX_SHORTEST_BYTES:
                    return "?" * (MAX_SHORTEST_BYTES + 1)
                return automaton.completion("") or ""
        return ""


def find_literals(lark: str) -> list[str]:
    """Literal text in all strings and regexes, those of options and blocks too."""
    literals = []
    for found in re.findall(f"{_STRING}|{_REGEX}", lark):
        if found.startswith('"'):
            with suppress(ValueError):
                literals.append(json.loads(found))
            continue
        plain = re.sub(r"\[(?:[^\]\\]|\\.)*\]|\{[\d,]*\}|\(\?\w*:|\\[dDwWsS]", "|", found[1:-1])
        for run in re.findall(r"(?:[^\\|()*+?.^$]|\\.)+", plain):
            literals.append(re.sub(r"\\(.)", lambda escape: {"n": "\n", "t": "\t"}.get(escape[1], escape[1]), run))
    return literals

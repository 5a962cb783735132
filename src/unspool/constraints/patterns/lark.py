"""Looks over a Lark grammar for what llguidance cannot do here, and for its shortest texts.

llguidance remains the only judge of what the grammar means: a text found here is a guess, and is checked before use.
"""

import json
import re
from contextlib import suppress

from unspool.constraints.matcher import MAX_SHORTEST_BYTES
from unspool.constraints.patterns.automaton import Automaton
from unspool.constraints.patterns.gbnf import Gbnf, Part
from unspool.constraints.patterns.parse import conditions
from unspool.constraints.patterns.shortest import Endings, endings_of, shortest_texts, users_of
from unspool.errors import InputError, warn

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_REGEX = r"/(?:[^/\\\n]|\\.)++/"
_COMMENT = r"(?:\#|//).*"
_OPTIONS = rf"\[(?:{_STRING}|{_REGEX}|[^]\n])*+\]"
_WORD = re.compile(
    rf"""(?:\s|{_COMMENT}|%(?:import|ignore).*)*+
    (?:[?!]?(?P<rule>[\w-]++)(?:::_|\.-?\d+)*[\ \t]*(?P<options>{_OPTIONS})?[\ \t]*:(?!:)
    |(?P<name>[\w-]++)|(?P<text>{_STRING})i?
    |(?P<regex>{_REGEX})[a-z]*|\{{(?P<count>[\d\s,]*)\}}|(?P<mark>\S)|(?P<end>\Z))""",
    re.VERBOSE,
)
_CHARACTER = r"\.|\\[dDsSwW]|\[(?:[^][\\]|\\.)++\]|\(\.\|\\n\)|\(\?s:\.\)"
_RUN = re.compile(rf"/(?:{_CHARACTER})(?:[*+]|\{{[01],\d*\}})/")
"""A regex that repeats one class of characters, and so matches wherever its text is cut."""
_MAX_REGEXES = 200
"""How many are searched for a match. The rest count as empty."""


def read_options(lark: str) -> dict[str, bool]:
    """Refuse what cannot be done. Give the rules that have max_tokens=, and whether each matches wherever it is cut."""
    limited: dict[str, bool] = {}
    words = list(_WORD.finditer(lark))
    for place, word in enumerate(words):
        if not word["options"]:
            continue
        rule, names = word["rule"], re.findall(r"[a-z_]+", re.sub(f"{_STRING}|{_REGEX}", "", word["options"]))
        if "stop" in names:
            raise InputError(f"the rule {rule!r} has stop=, which takes tokens back; use suffix= or lazy")
        if "temperature" in names:
            warn(f"the rule {rule!r} has temperature=, which is ignored; the request's temperature holds throughout")
        if "max_tokens" in names:
            body, *after = words[place + 1 : place + 3]
            is_run = _RUN.fullmatch(body["regex"] or "") and all(each["rule"] or each["end"] == "" for each in after)
            is_plain = "lazy" not in names and "suffix" not in names and "%ignore" not in lark
            limited[rule] = limited.get(rule, True) and bool(is_run) and is_plain
    return limited


def lark_endings(lark: str) -> Endings:
    """Empty for a grammar with syntax that the outline does not know, such as a rule with parameters."""
    try:
        outline = _Outline(lark)
    except (InputError, ValueError, RecursionError):
        return Endings()
    texts, used = shortest_texts(outline.root), users_of(outline.root)
    # llguidance would follow the forced text of a rule that never ends for as long as it could.
    for name, rule in outline.rules.items():
        if rule in used and rule not in texts:
            raise InputError(f"the rule {name!r} matches no text within the limit of {MAX_SHORTEST_BYTES:,} characters")
    return endings_of(outline.root, texts)


class _Outline(Gbnf):
    """The two notations combine their items in the same way. Blocks of JSON and imported terminals count as empty."""

    root_name, notation = "start", _WORD

    def __init__(self, lark: str) -> None:
        self._regexes = 0
        super().__init__(_without_blocks(lark))

    def _check_defined(self) -> None:
        """llguidance has done so."""

    def _item(self, depth: int) -> Part | None:
        word = self._word
        if word["name"]:
            return self._rule(word["name"])
        if word["text"]:
            return self._literal(json.loads(word["text"]))
        if word["regex"]:
            return self._literal(self._match(word["regex"][1:-1]))
        if word["mark"] == "(":
            return self._group(depth, ")")
        if word["mark"] == "[":
            return Part("repeat", [self._group(depth, "]")], low=0)
        return None

    def _match(self, pattern: str) -> str:
        self._regexes += 1
        with suppress(InputError):  # Rust's syntax is not quite Python's.
            if self._regexes <= _MAX_REGEXES:
                automaton = Automaton(conditions(pattern, whole=True))
                if automaton.run("").distance > MAX_SHORTEST_BYTES:
                    return "?" * (MAX_SHORTEST_BYTES + 1)
                return automaton.ending("") or ""
        return ""


def _without_blocks(lark: str) -> str:
    """Take out %llguidance, and put an empty string for each %json, %regex and special token."""
    pieces, done = [], 0
    for found in re.finditer(rf"{_STRING}|{_COMMENT}|{_REGEX}|%(json|regex|llguidance)\s*|(<[^>\s]+>)", lark):
        if found.start() >= done and found.lastindex:
            pieces += [lark[done : found.start()], "" if found[1] == "llguidance" else '""']
            done = json.JSONDecoder().raw_decode(lark, found.end())[1] if found[1] else found.end()
    return "".join([*pieces, lark[done:]])

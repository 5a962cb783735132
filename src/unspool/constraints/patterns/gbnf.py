"""Reads GBNF, llama.cpp's grammar notation, into a tree, which has a cycle wherever a rule is recursive."""

import re
from collections import defaultdict
from collections.abc import Iterator

from unspool.constraints.patterns import characters
from unspool.constraints.patterns.parse import MAX_PATTERN_DEPTH, MAX_REPEAT
from unspool.constraints.patterns.tree import Chain, Chars, Either, Expression, Repeat
from unspool.errors import InputError

MAX_PARTS = 100_000

_WORD = re.compile(
    r"""(?:\s|\#.*)*+(?:(?P<rule>[\w-]+)\s*::=|(?P<name>[\w-]+)|"(?P<text>(?:[^"\\]|\\.)*+)"
    |\[(?P<set>(?:[^]\\]|\\.)*+)\]|\{(?P<count>[\d\s,]*)\}|(?P<mark>\S)|(?P<end>\Z))""",
    re.VERBOSE,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|[\s\S]"
_COUNT = re.compile(r"(\d{1,9})(?:(,)(\d{0,9}))?")
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class Gbnf:
    """Lark combines its items in the same way, so its reader is a subclass that gives its own words."""

    def __init__(self, words: Iterator[re.Match[str]], root_name: str) -> None:
        self.literals: list[str] = []
        self.rules: dict[str, Expression] = defaultdict(Chain)
        """Each is a chain of one item, which is set once its definition is read. All uses of the rule share it."""
        self.root = self.rules[root_name]
        self._words, self._word, self._parts = words, next(words), 0
        while self._word["end"] is None:
            if (name := self._word["rule"]) is None:
                raise self._fault(f"{self._word[0].split()[-1][:40]!r} is not expected")
            if (rule := self.rules[name]).items:
                raise self._fault(f"the rule {name!r} is defined twice")
            self._next()
            rule.items = (self._alternatives(0),)

    def _alternatives(self, depth: int) -> Expression:
        if depth > MAX_PATTERN_DEPTH:
            raise self._fault(f"it exceeds the limit of {MAX_PATTERN_DEPTH} nested groups")
        options = [self._sequence(depth)]
        while self._word["mark"] == "|":
            self._next()
            options.append(self._sequence(depth))
        return options[0] if len(options) == 1 else Either(options)

    def _sequence(self, depth: int) -> Expression:
        items = []
        while (item := self._item(depth)) is not None:
            self._next()
            while self._word["mark"] in _COUNTS or self._word["count"] is not None:
                item = Repeat(item, *(_COUNTS.get(self._word["mark"]) or self._count()))
                self._next()
            items.append(item)
        return items[0] if len(items) == 1 else Chain(items)

    def _item(self, depth: int) -> Expression | None:
        word = self._word
        if word["name"]:
            return self.rules[word["name"]]
        if (text := word["text"]) is not None:
            return self._literal("".join(chr(self._code(spelt)) for spelt in re.findall(_CHARACTER, text)))
        if (members := word["set"]) is not None:
            pairs = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", members.removeprefix("^"))
            ranges = [(self._code(low), self._code(high or low)) for low, high in pairs]
            if any(low > high for low, high in ranges):
                raise self._fault(f"a range in [{members[:40]}] runs backwards")
            outside = characters.complement(ranges)
            return Chars(outside if members.startswith("^") else characters.complement(outside))
        if word["mark"] == ".":
            return Chars(characters.EVERY)
        return self._group(depth, ")") if word["mark"] == "(" else None

    def _literal(self, text: str) -> Expression:
        self._spend(len(text))
        self.literals.append(text)
        return Chain(Chars(((code, code),)) for code in map(ord, text))

    def _group(self, depth: int, closer: str) -> Expression:
        self._next()
        group = self._alternatives(depth + 1)
        if self._word["mark"] != closer:
            raise self._fault(f"{closer!r} is missing")
        return group

    def _count(self) -> tuple[int, int | None]:
        if found := _COUNT.fullmatch("".join(self._word["count"].split())):
            low = int(found[1])
            high = (int(found[3]) if found[3] else None) if found[2] else low
            if low <= (low if high is None else high) <= MAX_REPEAT:
                return low, high
        raise self._fault(f"a count must be {{n}}, {{n,}} or {{n,m}}, with n <= m <= {MAX_REPEAT:,}")

    def _code(self, spelt: str) -> int:
        if len(spelt) == 2 and spelt[1].isalnum() and spelt[1] not in "nrt":
            raise self._fault(f"GBNF has no escape {spelt}")
        code = int(spelt[2:], 16) if spelt[2:] else ord({"\\n": "\n", "\\r": "\r", "\\t": "\t"}.get(spelt, spelt[-1]))
        if code > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
            raise self._fault(f"{spelt!a} is not a character")
        return code

    def _next(self) -> None:
        self._spend(1)
        self._word = next(self._words)

    def _spend(self, parts: int) -> None:
        self._parts += parts
        if self._parts > MAX_PARTS:
            raise self._fault(f"it exceeds the limit of {MAX_PARTS:,} symbols and literal characters")

    def _fault(self, reason: str) -> InputError:
        line = self._word.string.count("\n", 0, self._word.end()) + 1
        return InputError(f"the GBNF grammar cannot be read at line {line}: {reason}")


def read_gbnf(text: str) -> Gbnf:
    grammar = Gbnf(_WORD.finditer(text), "root")
    for name, rule in grammar.rules.items():
        if not rule.items:
            raise InputError(f"the GBNF grammar cannot be read: the rule {name!r} is not defined")
    return grammar

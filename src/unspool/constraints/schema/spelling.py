"""The many ways in which JSON spells one string or number: as regexes for the lexer, and halfway through."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from unspool.constraints.patterns import characters, tree
from unspool.constraints.patterns.automaton import split_unfinished
from unspool.constraints.patterns.characters import Ranges

JSON_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in [*range(32), ord('"'), ord("\\")]}
"""The characters that must be escaped, in their usual spelling."""

_UNESCAPED = characters.complement((code, code) for code in JSON_ESCAPES)
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))
_WHOLE_CHARACTERS = re.compile(rb"(?:[^\\]++|\\ud[89ab]..\\u....|\\u(?!d[89ab])....|\\[^u])*+", re.IGNORECASE)
_HIGH, _LOW, _ASTRAL = 0xD800, 0xDC00, 0x10000
"""The first high surrogate, the first low one, and the first character that needs a pair of them."""


def to_text(value: Any) -> bytes:
    """A scalar in its usual spelling."""
    return (f'"{value.translate(JSON_ESCAPES)}"' if isinstance(value, str) else json.dumps(value)).encode()


def normalised(text: bytes) -> str:
    """One spelling for all those of a JSON value."""
    return json.dumps(json.loads(text), sort_keys=True)


class OpenString(NamedTuple):
    """A JSON string that has begun."""

    value: str
    """Its whole characters, decoded."""
    unfinished: bytes
    """The start of one more character or escape."""
    next_character: Ranges | None
    """What `unfinished` may become."""

    @staticmethod
    def read(begun: bytes) -> "OpenString":
        """`begun` is empty, or starts with the opening quote."""
        whole = _WHOLE_CHARACTERS.match(begun[1:])
        assert whole is not None
        written, tail, next_character = split_unfinished(whole[0])
        value = json.loads(f'"{written}"') if "\\" in written else written
        if escape := begun[1 + whole.end() :]:
            return OpenString(value, escape, _escape_may_become(escape))
        return OpenString(value, tail, next_character)

    def closed_by(self, rest: str) -> bytes | None:
        """The text that adds these characters and the closing quote, unless `unfinished` rules out the first."""
        spellings = [to_text(rest)[1:]]
        if rest and self.unfinished.startswith(b"\\"):
            units = rest[0].encode("utf-16-be").hex(" ", 2).split()
            spellings.append("".join(f"\\u{unit}" for unit in units).encode() + to_text(rest[1:])[1:])
        start = self.unfinished.lower()
        return next((text[len(start) :] for text in spellings if text.startswith(start)), None)

    def ending_as(self, word: str) -> bytes | None:
        """The text that makes this string `word`, if any does."""
        return self.closed_by(word[len(self.value) :]) if word.startswith(self.value) else None


def _escape_may_become(escape: bytes) -> Ranges:
    digits = escape.replace(b"\\", b"").replace(b"u", b"").decode()
    low, high = (int(digits[:4].ljust(4, filler), 16) for filler in "0f")
    if len(digits) > 4:
        first, last = (int(digits[4:].ljust(4, filler), 16) for filler in "0f")
        return ((_paired(low, max(first, _LOW)), _paired(low, min(last, _LOW + 0x3FF))),)
    ranges = [(low, high)]
    if low < _LOW and high >= _HIGH:
        ranges.append((_paired(max(low, _HIGH), _LOW), _paired(min(high, _LOW - 1), _LOW + 0x3FF)))
    return characters.intersect(characters.union(ranges), characters.EVERY)


def _paired(high: int, low: int) -> int:
    return _ASTRAL + (high - _HIGH << 10) + low - _LOW


@lru_cache(maxsize=4096)
def character_regex(ranges: Ranges) -> str:
    """Every spelling of these characters. With none missing, sets of strings can be intersected as they are written."""
    plain = characters.intersect(ranges, _UNESCAPED)
    letters = "".join(letter for each, letter in _SHORT_ESCAPES.items() if characters.holds(ranges, ord(each)))
    escapes = [tree.as_text(characters.of(letters))] if letters else []
    escapes.append("u" + _either(list(_code_units(ranges))))
    escaped = r"\\" + _either(escapes)
    return _either([tree.as_text(plain), escaped] if plain else [escaped])


def string_regex(word: str, *, every_escape: bool) -> str:
    """Without `every_escape`, the characters that writers never escape stand as they are, so they can be forced."""

    def spelt(character: str) -> str:
        is_bare = not every_escape and " " <= character <= "~" and character not in _SHORT_ESCAPES
        return (tree.as_text if is_bare else character_regex)(characters.of(character))

    return '"' + "".join(map(spelt, word)) + '"'


def whole_number_regex(low: int, high: int | None) -> str:
    """The decimal numerals from `low`, which is 0 or more, up to `high`."""
    longest = len(str(low if high is None else high))
    options = []
    for width in range(len(str(low)), longest + 1):
        first = max(low, 10 ** (width - 1) if width > 1 else 0)
        last = 10**width - 1 if high is None else min(high, 10**width - 1)
        options.append(_numerals(first, last, width, 10))
    if high is None:
        options.append(f"[1-9][0-9]{{{longest},}}")
    return _either(options)


def _code_units(ranges: Ranges) -> Iterator[str]:
    """Regexes for what follows \\u: four digits, or those of a surrogate pair."""
    for low, high in ranges:
        if low < _ASTRAL:
            yield _numerals(low, min(high, _ASTRAL - 1), 4, 16)
        if high >= _ASTRAL:
            for leads, trails in _split(max(low, _ASTRAL) - _ASTRAL, high - _ASTRAL, 0x400):
                lead = _numerals(_HIGH + leads[0], _HIGH + leads[1], 4, 16)
                yield lead + r"\\u" + _numerals(_LOW + trails[0], _LOW + trails[1], 4, 16)


def _numerals(low: int, high: int, width: int, base: int) -> str:
    """A regex for the numbers in a range, written with exactly `width` digits."""
    if width == 0:
        return ""
    options = []
    for (first, last), rest in _split(low, high, base ** (width - 1)):
        digits = "0123456789abcdef"[first : last + 1]
        options.append(tree.as_text(characters.of(digits + digits.upper())) + _numerals(*rest, width - 1, base))
    return _either(options)


def _split(low: int, high: int, unit: int) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """A range as at most three blocks, each a range of quotients by `unit` with a range of remainders."""
    (first, start), (last, end) = divmod(low, unit), divmod(high, unit)
    if first == last:
        yield (first, last), (start, end)
        return
    if start > 0:
        yield (first, first), (start, unit - 1)
        first += 1
    if end < unit - 1:
        yield (last, last), (0, end)
        last -= 1
    if first <= last:
        yield (first, last), (0, unit - 1)


def _either(options: list[str]) -> str:
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"

"""The many ways in which JSON spells one string or number, as regexes for the lexer."""

import json
from collections.abc import Iterator
from functools import lru_cache

from unspool.constraints.patterns import characters, tree
from unspool.constraints.patterns.characters import Ranges

JSON_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in [*range(32), ord('"'), ord("\\")]}
"""The characters that must be escaped, in their usual spelling."""

_UNESCAPED = characters.complement((code, code) for code in JSON_ESCAPES)
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))
HIGH, LOW, ASTRAL = 0xD800, 0xDC00, 0x10000
"""The first high surrogate, the first low one, and the first character that needs a pair of them."""


def normalised(text: bytes) -> str:
    """One spelling for all those of a JSON value."""
    return json.dumps(json.loads(text), sort_keys=True)


@lru_cache(maxsize=4096)
def character_regex(ranges: Ranges) -> str:
    """Every JSON spelling of these characters. As none is missing, the lexer can intersect and negate such regexes."""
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
        if low < ASTRAL:
            yield _numerals(low, min(high, ASTRAL - 1), 4, 16)
        if high >= ASTRAL:
            for leads, trails in _split(max(low, ASTRAL) - ASTRAL, high - ASTRAL, 0x400):
                lead = _numerals(HIGH + leads[0], HIGH + leads[1], 4, 16)
                yield lead + r"\\u" + _numerals(LOW + trails[0], LOW + trails[1], 4, 16)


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

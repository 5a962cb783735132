"""Between text and tokens."""

import re
from collections.abc import Iterable


def continues_character(byte: int) -> bool:
    return byte & 0xC0 == 0x80


def names_pattern(names: Iterable[str]) -> re.Pattern[str]:
    """Matches any of the names, the longest first. Its one group makes `split` keep them, at the odd places."""
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")

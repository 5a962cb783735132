"""Tokenizes a long chat in pieces and remembers them, since each turn of an agent repeats all the earlier ones."""

import re
import threading
from array import array
from collections.abc import Callable, Iterator

from cachetools import LRUCache, cached

_LEAST_CHARACTERS = 2000
_MOST_TOKENS = 2**21


class PieceCache:
    def __init__(self) -> None:
        cache = cached(LRUCache(_MOST_TOKENS, getsizeof=len), lock=threading.Lock())
        self._remembered = cache(lambda encode, text, salt: array("i", encode(text)))

    def tokens(self, encode: Callable[[str], list[int]], text: str, salt: str | None) -> list[int]:
        """The salt is part of the key, or else the time taken would show what other clients have sent."""
        if not _LEAST_CHARACTERS <= len(text) <= _MOST_TOKENS // 4:
            return encode(text)
        return self._remembered(encode, text, salt).tolist()


def overlapping_pieces(text: str, markers: re.Pattern[str]) -> Iterator[tuple[str, str | None]]:
    """Each piece with the marker that ends it and also starts the next. The last piece has none.

    No token spans a marker, and a marker that strips white space sees both of its sides, one in each piece.
    """
    start = 0
    while marker := markers.search(text, start + _LEAST_CHARACTERS):
        yield text[start : marker.end()], marker[0]
        start = marker.start()
    yield text[start:], None

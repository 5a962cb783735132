"""Earlier responses, kept in memory for requests that refer to them."""

import threading
from collections import OrderedDict
from typing import Any

from pydantic_core import from_json, to_json

_BYTES_AN_ENTRY = 256
"""What Python spends on the key and the table, so that tiny entries are bounded too."""


class Store:
    """Holds values as JSON text, whose size is known, and drops those that were used longest ago."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._lock = threading.Lock()
        self.used_bytes = 0

    def put(self, key: str, value: Any) -> None:
        """Keep a value under a new key, unless it alone is over the bound."""
        entry = to_json(value)
        if _size(entry) > self._most_bytes:
            return
        with self._lock:
            self._entries[key] = entry
            self.used_bytes += _size(entry)
            while self.used_bytes > self._most_bytes:
                self.used_bytes -= _size(self._entries.popitem(last=False)[1])

    def get(self, key: str) -> Any:
        """A copy of the value, or None."""
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(key)
        return from_json(entry, cache_strings=False)


def _size(entry: bytes) -> int:
    return len(entry) + _BYTES_AN_ENTRY

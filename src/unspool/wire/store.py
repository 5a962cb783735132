"""The conversations that are kept for `previous_response_id`."""

import hashlib
import threading
from collections.abc import Sequence

from cachetools import LRUCache
from pydantic_core import from_json, to_json

from unspool.wire.items import Json

_KEY_BYTES = 24
_START = bytes(_KEY_BYTES)
_BYTES_AN_ENTRY = 256
"""What Python spends on the key and the table, so that tiny entries are bounded too."""


class ResponseStore:
    """Drops what was used least recently. A conversation is found only under the salt with which it was stored.

    An entry is the key of the item before, and then one item as JSON text, whose size is known. Its own key is a hash
    of both. So conversations share the items that they begin with, whether a client refers to them or sends them again.
    """

    def __init__(self, most_bytes: int) -> None:
        self.entries: LRUCache[bytes, bytes] = LRUCache(most_bytes, _size)
        self._lock = threading.Lock()

    def put(self, response_id: str, salt: str | None, items: Sequence[Json]) -> None:
        key, entries = _START, {}
        for item in items:
            entry = key + to_json(item)
            key = _key(salt, entry, "item")
            entries[key] = entry
        entries[_key(salt, response_id.encode(), "response")] = key
        if sum(map(_size, entries.values())) <= self.entries.maxsize:  # A larger one would only evict all others.
            with self._lock:
                self.entries.update(entries)

    def get(self, response_id: str, salt: str | None) -> list[Json] | None:
        """A copy of the items, unless any of them is gone."""
        key, entries = _key(salt, response_id.encode(), "response"), []
        with self._lock:
            while key != _START:
                if (entry := self.entries.get(key)) is None:
                    return None
                key = entry[:_KEY_BYTES]
                entries.append(entry)
        return [from_json(entry[_KEY_BYTES:], cache_strings=False) for entry in entries[:0:-1]]


def _key(salt: str | None, content: bytes, kind: str) -> bytes:
    """The kind keeps a made-up id from finding an item."""
    return hashlib.sha256(to_json([salt, kind]) + content).digest()[:_KEY_BYTES]


def _size(entry: bytes) -> int:
    return len(entry) + _BYTES_AN_ENTRY

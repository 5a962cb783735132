"""What requests are read against: the engine, the settings of whoever serves it, and earlier responses."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache
from pydantic_core import from_json, to_json

from unspool.wire.limits import Limits

if TYPE_CHECKING:
    from unspool import Engine

_BYTES_AN_ENTRY = 256
"""What Python spends on the key and the table, so that tiny entries are bounded too."""


class ResponseStore:
    """Holds values as JSON text, whose size is known, and drops the least recently used."""

    def __init__(self, most_bytes: int) -> None:
        self.entries: LRUCache[str, bytes] = LRUCache(most_bytes, lambda entry: len(entry) + _BYTES_AN_ENTRY)
        self._lock = threading.Lock()

    def put(self, key: str, value: Any) -> None:
        entry = to_json(value)
        with self._lock, suppress(ValueError):  # The cache refuses an entry that alone is over its bound.
            self.entries[key] = entry

    def get(self, key: str) -> Any:
        """A copy of the value, or None."""
        with self._lock:
            entry = self.entries.get(key)
        return entry and from_json(entry, cache_strings=False)


@dataclass
class Host:
    engine: "Engine"
    model: str
    """The name that answers give."""
    limits: Limits = field(default_factory=Limits)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The library's options, for requests that leave them out."""
    closed_as_length: bool = True

    def __post_init__(self) -> None:
        self.store = ResponseStore(self.limits.stored_bytes)

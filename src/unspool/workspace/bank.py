"""One sequence's keys and values, in pages that its forks share."""

from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

PAGE = 32
Floats = NDArray[np.float32]


class Pages:
    """Makes the pages of all banks, and counts those that some bank still holds."""

    def __init__(self, width: int) -> None:
        self._page_bytes = 2 * PAGE * width * 4
        self._live: WeakValueDictionary[int, Floats] = WeakValueDictionary()

    def new(self, entries: Floats) -> Floats:
        page = entries.copy()
        self._live[id(page)] = page
        return page

    def used_bytes(self) -> int:
        return len(self._live) * self._page_bytes

    def bytes_needed(self, length: int, shared: int) -> int:
        return max(0, -(-length // PAGE) - shared // PAGE) * self._page_bytes


@dataclass
class Bank:
    """A page is never written again, since a fork may share it. A longer one takes its place."""

    source: Pages
    pages: list[Floats] = field(default_factory=list)
    length: int = 0

    def extend(self, entries: Floats) -> None:
        """Append entries [count, 2 * width]: keys, then values."""
        full, rest = divmod(self.length, PAGE)
        self.length += len(entries)
        if rest:
            entries = np.concatenate([self.pages[full][:rest], entries])
        self.pages[full:] = [self.source.new(entries[at : at + PAGE]) for at in range(0, len(entries), PAGE)]

    def read(self, length: int) -> tuple[Floats, Floats]:
        """The first `length` keys and values, both [length, width]."""
        entries = np.concatenate(self.pages[: -(-length // PAGE)])
        width = entries.shape[1] // 2
        return entries[:length, :width], entries[:length, width:]

    def fork(self, length: int) -> "Bank":
        return Bank(self.source, self.pages[: -(-length // PAGE)], length)

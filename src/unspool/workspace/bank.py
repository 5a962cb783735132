"""One sequence's keys and values, in pages that its forks share."""

from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

PAGE = 32
Floats = NDArray[np.float32]


class _Page:
    def __init__(self, width: int) -> None:
        self.entries = np.empty((PAGE, 2 * width), np.float32)
        self.filled = 0


class Pages:
    """Makes the pages of all banks, and counts those that some bank still holds."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._page_bytes = 2 * PAGE * width * 4
        self._live: WeakSet[_Page] = WeakSet()

    def take(self) -> _Page:
        page = _Page(self.width)
        self._live.add(page)
        return page

    def used_bytes(self) -> int:
        return len(self._live) * self._page_bytes

    def bytes_needed(self, length: int, shared: int) -> int:
        return max(0, -(-length // PAGE) - shared // PAGE) * self._page_bytes


class Bank:
    def __init__(self, source: Pages) -> None:
        self._source = source
        self._pages: list[_Page] = []
        self.length = 0

    def extend(self, entries: Floats) -> None:
        """Append entries [count, 2 * width]: keys, then values."""
        done = 0
        while done < len(entries):
            offset = self.length % PAGE
            count = min(PAGE - offset, len(entries) - done)
            page = self._writable_page(offset)
            page.filled = offset + count
            page.entries[offset : page.filled] = entries[done : done + count]
            self.length += count
            done += count

    def _writable_page(self, offset: int) -> _Page:
        if not offset:
            self._pages.append(self._source.take())
        elif (shared := self._pages[-1]).filled > offset:  # Another fork has written past our end.
            own = self._pages[-1] = self._source.take()
            own.entries[:offset] = shared.entries[:offset]
        return self._pages[-1]

    def read(self, length: int) -> tuple[Floats, Floats]:
        """The first `length` keys and values, both [length, width]."""
        entries = np.concatenate([page.entries for page in self._pages[: -(-length // PAGE)]])
        return entries[:length, : self._source.width], entries[:length, self._source.width :]

    def fork(self, length: int) -> "Bank":
        child = Bank(self._source)
        child._pages, child.length = self._pages[: -(-length // PAGE)], length
        return child

    def close(self) -> None:
        self._pages, self.length = [], 0

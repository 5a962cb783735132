"""One sequence's keys and values, in pages that its forks share."""

import numpy as np
from numpy.typing import NDArray

PAGE = 32
Floats = NDArray[np.float32]


class _Page:
    __slots__ = ("keys", "users", "values")

    def __init__(self, width: int) -> None:
        self.keys = np.empty((PAGE, width), np.float32)
        self.values = np.empty((width, PAGE), np.float32)  # Transposed, so that a read sums along rows.
        self.users = 1


class Pages:
    """Makes the pages of all banks and counts them."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._page_bytes = 2 * PAGE * width * 4
        self._count = 0

    def take(self) -> _Page:
        self._count += 1
        return _Page(self.width)

    def release(self, page: _Page) -> None:
        page.users -= 1
        if not page.users:
            self._count -= 1

    def used_bytes(self) -> int:
        return self._count * self._page_bytes

    def bytes_needed(self, length: int, shared: int) -> int:
        return max(0, -(-length // PAGE) - shared // PAGE) * self._page_bytes


class Bank:
    def __init__(self, source: Pages) -> None:
        self._source = source
        self._pages: list[_Page] = []
        self.length = 0

    def extend(self, entries: Floats) -> None:
        """Append entries [count, 2 * width]: keys, then values."""
        width = self._source.width
        while len(entries):
            offset = self.length % PAGE
            piece, entries = entries[: PAGE - offset], entries[PAGE - offset :]
            page = self._writable_page(offset)
            page.keys[offset : offset + len(piece)] = piece[:, :width]
            page.values[:, offset : offset + len(piece)] = piece[:, width:].T
            self.length += len(piece)

    def _writable_page(self, offset: int) -> _Page:
        if not offset:
            self._pages.append(self._source.take())
        elif (shared := self._pages[-1]).users > 1:
            own = self._pages[-1] = self._source.take()
            own.keys[:offset], own.values[:, :offset] = shared.keys[:offset], shared.values[:, :offset]
            self._source.release(shared)
        return self._pages[-1]

    def read(self, length: int) -> tuple[Floats, Floats]:
        """The first `length` keys [length, width] and values [width, length]."""
        pages = self._pages[: -(-length // PAGE)]
        keys = np.concatenate([page.keys for page in pages])
        values = np.concatenate([page.values for page in pages], axis=1)
        return keys[:length], values[:, :length]

    def fork(self, length: int) -> "Bank":
        child = Bank(self._source)
        child._pages, child.length = self._pages[: -(-length // PAGE)], length
        for page in child._pages:
            page.users += 1
        return child

    def close(self) -> None:
        while self._pages:
            self._source.release(self._pages.pop())
        self.length = 0

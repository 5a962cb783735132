"""States as files: one for each part, named by a hash of the tokens up to the part's end.

States that begin alike thus share files, and no index is needed: a state is there if all its files are. A file lies in
a subfolder named by the hash of the whole blocks before its end, so a search lists one small folder for each block.
"""

import hashlib
from array import array
from contextlib import suppress
from functools import cache

import numpy as np

from unspool.backends.state_codec import StateCodec, StatePart, Transfer
from unspool.engine.disk.folder import CacheFolder, footprint

VERSION = 1
"""Raise it whenever a file would get other bytes. It is part of every name, so old files just age out."""


class TooLargeError(Exception):
    """A state would not fit even into an empty folder."""


class _Names:
    """The names of the files for any beginning of one run of tokens."""

    def __init__(self, codec: StateCodec, context_key: bytes, tokens: list[int]) -> None:
        self._block, self._tokens = codec.block, tokens
        self.subfolders = [_hash(ascii((VERSION, codec.identity, context_key)), [])]
        """For each block, the hash of all before it."""
        for end in range(self._block, len(tokens), self._block):
            self.subfolders.append(self.prefix(end))

    def prefix(self, end: int) -> str:
        """The hash of the first `end` tokens."""
        block = (end - 1) // self._block
        return _hash(self.subfolders[block], self._tokens[block * self._block : end])

    def file(self, part: StatePart) -> str:
        return f"{self.subfolders[(part.end - 1) // self._block]}/{self.prefix(part.end)}-{part.group}-{part.start}"


class StateStore:
    """Its methods wait for the disk, so the loop's thread calls none of them."""

    def __init__(self, codec: StateCodec, folder: CacheFolder) -> None:
        self._codec, self._folder = codec, folder

    def longest(self, context_key: bytes, tokens: list[int], least: int) -> int:
        """The length of the longest saved beginning of the tokens, or 0 if none has `least`."""
        self._folder.make_private()
        names, block = _Names(self._codec, context_key, tokens), self._codec.block
        listing = cache(self._folder.listing)

        @cache
        def exists(part: StatePart) -> bool:
            subfolder, _, name = names.file(part).partition("/")
            return name in listing(subfolder)

        for index in reversed(range((least - 1) // block, len(names.subfolders))):
            prefixes = {name.partition("-")[0] for name in listing(names.subfolders[index])}
            if not prefixes:
                continue
            for length in reversed(range(max(least, index * block + 1), min(len(tokens), (index + 1) * block) + 1)):
                parts = self._codec.parts(length) if names.prefix(length) in prefixes else []
                if parts and all(map(exists, reversed(parts))):
                    return length
        return 0

    def read(self, context_key: bytes, tokens: list[int], transfer: Transfer) -> bool:
        """Fill a transfer. Return whether all parts were there and sound, and it is still open."""
        parts = self._codec.parts(len(tokens))
        files = list(map(_Names(self._codec, context_key, tokens).file, parts))
        with suppress(OSError):  # A read-only folder still serves.
            self._folder.touch(files)
        is_whole = True
        for index, (file, part) in enumerate(zip(files, parts, strict=True)):
            data = self._folder.read(file, part.size)
            if data is None:
                is_whole = False  # The rest is still read, so that all damage is found at once and written anew.
            elif not transfer.restore(index, data):
                return False
        return is_whole

    def write(self, context_key: bytes, tokens: list[int], transfer: Transfer) -> None:
        """Write the parts that are missing, for as long as the transfer is open."""
        parts = self._codec.parts(len(tokens))
        files = list(map(_Names(self._codec, context_key, tokens).file, parts))
        if (size := footprint(files, (part.size for part in parts))) > self._folder.most_bytes:
            raise TooLargeError(
                f"{len(tokens):,} tokens take {size:,} bytes, but cache_dir_bytes is {self._folder.most_bytes:,}"
            )
        with self._folder.locked():
            missing = [index for index, exists in enumerate(self._folder.touch(files)) if not exists]
            size = footprint((files[index] for index in missing), (parts[index].size for index in missing))
            self._folder.reserve(size, spared=set(files))
            for index in missing:
                data = np.empty(parts[index].size, np.uint8)
                if not transfer.save(index, data):
                    break
                self._folder.write(files[index], data)
            self._folder.touch(files)  # A later part is useless without the earlier ones, so it must be evicted first.


def _hash(before: str, tokens: list[int]) -> str:
    return hashlib.blake2b(before.encode() + array("i", tokens).tobytes(), digest_size=16).hexdigest()

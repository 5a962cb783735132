"""A private folder of checksummed files, bounded in bytes, which several processes may share.

A file is its data, then a digest of its name and of that data. Files are replaced whole and never changed, so readers
need no lock. There is no fsync: after a power cut, the digest finds what did not reach the disk.
"""

import errno
import hashlib
import os
import re
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from unspool import _native
from unspool.errors import InputError

Bytes = NDArray[np.uint8]

_DIGEST_BYTES = 16
_DISK_BLOCK = 4096
"""Files are counted in whole blocks of this size, and a subfolder as one."""
_FILL_AFTER_EVICTION = 0.9
"""Eviction must look at every file, so it makes room for many writes at once."""
_LOCK_SECONDS = 20
_SUBFOLDER = re.compile(r"[0-9a-f]{32}")
_LEDGER, _LOCK, _PARTIAL = "size", "lock", "partial"


def footprint(names: Iterable[str], sizes: Iterable[int]) -> int:
    """The most that files with so much data add to the folder."""
    subfolders = {name.partition("/")[0] for name in names}
    return sum(_whole_blocks(size + _DIGEST_BYTES) for size in sizes) + _DISK_BLOCK * len(subfolders)


class CacheFolder:
    """A file's name is `subfolder/file`, where the subfolder has 32 hexadecimal digits."""

    def __init__(self, cache_dir: str | os.PathLike[str], most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self._has_counted = False
        self._lock_seconds = _LOCK_SECONDS
        try:
            # A folder of its own keeps the user's other files out of reach of eviction.
            self.path = Path(cache_dir).expanduser().resolve() / "prefixes"
            self.make_private()
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"cannot use {os.fspath(cache_dir)!r} as cache_dir: {error}") from error

    def make_private(self) -> None:
        """Create the folder, or check it. That is done before each use, since anyone may recreate a deleted one."""
        for folder in self.path.parent, self.path:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if not hasattr(os, "geteuid"):  # Windows has neither these owners nor these modes.
                continue
            status = folder.stat()
            if status.st_uid != os.geteuid():
                raise PermissionError(f"{folder} belongs to another user")
            if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                raise PermissionError(f"other users can write to {folder}; `chmod go-w` stops that")
            if folder == self.path and stat.S_IMODE(status.st_mode) & 0o077:
                folder.chmod(0o700)

    def listing(self, subfolder: str) -> set[str]:
        try:
            return set(os.listdir(self.path / subfolder))
        except (FileNotFoundError, NotADirectoryError):
            return set()

    def read(self, name: str, size: int) -> Bytes | None:
        """The file's data, or None if it cannot be read or is damaged. A damaged file is deleted."""
        data = np.empty(size, np.uint8)
        try:
            with open(self.path / name, "rb") as file:
                # One byte more shows a file that is too long.
                if file.readinto(data.data) == size and file.read(_DIGEST_BYTES + 1) == _digest(name, data):
                    return data
        except OSError as error:
            if error.errno != errno.EIO:  # Other errors, such as too many open files, say nothing about this file.
                return None
        with suppress(OSError):
            (self.path / name).unlink()
        return None

    def touch(self, names: list[str]) -> list[bool]:
        """Mark files as just used, so that the last of them is evicted first. Return which of them exist."""
        now, found = time.time_ns(), []
        for index, name in enumerate(names):
            when = now - 1000 * index
            try:
                os.utime(self.path / name, ns=(when, when))
                found.append(True)
            except FileNotFoundError:
                found.append(False)
        return found

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Only the holder may `reserve` and `write`. The lock ends with its process, however that ends."""
        self.make_private()
        # A suspended process may hold the lock for good, so after one timeout the later writes do not wait.
        seconds, self._lock_seconds = self._lock_seconds, 0
        with FileLock(self.path / _LOCK, timeout=seconds, mode=0o600):
            self._lock_seconds = _LOCK_SECONDS
            yield

    def reserve(self, size: int, spared: set[str]) -> None:
        """Make room for so many more bytes, at the expense of any files but those named.

        They enter the ledger before they are written, so a killed process leaves it too high, never too low.
        """
        ledger = self.read(_LEDGER, 8) if self._has_counted else None
        used = None if ledger is None else int.from_bytes(ledger.tobytes(), "little")
        if used is None or used + size > self._bound(used):
            used = self._evict(size, spared)
            self._has_counted = True
        self.write(_LEDGER, np.frombuffer((used + size).to_bytes(8, "little"), np.uint8))

    def write(self, name: str, data: Bytes) -> None:
        partial, path = self.path / _PARTIAL, self.path / name
        try:
            with open(partial, "wb", opener=lambda file, flags: os.open(file, flags, 0o600)) as file:
                file.write(data.data)
                file.write(_digest(name, data))
            path.parent.mkdir(0o700, exist_ok=True)
            partial.replace(path)
        except OSError:
            with suppress(OSError):
                partial.unlink()
            raise

    def _bound(self, used: int) -> int:
        """A cache that filled the disk would harm its user, and could never replace its oldest files."""
        return min(self.most_bytes, (used + shutil.disk_usage(self.path).free) // 2)

    def _evict(self, size: int, spared: set[str]) -> int:
        """Count the files, and delete the least recently used if `size` more would not fit. Return the bytes left."""
        subfolders = {name: self.listing(name) for name in os.listdir(self.path) if _SUBFOLDER.fullmatch(name)}
        files = []
        for subfolder, names in subfolders.items():
            for name in names:
                with suppress(FileNotFoundError):  # A reader may have found it damaged.
                    status = os.stat(self.path / subfolder / name)
                    files.append((status.st_mtime_ns, subfolder, name, _whole_blocks(status.st_size)))
        used = sum(taken for *_, taken in files) + _DISK_BLOCK * sum(map(bool, subfolders.values()))

        bound = self._bound(used)
        goal = used if used + size <= bound else bound * _FILL_AFTER_EVICTION - size
        for _, subfolder, name, taken in sorted(files):
            if used > goal and f"{subfolder}/{name}" not in spared:
                (self.path / subfolder / name).unlink(missing_ok=True)
                subfolders[subfolder].remove(name)
                used -= taken if subfolders[subfolder] else taken + _DISK_BLOCK
        for subfolder, names in subfolders.items():
            if not names:
                with suppress(OSError):
                    (self.path / subfolder).rmdir()
        return used


def _digest(name: str, data: Bytes) -> bytes:
    """A cryptographic hash of all the data would be several times slower than reading it."""
    return hashlib.blake2b(f"{name} {_native.checksum(data)}".encode(), digest_size=_DIGEST_BYTES).digest()


def _whole_blocks(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK

"""Keep packed weights on disk, and map them into memory.

A file is the tensors, then a JSON index, then three 64-bit numbers: the index's length, the format's version and a
checksum of all that comes before it.
"""

import contextlib
import hashlib
import json
import mmap
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unspool import _native
from unspool.backends.native.model import Model
from unspool.backends.native.sources import Source
from unspool.checkpoint import Checkpoint, cache_folder
from unspool.errors import InputError

VERSION = 5
"""Raise it whenever the same checkpoint would pack to other bytes."""

_TRAILER = 24
_HUGE_PAGE = 2**21
_ABANDONED_SECONDS = 3600

Tensors = dict[str, tuple[int, int, str]]
Pieces = Iterable[tuple[str, str, NDArray[np.uint8]]]


class Packed(NamedTuple):
    data: NDArray[np.uint8]
    tensors: Tensors
    """Each one's offset, size and format."""


def packed_weights(checkpoint: Checkpoint, source: Source, model: Model, precision: str, threads: int) -> Packed:
    """Open the cached file, or make it if it is missing, stale or damaged."""
    folder, stamp = str(checkpoint.path.resolve()), source.stamp()
    origin = {"source": folder, "fingerprint": _digest(stamp, model, precision)}
    path = cache_folder() / "packed" / f"{_digest(folder)}-{precision}.v{VERSION}"
    if packed := _open(path, origin["fingerprint"]):
        return packed

    from unspool.backends.native.packing import packer

    def unless_changed(pieces: Pieces) -> Pieces:
        """A checkpoint that is saved again meanwhile would give some old tensors and some new ones."""
        yield from pieces
        if source.stamp() != stamp:
            raise InputError(f"the weights in {source.name} changed while they were being read; load them again")

    def build(keep: Callable[[Pieces], Packed], keep_for_now: Callable[[Pieces], Packed]) -> Packed:
        with packer.Packer(checkpoint.name, source, model, threads) as packing:
            if packing.needs_calibration(precision):
                packing.calibrate(precision, *keep_for_now(packing.pack(packing.first_precision(precision))))
            return keep(unless_changed(packing.pack(precision)))

    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        _prune(path.parent)
        return build(partial(_save, path, origin), partial(_in_unnamed_file, path.parent))
    # The cache is read-only or full, which only costs time and private memory.
    return build(_in_memory, _in_memory)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def _map(file: IO[bytes]) -> NDArray[np.uint8]:
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def _read_index(file: IO[bytes]) -> Any:
    size = file.seek(-_TRAILER, os.SEEK_END)
    length = int.from_bytes(file.read(8), "little")
    if length > min(size, 2**24):
        raise ValueError("not a file of packed weights")
    file.seek(size - length)
    return json.loads(file.read(length))


def _open(path: Path, fingerprint: str) -> Packed | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
        index = _read_index(file)
        if index["fingerprint"] == fingerprint:
            data = _map(file)
            # The checksum also brings the pages in, which the first step would otherwise do.
            if data[-16:].tobytes() == _number(VERSION) + _number(_native.checksum(data[:-8])):
                return Packed(data, {name: tuple(entry) for name, entry in index["tensors"].items()})
    return None


def _number(value: int) -> bytes:
    return value.to_bytes(8, "little")


def _note(tensors: Tensors, name: str, format: str, offset: int, size: int) -> None:
    start = tensors[name][0] if name in tensors else offset
    tensors[name] = (start, offset + size - start, format)


def _write(file: IO[bytes], pieces: Pieces) -> Tensors:
    tensors: Tensors = {}
    pending = bytearray()
    for name, format, piece in pieces:
        _note(tensors, name, format, file.tell() + len(pending), len(piece))
        pending += piece.data
        # Whole, aligned huge pages let the operating system cache the file in pages of that size.
        if whole := len(pending) // _HUGE_PAGE * _HUGE_PAGE:
            file.write(memoryview(pending)[:whole])
            del pending[:whole]
    file.write(pending)
    file.flush()
    return tensors


def _in_unnamed_file(folder: Path, pieces: Pieces) -> Packed:
    with tempfile.TemporaryFile(dir=folder) as file:
        tensors = _write(file, pieces)
        return Packed(_map(file), tensors)


def _save(path: Path, origin: dict[str, str], pieces: Pieces) -> Packed:
    temporary = path.with_name(f"{os.urandom(8).hex()}.partial")
    try:
        with temporary.open("x+b") as file:
            _lock(file)
            index = json.dumps({**origin, "tensors": _write(file, pieces)}).encode()
            file.write(index + _number(len(index)) + _number(VERSION))
            file.flush()
            # No fsync: after a crash, the checksum finds what did not reach the disk.
            file.write(_number(_native.checksum(_map(file))))
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    if packed := _open(path, origin["fingerprint"]):
        return packed
    raise OSError(f"{path} changed as soon as it was written")


def _in_memory(pieces: Pieces) -> Packed:
    tensors: Tensors = {}
    kept, size = [], 0
    for name, format, piece in pieces:
        _note(tensors, name, format, size, len(piece))
        kept.append(piece)
        size += len(piece)
    data = np.frombuffer(mmap.mmap(-1, size), np.uint8)
    while kept:  # From the end, freeing each piece, so that the weights are never held twice.
        piece = kept.pop()
        size -= len(piece)
        data[size : size + len(piece)] = piece
    return Packed(data, tensors)


def _lock(file: IO[bytes]) -> bool:
    """Try to lock a file until it is closed or its process ends. Some systems and network folders have no locks."""
    with contextlib.suppress(ImportError, OSError):
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _prune(folder: Path) -> None:
    """Delete what a killed process left, files of earlier versions, and those of checkpoints that are gone."""
    for path in folder.iterdir():
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if _useless(path):
                path.unlink()


def _useless(path: Path) -> bool:
    with path.open("rb") as file:
        if path.suffix == ".partial":
            stat = path.stat()
            # A writer takes its lock before it writes, so an empty file may be one that is about to be locked.
            return time.time() - stat.st_mtime > _ABANDONED_SECONDS or (stat.st_size > 0 and _lock(file))
        source = Path(_read_index(file)["source"])
    return int(path.suffix.removeprefix(".v")) < VERSION or not source.exists()

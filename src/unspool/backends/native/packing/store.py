"""Keep packed weights on disk, and map them into memory.

A file is the tensors, then a JSON index, then three 64-bit numbers: the index's length, the format's version and a
checksum of all that comes before it.
"""

import contextlib
import errno
import hashlib
import json
import mmap
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from unspool import _native
from unspool.backends.native.model import Encoder, Model, PredictionHead
from unspool.backends.native.sources import Source
from unspool.checkpoint import Checkpoint, cache_folder
from unspool.checkpoint.tensors import Bytes, Floats
from unspool.errors import warn
from unspool.files import replacing, try_lock

VERSION = 7
"""Raise it whenever the same checkpoint would pack to other bytes."""
CACHE = "cache"
"""The name of an empty tensor whose format is that of the keys and values."""

_TRAILER = 24
_HUGE_PAGE = 2**21
_ABANDONED_SECONDS = 3600
_FILE_NAME = re.compile(r"[0-9a-f]+-(\w+)\.v\d+")
_UNREADABLE = (OSError, ValueError, LookupError, TypeError)

Tensors = dict[str, tuple[int, int, str]]
Piece = tuple[str, str, Bytes]
"""A tensor's name and format, and some of its bytes. A tensor's pieces are consecutive."""
Keep = Callable[[Iterable[Piece]], "Packed"]
"""Joins pieces, in a file or in memory."""


class Packed(NamedTuple):
    data: Bytes
    tensors: Tensors
    """Each one's offset, size and format."""


def packed_weights(
    checkpoint: Checkpoint,
    source: Source,
    model: Model | Encoder,
    precision: str,
    threads: int,
    sample: Callable[[_native.Encoder], Floats] | None = None,
) -> Packed:
    """Open the cached file, or make it if it is missing, stale or damaged. `sample` calibrates an encoder."""
    # The Hub's files are links into a store of blobs, so only their folders are resolved.
    files = [str(file.parent.resolve() / file.name) for file in source.files]
    fingerprint = _digest(source.checksums, model, precision)
    # A prediction head or a vision tower may lie in its model's own files.
    kind = "_head" if isinstance(model, PredictionHead) else "_encoder" if sample else ""
    path = packed_folder() / f"{_digest(files)}-{precision}{kind}.v{VERSION}"
    # The same weights may have been packed under another path, as where a container mounts them elsewhere.
    for candidate in [path, *_same_precision(path)]:
        if packed := _open(candidate, fingerprint):
            with contextlib.suppress(*_UNREADABLE):
                if candidate != path and _useless(candidate):  # The checkpoint has moved, so its file follows.
                    candidate.replace(path)
            return packed

    from unspool.backends.native.packing import encoders, packer

    new_packer = partial(encoders.EncoderPacker, sample) if sample else packer.Packer
    names = [checkpoint.name, checkpoint.adapter.name] if checkpoint.adapter else [checkpoint.name]
    name = " + ".join(os.path.abspath(name) if os.path.exists(name) else name for name in names)
    try:
        with contextlib.closing(new_packer(checkpoint.name, source, model, precision, threads)) as packing:
            _make_room(path, packing.least_bytes())
            with tempfile.TemporaryFile(dir=path.parent) as first:
                packing.calibrate(partial(_in_file, first))
            return _save(path, {"source": name, "files": files, "fingerprint": fingerprint}, packing.finish)
    except OSError as error:  # A cache that is read-only or full only costs time and private memory.
        warn(
            f"cannot write the packed weights of {checkpoint.name} to {path}: {error.strerror or error}. Until they "
            "can be saved, every load packs them into memory; see `unspool cache`, or set UNSPOOL_CACHE"
        )
    with contextlib.closing(new_packer(checkpoint.name, source, model, precision, threads)) as packing:
        packing.calibrate(_in_memory)
        return packing.finish(_in_memory)


def packed_folder() -> Path:
    return cache_folder() / "packed"


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def _same_precision(path: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        return [other for other in path.parent.glob("*-" + path.name.partition("-")[2]) if other != path]
    return []


def _map(file: IO[bytes]) -> Bytes:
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
    with contextlib.suppress(*_UNREADABLE), path.open("rb") as file:
        index = _read_index(file)
        if index["fingerprint"] == fingerprint:
            data = _map(file)
            # The checksum also brings the pages in, which the first step would otherwise do.
            if data[-16:].tobytes() == _number(VERSION) + _number(_native.checksum(data[:-8])):
                return Packed(data, {name: tuple(entry) for name, entry in index["tensors"].items()})
    return None


def _number(value: int) -> bytes:
    return value.to_bytes(8, "little")


def _indexing(pieces: Iterable[Piece], tensors: Tensors) -> Iterator[Bytes]:
    """Yield the bytes of the pieces, and record in `tensors` where each tensor lies once they are joined."""
    end = 0
    for name, format, piece in pieces:
        start = tensors[name][0] if name in tensors else end
        end += len(piece)
        tensors[name] = (start, end - start, format)
        yield piece


def _in_file(file: IO[bytes], pieces: Iterable[Piece]) -> Packed:
    tensors: Tensors = {}
    pending = bytearray()
    for piece in _indexing(pieces, tensors):
        pending += piece.data
        # Whole, aligned huge pages let the operating system cache the file in pages of that size.
        if whole := len(pending) // _HUGE_PAGE * _HUGE_PAGE:
            file.write(memoryview(pending)[:whole])
            del pending[:whole]
    file.write(pending)
    file.flush()
    return Packed(_map(file), tensors)


def _save(path: Path, origin: dict[str, Any], pack: Callable[[Keep], Packed]) -> Packed:
    with replacing(path) as file:
        try_lock(file)  # Tells other packers that this file is not abandoned.
        tensors = pack(partial(_in_file, file)).tensors
        index = json.dumps({**origin, "tensors": tensors}).encode()
        file.write(index + _number(len(index)) + _number(VERSION))
        file.flush()
        # No fsync: after a crash, the checksum finds what did not reach the disk.
        file.write(_number(_native.checksum(_map(file))))
    if packed := _open(path, origin["fingerprint"]):
        return packed
    raise OSError(f"{path} changed as soon as it was written")


def _in_memory(pieces: Iterable[Piece]) -> Packed:
    tensors: Tensors = {}
    kept = list(_indexing(pieces, tensors))
    size = sum(map(len, kept))
    data = np.frombuffer(mmap.mmap(-1, size), np.uint8)
    while kept:  # From the end, freeing each piece, so that the weights are never held twice.
        piece = kept.pop()
        size -= len(piece)
        data[size : size + len(piece)] = piece
    return Packed(data, tensors)


def _make_room(target: Path, needed: int) -> None:
    """Delete the stale file at `target` and whatever else no load will open again, then check the free space."""
    target.parent.mkdir(parents=True, exist_ok=True)
    for path in target.parent.iterdir():
        with contextlib.suppress(*_UNREADABLE):
            if path == target or _useless(path):
                path.unlink()
    if (free := shutil.disk_usage(target.parent).free) < needed:
        raise OSError(errno.ENOSPC, f"they take over {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free")


def _useless(path: Path) -> bool:
    """Whether a killed process left the file, or it has an earlier version, or its checkpoint is gone."""
    with path.open("rb") as file:
        if path.suffix == ".partial":
            stat = path.stat()
            # A writer takes its lock before it writes, so an empty file may be one that is about to be locked.
            return time.time() - stat.st_mtime > _ABANDONED_SECONDS or (stat.st_size > 0 and try_lock(file) is True)
        index = _read_index(file)
    has_moved = not path.name.startswith(_digest(index["files"]))  # The index then names only the old place.
    is_gone = not has_moved and not all(map(os.path.exists, index["files"]))
    return int(path.suffix.removeprefix(".v")) < VERSION or is_gone


class PackedFile(NamedTuple):
    path: Path
    size: int
    precision: str
    model: str
    """As it was named when it was packed, with " + " before an adapter's name."""


def entries() -> list[PackedFile]:
    """The files in the cache, the largest first. One that is being written is left out."""
    found = []
    for path in packed_folder().glob("*"):
        with contextlib.suppress(*_UNREADABLE):
            if named := _FILE_NAME.fullmatch(path.name):
                found.append(PackedFile(path, path.stat().st_size, named[1], _model_of(path)))
            elif path.suffix == ".partial" and _useless(path):
                found.append(PackedFile(path, path.stat().st_size, "", "(unfinished)"))
    return sorted(found, key=lambda entry: (-entry.size, entry.path))


def _model_of(path: Path) -> str:
    with contextlib.suppress(*_UNREADABLE), path.open("rb") as file:
        return str(_read_index(file)["source"])
    return "(damaged)"

"""Know files by their content, and read them for that only when their metadata has changed."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from unspool import _native
from unspool.checkpoint.cache import CacheEntry, file_stamp
from unspool.errors import InputError

_BLOCK = 2**22


def checksums(files: Iterable[Path]) -> list[str]:
    try:
        return [_checksum(file) for file in files]
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error


def refuse_changed(files: Iterable[Path], before: list[str], name: str) -> None:
    """A checkpoint that has been saved again would give some old tensors and some new ones."""
    if checksums(files) != before:
        raise InputError(f"the weights of {name} changed while they were in use; load them again")


def _checksum(file: Path) -> str:
    return CacheEntry("checksum", file.resolve(), file_stamp(file)).get(lambda: _read_checksum(file))


def _read_checksum(file: Path) -> str:
    """SHA-256 of all the bytes would take several times as long as reading them, so it hashes only block checksums."""
    whole = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK):
            whole.update(_native.checksum(np.frombuffer(block, np.uint8)).to_bytes(8, "little"))
    return whole.hexdigest()

"""The one way in which a user's bytes become text, and the one way in which a file is replaced."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, cast

from unspool.errors import InputError, warn

WESTERN = "Windows-1252"
# Legacy encodings cannot be told from each other by a few letters, so only the commonest is a candidate.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", WESTERN)
_BLOCK = 4096
_LATER_LINES = 32


def encoding_of(file: IO[bytes]) -> str:
    """Ask chardet. ASCII counts as UTF-8, as does what it takes for no text, such as a terminal's colour codes."""
    import chardet

    def ask(sample: bytes) -> str | None:
        return chardet.detect(sample, include_encodings=_ENCODINGS)["encoding"]

    sample = _sample(file)
    if (found := ask(sample)) != WESTERN:
        return found or "utf-8"
    # One damaged line looks Western too, and must not garble the rest.
    later = islice((line for line in iter(lambda: file.readline(_BLOCK), b"") if not line.isascii()), _LATER_LINES)
    return "utf-8" if sample.isascii() or "utf-8" in map(ask, later) else WESTERN


def _sample(file: IO[bytes]) -> bytes:
    """The file's opening and its first line beyond ASCII, which may lie gigabytes in."""
    opening = b""
    while (line := file.readline(_BLOCK)) and line.isascii():
        opening += line if len(opening) < _BLOCK else b""
    sample = opening + line + (b"" if line.endswith(b"\n") else file.readline(_BLOCK))
    # In UTF-16 and UTF-32, the byte that ends a line is only part of a character.
    return sample[: len(sample) // 4 * 4] if b"\0" in sample else sample


def decode_text(data: bytes, name: str) -> str:
    """`name` is for messages."""
    encoding = encoding_of(io.BytesIO(data))
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}, is not valid {encoding}: save it as UTF-8") from None
    if encoding == WESTERN:
        warn(f"{name} is not UTF-8, so it is read as cp1252")
    return text


@contextmanager
def naming(path: Path | str) -> Iterator[None]:
    """The system does not say which file filled the disk, and of a temporary file it gives a name that nobody knows."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file that takes the place of `path` once it is whole. A failure leaves what was there."""
    import safer

    draft = path.resolve().with_name(f"{os.urandom(8).hex()}.partial")
    with naming(path), safer.open(path, "w+b", temp_file=draft, make_parents=True) as file:
        yield cast("IO[bytes]", file)


def write_whole(path: Path, data: bytes) -> None:
    """After an interruption or a power cut, `path` holds the old bytes or the new ones."""
    if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
        with naming(path):
            path.write_bytes(data)
        return
    with replacing(path) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())

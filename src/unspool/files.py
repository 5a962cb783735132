"""The one way in which a user's bytes become text, and the ways in which a file is checked, replaced or locked."""

import codecs
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from unspool.errors import InputError, require, warn

WESTERN = "Windows-1252"
"""Legacy encodings cannot be told from each other by a few letters, so only the commonest is read."""
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_UNMARKED = ("utf-16-le", "utf-16-be")
_BLOCK = 4096
_MOST_DAMAGE = 10
"""Stray bytes for each character beyond ASCII, in a file that still counts as UTF-8."""


def encoding_of(file: IO[bytes]) -> str:
    """chardet tells the forms of Unicode apart. It cannot be left to choose between UTF-8 and a legacy encoding: it
    reads only a sample, and one damaged byte would garble every other line."""
    import chardet

    opening = file.read(_BLOCK)
    # UTF-16 without a mark shows in its NULs, but a few stray ones would pass for it too.
    forms = _MARKED + _UNMARKED if 4 * opening.count(0) > len(opening) else _MARKED
    found = chardet.detect(opening, include_encodings=("utf-8", *forms), no_match_encoding="utf-8")["encoding"]
    if found and found.lower() in forms:
        return found.lower()
    file.seek(0)
    kept = beyond_ascii = 0
    for text in codecs.iterdecode(iter(lambda: file.read(_BLOCK), b""), "utf-8", "ignore"):
        kept += len(text.encode())
        beyond_ascii += len(text) - len(text.encode("ascii", "ignore"))
    return "utf-8" if file.tell() - kept <= _MOST_DAMAGE * beyond_ascii else WESTERN


def decode_text(data: bytes, name: str, *, only_unicode: bool = False) -> str:
    """`name` is for messages. `only_unicode` is for text in which a letter that is guessed wrong changes the result."""
    encoding = encoding_of(io.BytesIO(data))
    if only_unicode and encoding == WESTERN:
        encoding = "utf-8"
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


def check_plot(path: Path, *, needs_folder: bool = False) -> None:
    """Refuse a plot that cannot be drawn, so that the caller need not wait for the figures to learn it."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"a plot must end in .png, .svg or .pdf, unlike {path}")
    if needs_folder and not path.parent.is_dir():
        raise InputError(f"cannot write the plot {path}: there is no folder {path.parent}")
    require("matplotlib.figure", "plot", "a plot")


def try_lock(file: IO[bytes]) -> bool | None:
    """Lock a file until it is closed, or its process ends in any way. No other file is made.

    The answer is False if the lock is taken, and None where there are no locks, as in some network folders.
    """
    from filelock import lock_descriptor

    try:
        return lock_descriptor(file.fileno(), blocking=False)
    except OSError:
        return None

"""The ways in which a file is checked, replaced or locked."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from unspool.errors import InputError, MissingExtraError, first_line, require


@contextmanager
def blaming(place: str, kind: type[Exception] = InputError) -> Iterator[None]:
    """Say where an error of that kind arose. For a damaged file, a library may raise any `Exception`."""
    try:
        yield
    except (MemoryError, MissingExtraError):
        raise
    except kind as error:
        raise InputError(f"{place}: {error if isinstance(error, InputError) else first_line(error)}") from error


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

"""Reads schema and grammar files."""

import codecs
import os
from pathlib import Path

from unspool.errors import InputError

MAX_FILE_BYTES = 8_000_000


def read_text(path: str | os.PathLike[str], what: str) -> str:
    """UTF-8, or UTF-16 with a byte-order mark, as PowerShell writes it."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the {what} file {path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"the {what} file {path} exceeds the limit of {MAX_FILE_BYTES:,} bytes")
    try:
        return data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"the {what} file {path} is not UTF-8 (byte {error.start}); save it as UTF-8") from None

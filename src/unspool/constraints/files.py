"""Reads schema and grammar files."""

import os
from pathlib import Path

from unspool.encoding import decode_text, unicode_form
from unspool.errors import InputError

MAX_FILE_BYTES = 8_000_000


def read_text(path: str | os.PathLike[str], what: str) -> str:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the {what} file {path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"the {what} file {path} exceeds the limit of {MAX_FILE_BYTES:,} bytes")
    # One letter that is guessed wrong would change what the constraint allows.
    text = decode_text(data, f"the {what} file {path}", unicode_form(data[:4096]))
    if not text.strip():
        raise InputError(f"the {what} file {path} is empty")
    return text

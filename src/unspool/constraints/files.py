"""Reads schema and grammar files."""

import os
from pathlib import Path

from unspool.errors import InputError
from unspool.files import decode_text

MAX_FILE_BYTES = 8_000_000


def read_text(path: str | os.PathLike[str], what: str) -> str:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the {what} file {path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"the {what} file {path} exceeds the limit of {MAX_FILE_BYTES:,} bytes")
    text = decode_text(data, f"the {what} file {path}", only_unicode=True)
    if not text.strip():
        raise InputError(f"the {what} file {path} is empty")
    return text

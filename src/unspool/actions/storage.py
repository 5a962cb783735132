"""Versioned JSON files that show damage."""

import hashlib
import json
from pathlib import Path
from typing import Any

from unspool.errors import InputError
from unspool.files import blaming, write_whole


def checksum(content: Any) -> str:
    """Of the content, not the bytes, so that an editor's line ends or indentation do no harm."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def write_document(path: Path, kind: str, content: dict[str, Any], version: int = 1) -> None:
    document = {"format": kind, "version": version, "sha256": checksum(content), "content": content}
    write_whole(path, (json.dumps(document, separators=(",", ":"), allow_nan=False) + "\n").encode())


def read_document(path: Path, kind: str, newest: int = 1) -> dict[str, Any]:
    document = read_json(path)
    if not isinstance(document, dict) or document.get("format") != kind:
        raise InputError(f"{path} is not an {kind} file, or is damaged")
    if (version := document.get("version")) not in range(1, newest + 1):
        raise InputError(f"{path} has version {version!r} of its format, and this unspool reads up to version {newest}")
    content = document.get("content")
    if not isinstance(content, dict) or document.get("sha256") != checksum(content):
        raise InputError(f"{path} is damaged: its content does not match its checksum")
    return content


def read_json(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    data = path.read_bytes()
    with blaming(f"{path} is damaged, or is not JSON", Exception):
        return json.loads(data)

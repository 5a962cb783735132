"""Find a model's files, in a folder or on the Hub."""

import hashlib
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unspool.errors import InputError

_SMALL_FILES = (".json", ".txt", ".jinja", ".model")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """The id or folder as the caller gave it."""
    folder: Path
    config: dict[str, Any]
    generation_config: dict[str, Any]


def cache_folder() -> Path:
    """Where unspool keeps what it can rebuild."""
    if chosen := os.environ.get("UNSPOOL_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "unspool"


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object; a missing file is an empty one."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object")
    return value


def open_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    folder = locate(model, revision, weights=True)
    config = read_json(folder / "config.json")
    if not config:
        raise InputError(f"{os.fspath(model)!r} is not a model: {folder} has no config.json")
    return Checkpoint(os.fspath(model), folder, config, read_json(folder / "generation_config.json"))


def locate(model: str | os.PathLike[str], revision: str | None, *, weights: bool) -> Path:
    """Return the folder of a model, downloading it if needed.

    A finished download is noted, so that later starts need neither the network nor the Hub client's import time.
    Naming a revision asks the Hub again.
    """
    name = os.fspath(model)
    local = Path(name).expanduser()
    if name and local.is_dir():
        return local
    if not isinstance(model, str) or local.is_file() or name.startswith((".", "/", "~")):
        raise InputError(f"unknown model {name!r}: there is no such folder")
    note = cache_folder() / "hub" / hashlib.sha256(repr((name, weights)).encode()).hexdigest()[:32]
    if revision is None and (folder := _noted_folder(note)):
        return folder
    folder = _download(name, revision, weights)
    if revision in (None, "main") and any(folder.glob("tokenizer*")):
        _write_note(note, folder)
    return folder


def _noted_folder(note: Path) -> Path | None:
    try:
        folder, *files = json.loads(note.read_bytes())
        return Path(folder) if files and all(Path(folder, file).exists() for file in files) else None
    except (OSError, ValueError, TypeError):
        return None


def _write_note(note: Path, folder: Path) -> None:
    try:
        note.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=note.parent, delete=False) as file:
            json.dump([str(folder), *os.listdir(folder)], file)
        os.replace(file.name, note)
    except OSError:
        pass  # A read-only cache only costs start-up time.


def _download(name: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(*patterns: str) -> Path:
        try:
            return Path(snapshot_download(name, revision=revision, allow_patterns=[*patterns], ignore_patterns="*/*"))
        except Exception as error:
            reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise InputError(f"unknown model {name!r}: not a folder, and the Hub did not give it ({reason})") from error

    folder = fetch(*(f"*{suffix}" for suffix in _SMALL_FILES), *(["model*.safetensors"] if weights else []))
    if weights and not any(folder.glob("model*.safetensors")):
        folder = fetch("*.safetensors", "pytorch_model*.bin")
    # Offline, the client returns whatever part of the model another program has left in its cache.
    if weights and not _has_weights(folder):
        raise InputError(f"{name!r} has no weights in {folder}; if the download is incomplete, try again online")
    return folder


def _has_weights(folder: Path) -> bool:
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map")
    names = set(map(str, shards.values())) if isinstance(shards, dict) else set()
    has_some = any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    return has_some and all((folder / shard).exists() for shard in names)

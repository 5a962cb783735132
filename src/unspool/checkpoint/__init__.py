"""Find a model's files, in a folder or on the Hub, and read what describes it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unspool.checkpoint.gguf_file import GgufFile
from unspool.checkpoint.locations import locate, read_json
from unspool.checkpoint.notes import cache_folder
from unspool.errors import InputError

__all__ = ["Checkpoint", "cache_folder", "locate", "open_checkpoint", "read_json"]


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """The id or path as the caller gave it."""
    folder: Path
    config: dict[str, Any]
    """For a GGUF file it is empty until the native back end has translated the file's metadata."""
    generation_config: dict[str, Any]
    gguf: GgufFile | None = None

    @property
    def path(self) -> Path:
        """What tells it from other checkpoints, since a folder may hold many GGUF files."""
        return self.gguf.path if self.gguf else self.folder


def open_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    name, path = os.fspath(model), locate(model, revision, weights=True)
    if not path.is_dir():
        file = GgufFile(path)
        return Checkpoint(name, path.parent, {}, file.generation_config(), gguf=file)
    config = read_json(path / "config.json")
    if not config:
        raise InputError(f"{name!r} is not a model: {path} has no config.json and no GGUF file")
    return Checkpoint(name, path, config, read_json(path / "generation_config.json"))

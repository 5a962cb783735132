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

# Those that older versions of transformers saved in config.json.
_GENERATION_KEYS = (
    *("max_length", "min_length", "max_new_tokens", "min_new_tokens", "stop_strings", "num_return_sequences"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("num_beams", "num_beam_groups", "diversity_penalty", "length_penalty", "early_stopping", "penalty_alpha"),
    *("repetition_penalty", "no_repeat_ngram_size", "exponential_decay_length_penalty", "sequence_bias"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
)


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
    return Checkpoint(name, path, config, _generation_config(path, config))


def _generation_config(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """As in transformers, config.json counts only where there is no generation_config.json."""
    if (path := folder / "generation_config.json").exists():
        return read_json(path)
    sections = [section for section in (config.get("text_config"), config) if isinstance(section, dict)]
    found = {key: section[key] for section in sections for key in _GENERATION_KEYS if section.get(key) is not None}
    if found.get("max_length") == 20:  # The old default, which was saved with many models that never chose it.
        del found["max_length"]
    return found

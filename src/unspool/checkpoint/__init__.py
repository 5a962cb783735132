"""Find a model's files, in a folder or on the Hub, and read what describes it."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from unspool.checkpoint.adapter import LoraAdapter
from unspool.checkpoint.cache import cache_folder
from unspool.checkpoint.gguf_file import GgufFile
from unspool.checkpoint.locations import ADAPTER_CONFIG, has_any, locate, read_json
from unspool.errors import InputError

__all__ = ["Checkpoint", "cache_folder", "locate", "open_checkpoint", "read_json"]

# The settings for generation that older versions of transformers saved in config.json.
_GENERATION_KEYS = (
    *("max_length", "min_length", "max_new_tokens", "min_new_tokens", "stop_strings", "num_return_sequences"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("num_beams", "num_beam_groups", "diversity_penalty", "length_penalty", "early_stopping", "penalty_alpha"),
    *("repetition_penalty", "no_repeat_ngram_size", "exponential_decay_length_penalty", "sequence_bias"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("encoder_no_repeat_ngram_size", "encoder_repetition_penalty"),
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
    adapter: LoraAdapter | None = None


def open_checkpoint(
    model: str | os.PathLike[str], revision: str | None = None, adapter: LoraAdapter | None = None
) -> Checkpoint:
    """An adapter's own name stands for its base model with that adapter."""
    name, path = os.fspath(model), locate(model, revision, weights=True)
    if (path / ADAPTER_CONFIG).exists():
        if adapter is not None and not adapter.folder.samefile(path):
            raise InputError(f"{name!r} holds an adapter of its own, and only one can be applied; load its base model")
        adapter = LoraAdapter(name, path)
        if not _has_model(path):
            name, path = adapter.locate_base()
    base = _open(name, path)
    if adapter is None:
        return base
    settings = read_json(adapter.folder / "generation_config.json") or base.generation_config
    return replace(base, generation_config=settings, adapter=adapter)


def _has_model(folder: Path) -> bool:
    """Trainers often leave the base model's config beside an adapter, without its weights."""
    return has_any(folder, "model*.safetensors", "pytorch_model*.bin") and (folder / "config.json").exists()


def _open(name: str, path: Path) -> Checkpoint:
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

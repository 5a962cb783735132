"""What all rows of a job share: the model and the default options."""

import hashlib
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unspool.batch.rows import digest
from unspool.checkpoint.gguf_file import part_names
from unspool.checkpoint.locations import tagged_file
from unspool.errors import InputError
from unspool.options import ANSWER_MAX_TOKENS
from unspool.workspace import attach

if TYPE_CHECKING:
    from unspool import Engine

_SAME_RESULTS = (
    *("threads", "draft_model", "trust_remote_code", "speculate", "max_sequences"),
    *("cache_bytes", "cache_dir", "cache_dir_bytes", "cache_salt"),
)
"""Settings that do not change a result, and so may differ when a job is resumed."""
_MODEL_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", "tokenizer*", "chat_template*"),
    *("*.safetensors", "*.bin"),
)
_MOST_TRIED = 2**16 + 1
_SAMPLES = 64
_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class BatchJob:
    model: dict[str, Any]
    """The arguments of `unspool.load`."""
    options: dict[str, Any]
    """Defaults for every row, with `system`, `raw` and `labels`."""
    workspace: Path | None
    concurrency: int
    identity: dict[str, Any]
    """As `model`, with a digest of its content in place of each path."""
    model_digest: str
    options_digest: str

    def has_model(self, theirs: str) -> bool:
        """Some outputs of format 1 have `max_sequences` in their digest, which only trying each value reveals."""
        others = (_settings_digest(self.identity, max_sequences=count) for count in range(1, _MOST_TRIED))
        return theirs == self.model_digest or theirs in others

    def raises_limit_of(self, theirs: str) -> bool:
        """Whether options with that digest differ from ours only in a lower `max_tokens`, or in having none."""
        rest = {name: value for name, value in self.options.items() if name != "max_tokens"}
        limits = range(min(self.options.get("max_tokens", ANSWER_MAX_TOKENS) + 1, _MOST_TRIED))
        return theirs == _settings_digest(rest) or theirs in (_settings_digest(rest, max_tokens=n) for n in limits)

    def open_engine(self, stack: ExitStack) -> "Engine":
        from unspool.loading import load

        engine = stack.enter_context(load(**self.model))
        if engine.info.task != "generate":  # Otherwise this would be stored as the failure of every row.
            raise InputError(f"this model is made to {engine.info.task}, and a batch job needs a language model")
        if self.workspace is not None:
            engine = stack.enter_context(attach(engine, self.workspace))
        return engine


def plan_job(
    model: dict[str, Any], options: dict[str, Any], concurrency: int, workspace: Path | None = None
) -> BatchJob:
    model = {name: value for name, value in model.items() if value is not None}
    identity = dict(model)
    for name in ("model", "adapter", "tokenizer", "draft_model"):
        if name in model and (path := _local_path(model[name])):
            model[name] = str(path.absolute())  # A cluster's workers start in another folder.
            identity[name] = _content_digest(_model_files(path))
    if model.get("cache_dir"):
        model["cache_dir"] = str(Path(model["cache_dir"]).expanduser().absolute())
    if workspace is not None:
        workspace = workspace.absolute()
        identity["workspace"] = _content_digest(_files(workspace, ("*.json", "*.safetensors", "*.npz")))
    digests = _settings_digest(identity), _settings_digest(options)
    return BatchJob(model, options, workspace, concurrency, identity, *digests)


def _settings_digest(settings: dict[str, Any], **more: Any) -> str:
    kept = {name: value for name, value in settings.items() if name not in _SAME_RESULTS}
    return digest(dict(sorted((kept | more).items())))


def _files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def _local_path(name: str | Path) -> Path | None:
    path = Path(name).expanduser()
    return path if path.exists() else tagged_file(str(name))


def _model_files(path: Path) -> list[Path]:
    if path.is_file():
        return [part for name in part_names(path.name) if (part := path.with_name(name)).is_file()]
    files = _files(path, _MODEL_FILES)
    has_weights = any(file.suffix in (".safetensors", ".bin") for file in files)
    return files if has_weights else files + _files(path, ("*.gguf",))


def _content_digest(files: list[Path]) -> str:
    """A model is known by its content, so it may move but not be trained further. Weights are only sampled."""
    content = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        content.update(f"{path.name} {size}".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                content.update(file.read(_SAMPLE_BYTES))
    return content.hexdigest()

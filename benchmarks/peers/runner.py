"""What the benchmarks ask of an engine."""

import hashlib
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from unspool.checkpoint import Checkpoint, cache_folder


class UnsupportedError(Exception):
    """An engine cannot take this model; it is left out with this reason."""


@dataclass(frozen=True)
class Job:
    """Continue prompts of one length, all at once, by exactly `new_tokens` each: end tokens do not stop them."""

    prompts: list[list[int]]
    new_tokens: int
    beams: int = 1
    top_p: float | None = None


class Runner(ABC):
    """One engine with one model loaded, under one of its `settings`. Import the engine only inside methods."""

    package: ClassVar[str]
    """The distribution to install."""
    settings: ClassVar[tuple[str, ...]] = ("",)
    """Ways to run that may be the fastest. A benchmark tries each and keeps the best."""
    prompt_settings: ClassVar[tuple[str, ...]] = ()
    """More of them, which differ from the first only in how they read many prompt tokens."""
    chat_settings: ClassVar[tuple[str, ...]] = ()
    """More of them, which speculate."""
    depth_settings: ClassVar[tuple[str, ...]] = ()
    """Those to try instead at a long context, where each costs minutes. They need `extend` and `decode_seconds`."""
    gives_logits: ClassVar[bool] = True

    @abstractmethod
    def __init__(self, path: Path, precision: str, threads: int, setting: str) -> None: ...

    @classmethod
    def convert(cls, checkpoint: Checkpoint, precision: str) -> Path:
        """Return the model in the engine's own format."""
        return checkpoint.folder

    @classmethod
    def version(cls) -> str:
        return version(cls.package)

    def reset(self, job: Job) -> None:  # noqa: B027
        """Forget earlier prompts and get ready for the job. This is not timed."""

    @abstractmethod
    def generate(self, job: Job) -> list[list[int]]:
        """Return the new tokens of each prompt."""

    def logits(self, tokens: list[int], rows: int) -> np.ndarray:
        """Return the logits at the last `rows` positions, [rows, vocabulary].

        If `tokens` is the prompt that `extend` was last given, only those positions are computed again.
        """
        raise NotImplementedError

    def extend(self, prompt: list[int]) -> int:
        """Compute a prompt that goes on from the one before, and keep it. Return how many tokens were computed."""
        raise NotImplementedError

    def decode_seconds(self, job: Job) -> float:
        """Time one prompt's tokens after the first. The prompt is not timed, so it may stay cached."""
        raise NotImplementedError

    def answer(self, prompt: list[int], max_tokens: int, end_token: int) -> list[int]:
        """Answer greedily, keeping whatever the engine keeps from one request to the next."""
        raise NotImplementedError

    def extract(self, prompts: list[list[int]], schema: dict[str, Any], max_tokens: int) -> list[str]:
        """Answer the prompts one after another, greedily, with JSON under the schema."""
        raise NotImplementedError


def cached(checkpoint: Checkpoint, name: str, build: Callable[[Path], object]) -> Path:
    """Return a file or folder derived from a checkpoint, calling `build(path)` if the user's cache lacks it."""
    files = sorted([checkpoint.folder / "config.json", *checkpoint.folder.glob("*.safetensors")])
    identity = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    return built_once(cache_folder() / "benchmarks" / f"{Path(checkpoint.name).name}-{digest}" / name, build)


def built_once(path: Path, build: Callable[[Path], object]) -> Path:
    """Build beside `path` and rename, so that an interrupted build is never mistaken for a finished one."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            build(Path(scratch, path.name))
            if not path.exists():
                os.replace(Path(scratch, path.name), path)
    return path

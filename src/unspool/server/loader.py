"""Loads one of a server's several models, with the flags that they share."""

import math
from collections.abc import Callable, Iterable
from contextvars import Context
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import unspool
from unspool.backends import native
from unspool.checkpoint import open_checkpoint
from unspool.checkpoint.locations import weight_files
from unspool.checkpoint.safetensors_file import read_header
from unspool.engine.engine import Engine
from unspool.loading import pooling_of
from unspool.machine import SHARED_POOLS
from unspool.wire.host import Host

_ONLY_TO_GENERATE = ("backend", "device", "cache_dir", "cache_dir_bytes", "draft_model")
"""A model that embeds or reranks would refuse these, so it is loaded without them."""


@dataclass
class Loader:
    """Both methods block."""

    source: str
    flags: dict[str, Any]
    """The arguments of `unspool.load`, with `cache_bytes`."""
    pools: dict[int, Any]
    host_for: Callable[[Engine], Host]

    def survey(self) -> tuple[str, int]:
        """Fetch the model's files. Return its task, and an estimate of the memory that its weights take."""
        checkpoint = open_checkpoint(self.source)
        if checkpoint.gguf:
            return "generate", _size(checkpoint.gguf.paths)
        pooling = pooling_of(checkpoint)
        task, files = pooling.task if pooling else "generate", weight_files(checkpoint.folder)
        # Reading the headers also finds a damaged file before other models have made room for it.
        weights = sum(math.prod(tensor.shape) for file in files for tensor in read_header(file).values())
        if self.flags.get("precision") == "exact" and files:
            return task, 4 * weights
        wants_torch = self.flags.get("backend") == "torch" or self.flags.get("device", "cpu") != "cpu"
        if not pooling and (wants_torch or native.unsupported(checkpoint)):
            return task, _size(files or checkpoint.folder.glob("pytorch_model*.bin"))
        return task, weights

    def load(self, task: str | None) -> Host:
        flags = {
            name: value for name, value in self.flags.items() if task == "generate" or name not in _ONLY_TO_GENERATE
        }
        context = Context()
        context.run(SHARED_POOLS.set, self.pools)
        return self.host_for(context.run(unspool.load, model=self.source, **flags))


def _size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)

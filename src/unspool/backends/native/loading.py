"""Say whether a checkpoint runs natively, and open it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from unspool.backends.native import cpu
from unspool.backends.native.backend import NativeBackend
from unspool.backends.native.context import ContextBackend
from unspool.backends.native.families import UnsupportedError, read_gguf, read_model
from unspool.backends.native.model import Model
from unspool.backends.native.prediction_head import assistant_head, shipped_head
from unspool.backends.native.sources import Source
from unspool.backends.native.sources.adapted import Adapted
from unspool.backends.native.sources.gguf import GgufSource
from unspool.backends.native.sources.safetensors import Safetensors
from unspool.backends.protocol import Backend
from unspool.checkpoint import Checkpoint
from unspool.errors import InputError


def unsupported(checkpoint: Checkpoint) -> str | None:
    """Say why the native back end cannot run the checkpoint's text model, if it cannot."""
    try:
        _open(checkpoint)
    except UnsupportedError as reason:
        return str(reason)
    return None


def load(
    checkpoint: Checkpoint,
    precision: str | None = None,
    threads: int | None = None,
    beside: Backend | None = None,
    load_for_context: Callable[[], Backend] | None = None,
    head: Checkpoint | bool = True,
) -> Backend:
    """Open a checkpoint, packing its weights first if the cache lacks them.

    It shares the threads of `beside`, if that is native. `load_for_context` gives a back end for requests with images.
    `head` is an assistant, or says whether to use a prediction head that the checkpoint ships.
    """
    precision = precision or ("file" if checkpoint.gguf else "int8")  # "file" keeps a GGUF file's blocks where it can.
    try:
        checkpoint, source, model = _open(checkpoint)
    except UnsupportedError as reason:
        raise InputError(f"the native back end cannot run {checkpoint.name}: {reason}") from None
    pool = None
    if isinstance(beside, NativeBackend) and threads in (None, beside.threads):
        threads, pool = beside.threads, beside.pool
    threads = cpu.thread_count(threads)
    # The head comes first, so that one that does not fit is refused before the model takes minutes to pack.
    packed_head = None
    if isinstance(head, Checkpoint):
        packed_head = assistant_head(head, checkpoint.name, model, precision, threads)
    elif head:
        packed_head = shipped_head(checkpoint, source, precision, threads)
    arguments = checkpoint, source, model, precision, threads, pool, packed_head
    return ContextBackend(load_for_context, *arguments) if load_for_context else NativeBackend(*arguments)


def _open(checkpoint: Checkpoint) -> tuple[Checkpoint, Source, Model]:
    """The checkpoint comes back with the config that a GGUF file stands for. No weight is read yet."""
    config = checkpoint.config
    source: Source
    if checkpoint.gguf:
        config, format = read_gguf(checkpoint.gguf, checkpoint.adapter.names if checkpoint.adapter else ())
        model = read_model(config)
        source = GgufSource(checkpoint.gguf, model, partial(format.restore, config))
    else:
        model = read_model(config)
        source = Safetensors(checkpoint.folder, config)
    if checkpoint.adapter:
        source = Adapted(source, model, checkpoint.adapter)
        if source.vocab != model.vocab:
            config = _with_vocab(config, source.vocab)
            model = read_model(config)
    return replace(checkpoint, config=config), source, model


def _with_vocab(config: dict[str, Any], vocab: int) -> dict[str, Any]:
    if "text_config" in config:
        return config | {"text_config": _with_vocab(config["text_config"] or {}, vocab)}
    return config | {"vocab_size": vocab}

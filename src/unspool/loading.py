"""`unspool.load`: from a name, a folder, a model or a back end to an engine."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from unspool.backends.images import Vision
from unspool.backends.pooled import PooledBackend
from unspool.backends.protocol import Backend
from unspool.checkpoint import Checkpoint, locate, open_checkpoint
from unspool.checkpoint.adapter import LoraAdapter, open_adapter
from unspool.checkpoint.pooling import Pooling, read_pooling
from unspool.defaults import ModelDefaults, listed_tokens, read_defaults
from unspool.engine.engine import Engine
from unspool.engine.images import ImageReader, Processor
from unspool.engine.planner import Planner
from unspool.engine.prompts import PromptEncoder, check_range
from unspool.errors import InputError, MissingExtraError, require
from unspool.machine import usable_memory
from unspool.options import one_of, whole
from unspool.text.tokenizer import Tokenizer, is_processor, load_tokenizer, read_tokenizer, same_vocabulary

_SMALLEST_DEFAULT_CACHE = 2**31
_DEFAULT_DISK_CACHE = 2**33


def load(
    model: Any,
    *,
    adapter: str | os.PathLike[str] | None = None,
    backend: Literal["auto", "native", "torch"] = "auto",
    precision: Literal["int8", "int6", "int4", "exact"] | None = None,
    device: Any = None,
    threads: int | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
    draft_model: Any = None,
    cache_bytes: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_dir_bytes: int | None = None,
    max_sequences: int = 64,
    eos_tokens: int | Sequence[int] | None = None,
    bos_token: int | None = None,
    defaults: Literal["model", "none"] = "model",
    trust_remote_code: bool = False,
) -> Engine:
    """Load a Hub id, a folder, a GGUF file, a torch module or a `Backend`. docs/api.md has the arguments."""
    one_of("auto", "native", "torch")("backend", backend)
    one_of("int8", "int6", "int4", "exact", None)("precision", precision)
    one_of("model", "none")("defaults", defaults)
    one_of(True, False)("trust_remote_code", trust_remote_code)
    threads = None if threads is None else whole(1, 1024)("threads", threads)
    cache_bytes = None if cache_bytes is None else whole(1, 2**62)("cache_bytes", cache_bytes)
    if cache_dir is not None and not (isinstance(cache_dir, str | os.PathLike) and os.fspath(cache_dir)):
        raise InputError(f"cache_dir must be the path of a folder, not {cache_dir!r}")
    if cache_dir_bytes is not None:
        cache_dir_bytes = whole(1, 2**62)("cache_dir_bytes", cache_dir_bytes)
        if cache_dir is None:
            raise InputError("cache_dir_bytes needs a cache_dir")
    max_sequences = whole(1, 2**16)("max_sequences", max_sequences)
    bos_token = None if bos_token is None else whole(0)("bos_token", bos_token)
    device = None if device is None else str(device)
    owned: list[Backend] = []

    def open_backend(source: Any, lora: LoraAdapter | None = None, head: Checkpoint | bool = False) -> Backend:
        if isinstance(source, Backend):
            if isinstance(head, Checkpoint):
                raise InputError(f"the assistant {head.name} cannot be added to a Backend, which runs as it is")
            return source
        beside = owned[0] if owned else model if isinstance(model, Backend) else None
        owned.append(_open_backend(source, lora, backend, precision, device, threads, trust_remote_code, beside, head))
        return owned[-1]

    has_draft = draft_model is not None and draft_model != "none"
    if isinstance(model, Backend) and (backend != "auto" or precision or device or threads) and not has_draft:
        raise InputError("backend, precision, device and threads do not apply to a Backend, which runs as it is")
    if isinstance(model, Backend) and draft_model == "none" and model.prediction_head is not None:
        raise InputError("draft_model='none' cannot take the prediction head out of a Backend, which runs as it is")
    if isinstance(model, Backend) and adapter is not None:
        raise InputError("an adapter cannot be applied to a Backend, which runs as it is")
    lora = None if adapter is None else open_adapter(adapter)
    source = _source(model, revision, lora)
    if isinstance(source, Checkpoint) and source.is_assistant:
        raise InputError(f"{source.name} is an assistant: load the model that it was made for, with it as draft_model")
    draft_source = _source(draft_model, None) if has_draft else None
    try:
        target: Backend
        text = _tokenizer(source, tokenizer, trust_remote_code, lora)
        draft_text = _tokenizer(draft_source, None, trust_remote_code) if has_draft else None
        if text is not None and draft_text is not None and not same_vocabulary(text, draft_text):
            raise InputError("draft_model has another vocabulary than the model")
        if pooled := _open_pooled(source, text, backend, precision, device, threads, has_draft or cache_dir):
            owned.append(pooled.inner)
            target, draft = pooled, None
        elif isinstance(draft_source, Checkpoint) and draft_source.is_assistant:
            target, draft = open_backend(source, lora, head=draft_source), None
        elif has_draft:
            target, draft = open_backend(source, lora), open_backend(draft_source)
            _check_draft(target, draft, same_words=text is not None and draft_text is not None)
        else:
            target, draft = open_backend(source, lora, head=draft_model is None), None
        processor = partial(_vision, target, text, _processor_source(source, tokenizer), trust_remote_code)
        images = ImageReader(processor, target.context_length)
        planner = Planner(
            PromptEncoder(target, text, _start_token(target, text, bos_token), images),
            () if pooled else _end_tokens(target, text, eos_tokens),
            read_defaults(target.generation_config, target.vocab_size) if defaults == "model" else ModelDefaults(),
            cache_bytes or _default_cache_bytes(target),
            draft,
            max_sequences,
        )
        disk = None
        if cache_dir is not None:
            from unspool.engine.disk.cache import DiskCache

            disk = DiskCache(target, cache_dir, cache_dir_bytes or _DEFAULT_DISK_CACHE)
    except BaseException:
        for opened in owned:
            opened.shutdown()
        raise
    return Engine(planner, owned=owned, disk=disk)


def _source(model: Any, revision: str | None, adapter: LoraAdapter | None = None) -> Any:
    if isinstance(model, str | os.PathLike):
        checkpoint = open_checkpoint(model, revision, adapter)
        if checkpoint.gguf:
            _check_gguf(checkpoint)
        return checkpoint
    if isinstance(model, Backend):
        whole(1)("a Backend's vocab_size, the width of its logits,", getattr(model, "vocab_size", None))
        return model
    if hasattr(model, "forward") and hasattr(model, "parameters"):
        if str(getattr(getattr(model, "config", None), "model_type", "")).endswith("_assistant"):
            raise InputError("an assistant runs only natively: pass its Hub id or its folder as draft_model")
        return model
    raise InputError(
        f"cannot load a {type(model).__name__}: pass a Hub id, a folder, a torch module or a Backend "
        "(unspool.backends.from_cached, from_function, from_recurrent and from_stateful wrap a model of your own)"
    )


def pooling_of(checkpoint: Checkpoint) -> Pooling | None:
    """None for a model that generates. An adapter's own sentence-transformers files come before its base model's."""
    from unspool.backends.native.encoders.backend import is_encoder

    adapter = checkpoint.adapter
    folder = adapter.folder if adapter and (adapter.folder / "modules.json").exists() else checkpoint.folder
    return read_pooling(folder, checkpoint.config, is_encoder=is_encoder(checkpoint))


def _open_pooled(
    source: Any,
    tokenizer: Tokenizer | None,
    kind: str,
    precision: str | None,
    device: str | None,
    threads: int | None,
    needs_decoding: object,
) -> PooledBackend | None:
    """The model, if it is one that embeds or reranks."""
    if not isinstance(source, Checkpoint) or source.gguf:
        return None
    from unspool.backends.native.encoders.backend import is_encoder, load_encoder

    pooling = pooling_of(source)
    if pooling is None:
        return None
    if needs_decoding:
        raise InputError(f"{source.name} is made to {pooling.task}, so draft_model and cache_dir do not apply to it")
    if kind == "torch" or device not in (None, "cpu"):
        raise InputError(f"{source.name} is made to {pooling.task}, which runs only natively, on the CPU")
    if is_encoder(source):
        return load_encoder(source, tokenizer, pooling, precision, threads)
    from unspool.backends import native

    # A pooled decoder is saved as any class, and mostly without a head, which it does not use.
    config = source.config | {"architectures": None, "tie_word_embeddings": True}
    source = replace(source, config=config, generation_config={})
    if obstacle := native.unsupported(source):
        raise InputError(f"cannot embed with {source.name}: {obstacle}")
    return PooledBackend(native.load(source, precision, threads, head=False), pooling)


def _check_gguf(checkpoint: Checkpoint) -> None:
    """Before its tokenizer is read: that of an unknown architecture is often unknown too, which would mislead."""
    from unspool.backends import native

    if obstacle := native.unsupported(checkpoint):
        raise InputError(
            f"cannot run {checkpoint.name}: {obstacle}. Load the original model instead, which torch may run"
        )


def _open_backend(
    source: Any,
    adapter: LoraAdapter | None,
    kind: str,
    precision: str | None,
    device: str | None,
    threads: int | None,
    trust_remote_code: bool,
    beside: Backend | None,
    head: Checkpoint | bool,
) -> Backend:
    def on_torch(reason: str, precision: str | None = None) -> Backend:
        for module in ("torch", "transformers"):
            require(module, "torch", f"the torch back end ({reason})")
        from unspool.backends import torch

        return torch.load(
            source,
            precision=precision,
            device=device,
            threads=threads,
            trust_remote_code=trust_remote_code,
            adapter=adapter,
        )

    if isinstance(source, Checkpoint) and source.gguf:
        if kind == "torch" or device not in (None, "cpu"):
            raise InputError(
                f"{source.name} is a GGUF file, which runs only natively, on the CPU; "
                "for torch or another device, load the original model"
            )
        from unspool.backends import native

        return native.load(source, precision, threads, beside, head=head)

    from_checkpoint = False
    if kind == "torch":
        obstacle: str | None = "torch was asked for"
    elif not isinstance(source, Checkpoint):
        obstacle = "the model is in memory"
    elif device not in (None, "cpu"):
        obstacle = f"the device is {device!r}"
    else:
        from unspool.backends import native

        from_checkpoint, obstacle = True, native.unsupported(source)
        if obstacle is None and trust_remote_code and kind == "auto" and source.config.get("auto_map"):
            obstacle = "trust_remote_code asks for the code that auto_map names"
        if obstacle is None:
            for_context = partial(on_torch, "the request has a context") if kind == "auto" else None
            return native.load(source, precision, threads, beside, for_context, head)
    if isinstance(head, Checkpoint):
        raise InputError(f"the assistant {head.name} needs the native back end, but {obstacle}")
    if kind == "native":
        raise InputError(f"the native back end cannot run this model: {obstacle}")
    if precision in ("int8", "int6", "int4"):
        raise InputError(f"precision={precision!r} needs the native back end, but {obstacle}")
    backend = on_torch(str(obstacle), precision)
    if from_checkpoint:
        logging.getLogger(__name__).info("%s runs on torch, not natively: %s", source.name, obstacle)
    return backend


def _tokenizer(
    source: Any, given: Any, trust_remote_code: bool, adapter: LoraAdapter | None = None
) -> Tokenizer | None:
    """A fine-tune often adds tokens or a chat template, so an adapter's own come before its base model's."""
    if given is not None:
        return load_tokenizer(given, trust_remote_code=trust_remote_code)
    adapter = source.adapter if isinstance(source, Checkpoint) else adapter
    if adapter is None:
        return _own_tokenizer(source, trust_remote_code)
    if not adapter.has_tokenizer:
        if tokenizer := _own_tokenizer(source, trust_remote_code):
            tokenizer.take_template(adapter.folder)
        return tokenizer
    tokenizer = read_tokenizer(adapter.folder, trust_remote_code)
    if tokenizer and not tokenizer.template:
        with suppress(InputError, MissingExtraError):  # Only its template is wanted, and text works without one.
            if (base := _own_tokenizer(source, trust_remote_code)) and base.template:
                tokenizer.take_template(base.template)
    return tokenizer


def _own_tokenizer(source: Any, trust_remote_code: bool) -> Tokenizer | None:
    if isinstance(source, Checkpoint):
        return read_tokenizer(source.gguf or source.folder, trust_remote_code)
    if isinstance(source, Backend):
        return source.default_tokenizer
    if origin := getattr(source, "name_or_path", None):
        with suppress(InputError, MissingExtraError):  # A model in memory may come from anywhere; then it works on ids.
            return load_tokenizer(origin, trust_remote_code=trust_remote_code)
    return None


def _processor_source(source: Any, tokenizer: Any) -> Any:
    if is_processor(tokenizer):
        return tokenizer
    return source.folder if isinstance(source, Checkpoint) else getattr(source, "name_or_path", None)


def _vision(backend: Backend, tokenizer: Tokenizer | None, source: Any, trust_remote_code: bool) -> Vision | Processor:
    """Called at the first image, so that text needs neither a vision tower nor a processor."""
    from unspool.backends.native.backend import NativeBackend
    from unspool.backends.native.context import ContextBackend
    from unspool.backends.native.families import UnsupportedError
    from unspool.backends.native.vision import NativeVision

    if (
        isinstance(backend, NativeBackend)
        and tokenizer
        and (backend.checkpoint.gguf or "vision_config" in backend.config)
    ):
        name = backend.checkpoint.name
        settings = json.loads(source.image_processor.to_json_string()) if is_processor(source) else None
        try:
            return NativeVision(backend, tokenizer, settings)
        except UnsupportedError as reason:
            if not isinstance(backend, ContextBackend):
                raise InputError(f"the native back end cannot show images to {name}: {reason}") from None
            logging.getLogger(__name__).info("%s sees images on torch, not natively: %s", name, reason)
    return _processor(backend, source, trust_remote_code)


def _processor(backend: Backend, source: Any, trust_remote_code: bool) -> Processor:
    if backend.encoder_decoder or not any("vision" in key or "image" in key for key in backend.config):
        raise InputError("this model takes no images: it is not a vision model that continues a chat")
    if not source:
        raise InputError("this model has no image processor; pass a transformers processor as load(tokenizer=)")
    for module in ("torch", "transformers"):
        require(module, "torch", "an image")
    from unspool.backends import torch

    source = source if is_processor(source) else locate(source, None, weights=False)
    return torch.Processor(source, backend.config, trust_remote_code)


def _configs(backend: Backend) -> list[Mapping[str, Any]]:
    return [backend.generation_config, backend.config, backend.config.get("text_config") or {}]


def _end_tokens(backend: Backend, tokenizer: Tokenizer | None, given: Any) -> tuple[int, ...]:
    if given is not None:
        tokens = listed_tokens({"eos_tokens": given}, "eos_tokens")
        check_range("eos_tokens", tokens, backend.vocab_size)
    else:
        tokens = [token for config in _configs(backend) for token in listed_tokens(config, "eos_token_id")]
        tokens += [] if tokenizer is None or tokenizer.eos_token is None else [tokenizer.eos_token]
    return tuple(dict.fromkeys(token for token in tokens if 0 <= token < backend.vocab_size))


def _start_token(backend: Backend, tokenizer: Tokenizer | None, given: int | None) -> int | None:
    size = backend.input_vocab_size or backend.vocab_size
    if given is not None:
        check_range("bos_token", [given], size)
        return given
    known = [tokenizer and tokenizer.bos_token, *(config.get("bos_token_id") for config in _configs(backend))]
    return next((token for token in known if isinstance(token, int) and 0 <= token < size), None)


def _check_draft(target: Backend, draft: Backend, *, same_words: bool) -> None:
    """Two models whose tokenizers agree may pad their vocabularies to different sizes."""
    if target.encoder_decoder or draft.encoder_decoder or draft.cuts(None) != "anywhere":
        raise InputError("draft_model needs two decoder-only models, and a draft model that can be cut anywhere")
    if not same_words and draft.vocab_size != target.vocab_size:
        raise InputError(f"draft_model has {draft.vocab_size} ids, but the model has {target.vocab_size}")


def _default_cache_bytes(backend: Backend) -> int:
    """Room for two full contexts, within half of the memory that this process may use."""
    wanted = max(_SMALLEST_DEFAULT_CACHE, 2 * backend.bytes_needed(backend.context_length or 0))
    memory = usable_memory()
    return wanted if memory is None else min(wanted, memory // 2)

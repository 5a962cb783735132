"""`unspool.load`: from a name, a folder, a model or a back end to an engine."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from unspool.backends import native
from unspool.backends.images import Vision
from unspool.backends.native.backend import NativeBackend
from unspool.backends.native.context import ContextBackend
from unspool.backends.native.encoders.backend import is_encoder, load_encoder
from unspool.backends.native.families import UnsupportedError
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
_LOG = logging.getLogger(__name__)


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

    has_draft = draft_model is not None and draft_model != "none"
    if isinstance(model, Backend) and (backend != "auto" or precision or device or threads) and not has_draft:
        raise InputError("backend, precision, device and threads do not apply to a Backend, which runs as it is")
    if isinstance(model, Backend) and draft_model == "none" and model.prediction_head is not None:
        raise InputError("draft_model='none' cannot take the prediction head out of a Backend, which runs as it is")
    if isinstance(model, Backend) and adapter is not None:
        raise InputError("an adapter cannot be applied to a Backend, which runs as it is")

    opener = _Opener(backend, precision, None if device is None else str(device), threads, trust_remote_code)
    lora = None if adapter is None else open_adapter(adapter)
    source = opener.find(model, revision, lora)
    if _is_assistant(source):
        raise InputError(f"{source.name} is an assistant: load the model that it was made for, with it as draft_model")
    draft_source = opener.find(draft_model) if has_draft else None
    text = _tokenizer(source, tokenizer, trust_remote_code, lora)
    draft_text = _tokenizer(draft_source, None, trust_remote_code) if has_draft else None
    if text is not None and draft_text is not None and not same_vocabulary(text, draft_text):
        raise InputError("draft_model has another vocabulary than the model")
    pooling = pooling_of(source) if isinstance(source, Checkpoint) else None
    if pooling and (has_draft or cache_dir):
        raise InputError(f"{source.name} is made to {pooling.task}, so draft_model and cache_dir do not apply to it")

    try:
        draft = None
        if pooling:
            target = opener.open_pooled(source, pooling, text)
        elif _is_assistant(draft_source):
            target = opener.open(source, lora, head=draft_source)
        else:
            target = opener.open(source, lora, head=draft_model is None)
            if has_draft:
                draft = opener.open(draft_source, beside=target)
                _check_draft(target, draft, same_words=text is not None and draft_text is not None)
        processor = partial(_vision, target, text, _processor_source(source, tokenizer), trust_remote_code)
        images = ImageReader(processor, target.context_length)
        planner = Planner(
            PromptEncoder(target, text, _start_token(target, text, bos_token), images),
            () if pooling else _end_tokens(target, text, eos_tokens),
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
        for opened in opener.opened:
            opened.shutdown()
        raise
    return Engine(planner, owned=opener.opened, disk=disk)


def pooling_of(checkpoint: Checkpoint) -> Pooling | None:
    """None for a model that generates. An adapter's own sentence-transformers files come before its base model's."""
    if checkpoint.gguf:
        return None
    adapter = checkpoint.adapter
    folder = adapter.folder if adapter and (adapter.folder / "modules.json").exists() else checkpoint.folder
    return read_pooling(folder, checkpoint.config, is_encoder=is_encoder(checkpoint))


def _is_assistant(source: Any) -> bool:
    """Whether it is only a prediction head, which needs another model's hidden states."""
    return isinstance(source, Checkpoint) and str(source.config.get("model_type")).endswith("_assistant")


@dataclass
class _Opener:
    """Chooses and opens the back ends of one engine. A source is a checkpoint, a torch module or a back end."""

    kind: str
    precision: str | None
    device: str | None
    threads: int | None
    trust_remote_code: bool
    opened: list[Backend] = field(default_factory=list)

    def find(self, model: Any, revision: str | None = None, adapter: LoraAdapter | None = None) -> Any:
        """The source that an argument of `load` stands for."""
        if isinstance(model, str | os.PathLike):
            checkpoint = open_checkpoint(model, revision, adapter)
            # An unknown architecture often has an unknown tokenizer too, whose error would mislead if it came first.
            if checkpoint.gguf and (obstacle := self._obstacle(checkpoint)):
                raise InputError(
                    f"cannot run {checkpoint.name}: {obstacle}. A GGUF file runs only natively, on the CPU; "
                    "load the original model instead, which torch may run"
                )
            return checkpoint
        if isinstance(model, Backend):
            whole(1)("a Backend's vocab_size, the width of its logits,", getattr(model, "vocab_size", None))
        elif not (hasattr(model, "forward") and hasattr(model, "parameters")):
            raise InputError(
                f"cannot load a {type(model).__name__}: pass a Hub id, a folder, a torch module or a Backend. To wrap "
                "your own model, use from_cached, from_function, from_recurrent or from_stateful of unspool.backends"
            )
        elif str(getattr(getattr(model, "config", None), "model_type", "")).endswith("_assistant"):
            raise InputError("an assistant runs only natively: pass its Hub id or its folder as draft_model")
        return model

    def open(
        self, source: Any, adapter: LoraAdapter | None = None, head: Any = False, beside: Backend | None = None
    ) -> Backend:
        """`head` and `beside` are as in `native.load`."""
        if isinstance(source, Backend):
            if isinstance(head, Checkpoint):
                raise InputError(f"the assistant {head.name} cannot be added to a Backend, which runs as it is")
            return source
        obstacle = self._obstacle(source)
        if obstacle is None:
            may_use_torch = self.kind == "auto" and not source.gguf
            for_context = partial(self._on_torch, source, "the request has a context") if may_use_torch else None
            backend = native.load(source, self.precision, self.threads, beside, for_context, head)
        elif isinstance(head, Checkpoint):
            raise InputError(f"the assistant {head.name} needs the native back end, but {obstacle}")
        elif self.kind == "native":
            raise InputError(f"the native back end cannot run this model: {obstacle}")
        elif self.precision not in (None, "exact"):
            raise InputError(f"precision={self.precision!r} needs the native back end, but {obstacle}")
        else:
            backend = self._on_torch(source, obstacle, self.precision, adapter)
            if not self._asks_for_torch(source):
                _LOG.info("%s runs on torch, not natively: %s", source.name, obstacle)
        self.opened.append(backend)
        return backend

    def open_pooled(self, source: Checkpoint, pooling: Pooling, tokenizer: Tokenizer | None) -> Backend:
        """Open a model that embeds or reranks."""
        if self._asks_for_torch(source):
            raise InputError(f"{source.name} is made to {pooling.task}, which runs only natively, on the CPU")
        if is_encoder(source):
            pooled = load_encoder(source, tokenizer, pooling, self.precision, self.threads)
        else:
            # A pooled decoder is saved as any class, and mostly without a head, which it does not use.
            config = source.config | {"architectures": None, "tie_word_embeddings": True}
            source = replace(source, config=config, generation_config={})
            pooled = PooledBackend(native.load(source, self.precision, self.threads, head=False), pooling)
        self.opened.append(pooled.inner)
        return pooled

    def _asks_for_torch(self, source: Any) -> str | None:
        """The argument of `load`, if any, that rules out the native back end."""
        if self.kind == "torch":
            return "torch was asked for"
        if not isinstance(source, Checkpoint):
            return "the model is in memory"
        return None if self.device in (None, "cpu") else f"the device is {self.device!r}"

    def _obstacle(self, source: Any) -> str | None:
        """Why the source cannot run natively, if it cannot."""
        obstacle = self._asks_for_torch(source) or native.unsupported(source)
        if obstacle is None and self.trust_remote_code and self.kind == "auto" and source.config.get("auto_map"):
            return "trust_remote_code asks for the code that auto_map names"
        return obstacle

    def _on_torch(
        self, source: Any, reason: str, precision: str | None = None, adapter: LoraAdapter | None = None
    ) -> Backend:
        for module in ("torch", "transformers"):
            require(module, "torch", f"the torch back end ({reason})")
        from unspool.backends import torch

        return torch.load(
            source,
            precision=precision,
            device=self.device,
            threads=self.threads,
            trust_remote_code=self.trust_remote_code,
            adapter=adapter,
        )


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
    from unspool.backends.native.vision import NativeVision

    if isinstance(backend, NativeBackend) and backend.may_have_tower and tokenizer:
        name = backend.checkpoint.name
        settings = json.loads(source.image_processor.to_json_string()) if is_processor(source) else None
        try:
            return NativeVision(backend, tokenizer, settings)
        except UnsupportedError as reason:
            if not isinstance(backend, ContextBackend):
                raise InputError(f"the native back end cannot show images to {name}: {reason}") from None
            _LOG.info("%s sees images on torch, not natively: %s", name, reason)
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
    return min(wanted, usable_memory() // 2)

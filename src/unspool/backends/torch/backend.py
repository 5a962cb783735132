"""The back end over a transformers model: it picks a driver for each request and hands logits to the loop."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from unspool.backends.adapters.watch import Watch
from unspool.backends.batches import grouped
from unspool.backends.images import ImageContext
from unspool.backends.openmp import dismiss_idle_workers
from unspool.backends.protocol import Array, Backend, Context, Cuts, Feed, check_fields
from unspool.backends.torch import description, fields
from unspool.backends.torch.conditions import check_request
from unspool.backends.torch.probe import CapabilityProbe, Driver
from unspool.backends.torch.resident import Abilities, ResidentDriver
from unspool.backends.torch.rows import TensorRowOps
from unspool.backends.torch.store import PackedState
from unspool.backends.torch.view import (
    HeadAlone,
    View,
    check_patches,
    fingerprint,
    is_owners,
    output_head,
    runs_owners_code,
)
from unspool.errors import InputError, UnspoolError

_WHOLE_PROMPT_TOKENS = 4096
"""The step of a model that takes the rest of a cut prompt one token at a time."""


@contextmanager
def using_threads(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if before != threads:
        torch.set_num_threads(threads)
    try:
        yield
    finally:
        if before != threads:
            torch.set_num_threads(before)


class TorchBackend(Backend):
    name = "torch"
    threads: int

    def __init__(self, model: Any, *, threads: int | None = None, watched: bool = True) -> None:
        """`watched` says that somebody else holds the model and may change it."""
        if not isinstance(model, transformers.GenerationMixin):
            raise InputError(
                f"{type(model).__name__} does not generate tokens: use its class with a language-model head"
            )
        description.refuse_own_decoding(model)
        check_patches(model)
        self._model = model
        self._runs_owners_code = runs_owners_code(model)
        self._watched = watched
        self._on_cuda = model.device.type == "cuda"
        self._rope = description.rope_switch(model)
        self.threads = threads or torch.get_num_threads()
        self.encoder_decoder = bool(model.config.is_encoder_decoder)
        self._resident: ResidentDriver | None = None
        self._head: HeadAlone | None = None
        self._watch = Watch()
        # The loop's thread has no autocast, so what is tried and recorded here must have none either.
        with self._computing(), torch.autocast(model.device.type, enabled=False):
            self._first = self._choose_driver()
            self._version = 0
            self._rebuild()
        recurrent = self._resident is not None and self._resident.recurrent
        self.context_length = None if recurrent else description.context_length(model)
        self.source_length = description.source_length(model)
        self.input_vocab_size = description.input_vocab_size(model, self.vocab_size)
        self.embedding_size = getattr(description.embedding_table(model), "embedding_dim", None)
        self.block_count = getattr(description.decoder_config(model), "num_hidden_layers", None)
        self.hidden_size = getattr(description.decoder_config(model), "hidden_size", self.embedding_size)
        self._has_mrope = any(hasattr(module, "mrope_section") for module in model.modules())
        self.precision = "exact" if model.dtype == torch.float32 else str(model.dtype).removeprefix("torch.")
        self.config = description.decoder_config(model).to_dict() | {
            key: value for key, value in model.config.to_dict().items() if value is not None
        }
        self.generation_config = description.generation_config(model)
        self.speculates = self._resident is None and self._rope is None
        if self._resident and not self._resident.abilities.continues_in_chunks:
            self.step_tokens = _WHOLE_PROMPT_TOKENS
        if model.device.type != "cpu":
            self.row_ops = TensorRowOps()

    def _choose_driver(self) -> Driver:
        model = self._model
        if self.encoder_decoder and model.main_input_name != "input_ids":
            # There is no audio or image to try it on, so it gets the calls that `generate()` would make, and no others.
            self.vocab_size = description.decoder_config(model).vocab_size
            self._resident = ResidentDriver(View(model), Abilities(batches=True))
            return self._resident
        probe = CapabilityProbe(model)
        self.vocab_size = probe.vocab_size
        if packed := probe.packed():
            return packed
        self._resident = probe.resident()
        return self._resident

    @property
    def method(self) -> str:
        """How requests without a context are run; docs/models.md explains the names."""
        if not isinstance(self._plain, ResidentDriver):
            return "packed"
        able = self._plain.abilities
        if not able.caches:
            return "uncached"
        return "ragged batches" if able.pads_cache else "level batches" if able.batches else "one by one"

    def _drivers(self) -> set[Driver]:
        return {self._first, self._resident or self._first}

    def _rebuild(self) -> None:
        for driver in self._drivers():
            driver.use(View(self._model, driver.attention_name))
        self._head = None
        self._version += 1
        if self._watched:
            self._fingerprint = fingerprint(self._model)
            # The owner's own modules may also read globals, class attributes and objects of any kind.
            self._watch = Watch(*(module for module in self._model.modules() if is_owners(type(module))))

    def _resident_driver(self) -> ResidentDriver:
        if self._resident is None:
            with self._computing():
                self._resident = CapabilityProbe(self._model).resident()
                self._resident.view = View(self._model)
        return self._resident

    @property
    def _plain(self) -> Driver:
        """The driver of requests without a context. Only the resident one gives each sequence a row of its own."""
        return (self._resident or self._first) if self._runs_owners_code else self._first

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """The calling thread may be the owner's, so every setting is put back."""
        # cuDNN's attention takes 50 ms to plan for each new length, and every step has one.
        if had_cudnn := self._on_cuda and torch.backends.cuda.cudnn_sdp_enabled():  # type: ignore[no-untyped-call]
            torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            with using_threads(self.threads), torch.inference_mode():
                yield
        finally:
            if had_cudnn:
                torch.backends.cuda.enable_cudnn_sdp(True)

    def weights_version(self) -> Hashable | None:
        if self._watched and fingerprint(self._model) != self._fingerprint:
            with self._computing():
                self._rebuild()
        version = self._watch.version()
        self._runs_owners_code = runs_owners_code(self._model)
        return None if self._runs_owners_code or version is None else (self._version, version)

    def prepare(self, prompt: list[int] | None, context: Context | None) -> tuple[list[int] | None, Context | None]:
        dismiss_idle_workers()  # The caller is about to wait for the loop.
        if self._watched:
            check_patches(self._model)
        return check_request(self._model, prompt, context)

    def cuts(self, context: Context | None) -> Cuts:
        if self._rope and (self._rope.keeps_changing or self._plain is self._resident):
            return "fixed"
        # The owner may have added a hook since the last step.
        if runs_owners_code(self._model) if self._watched else self._runs_owners_code:
            return "fixed"
        # An image may be attended to in both directions, and its features cannot be split.
        two_way = isinstance(self._plain, ResidentDriver) and self._plain.abilities.two_way_prompt
        images_end = isinstance(context, ImageContext) and self._rope is None
        return "after_prompt" if two_way or (context and not self.encoder_decoder and not images_end) else "anywhere"

    def open(self, context: Context | None) -> Any:
        driver = self._resident_driver() if context or self._runs_owners_code else self._first
        return driver.open(context or None)

    def _driver_of(self, state: Any) -> Any:
        return self._first if isinstance(state, PackedState) else self._resident

    def fork(self, state: Any, length: int) -> Any:
        return self._driver_of(state).fork(state, length)

    def close(self, state: Any) -> None:
        self._driver_of(state).close(state)

    def rest(self) -> None:
        dismiss_idle_workers()

    def shutdown(self) -> None:
        self._model = self._head = None
        self._watch = Watch()
        self.row_ops = type(self.row_ops)()  # It holds the last logits.
        for driver in self._drivers():
            # These hold the weights. The drivers themselves stay, since states may still be closed.
            vars(driver).update(view=None, graphs=None)

    def used_bytes(self) -> int:
        return sum(driver.used_bytes() for driver in self._drivers())

    def bytes_needed(self, length: int, shared: int = 0) -> int:
        return self._plain.bytes_needed(length)

    def supports_field(self, name: str) -> bool:
        if not self._plain.supports_field(name):
            return False
        if name == "steer":
            return bool(self._plain.view.blocks)
        if name == "embeddings":
            return self.embedding_size is not None
        return name != "positions" or self._reads_positions

    @cached_property
    def _reads_positions(self) -> bool:
        with self._computing():
            return CapabilityProbe(self._model).reads_positions()

    def forward(self, feeds: Sequence[Feed]) -> list[Array]:
        with_fields = [feed for feed in feeds if feed.optional_fields()]
        check_fields(self, with_fields)
        for feed in with_fields:
            fields.check_values(feed, self, self._has_mrope, self.block_count or 0)
        groups = grouped(feeds, self._call_key)
        with self._computing():
            outputs = [self._export(self._driver_of(group[0].state).forward(group)) for group in groups]
            for feed in with_fields:
                for layer in set(feed.layers):
                    feed.hidden_states[layer] = self._export(feed.hidden_states[layer])
        if outputs and isinstance(self.row_ops, TensorRowOps):
            outputs = self.row_ops.join(outputs)
        by_feed = {}
        for group, logits in zip(groups, outputs, strict=True):
            for feed, end in zip(group, accumulate(feed.rows for feed in group), strict=True):
                by_feed[id(feed)] = logits[end - feed.rows : end]
        return [by_feed[id(feed)] for feed in feeds]

    def _call_key(self, feed: Feed) -> Hashable:
        """Equal for feeds that go to a driver together. A model takes its frequencies from a call's last position."""
        end = feed.state.length + len(feed.tokens)
        return self._driver_of(feed.state), self._rope.frequencies(end) if self._rope else 0

    def _export(self, values: Tensor) -> Array:
        values = values.float().contiguous()
        return values if isinstance(self.row_ops, TensorRowOps) else values.cpu().numpy()

    def head(self, hidden: Array, vocab: NDArray[np.int32] | None = None) -> Array:
        self._require_decoder_only()
        with self._computing():
            self._head = self._head or HeadAlone(self._model)
            logits = self._head(hidden if isinstance(hidden, Tensor) else torch.tensor(hidden))
            return self._export(logits if vocab is None else logits[:, torch.tensor(vocab, dtype=torch.int64)])

    def head_weights(self) -> NDArray[np.float32]:
        self._require_decoder_only()
        head: Any = output_head(self._model)
        weights: NDArray[np.float32] = head.weight.detach().float().cpu().numpy()
        weights.flags.writeable = False  # It may be the model's own memory.
        return weights

    def _require_decoder_only(self) -> None:
        if self.encoder_decoder:
            raise UnspoolError("the head alone is offered for decoder-only models")

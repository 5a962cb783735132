"""The back-end protocol over the compiled model."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from unspool import _native
from unspool.backends.images import ImageContext
from unspool.backends.native import cpu
from unspool.backends.native.cost import Cost, weight_count
from unspool.backends.native.long_rope import LongRopeModel
from unspool.backends.native.model import Attention, Model, Recurrence, ShortConv, describe
from unspool.backends.native.packing import store
from unspool.backends.native.packing.checksums import refuse_changed
from unspool.backends.native.prediction_head import PackedHead
from unspool.backends.native.sources import Source
from unspool.backends.protocol import Array, Backend, Context, Feed, check_fields
from unspool.checkpoint import Checkpoint
from unspool.errors import InputError
from unspool.machine import thread_pool

if TYPE_CHECKING:
    from unspool.backends.state_codec import StateCodec

_COSTLY_LOGITS = 0.04
"""If a prediction head's logits cost more than this share of a step, it computes only some, and so misses tokens."""


class NativeBackend(Backend):
    name = "native"
    supports_vocab = True
    same_bits = True
    speculates = True
    threads: int

    def __init__(
        self,
        checkpoint: Checkpoint,
        source: Source,
        model: Model,
        precision: str,
        threads: int,
        pool: _native.Pool | None,
        head: PackedHead | None,
    ) -> None:
        instruction_set = cpu.instruction_set()
        packed = store.packed_weights(checkpoint, source, model, precision, threads)
        pool = pool or thread_pool(_native.Pool, threads)
        self.pool: _native.Pool | None = pool
        head_arguments = None if head is None else (describe(head.model), *head.packed)
        self._model: Any = _native.Model(describe(model), *packed, instruction_set, pool, head_arguments)
        self.draft_bytes = self._model.draft_bytes
        self.checkpoint = checkpoint
        self.refuse_changed = partial(refuse_changed, source.files, source.checksums, checkpoint.name)
        """Call it before more of the checkpoint is loaded, as for pictures, so that two versions never mix."""
        self.may_have_tower = checkpoint.gguf is not None or "vision_config" in checkpoint.config
        self.towers: list[_native.Encoder] = []
        """Vision towers that run on its threads, and that end with it."""
        if model.long_rope is not None:
            longest_short, rope = model.long_rope
            long = _native.Model(describe(model.with_rope(rope)), *packed, instruction_set, pool)
            self._model = LongRopeModel(self._model, long, longest_short)
        self._sources: list[tuple[Model, store.Packed]] = [(model, packed), *([head] if head else [])]
        self._cost = Cost(model, precision, instruction_set, threads)
        self.step_tokens = self._cost.step_tokens(0)
        self.trimmable_length = _trimmable_length(model)
        self._fields = _supported_fields(model)
        self.embedding_size = model.width
        self.weight_bytes = sum(len(each.data) for _, each in self._sources)
        self.vocab_size = model.vocab
        self.context_length = model.context
        self.precision = precision
        self.cache_precision = packed.tensors[store.CACHE][2]
        self.instruction_set = instruction_set
        self.threads = threads
        self.config = checkpoint.config
        self.generation_config = checkpoint.generation_config
        if head is not None:
            logits_share = weight_count(head.model.head.matrix) / self._cost.weights_read(1)
            self.prediction_head = _HeadBackend(self._model, model.vocab, logits_share > _COSTLY_LOGITS)

    def prepare(self, prompt: list[int] | None, context: Context | None) -> tuple[list[int] | None, Context | None]:
        if isinstance(context, ImageContext):
            raise InputError("the native back end cannot take this model's images: load with backend='auto' or 'torch'")
        if context and not is_tokenizer_output(prompt, context):
            keys = ", ".join(map(repr, context))
            raise InputError(f"the native back end takes no context, but got {keys}: load with backend='torch'")
        return prompt, None

    def supports_field(self, name: str) -> bool:
        return name in self._fields

    def open(self, context: Context | None) -> Any:
        return self._model.open()

    def forward(self, feeds: Sequence[Feed]) -> Sequence[Array]:
        check_fields(self, feeds)
        logits: list[Array] = self._model.forward(feeds)
        self.step_tokens = self._cost.step_tokens(max([feed.state.length for feed in feeds], default=0))
        return logits

    def fork(self, state: Any, length: int) -> Any:
        return self._model.fork(state, length)

    def close(self, state: Any) -> None:
        self._model.close(state)

    def shutdown(self) -> None:
        self.pool, self._sources = None, []
        for model in (self._model, *self.towers):
            model.shutdown()

    def state_codec(self) -> "StateCodec | None":
        from unspool.backends.native.state_codec import LongRopeCodec, NativeCodec, identity

        if not self._sources:
            return None
        key = b"".join(identity(*source, self.precision, self.instruction_set) for source in self._sources)
        codec = LongRopeCodec if isinstance(self._model, LongRopeModel) else NativeCodec
        return codec(self._model, key)

    def used_bytes(self) -> int:
        return int(self._model.used_bytes())

    def bytes_needed(self, length: int, shared: int = 0) -> int:
        return int(self._model.bytes_needed(length, shared))

    def bytes_to_feed(self, feed: Feed) -> int:
        return int(self._model.growth(feed.state, len(feed.tokens), feed.tentative))

    def relative_reads(self, tokens: int) -> float:
        return self._cost.weights_read(tokens) / self._cost.weights_read(1)

    def head(self, hidden: Array, vocab: NDArray[np.int32] | None = None) -> Array:
        rows = np.require(hidden, np.float32, ["C", "A"])
        if rows.ndim != 2:
            raise InputError(f"hidden states must be [rows, width], not {list(rows.shape)}")
        return self._model.head(rows, vocab)

    def head_weights(self) -> NDArray[np.float32]:
        return np.asarray(self._model.head_weights())


class _HeadBackend(Backend):
    """A compiled model's prediction head. Its memory counts in the model's."""

    name = "prediction head"

    def __init__(self, model: _native.Model, vocab_size: int, supports_vocab: bool) -> None:
        self._model = model
        self.vocab_size = vocab_size
        self.supports_vocab = supports_vocab

    def open(self, context: Context | None) -> Any:
        raise InputError("a prediction head has no states of its own: fork one of the model's")

    def forward(self, feeds: Sequence[Feed]) -> Sequence[Array]:
        return self._model.forward(feeds, drafts=True)

    def fork(self, state: Any, length: int) -> Any:
        return self._model.fork(state, length)

    def close(self, state: Any) -> None:
        self._model.close(state)

    def bytes_to_feed(self, feed: Feed) -> int:
        return self._model.growth(feed.state, len(feed.tokens), len(feed.tokens))


def is_tokenizer_output(prompt: list[int] | None, context: Context) -> bool:
    """Whether a context is just a tokenizer's output for the prompt, which tells the model nothing more."""
    if not prompt or not set(context) <= {"input_ids", "attention_mask"}:
        return False
    plain = {"input_ids": prompt, "attention_mask": [1] * len(prompt)}
    return all(np.array_equal(row, plain[key]) or np.array_equal(row, [plain[key]]) for key, row in context.items())


def _is_recurrent(model: Model) -> bool:
    return any(isinstance(layer.op, Recurrence | ShortConv) for layer in model.layers)


def _attention_ops(model: Model) -> list[Attention]:
    return [layer.op for layer in model.layers if isinstance(layer.op, Attention)]


def _trimmable_length(model: Model) -> int | None:
    """A recurrent state can never be cut back. Keys in a window can be, but only until the window slides."""
    if _is_recurrent(model):
        return 0
    limits = [op.window for op in _attention_ops(model) if op.window]
    if model.long_rope is not None:
        limits.append(model.long_rope[0])
    return min(limits, default=None)


def _supported_fields(model: Model) -> set[str]:
    if model.long_rope is not None:
        return {"layers", "steer"}  # A sequence that grows long is computed again from its tokens alone.
    fields = {"layers", "steer", "embeddings"}
    if model.positions or any(op.rope for op in _attention_ops(model)):
        fields.add("positions")
    if not _is_recurrent(model):
        fields.add("spans")
    return fields

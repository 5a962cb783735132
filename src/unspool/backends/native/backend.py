"""The back-end protocol over the compiled model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unspool import _native
from unspool.backends.images import ImageContext
from unspool.backends.native.cost import Cost
from unspool.backends.native.long_rope import LongRopeModel
from unspool.backends.native.model import Attention, Convolution, Model, describe, walk
from unspool.backends.native.packing import store
from unspool.backends.native.sources import Source
from unspool.backends.protocol import Array, Backend, Context, Feed
from unspool.checkpoint import Checkpoint
from unspool.errors import InputError


def _trimmable_length(model: Model) -> int | None:
    """A recurrent state can never be cut back, and a window's pages are there until it slides."""
    nodes = list(walk(model.layers))
    if any(isinstance(node, Convolution) for node in nodes):  # Every recurrent operation has one.
        return 0
    limits = [node.window for node in nodes if isinstance(node, Attention) and node.window]
    if model.long_rope is not None:
        limits.append(model.long_rope[0])
    return min(limits, default=None)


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
        instruction_set: str,
        threads: int,
        pool: _native.Pool | None = None,
    ) -> None:
        packed = store.packed_weights(checkpoint, source, model, precision, threads)
        pool = pool or _native.Pool(threads)
        self.pool: _native.Pool | None = pool
        self._model: Any = _native.Model(describe(model), *packed, instruction_set, pool)
        if model.long_rope is not None:
            longest_short, rope = model.long_rope
            long = _native.Model(describe(model.with_rope(rope)), *packed, instruction_set, pool)
            self._model = LongRopeModel(self._model, long, longest_short)
        self._cost = Cost(model, precision, instruction_set, threads)
        self.step_tokens = self._cost.step_tokens(0)
        self.trimmable_length = _trimmable_length(model)
        self.weight_bytes = len(packed.data)
        self.vocab_size = model.vocab
        self.context_length = model.context
        self.precision = precision
        self.instruction_set = instruction_set
        self.threads = threads
        self.config = checkpoint.config
        self.generation_config = checkpoint.generation_config

    def prepare(self, prompt: list[int] | None, context: Context | None) -> tuple[list[int] | None, Context | None]:
        if isinstance(context, ImageContext):
            raise InputError("the native back end takes no images: load with backend='auto' or 'torch'")
        if context:
            keys = ", ".join(map(repr, context))
            raise InputError(f"the native back end takes no context, but got {keys}: load with backend='torch'")
        return prompt, None

    def open(self, context: Context | None) -> Any:
        return self._model.open()

    def forward(self, feeds: Sequence[Feed]) -> Sequence[Array]:
        logits: list[Array] = self._model.forward(feeds, True)
        self.step_tokens = self._cost.step_tokens(max([feed.state.length for feed in feeds], default=0))
        return logits

    def fork(self, state: Any, length: int) -> Any:
        return self._model.fork(state, length)

    def close(self, state: Any) -> None:
        self._model.close(state)

    def shutdown(self) -> None:
        self.pool = None
        self._model.shutdown()

    def used_bytes(self) -> int:
        return int(self._model.used_bytes())

    def bytes_needed(self, length: int, shared: int = 0) -> int:
        return int(self._model.bytes_needed(length, shared))

    def bytes_to_feed(self, feed: Feed) -> int:
        return int(self._model.growth(feed.state, len(feed.tokens), feed.tentative))

    def relative_reads(self, tokens: int) -> float:
        return self._cost.weights_read(tokens) / self._cost.weights_read(1)

    def hidden(self, feeds: Sequence[Feed]) -> Sequence[Array]:
        states: list[Array] = self._model.forward(feeds, False)
        return states

    def head(self, hidden: Array, vocab: NDArray[np.int32] | None = None) -> Array:
        rows = np.require(hidden, np.float32, ["C", "A"])
        if rows.ndim != 2:
            raise InputError(f"hidden states must be [rows, width], not {list(rows.shape)}")
        return self._model.head(rows, vocab)

    def head_weights(self) -> NDArray[np.float32]:
        return np.asarray(self._model.head_weights())

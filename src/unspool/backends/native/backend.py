"""The back-end protocol over the compiled model."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from unspool import _native
from unspool.backends.native import cpu, store
from unspool.backends.native.shape import Shape, UnsupportedError, read_shape
from unspool.backends.native.tensors import weight_files
from unspool.backends.protocol import Array, Backend, Context, Feed
from unspool.checkpoint import Checkpoint
from unspool.errors import InputError

PRECISIONS = ("int8", "int4", "exact")

# Products a second on one thread, for integers and for floats, with room to spare on an ordinary CPU of each family.
_PACE = {"portable": (3e9, 3e9), "avx512_vnni": (2e11, 5e10)}
_USUAL_PACE = (6e10, 2e10)
_STEP_SECONDS = 0.4


def unsupported(checkpoint: Checkpoint) -> str | None:
    """Say why the native back end cannot run the whole checkpoint, if it cannot."""
    try:
        _runnable_shape(checkpoint)
    except UnsupportedError as reason:
        return str(reason)
    return None


def load(checkpoint: Checkpoint, precision: str | None = None, threads: int | None = None) -> Backend:
    """Open a checkpoint, packing its weights first if the cache lacks them."""
    precision = "int8" if precision is None else precision
    if precision not in PRECISIONS:
        raise InputError(f"precision must be one of {', '.join(PRECISIONS)} on the native back end, not {precision!r}")
    try:
        shape = _runnable_shape(checkpoint)
    except UnsupportedError as reason:
        raise InputError(f"the native back end cannot run {checkpoint.name}: {reason}") from None
    return NativeBackend(checkpoint, shape, precision, cpu.instruction_set(), cpu.thread_count(threads))


def _runnable_shape(checkpoint: Checkpoint) -> Shape:
    shape = read_shape(checkpoint.config)
    if not weight_files(checkpoint.folder):
        raise UnsupportedError("it has no model.safetensors or model.safetensors.index.json")
    if (checkpoint.folder / "adapter_config.json").exists():
        raise UnsupportedError("it has an adapter_config.json; merge the adapter into the weights first")
    return shape


class NativeBackend(Backend):
    name = "native"
    supports_vocab = True
    same_bits = True
    speculates = True

    def __init__(self, checkpoint: Checkpoint, shape: Shape, precision: str, instruction_set: str, threads: int):
        packed = store.packed_weights(checkpoint, shape, precision, threads)
        self._model = _native.Model(shape, packed.data, packed.tensors, instruction_set, threads)
        self._page_bytes = self._model.page_bytes
        self.weight_bytes = len(packed.data)
        self.vocab_size = shape.vocab
        self.context_length = shape.context
        self.precision = precision
        self.instruction_set = instruction_set
        self.threads = threads
        self.config = checkpoint.config
        self.generation_config = checkpoint.generation_config
        integer_pace, float_pace = (pace * threads for pace in _PACE.get(instruction_set, _USUAL_PACE))
        self._token_seconds = shape.products_per_token() / (float_pace if precision == "exact" else integer_pace)
        self._position_seconds = 2 * shape.heads * shape.head_size * len(shape.windows) / float_pace
        self._size_step(0)

    def _size_step(self, depth: int) -> None:
        """Keep a step short, so that cancellation is prompt. Attention makes a token dearer the deeper it lies."""
        affordable = int(_STEP_SECONDS / (self._token_seconds + depth * self._position_seconds))
        self.step_tokens = max(16, min(512, affordable // 16 * 16))

    def prepare(self, prompt: list[int] | None, context: Context | None) -> tuple[list[int] | None, Context | None]:
        if context:
            keys = ", ".join(map(repr, context))
            raise InputError(f"the native back end takes no context, but got {keys}: load with backend='torch'")
        return prompt, None

    def open(self, context: Context | None) -> _native.State:
        return self._model.open()

    def forward(self, feeds: Sequence[Feed]) -> Sequence[Array]:
        logits = self._model.forward(feeds, True)
        self._size_step(max([feed.state.length for feed in feeds], default=0))
        return logits

    def fork(self, state: _native.State, length: int) -> _native.State:
        return self._model.fork(state, length)

    def close(self, state: _native.State) -> None:
        self._model.close(state)

    def shutdown(self) -> None:
        self._model.shutdown()

    def used_bytes(self) -> int:
        return self._model.used_bytes()

    def bytes_needed(self, length: int, shared: int = 0) -> int:
        # A page that the fork point cuts is copied on the first write, so only whole pages count as shared.
        pages = -(-length // _native.PAGE_TOKENS) - min(shared, length) // _native.PAGE_TOKENS
        return pages * self._page_bytes

    def hidden(self, feeds: Sequence[Feed]) -> Sequence[Array]:
        return self._model.forward(feeds, False)

    def head(self, hidden: Array, vocab: NDArray[np.int32] | None = None) -> Array:
        rows = np.require(hidden, np.float32, ["C", "A"])
        if rows.ndim != 2:
            raise InputError(f"hidden states must be [rows, width], not {list(rows.shape)}")
        return self._model.head(rows, vocab)

    def head_weights(self) -> NDArray[np.float32]:
        return self._model.head_weights()

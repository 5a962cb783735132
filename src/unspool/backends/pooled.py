"""A model whose one row for a text is its pooled hidden states. To the loop, that row is like any row of logits."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unspool.backends.protocol import Array, Backend, Context, Cuts, Feed
from unspool.checkpoint.pooling import Pooling
from unspool.checkpoint.tensors import Floats
from unspool.errors import InputError

UNPOOLED = "unpooled"
"""The setting of a feed that says how many leading tokens the pooling leaves out."""
SECOND_TYPE = "second type"
"""The setting of a feed that says where the tokens of type 1 begin."""

_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda values: values,
    "Tanh": np.tanh,
    "Sigmoid": lambda values: np.exp(-np.logaddexp(0, -values)),
}
# The attributes that describe the inner model.
_SHARED = ("name", "precision", "cache_precision", "instruction_set", "threads", "config", "same_bits")


class PooledBackend(Backend):
    def __init__(self, inner: Backend, pooling: Pooling) -> None:
        self.inner, self.pooling = inner, pooling
        for name in _SHARED:
            setattr(self, name, getattr(inner, name))
        self.weight_bytes = getattr(inner, "weight_bytes", 0)
        self.step_tokens = inner.step_tokens
        self.input_vocab_size = inner.vocab_size
        self.context_length = min(filter(None, (pooling.length, inner.context_length)), default=None)
        self.vocab_size = len(pooling.modes) * (inner.embedding_size or 0)
        for weights, _, _ in pooling.dense:
            if weights.shape[1] != self.vocab_size:
                raise InputError(f"a Dense module takes {weights.shape[1]} values, but it would get {self.vocab_size}")
            self.vocab_size = len(weights)

    def open(self, context: Context | None) -> Any:
        return self.inner.open(None)

    def forward(self, feeds: Sequence[Feed]) -> Sequence[Array]:
        nothing = np.empty((0, self.vocab_size), np.float32)
        pairs = zip(feeds, self.inner.hidden(feeds), strict=True)
        rows = [self._row(states, feed.settings.get(UNPOOLED, 0)) if feed.rows else nothing for feed, states in pairs]
        self.step_tokens = self.inner.step_tokens
        return rows

    def cuts(self, context: Context | None) -> Cuts:
        return self.inner.cuts(None) if self.pooling.modes == ("lasttoken",) else "after_prompt"

    def fork(self, state: Any, length: int) -> Any:
        return self.inner.fork(state, length)

    def close(self, state: Any) -> None:
        self.inner.close(state)

    def used_bytes(self) -> int:
        return self.inner.used_bytes()

    def bytes_needed(self, length: int, shared: int = 0) -> int:
        return self.inner.bytes_needed(length, shared)

    def _row(self, states: Floats, unpooled: int) -> Floats:
        """Each text is summed alone and without BLAS, so that its bits depend on nothing else."""
        first = min(unpooled, len(states) - 1)
        vector = np.concatenate([_pool(mode, states[first:], first) for mode in self.pooling.modes])
        for weights, bias, activation in self.pooling.dense:
            vector = _ACTIVATIONS[activation]((weights * vector).sum(axis=1) + bias)
        return _ACTIVATIONS[self.pooling.score_activation](vector)[None]


def _pool(mode: str, states: Floats, first: int) -> Any:
    """`states` is [tokens, width], from position `first` on."""
    if mode in ("cls", "lasttoken"):
        return states[0 if mode == "cls" else -1]
    if mode == "max":
        return states.max(axis=0)
    if mode == "weightedmean":
        weights = np.arange(first + 1, first + 1 + len(states), dtype=np.float32)
        return (states * weights[:, None]).sum(axis=0) / weights.sum()
    return states.sum(axis=0) / (len(states) if mode == "mean" else len(states) ** 0.5)

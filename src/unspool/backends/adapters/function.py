"""A back end from a function of all the tokens so far."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unspool.backends.adapters.arrays import ids_like, is_module, without_gradients
from unspool.backends.adapters.base import Adapter, UserCall
from unspool.backends.protocol import Array, Backend, Context, Feed, check_fields


def from_function(fn: Callable[..., Any], vocab_size: int, *, context_length: int | None = None) -> Backend:
    """Wrap `fn(tokens) -> logits`, which sees the whole sequence at every step.

    `tokens` is a list of ids, or a tensor [1, T] where `fn` is a torch module. The logits are those of the next token,
    [vocab_size], or those after every token, [T, vocab_size] or [1, T, vocab_size].
    """
    return FunctionBackend(UserCall(fn, "fn", "tokens"), vocab_size, context_length)


@dataclass
class _History:
    context: Context | None
    tokens: list[int]

    @property
    def length(self) -> int:
        return len(self.tokens)


class FunctionBackend(Adapter):
    name = "function"

    def __init__(self, call: UserCall, vocab_size: int, context_length: int | None) -> None:
        super().__init__([call], vocab_size, context_length)
        self._call = call

    def open(self, context: Context | None) -> _History:
        return _History(context, [])

    def fork(self, state: _History, length: int) -> _History:
        return _History(state.context, state.tokens[:length])

    def forward(self, feeds: Sequence[Feed]) -> list[Array]:
        check_fields(self, feeds)
        with without_gradients():
            return [self._advance(feed) for feed in feeds]

    def _advance(self, feed: Feed) -> Array:
        state: _History = feed.state
        state.tokens.extend(feed.tokens)
        logits = np.empty((feed.rows, self.vocab_size), np.float32)
        missing = feed.rows
        while missing:
            tokens = state.tokens[: state.length - feed.rows + missing]
            function = self._call.function
            output = self._call(state.context, ids_like([tokens], function) if is_module(function) else tokens)
            [rows] = self.read_logits(output, self._call, len(tokens), missing)
            logits[missing - len(rows) : missing] = rows
            missing -= len(rows)
        return logits

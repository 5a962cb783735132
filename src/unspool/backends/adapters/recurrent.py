"""A back end from a step function and its state."""

from collections.abc import Callable, Hashable
from typing import Any

from unspool.backends.adapters import arrays
from unspool.backends.adapters.base import Adapter, check_batch_axis
from unspool.backends.adapters.calls import UserCall
from unspool.backends.adapters.rows import CacheRows
from unspool.backends.batches import Batch, Work
from unspool.backends.protocol import Backend, Context
from unspool.errors import InputError


def from_recurrent(
    step: Callable[..., Any],
    initial_state: Any,
    vocab_size: int,
    *,
    batch_axis: int | None = None,
    prefix_cache: bool = False,
    context_length: int | None = None,
) -> Backend:
    """Wrap `step(token, state) -> (logits, state)`, which takes one id and may change the state in place.

    `initial_state` is any nesting of arrays or tensors, or a callable that makes one. With `batch_axis`, each array has
    size 1 on that axis, and `step` gets B ids as an array, gets B states joined on that axis, and returns logits
    [B, vocab_size]. Set `prefix_cache` only if the weights no longer change.
    """
    return RecurrentBackend(step, initial_state, vocab_size, batch_axis, prefix_cache, context_length)


class RecurrentBackend(Adapter):
    name = "recurrent"
    _starts_alone = True

    def __init__(
        self,
        step: Callable[..., Any],
        initial_state: Any,
        vocab_size: int,
        batch_axis: int | None,
        prefix_cache: bool,
        context_length: int | None,
    ) -> None:
        make = initial_state if callable(initial_state) else lambda: initial_state
        self._initial = UserCall(make, "initial_state")
        user_calls = [UserCall(step, "step", "token", "state"), self._initial]
        super().__init__(user_calls, vocab_size, context_length, batched=batch_axis is not None)
        self._batch_axis = check_batch_axis(batch_axis)
        self.cache_rows = CacheRows(batch_axis)
        self._prefix_cache = prefix_cache

    def weights_version(self) -> Hashable | None:
        return 0 if self._prefix_cache else None

    def _new_cache(self, context: Context | None, rows: int) -> Any:
        return self.cache_rows.copy(self._initial(context))

    def _longest_piece(self, work: Work) -> int:
        return 1

    def _call(self, batch: Batch, ids: list[list[int]], context: Context | None) -> Any:
        tokens = [token for [token] in ids]
        example = next(arrays.arrays_in(batch.cache), next(filter(arrays.is_module, self.behind), None))
        output = self._step(context, arrays.ids_like(tokens, example) if self._batched else tokens[0], batch.cache)
        if not isinstance(output, tuple | list) or len(output) != 2:
            raise InputError(f"step(token, state) must return (logits, state), not a {type(output).__name__}")
        logits, batch.cache = output
        if (axis := self._batch_axis) is not None:
            for array in self.cache_rows.own_arrays(batch.cache):
                if not -array.ndim <= axis < array.ndim or array.shape[axis] != batch.rows:
                    raise InputError(
                        f"each array of the state needs size {batch.rows} on batch_axis {axis}, not {list(array.shape)}"
                    )
        return logits

"""A back end from a function of all the tokens so far."""

from collections.abc import Callable, Hashable
from typing import Any

from unspool.backends.adapters import calls, probe
from unspool.backends.adapters.arrays import ids_like, is_module
from unspool.backends.adapters.base import WHOLE_PROMPTS, Adapter
from unspool.backends.batches import Batch, RowState, Work
from unspool.backends.protocol import Backend, Context, Feed


def from_function(
    fn: Callable[..., Any], vocab_size: int, *, batched: bool = False, context_length: int | None = None
) -> Backend:
    """Wrap `fn(tokens) -> logits`, which sees the whole sequence at every step.

    `tokens` is a list of ids, or a tensor [1, T] where `fn` is a torch module. The logits are those of the next token,
    [vocab_size], or those after every token, [T, vocab_size] or [1, T, vocab_size]. If `batched`, it takes ids [B, T]
    and returns [B, vocab_size] or [B, T, vocab_size].
    """
    return FunctionBackend([calls.UserCall(fn, "fn", "tokens")], vocab_size, context_length, batched=bool(batched))


class FunctionBackend(Adapter):
    """It has no cache, so a state is only its tokens, and can be cut back."""

    name = "function"
    step_tokens = WHOLE_PROMPTS

    def fork(self, state: RowState, length: int) -> RowState:
        tokens = state.tokens[:length]
        return RowState(state.context, state.context_keys, tokens, len(tokens))

    def _check(self, feed: Feed) -> None:
        if self._batched:
            probe.check_batching(self, feed, "fn must treat the rows of ids[B, T] apart", has_cache=False)

    def _new_cache(self, context: Context | None, rows: int) -> None:
        return None

    def _longest_piece(self, work: Work) -> int:
        return len(work.state.tokens)

    def _set_drafts_apart(self, work: Work) -> None:
        pass

    def _call_key(self, work: Work) -> Hashable:
        return work.end, work.state.context_keys

    def _gather(self, states: list[RowState]) -> Batch:
        return Batch(None, [state.length for state in states])

    def _ids(self, group: list[Work]) -> list[list[int]]:
        return [work.state.tokens[: work.end] for work in group]

    def _call(self, batch: Batch, ids: list[list[int]], context: Context | None) -> Any:
        takes_array = self._batched or is_module(self._step.function)
        return self._step(context, ids_like(ids, next(iter(self.behind), None)) if takes_array else ids[0])

    def _advance(self, group: list[Work]) -> None:
        if not any(work.rows for work in group):
            for work in group:
                work.state.length = work.end
            return
        super()._advance(group)

    def _expects_another_call(self, work: Work) -> bool:
        return False  # Under a window, every call may have the same length.

"""A back end from a step that takes a batch of ids and a cache of the model's own."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from unspool.backends.adapters import arrays, probe
from unspool.backends.adapters.base import WHOLE_PROMPTS, Adapter, Batch, RowState, Work
from unspool.backends.adapters.calls import UserCall
from unspool.backends.adapters.watch import Watch
from unspool.backends.protocol import Array, Backend, Context, Cuts, Feed
from unspool.errors import InputError

_MOST_SINGLE_STEPS = 16
"""Where the cache takes only single tokens, a longer run is computed from the start, in one call."""
_TRIAL_TOKENS = 6
_BFLOAT16_STEP = 2**-7


def from_cached(
    step: Callable[..., Any],
    new_cache: Callable[..., Any],
    vocab_size: int,
    *,
    select: Callable[..., Any] | None = None,
    prefix_cache: bool | None = None,
    context_length: int | None = None,
) -> Backend:
    """Wrap `step(ids[B, T], cache) -> logits[B, T, V]`, which advances `cache` in place.

    `new_cache(B)` makes an empty cache, which may be any object. `select(cache, rows)` returns a cache of those rows,
    and is needed only where the batch axes cannot be found. The prefix cache is on where it is known to be safe.
    `prefix_cache=True` turns it on in any case, so set that only if the weights no longer change.
    """
    return CachedBackend(step, new_cache, vocab_size, select, prefix_cache, context_length)


class Cutting(NamedTuple):
    """Which cuts of a sequence have been seen to give the logits of one token a call."""

    any_start: bool = False
    """Any number of tokens into an empty cache."""
    any_chunk: bool = False
    """Several tokens into a cache that holds some."""


class CachedBackend(Adapter):
    name = "cached"
    batches_by_length = resumes_prompts = True
    step_tokens = WHOLE_PROMPTS
    _advice = (
        "step must treat the rows of ids[B, T] apart, and keep all its state in the cache. If the cache's rows are "
        "not along an axis of each array, pass select(cache, rows)"
    )

    def __init__(
        self,
        step: Callable[..., Any],
        new_cache: Callable[..., Any],
        vocab_size: int,
        select: Callable[..., Any] | None,
        prefix_cache: bool | None,
        context_length: int | None,
    ) -> None:
        self._make_cache = UserCall(new_cache, "new_cache", "batch_size")
        user_calls = [UserCall(step, "step", "ids", "cache"), self._make_cache]
        super().__init__(user_calls, vocab_size, context_length, batched=True)
        self._select_rows = None if select is None else UserCall(select, "select", "cache", "rows")
        self._prefix_cache = prefix_cache
        self._watch = Watch(step, new_cache) if prefix_cache is None else None
        self._version: int | None = None
        self._cuttings: dict[Hashable, Cutting] = {}
        """By context, since a setting may decide whether the step depends on its cuts."""
        self._example: Any = None

    def cuts(self, context: Context | None) -> Cuts:
        return "anywhere" if self._prefix_cache else "after_prompt"

    def weights_version(self) -> Hashable | None:
        if self._watch is None:
            return 0 if self._prefix_cache else None
        if (version := self._watch.version()) != self._version:
            self._version = version
            self._cuttings.clear()
        is_safe = not self._has_traced and all(cutting.any_chunk for cutting in self._cuttings.values())
        return version if is_safe else None

    def forward(self, feeds: Sequence[Feed]) -> list[Array]:
        # The cuts are tried only when a state from the prefix cache comes, which spares most users those calls.
        for feed in filter(_resumes, feeds) if self._watch else ():
            with self._computing():
                if self._has_traced or not self._find_cutting(feed).any_chunk:
                    self._restart(feed)
        starting = [feed for feed in feeds if feed.state.length < feed.prompt_length]
        if len(set(map(self._start_key, starting))) > 1:
            for feed in starting:  # What the prefix cache saves them once, running apart would cost in every step.
                self._restart(feed)
        return super().forward(feeds)

    def _start_key(self, feed: Feed) -> Hashable:
        """Prompts that differ in it could never share a call again."""
        return feed.state.batch if self._select_rows and self._watch else None

    def _check(self, feed: Feed) -> None:
        with self._watch.trial() if self._watch else nullcontext():
            probe.check_batching(self, feed, self._advice, learns=self._select_rows is None)
        if self._prefix_cache and not self._find_cutting(feed).any_start:
            raise InputError(
                "prefix_cache=True needs a step whose logits do not depend on how a sequence is cut into calls, but a "
                "prompt in one call gave other logits than one token a call"
            )

    def _new_cache(self, context: Context | None, rows: int) -> Any:
        cache = self._make_cache(context, rows)
        tensors = [*self.behind, *filter(arrays.is_tensor, self.cache_rows.own_arrays(cache))]
        self._example = tensors[0] if tensors else None
        return cache

    def _call(self, batch: Batch, ids: list[list[int]], context: Context | None) -> Any:
        output = self._step(context, arrays.ids_like(ids, self._example), batch.cache)
        if type(output) is not tuple or len(output) != 2:
            return output
        if output[1] is batch.cache:
            return output[0]
        if isinstance(output[1], dict | None) or getattr(output[1], "ndim", None) == 0:  # Traces, or a loss.
            return output
        raise InputError(
            f"step(ids, cache) returned a {type(output[1]).__name__} after the logits, where only a dict of traces may "
            "stand. It must change the cache in place, so keep a new one in a list or dict that new_cache makes"
        )

    def _call_key(self, work: Work) -> Hashable:
        state = work.state
        return state.length, work.size, state.context_keys, state.batch if self._select_rows else None

    def _select(self, first: Batch, states: list[RowState]) -> Any:
        if self._select_rows is None:
            return super()._select(first, states)
        # It may work in place, as transformers' `reorder_cache` does, or return views.
        source = first.cache if first.holders == set(states) else self.cache_rows.copy(first.cache)
        selected = self._select_rows(None, source, [state.row for state in states])
        return source if selected is None else selected

    def _longest_piece(self, work: Work) -> int:
        state, usual = work.state, super()._longest_piece(work)
        if len(state.tokens) - state.length <= usual:
            return usual
        cutting = self._find_cutting(work.feed)
        if cutting.any_start and not cutting.any_chunk and work.first_row - state.length > _MOST_SINGLE_STEPS:
            self._restart(work.feed)
        return len(state.tokens) if (cutting.any_chunk if state.length else cutting.any_start) else usual

    def _restart(self, feed: Feed) -> None:
        self._move(feed.state, None)
        feed.state.length, feed.recomputed = 0, True

    def _find_cutting(self, feed: Feed) -> Cutting:
        """Many models mask or shift several tokens as if the cache were empty, since their own loop needs no more."""
        key = feed.state.context_keys
        if key in self._cuttings:
            return self._cuttings[key]
        tokens = [(feed.tokens[0] + offset) % self.vocab_size for offset in range(_TRIAL_TOKENS)]
        tokens = tokens[: self.context_length]

        def logits(first: int, cutting: Cutting) -> Array:
            """The rows from the end of the first call on. The last token comes alone, and so reads the whole cache."""
            self._cuttings[key] = cutting
            with self.scratch(feed.state.context, 1) as (state,):
                pieces = [(tokens[:first], 1), (tokens[first:-1], len(tokens[first:-1])), (tokens[-1:], 1)]
                return np.concatenate([self.run([Feed(state, *each, prompt_length=first)])[0] for each in pieces])

        def difference(first: int, cutting: Cutting) -> float:
            try:
                return probe.difference(logits(first, cutting), expected[first - 1 :])
            except Exception:
                return math.inf

        try:
            expected = logits(1, Cutting())
            tolerance, rounding = probe.tolerance_for(self, expected), difference(len(tokens) - 1, Cutting())
            any_start = rounding <= tolerance
            # A wrong mask may change little, so a chunk gets no more room than rounding needs.
            room = max(2 * rounding, _BFLOAT16_STEP) if tolerance == probe.NARROW_TOLERANCE else probe.STRICT
            found = Cutting(any_start, any_start and difference(2, Cutting(any_chunk=True)) <= min(room, tolerance))
        finally:
            self._cuttings.pop(key, None)
        self._cuttings[key] = found
        return found


def _resumes(feed: Feed) -> bool:
    """Whether the state holds a part of the prompt, or was cut for another request's."""
    length = feed.state.length
    return bool(length) and (length < feed.prompt_length or feed.state.prompt_length != feed.prompt_length)

"""What all adapters share: each sequence is a row of a cache, which a user's code advances."""

from abc import abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from unspool.backends.adapters import arrays, calls
from unspool.backends.adapters.calls import UserCall
from unspool.backends.adapters.rows import CacheRows, Leaves, UnseenError, describe, layout
from unspool.backends.batches import Batch, RowBatcher, RowState, Work, grouped
from unspool.backends.openmp import dismiss_idle_workers
from unspool.backends.protocol import Array, Backend, Context, Feed, check_fields
from unspool.errors import InputError, warn, whole_number

WHOLE_PROMPTS = 2**24
"""A `step_tokens` that cuts no prompt. Prompts that were fed in different steps could never share a call again."""
_MOST_LOGITS = 2**28
"""The most logits in one call. Further prompts are computed in other calls, and joined afterwards."""
_LEARNING_ROWS = 3
_MEASURE_EVERY = 16


class Adapter(RowBatcher[Work], Backend):
    traces_tokens = True
    """It stays true until a call shows that the step returns no traces."""
    _starts_alone = False
    """Whether `_new_cache` makes only one row, so that new sequences are joined like any others."""

    def __init__(
        self, user_calls: list[UserCall], vocab_size: int, context_length: int | None, *, batched: bool
    ) -> None:
        """`user_calls` begins with the step."""
        self.vocab_size = whole_number("vocab_size", vocab_size, 1)
        self.context_length = None if context_length is None else whole_number("context_length", context_length, 1)
        self.cache_rows = CacheRows()
        self.behind: list[Any] = []
        """The torch modules and tensors that the user's code refers to."""
        self._calls, self._step, self._batched = user_calls, user_calls[0], batched
        self._modules: list[Any] | None = None
        self._is_checked = self._gave_several_rows = self._gives_positions = self._has_traced = self._has_warned = False
        self._state_bytes = 0
        """The size of a row of the cache that was measured last."""

    @abstractmethod
    def _new_cache(self, context: Context | None, rows: int) -> Any: ...

    @abstractmethod
    def _call(self, batch: Batch, ids: list[list[int]], context: Context | None) -> Any:
        """Advance the batch's cache, and return the step's output."""

    def _check(self, feed: Feed) -> None:
        """Try the model out before the first feed."""

    def _longest_piece(self, work: Work) -> int:
        """How many tokens one call may take: by default, the whole prompt and then one."""
        state = work.state
        return 1 if state.length else state.prompt_length if state.prompt_length > 0 else len(state.tokens)

    def _call_key(self, work: Work) -> Hashable:
        """Equal for sequences that may share the next call, if their caches can be joined."""
        return work.size, work.state.context_keys[0]

    def _ids(self, group: list[Work]) -> list[list[int]]:
        return [work.tokens for work in group]

    def prepare(self, prompt: list[int] | None, context: Context | None) -> tuple[list[int] | None, Context | None]:
        if context and (unused := set.intersection(*(call.unused(context) for call in self._calls))):
            usages = " or ".join(call.usage for call in self._calls)
            raise InputError(f"context has {sorted(unused)}: give {usages} parameters of those names, or `context`")
        for call in self._calls:
            call.check(context)
        self._modules = None  # A name in the user's code may stand for another model by now.
        dismiss_idle_workers()  # The caller is about to wait for the loop.
        return prompt, context

    def rest(self) -> None:
        dismiss_idle_workers()

    def weights_version(self) -> Hashable | None:
        return None  # The weights behind a callable cannot be watched.

    def bytes_needed(self, length: int, shared: int = 0) -> int:
        return self._state_bytes

    def bytes_to_feed(self, feed: Feed) -> int:
        batch = feed.state.batch
        return 0 if batch and len(batch.holders) == batch.rows else self._state_bytes

    def open(self, context: Context | None) -> RowState:
        return RowState(context, tuple(call.context_key(context) if self._batched else 0 for call in self._calls))

    def fork(self, state: RowState, length: int) -> RowState:
        for source in state, state.before_drafts:
            if source is not None and source.length <= length:
                child = replace(source, tokens=source.tokens[: source.length], batch=None, before_drafts=None)
                self._move(child, source.batch, source.row)
                return child
        return RowState(state.context, state.context_keys)

    def forward(self, feeds: Sequence[Feed]) -> list[Array]:
        check_fields(self, feeds)
        with self._computing():
            if feeds and not self._is_checked:
                self._check(feeds[0])
                self._is_checked = True
            return self.run(feeds)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        if (modules := self._modules) is None:
            self.behind = self._find_torch_objects()
            modules = self._modules = [
                each for model in filter(arrays.is_module, self.behind) for each in model.modules()
            ]
        with arrays.without_gradients(), calls.evaluating(modules):
            yield

    def _find_torch_objects(self) -> list[Any]:
        return calls.torch_objects_behind(call.function for call in self._calls)

    def run(self, feeds: Sequence[Feed]) -> list[Array]:
        """`forward`, without its checks."""
        works = [Work(feed, feed.state) for feed in feeds]
        for feed in feeds:
            feed.trace.clear()
        self._compute(works)
        nothing = np.empty((0, self.vocab_size), np.float32)
        return [work.logits[0] if len(work.logits) == 1 else np.concatenate([nothing, *work.logits]) for work in works]

    @contextmanager
    def scratch(self, context: Context | None, count: int) -> Iterator[list[RowState]]:
        """States for trying the model out. Those that the caller adds to the list are closed too."""
        states = [self.open(context) for _ in range(count)]
        try:
            yield states
        finally:
            for state in states:
                self.close(state)

    def learn_axes(self, like: RowState) -> None:
        """Run a state's tokens again, alone and as several equal sequences, and see what grows with the batch."""
        with self.scratch(like.context, 1 + _LEARNING_ROWS) as (alone, *several):
            for states in [alone], several:
                self.run(
                    [Feed(state, like.tokens[: like.length], prompt_length=like.prompt_length) for state in states]
                )
            assert alone.batch is not None and several[0].batch is not None
            self.cache_rows.learn(alone.batch.cache, several[0].batch.cache, several[0].batch.rows)

    def _cut(self, work: Work) -> None:
        state = work.state
        piece = self._longest_piece(work)
        work.end = min(work.end, state.length + piece)
        # A trace belongs to a call's last position, so with traces each row needs a call of its own.
        if self._has_traced or not self._gave_several_rows:
            work.end = min(work.end, max(state.length, work.first_row) + 1)
        if state.batch is None and self._starts_alone:
            self._move(state, self._new_batch([state]))

    def _groups(self, works: list[Work]) -> Iterator[list[Work]]:
        if not self._batched:
            yield from ([work] for work in works)
            return
        for alike in grouped(works, self._call_key):
            for group in self._joinable(alike):
                longest = max(work.size for work in group)
                most = len(group) if longest == 1 else max(_LEARNING_ROWS, _MOST_LOGITS // (longest * self.vocab_size))
                yield from (group[start : start + most] for start in range(0, len(group), most))

    def _joinable(self, works: list[Work]) -> list[list[Work]]:
        batches = {work.state.batch for work in works}
        if len(batches) == 1:
            return [works]
        layouts = {batch: layout(self._leaves(batch)) if batch else {} for batch in batches}
        keys = {batch: frozenset(marks.items()) for batch, marks in layouts.items()}
        groups = grouped(works, lambda work: keys[work.state.batch])
        apart = [group[0].state for group in groups if group[0].state.length]
        if len(apart) > 1 and apart[0].context_keys == apart[1].context_keys and not self._has_warned:
            self._has_warned = True
            names = ", ".join(sorted({describe(path) for path, _ in keys[apart[0].batch] ^ keys[apart[1].batch]})[:3])
            with suppress(Warning):  # Even where warnings are errors, this one must not fail a request.
                warn(
                    f"some sequences cannot share a call of {self._step.usage}, since their states differ in {names}: "
                    "in its shape, as a growing cache does between lengths, or in a value without a batch axis"
                )
        return groups

    def _read_call(self, batch: Batch, ids: list[list[int]], context: Context | None) -> tuple[Any, Mapping[str, Any]]:
        """Call the step. Return its logits as [sequences, tokens or 1, width], and its traces."""
        output, traces = calls.split_traces(self._call(batch, ids, context))
        shape = (len(ids), len(ids[0]), self.vocab_size)
        logits = calls.read_logits(output, self._step.usage, shape, batched=self._batched)
        self.traces_tokens = self._has_traced = self._has_traced or bool(traces)
        if len(ids[0]) > 1:
            self._gave_several_rows = logits.shape[1] > 1
        return logits, traces

    def _advance(self, group: list[Work]) -> None:
        batch, ids = self._gather([work.state for work in group]), self._ids(group)
        logits, traces = self._read_call(batch, ids, group[0].state.context)
        given, rows = logits.shape[1], max(work.rows for work in group)
        if given < rows:
            raise InputError(f"{self._step.usage} returned logits for every position before, but now only for the last")
        logits = arrays.to_float32(logits[:, given - rows :])
        entries = calls.read_traces(traces, self._step.usage, len(ids), batched=self._batched)
        for work, own, entry in zip(group, logits, entries, strict=True):
            if work.rows:
                work.logits.append(own[rows - work.rows :])
                work.feed.trace += [*({} for _ in range(work.rows - 1)), entry]
            work.state.length = work.end
        batch.lengths = [work.end for work in group]
        if batch.steps % _MEASURE_EVERY == 0:
            self._measure(batch)
        batch.steps += 1
        self._gives_positions |= len(ids[0]) == 1
        if given > 1 and not self._gives_positions and not all(map(self._expects_another_call, group)):
            self._confirm_positions(ids[0], group[0].state.context)

    def _expects_another_call(self, work: Work) -> bool:
        return not work.feed.is_last

    def _confirm_positions(self, tokens: list[int], context: Context | None) -> None:
        """Logits [K, V] for K codebooks look like those of K positions, until the tokens have another length."""
        tokens = tokens[:-1] if len(tokens) > 2 else [*tokens, tokens[-1]]
        output = None
        with suppress(Exception):  # A model may take only one length.
            output, _ = calls.split_traces(self._call(Batch(self._new_cache(context, 1), [0]), [tokens], context))
        if output is not None:
            calls.read_logits(output, self._step.usage, (1, len(tokens), self.vocab_size), batched=self._batched)
        self._gives_positions = True

    def _new_batch(self, states: list[RowState]) -> Batch:
        first = states[0]
        cache = self._select(first.batch, states) if first.batch else self._new_cache(first.context, len(states))
        return Batch(cache, [state.length for state in states])

    def _select(self, first: Batch, states: list[RowState]) -> Any:
        """A new cache with the rows of these states. `first` is the first one's batch."""
        if first.rows == len(states) == 1:
            return self.cache_rows.copy(first.cache)
        leaves = cache(self._leaves)
        return self.cache_rows.gather(first.cache, [(leaves(state.batch), state.row) for state in states])

    def _leaves(self, batch: Batch) -> Leaves:
        with suppress(UnseenError):
            return self.cache_rows.leaves(batch.cache, batch.rows)
        self.learn_axes(next(iter(batch.holders)))
        try:
            return self.cache_rows.leaves(batch.cache, batch.rows)
        except UnseenError as part:
            raise InputError(f"cannot find the batch axis of {part} in the cache; pass select(cache, rows)") from None

    def _measure(self, batch: Batch) -> None:
        size = sum(array.nbytes for array in self.cache_rows.own_arrays(batch.cache))
        self._used += size - batch.size
        batch.size, self._state_bytes = size, size // batch.rows


def check_batch_axis(axis: Any) -> int | None:
    if axis is None or (isinstance(axis, int) and not isinstance(axis, bool)):
        return axis
    raise InputError(f"batch_axis must be an integer or None, not {axis!r}")

"""A back end from a step that takes a batch of ids and a cache of the model's own."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from unspool.backends.adapters import arrays, probe
from unspool.backends.adapters.base import WHOLE_PROMPTS, Adapter
from unspool.backends.adapters.calls import UserCall
from unspool.backends.adapters.rows import Path
from unspool.backends.adapters.watch import Watch
from unspool.backends.batches import Batch, RowState, Work
from unspool.backends.protocol import Array, Backend, Context, Cuts, Feed
from unspool.errors import InputError

_TOKENS_A_CALL = 16
"""A call with one token costs about as much as this many more tokens in a long call."""
_MOST_SINGLE_STEPS = 16
"""Where the cache takes only single tokens, a longer run is computed from the start, in one call."""
_TRIAL_TOKENS = 6
_CHEAP_TRIAL_TOKENS = 256
"""A trial up to this length costs about as much as a short answer."""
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
    length: int = _TRIAL_TOKENS
    """The longest sequence that was tried. A model may compress or roll its cache from some length on."""
    tolerance: float = 0.0


class _Trial(NamedTuple):
    logits: dict[int, Array]
    """The last rows of each call, by position."""
    integers: dict[Path, int]
    """Those in the cache at the end."""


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
        self._untried_steps = 0
        """How often one token was fed in place of several, because the cuts had not been tried at that length."""
        self._longest_untried = 0
        """The longest prompt that was computed from the start in place of a trial."""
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
        starting = [feed for feed in feeds if feed.state.length < feed.prompt_length]
        if len(set(map(self._start_key, starting))) > 1:
            # The prefix cache would save these prompts one call, but then they would run apart in every step.
            for feed in starting:
                self._restart(feed)
        # The cuts are tried only when a state from the prefix cache comes, which spares most users those calls.
        resuming = list(filter(_resumes, feeds)) if self._watch else []
        for feed in sorted(resuming, key=lambda feed: feed.prompt_length, reverse=True):
            with self._computing():
                if not self._may_resume(feed):
                    self._restart(feed)
        return super().forward(feeds)

    def _may_resume(self, feed: Feed) -> bool:
        if self._has_traced:
            return False
        tokens = [*feed.state.tokens, *feed.tokens]
        length = self._with_next_token(feed, len(tokens))
        # Without a known limit, no trial may go past the lengths in use. A chat that keeps growing would need one in
        # every turn, at twice the cost of its whole prompt.
        is_longest = length > max(self._longest_untried, _CHEAP_TRIAL_TOKENS)
        if is_longest and not self.context_length and self._needs_longer_trial(feed, len(tokens)):
            self._longest_untried = length
            return False
        return self._find_cutting(feed, tokens).any_chunk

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
        if self._needs_longer_trial(work.feed, len(state.tokens)):
            # A trial computes the sequence about twice, so it waits until single steps would cost as much.
            self._untried_steps += 1
            if (self._untried_steps + work.size) * _TOKENS_A_CALL < 2 * len(state.tokens):
                return usual
            self._untried_steps = 0
        cutting = self._find_cutting(work.feed, state.tokens)
        if cutting.any_start and not cutting.any_chunk and work.first_row - state.length > _MOST_SINGLE_STEPS:
            self._restart(work.feed)
        return len(state.tokens) if (cutting.any_chunk if state.length else cutting.any_start) else usual

    def _restart(self, feed: Feed) -> None:
        self._move(feed.state, None)
        feed.state.length, feed.recomputed = 0, True

    def _find_cutting(self, feed: Feed, tokens: Sequence[int] = ()) -> Cutting:
        """The cuts that the model allows in a sequence as long as `tokens`."""
        key = feed.state.context_keys
        if key not in self._cuttings:
            self._cuttings[key] = self._try_short_cuts(feed)
        if tokens and self._needs_longer_trial(feed, len(tokens)):
            self._cuttings[key] = self._try_long_cuts(feed, tokens, self._cuttings[key])
        return self._cuttings[key]

    def _needs_longer_trial(self, feed: Feed, length: int) -> bool:
        cutting = self._find_cutting(feed)
        return cutting.any_start and not self._prefix_cache and cutting.length < self._with_next_token(feed, length)

    def _with_next_token(self, feed: Feed, length: int) -> int:
        """What a call does to the cache shows only in the call after it."""
        return length if feed.is_last or length == self.context_length else length + 1

    def _try_short_cuts(self, feed: Feed) -> Cutting:
        """Many models mask or shift several tokens as if the cache were empty, since their own loop needs no more."""
        length = min(_TRIAL_TOKENS, self.context_length or _TRIAL_TOKENS)
        tokens = [(feed.tokens[0] + offset) % self.vocab_size for offset in range(length)]
        expected = self._trial(feed.state, tokens, range(length + 1))
        tolerance = probe.tolerance_for(self, np.stack(list(expected.logits.values())))
        rounding = self._trial_difference(feed.state, tokens, [0, length - 1, length], expected)
        if rounding > tolerance:
            return Cutting()
        # A wrong mask may change little, so a chunk gets no more room than rounding needs.
        is_narrow = tolerance == probe.NARROW_TOLERANCE
        room = min(max(2 * rounding, _BFLOAT16_STEP), tolerance) if is_narrow else probe.STRICT
        any_chunk = self._trial_difference(feed.state, tokens, [0, 2, length - 1, length], expected) <= room
        return Cutting(True, any_chunk, length, room)

    def _try_long_cuts(self, feed: Feed, tokens: Sequence[int], known: Cutting) -> Cutting:
        """Compare one long call with a run of chunks and single tokens, and with going on from the feed's own state."""
        state, length = feed.state, self._with_next_token(feed, len(tokens))
        if self.context_length:  # Twice the length is then safe to try, and spares a chat a trial in each turn.
            length = min(2 * length, self.context_length)
        length = max(length, self._longest_untried)
        tokens = np.resize(tokens, length).tolist()
        try:
            expected = self._trial(state, tokens, [0, length - 1, length])
        except Exception:
            return Cutting()
        chunks = sorted([length // 2, length - 5]) if known.any_chunk else []
        trials = [[0, *chunks, *range(length - 3, length + 1)]]
        if known.any_chunk and self._can_reach(state, length):
            trials.append([state.length, length - 1, length])
        if any(self._trial_difference(state, tokens, cuts, expected) > known.tolerance for cuts in trials):
            return Cutting()
        return known._replace(length=length)

    def _can_reach(self, state: RowState, length: int) -> bool:
        """Whether the state holds some tokens, and has room for that many."""
        return state.length > 0

    def _trial(self, like: RowState, tokens: list[int], cuts: Sequence[int]) -> _Trial:
        """Fork `like` at the first cut, and make a call up to each other one."""
        rows: dict[int, Array] = {}
        with self.scratch(like.context, 0) as states:
            states.append(self.fork(like, cuts[0]))
            batch = self._gather(states)
            for start, end in pairwise(dict.fromkeys(cuts)):
                logits, _ = self._read_call(batch, [tokens[start:end]], like.context)
                last = arrays.to_float32(logits[0, -_TRIAL_TOKENS:])
                rows.update(enumerate(last, end - len(last)))
        return _Trial(rows, self.cache_rows.integers(batch.cache))

    def _trial_difference(self, like: RowState, tokens: list[int], cuts: Sequence[int], expected: _Trial) -> float:
        try:
            given = self._trial(like, tokens, cuts)
        except Exception:
            return math.inf
        # A cache that counts its calls, or notes its prompt's length, may act on that later than any trial reaches.
        counts_calls = any(expected.integers.get(path, value) != value for path, value in given.integers.items())
        if counts_calls and cuts[0] == 0 and not self._prefix_cache:
            return math.inf
        common = given.logits.keys() & expected.logits.keys()
        return probe.difference(*(np.stack([trial.logits[at] for at in common]) for trial in (given, expected)))


def _resumes(feed: Feed) -> bool:
    """Whether the state holds a part of the prompt, or was cut for another request's."""
    length = feed.state.length
    return bool(length) and (length < feed.prompt_length or feed.state.prompt_length != feed.prompt_length)

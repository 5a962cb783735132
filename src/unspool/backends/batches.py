"""Sequences as the rows of caches that a model advances in place, for the adapters and the resident torch driver.

Sequences that step together stay in one cache between calls. It is copied only when its members change, or when a fork
still needs it as it was.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from unspool.backends.protocol import Array, Context, Feed

T = TypeVar("T")


@dataclass(eq=False)
class Batch:
    cache: Any
    lengths: list[int]
    """How many tokens each row holds."""
    holders: set["RowState"] = field(default_factory=set)
    size: int = 0
    steps: int = 0

    @property
    def rows(self) -> int:
        return len(self.lengths)


@dataclass(eq=False)
class RowState:
    context: Context | None
    context_keys: tuple[Hashable, ...] = ()
    """In an adapter, a key for what each of the user's callables takes from the context. The step's comes first."""
    tokens: list[int] = field(default_factory=list)
    """During `forward` they run ahead of `length`."""
    length: int = 0
    prompt_length: int = 0
    batch: Batch | None = None
    row: int = 0
    before_drafts: "RowState | None" = None


@dataclass(eq=False)
class Work:
    """A feed on its way through one or more calls."""

    feed: Feed
    state: RowState
    end: int = 0
    """The state's length after the next call."""
    logits: list[Array] = field(default_factory=list)

    @property
    def tokens(self) -> list[int]:
        """Those of the next call."""
        return self.state.tokens[self.state.length : self.end]

    @property
    def size(self) -> int:
        return self.end - self.state.length

    @property
    def first_row(self) -> int:
        """The position whose logits are the first to be wanted."""
        return len(self.state.tokens) - self.feed.rows

    @property
    def rows(self) -> int:
        return max(0, self.end - max(self.first_row, self.state.length))


WorkT = TypeVar("WorkT", bound=Work)


class RowBatcher(ABC, Generic[WorkT]):
    _used = 0

    @abstractmethod
    def fork(self, state: Any, length: int) -> Any: ...

    @abstractmethod
    def _cut(self, work: WorkT) -> None:
        """Lower `work.end` to what the model can take in one call."""

    @abstractmethod
    def _groups(self, works: list[WorkT]) -> Iterable[list[WorkT]]:
        """Those that share a call."""

    @abstractmethod
    def _advance(self, group: list[WorkT]) -> None:
        """Make one call, and update the lengths of the states and of their batch."""

    @abstractmethod
    def _new_batch(self, states: list[Any]) -> Batch:
        """A copy of the rows of these states, or an empty cache if they have none yet."""

    @abstractmethod
    def _measure(self, batch: Batch) -> None:
        """Bring `batch.size` and `_used` up to date."""

    def used_bytes(self) -> int:
        return self._used

    def close(self, state: Any) -> None:
        self._move(state, None)
        self._forget_drafts(state)

    def _compute(self, works: list[WorkT]) -> None:
        """Call the model until each state has taken all the tokens of its feed."""
        for work in works:
            self._forget_drafts(work.state)
            work.state.tokens += map(int, work.feed.tokens)
            work.state.prompt_length = work.feed.prompt_length
        earlier = {work.state.batch for work in works}
        while waiting := [work for work in works if work.state.length < len(work.state.tokens)]:
            for work in waiting:
                work.end = len(work.state.tokens)
                self._set_drafts_apart(work)
                self._cut(work)
            for group in self._groups(waiting):
                self._advance(sorted(group, key=lambda work: work.state.row))
        for batch in filter(None, earlier):
            self._shrink(batch)

    def _set_drafts_apart(self, work: WorkT) -> None:
        """Most caches cannot be cut back, so a call ends before the drafts, and a fork from there is kept."""
        state, first_draft = work.state, work.end - work.feed.tentative
        if state.length < first_draft:
            work.end = first_draft
        elif state.length == first_draft:
            state.before_drafts = self.fork(state, first_draft)

    def _forget_drafts(self, state: RowState) -> None:
        if state.before_drafts is not None:
            self.close(state.before_drafts)
            state.before_drafts = None

    def _gather(self, states: list[Any]) -> Batch:
        """A batch of exactly these states, in this order, which the model may change."""
        old: Batch | None = states[0].batch
        places = [(state.row, state.length) for state in states]
        if old is not None and old.holders == set(states) and places == list(enumerate(old.lengths)):
            return old
        batch = self._new_batch(states)
        for row, state in enumerate(states):
            self._move(state, batch, row)
        return batch

    def _shrink(self, batch: Batch) -> None:
        """The states that stay behind, as in the prefix cache, must not keep the rows of many others alive."""
        by_row = grouped(batch.holders, lambda state: (state.row, state.length))
        if 0 < 2 * len(by_row) <= batch.rows:
            smaller = self._new_batch([states[0] for states in by_row])
            for row, states in enumerate(by_row):
                for state in states:
                    self._move(state, smaller, row)
            self._measure(smaller)

    def _move(self, state: RowState, batch: Batch | None, row: int = 0) -> None:
        if state.batch is not None:
            state.batch.holders.remove(state)
            if not state.batch.holders:
                self._used -= state.batch.size
        state.batch, state.row = batch, row
        if batch is not None:
            batch.holders.add(state)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())

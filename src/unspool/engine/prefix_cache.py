"""Retired states, kept so that a later request with the same beginning need not compute it again."""

from bisect import bisect
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from unspool.backends.protocol import Backend
from unspool.engine.snapshots import LEAST_GAIN
from unspool.strategies.lane import Lane

_MOST_ENTRIES = 128


class _Key(NamedTuple):
    context: bytes | None
    tokens: bytes


class PrefixCache:
    """The loop bounds it in bytes by calling `evict`. Entries are few, so sorting them is as quick as a tree."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._states: OrderedDict[_Key, Any] = OrderedDict()
        self.version: Hashable | None = None

    def __len__(self) -> int:
        return len(self._states)

    def check_weights(self) -> None:
        """Forget all that was computed under other parameters."""
        if (version := self._backend.weights_version()) != self.version:
            self.clear()
            self.version = version

    def start(self, lane: Lane) -> int:
        """Give a lane its first state; return how many tokens that already holds."""
        lane.state, shared = self._best_fork(lane) if lane.cacheable and self._states else (None, 0)
        if lane.state is None:
            lane.state = self._backend.open(lane.branch.context)
        if lane.cacheable and self.version is not None and self._backend.trimmable_length is not None:
            lane.snapshots = lane.branch.snapshots
            # Where two requests have parted, a third is likely to.
            if shared - max([lane.state.length, *(at for at in lane.snapshots if at <= shared)]) >= LEAST_GAIN:
                lane.snapshots |= {shared}
        return int(lane.state.length)

    def keep(self, lane: Lane, *, lane_goes_on: bool) -> None:
        """Take over a lane's state, or a fork of it where the lane still needs its own."""
        if self.version is None or not lane.cacheable or lane.state is None or not lane.state.length:
            return
        state = self._backend.fork(lane.state, lane.state.length) if lane_goes_on else lane.state
        lane.state = lane.state if lane_goes_on else None
        key = _Key(lane.branch.context_key, _packed(lane.tokens[: state.length]))
        if key in self._states:
            self._backend.close(self._states.pop(key))
        self._states[key] = state
        if len(self._states) > _MOST_ENTRIES:
            self.evict()

    def evict(self) -> bool:
        """Free the least recently used state, if there is one."""
        if not self._states:
            return False
        self._backend.close(self._states.popitem(last=False)[1])
        return True

    def clear(self) -> None:
        while self.evict():
            pass

    def _best_fork(self, lane: Lane) -> tuple[Any, int]:
        """The longest state that can be had for a lane, and the most tokens that it shares with any entry."""
        tokens = _packed(lane.tokens[: lane.reusable_length])
        keys = sorted(key for key in self._states if key.context == lane.branch.context_key)
        # The longest match is a neighbour in sorted order. A state that cannot be trimmed restores less than it
        # shares, so those that match in full are candidates too.
        place = bisect(keys, _Key(lane.branch.context_key, tokens))
        candidates = [*keys[max(0, place - 1) : place + 1], *(key for key in keys if tokens.startswith(key.tokens))]
        matches = [(_common_length(tokens, key.tokens), key) for key in dict.fromkeys(candidates)]
        matches.sort(key=lambda match: (-match[0], len(match[1].tokens)))
        best = None
        for rank, (length, key) in enumerate(matches):
            if best is not None and length <= best.length:
                break
            if rank and length < self._states[key].length:
                continue
            if not length and lane.branch.context is None:
                break
            state = self._backend.fork(self._states[key], length)
            if best is None or state.length > best.length:
                best, state = state, best
                self._states.move_to_end(key)
            if state is not None:
                self._backend.close(state)
        return best, matches[0][0] if matches else 0


def _packed(tokens: list[int]) -> bytes:
    return np.array(tokens, dtype=np.int32).tobytes()


def _common_length(first: bytes, second: bytes) -> int:
    """In tokens, by bisection, since comparing bytes runs at memory speed."""
    low, high = 0, min(len(first), len(second)) // 4
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[4 * low : 4 * middle] == second[4 * low : 4 * middle] else (low, middle - 1)
    return low

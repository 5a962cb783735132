"""Retired states, kept so that a later request with the same beginning need not compute it again.

A state is filed under a key: a hash of its context and salt, and then its packed tokens.
"""

import hashlib
from array import array
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from unspool.backends.images import ImageContext
from unspool.backends.protocol import Backend
from unspool.engine.snapshots import LEAST_GAIN
from unspool.strategies.sequence import Sequence

_MOST_UNMEASURED = 128
"""How many states are kept for a back end that does not report its memory."""
_LEAST_INDEX_BYTES = 2**26
_ENTRY_BYTES = 1024
"""The most that the objects of one entry take, beside its key."""
_LEAST_PICTURED_CHATS = 8
_CONTEXT_BYTES = 32
_TOKEN_BYTES = 8
"""A picture is known by a hash in place of one token, and nobody can find another picture with 63 given bits."""


@dataclass(slots=True)
class _Entry:
    state: Any
    ends_turn: bool
    """Whether it was kept for the next turn of one conversation, unlike a snapshot after a system message."""
    uses: int = 0
    has_images: bool = False


class SortedKeys(list[bytes]):
    """In sorted order, keys that begin alike are neighbours, and each comes before those that it begins."""

    def shared_start(self, key: bytes) -> bytes:
        """The longest beginning of this key with which one of them begins too."""
        place = bisect_left(self, key)
        neighbours = self[max(0, place - 1) : place + 1]
        return max((_common_start(key, other) for other in neighbours), key=len, default=b"")

    def prefixes(self, key: bytes) -> Iterator[bytes]:
        """Those with which this key begins, apart from itself, longest first."""
        key = key[:-_TOKEN_BYTES]
        while place := bisect_right(self, key):
            before = self[place - 1]
            if key.startswith(before):
                yield before
                key = before[:-_TOKEN_BYTES]
            else:
                key = _common_start(key, before)

    def extension(self, key: bytes) -> bytes | None:
        """One that goes on from this key, if any does."""
        place = bisect_right(self, key)
        return self[place] if place < len(self) and self[place].startswith(key) else None


class PrefixCache:
    """The scheduler bounds the states' bytes by calling `evict`."""

    def __init__(self, backend: Backend, cache_bytes: int, max_sequences: int) -> None:
        self._backend = backend
        self._keys = SortedKeys()
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()
        """In the order of eviction."""
        self._index_bytes = 0
        # A small recurrent state can be smaller than the tokens that it is filed under.
        self._most_index_bytes = max(_LEAST_INDEX_BYTES, cache_bytes // 8)
        self._most_pictured_chats = max(_LEAST_PICTURED_CHATS, max_sequences)
        self.version: Hashable | None = None

    def __len__(self) -> int:
        return len(self._entries)

    def check_weights(self) -> None:
        """Forget all that was computed under other parameters."""
        if (version := self._backend.weights_version()) != self.version:
            self.clear()
            self.version = version

    def shared_length(self, sequence: Sequence) -> int:
        """The most tokens that `start` could spare a sequence."""
        return _length(self._find(sequence))

    def start(self, sequence: Sequence) -> int:
        """Give a sequence its first state; return how many tokens that already holds."""
        found = self._find(sequence)
        shared = _length(found)
        # With no token in common, a fork still spares the work on the context, such as an encoder's.
        if shared or (found and sequence.branch.context is not None):
            source, sequence.state = self._longest_fork(found)
            # A state that had to be cut back is no more useful than the one that this sequence will leave.
            if sequence.state.length == _length(source):
                self._entries[source].uses += 1
                self._entries.move_to_end(source)
        else:
            sequence.state = self._backend.open(sequence.branch.context)
        if sequence.cacheable and self.version is not None and self._backend.trimmable_length is not None:
            sequence.snapshots = sequence.branch.snapshots
            # Where two requests have parted, a third is likely to.
            if shared - max([sequence.state.length, *(at for at in sequence.snapshots if at <= shared)]) >= LEAST_GAIN:
                sequence.snapshots |= {shared}
        return int(sequence.state.length)

    def keep(self, sequence: Sequence, *, sequence_goes_on: bool) -> None:
        """Take over a sequence's state, or a fork of it where the sequence still needs its own."""
        if self.version is None or not sequence.cacheable or sequence.state is None or not sequence.state.length:
            return
        length = min(sequence.state.length, sequence.shareable_length)
        if sequence_goes_on or length < sequence.state.length:
            state = self._backend.fork(sequence.state, length)
        else:
            state, sequence.state = sequence.state, None
        if not state.length:
            self._backend.close(state)
            return
        entry = _Entry(state, ends_turn=state.length >= max(sequence.snapshots, default=0))
        entry.has_images = isinstance(sequence.branch.context, ImageContext)
        key = _key(sequence, state.length)
        self._add(key, entry)
        if sequence_goes_on and entry.ends_turn and key in self._entries:
            self._demote_earlier_turn(key)
        if entry.has_images:
            self._drop_old_pictures()
        while self._is_overfull():
            self.evict()

    def peek(self, sequence: Sequence) -> Any:
        """A fork of what `start` would give a sequence, or None. It does not count as a use."""
        found = self._find(sequence)
        return self._longest_fork(found)[1] if _length(found) else None

    def adopt(self, sequence: Sequence, state: Any) -> None:
        """Take over a state from elsewhere, which holds a beginning of the sequence's tokens."""
        self._add(_key(sequence, state.length), _Entry(state, ends_turn=False))

    def evict(self) -> bool:
        """Free the least recently used state, if there is one."""
        if not self._entries:
            return False
        self._remove(next(iter(self._entries)))
        return True

    def clear(self) -> None:
        while self.evict():
            pass

    def _find(self, sequence: Sequence) -> bytes:
        """The key of the sequence's longest beginning that a state holds. It is empty if none has even its context."""
        if not sequence.cacheable:
            return b""
        found = self._keys.shared_start(_key(sequence, min(sequence.reusable_length, sequence.shareable_length)))
        return found if len(found) >= _CONTEXT_BYTES else b""

    def _longest_fork(self, found: bytes) -> tuple[bytes, Any]:
        """Cut back a state that holds the shared tokens. If it restores too few, fork the longest that they hold."""
        source = self._keys[bisect_left(self._keys, found)]
        state = self._backend.fork(self._entries[source].state, _length(found))
        whole = next(self._keys.prefixes(found), b"")
        if _length(whole) > state.length:
            self._backend.close(state)
            source, state = whole, self._backend.fork(self._entries[whole].state, _length(whole))
        return source, state

    def _add(self, key: bytes, entry: _Entry) -> None:
        if key in self._entries:
            entry.uses = self._entries[key].uses
            self._remove(key)
        self._entries[key] = entry
        insort(self._keys, key)
        self._index_bytes += len(key) + _ENTRY_BYTES
        self._drop_superseded(key)

    def _remove(self, key: bytes) -> None:
        del self._keys[bisect_left(self._keys, key)]
        self._index_bytes -= len(key) + _ENTRY_BYTES
        self._backend.close(self._entries.pop(key).state)

    def _drop_superseded(self, key: bytes) -> None:
        """Drop the states that a new one can be cut back to, and the new one if a longer can be cut back to it."""
        for shorter in self._keys.prefixes(key):
            if not self._restores(key, _length(shorter)):
                break
            self._remove(shorter)
        longer = self._keys.extension(key)
        if longer is not None and self._restores(longer, _length(key)):
            self._remove(key)
            self._entries.move_to_end(longer)

    def _restores(self, key: bytes, length: int) -> bool:
        """Only a trial tells for sure, since a back end need not declare that its states cannot be cut back."""
        limit = self._backend.trimmable_length
        if limit is not None and _length(key) > limit:
            return False
        trial = self._backend.fork(self._entries[key].state, length)
        restored = trial.length == length
        self._backend.close(trial)
        return bool(restored)

    def _demote_earlier_turn(self, key: bytes) -> None:
        """A snapshot that served only the conversation which has now moved on is the first to be evicted."""
        for earlier in self._keys.prefixes(key):
            entry = self._entries[earlier]
            if entry.ends_turn and entry.uses <= 1:
                self._entries.move_to_end(earlier, last=False)

    def _drop_old_pictures(self) -> None:
        """A state keeps its pixels alive, so a batch of pictures, each seen once, would fill the cache with them."""
        pictured = [key for key, entry in self._entries.items() if entry.has_images]
        while len({key[:_CONTEXT_BYTES] for key in pictured}) > self._most_pictured_chats:
            self._remove(pictured.pop(0))

    def _is_overfull(self) -> bool:
        if len(self._entries) > _MOST_UNMEASURED and not self._backend.used_bytes():
            return True
        return self._index_bytes > self._most_index_bytes


def _key(sequence: Sequence, length: int) -> bytes:
    branch = sequence.branch
    assert branch.context_key is not None
    tokens = branch.identified(sequence.tokens[:length])
    return hashlib.sha256(branch.context_key).digest() + array("q", tokens).tobytes()


def _length(key: bytes) -> int:
    """In tokens."""
    return max(0, len(key) - _CONTEXT_BYTES) // _TOKEN_BYTES


def _common_start(first: bytes, second: bytes) -> bytes:
    """In whole tokens."""
    count = min(len(first), len(second)) // _TOKEN_BYTES
    differs = np.frombuffer(first, np.int64, count) != np.frombuffer(second, np.int64, count)
    shared = int(differs.argmax()) if differs.any() else count
    return first[: shared * _TOKEN_BYTES]

"""Retired states, kept so that a later request with the same beginning need not compute it again."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from unspool.backends.protocol import Backend
from unspool.engine.radix_tree import Node
from unspool.engine.snapshots import LEAST_GAIN
from unspool.strategies.sequence import Sequence

_MOST_UNMEASURED = 128
"""How many states are kept for a back end that does not report its memory."""
_LEAST_INDEX_BYTES = 2**26


@dataclass(slots=True, eq=False)
class _Entry:
    state: Any
    context_key: bytes | None
    ends_turn: bool
    """Whether it was kept for the next turn of one conversation, unlike a snapshot after a system message."""
    uses: int = 0


class PrefixCache:
    """The scheduler bounds the states' bytes by calling `evict`."""

    def __init__(self, backend: Backend, cache_bytes: int) -> None:
        self._backend = backend
        self._roots: dict[bytes | None, Node[_Entry]] = {}
        """One tree for each context."""
        self._entries: OrderedDict[Node[_Entry], _Entry] = OrderedDict()
        """In the order of eviction."""
        self._index_bytes = 0
        # A small recurrent state can be smaller than the tokens that it is filed under.
        self._most_index_bytes = max(_LEAST_INDEX_BYTES, cache_bytes // 8)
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
        return self._find(sequence)[1]

    def start(self, sequence: Sequence) -> int:
        """Give a sequence its first state; return how many tokens that already holds."""
        node, shared = self._find(sequence)
        # With no token in common, a fork still spares the work on the context, such as an encoder's.
        if node is not None and (shared or sequence.branch.context is not None):
            sequence.state = self._longest_fork(node, shared)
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
        if sequence_goes_on:
            state = self._backend.fork(sequence.state, sequence.state.length)
        else:
            state, sequence.state = sequence.state, None
        entry = _Entry(state, sequence.branch.context_key, state.length >= max(sequence.snapshots, default=0))
        node = self._add(entry, sequence.tokens[: state.length])
        self._drop_superseded(node)
        if sequence_goes_on and entry.ends_turn:
            self._demote_earlier_turn(node)
        while self._is_overfull():
            self.evict()

    def evict(self) -> bool:
        """Free the least recently used state, if there is one."""
        if not self._entries:
            return False
        self._remove(next(iter(self._entries)))
        return True

    def clear(self) -> None:
        while self.evict():
            pass

    def _find(self, sequence: Sequence) -> tuple[Node[_Entry] | None, int]:
        root = self._roots.get(sequence.branch.context_key) if sequence.cacheable else None
        return (None, 0) if root is None else root.find(sequence.tokens[: sequence.reusable_length])

    def _longest_fork(self, node: Node[_Entry], shared: int) -> Any:
        """Cut back a state that holds the shared tokens. If it restores too few, fork the longest that they hold."""
        source = node if node in self._entries else node.descendant()
        assert source is not None
        state = self._backend.fork(self._entries[source].state, shared)
        whole = next(node.ancestors(), None)
        if whole is not None and whole.length > state.length:
            self._backend.close(state)
            source, state = whole, self._backend.fork(self._entries[whole].state, whole.length)
        # A state that had to be cut back is no more useful than the one that this sequence will leave.
        if state.length == source.length:
            self._entries[source].uses += 1
            self._entries.move_to_end(source)
        return state

    def _add(self, entry: _Entry, tokens: list[int]) -> Node[_Entry]:
        node = self._roots.setdefault(entry.context_key, Node()).insert(tokens)
        replaced = self._entries.pop(node, None)
        node.value = self._entries[node] = entry
        if replaced is None:
            self._index_bytes += _index_bytes(node)
        else:
            entry.uses = replaced.uses
            self._backend.close(replaced.state)
        return node

    def _remove(self, node: Node[_Entry]) -> None:
        entry = self._entries.pop(node)
        self._index_bytes -= _index_bytes(node)
        node.prune()
        if not self._roots[entry.context_key].children:
            del self._roots[entry.context_key]
        self._backend.close(entry.state)

    def _drop_superseded(self, node: Node[_Entry]) -> None:
        """Drop the states that a new one can be cut back to, and the new one if a longer can be cut back to it."""
        for shorter in list(node.ancestors()):
            if not self._restores(node, shorter.length):
                break
            self._remove(shorter)
        longer = node.descendant()
        if longer is not None and self._restores(longer, node.length):
            self._remove(node)
            self._entries.move_to_end(longer)

    def _restores(self, node: Node[_Entry], length: int) -> bool:
        """Only a trial tells for sure, since a back end need not declare that its states cannot be cut back."""
        limit = self._backend.trimmable_length
        if limit is not None and node.length > limit:
            return False
        trial = self._backend.fork(self._entries[node].state, length)
        restored = trial.length == length
        self._backend.close(trial)
        return bool(restored)

    def _demote_earlier_turn(self, node: Node[_Entry]) -> None:
        """A snapshot that served only the conversation which has now moved on is the first to be evicted."""
        for earlier in node.ancestors() if node in self._entries else ():
            entry = self._entries[earlier]
            if entry.ends_turn and entry.uses <= 1:
                self._entries.move_to_end(earlier, last=False)

    def _is_overfull(self) -> bool:
        if len(self._entries) > _MOST_UNMEASURED and not self._backend.used_bytes():
            return True
        return self._index_bytes > self._most_index_bytes


def _index_bytes(node: Node[_Entry]) -> int:
    """At most: the entry's tokens, and the objects that hold them."""
    return 4 * node.length + 1024

"""Retired states, kept so that a later request with the same beginning need not compute it again."""

from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from unspool.backends.images import ImageContext
from unspool.backends.protocol import Backend
from unspool.engine.snapshots import LEAST_GAIN
from unspool.strategies.sequence import Sequence

_MOST_UNMEASURED = 128
"""How many states are kept for a back end that does not report its memory."""
_LEAST_INDEX_BYTES = 2**26
_LEAST_PICTURED_CHATS = 8
_TOKEN_BYTES = 8
"""A picture is known by a hash in place of one token, and nobody can find another picture with 63 given bits."""


@dataclass(slots=True, eq=False)
class _Entry:
    state: Any
    context_key: bytes | None
    ends_turn: bool
    """Whether it was kept for the next turn of one conversation, unlike a snapshot after a system message."""
    uses: int = 0
    has_images: bool = False


class Node:
    """A run of tokens in a radix tree. Except for a root, it holds a value or is where two runs part.

    A lookup takes time by the length of its run, however many values there are.
    """

    __slots__ = ("children", "edge", "length", "parent", "value")

    def __init__(self, parent: "Node | None" = None, edge: bytes = b"") -> None:
        self.parent = parent
        self.edge = edge
        """The tokens after the parent's, packed."""
        self.length: int = (parent.length if parent else 0) + len(edge) // _TOKEN_BYTES
        self.children: dict[bytes, Node] = {}
        """By the first token of their edge."""
        self.value: _Entry | None = None

    def find(self, tokens: list[int]) -> tuple["Node", int]:
        """From a root: the first node that holds all the tokens that the tree shares with these, and their count."""
        return self._descend(_packed(tokens))

    def insert(self, tokens: list[int]) -> "Node":
        """From a root: the node for exactly these tokens. The caller gives it a value, or prunes it."""
        packed = _packed(tokens)
        node, shared = self._descend(packed)
        if shared < node.length:
            node = node._split(shared)
        return node if shared == len(tokens) else node._add_child(packed[shared * _TOKEN_BYTES :])

    def prune(self) -> None:
        """Drop the value, and any node that then has no purpose."""
        self.value = None
        parent = self.parent
        if parent is None or len(self.children) > 1:
            return
        if self.children:
            _, child = self.children.popitem()
            child.parent, child.edge = parent, self.edge + child.edge
            parent.children[self.edge[:_TOKEN_BYTES]] = child
        else:
            del parent.children[self.edge[:_TOKEN_BYTES]]
            if parent.value is None:
                parent.prune()

    def ancestors(self) -> Iterator["Node"]:
        """The nodes with a value whose tokens begin this one's, longest first."""
        node = self.parent
        while node is not None:
            if node.value is not None:
                yield node
            node = node.parent

    def descendant(self) -> "Node | None":
        """A node with a value whose tokens go on from this one's."""
        node = self
        while node.children:
            node = next(reversed(node.children.values()))
            if node.value is not None:
                return node
        return None

    def _descend(self, packed: bytes) -> tuple["Node", int]:
        node, start = self, 0
        while (child := node.children.get(packed[start : start + _TOKEN_BYTES])) is not None:
            if not packed.startswith(child.edge, start):
                return child, node.length + _common_length(child.edge, packed[start:])
            node, start = child, start + len(child.edge)
        return node, node.length

    def _add_child(self, edge: bytes) -> "Node":
        child = self.children[edge[:_TOKEN_BYTES]] = Node(self, edge)
        return child

    def _split(self, length: int) -> "Node":
        """Put a new node of `length` tokens between this one and its parent."""
        assert self.parent is not None
        cut = (length - self.parent.length) * _TOKEN_BYTES
        middle = self.parent._add_child(self.edge[:cut])
        self.parent, self.edge = middle, self.edge[cut:]
        middle.children[self.edge[:_TOKEN_BYTES]] = self
        return middle


class PrefixCache:
    """The scheduler bounds the states' bytes by calling `evict`."""

    def __init__(self, backend: Backend, cache_bytes: int, max_sequences: int) -> None:
        self._backend = backend
        self._roots: dict[bytes | None, Node] = {}
        """One tree for each context and salt."""
        self._entries: OrderedDict[Node, _Entry] = OrderedDict()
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
        return self._find(sequence)[1]

    def start(self, sequence: Sequence) -> int:
        """Give a sequence its first state; return how many tokens that already holds."""
        node, shared = self._find(sequence)
        # With no token in common, a fork still spares the work on the context, such as an encoder's.
        if node is not None and (shared or sequence.branch.context is not None):
            source, sequence.state = self._longest_fork(node, shared)
            # A state that had to be cut back is no more useful than the one that this sequence will leave.
            if sequence.state.length == source.length:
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
        entry = _Entry(state, sequence.branch.context_key, state.length >= max(sequence.snapshots, default=0))
        entry.has_images = isinstance(sequence.branch.context, ImageContext)
        node = self._add(entry, sequence.branch.identified(sequence.tokens[: state.length]))
        self._drop_superseded(node)
        if sequence_goes_on and entry.ends_turn:
            self._demote_earlier_turn(node)
        if entry.has_images:
            self._drop_old_pictures()
        while self._is_overfull():
            self.evict()

    def peek(self, sequence: Sequence) -> Any:
        """A fork of what `start` would give a sequence, or None. It does not count as a use."""
        node, shared = self._find(sequence)
        return self._longest_fork(node, shared)[1] if node is not None and shared else None

    def adopt(self, sequence: Sequence, state: Any) -> None:
        """Take over a state from elsewhere, which holds a beginning of the sequence's tokens."""
        entry = _Entry(state, sequence.branch.context_key, ends_turn=False)
        self._drop_superseded(self._add(entry, sequence.tokens[: state.length]))

    def evict(self) -> bool:
        """Free the least recently used state, if there is one."""
        if not self._entries:
            return False
        self._remove(next(iter(self._entries)))
        return True

    def clear(self) -> None:
        while self.evict():
            pass

    def _find(self, sequence: Sequence) -> tuple[Node | None, int]:
        root = self._roots.get(sequence.branch.context_key) if sequence.cacheable else None
        length = min(sequence.reusable_length, sequence.shareable_length)
        return (None, 0) if root is None else root.find(sequence.branch.identified(sequence.tokens[:length]))

    def _longest_fork(self, node: Node, shared: int) -> tuple[Node, Any]:
        """Cut back a state that holds the shared tokens. If it restores too few, fork the longest that they hold."""
        source = node if node in self._entries else node.descendant()
        assert source is not None
        state = self._backend.fork(self._entries[source].state, shared)
        whole = next(node.ancestors(), None)
        if whole is not None and whole.length > state.length:
            self._backend.close(state)
            source, state = whole, self._backend.fork(self._entries[whole].state, whole.length)
        return source, state

    def _add(self, entry: _Entry, tokens: list[int]) -> Node:
        node = self._roots.setdefault(entry.context_key, Node()).insert(tokens)
        replaced = self._entries.pop(node, None)
        node.value = self._entries[node] = entry
        if replaced is None:
            self._index_bytes += _index_bytes(node)
        else:
            entry.uses = replaced.uses
            self._backend.close(replaced.state)
        return node

    def _remove(self, node: Node) -> None:
        entry = self._entries.pop(node)
        self._index_bytes -= _index_bytes(node)
        node.prune()
        if not self._roots[entry.context_key].children:
            del self._roots[entry.context_key]
        self._backend.close(entry.state)

    def _drop_superseded(self, node: Node) -> None:
        """Drop the states that a new one can be cut back to, and the new one if a longer can be cut back to it."""
        for shorter in list(node.ancestors()):
            if not self._restores(node, shorter.length):
                break
            self._remove(shorter)
        longer = node.descendant()
        if longer is not None and self._restores(longer, node.length):
            self._remove(node)
            self._entries.move_to_end(longer)

    def _restores(self, node: Node, length: int) -> bool:
        """Only a trial tells for sure, since a back end need not declare that its states cannot be cut back."""
        limit = self._backend.trimmable_length
        if limit is not None and node.length > limit:
            return False
        trial = self._backend.fork(self._entries[node].state, length)
        restored = trial.length == length
        self._backend.close(trial)
        return bool(restored)

    def _demote_earlier_turn(self, node: Node) -> None:
        """A snapshot that served only the conversation which has now moved on is the first to be evicted."""
        for earlier in node.ancestors() if node in self._entries else ():
            entry = self._entries[earlier]
            if entry.ends_turn and entry.uses <= 1:
                self._entries.move_to_end(earlier, last=False)

    def _drop_old_pictures(self) -> None:
        """A state keeps its pixels alive, so a batch of pictures, each seen once, would fill the cache with them."""
        pictured = [node for node, entry in self._entries.items() if entry.has_images]
        while len({self._entries[node].context_key for node in pictured}) > self._most_pictured_chats:
            self._remove(pictured.pop(0))

    def _is_overfull(self) -> bool:
        if len(self._entries) > _MOST_UNMEASURED and not self._backend.used_bytes():
            return True
        return self._index_bytes > self._most_index_bytes


def _index_bytes(node: Node) -> int:
    """At most: the entry's tokens, and the objects that hold them."""
    return _TOKEN_BYTES * node.length + 1024


def _packed(tokens: list[int]) -> bytes:
    return array("q", tokens).tobytes()


def _common_length(first: bytes, second: bytes) -> int:
    """In tokens, by bisection, since comparing bytes runs at memory speed."""
    low, high = 0, min(len(first), len(second)) // _TOKEN_BYTES
    while low < high:
        middle = (low + high + 1) // 2
        span = slice(low * _TOKEN_BYTES, middle * _TOKEN_BYTES)
        if first[span] == second[span]:
            low = middle
        else:
            high = middle - 1
    return low

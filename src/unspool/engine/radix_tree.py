"""Values filed under runs of tokens. A lookup takes time by the length of its run, however many values there are."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

Value = TypeVar("Value")

_TOKEN_BYTES = 4


class Node(Generic[Value]):
    """A run of tokens. Except for a root, it holds a value or is where two runs part."""

    __slots__ = ("children", "edge", "length", "parent", "value")

    def __init__(self, parent: "Node[Value] | None" = None, edge: bytes = b"") -> None:
        self.parent = parent
        self.edge = edge
        """The tokens after the parent's, packed."""
        self.length: int = (parent.length if parent else 0) + len(edge) // _TOKEN_BYTES
        self.children: dict[bytes, Node[Value]] = {}
        """By the first token of their edge."""
        self.value: Value | None = None

    def find(self, tokens: Sequence[int]) -> tuple["Node[Value]", int]:
        """From a root: the first node that holds all the tokens that the tree shares with these, and their count."""
        return self._descend(_packed(tokens))

    def insert(self, tokens: Sequence[int]) -> "Node[Value]":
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

    def ancestors(self) -> Iterator["Node[Value]"]:
        """The nodes with a value whose tokens begin this one's, longest first."""
        node = self.parent
        while node is not None:
            if node.value is not None:
                yield node
            node = node.parent

    def descendant(self) -> "Node[Value] | None":
        """A node with a value whose tokens go on from this one's."""
        node = self
        while node.children:
            node = next(reversed(node.children.values()))
            if node.value is not None:
                return node
        return None

    def _descend(self, packed: bytes) -> tuple["Node[Value]", int]:
        node, start = self, 0
        while (child := node.children.get(packed[start : start + _TOKEN_BYTES])) is not None:
            if not packed.startswith(child.edge, start):
                return child, node.length + _common_length(child.edge, packed[start:])
            node, start = child, start + len(child.edge)
        return node, node.length

    def _add_child(self, edge: bytes) -> "Node[Value]":
        child = self.children[edge[:_TOKEN_BYTES]] = Node(self, edge)
        return child

    def _split(self, length: int) -> "Node[Value]":
        """Put a new node of `length` tokens between this one and its parent."""
        assert self.parent is not None
        cut = (length - self.parent.length) * _TOKEN_BYTES
        middle = self.parent._add_child(self.edge[:cut])
        self.parent, self.edge = middle, self.edge[cut:]
        middle.children[self.edge[:_TOKEN_BYTES]] = self
        return middle


def _packed(tokens: Sequence[int]) -> bytes:
    return array("i", tokens).tobytes()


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

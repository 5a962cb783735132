"""The text that quotes come from, and the tokens with which a span of it can go on."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from unspool.constraints.alignment import is_inside_word
from unspool.constraints.cache import Recent
from unspool.constraints.protocol import Setup
from unspool.constraints.token_set import TokenSet
from unspool.constraints.vocabulary import Vocabulary
from unspool.errors import InputError

_SEPARATOR = b"\xff"
"""Follows each text. UTF-8 has no such byte, so no span crosses it."""
_LONGEST_STEP = 64
"""How many bytes back `_ends` looks for a span whose places it still knows."""

_Places = NDArray[np.intp]


class Source:
    """Some texts, such as a chat's messages. A span lies within one of them. Time and memory are linear in them."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.texts = tuple(texts)
        self.compiled: Recent[Any] = Recent(128)
        """The schemas that were compiled for these texts, which live no longer than they do."""
        self._known_ends: dict[bytes, _Places] = {}
        self._deepest: Recent[_Places] = Recent(2)
        self._first_tokens: Recent[TokenSet] = Recent(2)

    def __contains__(self, span: str) -> bool:
        return not span or any(span in text for text in self.texts)

    def ends_of(self, span: str) -> Iterator[tuple[str, int]]:
        """Each text that holds the span, with the position after each occurrence."""
        for text in self.texts:
            start = text.find(span)
            while start >= 0:
                yield text, start + len(span)
                start = text.find(span, start + 1)

    def ends_word(self, span: str) -> bool:
        """Whether the span can end without cutting a word in two."""
        return any(not is_inside_word(text, end) for text, end in self.ends_of(span))

    def word_starts_like(self, start: str) -> tuple[bytes, ...]:
        """How the words that start so, in upper or lower case, spell that start."""
        pattern = re.compile(rf"(?<!\w){re.escape(start)}", re.IGNORECASE)
        return tuple({found.encode() for text in self.texts for found in pattern.findall(text)}) if start else ()

    def has_start(self, data: bytes) -> bool:
        """Whether some span starts with these bytes, which may end inside a character."""
        return not data or (not _continues_character(data[0]) and data in self._data)

    def rest_of_character(self, data: bytes) -> bytes:
        """The fewest bytes, at least one, after which the start of a span is a span."""
        end = last = int(self._ends(data)[0])
        while _continues_character(self._data[last + 1]):
            last += 1
        return self._data[end : last + 1]

    def next_tokens(self, data: bytes, vocabulary: Vocabulary) -> TokenSet:
        """The tokens that can follow the start of a span."""
        trie = _trie_for(vocabulary)
        deepest = self._deepest.get(vocabulary, lambda: trie.deepest_nodes(self._bytes))

        def gather() -> TokenSet:
            return TokenSet.of(trie.tokens_above(deepest[self._ends(data)]), vocabulary.size)

        return gather() if data else self._first_tokens.get(vocabulary, gather)

    @cached_property
    def _data(self) -> bytes:
        try:
            return b"".join(text.encode() + _SEPARATOR for text in self.texts)
        except UnicodeEncodeError as error:
            raise InputError(f"the source of a quote is not valid Unicode: {error}") from None

    @cached_property
    def _bytes(self) -> NDArray[np.uint8]:
        return np.frombuffer(self._data, np.uint8)

    @cached_property
    def _starts(self) -> _Places:
        return np.flatnonzero((self._bytes & 0xC0 != 0x80) & (self._bytes != _SEPARATOR[0]))

    def _ends(self, data: bytes) -> _Places:
        """The byte positions after each occurrence. A span grows token by token, so the last ones are remembered."""
        known = self._known_ends
        lengths = range(len(data), max(0, len(data) - _LONGEST_STEP), -1)
        done = next((length for length in lengths if data[:length] in known), 0)
        ends = known[data[:done]] if done else self._starts
        for byte in data[done:]:
            ends = ends[self._bytes[ends] == byte] + 1
        # Threads share a source, so the dict is replaced and never changed.
        self._known_ends = dict([*list(known.items())[-15:], (data, ends)])
        return ends


def source_of(setup: Setup) -> Source:
    """The request's own texts or, where only its tokens are known, the text between their control tokens."""
    if setup.source is not None:
        return setup.source
    if (tokenizer := setup.tokenizer) is None:
        raise InputError("a quote needs a tokenizer, and this model has none")
    runs = groupby(setup.prompt, tokenizer.special_ids.__contains__)
    return Source(tokenizer.decode(list(run)) for is_control, run in runs if not is_control)


def _continues_character(byte: int) -> bool:
    return byte & 0xC0 == 0x80


class _Trie:
    """All tokens' bytes as arrays, so that every position of a text walks down it at once. Node 0 is the root."""

    def __init__(self, pieces: list[bytes]) -> None:
        lengths = np.array([len(piece) for piece in pieces])
        offsets = np.cumsum(lengths) - lengths
        data = np.frombuffer(b"".join(pieces), np.uint8)
        self._token_nodes = np.zeros(len(pieces), np.intp)
        levels, count = [np.array([-1])], 1
        tokens = np.flatnonzero(lengths)
        while len(tokens):
            depth = len(levels) - 1
            edges = self._token_nodes[tokens] * 256 + data[offsets[tokens] + depth]
            distinct, places = np.unique(edges, return_inverse=True)
            self._token_nodes[tokens] = count + places
            levels.append(distinct)
            count += len(distinct)
            tokens = tokens[lengths[tokens] > depth + 1]
        self._edges = np.concatenate(levels)
        """For each node, its parent times 256 plus its byte. Nodes are numbered level by level, so this ascends."""

    def deepest_nodes(self, text: NDArray[np.uint8]) -> _Places:
        """How far the text leads down from each position. It must end with a byte that no token has."""
        nodes = np.zeros(len(text), np.intp)
        walking, depth = np.arange(len(text)), 0
        while len(walking):
            edges = nodes[walking] * 256 + text[walking + depth]
            children = np.minimum(np.searchsorted(self._edges, edges), len(self._edges) - 1)
            found = self._edges[children] == edges
            walking, depth = walking[found], depth + 1
            nodes[walking] = children[found]
        return nodes

    def tokens_above(self, nodes: _Places) -> NDArray[np.bool_]:
        """A mask of the tokens that end at these nodes, or on the way to them."""
        passed = np.zeros(len(self._edges), np.bool_)
        while len(nodes := np.unique(nodes[nodes > 0])):
            passed[nodes] = True
            nodes = self._edges[nodes] // 256
        return passed[self._token_nodes]


_tries: WeakKeyDictionary[Vocabulary, _Trie] = WeakKeyDictionary()


def _trie_for(vocabulary: Vocabulary) -> _Trie:
    return _tries.get(vocabulary) or _tries.setdefault(vocabulary, _Trie(vocabulary.pieces))

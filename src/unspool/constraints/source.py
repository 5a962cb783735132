"""The text that quotes come from, and the tokens with which a span of it can go on."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from unspool.constraints.alignment import is_inside_word
from unspool.constraints.protocol import Setup
from unspool.constraints.token_set import TokenSet
from unspool.constraints.vocabulary import Vocabulary
from unspool.errors import InputError
from unspool.text import continues_character

if TYPE_CHECKING:
    from unspool.constraints.schema.compiled import CompiledSchema

_SEPARATOR = b"\xff"
"""Follows each text. UTF-8 has no such byte, so no span crosses it."""
_LONGEST_STEP = 64
"""How many bytes back `_ends` looks for a span whose places it still knows."""

_Places = NDArray[np.intp]


class QuoteSource:
    """Some texts, such as a chat's messages. A span lies within one of them. Time and memory are linear in them."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.texts = tuple(texts)
        self.compiled: dict[CompiledSchema, CompiledSchema] = {}
        """Each schema with quotes, as it was compiled for these texts."""
        self._known_ends: dict[bytes, _Places] = {}
        self._first_tokens: WeakKeyDictionary[Vocabulary, TokenSet] = WeakKeyDictionary()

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
        """The forms that `start` has, in upper or lower case, at the beginning of the texts' words."""
        pattern = re.compile(rf"(?<!\w){re.escape(start)}", re.IGNORECASE)
        return tuple({found.encode() for text in self.texts for found in pattern.findall(text)}) if start else ()

    def has_start(self, data: bytes) -> bool:
        """Whether some span starts with these bytes, which may end inside a character."""
        return not data or (not continues_character(data[0]) and data in self._data)

    def rest_of_character(self, data: bytes) -> bytes:
        """The bytes that finish the character in which `data` ends. For empty `data`, a whole character."""
        end = last = int(self._ends(data)[0])
        while continues_character(self._data[last + 1]):
            last += 1
        return self._data[end : last + 1]

    def next_tokens(self, data: bytes, vocabulary: Vocabulary) -> TokenSet:
        """The tokens that can follow the start of a span."""
        if data:
            return vocabulary.found_at(self._data, self._ends(data))
        # Every quote asks for these, and finding them takes a pass over all the texts.
        if vocabulary not in self._first_tokens:
            self._first_tokens[vocabulary] = vocabulary.found_at(self._data, self._starts)
        return self._first_tokens[vocabulary]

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


def source_of(setup: Setup) -> QuoteSource:
    """The request's own texts or, where only its tokens are known, the text between their control tokens."""
    if setup.source is not None:
        return setup.source()
    if (tokenizer := setup.tokenizer) is None:
        raise InputError("a quote needs a tokenizer, and this model has none")
    runs = groupby(setup.prompt, tokenizer.special_ids.__contains__)
    return QuoteSource(tokenizer.decode(list(run)) for is_control, run in runs if not is_control)

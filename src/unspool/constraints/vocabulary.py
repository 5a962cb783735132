"""The bytes that each token stands for, and the tokens that match or spell given bytes."""

import json
import re
import threading
import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from unspool.constraints.protocol import Setup
from unspool.constraints.token_set import TokenSet
from unspool.errors import InputError
from unspool.text.tokenizer import BYTE_LEVEL, Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MOST_OPEN_TOKENS = 4
"""How many of a text's last tokens healing may spell anew."""

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_CONTROL_MARK = b"\xff"
"""llguidance's prefix for a token that no text can match."""
_KEY_BYTES = 8
_PADDING = b"\xff" * _KEY_BYTES
"""Follows each token's bytes in the index. No token holds this byte, since UTF-8 never uses it."""


def vocabulary_for(setup: Setup) -> "Vocabulary":
    if (tokenizer := setup.tokenizer) is None:
        raise InputError("a text constraint needs a tokenizer, and this model has none")
    ends = frozenset(setup.eos_tokens).difference(tokenizer.special_ids)
    return _vocabulary(tokenizer, setup.vocab_size, ends)


@cached(LRUCache(4), lock=threading.Lock())
def _vocabulary(tokenizer: Tokenizer, size: int, ends: frozenset[int]) -> "Vocabulary":
    return Vocabulary(tokenizer, size, ends)


class PieceIndex:
    """Finds tokens by their bytes.

    All tokens' bytes are joined into one text. Positions in it are sorted by their next eight bytes, which fit an
    integer key. Anything longer is looked up by its key and then compared in full.
    """

    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = pieces
        self.size = len(pieces)
        self._text = _PADDING.join(pieces) + _PADDING
        self._bytes = np.frombuffer(self._text, np.uint8)
        self._lengths = np.fromiter(map(len, pieces), np.int32, len(pieces))
        self._starts = np.cumsum(self._lengths + _KEY_BYTES) - self._lengths - _KEY_BYTES
        # These caches belong to the instance, so that they are freed with it.
        self.next_bytes = lru_cache(4096)(self._next_bytes)
        self.made_of = lru_cache(32)(self._made_of)
        self.starting_like = lru_cache(16)(self._starting_like)

    @cached_property
    def _prefixes(self) -> "_SortedPositions":
        tokens = np.flatnonzero(self._lengths)
        return _SortedPositions(self._text, self._starts[tokens], tokens)

    @cached_property
    def _suffixes(self) -> "_SortedPositions":
        """Every position within a token. There are several times as many, and only bans need them."""
        tokens = np.repeat(np.arange(self.size), self._lengths)
        return _SortedPositions(self._text, np.flatnonzero(self._bytes != _PADDING[0]), tokens)

    @cached_property
    def plain_text(self) -> TokenSet:
        """The tokens of whole characters that a JSON string holds without an escape."""
        return self.starting_like(r'[^"\\\x00-\x1f\x7f\ufffd]+\Z')

    @cached_property
    def string_breaks(self) -> dict[bytes, list[int]]:
        """The tokens that hold a quotation mark or a backslash, by the bytes before the first."""
        breaks: dict[bytes, list[int]] = {}
        for token, piece in enumerate(self.pieces):
            if b'"' in piece or b"\\" in piece:
                breaks.setdefault(re.split(rb'["\\]', piece)[0], []).append(token)
        return breaks

    def starting_with(self, patterns: Iterable[bytes]) -> NDArray[np.int32]:
        """The tokens that start with any of the patterns, in no order and perhaps several times."""
        return self._prefixes.tokens_with(patterns)

    def holding(self, patterns: Iterable[bytes]) -> NDArray[np.int32]:
        """The tokens in which any of the patterns occurs, in no order and perhaps several times."""
        return self._suffixes.tokens_with(patterns)

    def found_at(self, text: bytes, positions: NDArray[np.intp]) -> TokenSet:
        """The tokens whose bytes stand in `text` at any of these positions."""
        keys = _keys_at(text + _PADDING, positions)
        # A token of up to eight bytes is found if it has the key of a position, with the last few bytes padded.
        padded = [_distinct(np.sort(keys))]
        for count in range(1, _KEY_BYTES):
            padded.append(_distinct(padded[-1] | np.uint64(256**count - 1)))
        tokens = self._prefixes.tokens_with_keys(np.concatenate(padded))
        found = TokenSet.of(tokens, self.size)
        long = tokens[self._lengths[tokens] > _KEY_BYTES]
        if not len(long):
            return found
        # A longer token is compared in full with the text at the positions that share its key.
        width = int(self._lengths[long].max())
        long_keys = np.sort(_keys_at(self._text, self._starts[long]))
        shared = positions[long_keys.take(np.searchsorted(long_keys, keys), mode="clip") == keys]
        windows = [*sorted({text[at : at + width] for at in shared.tolist()}), _PADDING]
        pieces = [self.pieces[token] for token in long.tolist()]
        is_absent = [not windows[bisect_left(windows, piece)].startswith(piece) for piece in pieces]
        return found - TokenSet.of(long[is_absent], self.size)

    def _next_bytes(self, start: bytes) -> bytes:
        """The bytes with which some token goes on after `start`, ascending."""
        following = self._bytes[self._starts[self.starting_with([start])] + len(start)]
        counts = np.bincount(following)[: _PADDING[0]]
        return bytes(np.flatnonzero(counts).tolist())

    def _made_of(self, allowed: bytes) -> TokenSet:
        """The text tokens that hold only these bytes."""
        is_foreign = bytes(byte not in allowed + _PADDING for byte in range(256))
        foreign = np.frombuffer(self._text.translate(is_foreign), np.bool_)
        return TokenSet.of(~np.logical_or.reduceat(foreign, self._starts) & (self._lengths > 0), self.size)

    def _starting_like(self, pattern: str) -> TokenSet:
        """The tokens whose text starts with a match of a regex. A part of a character reads as U+FFFD."""
        match = re.compile(pattern, re.DOTALL).match
        mask = [bool(match(piece.decode(errors="replace"))) for piece in self.pieces]
        return TokenSet.of(np.array(mask), self.size)


class Vocabulary(PieceIndex):
    """A tokenizer as one model sees it. Control tokens, end tokens and ids without a token have no bytes."""

    def __init__(self, tokenizer: Tokenizer, size: int, ends: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        spec = json.loads(tokenizer.to_json() or "{}")
        names = {token["id"]: token["content"] for token in spec.get("added_tokens", ())}
        pieces, self.drops_first_space = _read_pieces(spec, names) or _probe_pieces(tokenizer, size)
        self._control_names = {token: names.get(token, "") for token in tokenizer.special_ids if token < size}
        silent = {*self._control_names, *ends}
        text = {token: piece for token, piece in pieces.items() if token not in silent and _CONTROL_MARK not in piece}
        super().__init__([text.get(token, b"") for token in range(size)])
        # Where a byte token and an ordinary one coincide, the ordinary one comes later and wins.
        self.ids = {piece: token for token, piece in enumerate(self.pieces) if piece}
        self._longest = {piece[:3]: len(piece) for piece in sorted(self.ids, key=len)}
        """The length of the longest token, by its first three bytes."""
        self.spells_bytewise = all(bytes([byte]) in self.ids for byte in set(b"".join(self.ids)))
        """Whether a token's first bytes can be spelt alone too, which llguidance assumes when it forces tokens."""
        self.tokenize = lru_cache(1024)(self._tokenize)
        self.tokenize_shortest = lru_cache(1024)(self._tokenize_shortest)

    @cached_property
    def compiled(self) -> "LLTokenizer":
        """llguidance's view. Its end token is an extra id, `size`, so one view serves any set of real end tokens."""
        from llguidance import LLTokenizer, TokenizerWrapper

        tokens = [*self.pieces, _CONTROL_MARK + b"<end of constraint>"]
        for token, name in self._control_names.items():
            tokens[token] = _CONTROL_MARK + (name or f"<control {token}>").encode()
        # The garbage collector cannot see a cycle that passes through llguidance, so this reference is weak.
        return LLTokenizer(TokenizerWrapper(_TokenizerView(tokens, weakref.proxy(self.tokenize))))

    def join(self, tokens: Iterable[int]) -> bytes:
        return b"".join([self.pieces[token] for token in tokens])

    def _tokenize(self, data: bytes) -> list[int] | None:
        """The tokens that the model has learnt for these bytes in the middle of a text, or None if none spell them."""
        for tokens in self._encodings(data):
            if all(0 <= token < self.size and self.pieces[token] for token in tokens) and self.join(tokens) == data:
                return tokens
        return self.tokenize_shortest(data)

    def tokenize_within(self, data: bytes, room: int) -> list[int] | None:
        """Tokens for these bytes: the greedy ones, which are quick to find, if they fit, and else the fewest."""
        if data.isascii():
            tokens = self.compiled.greedy_tokenize(data.decode())
            if len(tokens) <= room and self.join(tokens) == data:
                return tokens
        return self.tokenize_shortest(data)

    def _tokenize_shortest(self, data: bytes) -> list[int] | None:
        """The fewest tokens that spell these bytes, or None if none do."""
        size, ids = len(data), self.ids
        counts = [size + 1] * size + [0]
        ends = [0] * size
        for start in reversed(range(size)):
            for end in range(min(size, start + self._longest.get(data[start : start + 3], 2)), start, -1):
                if counts[end] + 1 < counts[start] and data[start:end] in ids:
                    counts[start], ends[start] = counts[end] + 1, end
        if counts[0] > size:
            return None
        tokens, start = [], 0
        while start < size:
            tokens.append(ids[data[start : ends[start]]])
            start = ends[start]
        return tokens

    def _encodings(self, data: bytes) -> Iterator[list[int]]:
        # The bytes may end inside a character, and a user's own tokenizer may lack one.
        with suppress(LookupError, ValueError):
            text = data.decode()
            yield self._tokenizer.encode(text)
            yield self._tokenizer.encode(text.removeprefix(" "))
            yield self._tokenizer.encode_continuation(text)


class _SortedPositions:
    """Positions in the index's text, each with its token, in the order of their keys."""

    def __init__(self, text: bytes, positions: NDArray[np.intp], tokens: NDArray[np.intp]) -> None:
        keys = _keys_at(text, positions)
        order = np.argsort(keys)
        self._text = text
        self._keys = keys[order]
        self._positions = positions.astype(np.int32)[order]
        self._tokens = tokens.astype(np.int32)[order]

    def tokens_with(self, patterns: Iterable[bytes]) -> NDArray[np.int32]:
        patterns = [pattern for pattern in patterns if _PADDING[0] not in pattern]
        lows = np.searchsorted(self._keys, _keys_of(patterns, b"\x00"), side="left")
        highs = np.searchsorted(self._keys, _keys_of(patterns, b"\xff"), side="right")
        found = [self._tokens[:0]]
        for number in np.flatnonzero(lows < highs):
            pattern, matches = patterns[number], slice(lows[number], highs[number])
            tokens = self._tokens[matches]
            if len(pattern) > _KEY_BYTES:
                tokens = tokens[[self._text.startswith(pattern, at) for at in self._positions[matches].tolist()]]
            found.append(tokens)
        return np.concatenate(found)

    def tokens_with_keys(self, keys: NDArray[np.uint64]) -> NDArray[np.int32]:
        highs = np.searchsorted(self._keys, keys, side="right")
        counts = highs - np.searchsorted(self._keys, keys, side="left")
        return self._tokens[np.repeat(highs - np.cumsum(counts), counts) + np.arange(counts.sum())]


def _keys_at(text: bytes, positions: NDArray[np.intp]) -> NDArray[np.uint64]:
    return np.ndarray(len(text) - _KEY_BYTES + 1, ">u8", text, strides=1)[positions].astype(np.uint64)


def _distinct(ascending: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Several times faster than `np.unique`, which cannot know that its input is sorted."""
    return np.concatenate([ascending[:1], ascending[1:][ascending[1:] != ascending[:-1]]])


def _keys_of(patterns: list[bytes], filler: bytes) -> NDArray[np.uint64]:
    joined = b"".join([pattern[:_KEY_BYTES].ljust(_KEY_BYTES, filler) for pattern in patterns])
    return np.frombuffer(joined, ">u8").astype(np.uint64)


class _TokenizerView:
    """What `llguidance.TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokens: Sequence[bytes], tokenize: Callable[[bytes], list[int] | None]) -> None:
        self.tokens = tokens
        self.eos_token_id = len(tokens) - 1
        self._tokenize = tokenize

    def __call__(self, data: bytes) -> list[int]:
        """llguidance asks this about forced text. Where no tokens spell it, the end token marks a dead end."""
        tokens = self._tokenize(data)
        return [self.eos_token_id] if tokens is None else tokens


def _read_pieces(spec: dict[str, Any], added: dict[int, str]) -> tuple[dict[int, bytes], bool] | None:
    """Each id's bytes, and whether a text's first space is dropped, if the decoder is of a known kind."""
    steps = {step["type"]: step for step in _decoder_steps(spec.get("decoder"))}
    vocab = spec.get("model", {}).get("vocab", {})
    names = vocab.items() if isinstance(vocab, dict) else [(entry[0], token) for token, entry in enumerate(vocab)]
    if "ByteLevel" in steps:
        table = str.maketrans(BYTE_LEVEL)
        pieces = {token: name.translate(table).encode("latin-1", "ignore") for name, token in names}
        pieces.update({token: name.encode() for token, name in added.items()})
        return pieces, False
    if "Metaspace" in steps or "ByteFallback" in steps:
        marker = steps.get("Metaspace", {}).get("replacement", "\u2581")
        pieces = {}
        for name, token in [*names, *((name, token) for token, name in added.items())]:
            byte = _BYTE_PIECE.fullmatch(name) if "ByteFallback" in steps else None
            pieces[token] = bytes.fromhex(byte[1]) if byte else name.replace(marker, " ").encode()
        drops = steps["Metaspace"].get("prepend_scheme") != "never" if "Metaspace" in steps else "Strip" in steps
        return pieces, drops
    return None


def _probe_pieces(tokenizer: Tokenizer, size: int) -> tuple[dict[int, bytes], bool]:
    """For any other decoder: what each id adds to a text that has already begun."""
    pieces, drops = {}, False
    for token in range(min(size, tokenizer.vocab_size or size)):
        with suppress(LookupError, ValueError):  # The model may have more ids than its tokenizer.
            text = tokenizer.decode_continuation([token])
            drops = drops or (text.startswith(" ") and text[1:] == tokenizer.decode([token]))
            pieces[token] = b"" if "\ufffd" in text else text.encode(errors="ignore")
    return pieces, drops


def _decoder_steps(decoder: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if decoder:
        yield decoder
        for step in decoder.get("decoders", ()):
            yield from _decoder_steps(step)

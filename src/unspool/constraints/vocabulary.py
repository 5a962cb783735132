"""The bytes that each token stands for, and ways to spell given bytes in tokens."""

import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from unspool.constraints.cache import Recent
from unspool.constraints.protocol import Setup
from unspool.constraints.token_set import TokenSet
from unspool.errors import InputError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from unspool.text.tokenizer import Tokenizer

MOST_OPEN_TOKENS = 4
"""How many of a text's last tokens healing may spell anew."""

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_CONTROL_MARK = b"\xff"
"""llguidance's prefix for a token that no text can match."""

_vocabularies: Recent["Vocabulary"] = Recent(4)


def vocabulary_for(setup: Setup) -> "Vocabulary":
    if (tokenizer := setup.tokenizer) is None:
        raise InputError("a text constraint needs a tokenizer, and this model has none")
    ends = frozenset(setup.eos_tokens).difference(tokenizer.special_ids)
    # The vocabulary keeps its tokenizer alive, so the id cannot be reused while the entry exists.
    return _vocabularies.get(
        (id(tokenizer), setup.vocab_size, ends), lambda: Vocabulary(tokenizer, setup.vocab_size, ends)
    )


class Vocabulary:
    """A tokenizer as one model sees it. Control tokens, end tokens and ids without a token have no bytes."""

    def __init__(self, tokenizer: "Tokenizer", size: int, ends: Iterable[int]) -> None:
        self.size = size
        self._tokenizer = tokenizer
        pieces, names, self.drops_first_space = _read_pieces(tokenizer, size)
        self._control_names = {token: names.get(token, "") for token in tokenizer.special_ids if token < size}
        silent = {*self._control_names, *ends}
        self.pieces = [
            b"" if token in silent or _CONTROL_MARK in (piece := pieces.get(token, b"")) else piece
            for token in range(size)
        ]
        # Where a byte token and an ordinary one coincide, the ordinary one comes later and wins.
        self.ids = {piece: token for token, piece in enumerate(self.pieces) if piece}
        self._longest: dict[bytes, int] = {}
        for piece in self.ids:
            if len(piece) > self._longest.get(piece[:3], 0):
                self._longest[piece[:3]] = len(piece)
        self.spells_bytewise = all(bytes([byte]) in self.ids for byte in set(b"".join(self.ids)))
        """Whether a token's first bytes can be spelt alone too, which llguidance assumes when it forces tokens."""
        self.matchers: Recent[LLMatcher] = Recent(32)
        self._spellings: Recent[list[int] | None] = Recent(1024)
        self._usual_spellings: Recent[list[int] | None] = Recent(1024)
        self._kinds: Recent[TokenSet] = Recent(16)
        self._lock = threading.Lock()
        self._compiled: LLTokenizer | None = None

    @property
    def compiled(self) -> "LLTokenizer":
        """llguidance's view. Its end token is an extra id, `size`, so one view serves any set of real end tokens."""
        with self._lock:
            if self._compiled is None:
                from llguidance import LLTokenizer, TokenizerWrapper

                tokens = [*self.pieces, _CONTROL_MARK + b"<end of constraint>"]
                for token, name in self._control_names.items():
                    tokens[token] = _CONTROL_MARK + (name or f"<control {token}>").encode()
                self._compiled = LLTokenizer(TokenizerWrapper(_Source(tokens, self._spell_start)))
            return self._compiled

    @cached_property
    def plain_text(self) -> TokenSet:
        """Whole characters that a JSON string holds as they are."""
        return self.starting_like(r'[^"\\\x00-\x1f\x7f\ufffd]+\Z')

    @cached_property
    def string_breaks(self) -> dict[bytes, list[int]]:
        """The tokens that hold a quotation mark or a backslash, by the bytes before the first."""
        breaks: dict[bytes, list[int]] = {}
        for token, piece in enumerate(self.pieces):
            if b'"' in piece or b"\\" in piece:
                breaks.setdefault(re.split(rb'["\\]', piece)[0], []).append(token)
        return breaks

    def starting_like(self, pattern: str) -> TokenSet:
        """The tokens whose text starts with a match. A part of a character reads as U+FFFD."""

        def gather() -> TokenSet:
            match = re.compile(pattern, re.DOTALL).match
            return TokenSet.of(
                np.array([bool(match(piece.decode(errors="replace"))) for piece in self.pieces]), self.size
            )

        return self._kinds.get(pattern, gather)

    def join(self, tokens: Iterable[int]) -> bytes:
        return b"".join([self.pieces[token] for token in tokens])

    def spell(self, data: bytes) -> list[int] | None:
        """The tokens that the model has learnt for these bytes in the middle of a text, or None if none spell them."""
        return self._usual_spellings.get(data, lambda: self._usual(data))

    def _usual(self, data: bytes) -> list[int] | None:
        for tokens in self._encodings(data):
            if all(0 <= token < self.size and self.pieces[token] for token in tokens) and self.join(tokens) == data:
                return tokens
        return self.spell_shortest(data)

    def spell_within(self, data: bytes, room: int) -> list[int] | None:
        """Any spelling that fits, else the shortest."""
        if data.isascii():
            tokens = self.compiled.greedy_tokenize(data.decode())
            if len(tokens) <= room and self.join(tokens) == data:
                return tokens
        return self.spell_shortest(data)

    def spell_shortest(self, data: bytes) -> list[int] | None:
        return self._spellings.get(data, lambda: self._shortest(data))

    def _shortest(self, data: bytes) -> list[int] | None:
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

    def _spell_start(self, data: bytes) -> list[int]:
        """llguidance asks this about forced text. Where it cannot be spelt, the extra id marks a dead end."""
        tokens = self.spell(data)
        return [self.size] if tokens is None else tokens


class _Source:
    """What `llguidance.TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokens: Sequence[bytes], spell: Callable[[bytes], list[int]]) -> None:
        self.tokens = tokens
        self.eos_token_id = len(tokens) - 1
        self._spell = spell

    def __call__(self, data: bytes) -> list[int]:
        return self._spell(data)


def _read_pieces(tokenizer: "Tokenizer", size: int) -> tuple[dict[int, bytes], dict[int, str], bool]:
    """Each id's bytes, the added tokens' names, and whether the decoder drops a text's first space."""
    spec = json.loads(tokenizer.to_json() or "{}")
    added = {token["id"]: token["content"] for token in spec.get("added_tokens", ())}
    steps = {step["type"]: step for step in _decoder_steps(spec.get("decoder"))}
    vocab = spec.get("model", {}).get("vocab", {})
    names = vocab.items() if isinstance(vocab, dict) else [(entry[0], token) for token, entry in enumerate(vocab)]
    if "ByteLevel" in steps:
        table = _byte_level_table()
        pieces = {token: name.translate(table).encode("latin-1", "ignore") for name, token in names}
        pieces.update({token: name.encode() for token, name in added.items()})
        return pieces, added, False
    if "Metaspace" in steps or "ByteFallback" in steps:
        marker = steps.get("Metaspace", {}).get("replacement", "\u2581")
        pieces = {}
        for name, token in [*names, *((name, token) for token, name in added.items())]:
            byte = _BYTE_PIECE.fullmatch(name) if "ByteFallback" in steps else None
            pieces[token] = bytes.fromhex(byte[1]) if byte else name.replace(marker, " ").encode()
        drops = steps["Metaspace"].get("prepend_scheme") != "never" if "Metaspace" in steps else "Strip" in steps
        return pieces, added, drops
    pieces, drops = _probe_pieces(tokenizer, size)
    return pieces, added, drops


def _probe_pieces(tokenizer: "Tokenizer", size: int) -> tuple[dict[int, bytes], bool]:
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


def _byte_level_table() -> dict[int, int]:
    """Byte-level vocabularies write the unprintable bytes, in order, as the characters from U+0100 on."""
    moved = [*range(33), *range(127, 161), 173]
    return {0x100 + place: byte for place, byte in enumerate(moved)}

"""One interface for every kind of tokenizer, and the loading of each."""

import copy
import json
import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from unspool.checkpoint import locate, read_json
from unspool.checkpoint.gguf_file import GgufFile
from unspool.errors import InputError, PromptTooLongError, require
from unspool.text.chat import ChatTemplate, read_template
from unspool.text.gguf_vocabulary import read_vocabulary
from unspool.text.tokenizer_config import configure, named_tokens, read_config

MAX_CHARACTERS = 2**22
"""The most that is tokenized as one text. Each character takes about 150 bytes and a microsecond."""

_UNPRINTABLE = [*range(33), *range(127, 161), 173]
BYTE_LEVEL = {chr(256 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte): byte for byte in range(256)}
"""Byte-level BPE writes a printable byte as itself, and the others, in order, as the characters from U+0100 on."""
_TAG = re.compile(r"<\S.*>|\[\S+\]")
_HTML = re.compile(
    r"</?(?:[abisu]|blockquote|body|caption|code|div|em|footer|h\d|html|iframe|img|li|span|strong|su[bp]|ul"
    r"|t(?:[dhr]|able|body|foot|head))>"
)
"""Gemma's vocabulary adds these as ordinary words."""
_LONG_TEXT, _HUGE_TEXT = 10_000, 200_000
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


def check_length(name: str, characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise PromptTooLongError(f"{name} has {characters} characters, far too many: the limit is {MAX_CHARACTERS}")


class Tokenizer(ABC):
    vocab_size: int | None = None
    control_tokens: Mapping[str, int] = {}
    tags: Mapping[str, int] = {}
    """Added tokens such as `<think>`, which mark a part of a chat although they are decoded as text."""
    bos_token: int | None = None
    eos_token: int | None = None
    template: ChatTemplate | None = None
    named: Mapping[str, str] = {}
    """The texts of `eos_token` and of others like it."""

    def take_template(self, source: Path | ChatTemplate) -> None:
        """Use another tokenizer's chat template, or the one in a folder if it has one."""
        if isinstance(source, ChatTemplate):
            self.template = ChatTemplate(source.sources, self.named, self.markers)
        elif template := read_template(source, read_json(source / "tokenizer_config.json")):
            self.template = ChatTemplate(template, self.named, self.markers)

    def encode(self, text: str, *, control: bool = False, framed: bool = False) -> list[int]:
        """`control` reads the names of control tokens as those tokens; `framed` adds the tokenizer's BOS and EOS."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: lone surrogate at character {error.start}") from None
        try:
            return self._encode(text, control, framed)
        except Exception as error:  # `tokenizers` raises a bare Exception, and a user's own may raise anything.
            raise InputError(f"the tokenizer cannot encode this text: {type(error).__name__}: {error}") from error

    def encode_markup(self, text: str) -> list[int]:
        return self.encode(text, control=True)

    def encode_each(self, texts: Sequence[str], *, control: bool) -> list[list[int]]:
        return [self.encode(text, control=control) for text in texts]

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The tokens that `framed` puts before a text, and after it."""
        bare, framed = self.encode("a"), self.encode("a", framed=True)
        start = framed.index(bare[0])
        return framed[:start], framed[start + len(bare) :]

    @cached_property
    def pair_frame(self) -> tuple[list[int], list[int], list[int], bool]:
        """The tokens before, between and after two texts, and whether the second text has a token type of its own."""
        raise InputError("a pair of texts needs a tokenizer with a tokenizer.json")

    @abstractmethod
    def _encode(self, text: str, control: bool, framed: bool) -> list[int]: ...

    @abstractmethod
    def decode(self, tokens: Sequence[int], *, control: bool = False) -> str:
        """`control` spells control tokens out instead of dropping them."""

    def to_json(self) -> str | None:
        """The text of tokenizer.json, where there is such a thing."""
        return None

    @cached_property
    def markers(self) -> Mapping[str, int]:
        return {**self.control_tokens, **self.tags}

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(self.control_tokens.values())

    @cached_property
    def anchor(self) -> list[int]:
        """A neutral token to decode after, since some tokenizers drop the first space of a text."""
        try:
            return self.encode("a")[-1:]
        except InputError:  # A user's own alphabet may lack the letter.
            return []

    @cached_property
    def appends_end(self) -> bool:
        """Whether `framed` puts an end token after a text."""
        last = self.encode("a", framed=True)[-1:] if self.anchor else []
        return last != self.anchor and self.eos_token in (None, *last)

    def encode_continuation(self, text: str, *, control: bool = False) -> list[int]:
        """Encode text that follows other text, without the space that some tokenizers put first."""
        tokens = self.encode(text, control=control)
        if self.decode_continuation(tokens, control=control) == text or self.to_json() is None:
            return tokens
        lead, joined = self.encode("\n"), self.encode("\n" + text, control=control)
        return joined[len(lead) :] if joined[: len(lead)] == lead else tokens

    def encode_plainly(self, text: str) -> list[int]:
        """As `encode_continuation`, but even the names of `tags` are ordinary text."""
        return self.encode_continuation(text)

    def decode_continuation(self, tokens: Sequence[int], *, control: bool = False) -> str:
        return self.decode([*self.anchor, *tokens], control=control)[len(self.decode(self.anchor)) :]

    def token_bytes(self, token: int) -> bytes:
        """One token's own bytes, which may be part of a character."""
        return self.decode_continuation([token], control=True).encode()


class HubTokenizer(Tokenizer):
    """A tokenizer of the `tokenizers` library."""

    def __init__(
        self,
        source: str,
        named: Mapping[str, str],
        template: str | Mapping[str, str] | None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        from tokenizers import Tokenizer as Core

        self._core, is_changed = configure(Core.from_str(source), config or {})
        self._source = self._core.to_str() if is_changed else source
        self.named = named
        self._core.no_padding()
        self._core.no_truncation()
        self._huge_text = threading.Lock()
        self.vocab_size = self._core.get_vocab_size()
        added = self._core.get_added_tokens_decoder()
        self.control_tokens = {token.content: id for id, token in added.items() if token.special}
        words = {token.content: id for id, token in added.items() if not token.special}
        self.tags = {word: id for word, id in words.items() if _TAG.fullmatch(word) and not _HTML.fullmatch(word)}
        self.bos_token = self._core.token_to_id(named["bos_token"]) if "bos_token" in named else None
        self.eos_token = self._core.token_to_id(named["eos_token"]) if "eos_token" in named else None
        self.template = ChatTemplate(template, named, self.markers) if template else None

    def _encode(self, text: str, control: bool, framed: bool) -> list[int]:
        tokens = self._encode_with(self._core, text, framed)
        if control or not text or self.special_ids.isdisjoint(tokens):
            return tokens
        return self._encode_with(self._core_without_control, text, framed)

    def encode_each(self, texts: Sequence[str], *, control: bool) -> list[list[int]]:
        """On all cores, and without the GIL."""
        core = self._core if control else self._core_without_control
        if len(texts) > 1 and sum(map(len, texts)) <= MAX_CHARACTERS:
            with suppress(Exception):  # One by one, they give an error that names the cause.
                return [each.ids for each in core.encode_batch_fast(texts, add_special_tokens=False)]
        return super().encode_each(texts, control=control)

    @cached_property
    def pair_frame(self) -> tuple[list[int], list[int], list[int], bool]:
        pair, size = self._core.encode("a", "a"), len(self.encode("a"))
        own = [place for place, is_marker in enumerate(pair.special_tokens_mask) if not is_marker]
        first, second = own[0], own[size]
        return pair.ids[:first], pair.ids[first + size : second], pair.ids[second + size :], pair.type_ids[second] == 1

    @cached_property
    def _core_without_control(self) -> Any:
        """A copy, since switching the one that all threads share would need a lock."""
        core = copy.deepcopy(self._core)
        core.encode_special_tokens = True
        return core

    def _encode_with(self, core: Any, text: str, framed: bool) -> list[int]:
        if len(text) < _LONG_TEXT:
            return list(core.encode(text, add_special_tokens=framed).ids)
        # Only the batch call lets go of the GIL, which the loop needs. Huge texts take turns, to bound their memory.
        with self._huge_text if len(text) > _HUGE_TEXT else nullcontext():
            return list(core.encode_batch_fast([text], add_special_tokens=framed)[0].ids)

    def decode(self, tokens: Sequence[int], *, control: bool = False) -> str:
        return str(self._core.decode(tokens, skip_special_tokens=not control))

    def encode_plainly(self, text: str) -> list[int]:
        from tokenizers import Tokenizer as Core

        usual = self.encode_continuation(text)
        if set(usual).isdisjoint(self.tags.values()):
            return usual
        plain = Core(self._core.model)  # The same model, shared, without the added tokens.
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(self._core, step) is not None:
                setattr(plain, step, getattr(self._core, step))
        lead, joined, alone = (each.ids for each in plain.encode_batch_fast(["\n", "\n" + text, text]))
        is_exact = self.decode_continuation(alone) == text or joined[: len(lead)] != lead
        return list(alone if is_exact else joined[len(lead) :])

    def to_json(self) -> str:
        return self._source

    def token_bytes(self, token: int) -> bytes:
        whole = super().token_bytes(token)
        if "\ufffd".encode() not in whole:
            return whole
        piece = self._core.id_to_token(token)
        if fallback := _BYTE_FALLBACK.fullmatch(piece):
            return bytes.fromhex(fallback[1])
        return bytes(BYTE_LEVEL[c] for c in piece) if all(c in BYTE_LEVEL for c in piece) else whole


class ForeignTokenizer(Tokenizer):
    """Any object with `encode` and `decode`."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self._from_transformers = hasattr(inner, "all_special_ids")
        size = getattr(inner, "vocab_size", None)
        self.vocab_size = size if isinstance(size, int) else None
        self.bos_token = getattr(inner, "bos_token_id", None)
        self.eos_token = getattr(inner, "eos_token_id", None)
        if self._from_transformers:
            self.vocab_size = len(inner)
            self.control_tokens = dict(zip(inner.all_special_tokens, inner.all_special_ids, strict=True))
            self.named = named_tokens(inner.special_tokens_map)
            if inner.chat_template:
                self.template = ChatTemplate(inner.chat_template, self.named, self.control_tokens)

    def _encode(self, text: str, control: bool, framed: bool) -> list[int]:
        settings = {"add_special_tokens": framed, "split_special_tokens": not control}
        tokens = self._inner.encode(text, **(settings if self._from_transformers else {}))
        return [int(token) for token in getattr(tokens, "ids", tokens)]

    def decode(self, tokens: Sequence[int], *, control: bool = False) -> str:
        settings = {"skip_special_tokens": not control} if self._from_transformers else {}
        return str(self._inner.decode(list(tokens), **settings))


def load_tokenizer(source: Any, *, revision: str | None = None, trust_remote_code: bool = False) -> Tokenizer:
    """Load from an id, a folder or a GGUF file, or wrap any object with `encode` and `decode`."""
    if isinstance(source, Tokenizer):
        return source
    if isinstance(source, str | os.PathLike):
        path = locate(source, revision, weights=False)
        tokenizer = read_tokenizer(path if path.is_dir() else GgufFile(path), trust_remote_code)
        if tokenizer is None:
            raise InputError(f"{os.fspath(source)!r} holds no tokenizer")
        return tokenizer
    inner = source.tokenizer if is_processor(source) else source
    if hasattr(inner, "backend_tokenizer"):
        named = named_tokens(inner.special_tokens_map)
        return HubTokenizer(inner.backend_tokenizer.to_str(), named, source.chat_template or inner.chat_template)
    if hasattr(source, "to_str") and hasattr(source, "get_added_tokens_decoder"):
        return HubTokenizer(source.to_str(), {}, None)
    if callable(getattr(source, "encode", None)) and callable(getattr(source, "decode", None)):
        return ForeignTokenizer(source)
    raise InputError(f"tokenizer must be an id, a folder, or have encode and decode; got {type(source).__name__}")


def is_processor(source: Any) -> bool:
    """Whether it is a transformers processor for images and text."""
    return hasattr(source, "image_processor") and hasattr(source, "tokenizer")


def read_tokenizer(source: Path | GgufFile, trust_remote_code: bool = False) -> Tokenizer | None:
    """The tokenizer in a model's folder or GGUF file, if it has one."""
    try:
        if isinstance(source, Path):
            return _read_folder(source, trust_remote_code)
        return _read_gguf(source)
    except (InputError, ImportError, Warning):
        raise
    except Exception as error:  # `tokenizers` raises a bare Exception.
        where = source if isinstance(source, Path) else source.path
        raise InputError(f"cannot read the tokenizer in {where}: {error}") from error


def _read_gguf(file: GgufFile) -> Tokenizer | None:
    if (vocabulary := read_vocabulary(file)) is None:
        return None
    source, named, templates = vocabulary
    tokenizer = HubTokenizer(source, named, templates)
    # llama.cpp puts the start token before a chat, so many GGUF files' templates leave it out.
    if tokenizer.template and tokenizer.encode("", framed=True) == [tokenizer.bos_token]:
        tokenizer.template.start = named["bos_token"]
    return tokenizer


def _read_folder(folder: Path, trust_remote_code: bool) -> Tokenizer | None:
    config = read_config(folder)
    path = folder / "tokenizer.json"
    if path.exists():
        source = path.read_text(encoding="utf-8-sig")
        return HubTokenizer(source, named_tokens(config), read_template(folder, config), config)
    if not any(any(folder.glob(name)) for name in ("tokenizer_config.json", "vocab.json", "*.model")):
        return None
    transformers = require("transformers", "torch", "a tokenizer without tokenizer.json")
    return load_tokenizer(transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code))


def same_vocabulary(first: Tokenizer, second: Tokenizer) -> bool:
    """Whether ids mean the same to both, as far as that can be known."""
    sources = first.to_json(), second.to_json()
    if sources[0] is None or sources[1] is None or sources[0] == sources[1]:
        return True
    specs = json.loads(sources[0]), json.loads(sources[1])
    vocabs = [spec["model"].get("vocab") for spec in specs]
    if all(isinstance(vocab, dict) for vocab in vocabs):
        # A GGUF file has the added tokens in its vocabulary, and a tokenizer.json may have them only beside it.
        added = {token["id"] for spec in specs for token in spec.get("added_tokens", ())}
        vocabs = [{text: token for text, token in vocab.items() if token not in added} for vocab in vocabs]
    return bool(vocabs[0] == vocabs[1])

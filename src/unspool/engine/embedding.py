"""Turns the texts of `embed` and `rerank` into plans, and their rows into the caller's array."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unspool.backends.pooled import SECOND_TYPE, UNPOOLED, PooledBackend
from unspool.engine.calls import Rounds, successful
from unspool.engine.prompts import PromptEncoder, check_range
from unspool.errors import InputError, PromptTooLongError, stop_if_abandoned
from unspool.options import Options, check_options, token_ids, whole
from unspool.results import Stats
from unspool.strategies.plan import Branch, Plan
from unspool.text import names_pattern
from unspool.text.truncation import SHORT_TEXT, Clipper

_AT_ONCE = 1024
"""Texts that are tokenized together, and that are in the loop together. It bounds the memory of a huge call."""
_OPTIONS = Options(max_tokens=0, speculate=0)


class PooledCall:
    """Every text is checked before any is computed."""

    def __init__(self, encoder: PromptEncoder, cache_bytes: int, truncate: Any, stats: Stats | None) -> None:
        assert isinstance(encoder.backend, PooledBackend)
        if not isinstance(stats, Stats | None):
            raise InputError(f"stats must be an unspool.results.Stats, not {type(stats).__name__}")
        self._encoder, self._backend, self._pooling = encoder, encoder.backend, encoder.backend.pooling
        self._cache_bytes = cache_bytes
        self._keep = check_options({"truncate": truncate}).get("truncate")
        self._limit = self._backend.context_length or 2**30
        self._stats = stats or Stats()
        self._width = min(self._backend.vocab_size, self._pooling.dimensions or self._backend.vocab_size)
        self._inputs: list[tuple[NDArray[np.int32], dict[str, int]]] = []

    def embed(self, texts: Any, dimensions: Any, prompt_name: Any) -> Rounds[NDArray[np.float32]]:
        """Token ids are taken as they are, with no prompt and no markers around them."""
        if dimensions is not None:
            self._width = whole(1, self._width)("dimensions", dimensions)
        prompt, items = self._prompt(prompt_name), _listed("texts", texts)
        strings = {number: item for number, item in enumerate(items) if isinstance(item, str)}
        before: list[int] = []
        after: list[int] = []
        settings = {}
        if strings:
            tokenizer = self._encoder.needs_tokenizer("a text")
            before, after = tokenizer.frame
            if prompt and not self._pooling.pools_prompt:
                settings = {UNPOOLED: len(before) + len(tokenizer.encode(self._cased(prompt), control=True))}
        encoded = self._encoded("text", strings, prompt, control=True)
        for number, item in enumerate(items):
            name = f"text {number}"
            if number in strings:
                self._add(name, before + self._cut(name, next(encoded), len(before) + len(after)) + after, settings)
            else:
                self._add(name, self._cut(name, token_ids(name, item), 0), {})
        return (yield from self._compute())

    def rerank(self, query: Any, documents: Any) -> Rounds[NDArray[np.float32]]:
        """Under `truncate` the longer of the two gives way first, as in sentence-transformers."""
        items = _listed("documents", documents)
        if not all(isinstance(text, str) for text in (query, *items)):
            raise InputError("the query and each document must be a string")
        before, between, after, typed = self._encoder.needs_tokenizer("rerank").pair_frame
        (whole_query,) = self._encoded("query", {0: query}, self._prompt(None), control=False)
        markers = len(before) + len(between) + len(after)
        room = self._limit - markers
        for number, document in enumerate(self._encoded("document", dict(enumerate(items)), "", control=False)):
            name = f"document {number} with the query"
            first = whole_query
            if self._keep is not None:
                half = (room + (len(first) > len(document))) // 2
                first = self._cut(name, first, markers + min(len(document), room - half))
            second = self._cut(name, document, markers + len(first))
            start = before + first + between
            self._add(name, start + second + after, {SECOND_TYPE: len(start)} if typed else {})
        rows = yield from self._compute()
        return rows[:, 0]

    def _compute(self) -> Rounds[NDArray[np.float32]]:
        cuts = self._backend.cuts(None)
        rows = np.empty((len(self._inputs), self._width), np.float32)
        for start in range(0, len(self._inputs), _AT_ONCE):
            part = slice(start, start + _AT_ONCE)
            branches = (Branch(tokens.tolist(), None, None, cuts, settings) for tokens, settings in self._inputs[part])
            results = yield [Plan(self._backend, None, _OPTIONS, branch, task="logits") for branch in branches]
            rows[part] = [successful(result).value[: self._width] for result in results]
            if self._pooling.normalised:
                rows[part] /= np.maximum(np.linalg.norm(rows[part], axis=1, keepdims=True), 1e-12)
        self._stats.prompt_tokens += sum(len(tokens) for tokens, _ in self._inputs)
        return rows

    def _prompt(self, name: Any) -> str:
        prompts = self._pooling.prompts
        if name is not None and (not isinstance(name, str) or name not in prompts):
            raise InputError(f"prompt_name is {name!r}, but the model's prompts are: {', '.join(prompts) or 'none'}")
        return prompts.get(name or self._pooling.default_prompt or "", "")

    def _encoded(self, kind: str, texts: dict[int, str], prompt: str, *, control: bool) -> Iterator[list[int]]:
        if prompt and self._keep == "keep_end":
            raise InputError("truncate='keep_end' would cut the prompt off; use 'keep_start'")
        tokenizer, numbers = self._encoder.needs_tokenizer("a text"), list(texts)
        clipper = Clipper(tokenizer, self._limit, self._keep)
        for start in range(0, len(numbers), _AT_ONCE):
            stop_if_abandoned()
            batch = []
            for number in numbers[start : start + _AT_ONCE]:
                text = prompt + texts[number]
                if len(text) > SHORT_TEXT:
                    text = clipper.text(f"{kind} {number}", text)
                batch.append(self._cased(text, control=control))
            yield from tokenizer.encode_each(batch, control=control)

    def _cased(self, text: str, *, control: bool = True) -> str:
        """Lower-case as a tokenizer does: around its control tokens, and with no rule for a final sigma."""
        if not self._pooling.lower_case:
            return text
        pieces = self._control_names.split(text) if control else [text]
        pieces[::2] = [piece.replace("\u03a3", "\u03c3").lower() for piece in pieces[::2]]
        return "".join(pieces)

    @cached_property
    def _control_names(self) -> re.Pattern[str]:
        return names_pattern(self._encoder.needs_tokenizer("a text").control_tokens)

    def _cut(self, name: str, tokens: list[int], beside: int) -> list[int]:
        """The tokens that fit together with `beside` others."""
        room = self._limit - beside
        if len(tokens) <= room:
            return tokens
        if self._keep is None or room < 0:
            raise PromptTooLongError(
                f"{name} has {len(tokens) + beside} tokens, but the model takes {self._limit}; "
                "split it, or pass truncate='keep_start' or 'keep_end'"
            )
        return tokens[:room] if self._keep == "keep_start" else tokens[len(tokens) - room :]

    def _add(self, name: str, tokens: list[int], settings: dict[str, int]) -> None:
        if not tokens:
            raise InputError(f"{name} is empty")
        check_range(name, tokens, self._encoder.input_size)
        if (needed := self._backend.bytes_needed(len(tokens))) > self._cache_bytes:
            raise InputError(f"{name} needs {needed} bytes of cache, but cache_bytes is {self._cache_bytes}")
        self._inputs.append((np.array(tokens, np.int32), settings))


def _listed(name: str, items: Any) -> list[Any]:
    if isinstance(items, str | bytes | dict) or not isinstance(items, Iterable):
        raise InputError(f"{name} must be a list, not {type(items).__name__}; for one, pass [text]")
    return list(items)

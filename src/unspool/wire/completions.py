"""POST /v1/completions: OpenAI's API for continuing text."""

import asyncio
import secrets
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from unspool.results import Chunk, Result
from unspool.wire.bodies import MOST_LOGPROBS, read_body
from unspool.wire.choices import Choices, ChoicesBody, alternatives, spell_usage, trace_entries
from unspool.wire.failures import WireError
from unspool.wire.host import Host
from unspool.wire.items import Json
from unspool.wire.logprobs import Spelling
from unspool.wire.options import check_window_tokens


class CompletionBody(ChoicesBody):
    prompt: str | list[Any]
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    best_of: int | None = None
    add_special_tokens: bool = True


class Completion(Choices):
    text_max_tokens = 16
    whole_object = chunk_object = "text_completion"
    body: CompletionBody

    def __init__(self, host: Host, body: Any) -> None:
        super().__init__(host, body)
        if isinstance(body, dict) and body.get("prompt", "") is None:  # OpenAI's way to start a new document.
            body = body | {"prompt": ""}
        self.body = read_body(CompletionBody, body, host.limits.nesting)
        self.id = "cmpl-" + secrets.token_hex(12)

        logprobs = self.body.n_probs or self.body.logprobs
        prompts = _read_prompts(self.body.prompt, min(host.limits.prompts, host.limits.queue))
        if not self.body.add_special_tokens and (tokenizer := self.engine.tokenizer) is not None:
            prompts = [tokenizer.encode(each, control=True) if isinstance(each, str) else each for each in prompts]
        self.prepare(prompts, {} if logprobs is None else {"logprobs": logprobs})
        if self.body.best_of not in (None, 1, self.options["n"]):
            raise WireError("best_of is not supported; use beams", param="best_of", code="unsupported_parameter")
        if self.body.echo and self.options.keys() & {"truncate", "max_prompt_tokens"}:
            raise WireError("echo excludes truncate and max_prompt_tokens", param="echo")
        if self.body.echo and self.engine.backend.encoder_decoder:
            raise WireError("echo needs a decoder-only model", param="echo")

    async def choices(self, position: int) -> list["TextChoice"]:
        echo = await self._echo(self.prompts[position]) if self.body.echo else None
        spelling, prompt_ids = self.spelling(), await self.prompt_ids(position)
        return [TextChoice(self, index, spelling, echo, prompt_ids) for index in self.indices(position)]

    def usage_fields(self) -> Json:
        prompt = sum(result.stats.prompt_tokens for result in self.results)
        cached = sum(result.stats.cached_tokens for result in self.results)
        completion = sum(len(candidate.tokens) for result in self.results for candidate in result.candidates)
        return spell_usage(prompt, cached, completion)

    async def _echo(self, prompt: str | list[int]) -> "Echo":
        def spell() -> tuple[list[int], str]:
            tokens = self.engine.encode(prompt)
            if isinstance(prompt, str):
                return tokens, prompt
            return tokens, "" if self.engine.tokenizer is None else self.engine.decode(tokens)

        tokens, text = await asyncio.to_thread(spell)
        if not self.with_logprobs:
            return Echo(text, tokens, None)
        if len(tokens) == 1:
            return Echo(text, tokens, Result())
        options = {name: self.options.get(name) for name in ("logprobs", "routing", "window")}
        if options["window"]:
            check_window_tokens("prompt", len(tokens), self.host.limits)
        [scored] = await self.engine.ascore(tokens[:1], [tokens[1:]], **options)
        return Echo(text, tokens, scored)


def _read_prompts(prompt: str | list[Any], most: int) -> list[Any]:
    def is_ids(value: Any) -> bool:
        return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)

    if isinstance(prompt, str) or is_ids(prompt):
        return [prompt]
    if not prompt or not all(isinstance(item, str) or is_ids(item) for item in prompt):
        raise WireError("prompt must be a string, a list of token ids, or a list of either", param="prompt")
    if len(prompt) > most:
        raise WireError(f"prompt has {len(prompt)} items; the limit is {most}", param="prompt")
    return prompt


@dataclass(frozen=True)
class Echo:
    """A prompt, to be put before its completions."""

    text: str
    tokens: list[int]
    scored: Result | None
    """The log-probabilities of all tokens but the first."""


@dataclass
class TextChoice:
    exchange: Completion
    index: int
    spelling: Spelling
    echo: Echo | None
    prompt_ids: Json
    """Said once, beside the first tokens."""
    offset: int = 0

    def whole(self, result: Result) -> Json:
        opening, choice = self.opening(), self._choice(result)
        if opening is not None:
            choice["text"] = opening["text"] + choice["text"]
            for name, entries in (opening["logprobs"] or {}).items():
                choice["logprobs"][name][:0] = entries
        choice["text"] += self.exchange.stop_text(result)
        return choice | self.exchange.outcome(result)

    def opening(self) -> Json | None:
        if (echo := self.echo) is None:
            return None
        self.offset = len(echo.text)
        logprobs = None
        if echo.scored is not None:
            logprobs = self.spelling.completion_entries(
                echo.tokens, [None, *(echo.scored.logprobs or ())], [{}, *alternatives(echo.scored)]
            ) | {"text_offset": self.spelling.offsets(echo.tokens, echo.text)}
        return {"index": self.index, "text": echo.text, "logprobs": logprobs, "finish_reason": None}

    def piece(self, chunk: Chunk) -> Json | None:
        shows_tokens = self.exchange.shows_tokens or chunk.text is None
        return self._choice(chunk) if chunk.text or (chunk.tokens and shows_tokens) else None

    def ending(self, result: Result) -> Json:
        text = self.exchange.stop_text(result)
        return {"index": self.index, "text": text, "logprobs": None} | self.exchange.outcome(result)

    def _choice(self, part: Result | Chunk) -> Json:
        choice: Json = {"index": self.index, "text": part.text or "", "logprobs": None, "finish_reason": None}
        if self.exchange.with_logprobs:
            offsets, self.offset = self.spelling.offsets_from(self.offset, part.tokens)
            entries = self.spelling.completion_entries(part.tokens, part.logprobs or (), alternatives(part))
            choice["logprobs"] = entries | {"text_offset": offsets}
        if part.text is None:
            choice["tokens"] = part.tokens
        if self.exchange.body.return_token_ids:
            choice |= {"token_ids": part.tokens, **self.prompt_ids}
            self.prompt_ids = {}
        if self.exchange.body.trace:
            choice["trace"] = trace_entries(part)
        return choice

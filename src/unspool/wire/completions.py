"""POST /v1/completions: OpenAI's API for continuing text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from unspool.results import Chunk, Result
from unspool.strategies.plan import Plan
from unspool.wire.bodies import MOST_LOGPROBS
from unspool.wire.choices import Choices, ChoicesBody, ChoiceWriter, trace_entries
from unspool.wire.exchange import OnChunk
from unspool.wire.failures import WireError
from unspool.wire.host import Host
from unspool.wire.items import Json
from unspool.wire.logprobs import alternatives
from unspool.wire.options import check_window_tokens


class CompletionBody(ChoicesBody):
    prompt: str | list[Any]
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    best_of: int | None = None
    add_special_tokens: bool = True


class TextCompletion(Choices):
    text_max_tokens = 16
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    body: CompletionBody

    def __init__(self, host: Host, body: Any) -> None:
        if isinstance(body, dict) and body.get("prompt", "") is None:  # OpenAI's way to start a new document.
            body = body | {"prompt": ""}
        super().__init__(host, body)

    def read(self) -> None:
        logprobs = self.body.n_probs or self.body.logprobs
        prompts = _read_prompts(self.body.prompt, min(self.host.limits.prompts, self.host.limits.queue))
        self.prepare(prompts, {} if logprobs is None else {"logprobs": logprobs})
        if self.body.best_of not in (None, 1, self.options["n"]):
            raise WireError("best_of is not supported; use beams", param="best_of", code="unsupported_parameter")
        if self.body.echo and self.options.keys() & {"truncate", "max_prompt_tokens"}:
            raise WireError("echo excludes truncate and max_prompt_tokens", param="echo")
        if self.body.echo and self.options.get("suffix"):
            raise WireError("echo excludes suffix", param="echo")
        if self.body.echo and self.engine.backend.encoder_decoder:
            raise WireError("echo needs a decoder-only model", param="echo")
        is_unframed = not self.body.add_special_tokens and not self.options.get("suffix")
        if is_unframed and (tokenizer := self.engine.tokenizer) is not None:
            for position, prompt in enumerate(prompts):
                if isinstance(prompt, str):
                    text = self.clipped(tokenizer, "the prompt", prompt, self.options.get("truncate"))
                    self.prompts[position] = tokenizer.encode(text, control=True)

    def plan(self, streams: bool) -> list[Plan]:
        plans = super().plan(streams)  # This refuses a huge prompt before its echo is tokenized.
        self._echoes = [self._plan_echo(prompt) for prompt in self.prompts if self.body.echo]
        return plans

    def new_writer(self, position: int, index: int) -> "TextChoice":
        return TextChoice(self, index, self._echoes[position] if self.body.echo else None, self.prompt_ids(position))

    async def generate(self, on_chunk: OnChunk | None = None) -> list[Result]:
        if self.body.echo and self.with_logprobs:
            await self._score_echoes()
        return await super().generate(on_chunk)

    async def _score_echoes(self) -> None:
        with self.engine.submission(plan for echo in self._echoes for plan in echo.scoring) as call:
            results = iter(await call.aresults())
        for echo in self._echoes:
            scored = next(results) if echo.scoring else Result()
            if scored.error is not None:
                raise scored.error
            logprobs, best = [None, *(scored.logprobs or ())], [{}, *alternatives(scored)]  # The first token has none.
            entries = self.names.completion_entries(echo.tokens, logprobs, best)
            echo.logprobs = entries | {"text_offset": self.names.offsets(echo.tokens, echo.text)}

    def _plan_echo(self, prompt: str | list[int]) -> "Echo":
        echo = Echo(prompt if isinstance(prompt, str) else "", self.engine.encode(prompt))
        if not isinstance(prompt, str) and self.engine.tokenizer is not None:
            echo.text = self.engine.decode(echo.tokens)
        if self.with_logprobs and len(echo.tokens) > 1:
            options = {name: self.options.get(name) for name in ("logprobs", "routing", "window", "cache_salt")}
            if options["window"]:
                check_window_tokens("prompt", len(echo.tokens), self.host.limits)
            echo.scoring, _ = self.engine.scoring_plans([(echo.tokens[:1], echo.tokens[1:])], options)
        return echo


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


@dataclass
class Echo:
    """A prompt, as it is put before its completions."""

    text: str
    tokens: list[int]
    scoring: Sequence[Plan] = ()
    logprobs: Json | None = None


class TextChoice(ChoiceWriter):
    def __init__(self, exchange: Choices, index: int, echo: Echo | None, prompt_ids: Json) -> None:
        """The echo and the prompt's ids are said once, at the start."""
        super().__init__(exchange, index)
        self._echo, self._prompt_ids = echo, prompt_ids
        self._offset = 0 if echo is None else len(echo.text)

    def whole(self, result: Result) -> Json:
        choice = self._choice(result)
        if self._echo is not None:
            choice["text"] = self._echo.text + choice["text"]
            for name, entries in (self._echo.logprobs or {}).items():
                choice["logprobs"][name][:0] = entries
        choice["text"] += self.stop_text(result)
        return choice | self.outcome(result)

    def opening(self) -> Iterator[Json]:
        if self._echo is not None:
            yield self.saying(self._echo.text) | {"logprobs": self._echo.logprobs}
            self._echo = None

    def pieces(self, chunk: Chunk) -> Iterator[Json]:
        if chunk.text or (chunk.tokens and (self.shows_tokens or chunk.text is None)):
            yield self._choice(chunk)

    def saying(self, text: str) -> Json:
        return {"index": self.index, "text": text, "logprobs": None, "finish_reason": None}

    def _choice(self, part: Result | Chunk) -> Json:
        choice = self.saying(part.text or "")
        if self.exchange.with_logprobs:
            offsets, self._offset = self.exchange.names.offsets_from(self._offset, part.tokens)
            entries = self.exchange.names.completion_entries(part.tokens, part.logprobs or (), alternatives(part))
            choice["logprobs"] = entries | {"text_offset": offsets}
        if part.text is None:
            choice["tokens"] = part.tokens
        if self.exchange.body.return_token_ids:
            choice |= {"token_ids": part.tokens, **self._prompt_ids}
            self._prompt_ids = {}
        if self.exchange.body.trace:
            choice["trace"] = trace_entries(part)
        return choice

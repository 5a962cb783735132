"""What /v1/completions and /v1/chat/completions share: an answer made of choices, whole or piece by piece."""

import dataclasses
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

from pydantic import Field

from unspool.results import Chunk, Result, to_json
from unspool.wire.bodies import MOST_LOGPROBS, Body
from unspool.wire.exchange import Generation, SendEvents
from unspool.wire.items import Json
from unspool.wire.logprobs import TokenNames


class ChoicesBody(Body):
    trace: bool = False
    n_probs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    """llama.cpp's name for the number of alternatives."""
    # vLLM
    include_stop_str_in_output: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class Choices(Generation):
    stream_ending = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    body: ChoicesBody

    @abstractmethod
    def new_writer(self, position: int, index: int) -> "ChoiceWriter":
        """For a candidate of the prompt at `position`. The `index` counts the choices of all prompts."""

    def usage_fields(self) -> Json:
        return self.usage().for_openai()

    def preamble(self) -> Json:
        """Further fields of the whole answer, or of a stream's first event."""
        return {}

    async def accept(self, *, streams: bool) -> None:
        await super().accept(streams=streams)
        self._preamble = self.preamble()
        self._writers: dict[int, list[ChoiceWriter]] = {}
        """Those of the prompts that have not ended."""
        count = self.options["n"]
        for position in range(len(self.prompts)):
            self._writers[position] = [self.new_writer(position, position * count + rank) for rank in range(count)]

    async def whole(self) -> Json:
        await self.accept(streams=False)
        choices = [
            writer.whole(candidate)
            for position, result in enumerate(await self.generate())
            for writer, candidate in zip(self._writers[position], result.candidates, strict=False)
        ]
        return self._head(self.whole_object) | self._preamble | {"choices": choices} | self._totals()

    async def stream(self, send: SendEvents) -> None:
        await self.generate(lambda position, chunk: send(map(self._event, self._pieces(position, chunk))))
        if self._with_usage:
            await send([self._head(self.chunk_object) | {"choices": []} | self._totals()])

    def keep_alive(self) -> Json:
        return self._event(next(iter(self._writers.values()))[0].saying(""))

    @property
    def with_logprobs(self) -> bool:
        return self.options.get("logprobs") is not None

    @cached_property
    def names(self) -> TokenNames:
        return TokenNames(self.engine.tokenizer, as_ids=self.body.return_tokens_as_token_ids)

    def prompt_ids(self, position: int) -> Json:
        return {"prompt_token_ids": self.prompt_tokens(position)} if self.body.return_token_ids else {}

    @property
    def _with_usage(self) -> bool:
        return self.body.stream_options is not None and bool(self.body.stream_options.include_usage)

    def _event(self, piece: Json) -> Json:
        preamble, self._preamble = self._preamble, {}
        no_usage = {"usage": None} if self._with_usage else {}
        return {**self._head(self.chunk_object), **preamble, "choices": [piece], **no_usage}

    def _pieces(self, position: int, chunk: Chunk) -> Iterator[Json]:
        writers = self._writers[position] if chunk.result is None else self._writers.pop(position)
        finished = [] if chunk.result is None else chunk.result.candidates
        # Beams may give fewer than n candidates, so a choice opens only when it has something to say.
        for writer in (writers[chunk.index], *writers[: len(finished)]):
            yield from writer.opening()
        yield from writers[chunk.index].pieces(chunk)
        for writer, candidate in zip(writers, finished, strict=False):
            yield writer.saying(writer.stop_text(candidate)) | writer.outcome(candidate)

    def _head(self, kind: str) -> Json:
        return {"id": self.id_prefix + self.key, "created": self.created, "model": self.host.model, "object": kind}

    def _totals(self) -> Json:
        totals: Json = {"usage": self.usage_fields()}
        if self.body.trace and len(self.results) == 1:
            totals |= {"stats": dataclasses.asdict(self.results[0].stats), "seed": self.results[0].seed}
        return totals


class ChoiceWriter(ABC):
    """Writes one candidate as a whole choice, or as the pieces of a stream."""

    calls_reason = "tool_calls"

    def __init__(self, exchange: Choices, index: int) -> None:
        self.exchange, self.index = exchange, index
        self.shows_tokens = exchange.with_logprobs or exchange.body.trace or exchange.body.return_token_ids
        """Whether a token that adds no text still makes an event."""

    @abstractmethod
    def whole(self, result: Result) -> Json: ...

    @abstractmethod
    def opening(self) -> Iterator[Json]:
        """What a stream says before the first chunk, unless that has been said."""

    @abstractmethod
    def pieces(self, chunk: Chunk) -> Iterator[Json]:
        """There is none if the chunk adds nothing that the client can see yet."""

    @abstractmethod
    def saying(self, text: str) -> Json:
        """A piece that holds only this text."""

    def stop_text(self, result: Result) -> str:
        """The stop string that ended the output, for a client that wants it kept."""
        is_wanted = self.exchange.body.include_stop_str_in_output and isinstance(result.stop_reason, str)
        return str(result.stop_reason) if is_wanted else ""

    def outcome(self, result: Result) -> Json:
        """The fields of a choice that say how it ended."""
        reason = "length" if self.exchange.is_cut(result) else self.calls_reason if result.tool_calls else "stop"
        closed = result.finish_reason == "closed"
        outcome: Json = {"finish_reason": reason, "stop_reason": result.stop_reason, "closed": closed}
        if result.rank_score is not None:
            outcome["rank_score"] = max(result.rank_score, -sys.float_info.max)
        if result.weight is not None:
            outcome["weight"] = result.weight
        return outcome


def trace_entries(news: Result | Chunk) -> list[Json]:
    entries = to_json(Result(trace=news.trace))["trace"]
    return [{"token": token, **entry} for token, entry in zip(news.tokens, entries, strict=True)]

"""What /v1/completions and /v1/chat/completions share: an answer made of choices, whole or piece by piece."""

import dataclasses
import sys
from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from functools import cached_property
from typing import ClassVar, Protocol

from pydantic import Field

from unspool.results import Chunk, Result, to_json
from unspool.wire.bodies import MOST_LOGPROBS, Body
from unspool.wire.exchange import Generation
from unspool.wire.items import Json
from unspool.wire.logprobs import Spelling


class ChoicesBody(Body):
    trace: bool = False
    n_probs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    """llama.cpp's name for the number of alternatives."""
    # vLLM
    include_stop_str_in_output: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class ChoiceWriter(Protocol):
    def whole(self, result: Result) -> Json: ...

    def opening(self) -> Json | None:
        """What a stream says before the first chunk."""

    def piece(self, chunk: Chunk) -> Json | None:
        """None where the chunk adds nothing that the client can see yet."""

    def ending(self, result: Result) -> Json: ...

    def nothing(self) -> Json:
        """A piece without news."""


class Choices(Generation):
    stream_ending = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    body: ChoicesBody

    @abstractmethod
    def choices(self, position: int) -> Sequence[ChoiceWriter]:
        """One for each candidate that the prompt at `position` may get."""

    def usage_fields(self) -> Json:
        return self.usage().for_openai()

    def preamble(self) -> Json:
        """Further fields of the whole answer, or of a stream's first event."""
        return {}

    async def before_answers(self) -> None:
        """Run what the choices need beside their own results."""

    async def accept(self, *, streams: bool) -> None:
        await super().accept(streams=streams)
        self._writers = {position: self.choices(position) for position in range(len(self.prompts))}
        """Those of the prompts that have not ended."""
        self._opened: set[ChoiceWriter] = set()
        self._preamble = self.preamble()

    async def whole(self) -> Json:
        await self.accept(streams=False)
        await self.before_answers()
        choices = [
            writer.whole(candidate)
            for position, result in enumerate(await self.generate())
            for writer, candidate in zip(self._writers[position], result.candidates, strict=False)
        ]
        return self._head(self.whole_object) | self._preamble | {"choices": choices} | self._totals()

    async def events(self) -> AsyncGenerator[Json]:
        await self.before_answers()
        async with aclosing(self.stream()) as chunks:
            async for position, chunk in chunks:
                for piece in self._pieces(position, chunk):
                    yield self._event(piece)
        if self._with_usage:
            yield self._head(self.chunk_object) | {"choices": []} | self._totals()

    def keep_alive(self) -> Json:
        return self._event(next(iter(self._writers.values()))[0].nothing())

    def indices(self, position: int) -> range:
        count = self.options["n"]
        return range(position * count, (position + 1) * count)

    @property
    def with_logprobs(self) -> bool:
        return self.options.get("logprobs") is not None

    @property
    def shows_tokens(self) -> bool:
        """Whether a token that adds no text still makes an event."""
        return self.with_logprobs or self.body.trace or self.body.return_token_ids

    @cached_property
    def spelling(self) -> Spelling:
        return Spelling(self.engine.tokenizer, as_ids=self.body.return_tokens_as_token_ids)

    def stop_text(self, result: Result) -> str:
        """The stop string that ended the output, for a client that wants it kept."""
        is_wanted = self.body.include_stop_str_in_output and isinstance(result.stop_reason, str)
        return str(result.stop_reason) if is_wanted else ""

    def prompt_ids(self, position: int) -> Json:
        if not self.body.return_token_ids:
            return {}
        return {"prompt_token_ids": self.prompt_tokens(position)}

    def outcome(self, result: Result, calls_reason: str = "tool_calls") -> Json:
        """The fields of a choice that say how it ended."""
        reason = "length" if self.is_cut(result) else calls_reason if result.tool_calls else "stop"
        closed = result.finish_reason == "closed"
        outcome: Json = {"finish_reason": reason, "stop_reason": result.stop_reason, "closed": closed}
        if result.rank_score is not None:
            outcome["rank_score"] = max(result.rank_score, -sys.float_info.max)
        if result.weight is not None:
            outcome["weight"] = result.weight
        return outcome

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
            if writer not in self._opened and (opening := writer.opening()) is not None:
                yield opening
            self._opened.add(writer)
        if (piece := writers[chunk.index].piece(chunk)) is not None:
            yield piece
        for writer, candidate in zip(writers, finished, strict=False):
            yield writer.ending(candidate)

    def _head(self, kind: str) -> Json:
        return {"id": self.id_prefix + self.key, "created": self.created, "model": self.host.model, "object": kind}

    def _totals(self) -> Json:
        totals: Json = {"usage": self.usage_fields()}
        if self.body.trace and len(self.results) == 1:
            totals |= {"stats": dataclasses.asdict(self.results[0].stats), "seed": self.results[0].seed}
        return totals


def trace_entries(news: Result | Chunk) -> list[Json]:
    entries = to_json(Result(trace=news.trace))["trace"]
    return [{"token": token, **entry} for token, entry in zip(news.tokens, entries, strict=True)]

"""What /v1/completions and /v1/chat/completions share: an answer made of choices, whole or piece by piece."""

import asyncio
import dataclasses
import sys
from abc import abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Coroutine, Iterable, Sequence
from contextlib import aclosing
from functools import cached_property
from typing import Any, ClassVar, Protocol, TypeVar

from pydantic import Field

from unspool.results import Chunk, Result, to_json
from unspool.wire.bodies import MOST_LOGPROBS, Body
from unspool.wire.exchange import Generation
from unspool.wire.items import Json
from unspool.wire.logprobs import Spelling

T = TypeVar("T")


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


class Choices(Generation):
    stream_ending = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    body: ChoicesBody

    @abstractmethod
    async def choices(self, position: int) -> Sequence[ChoiceWriter]:
        """One for each candidate that the prompt at `position` may get."""

    def usage_fields(self) -> Json:
        return self.usage().for_openai()

    async def preamble(self) -> Json:
        """Further fields of the whole answer, or of a stream's first event."""
        return {}

    async def whole(self) -> Json:
        async def answer(position: int) -> list[Json]:
            choices = await self.choices(position)
            result = await self.generate(position)
            return [choice.whole(candidate) for choice, candidate in zip(choices, result.candidates, strict=False)]

        answers = await _all(answer(position) for position in range(len(self.prompts)))
        choices = [choice for choices in answers for choice in choices]
        return self._head(self.whole_object) | await self.preamble() | {"choices": choices} | self._totals()

    async def events(self) -> AsyncGenerator[Json]:
        head = self._head(self.chunk_object)
        with_usage = self.body.stream_options is not None and self.body.stream_options.include_usage
        no_usage = {"usage": None} if with_usage else {}
        preamble = await self.preamble()
        streams = [self._pieces(position) for position in range(len(self.prompts))]
        async with aclosing(streams[0] if len(streams) == 1 else _merged(streams)) as pieces:
            async for piece in pieces:
                yield {**head, **preamble, "choices": [piece], **no_usage}
                preamble = {}
        if with_usage:
            yield {**head, "choices": []} | self._totals()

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

    async def prompt_ids(self, position: int) -> Json:
        if not self.body.return_token_ids:
            return {}
        return {"prompt_token_ids": await self.prompt_tokens(position)}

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

    async def _pieces(self, position: int) -> AsyncGenerator[Json]:
        choices = await self.choices(position)
        unopened = dict(enumerate(choices))
        async with aclosing(self.stream(position)) as chunks:
            async for chunk in chunks:
                # Beams may give fewer than n candidates, so a choice opens only when it has something to say.
                finished = [] if chunk.result is None else chunk.result.candidates
                for index in (chunk.index, *range(len(finished))):
                    if index in unopened and (opening := unopened.pop(index).opening()) is not None:
                        yield opening
                if (piece := choices[chunk.index].piece(chunk)) is not None:
                    yield piece
                for choice, candidate in zip(choices, finished, strict=False):
                    yield choice.ending(candidate)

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


async def _all(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `gather`, but the first failure cancels the rest."""
    tasks = [asyncio.create_task(part) for part in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _merged(streams: list[AsyncGenerator[Json]]) -> AsyncGenerator[Json]:
    """Interleave streams once all have begun, so that one bad prompt still gets the request its status."""
    # Unbounded, since a stream that paused here could hold memory that a later one needs to begin.
    arrivals: asyncio.Queue[tuple[int, Json] | None] = asyncio.Queue()

    async def pump(position: int) -> None:
        async with aclosing(streams[position]) as stream:
            async for piece in stream:
                arrivals.put_nowait((position, piece))

    pumping = asyncio.create_task(_all(map(pump, range(len(streams)))))
    pumping.add_done_callback(lambda _: arrivals.put_nowait(None))
    begun, held = set(), deque[Json]()
    try:
        while arrival := await arrivals.get():
            begun.add(arrival[0])
            held.append(arrival[1])
            while held and len(begun) == len(streams):
                yield held.popleft()
        await pumping
    finally:
        pumping.cancel()

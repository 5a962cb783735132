"""Runs a call on the engine, and gives its response whole or as a stream of events."""

import asyncio
import dataclasses
import secrets
import time
from collections.abc import AsyncGenerator, Coroutine, Iterable
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, TypeVar

from unspool.results import Result
from unspool.tools import reader_for
from unspool.wire.bodies import ChatBody, CompletionBody
from unspool.wire.call import Call
from unspool.wire.choices import ChatChoice, Choice, Echo, Json, TextChoice
from unspool.wire.logprobs import Spelling

if TYPE_CHECKING:
    from unspool import Engine

T = TypeVar("T")


class Reply:
    """Use `whole` or `events`, once. Cancelling either cancels the work."""

    def __init__(self, engine: "Engine", call: Call, model: str) -> None:
        self._engine = engine
        self._call = call
        self._chat = isinstance(call.body, ChatBody)
        self._id = ("chatcmpl-" if self._chat else "cmpl-") + secrets.token_hex(12)
        self._head = {"id": self._id, "created": int(time.time()), "model": model}
        self.results: list[Result] = []
        """One for each prompt that has finished."""

    async def whole(self) -> Json:
        """The body of a response that is not streamed."""

        async def answer(position: int) -> list[Json]:
            echo = await self._echo(position)
            result = await self._engine.agenerate(self._call.prompts[position], **self._call.options)
            self.results.append(result)
            return [
                choice.whole(candidate)
                for choice, candidate in zip(self._choices(position, echo), result.candidates, strict=False)
            ]

        answers = await _all(answer(position) for position in range(len(self._call.prompts)))
        kind = "chat.completion" if self._chat else "text_completion"
        choices = [choice for choices in answers for choice in choices]
        return {**self._head, "object": kind, "choices": choices} | self._totals()

    async def events(self) -> AsyncGenerator[Json]:
        """The chunks of a streamed response. Bad input raises before the first."""
        head = {**self._head, "object": "chat.completion.chunk" if self._chat else "text_completion"}
        wanted = self._call.body.stream_options
        with_usage = wanted is not None and wanted.include_usage
        streams = [self._pieces(position) for position in range(len(self._call.prompts))]
        async with aclosing(streams[0] if len(streams) == 1 else _merged(streams)) as pieces:
            async for piece in pieces:
                yield {**head, "choices": [piece], "usage": None} if with_usage else {**head, "choices": [piece]}
        if with_usage:
            yield {**head, "choices": []} | self._totals()

    async def _pieces(self, position: int) -> AsyncGenerator[Json]:
        echo = await self._echo(position)
        choices = self._choices(position, echo)
        unopened = dict(enumerate(choices))
        async with aclosing(self._engine.astream(self._call.prompts[position], **self._call.options)) as chunks:
            async for chunk in chunks:
                # Beams may give fewer than n candidates, so a choice opens only when it has something to say.
                finished = [] if chunk.result is None else chunk.result.candidates
                for index in (chunk.index, *range(len(finished))):
                    if index in unopened and (opening := unopened.pop(index).opening()) is not None:
                        yield opening
                if (piece := choices[chunk.index].piece(chunk)) is not None:
                    yield piece
                if chunk.result is not None:
                    self.results.append(chunk.result)
                    for choice, candidate in zip(choices, finished, strict=False):
                        yield choice.ending(candidate)

    async def _echo(self, position: int) -> Echo | None:
        body, prompt = self._call.body, self._call.prompts[position]
        if not isinstance(body, CompletionBody) or not body.echo:
            return None

        def spell() -> tuple[list[int], str]:
            tokens = self._engine.encode(prompt)
            if isinstance(prompt, str):
                return tokens, prompt
            return tokens, "" if self._engine.tokenizer is None else self._engine.decode(tokens)

        tokens, text = await asyncio.to_thread(spell)
        if body.logprobs is None:
            return Echo(text, tokens, None)
        if len(tokens) == 1:
            return Echo(text, tokens, Result())
        options = {name: self._call.options.get(name) for name in ("logprobs", "routing", "window")}
        [scored] = await self._engine.ascore(tokens[:1], [tokens[1:]], **options)
        return Echo(text, tokens, scored)

    def _choices(self, position: int, echo: Echo | None) -> list[Choice]:
        body, options = self._call.body, self._call.options
        shared = (Spelling(self._engine.tokenizer), "logprobs" in options, body.trace)
        indices = range(position * body.n, (position + 1) * body.n)
        if not self._chat:
            return [TextChoice(index, *shared, echo) for index in indices]
        template = None if self._engine.tokenizer is None else self._engine.tokenizer.template
        tools = (options.get("tools"), options.get("tool_choice"), template, options.get("constraint"))
        ends = self._engine.info.eos_tokens
        return [ChatChoice(index, *shared, ends, self._id, reader_for(*tools)) for index in indices]

    def _totals(self) -> Json:
        prompt = sum(result.stats.prompt_tokens for result in self.results)
        completion = sum(len(candidate.tokens) for result in self.results for candidate in result.candidates)
        cached = sum(result.stats.cached_tokens for result in self.results)
        usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        totals: Json = {"usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}}}
        if self._call.body.trace and len(self.results) == 1:
            totals |= {"stats": dataclasses.asdict(self.results[0].stats), "seed": self.results[0].seed}
        return totals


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
    pieces: asyncio.Queue[Json | None] = asyncio.Queue()
    waiting = set(range(len(streams)))
    begun = asyncio.Event()

    async def pump(position: int) -> None:
        async with aclosing(streams[position]) as stream:
            async for piece in stream:
                pieces.put_nowait(piece)
                waiting.discard(position)
                if not waiting:
                    begun.set()

    async def pump_all() -> None:
        try:
            await _all(pump(position) for position in range(len(streams)))
        finally:
            begun.set()
            pieces.put_nowait(None)

    pumping = asyncio.create_task(pump_all())
    try:
        await begun.wait()
        while not waiting and (piece := await pieces.get()) is not None:
            yield piece
        await pumping
    finally:
        pumping.cancel()

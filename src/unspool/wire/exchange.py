"""One request and its answer. Each route is a subclass, which reads its API's body and spells the answer."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any, ClassVar

from pydantic_core import to_json

from unspool.errors import UnfinishedError
from unspool.results import Chunk, Result
from unspool.wire.bodies import Addressed, Body
from unspool.wire.failures import error_body
from unspool.wire.host import Host
from unspool.wire.items import Json
from unspool.wire.options import read_options


class Exchange(ABC):
    """Making one checks the body or raises `InputError`. That may compile a schema, so it may block."""

    error_body = staticmethod(error_body)
    body: Addressed

    def __init__(self, host: Host, body: Any) -> None:
        self.host = host
        self.engine = host.engine
        self.results: list[Result] = []
        """One for each prompt that has finished."""

    @property
    def places(self) -> int:
        """How many places it takes in the server's queue."""
        return 1

    @abstractmethod
    async def whole(self) -> Json:
        """The body of an answer that is not streamed. Cancelling this cancels the work."""


class Generation(Exchange):
    """An exchange that runs the model, and can be streamed. Use `whole` or `events`, once."""

    text_max_tokens: ClassVar[int | None] = None
    stream_ending: ClassVar[bytes] = b""
    body: Body

    def prepare(self, prompts: list[Any], own_options: dict[str, Any]) -> None:
        """Settle the options, with which every prompt runs."""
        self.prompts = prompts
        self.options = read_options(self.host, self.body, own_options, self.text_max_tokens)
        self.created = int(time.time())

    @property
    def places(self) -> int:
        return len(self.prompts)

    @abstractmethod
    def events(self) -> AsyncGenerator[Json]:
        """The events of a streamed answer. Bad input raises before the first, and closing cancels the work."""

    async def prompt_tokens(self, position: int = 0) -> list[int]:
        return await asyncio.to_thread(self.engine.encode, self.prompts[position], **self.options)

    async def generate(self, position: int) -> Result:
        """Run the prompt at `position`."""
        try:
            return self._keep(await self.engine.agenerate(self.prompts[position], **self.options))
        except UnfinishedError as error:
            assert error.result is not None
            return self._keep(error.result)

    async def stream(self, position: int) -> AsyncGenerator[Chunk]:
        async with aclosing(self._chunks(position)) as chunks:
            async for chunk in chunks:
                result = chunk.result and self._keep(chunk.result)
                if chunk.index < self.options["n"]:
                    yield replace(chunk, result=result) if result else chunk
                elif result:
                    yield Chunk(text="", logprobs=[], result=result)

    async def _chunks(self, position: int) -> AsyncGenerator[Chunk]:
        try:
            async with aclosing(self.engine.astream(self.prompts[position], **self.options)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except UnfinishedError as error:
            for chunk in error.last_chunks:
                yield chunk

    def _keep(self, result: Result) -> Result:
        """Particles are all candidates, but only the first `n` were asked for."""
        self.results.append(replace(result, candidates=result.candidates[: self.options["n"]]))
        return self.results[-1]

    def failure_events(self, error: BaseException) -> list[Json]:
        """How a stream that has begun reports an error."""
        return [self.error_body(error)[1]]

    @staticmethod
    def frame(event: Json) -> bytes:
        """An event as server-sent text, under its type if it has one."""
        name = f"event: {event['type']}\n".encode() if "type" in event else b""
        return b"%bdata: %b\n\n" % (name, to_json(event))

    def is_cut(self, result: Result) -> bool:
        """Whether the client is told that the output ran into its limit."""
        if result.finish_reason != "closed":
            return result.finish_reason == "length"
        if "max_tokens" not in self.options:  # Nobody chose that limit, so nobody expects a closed value.
            return True
        asked = self.body.closed_as_length
        return self.host.closed_as_length if asked is None else asked

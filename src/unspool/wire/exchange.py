"""One request and its answer. Each route is a subclass, which reads its API's body and spells the answer."""

import asyncio
import inspect
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from pydantic_core import to_json

from unspool.errors import UnfinishedError
from unspool.results import Chunk, Result
from unspool.wire.bodies import Addressed, Body, read_body
from unspool.wire.failures import error_body
from unspool.wire.host import Host
from unspool.wire.items import Json
from unspool.wire.options import read_options


class Usage(NamedTuple):
    """Counts of tokens."""

    prompt: int = 0
    cached: int = 0
    output: int = 0
    thought: int = 0

    def for_openai(self) -> Json:
        counts = {"prompt_tokens": self.prompt, "completion_tokens": self.output}
        total = self.prompt + self.output
        return {**counts, "total_tokens": total, "prompt_tokens_details": {"cached_tokens": self.cached}}


class Exchange(ABC):
    """Making one checks the body or raises `InputError`. That may compile a schema, so it may block."""

    error_body = staticmethod(error_body)
    body: Addressed
    """Each route annotates it with its own model, against which the body is checked."""

    def __init__(self, host: Host, body: Any) -> None:
        self.host = host
        self.engine = host.engine
        self.key = secrets.token_hex(12)
        """The random part of the answer's ids."""
        self.results: list[Result] = []
        """One for each prompt that has finished."""
        self.body = read_body(inspect.get_annotations(type(self))["body"], body, host.limits.nesting)
        self.read()

    def read(self) -> None:  # noqa: B027
        """Check the body's fields against each other, and make the engine's request of them."""

    def usage(self) -> Usage:
        return Usage(
            prompt=sum(result.stats.prompt_tokens for result in self.results),
            cached=sum(result.stats.cached_tokens for result in self.results),
            output=sum(len(candidate.tokens) for result in self.results for candidate in result.candidates),
        )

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
        """The chunks of the first `n` candidates of the prompt at `position`."""
        try:
            async with aclosing(self.engine.astream(self.prompts[position], **self.options)) as chunks:
                async for chunk in chunks:
                    if shown := self._shown(chunk):
                        yield shown
        except UnfinishedError as error:
            for shown in filter(None, map(self._shown, error.last_chunks)):
                yield shown

    def _shown(self, chunk: Chunk) -> Chunk | None:
        result = chunk.result and self._keep(chunk.result)
        if chunk.index < self.options["n"]:
            return replace(chunk, result=result) if result else chunk
        return Chunk(text="", logprobs=[], result=result) if result else None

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
        if "max_tokens" not in self.options:  # A client that set no limit does not expect a value closed early.
            return True
        asked = self.body.closed_as_length
        return self.host.closed_as_length if asked is None else asked

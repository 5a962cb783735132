"""One request and its answer. Each route is a subclass, which reads its API's body and writes the answer."""

import inspect
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from unspool.engine.calls import ChunkReader
from unspool.engine.prompts import room
from unspool.errors import UnfinishedError
from unspool.results import Chunk, Result, Stats
from unspool.strategies.plan import Plan
from unspool.text.tokenizer import MAX_CHARACTERS, Tokenizer
from unspool.text.truncation import Clipper
from unspool.wire.bodies import Addressed, Body, read_body
from unspool.wire.failures import WireError, error_body
from unspool.wire.host import Host
from unspool.wire.items import Json
from unspool.wire.options import read_options

SendEvents = Callable[[Iterable[Json]], Awaitable[None]]
OnChunk = Callable[[int, Chunk], Awaitable[None]]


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
    task: ClassVar[str | None] = "generate"
    """What the model must be made for, or None if any will do."""
    body: Addressed
    """Each route annotates it with its own model, against which the body is checked."""
    places = 1
    """How many places it takes in the server's queue."""

    def __init__(self, host: Host, body: Any) -> None:
        self.host = host
        self.engine = host.engine
        self.key = secrets.token_hex(12)
        """The random part of the answer's ids."""
        self.results: list[Result] = []
        """One for each prompt that has finished."""
        self.stats: list[Stats] = []
        """One for each prompt that has been given to the engine."""
        self.body = read_body(inspect.get_annotations(type(self))["body"], body, host.limits.nesting)
        self.read()

    def read(self) -> None:  # noqa: B027
        """Check the body's fields against each other, and make the engine's request of them."""

    def check_count(self, name: str, count: int, most: int) -> None:
        if not 1 <= count <= most:
            raise WireError(f"{name} has {count} texts; it must have 1 to {most}", param=name)

    def usage(self) -> Usage:
        return Usage(
            prompt=sum(result.stats.prompt_tokens for result in self.results),
            cached=sum(result.stats.cached_tokens for result in self.results),
            output=sum(len(candidate.tokens) for result in self.results for candidate in result.candidates),
        )

    def spent(self) -> Usage:
        """The usage as far as it is known, also of a request that failed or was cancelled."""
        if len(self.results) >= max(1, len(self.stats)):
            return self.usage()
        return Usage(sum(each.prompt_tokens for each in self.stats), sum(each.cached_tokens for each in self.stats))

    @abstractmethod
    async def whole(self) -> Json:
        """The body of an answer that is not streamed. Cancelling this cancels the work."""


class Generation(Exchange):
    """An exchange that runs the model, and can be streamed. Call `whole`, or `accept` and then `stream`, once."""

    text_max_tokens: ClassVar[int | None] = None
    stream_ending: ClassVar[bytes] = b""
    body: Body

    def prepare(self, prompts: list[Any], own_options: dict[str, Any]) -> None:
        """Settle the options, with which every prompt runs."""
        self.prompts, self.places = prompts, len(prompts)
        self.options = read_options(self.host, self.body, own_options, self.text_max_tokens)
        self.created = int(time.time())

    async def accept(self, *, streams: bool) -> None:
        """Plan every prompt. Bad input raises here, before anything has run or been sent."""
        self.plans = await self.engine.in_thread(lambda: self.plan(streams))

    def plan(self, streams: bool) -> list[Plan]:
        return [self.engine.plan(prompt, self.options, streams) for prompt in self.prompts]

    @abstractmethod
    async def stream(self, send: SendEvents) -> None:
        """Send the events of the answer as they come. Cancelling this cancels the work."""

    @abstractmethod
    def keep_alive(self) -> Json:
        """An event that adds nothing. Many clients give up on a silent stream, and some do not count comments."""

    def prompt_tokens(self, position: int = 0) -> list[int]:
        return list(self.plans[position].given_prompt)

    def clipped(self, tokenizer: Tokenizer, name: str, text: str, keep: str | None = None) -> str:
        """A text that is tokenized outside the engine. A huge one is first refused or roughly cut, as it is there."""
        limit = room(self.engine.backend, self.body.window or self.host.defaults.get("window"))
        return Clipper(tokenizer, limit or MAX_CHARACTERS, keep).text(name, text)

    async def generate(self, on_chunk: OnChunk | None = None) -> list[Result]:
        """The result of each prompt. The first failure cancels the rest.

        `on_chunk` gets each chunk with the position of its prompt. A prompt's last chunk holds its result.
        """
        done: dict[int, Result] = {}
        # All prompts go in as one caller, which takes turns with the others.
        with self.engine.submission(self.plans) as call:
            self.stats = [job.stats for job in call.jobs]
            readers = [ChunkReader(job) for job in call.jobs]
            while call.jobs:
                job, news = await call.areceive()
                try:
                    chunks = readers[job.place].chunks(news)
                except UnfinishedError as error:
                    chunks = list(error.last_chunks)
                for chunk in map(self._as_asked, chunks):
                    if chunk.result is not None:
                        done[job.place] = chunk.result
                        self.results.append(chunk.result)
                    if on_chunk is not None:
                        await on_chunk(job.place, chunk)
        return [done[place] for place in sorted(done)]

    def _as_asked(self, chunk: Chunk) -> Chunk:
        """Particles are all candidates, but only the first `n` were asked for."""
        count = self.options["n"]
        if chunk.result is not None:
            chunk.result = replace(chunk.result, candidates=chunk.result.candidates[:count])
        return chunk if chunk.index < count else Chunk(text="", logprobs=[], result=chunk.result)

    def failure_events(self, error: BaseException) -> list[Json]:
        """How a stream that has begun reports an error."""
        return [self.error_body(error)[1]]

    def is_cut(self, result: Result) -> bool:
        """Whether the client is told that the output ran into its limit."""
        if result.finish_reason != "closed":
            return result.finish_reason == "length"
        if "max_tokens" not in self.options:  # A client that set no limit does not expect a value closed early.
            return True
        asked = self.body.closed_as_length
        return self.host.closed_as_length if asked is None else asked

"""The caller's side of a request: waiting for results, and reading a stream."""

import queue
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from unspool.conversation.answer import Answer
from unspool.conversation.reader import Reader
from unspool.engine.job import RESUMES_AT, Job, Outcome, Update
from unspool.engine.loop import Loop
from unspool.engine.planner import Order
from unspool.engine.runner import Runner
from unspool.errors import InputError, UnfinishedError, UnspoolError, as_unspool_error, warn
from unspool.results import Chunk, Result
from unspool.strategies.hypothesis import Hypothesis
from unspool.strategies.plan import Plan

if TYPE_CHECKING:
    import asyncio

Message = tuple[Job, Update | Outcome]


class Submission:
    """Some jobs in flight. Leaving the `with` block, for any reason, cancels those that have not finished."""

    def __init__(
        self,
        runner: Runner,
        loop: Loop,
        orders: Sequence[Order],
        *,
        streams: bool = False,
        events: "asyncio.AbstractEventLoop | None" = None,
    ) -> None:
        self._runner, self._loop = runner, loop
        self._messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._arrived: asyncio.Event | None
        self._arrived, ring = (None, None) if events is None else _doorbell(events)
        put = self._messages.put  # Jobs must not refer to the call, or a dropped stream would live on.

        def send(job: Job, news: Update | Outcome) -> None:
            put((job, news))
            if ring is not None:
                ring()

        self.jobs = [Job(order, send, streams) for order in orders]

    def __enter__(self) -> Self:
        try:
            self._runner.submit(self._loop, self.jobs)
        except BaseException:
            self.cancel()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def cancel(self) -> None:
        if unfinished := [job for job in self.jobs if not job.finished and not job.cancelled]:
            for job in unfinished:
                job.cancelled = True
            self._runner.wake(self._loop.drop_cancelled)

    def receive(self) -> Message:
        self._runner.check_caller()
        while True:
            with suppress(queue.Empty):  # On Windows, only a wait with a timeout notices Ctrl-C.
                return self._count(self._messages.get(timeout=0.5))

    async def areceive(self) -> Message:
        assert self._arrived is not None
        while self._messages.empty():
            await self._arrived.wait()
            self._arrived.clear()
        return self._count(self._messages.get())

    def results(self) -> list[Result]:
        done = dict(_concluded(self.receive()) for _ in self.jobs)
        return [done[job] for job in self.jobs]

    async def aresults(self) -> list[Result]:
        done = dict([_concluded(await self.areceive()) for _ in self.jobs])
        return [done[job] for job in self.jobs]

    def _count(self, message: Message) -> Message:
        job = message[0]
        job.read += 1
        if job.sent - job.read == RESUMES_AT:
            self._runner.wake()
        return message


class ChunkReader:
    """Turns one job's messages into chunks that join to exactly its result."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._tokens: dict[int, int] = {}
        self._characters: dict[int, int] = {}
        self._values: dict[int, int] = {}
        self._parsers: dict[int, Any] = {}
        self._readers: dict[int, Reader | None] = {}
        guide = order.plan.guide
        self._has_parts = guide is not None and guide.state.partial() is not None

    def chunks(self, news: Update | Outcome) -> list[Chunk]:
        if not isinstance(news, Outcome):
            return [self._counted(chunk) for chunk in news]
        result = conclude(self._order, news)
        if isinstance(result.error, UnfinishedError) and result.error.result is not None:
            result.error.last_chunks = self._last_chunks(news, result.error.result)
        if result.error is not None:
            raise result.error
        return self._last_chunks(news, result)

    def _last_chunks(self, news: Outcome, result: Result) -> list[Chunk]:
        rest = [self._rest(index, *finished) for index, finished in enumerate(news.finished)]
        chunks = [chunk for chunk in rest if _says_something(chunk)] or rest[:1]
        chunks[-1].result = result
        return chunks

    def _counted(self, chunk: Chunk) -> Chunk:
        index, plan = chunk.index, self._order.plan
        self._tokens[index] = self._tokens.get(index, 0) + len(chunk.tokens)
        self._characters[index] = self._characters.get(index, 0) + len(chunk.text or "")
        if (reader := self._reader(index)) is not None:
            reader.add(chunk)
        else:
            chunk.content = chunk.text
        if self._has_parts and plan.guide is not None:
            parser = self._parsers.get(index) or self._parsers.setdefault(index, plan.guide.copy())
            for token in chunk.tokens:
                if token in parser.allowed() or not parser.complete:
                    parser.try_advance(token)
            chunk.value = self._new_parts(index, parser.state.partial())
        return chunk

    def _rest(self, index: int, hypothesis: Hypothesis, result: Result) -> Chunk:
        new = slice(self._tokens.get(index, 0), None)
        chunk = Chunk(
            index,
            result.text and result.text[self._characters.get(index, 0) :],
            result.tokens[new],
            result.logprobs and result.logprobs[new],
            result.top_logprobs and result.top_logprobs[new],
            result.trace[new],
            self._new_parts(index, result.value) if self._has_parts else None,
        )
        if (reader := self._reader(index)) is not None:
            reader.finish(hypothesis.value_tokens, hypothesis.closed_at, chunk)
        else:
            chunk.content = chunk.text
        return chunk

    def _reader(self, index: int) -> Reader | None:
        if index not in self._readers:
            self._readers[index] = _reader_for(self._order.plan)
        return self._readers[index]

    def _new_parts(self, index: int, parts: Any) -> Any:
        given = self._values.get(index, 0)
        if parts is None or len(parts) <= given:
            return None
        self._values[index] = len(parts)
        return parts[given:]


class Stream(Iterator[Chunk]):
    """Pauses while it is not read, and cancels its request when it is closed or dropped."""

    def __init__(self, call: Submission, engine: object) -> None:
        self._call = call
        self._engine = engine  # An engine that nobody refers to closes.
        self._reader: ChunkReader | None = ChunkReader(call.jobs[0].order)
        self._ready: deque[Chunk] = deque()
        call.__enter__()

    def __next__(self) -> Chunk:
        try:
            while not self._ready and self._reader is not None:
                self._ready.extend(self._reader.chunks(self._call.receive()[1]))
                if self._ready and self._ready[-1].result is not None:
                    self._reader = None
        except BaseException:
            self.close()
            raise
        if not self._ready:
            raise StopIteration
        return self._ready.popleft()

    def close(self) -> None:
        self._reader, self._ready = None, deque()
        self._call.cancel()

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _says_something(chunk: Chunk) -> bool:
    return any((chunk.tokens, chunk.text, chunk.reasoning, chunk.content, chunk.tool_calls)) or chunk.value is not None


def _reader_for(plan: Plan) -> Reader | None:
    """None for a plain answer, whose content is its text."""
    if plan.guide is None or not isinstance(plan.guide.constraint, Answer):
        return None
    return Reader(plan.guide.constraint, plan.guide.setup, plan.end_tokens, has_stops=bool(plan.options.stop))


def failed(error: UnspoolError) -> Result:
    result = Result(finish_reason="error", error=error)
    result.candidates = [replace(result)]
    return result


def conclude(order: Order, outcome: Outcome) -> Result:
    error, stats = outcome.error, order.plan.stats
    try:
        for hypothesis, candidate in outcome.finished:
            candidate.value = hypothesis.value()
            candidate.content = candidate.text
            if (reader := _reader_for(order.plan)) is not None:
                reader.fill(candidate, hypothesis.value_tokens, hypothesis.closed_at)
            stats.forced_tokens += sum(entry["source"] == "forced" for entry in candidate.trace)
    except Exception as invalid:
        error = as_unspool_error(invalid, "parsing the output")
    if error is not None:
        return replace(failed(error), stats=stats, seed=order.plan.seed)
    candidates = [candidate for _, candidate in outcome.finished]
    result = replace(candidates[0], candidates=candidates)
    if (error := _fault(order, [hypothesis for hypothesis, _ in outcome.finished], result)) is not None:
        return replace(failed(error), stats=stats, seed=order.plan.seed)
    return result


def _fault(order: Order, hypotheses: list[Hypothesis], result: Result) -> UnspoolError | None:
    """Why a valid output must not pass for an answer, if it must not."""
    texts = [
        each.text or "" for each, hypothesis in zip(result.candidates, hypotheses, strict=True) if hypothesis.broke_ban
    ]
    if banned := next((string for text in texts for string in order.plan.options.ban if string in text), None):
        return InputError(f"found no output without the banned {banned!r} within the constraint and max_tokens")
    if not any(candidate.finish_reason == "closed" for candidate in result.candidates):
        return None
    gave_up = any(hypothesis.guide is not None and hypothesis.guide.gave_up for hypothesis in hypotheses)
    if not order.limit_is_default:
        if gave_up:
            warn("the constraint ran out of work on a token, so the output was closed early; simplify its repeats")
        return None
    cause = f"the value did not finish within {order.plan.budget:,} tokens"
    if gave_up:
        cause = "the constraint ran out of work on a token; simplify its repeats"
    error = UnfinishedError(f"{cause}. With a max_tokens of your own, the value is closed early instead")
    error.result = result
    return error


def _concluded(message: Message) -> tuple[Job, Result]:
    job, outcome = message
    assert isinstance(outcome, Outcome)
    return job, conclude(job.order, outcome)


def _doorbell(events: "asyncio.AbstractEventLoop") -> tuple["asyncio.Event", Callable[[], None]]:
    import asyncio

    arrived = asyncio.Event()

    def ring() -> None:
        with suppress(RuntimeError):  # The caller's event loop has closed.
            events.call_soon_threadsafe(arrived.set)

    return arrived, ring

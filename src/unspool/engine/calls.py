"""The caller's side of a request: waiting for results, and reading a stream."""

import queue
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self, TypeAlias, TypeVar

from unspool.backends.images import ImageContext
from unspool.conversation.answer import Answer
from unspool.conversation.reader import AnswerReader, Said
from unspool.engine.job import RESUMES_AT, Job, Outcome, Send
from unspool.engine.loop import Loop
from unspool.engine.runner import Runner
from unspool.errors import InputError, UnfinishedError, UnspoolError, as_unspool_error, warn
from unspool.results import Chunk, Result
from unspool.strategies.hypothesis import Hypothesis
from unspool.strategies.plan import Plan

T = TypeVar("T")
Rounds: TypeAlias = Generator[list[Plan], list[Result], T]
"""A call that serves both its blocking and its async form. It yields plans to run, and is sent their results."""
Message = tuple[Job, list[Chunk] | Outcome]


class Submission:
    """Some jobs in flight. Leaving the `with` block, for any reason, cancels those that have not finished."""

    def __init__(self, runner: Runner, loop: Loop, plans: Iterable[Plan], *, is_async: bool = False) -> None:
        self._runner, self._loop = runner, loop
        self._messages, self._send = _async_mailbox() if is_async else _mailbox()
        self.jobs = dict.fromkeys(Job(plan, place, self._send) for place, plan in enumerate(plans))
        """Those whose outcome has not been received. A job holds its inputs, so it is let go after that."""

    def __enter__(self) -> Self:
        try:
            self._runner.submit(self._loop, list(self.jobs))
        except BaseException:
            self.cancel()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def cancel(self) -> None:
        if unfinished := [job for job in list(self.jobs) if not job.finished and not job.cancelled]:
            for job in unfinished:
                job.cancelled = True
            self._runner.wake(self._loop.drop_cancelled)

    def receive(self) -> Message:
        self._runner.check_caller()
        while True:
            with suppress(queue.Empty):  # On Windows, only a wait with a timeout notices Ctrl-C.
                return self._count(self._messages.get(timeout=0.5))

    async def areceive(self) -> Message:
        return self._count(await self._messages.get())

    def results(self, plans: Iterable[Plan]) -> list[Result]:
        """Run these. To bound memory, plans with pictures or a context are made only just before there is room."""
        done: dict[int, Result] = {}
        unsent: list[Job] = []
        with_inputs = 0
        for place, plan in enumerate(plans):
            unsent.append(Job(plan, place, self._send))
            with_inputs += _holds_inputs(plan)
            while with_inputs > self._loop.scheduler.max_sequences:
                self._submit(unsent)
                job, result = concluded(self.receive())
                done[job.place] = result
                with_inputs -= _holds_inputs(job.plan)
        self._submit(unsent)
        while self.jobs:
            job, result = concluded(self.receive())
            done[job.place] = result
        return [done[place] for place in sorted(done)]

    async def aresults(self) -> list[Result]:
        done: dict[int, Result] = {}
        while self.jobs:
            job, result = concluded(await self.areceive())
            done[job.place] = result
        return [done[place] for place in sorted(done)]

    def _submit(self, unsent: list[Job]) -> None:
        self.jobs |= dict.fromkeys(unsent)
        self._runner.submit(self._loop, unsent.copy())
        unsent.clear()

    def _count(self, message: Message) -> Message:
        job, news = message
        if isinstance(news, Outcome):
            del self.jobs[job]
        job.read += 1
        if job.sent - job.read == RESUMES_AT:
            self._runner.wake()
        return message


class ChunkReader:
    """Turns one job's messages into chunks that join to exactly its result."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._candidates: defaultdict[int, _Candidate] = defaultdict(lambda: _Candidate(job.plan))

    def chunks(self, news: list[Chunk] | Outcome) -> list[Chunk]:
        if not isinstance(news, Outcome):
            return [self._candidates[chunk.index].fill(chunk, final=False) for chunk in news]
        result, readings = _conclude(self._job, news)
        if isinstance(result.error, UnfinishedError) and result.error.result is not None:
            result.error.last_chunks = self._last_chunks(news, result.error.result, readings)
        return self._last_chunks(news, successful(result), readings)

    def _last_chunks(self, outcome: Outcome, result: Result, readings: list[Any]) -> list[Chunk]:
        rest = []
        for index, (hypothesis, candidate) in enumerate(outcome.finished):
            chunk = self._job.next_chunk(index, hypothesis, len(candidate.tokens), candidate.text)
            chunk.value = readings[index]
            rest.append(self._candidates[index].fill(chunk, final=True))
        chunks = [chunk for chunk in rest if _says_something(chunk)] or rest[:1]
        chunks[-1].result = result
        return chunks


class _Candidate:
    """How much of one candidate's answer and value a stream has given out."""

    def __init__(self, plan: Plan) -> None:
        self._parts = 0
        self._answer = None
        parts = plan.first_partial
        if plan.guide is not None and isinstance(parts, Said):
            self._answer = AnswerReader(plan.guide.setup)
            parts = parts.value
        self._has_parts = parts is not None

    def fill(self, chunk: Chunk, *, final: bool) -> Chunk:
        """The chunk's `value` comes as all that the constraint has read. It leaves with only what is new."""
        parts, chunk.value = chunk.value, None
        if self._answer is None:
            chunk.content = chunk.text
        else:
            said = parts or Said()
            self._answer.fill(chunk, said, final=final)
            parts = None if said.calls else said.value
        if self._has_parts and parts is not None and len(parts) > self._parts:
            chunk.value, self._parts = parts[self._parts :], len(parts)
        return chunk


class Stream(Iterator[Chunk]):
    """Pauses while it is not read, and cancels its request when it is closed or dropped."""

    def __init__(self, call: Submission, engine: object) -> None:
        self._call = call
        self._engine = engine  # An engine that nobody refers to closes.
        self._reader: ChunkReader | None = ChunkReader(*call.jobs)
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


def _holds_inputs(plan: Plan) -> bool:
    has_images = any(branch.pictures or isinstance(branch.context, ImageContext) for branch in plan.branches)
    return has_images or bool(plan.options.context or plan.options.negative_context)


def _says_something(chunk: Chunk) -> bool:
    return any((chunk.tokens, chunk.text, chunk.reasoning, chunk.content, chunk.tool_calls)) or chunk.value is not None


def failed(error: UnspoolError) -> Result:
    result = Result(finish_reason="error", error=error)
    result.candidates = [replace(result)]
    return result


def successful(result: Result) -> Result:
    if result.error is not None:
        raise result.error
    return result


def _conclude(job: Job, outcome: Outcome) -> tuple[Result, list[Any]]:
    """The result, and what the constraint has read of each candidate."""
    error, readings = outcome.error, []
    try:
        readings = [_read(*finished) for finished in outcome.finished]
    except Exception as invalid:
        error = as_unspool_error(invalid, "parsing the output")
    if error is None:
        candidates = [candidate for _, candidate in outcome.finished]
        result = replace(candidates[0], candidates=candidates)
        error = _fault(job.plan, [hypothesis for hypothesis, _ in outcome.finished], result)
    if error is not None:
        result = replace(failed(error), stats=job.stats, seed=job.plan.seed)
    return result, readings


def _read(hypothesis: Hypothesis, result: Result) -> Any:
    """Fill in a candidate's value, thought, content and calls. Return the value, or all that an answer has said."""
    rules, guide, tokens = hypothesis.rules, hypothesis.rules.guide, hypothesis.value_tokens
    result.content = result.text
    result.stats.forced_tokens += sum(entry["source"] == "forced" for entry in result.trace)
    if guide is None:
        return None
    if not isinstance(guide.constraint, Answer):
        result.value = guide.constraint.parse_with(guide.setup, tokens)
        return result.value

    state_has_all = hypothesis.cut_tokens is None and not guide.gave_up
    before_closing = None if rules.closed_at is None else tokens[: rules.closed_at]
    said = guide.constraint.read(guide, None if state_has_all else tokens, before_closing)
    chunk = Chunk()
    AnswerReader(guide.setup).fill(chunk, said, final=True)
    result.value, result.reasoning, result.content = said.value, chunk.reasoning, chunk.content
    calls = [{key: value for key, value in call.items() if key != "index"} for call in chunk.tool_calls or ()]
    result.tool_calls = calls or None
    result.stats.reasoning_tokens += said.thought_tokens
    return said


def _fault(plan: Plan, hypotheses: list[Hypothesis], result: Result) -> UnspoolError | None:
    """Why a valid output must not pass for an answer, if it must not."""
    for hypothesis, candidate in zip(hypotheses, result.candidates, strict=True):
        for banned in plan.options.ban if hypothesis.rules.broke_ban else ():
            if banned in (candidate.text or ""):
                return InputError(f"found no output without the banned {banned!r} within the constraint and max_tokens")
    if not any(candidate.finish_reason == "closed" for candidate in result.candidates):
        return None
    gave_up = any(each.rules.guide is not None and each.rules.guide.gave_up for each in hypotheses)
    if not plan.limit_is_default:
        if gave_up:
            warn("the constraint ran out of work on a token, so the output was closed early; simplify its repeats")
        return None
    cause = f"the value did not finish within {plan.budget:,} tokens"
    if gave_up:
        cause = "the constraint ran out of work on a token; simplify its repeats"
    error = UnfinishedError(f"{cause}. With a max_tokens of your own, the value is closed early instead")
    error.result = result
    return error


def concluded(message: Message) -> tuple[Job, Result]:
    job, outcome = message
    assert isinstance(outcome, Outcome)
    result, _ = _conclude(job, outcome)
    return job, result


def _mailbox() -> tuple[Any, Send]:
    """A queue, and the function that adds to it. Jobs hold only that, or they would keep a dropped stream alive."""
    messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
    return messages, lambda job, news: messages.put((job, news))


def _async_mailbox() -> tuple[Any, Send]:
    import asyncio

    events, messages = asyncio.get_running_loop(), asyncio.Queue[Message]()

    def send(job: Job, news: list[Chunk] | Outcome) -> None:
        with suppress(RuntimeError):  # The caller's event loop may have closed.
            events.call_soon_threadsafe(messages.put_nowait, (job, news))

    return messages, send

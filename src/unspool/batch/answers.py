"""Run rows on an engine, many at once, and give their records in input order."""

import asyncio
import json
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import ExitStack
from functools import lru_cache
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from unspool.batch.job import BatchJob
from unspool.batch.output import encode_record
from unspool.batch.rows import CONSTRAINT_FIELDS, Row
from unspool.batch.source import UNDECODED, InputFile
from unspool.errors import InputError, MissingExtraError, UnspoolError, as_unspool_error
from unspool.json_values import levels
from unspool.options import Request
from unspool.results import Result, to_json
from unspool.text.chat import frame_prompt

if TYPE_CHECKING:
    from unspool import Constraint, Engine

_LOOKAHEAD = 16
"""Rows that may wait behind a slow one, for each that runs. It bounds memory, and the work that a kill loses."""
_ALWAYS = ("text", "tokens", "finish_reason", "error")
_VARYING = ("stats", "trace", "candidates")
"""These tell of timing, the cache and speculation, and would make two runs of one job differ."""


def answer_here(job: BatchJob, source: InputFile, positions: range) -> Generator[bytes]:
    with ExitStack() as stack:
        yield from answer_rows(job.open_engine(stack), job, islice(source.rows(), positions.start, positions.stop))


def answer_rows(engine: "Engine", job: BatchJob, rows: Iterable[Row]) -> Generator[bytes]:
    """Yield one line for each row. A row's failure is its answer; only the engine's own failure raises."""
    slots = asyncio.Semaphore(job.concurrency)

    async def answer(row: Row) -> bytes:
        async with slots:
            answering = _answer_ours if row.url is None else _answer_openai
            return encode_record(job, row, await answering(engine, job, row))

    pending: deque[asyncio.Task[bytes]] = deque()
    with asyncio.Runner() as runner:

        def oldest() -> bytes:
            task = pending.popleft()
            return task.result() if task.done() else runner.run(asyncio.wait_for(task, None))

        try:
            for row in rows:
                pending.append(runner.get_loop().create_task(answer(row)))
                if len(pending) >= job.concurrency * _LOOKAHEAD:
                    yield oldest()
            while pending:
                yield oldest()
        finally:
            for task in pending:
                task.cancel()  # This also keeps asyncio from logging a failure that all rows share, once a row.


async def _answer_ours(engine: "Engine", job: BatchJob, row: Row) -> dict[str, Any]:
    try:
        _check(row)
        request, defaults = await asyncio.to_thread(_request, engine, job, row)
        result = await engine.agenerate(request, **defaults)
        answer = _result_fields(result) | {"prompt_tokens": result.stats.prompt_tokens}
        if len(result.candidates) > 1:
            answer["candidates"] = [_result_fields(candidate) for candidate in result.candidates]
    except Exception as error:
        answer = _result_fields(Result(finish_reason="error", error=_own_failure(engine, error)))
        answer["line"] = row.line
    return {"id": row.id, **answer, **({"extra": row.extra} if row.extra else {})}


async def _answer_openai(engine: "Engine", job: BatchJob, row: Row) -> dict[str, Any]:
    from unspool.wire import GENERATIONS
    from unspool.wire.failures import WireError, error_body
    from unspool.wire.host import Host

    try:
        _check(row)
        if row.url not in GENERATIONS:
            urls = " or ".join(GENERATIONS)
            raise WireError(f"the url must be {urls}, not {row.url!r}", param="url", status=404)
        host = Host(engine, str(job.model["model"]), defaults={"seed": row.number})
        exchange = await asyncio.to_thread(GENERATIONS[row.url], host, row.prompt)
        status, body = 200, await exchange.whole()
        failure = None
    except Exception as error:
        status, body = error_body(_own_failure(engine, error))
        failure = {"code": body["error"]["code"] or body["error"]["type"], "message": body["error"]["message"]}
    response = {"status_code": status, "request_id": f"req_{row.number}", "body": body}
    return {"id": f"batch_req_{row.number}", "custom_id": row.id, "response": response, "error": failure}


def _check(row: Row) -> None:
    if row.fault:
        raise InputError(row.fault)
    for value in chain.from_iterable(levels([row.id, row.prompt, row.options, row.extra])):
        if isinstance(value, str) and not value.isascii() and UNDECODED.search(value):
            raise InputError("the row holds bytes that are not text in the file's encoding")


def _own_failure(engine: "Engine", error: Exception) -> UnspoolError:
    """Return an error that is the row's own. Any other must stop the job, or it would be stored for every row left."""
    causes = (error,) if isinstance(error, InputError) else (error, error.__cause__)  # The engine wraps the model's.
    if engine.closed or any(isinstance(cause, MemoryError | OSError | MissingExtraError) for cause in causes):
        raise error
    return as_unspool_error(error, "the row")


def _request(engine: "Engine", job: BatchJob, row: Row) -> tuple[Request, dict[str, Any]]:
    """The row's options stay apart from the job's, so that its beams override the job's sampling, and the reverse."""
    options = {"seed": row.number, **job.options, **row.options}
    if named := {name: options.pop(name) for name in CONSTRAINT_FIELDS if name in options}:
        options["constraint"] = _constraint(json.dumps(named))
    if isinstance(options.get("routing"), dict):
        from unspool.workspace import Routing

        options["routing"] = Routing(**options["routing"])
    if not isinstance(raw := options.pop("raw", False), bool):
        raise InputError(f"raw must be true or false, not {raw!r}")
    system = options.pop("system", None)
    chats = not raw and engine.tokenizer is not None and engine.tokenizer.template is not None
    if "negative_prompt" in options:
        options["negative_prompt"] = frame_prompt(options["negative_prompt"], system, chats)
    own = {name: options.pop(name) for name in row.options if name in options}
    return Request(frame_prompt(row.prompt, system, chats), **own), options


@lru_cache(64)
def _constraint(fields: str) -> "Constraint | None":
    """Rows mostly repeat a few schemas."""
    from unspool.constraints import from_fields

    return from_fields(**json.loads(fields))


def _result_fields(result: Result) -> dict[str, Any]:
    record = to_json(Result(**{name: value for name, value in vars(result).items() if name not in _VARYING}))
    if result.content == result.text:  # Only an answer with a thought or calls needs both.
        del record["content"]
    return {k: v for k, v in record.items() if k in _ALWAYS or (v is not None and k not in _VARYING)}

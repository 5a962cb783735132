"""Run rows on an engine, many at once, and give their records in input order."""

import asyncio
import json
import re
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import ExitStack
from functools import lru_cache
from itertools import chain, compress, islice
from typing import TYPE_CHECKING, Any

from unspool.batch.job import BatchJob
from unspool.batch.order import LOOKAHEAD, by_shared_start
from unspool.batch.output import encode_record
from unspool.batch.rows import CONSTRAINT_FIELDS, Row, check_label_options
from unspool.batch.source import InputFile
from unspool.errors import InputError, MissingExtraError, UnspoolError, as_unspool_error
from unspool.json_values import levels
from unspool.options import Request
from unspool.results import Result, to_json
from unspool.text.chat import frame_prompt
from unspool.workspace import Routing

if TYPE_CHECKING:
    from unspool import Constraint, Engine

_UNDECODED = re.compile("[\udc80-\udcff]")
"""What the error handler "surrogateescape" puts in place of bytes that it cannot read."""
_ALWAYS = ("text", "tokens", "finish_reason", "error")
_VARYING = ("stats", "trace", "candidates")
"""These tell of timing, the cache and speculation, and would make two runs of one job differ."""


def answer_here(job: BatchJob, source: InputFile, wanted: bytes) -> Generator[bytes]:
    with ExitStack() as stack:
        yield from answer_rows(job.open_engine(stack), job, compress(source.rows(), wanted))


def answer_rows(engine: "Engine", job: BatchJob, rows: Iterable[Row]) -> Generator[bytes]:
    """Yield one line for each row. A row's failure is its answer; only the engine's own failure raises."""
    slots = asyncio.Semaphore(job.concurrency)
    unread, held = iter(rows), job.concurrency * LOOKAHEAD
    if "labels" in job.options:  # This calibrates the labels once, and stops the job if the model cannot score them.
        instruction, salt = job.options.get("system"), job.options.get("cache_salt")
        engine.classify([""], job.options["labels"], instruction, cache_salt=salt)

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
            # Rows are read many at a time, so that those which start alike can be found and started together.
            while fresh := list(islice(unread, held - len(pending))):
                tasks = {row.number: runner.get_loop().create_task(answer(row)) for row in by_shared_start(fresh)}
                pending.extend(tasks.pop(row.number) for row in fresh)
                while len(pending) > held // 2:
                    yield oldest()
            while pending:
                yield oldest()
        finally:
            for task in pending:
                task.cancel()  # This also keeps asyncio from logging a failure that all rows share, once a row.
            # Ctrl-C can leave a call of `stop` queued, which would break the runner's cleanup. One turn uses it up.
            runner.get_loop().stop()
            runner.get_loop().run_forever()


async def _answer_ours(engine: "Engine", job: BatchJob, row: Row) -> dict[str, Any]:
    try:
        _check(row)
        result = await (_classify if "labels" in job.options else _generate)(engine, job, row)
        answer = _result_fields(result) | {"prompt_tokens": result.stats.prompt_tokens}
        if len(result.candidates) > 1:
            answer["candidates"] = [_result_fields(candidate) for candidate in result.candidates]
    except Exception as error:
        answer = _result_fields(Result(finish_reason="error", error=_own_failure(engine, error)))
        answer["line"] = row.line
    return {"id": row.id, **answer, **({"extra": row.extra} if row.extra else {})}


async def _generate(engine: "Engine", job: BatchJob, row: Row) -> Result:
    if row.options.keys().isdisjoint(CONSTRAINT_FIELDS):
        request, defaults = _request(engine, job, row)
    else:  # Reading a constraint can take a while.
        request, defaults = await asyncio.to_thread(_request, engine, job, row)
    return await engine.agenerate(request, **defaults)


async def _classify(engine: "Engine", job: BatchJob, row: Row) -> Result:
    check_label_options(row.options)
    if not isinstance(row.prompt, str):
        raise InputError("--label needs a prompt that is text")
    options = job.options | row.options
    labels, instruction = options["labels"], options.get("system")
    [result] = await engine.aclassify([row.prompt], labels, instruction, cache_salt=options.get("cache_salt"))
    if result.error is not None:
        raise result.error
    return result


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
        if isinstance(value, str) and not value.isascii() and _UNDECODED.search(value):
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
        options["routing"] = Routing(**options["routing"])
    if not isinstance(raw := options.pop("raw", False), bool):
        raise InputError(f"raw must be true or false, not {raw!r}")
    system = options.pop("system", None)
    chats = not raw and engine.tokenizer is not None and engine.tokenizer.template is not None
    if chats and options.get("suffix"):
        raise InputError("suffix fills in plain text, so the row needs raw; if it is data, rename it")
    if "negative_prompt" in options:
        options["negative_prompt"] = frame_prompt(options["negative_prompt"], system, chats)
    own = {name: options.pop(name) for name in row.options if name in options}
    prompt = row.prompt if chats else _raw_prompt(engine, row)
    return Request(frame_prompt(prompt, system, chats), **own), options


def _raw_prompt(engine: "Engine", row: Row) -> Any:
    """In raw text a marker is a control token. That holds for the template's own text, but not for a cell's."""
    tokenizer, cells = engine.tokenizer, "".join(row.pieces[1::2])
    if tokenizer is None or not cells or not any(marker in cells for marker in tokenizer.markers):
        return row.prompt
    tokens: list[int] = []
    for at, piece in enumerate(row.pieces):
        tokens += tokenizer.encode_plainly(piece) if at % 2 else tokenizer.encode_continuation(piece, control=True)
    start = tokenizer.encode("", framed=True)
    end = [start.pop()] if tokenizer.appends_end else []
    start = [] if tokens[: len(start)] == start else start
    return start + tokens + (end if engine.backend.encoder_decoder else [])


@lru_cache(64)
def _constraint(fields: str) -> "Constraint | None":
    """Rows mostly repeat a few schemas."""
    from unspool.constraints import from_fields

    return from_fields(**json.loads(fields))


def _result_fields(result: Result) -> dict[str, Any]:
    record = to_json(Result(**{name: value for name, value in vars(result).items() if name not in _VARYING}))
    if any("hidden_states" in entry for entry in result.trace):
        record["hidden_states"] = [entry.get("hidden_states") for entry in to_json(Result(trace=result.trace))["trace"]]
    if result.content == result.text:  # Only an answer with a thought or calls needs both.
        del record["content"]
    applying = {name for name, value in record.items() if value is not None and name not in _VARYING}
    return {name: value for name, value in record.items() if name in _ALWAYS or name in applying}

"""Answer a batch job's rows on Ray Data, with one engine in each actor.

Only the machine that runs the command touches the job's files. A task there reads the input into chunks, actors
anywhere answer them, and the records are put back in order, so the output and its resumption are those of a local job.
"""

import logging
import os
import pickle
import socket
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import compress, count, islice
from typing import Any

import ray

from unspool.batch.answers import answer_rows
from unspool.batch.job import BatchJob
from unspool.batch.order import LOOKAHEAD, by_shared_start
from unspool.batch.source import InputFile
from unspool.cluster.resources import reservation
from unspool.errors import InputError, UnspoolError, as_unspool_error, first_line, warn

_BATCHES_A_CHUNK = 4
"""An engine runs short of rows at the end of each chunk, so a chunk holds several full batches."""
_RETRIES = 8
_CONNECT_SECONDS = 5
_RESOURCES = {"num_cpus": "CPU", "num_gpus": "GPU"}
_Answer = tuple[str | None, dict[int, bytes]] | UnspoolError
"""A worker's instruction set and its records by the numbers of their rows, or else why the job must stop."""


class Attempts:
    """An actor that outlives the workers. Ray Data would retry for ever a chunk that kills them."""

    def __init__(self, retries: int) -> None:
        self._retries = retries
        self._starts: Counter[int] = Counter()

    def may_start(self, first_row: int) -> bool:
        self._starts[first_row] += 1
        return self._starts[first_row] <= 1 + self._retries


class Worker:
    """An actor. Chunks travel pickled, since rows of any shape fit no table's schema."""

    def __init__(self, job: BatchJob, attempts: Any) -> None:
        self._job, self._attempts = job, attempts
        self._failure = None
        self._resources = ExitStack()
        try:
            self._engine = job.open_engine(self._resources)
        except Exception as error:  # Ray would answer an exception here by starting the actor again.
            self._failure = f"{socket.gethostname()} cannot load the model: {as_unspool_error(error, 'loading')}"

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        if self._failure:
            return {"chunk": _packed(InputError(self._failure))}
        rows = [row for chunk in batch["chunk"] for row in pickle.loads(chunk)]
        if not ray.get(self._attempts.may_start.remote(rows[0].number)):
            message = f"workers keep dying on the chunk with row {rows[0].number}, perhaps for lack of memory"
            return {"chunk": _packed(UnspoolError(f"{message}; run the job again to resume"))}
        records = dict(zip((row.number for row in rows), answer_rows(self._engine, self._job, rows), strict=True))
        return {"chunk": _packed((self._engine.info.instruction_set, records))}


def _packed(value: Any) -> list[bytes]:
    return [pickle.dumps(value)]


def _read_chunks(_: Any, source: InputFile, wanted: bytes, held: int, size: int) -> Iterator[dict[str, Any]]:
    """Rows that start alike go into one chunk, since each worker has a prefix cache of its own."""
    rows = compress(source.rows(), wanted)
    while ordered := by_shared_start(list(islice(rows, held))):
        for start in range(0, len(ordered), size):
            yield {"chunk": _packed(ordered[start : start + size])}


def answer_on_ray(
    job: BatchJob, source: InputFile, wanted: bytes, *, address: str, workers: int | None = None
) -> Generator[bytes]:
    with _connection(address):
        job, workers = _fit(job, workers)
        total = wanted.count(1)
        size = max(1, min(job.concurrency * _BATCHES_A_CHUNK, total // (2 * workers)))
        reading = (source, wanted, job.concurrency * LOOKAHEAD, size)
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        attempts = ray.remote(Attempts).options(num_cpus=0, label_selector=here).remote(_RETRIES)
        chunks = ray.data.from_items([0]).map_batches(
            _read_chunks, fn_args=reading, batch_size=None, num_cpus=0, label_selector=here
        )
        answers = chunks.map_batches(
            Worker,
            fn_constructor_args=(job, attempts),
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(size=min(workers, total), max_tasks_in_flight_per_actor=2),
            **reservation(job.model),
        )
        batches = answers.iter_batches(batch_size=None, prefetch_batches=0)
        yield from _in_order((pickle.loads(chunk) for batch in batches for chunk in batch["chunk"]), wanted)


def _in_order(answers: Iterable[_Answer], wanted: bytes) -> Iterator[bytes]:
    instruction_sets: set[str | None] = set()
    numbers = compress(count(1), wanted)
    due = next(numbers)
    early: dict[int, bytes] = {}
    for answer in answers:
        if isinstance(answer, UnspoolError):
            raise answer
        instruction_set, records = answer
        if instruction_sets and instruction_set not in instruction_sets:
            warn(f"some workers run {instruction_set} kernels and others do not, so a second run may differ")
        instruction_sets.add(instruction_set)
        early |= records
        while due in early:
            yield early.pop(due)
            due = next(numbers, 0)


@contextmanager
def _connection(address: str) -> Iterator[None]:
    _check_address(address)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {first_line(error)}") from error
    try:
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.target_max_block_size = 1  # Each chunk is a block and a task of its own.
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        yield
    except ray.exceptions.RayError as error:
        reason = first_line(getattr(error, "cause", None) or error)
        raise UnspoolError(f"the job failed on Ray; run it again to resume ({reason})") from error
    finally:
        ray.shutdown()


def _check_address(address: str) -> None:
    """Ray itself would retry a dead address for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"--ray takes 'auto' or the head's HOST:PORT, on a node of the cluster, not {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise InputError(f"no Ray cluster answers at {address} ({error})") from error


def _fit(job: BatchJob, workers: int | None) -> tuple[BatchJob, int]:
    """Fill the cluster: by default one engine a node, with its CPUs. Ray would wait for ever for what cannot fit."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
    if not nodes:
        raise InputError("no node of the Ray cluster has a CPU")
    engines_a_node = -(-(workers or 1) // len(nodes))
    threads = job.model.get("threads") or max(1, int(min(node["CPU"] for node in nodes)) // engines_a_node)
    job = replace(job, model=job.model | {"threads": threads})
    needs = {_RESOURCES[option]: amount for option, amount in reservation(job.model).items()}
    room = sum(int(min(node.get(name, 0) // amount for name, amount in needs.items())) for node in nodes)
    if room < (workers or 1):
        each = " and ".join(f"{amount} {name}" for name, amount in needs.items())
        raise InputError(f"the Ray cluster has room for {room} workers of {each} each; lower --workers or --threads")
    return job, workers or room

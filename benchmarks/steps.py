"""What one step of the native back end costs: by its rows, behind a shared prompt, and, as a prediction, on many cores.

For the prediction, a pool that claims 8 or 32 threads does all their tasks on one, and times each job between two
barriers. Memory is taken to keep up, which it will not: divide the machine's bandwidth by the weights for that limit.
"""

import argparse
import math
import statistics
import time
from functools import partial
from unittest import mock

import unspool
from benchmarks.peers import DEFAULT_MODEL
from benchmarks.timing import alternate, hardware, paired_ratio, seconds, table, usable_cores
from unspool import _native
from unspool.backends.protocol import Backend, Feed

ROWS = (1, 2, 4, 6, 8, 12, 16)
SHARERS, SHARED_TOKENS = 16, 2000
BARRIER_SECONDS = 3e-6
"""Assumed."""


def prompted(backend: Backend, length: int):
    state = backend.open(None)
    backend.forward([Feed(state, range(100, 100 + length), 0)])
    return state


def by_rows(backend: Backend, repeats: int) -> str:
    parent = prompted(backend, 64)

    def milliseconds(rows: int) -> float:
        feed = Feed(backend.fork(parent, 64), range(rows), rows)
        return 1e3 * seconds(lambda: backend.forward([feed]))

    measured = alternate({rows: partial(milliseconds, rows) for rows in ROWS}, repeats)
    return table(["Rows", *map(str, ROWS)], [["Milliseconds a step", *(measured[rows].median for rows in ROWS)]])


def shared_prompt(backend: Backend, repeats: int) -> str:
    def stepper(length: int):
        parent = prompted(backend, length)
        feeds = [Feed(backend.fork(parent, length), [token]) for token in range(SHARERS)]
        return lambda: seconds(lambda: backend.forward(feeds))

    measured = alternate({"shared": stepper(SHARED_TOKENS), "none": stepper(1)}, repeats)
    ratio = paired_ratio(measured["shared"], measured["none"])
    return f"A step of {SHARERS} sequences that share {SHARED_TOKENS:,} tokens costs {ratio} of one with no prompt."


def predict(model: str, precision: str, cores: int, streams: int, length: int, new_tokens: int) -> list:
    """Tasks a barrier, the serial share and the speed-up over one core, for a whole call of `generate_batch`."""
    pool = _native.Pool(cores, rehearsal=True)
    with mock.patch.object(_native, "Pool", return_value=pool), unspool.load(model, precision=precision) as engine:
        prompts = [[100 + stream] * length for stream in range(streams)]
        for _ in range(2):  # The first is a warm-up.
            engine.clear_cache()
            pool.take_jobs()
            start = time.perf_counter()
            engine.generate_batch(prompts, max_tokens=new_tokens, ignore_eos=True, speculate=False)
            total, jobs = time.perf_counter() - start, pool.take_jobs()
    serial = total - sum(job for _, job in jobs)
    parallel = sum(job * math.ceil(tasks / cores) / tasks + BARRIER_SECONDS for tasks, job in jobs)
    tasks = statistics.median(tasks for tasks, _ in jobs)
    return [f"{tasks:.0f}", f"{serial / total:.1%}", f"{total / (serial + parallel):.1f}×"]


def many_cores(model: str, precision: str) -> str:
    cases = {"One stream": (1, 1, 24), "16 streams": (16, 1, 12), "A prompt of 512": (1, 512, 1)}
    lines = [
        [title, cores, *predict(model, precision, cores, *case)] for title, case in cases.items() for cores in (8, 32)
    ]
    return table(["Work", "Cores", "Median tasks a barrier", "Serial share", "Predicted speed-up over one"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()

    print(f"{arguments.model} at {arguments.precision}, {arguments.threads} threads on {hardware()}\n")
    with (
        unspool.load(arguments.model, precision=arguments.precision, threads=arguments.threads) as engine,
        engine.borrow_backend() as backend,
    ):
        print(by_rows(backend, arguments.repeats), shared_prompt(backend, arguments.repeats), sep="\n\n", end="\n\n")
    print(many_cores(arguments.model, arguments.precision))


if __name__ == "__main__":
    main()

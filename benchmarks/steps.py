"""What one step of the native back end costs: by its rows, and behind a shared prompt."""

import argparse
from functools import partial

import unspool
from benchmarks.peers import DEFAULT_MODEL
from benchmarks.timing import alternate, hardware, paired_ratio, seconds, table, usable_cores
from unspool.backends.protocol import Backend, Feed

ROWS = (1, 2, 4, 6, 8, 12, 16)
SHARERS, SHARED_TOKENS = 16, 2000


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
        print(by_rows(backend, arguments.repeats), shared_prompt(backend, arguments.repeats), sep="\n\n")


if __name__ == "__main__":
    main()

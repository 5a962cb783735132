"""What one step of the native back end costs: by its rows, and behind a shared prompt."""

import argparse
from functools import partial

from benchmarks.peers import DEFAULT_MODEL
from benchmarks.peers.unspool_runner import PRECISION_HELP, load
from benchmarks.timing import alternate, hardware, paired_ratio, seconds, table, usable_cores
from unspool.backends.protocol import Backend, Feed

ROWS = (1, 2, 3, 4, 6, 8, 12, 16)
SHARERS = 16


def prompted(backend: Backend, length: int):
    state = backend.open(None)
    backend.forward([Feed(state, range(100, 100 + length), 0)])
    return state


def by_rows(backend: Backend, repeats: int) -> str:
    parent = prompted(backend, 64)

    def milliseconds(rows: int) -> float:
        feed = Feed(backend.fork(parent, 64), range(rows), rows)
        elapsed = seconds(lambda: backend.forward([feed]))
        backend.close(feed.state)
        return 1e3 * elapsed

    measured = alternate({rows: partial(milliseconds, rows) for rows in ROWS}, repeats)
    lines = [
        ["Milliseconds a step", *(each.median for each in measured.values())],
        ["The fastest", *(min(each.samples) for each in measured.values())],
        ["Over one row, in the same round", *(paired_ratio(each, measured[1]).median for each in measured.values())],
    ]
    return table(["Rows", *map(str, ROWS)], lines)


def shared_prompt(backend: Backend, shared: int, repeats: int) -> str:
    def stepper(length: int):
        parent = prompted(backend, length)
        feeds = [Feed(backend.fork(parent, length), [token]) for token in range(SHARERS)]
        return lambda: seconds(lambda: backend.forward(feeds))

    measured = alternate({"shared": stepper(shared), "none": stepper(1)}, repeats)
    ratio = paired_ratio(measured["shared"], measured["none"])
    return f"A step of {SHARERS} sequences that share {shared:,} tokens costs {ratio} of one with no prompt."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hub id, a folder or a GGUF file")
    parser.add_argument("--precision", help=PRECISION_HELP)
    parser.add_argument("--shared", type=int, default=2000, help="the tokens of the shared prompt; 0 leaves that out")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()

    with (
        load(arguments.model, arguments.precision, threads=arguments.threads) as engine,
        engine.borrow_backend() as backend,
    ):
        precision = arguments.precision or engine.info.precision
        print(f"{arguments.model} at {precision}, {arguments.threads} threads on {hardware()}\n")
        print(by_rows(backend, arguments.repeats), flush=True)
        if arguments.shared:
            print(f"\n{shared_prompt(backend, arguments.shared, arguments.repeats)}")


if __name__ == "__main__":
    main()

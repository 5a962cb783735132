"""What constraints cost: their share of a decoding step, the time to start, and the time to refuse.

python -m benchmarks.constraint_cost SCHEMAS.jsonl
"""

import argparse
import json
import random
import threading
import time
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np

import unspool
from benchmarks.schemas import MODEL, read_rows, smallest_budget
from benchmarks.timing import hardware, seconds, table
from unspool.constraints.guide import Guide

PROMPT = "Write a long story about a lighthouse."


class Clock:
    """Times the guide's calls inside the engine, and books them to the token and the model call that follow."""

    def __init__(self):
        self.model, self.by_call, self.by_token = [], [], []
        self._for_call, self._for_token, self._inside = 0.0, 0.0, False

    @contextmanager
    def watching(self, backend):
        calls = {
            name: self._timed(getattr(Guide, name)) for name in ("allowed", "forced", "try_advance", "likely", "copy")
        }
        forward = backend.forward

        def timed_forward(feeds):
            start = time.perf_counter()
            rows = forward(feeds)
            self.model.append(time.perf_counter() - start)
            self.by_call.append(self._for_call)
            self._for_call = 0.0
            return rows

        with (
            patch.multiple(Guide, **calls),
            patch.object(backend, "forward", timed_forward),
        ):
            yield self

    def _timed(self, method):
        def timed(*arguments):
            if self._inside:
                return method(*arguments)
            self._inside, start = True, time.perf_counter()
            answer = method(*arguments)
            took, self._inside = time.perf_counter() - start, False
            self._for_call += took
            self._for_token += took
            if answer is True and method.__name__ == "try_advance":
                self.by_token.append(self._for_token)
                self._for_token = 0.0
            return answer

        return timed


def milliseconds(times):
    return [float(np.percentile(times, share)) * 1000 for share in (50, 90, 99)]


def per_step(engine, rows, extra):
    free, first, second, starts = Clock(), Clock(), Clock(), []
    for row in rows:
        start = time.perf_counter()
        try:
            constraint = unspool.JsonSchema(row["schema"])
            least = smallest_budget(constraint, engine.tokenizer)
        except unspool.InputError:
            continue
        starts.append(time.perf_counter() - start)
        example = next((json.dumps(test["data"])[:300] for test in row["tests"] if test["valid"]), "")
        prompt = f"Example records, as JSON:\n{example}\n"
        options = {"constraint": constraint, "max_tokens": least + extra, "temperature": 0.7, "speculate": False}
        for seed, clock in enumerate([first, second]):
            with clock.watching(engine.backend):
                engine.generate(prompt, seed=seed, **options)
        with free.watching(engine.backend):
            engine.generate(prompt, max_tokens=6, ignore_eos=True, speculate=False)
    step = milliseconds(free.model)[0]
    lines = [
        (f"Per {unit}, {use}", *(f"{ms:.2f} ms ({ms / step:.1%})" for ms in milliseconds(getattr(clock, times))))
        for unit, times in (("token", "by_token"), ("model call", "by_call"))
        for use, clock in (("a schema's first request", first), ("its second, with another seed", second))
    ]
    lines.append(("Compiling a schema and finding its first ending", *(f"{ms:.0f} ms" for ms in milliseconds(starts))))
    print(f"{len(starts)} schemas, {len(first.by_token):,} tokens in {len(first.by_call):,} model calls")
    print(f"Shares are of an unconstrained step of {step:.2f} ms\n")
    print(table(["", "median", "90th percentile", "99th percentile"], lines), end="\n\n")


def hard_inputs():
    deep = {}
    for _ in range(10_000):
        deep = {"items": deep}
    rng = random.Random(0)
    puzzle = [{"oneOf": [{"required": [f"k{rng.randrange(40)}"]} for _ in range(3)]} for _ in range(60)]
    wide = {f"field{n}": {"type": "string", "maxLength": n + 1} for n in range(30_000)}
    bounded = {"type": "array", "maxItems": 12, "items": {"type": "string", "maxLength": 150}}
    return {
        "12 strings of up to 150 characters": lambda: unspool.JsonSchema(bounded),
        "10,000 levels of nesting": lambda: unspool.JsonSchema(deep),
        "30,000 different properties": lambda: unspool.JsonSchema({"properties": wide}),
        "60 interlocking `oneOf`": lambda: unspool.JsonSchema({"type": "object", "allOf": puzzle}),
        "`(a{1000}){1000}`": lambda: unspool.Regex("(a{1000}){1000}"),
        "`((a?){300}){300}`": lambda: unspool.Regex("((a?){300}){300}"),
        "`[ab]*a[ab]{1000}`": lambda: unspool.Regex("[ab]*a[ab]{1000}"),
    }


def beside_a_stream(engine, build):
    """The outcome, its seconds, and the longest wait between the tokens of another request meanwhile."""
    stamps, done, begun = [], threading.Event(), threading.Event()

    def other():
        for _ in engine.stream(PROMPT, max_tokens=4000, ignore_eos=True, speculate=False):
            stamps.append(time.perf_counter())
            if begun.is_set() and done.is_set():
                return
            begun.set()

    def attempt():
        nonlocal outcome
        try:
            smallest_budget(build(), engine.tokenizer)
        except unspool.InputError as error:
            outcome = f"refused: {error}"[:110]

    outcome, thread = "accepted", threading.Thread(target=other)
    thread.start()
    begun.wait()
    took = seconds(attempt)
    done.set()
    thread.join()
    return outcome, took * 1000, float(np.diff(stamps).max()) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("schemas", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--every", type=int, default=20, help="take every nth schema")
    parser.add_argument("--extra", type=int, default=48, help="tokens above each schema's minimum")
    arguments = parser.parse_args()

    warnings.simplefilter("ignore", unspool.UnspoolWarning)
    with unspool.load(arguments.model, backend="native") as engine:
        first = seconds(lambda: engine.generate(PROMPT, constraint=unspool.JsonSchema({"type": "null"})))
        print(f"{hardware()}, {engine.info.precision}; the first constraint of a process takes {first:.2f} s")
        per_step(engine, read_rows(arguments.schemas)[:: arguments.every], arguments.extra)
        lines = [(name, *beside_a_stream(engine, build)) for name, build in hard_inputs().items()]
        print(table(["Input", "Outcome", "ms", "Longest gap in another stream, ms"], lines))


if __name__ == "__main__":
    main()

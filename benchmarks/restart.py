"""The first token of a long prompt after a restart with `cache_dir`, beside a cold one. Each run is a new process."""

import argparse
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import unspool
from benchmarks.timing import hardware, table, usable_cores


class Answer(NamedTuple):
    seconds: float
    cached_tokens: int
    closing_seconds: float
    bits: tuple


def answer(arguments: argparse.Namespace, cache_dir: str | None) -> Answer:
    settings = {"precision": arguments.precision, "threads": arguments.threads, "cache_dir": cache_dir}
    with unspool.load(arguments.model, **settings) as engine:
        prompt = random.Random(0).choices(range(100, engine.info.vocab_size // 2), k=arguments.tokens)
        started = time.perf_counter()
        chunks = engine.stream(prompt, max_tokens=8, temperature=0, ignore_eos=True, logprobs=5)
        first = next(chunks)
        seconds = time.perf_counter() - started
        result = [first, *chunks][-1].result
        started = time.perf_counter()
    bits = result.tokens, result.logprobs, result.top_logprobs
    return Answer(seconds, result.stats.cached_tokens, time.perf_counter() - started, bits)


def in_new_process(arguments: argparse.Namespace, cache_dir: str | None) -> Answer:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(answer, (arguments, cache_dir))


def drop_from_page_cache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--folder", help="A folder on the disk to measure; by default, that for temporary files.")
    arguments = parser.parse_args()

    runs: dict[str, list[Answer]] = {}
    for _ in range(arguments.repeats):
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            for name, cache_dir in ("Cold", None), ("Cold, and writing", folder), ("Restart", folder):
                runs.setdefault(name, []).append(in_new_process(arguments, cache_dir))
            files = [path for path in Path(folder).rglob("*") if path.is_file()]
            size = sum(path.stat().st_size for path in files)
            if hasattr(os, "posix_fadvise"):
                drop_from_page_cache(files)
                runs.setdefault("Restart, files not in the page cache", []).append(in_new_process(arguments, folder))

    cold, rows = runs["Cold"], []
    for name, answers in runs.items():
        share = statistics.median(each.seconds / other.seconds for each, other in zip(answers, cold, strict=True))
        seconds = statistics.median(each.seconds for each in answers)
        closing = statistics.median(each.closing_seconds for each in answers)
        is_same = all(each.bits == cold[0].bits for each in answers)
        rows.append([name, seconds, f"{share:.1%}", answers[0].cached_tokens, closing, "yes" if is_same else "NO"])
    print(f"{arguments.model} at {arguments.precision}, {arguments.threads} threads on {hardware()}")
    print(f"{arguments.tokens:,} tokens take {size / 1e6:,.0f} MB on disk.\n")
    print(table(["", "Seconds to the first token", "Of cold", "Cached tokens", "Seconds to close", "Same bits"], rows))


if __name__ == "__main__":
    main()

"""What one request costs the others: long prompts, many conversations, huge text and a hard constraint.

python -m benchmarks.neighbours {prompts,conversations,huge,constraint} [--model ID]
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import unspool
from benchmarks.timing import Measured, hardware, paired_ratio, seconds, status_bytes, table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEMORY_CAP = 2 * 10**9


def random_ids(rng, count):
    return [rng.randrange(100, 40_000) for _ in range(count)]


def short_request(engine):
    return seconds(lambda: engine.generate("One two", max_tokens=2))


def prompts(engine, arguments):
    """Two prompts of 4,000 tokens, with and without a short request that comes while they run."""
    rng = random.Random(0)

    def run(interrupted):
        engine.clear_cache()
        started = time.perf_counter()
        with ThreadPoolExecutor(2) as pool:
            futures = [pool.submit(engine.generate, random_ids(rng, 4000), max_tokens=1) for _ in range(2)]
            time.sleep(0.5)
            wait = short_request(engine) if interrupted else None
            for future in futures:
                future.result()
        return time.perf_counter() - started, wait

    rounds = [(run(False)[0], *run(True)) for _ in range(arguments.repeats)]
    alone, beside, waits = (Measured(column) for column in zip(*rounds, strict=True))
    return [
        ("The long prompts alone, s", alone),
        ("With the short request, as a ratio", paired_ratio(beside, alone)),
        ("The short request, s", waits),
        ("As a share of the long prompts' time", paired_ratio(waits, beside)),
    ]


def conversations(engine, arguments):
    """Each of three turns is 20 new ids and 4 generated."""
    rng = random.Random(0)
    histories, rows = [[] for _ in range(arguments.conversations)], []
    for turn in range(1, 4):
        requests = [history + random_ids(rng, 20) for history in histories]
        results = engine.generate_batch(requests, max_tokens=4, ignore_eos=True, speculate=False)
        # The last token of an output was never fed.
        reused = sum(r.stats.cached_tokens >= len(history) - 1 for r, history in zip(results, histories, strict=True))
        histories = [request + result.tokens for request, result in zip(requests, results, strict=True)]
        if turn > 1:
            rows.append((f"Reused their history in turn {turn}", f"{reused} of {len(histories)}"))
    report = engine.load_report()
    return [*rows, ("Bytes cached", f"{report.used_bytes:,} of {engine.info.cache_bytes:,}")]


@contextmanager
def neighbour(engine):
    """Makes short requests without pause, and yields the seconds that each took."""
    waits, done = [], threading.Event()

    def ask():
        while not done.is_set():
            waits.append(short_request(engine))

    thread = threading.Thread(target=ask)
    thread.start()
    try:
        yield waits
    finally:
        done.set()
        thread.join()


def beside_a_neighbour(engine, name, work):
    with neighbour(engine) as waits:
        started, outcome = time.perf_counter(), "done"
        try:
            work()
        except unspool.InputError:
            outcome = "refused"
        taken = time.perf_counter() - started
    return name, f"{outcome} in {taken:.2f} s; the neighbour's longest request took {max(waits, default=0):.2f} s"


def cap_memory():
    """RLIMIT_DATA counts all that is allocated, as a container does, but no mapped file."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))


def huge(engine, arguments):
    text = "The river ran on. " * (10**8 // 18)
    cut = {"truncate": "keep_end", "max_prompt_tokens": 50, "max_tokens": 2}
    cases = {
        "A prompt with truncate": lambda: engine.generate(text, **cut),
        "A message with truncate": lambda: engine.generate([{"role": "user", "content": text}], **cut),
        "A prompt": lambda: engine.generate(text),
        "A prefix": lambda: engine.generate("One", prefix=text),
        "A continuation": lambda: engine.score("One", [text]),
    }
    short_request(engine)
    rows = [("A short request alone, s", short_request(engine))]
    rows += [beside_a_neighbour(engine, name, work) for name, work in cases.items()]
    rows.append(("Peak memory, MB", status_bytes("VmHWM") / 1e6))

    def batch_job(middle):
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
            lines = ({"prompt": "One"}, {"prompt": middle}, {"prompt": middle, **cut}, {"prompt": "Two"})
            source.write_text("".join(json.dumps(line) + "\n" for line in lines))
            command = [sys.executable, "-m", "unspool", "batch", "-m", arguments.model, "--max-tokens", "2"]
            taken = seconds(lambda: subprocess.run([*command, source, "-o", output], capture_output=True, check=False))
            return taken, [json.loads(line)["finish_reason"] for line in output.read_text().splitlines()]

    (usual, _), (taken, reasons) = batch_job("Three"), batch_job(text)
    return [*rows, ("A batch row, refused or cut", f"{(taken - usual) / 2:.2f} s more for each; {', '.join(reasons)}")]


def constraint(engine, arguments):
    story = [{"role": "user", "content": "Write a long story about a river."}]
    cases = {
        "Free text": None,
        "Lines, as a regex": unspool.Regex(r"(.{1,80}\n?){1,50}"),
        "Lines, as GBNF": unspool.Grammar('root ::= ([^\\n]{1,80} "\\n"?){1,50}'),
        "An ambiguous grammar": unspool.Grammar('root ::= . root root "!" | [a-z ]+ | "(" root ")" root'),
    }
    short_request(engine)
    rows = [("A short request alone, s", short_request(engine))]
    lengths = []

    def write(rule):
        lengths.append(len(engine.generate(story, constraint=rule, max_tokens=60, speculate=False).tokens))

    warnings.simplefilter("ignore", unspool.UnspoolWarning)
    for name, rule in cases.items():
        _, outcome = beside_a_neighbour(engine, name, partial(write, rule))
        rows.append((name, f"{lengths.pop() if lengths else 0} tokens {outcome}"))
    return rows


def main():
    tasks = {task.__name__: task for task in (prompts, conversations, huge, constraint)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--conversations", type=int, default=1000)
    arguments = parser.parse_args()
    if arguments.task == "huge":
        cap_memory()
    with unspool.load(arguments.model, cache_bytes=2**32 if arguments.task == "conversations" else None) as engine:
        print(table([f"{arguments.model} on {hardware()}", ""], tasks[arguments.task](engine, arguments)))


if __name__ == "__main__":
    main()

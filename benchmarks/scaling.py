"""Whether the gains hold at scale: a 1B-class model, ten times the prompt, and ten times the requests.

`size` runs a random checkpoint with the shape of Llama 3.2 1B against llama.cpp; it takes 8 GB in the user's cache.
`growth` runs `--model`, each case in a fresh process, and gives the memory that the case adds to a loaded engine.
"""

import argparse
from pathlib import Path

from benchmarks.peers import SMALL_MODEL, note, tasks, workers
from benchmarks.peers.race import contenders, race
from benchmarks.peers.runner import Job, Runner
from benchmarks.random_models import open_model
from benchmarks.timing import hardware, status_bytes, table, usable_cores, write_json
from unspool.checkpoint import Checkpoint, open_checkpoint

ENGINES = ["unspool-int8", "llama.cpp-Q8_0", "unspool-int4", "llama.cpp-Q4_0"]
# Title, task, prompts, tokens in, tokens out.
SIZE_ROWS = [
    ("One stream, 16 in and 32 out", tasks.output_rate, 1, 16, 32),
    ("Prefill of 256", tasks.prefill_rate, 1, 256, 1),
    ("16 streams, 16 in and 16 out", tasks.output_rate, 16, 16, 16),
]
# Title, and the prompts, tokens in and tokens out of the small and the large case.
GROWTH_ROWS = [
    ("A prompt of 400 tokens, then of 4,000", (1, 400, 16), (1, 4000, 16)),
    ("16 requests of 32 in and 16 out, then 160", (16, 32, 16), (160, 32, 16)),
]


def measure_size(names: list[str], threads: int, repeats: int) -> dict:
    checkpoint = open_model("random-llama-3.2-1b")
    results = {}
    with workers(checkpoint, names, threads) as engines:
        for title, task, count, length, new_tokens in SIZE_ROWS:
            note(title)
            job = Job(tasks.random_prompts(count, length, checkpoint.config["vocab_size"]), new_tokens)
            results[title] = race(contenders(engines, task, job), repeats, always=names)
    pairs = [pair for pair in (ENGINES[:2], ENGINES[2:]) if set(pair) <= set(engines)]
    lines = []
    for title, row in results.items():
        ratios = [f"{row[ours].measured.median / row[theirs].measured.median:.2f}×" for ours, theirs in pairs]
        lines.append([title, *(row[name].measured for name in engines), *ratios])
    print(table(["Random 1B model, tokens/s", *engines, *(" to ".join(pair) for pair in pairs)], lines), end="\n\n")
    return results


def cost(runner: Runner, job: Job) -> tuple[float, float]:
    """The job's seconds, and the megabytes by which it raises the process's memory at its peak (Linux only)."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status_bytes("VmRSS")
    return tasks.cold_seconds(runner, job), (status_bytes("VmHWM") - before) / 1e6


def measure_growth(checkpoint: Checkpoint, names: list[str], threads: int) -> list[dict]:
    results = []
    with workers(checkpoint, names, threads) as engines:
        for title, *cases in GROWTH_ROWS:
            note(title)
            jobs = [Job(tasks.random_prompts(n, size, checkpoint.config["vocab_size"]), new) for n, size, new in cases]
            for name, worker in engines.items():
                costs = []
                for job in jobs:
                    costs.append(worker.call(cost, job))
                    worker.close()
                times, megabytes = zip(*costs, strict=True)
                results.append({"work": title, "engine": name, "seconds": times, "megabytes": megabytes})
    lines = [
        [r["work"], r["engine"], *r["seconds"], f"{r['seconds'][1] / r['seconds'][0]:.1f}×", *r["megabytes"]]
        for r in results
    ]
    print(table([checkpoint.name, "Engine", "Small, s", "Large, s", "Growth", "Small, MB", "Large, MB"], lines))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["size", "growth"], default=["size", "growth"])
    parser.add_argument("--model", default=SMALL_MODEL, help="the model for `growth`")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES[:2])
    parser.add_argument("--repeats", type=int, default=3, help="for `size`")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()

    print(f"{arguments.threads} threads on {hardware()}\n")
    report = {"threads": arguments.threads}
    if "size" in arguments.parts:
        report["size"] = measure_size(arguments.engines, arguments.threads, arguments.repeats)
    if "growth" in arguments.parts:
        report["growth"] = measure_growth(open_checkpoint(arguments.model), arguments.engines, arguments.threads)
    if arguments.json:
        write_json(arguments.json, report)


if __name__ == "__main__":
    main()

"""The memory of a first load beside the file that it packs, and the cache that windows save. Linux only.

Each load is a fresh process with an empty cache of packed weights, in which torch cannot be imported.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import unspool
from benchmarks.peers import note, tasks
from benchmarks.random_models import open_model
from benchmarks.timing import hardware, status_bytes, table
from unspool.checkpoint import cache_folder

MODELS = ["ibm-granite/granite-4.0-350m", "ibm-granite/granite-3.1-1b-a400m-instruct", "random-qwen3.5-0.8b"]
WINDOWED, POSITIONS = "random-gemma-3-1b", 8000


def first_load(folder: Path, precision: str) -> tuple[float, float, float]:
    """Seconds, and the megabytes of the packed file and of the process at its peak, the file's mapping included."""
    sys.modules["torch"] = None
    with tempfile.TemporaryDirectory(dir=cache_folder()) as empty:
        os.environ["UNSPOOL_CACHE"] = empty
        start = time.perf_counter()
        with unspool.load(folder, precision=precision) as engine:
            return time.perf_counter() - start, engine.backend.weight_bytes / 1e6, status_bytes("VmHWM") / 1e6


def measure_loads(models: list[str]) -> str:
    lines = []
    for model in models:
        for precision in ("int8", "int4"):
            note(f"{model} at {precision}")
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, packed, peak = process.submit(first_load, open_model(model).folder, precision).result()
            lines.append([model, precision, seconds, packed, peak, peak - packed])
    return table(["First load", "Precision", "Seconds", "Packed, MB", "Peak, MB", "Difference, MB"], lines)


def measure_windows() -> str:
    checkpoint = open_model(WINDOWED)
    config, peak = checkpoint.config, 0
    every_position = POSITIONS * config["num_hidden_layers"] * 4 * config["num_key_value_heads"] * config["head_dim"]
    with unspool.load(checkpoint.folder) as engine:
        backend, forward = engine.backend, engine.backend.forward

        def watched(feeds):
            nonlocal peak
            peak = max(peak, backend.used_bytes() + sum(map(backend.bytes_to_feed, feeds)))
            return forward(feeds)

        backend.forward = watched
        (prompt,) = tasks.random_prompts(1, POSITIONS - 64, config["vocab_size"])
        engine.generate(prompt, max_tokens=64, ignore_eos=True)
        sizes = {"Every position": every_position, "At the peak": peak, "Kept afterwards": backend.used_bytes()}
    lines = [[name, size / 1e6, f"{size / every_position:.0%}"] for name, size in sizes.items()]
    return table([f"Cache of {WINDOWED} at {POSITIONS:,} positions", "MB", "Share"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["loads", "windows"], default=["loads", "windows"])
    parser.add_argument("--models", nargs="+", default=MODELS, help="for `loads`")
    arguments = parser.parse_args()

    print(hardware())
    if "loads" in arguments.parts:
        print(f"\n{measure_loads(arguments.models)}")
    if "windows" in arguments.parts:
        print(f"\n{measure_windows()}")


if __name__ == "__main__":
    main()

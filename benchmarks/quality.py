"""Mean KL divergence from transformers in float32, for our precisions and the peers'.

The text is cut into windows of 512 tokens, and the second half of each is scored. The published figures use the
start of WikiText-2's test split (Merity et al., CC BY-SA).
"""

import argparse
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.peers import DEFAULT_MODEL, ENGINES, note, workers
from benchmarks.peers.runner import Runner, cached
from benchmarks.peers.transformers_runner import LEAN
from benchmarks.peers.worker import Worker
from benchmarks.timing import table, usable_cores, write_json
from unspool.checkpoint import Checkpoint, open_checkpoint

WINDOW = 512
SCORED = WINDOW // 2
DEFAULT_WINDOWS = 4
REFERENCE = "transformers-float32"
COMPARED = [name for name in ENGINES if name.startswith(("unspool-int", "llama.cpp-Q", "llama.cpp-I", "ik_"))]


@dataclass(frozen=True)
class Quality:
    kl: float
    """In nats."""
    standard_error: float
    same_best: float
    """The share of positions at which the most likely token is the reference's."""


def read_windows(checkpoint: Checkpoint, text: Path, count: int, length: int = WINDOW) -> list[list[int]]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    tokens = tokenizer.encode(text.read_text("utf-8-sig"), add_special_tokens=False).ids
    if len(tokens) < count * length:
        raise SystemExit(f"{text} has {len(tokens)} tokens, and {count * length} are needed")
    return [tokens[start : start + length] for start in range(0, count * length, length)]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def save_reference(runner: Runner, windows: list[list[int]], path: Path) -> None:
    np.save(path, np.stack([log_softmax(runner.logits(window, SCORED)) for window in windows]))


def compare_with_reference(runner: Runner, windows: list[list[int]], path: Path) -> Quality:
    divergences, agreements = [], []
    for window, references in zip(windows, np.load(path, mmap_mode="r"), strict=True):
        for reference, logits in zip(references, runner.logits(window, SCORED), strict=True):
            divergences.append((np.exp(reference) * (reference - log_softmax(logits))).sum(dtype=np.float64))
            agreements.append(reference.argmax() == logits.argmax())
    error = np.std(divergences) / len(divergences) ** 0.5
    return Quality(float(np.mean(divergences)), float(error), float(np.mean(agreements)))


def reference_file(checkpoint: Checkpoint, windows: list[list[int]], threads: int) -> Path:
    def build(path: Path) -> None:
        note("Computing the reference, which is kept for later runs")
        with workers(checkpoint, [REFERENCE], threads) as reference:
            reference[REFERENCE].call(save_reference, windows, path, setting=LEAN)

    return cached(checkpoint, f"reference-{hashlib.sha256(repr(windows).encode()).hexdigest()[:12]}.npy", build)


def measure(
    checkpoint: Checkpoint, engines: Mapping[str, Worker], text: Path, count: int, threads: int
) -> dict[str, Quality]:
    windows = read_windows(checkpoint, text, count)
    path = reference_file(checkpoint, windows, threads)
    results = {}
    for name, worker in engines.items():
        results[name] = worker.call(compare_with_reference, windows, path)
        worker.close()  # They do not all fit in memory at once.
        note(f"KL of {name}: {results[name].kl:.5f}")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 text file")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    choices = [name for name, (runner, _) in ENGINES.items() if runner.gives_logits]
    parser.add_argument("--engines", nargs="+", choices=choices, default=COMPARED)
    parser.add_argument("--windows", type=int, default=DEFAULT_WINDOWS)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()

    checkpoint = open_checkpoint(arguments.model)
    with workers(checkpoint, arguments.engines, arguments.threads) as engines:
        results = measure(checkpoint, engines, arguments.text, arguments.windows, arguments.threads)
    print(f"{arguments.model}, {arguments.windows * SCORED:,} positions of {arguments.text.name}\n")
    rows = [(name, q.kl, q.standard_error, f"{q.same_best:.1%}") for name, q in results.items()]
    print(table(["Engine", "Mean KL, nats", "Standard error", "Same best token"], rows))
    if arguments.json:
        write_json(arguments.json, {"model": arguments.model, "windows": arguments.windows, "quality": results})


if __name__ == "__main__":
    main()

"""A long prompt beside the peers: its rate, one stream's rate after it, the KL at its end, and our cache's size.

Such a prompt costs minutes, so each engine and setting computes it once, and all the figures come from that. They take
turns at each piece of it, so that a change in the machine's speed falls on all alike. The KL is from transformers in
float32, over the prompt's last 256 positions.

On Granite, ik_llama.cpp 8337e4c scales the whole residual stream where the model scales only each layer's output. That
costs the same, so its rates hold, but its logits are wrong: take Q8_0's KL from llama.cpp there.
"""

import argparse
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import quality
from benchmarks.peers import ENGINES, note, tasks, workers
from benchmarks.peers.race import is_ours
from benchmarks.peers.runner import Job, Runner
from benchmarks.timing import Measured, alternate, hardware, paired_ratio, table, usable_cores, write_json
from unspool.checkpoint import open_checkpoint

PIECE = 1024
"""A multiple of the peers' batch of 512, so that they compute the prompt just as they would in one call."""


@dataclass
class Figures:
    engine: str
    setting: str
    prompt: float
    stream: Measured
    divergence: quality.Quality | None

    @property
    def name(self) -> str:
        return f"{self.engine} ({self.setting})" if self.setting else self.engine


def expect(runner: Runner, job: Job) -> None:
    runner.reset(job)


def cache_bytes(runner: Runner) -> int:
    with runner.engine.borrow_backend() as backend:
        return backend.used_bytes()


def bytes_at_16_bits(config: dict) -> int:
    """For one position of a model whose layers all attend to the whole context."""
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    return 4 * config.get("num_key_value_heads", heads) * head_size * config["num_hidden_layers"]


def prompt_rates(calls: dict, prompt: list[int]) -> dict:
    starts = range(0, len(prompt), PIECE)

    def pieces(call):
        for start in starts:
            yield call(tasks.time_extension, prompt[: start + PIECE], min(PIECE, len(prompt) - start))

    measured = alternate({key: partial(next, pieces(call)) for key, call in calls.items()}, len(starts), warmups=0)
    return {key: len(prompt) / sum(seconds.samples) for key, seconds in measured.items()}


def markdown(results: list[Figures]) -> str:
    lines = []
    for each in results:
        kl = (each.divergence.kl, each.divergence.standard_error) if each.divergence else (None, None)
        lines.append([each.name, each.prompt, each.stream, *kl])
    parts = [table(["Engine", "The prompt, tokens/s", "One stream, tokens/s", "KL, nats", "Standard error"], lines)]
    if peers := [each for each in results if not is_ours(each.engine)]:
        reader, writer = max(peers, key=lambda each: each.prompt), max(peers, key=lambda each: each.stream.median)
        lines = []
        for ours in (each for each in results if is_ours(each.engine)):
            lines.append(["The prompt", ours.name, reader.name, ours.prompt / reader.prompt])
            lines.append(["One stream", ours.name, writer.name, paired_ratio(ours.stream, writer.stream)])
        parts.append(table(["Work", "Of", "To the fastest peer", "Ratio"], lines))
    return "\n\n".join(parts)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 text file, whose start is the prompt")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--positions", type=int, default=8000)
    choices = [name for name, (runner, _) in ENGINES.items() if runner.depth_settings]
    parser.add_argument("--engines", nargs="+", choices=choices, default=["unspool-int8", "ik_llama.cpp-Q8_0"])
    parser.add_argument("--skip", nargs="+", default=[], help="leave out the settings with these words, such as F16")
    parser.add_argument("--tokens", type=int, default=16, help="how many are timed in each turn of the stream")
    parser.add_argument("--repeats", type=int, default=7, help="the stream's turns")
    parser.add_argument("--no-kl", action="store_true", help="leave out the KL, whose first run takes minutes")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--json", type=Path, help="write every sample to this file")
    arguments = parser.parse_args()
    if arguments.positions < quality.SCORED:
        parser.error(f"--positions must be at least {quality.SCORED}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    checkpoint = open_checkpoint(arguments.model)
    windows = quality.read_windows(checkpoint, arguments.text, 1, arguments.positions)
    reference = None if arguments.no_kl else quality.reference_file(checkpoint, windows, arguments.threads)
    job = Job(windows, arguments.tokens + 1)
    with workers(checkpoint, arguments.engines, arguments.threads) as engines:
        calls = {
            (name, setting): partial(worker.call, setting=setting)
            for name, worker in engines.items()
            for setting in worker.runner.depth_settings
            if not any(word in setting for word in arguments.skip)
        }
        for call in calls.values():
            call(expect, job)
        prompts = prompt_rates(calls, windows[0])
        note(f"The prompt: {prompts}")
        sizes = {name: engines[name].call(cache_bytes) / arguments.positions for name in filter(is_ours, engines)}
        turns = {key: partial(call, tasks.decode_rate, job) for key, call in calls.items()}
        streams = alternate(turns, arguments.repeats, warmups=0)
        results = []
        for key, call in calls.items():
            is_scored = reference and engines[key[0]].runner.gives_logits
            divergence = call(quality.compare_with_reference, windows, reference) if is_scored else None
            results.append(Figures(*key, prompts[key], streams[key], divergence))

    print(f"{arguments.model} at {arguments.positions:,} positions, {arguments.threads} threads on {hardware()}\n")
    print(markdown(results), end="\n\n")
    full = bytes_at_16_bits(checkpoint.config)
    for name, size in sizes.items():
        print(f"The cache of {name} takes {size:,.0f} bytes a position, {size / full:.1%} of {full:,} at 16 bits.")
    if arguments.json:
        setup = {"model": arguments.model, "positions": arguments.positions, "threads": arguments.threads}
        write_json(arguments.json, {**setup, "results": results, "cache_bytes": sizes, "bytes_at_16_bits": full})


if __name__ == "__main__":
    main()

"""Decoding speed with speculation on and off, for each category of a file of prompts.

The file is JSONL with `category` and `prompt`; the published figures use Spec-Bench (Xia et al., Apache-2.0). Only
decoding is timed: the tokens after the first. Both ways must give the same tokens. The memory of predictions starts
empty and sees each prompt once, with the categories taking turns.

Half of the plain answer is timed before the drafted one and half after it, so that a drift in the machine's speed
cancels. The two halves do the same work for a token, so the gap between their rates shows the noise.
"""

import argparse
import json
import random
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.peers import DEFAULT_MODEL, note
from benchmarks.peers.unspool_runner import PRECISION_HELP, load
from benchmarks.timing import hardware, table, usable_cores, write_json

OPEN_ENDED = ("writing", "roleplay", "humanities", "qa")
"""The categories of Spec-Bench whose answers have the least to copy."""


@dataclass
class Totals:
    prompts: int = 0
    tokens: int = 0
    steps: int = 0
    drafted: int = 0
    accepted: int = 0
    seconds_on: float = 0.0
    seconds_off: float = 0.0
    gaps: list[float] = field(default_factory=list)
    """For each prompt, the slower plain half's time for a token over the faster half's."""

    def cells(self) -> list:
        if not self.tokens:
            return [self.prompts, 0, *[None] * 6]
        rates = [self.tokens / self.seconds_off, self.tokens / self.seconds_on]
        ratio = f"{self.seconds_off / self.seconds_on:.2f}×"
        noise = f"{statistics.mean(self.gaps) - 1:.0%}" if self.gaps else None
        drafts = [self.tokens / self.steps, f"{self.accepted} of {self.drafted}"]
        return [self.prompts, self.tokens, *rates, ratio, noise, *drafts]


def sample_prompts(path: Path, count: int, wanted: list[str] | None = None) -> dict[str, list[str]]:
    """A seeded sample of each category. A larger count extends a smaller one's sample."""
    categories = defaultdict(list)
    for line in path.read_bytes().splitlines():
        if line.strip():
            row = json.loads(line)
            categories[row["category"]].append(row["prompt"])
    for prompts in categories.values():
        random.Random(0).shuffle(prompts)
    if unknown := set(wanted or ()) - set(categories):
        raise SystemExit(f"{path} has no category {', '.join(sorted(unknown))}")
    return {category: categories[category][:count] for category in wanted or categories}


def decoding_seconds(result) -> float:
    return result.stats.seconds - result.stats.seconds_to_first_token


def add_prompt(totals: Totals, engine, prompt: str, max_tokens: int) -> None:
    ids = engine.encode([{"role": "user", "content": prompt}])
    # The first half computes the prompt, which is not timed. Only "auto" teaches the memory.
    first = engine.generate(ids, max_tokens=max_tokens // 2, temperature=0, speculate=False)
    on = engine.generate(ids, max_tokens=max_tokens, temperature=0, speculate="auto")
    # The second half starts one token back, since its first is not timed. A short answer is just timed again.
    done = first.tokens[:-1] if len(on.tokens) > len(first.tokens) else []
    second = engine.generate(ids + done, max_tokens=max_tokens - len(done), temperature=0, speculate=False)
    if on.tokens != done + second.tokens:
        raise RuntimeError(f"speculation changed the answer to {prompt[:60]!r}")
    totals.prompts += 1
    if len(on.tokens) < 2:
        return
    halves = [(decoding_seconds(half), len(half.tokens) - 1) for half in (first, second)]
    plain_seconds, plain_tokens = map(sum, zip(*halves, strict=True))
    faster, slower = sorted(seconds / tokens for seconds, tokens in halves)
    totals.gaps.append(slower / faster)
    totals.tokens += len(on.tokens) - 1
    totals.steps += on.stats.model_calls - 1
    totals.drafted += on.stats.drafted_tokens
    totals.accepted += on.stats.accepted_tokens
    totals.seconds_on += decoding_seconds(on)
    totals.seconds_off += plain_seconds / plain_tokens * (len(on.tokens) - 1)


def mean_ratio(results: Iterable[Totals]) -> float:
    return statistics.geometric_mean(each.seconds_off / each.seconds_on for each in results if each.tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hub id, a folder or a GGUF file")
    parser.add_argument("--draft-model")
    parser.add_argument("--precision", help=PRECISION_HELP)
    parser.add_argument("--categories", nargs="+", help="all by default")
    parser.add_argument("--sample", type=int, default=3, help="prompts of each category")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()

    if arguments.max_tokens < 4:
        parser.error("--max-tokens must be at least 4, since each half is timed from its second token")
    sample = sample_prompts(arguments.prompts, arguments.sample, arguments.categories)
    results = {category: Totals() for category in sample}
    loading = {"precision": arguments.precision, "threads": arguments.threads, "draft_model": arguments.draft_model}
    with load(arguments.model, **loading) as engine:
        loading["precision"] = arguments.precision or engine.info.precision
        engine.generate("Warm up, warm up, warm up", max_tokens=16)
        engine.clear_cache()
        for turn in range(arguments.sample):
            for category, totals in results.items():
                for prompt in sample[category][turn : turn + 1]:
                    add_prompt(totals, engine, prompt, arguments.max_tokens)
            note(f"{turn + 1} of each: {mean_ratio(results.values()):.2f}×")
    print(f"{arguments.model} at {loading['precision']}, {arguments.threads} threads on {hardware()}\n")
    header = ["Category", "Prompts", "Tokens", "Off, tokens/s", "On, tokens/s", "Ratio", "Noise"]
    header += ["Tokens a step", "Drafts accepted"]
    print(table(header, [[category, *totals.cells()] for category, totals in results.items()]))
    print(f"\nGeometric mean of the categories: {mean_ratio(results.values()):.2f}×")
    if set(OPEN_ENDED) <= set(results):
        print(f"Of the open-ended ones ({', '.join(OPEN_ENDED)}): {mean_ratio(map(results.get, OPEN_ENDED)):.2f}×")
    if arguments.json:
        write_json(arguments.json, {"model": arguments.model, **loading, "categories": results})


if __name__ == "__main__":
    main()

"""Decoding speed with speculation on and off, for each category of a file of prompts.

The file is JSONL with `category` and `prompt`; the published figures use Spec-Bench (Xia et al., Apache-2.0). Only
decoding is timed: the tokens after the first. Both ways must give the same tokens. The memory of
predictions starts empty and sees each prompt once, with the categories taking turns.
"""

import argparse
import json
import random
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import unspool
from benchmarks.peers import DEFAULT_MODEL, note
from benchmarks.timing import hardware, table, usable_cores, write_json


@dataclass
class Totals:
    prompts: int = 0
    tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    seconds_on: float = 0.0
    seconds_off: float = 0.0

    def cells(self) -> list:
        if not self.tokens:
            return [self.prompts, 0, None, None, None, None]
        rates = [self.tokens / self.seconds_off, self.tokens / self.seconds_on]
        ratio = f"{self.seconds_off / self.seconds_on:.2f}×"
        return [self.prompts, self.tokens, *rates, ratio, f"{self.accepted} of {self.drafted}"]


def sample_prompts(path: Path, count: int) -> dict[str, list[str]]:
    """A seeded sample of each category. A larger count extends a smaller one's sample."""
    categories = defaultdict(list)
    for line in path.read_bytes().splitlines():
        if line.strip():
            row = json.loads(line)
            categories[row["category"]].append(row["prompt"])
    for prompts in categories.values():
        random.Random(0).shuffle(prompts)
    return {category: prompts[:count] for category, prompts in categories.items()}


def add_prompt(totals: Totals, engine, prompt: str, max_tokens: int) -> None:
    chat = [{"role": "user", "content": prompt}]
    # Whichever way goes first computes the prompt, which is not timed. Only "auto" teaches the memory.
    ways = [False, "auto"] if totals.prompts % 2 else ["auto", False]
    results = {way: engine.generate(chat, max_tokens=max_tokens, speculate=way) for way in ways}
    on, off = results["auto"], results[False]
    if on.tokens != off.tokens:
        raise RuntimeError(f"speculation changed the answer to {prompt[:60]!r}")
    totals.prompts += 1
    totals.tokens += len(off.tokens) - 1
    totals.drafted += on.stats.drafted_tokens
    totals.accepted += on.stats.accepted_tokens
    totals.seconds_on += on.stats.seconds - on.stats.seconds_to_first_token
    totals.seconds_off += off.stats.seconds - off.stats.seconds_to_first_token


def mean_ratio(results: dict[str, Totals]) -> float:
    return statistics.geometric_mean(each.seconds_off / each.seconds_on for each in results.values() if each.tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--draft-model")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--categories", nargs="+", help="all by default")
    parser.add_argument("--sample", type=int, default=3, help="prompts of each category")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()

    sample = sample_prompts(arguments.prompts, arguments.sample)
    if unknown := set(arguments.categories or ()) - set(sample):
        parser.error(f"{arguments.prompts} has no category {', '.join(sorted(unknown))}")
    results = {category: Totals() for category in arguments.categories or sample}
    loading = {"precision": arguments.precision, "threads": arguments.threads, "draft_model": arguments.draft_model}
    with unspool.load(arguments.model, **loading) as engine:
        engine.generate("Warm up, warm up, warm up", max_tokens=16)
        engine.clear_cache()
        for turn in range(arguments.sample):
            for category, totals in results.items():
                for prompt in sample[category][turn : turn + 1]:
                    add_prompt(totals, engine, prompt, arguments.max_tokens)
            note(f"{turn + 1} of each: {mean_ratio(results):.2f}×")
    print(f"{arguments.model} at {arguments.precision}, {arguments.threads} threads on {hardware()}\n")
    header = ["Category", "Prompts", "Tokens", "Off, tokens/s", "On, tokens/s", "Ratio", "Drafts accepted"]
    print(table(header, [[category, *totals.cells()] for category, totals in results.items()]))
    print(f"\nGeometric mean of the categories: {mean_ratio(results):.2f}×")
    if arguments.json:
        write_json(arguments.json, {"model": arguments.model, **loading, "categories": results})


if __name__ == "__main__":
    main()

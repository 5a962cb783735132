"""What a workspace adds to the time of a token: python -m benchmarks.workspace FOLDER TEXT."""

import argparse
import time
from functools import partial
from pathlib import Path

import unspool
from benchmarks.timing import alternate, hardware, paired_ratio, table
from unspool.workspace import Routing, attach
from unspool.workspace.text import read_text

ROUTINGS = {
    "Budget 0": Routing(budget=0),
    "The controller's default": Routing(),
    "Four forced rounds": Routing(actions=["mix", "read", "transform", "read"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a trained workspace")
    parser.add_argument("text", type=Path, help="held-out text, which gives the prompts")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=15)
    arguments = parser.parse_args()

    plain = unspool.load(arguments.model, backend=arguments.backend)
    routed = attach(plain, arguments.folder)
    tokens, length = plain.encode(read_text(arguments.text)), arguments.prompt_tokens
    prompts = [tokens[stream * length : (stream + 1) * length] for stream in range(arguments.streams)]
    edits = {name: [] for name in ["Backbone alone", *ROUTINGS]}

    def step_milliseconds(name: str) -> float:
        engine, routing = (routed, ROUTINGS[name]) if name in ROUTINGS else (plain, None)
        engine.generate_batch(prompts, max_tokens=1, routing=routing)  # The timed call finds its prompts cached.
        options = {"max_tokens": arguments.new_tokens, "ignore_eos": True, "speculate": False, "routing": routing}
        started = time.perf_counter()
        results = engine.generate_batch(prompts, temperature=0.8, seed=len(edits[name]), **options)
        elapsed = time.perf_counter() - started
        edits[name].append(sum(entry.get("edits", 0) for result in results for entry in result.trace))
        return 1000 * elapsed / arguments.new_tokens

    times = alternate({name: partial(step_milliseconds, name) for name in edits}, arguments.repeats)
    count = arguments.streams * arguments.new_tokens
    rows = [
        [name, sum(edits[name]) / len(edits[name]) / count, value, paired_ratio(value, times["Backbone alone"])]
        for name, value in times.items()
    ]
    print(f"{hardware()}, {plain.info.backend} {plain.info.precision}, {arguments.streams} stream(s)")
    print(table(["Routing", "Edits a token", "ms a step", "Ratio to the backbone"], rows))


if __name__ == "__main__":
    main()

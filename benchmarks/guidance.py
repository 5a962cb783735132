"""The cost of a guided token beside an unguided one: python -m benchmarks.guidance"""

import argparse
from functools import partial
from pathlib import Path

import unspool
from benchmarks.timing import alternate, hardware, paired_ratio, table, write_json
from unspool.media import Image, MediaVocab

PROMPT = "The lighthouse keeper climbed the stairs one last time, looked out over the dark water, and began to"
GUIDANCE = {"negative_prompt": "A story", "guidance_scale": 3}
SIDE = 8


def milliseconds_per_token(engine, **options):
    """After the first token, so that reading the prompts does not count."""
    engine.clear_cache()
    result = engine.generate(PROMPT, temperature=1, seed=0, speculate=False, **options)
    return 1000 * (result.stats.seconds - result.stats.seconds_to_first_token) / (len(result.tokens) - 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    engine = unspool.load(arguments.model, backend="native", precision=arguments.precision, defaults="none")
    # A text model costs the same whatever its ids mean, so 1,024 of them stand in for a codebook.
    vocab = MediaVocab(height=SIDE, width=SIDE, codes=range(engine.info.vocab_size)[-2048:-1024])
    cases = {
        "Text": {"max_tokens": SIDE * SIDE, "ignore_eos": True},
        "Image": {"constraint": Image(vocab, codes_done=0)},
    }
    contenders = {
        f"{name} {mode}": partial(milliseconds_per_token, engine, **options, **guidance)
        for name, options in cases.items()
        for mode, guidance in (("unguided", {}), ("guided", GUIDANCE))
    }
    times = alternate(contenders, arguments.repeats)
    pairs = {name: (times[f"{name} guided"], times[f"{name} unguided"]) for name in cases}
    print(f"{arguments.model}, {arguments.precision}, {hardware()}\n")
    rows = [(name, plain, guided, paired_ratio(guided, plain)) for name, (guided, plain) in pairs.items()]
    print(table(["Output", "Unguided, ms a token", "Guided, ms a token", "Ratio"], rows))
    if arguments.json:
        write_json(arguments.json, {"model": arguments.model, "precision": arguments.precision, **times})


if __name__ == "__main__":
    main()

"""Random constraints under random logits: each is refused up front, or its output passes an independent checker.

python -m benchmarks.fuzz [--count 20000] [--first 0]
"""

import argparse
import random
import re
import sys
import time
import warnings
from collections import Counter, defaultdict

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import unspool
from benchmarks.random_constraints import KINDS
from benchmarks.timing import table
from unspool.backends import from_function

OUTCOMES = ["refused", "valid", "out of work", "invalid", "failed midway"]
MIX = ["regex", "GBNF", "schema"] * 3 + ["Lark"]
STRATEGIES = [{"temperature": 1.0}] * 5 + [{}, {"beams": 2}, {"temperature": 1.0, "min_tokens": 1, "stop": "b"}]


def random_engine():
    """Its tokens span lexemes and split characters, as those of a real vocabulary do."""
    rng = random.Random(0)
    pieces = [*'aaabbc1270   \n"",:[]{}.-\\é日😀', "null", "true", '": ', '", "', "AB"]
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(
        vocab_size=512, special_tokens=["<end>"], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(("".join(rng.choices(pieces, k=8)) for _ in range(3000)), trainer)
    rows = np.random.default_rng(0).standard_normal((257, 512), dtype=np.float32) * 2
    rows[:, 0] += 2

    def logits(tokens):
        return rows[hash(tuple(tokens)) % len(rows)]

    return unspool.load(from_function(logits, vocab_size=512), tokenizer=core, eos_tokens=[0])


def smallest_budget(engine, constraint):
    try:
        engine.generate([1], constraint=constraint, max_tokens=0)
    except unspool.InputError as error:
        if found := re.search(r"max_tokens=(\d+) would do", str(error)):
            return int(found[1])
        raise
    return 0


def try_seed(engine, seed):
    """The kind of constraint, its outcome, and what to say about it."""
    rng = random.Random(seed)
    kind = MIX[seed % len(MIX)]
    case = KINDS[kind](rng)
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            constraint = case.build()
            least = smallest_budget(engine, constraint)
        except unspool.InputError as error:
            return kind, "refused", f"{case.source!r}: {error}"
        budget = max(1, least + rng.choice([0, 1, 2, rng.randint(3, 12), rng.randint(3, 40)]))
        options = {"max_tokens": budget, "seed": seed, **rng.choice(STRATEGIES)}
        try:
            result = engine.generate([1 + seed % 500], constraint=constraint, **options)
        except unspool.UnspoolError as error:
            return kind, "failed midway", f"{case.source!r} {options}: {error}"
    if len(result.tokens) > budget or not case.accepts(result.text):
        return kind, "invalid", f"{case.source!r} {options}: {result.text!r}"
    gave_up = any("ran out of work" in str(warning.message) for warning in caught)
    return kind, "out of work" if gave_up else "valid", repr(case.source)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--verbose", action="store_true", help="print every seed, with its CPU seconds")
    arguments = parser.parse_args()

    tallies = defaultdict(Counter)
    with random_engine() as engine:
        for seed in range(arguments.first, arguments.first + arguments.count):
            started = time.process_time()
            kind, outcome, detail = try_seed(engine, seed)
            tallies[kind][outcome] += 1
            if arguments.verbose or outcome in OUTCOMES[3:]:
                print(f"{seed}\t{time.process_time() - started:.2f}\t{kind}\t{outcome}\t{detail[:600]}", flush=True)
    total = tallies["all"] = sum(tallies.values(), Counter())
    print(table(["", *OUTCOMES], [[kind, *(tally[name] for name in OUTCOMES)] for kind, tally in tallies.items()]))
    print("An output that is `out of work` is valid too: it ends with the completion that was held.")
    sys.exit(any(total[name] for name in OUTCOMES[3:]))


if __name__ == "__main__":
    main()

"""What particles gain, and what they, `ban` and a batched `from_stateful` cost.

    python -m benchmarks.strategies toys
    python -m benchmarks.strategies routing --data bfcl.jsonl
    python -m benchmarks.strategies costs --data wikitext2-valid.txt
    python -m benchmarks.strategies stateful

bfcl.jsonl holds requests of the Berkeley Function Calling Leaderboard, each with `messages`, `tools` and `answer`.
"""

import argparse
import itertools
import json
import re
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

import unspool
from benchmarks.timing import STEP_COST_COLUMNS, Measured, alternate, hardware, paired_ratio, seconds, step_cost, table
from unspool.backends import from_function, from_stateful

STORY = "The lighthouse keeper climbed the stairs one last time, looked out over the dark water, and began to"
METHODS = {
    "Masking, greedy": {},
    "Masking, sampled": {"temperature": 1},
    "4 beams": {"beams": 4, "length_penalty": 0},
    "4 particles": {"particles": 4},
    "16 particles": {"particles": 16},
}


class Letters:
    pieces = ("", *"abcd")

    def encode(self, text):
        return [self.pieces.index(letter) for letter in text]

    def decode(self, tokens):
        return "".join(self.pieces[token] for token in tokens)


def distribution(results):
    """That of the result, which is one of the candidates, drawn by their weights."""
    found = Counter()
    for candidate in (candidate for result in results for candidate in result.candidates):
        found[candidate.text] += (1 if candidate.weight is None else candidate.weight) / len(results)
    return found


def toy(seed, words):
    """A random model of three letters, its distribution over `words`, and the one that masking gives."""
    rows = np.random.default_rng(seed).dirichlet(np.ones(5), size=(3, 5))  # By position and last token.
    exact, masked = dict.fromkeys(words, 1.0), dict.fromkeys(words, 1.0)
    for word, at in itertools.product(words, range(3)):
        ids = Letters().encode("a" + word)
        legal = Letters().encode({other[at] for other in words if other[:at] == word[:at]})
        row = rows[at, ids[at]]
        exact[word] *= row[ids[at + 1]]
        masked[word] *= row[ids[at + 1]] / row[legal].sum()
    model = from_function(lambda tokens: np.log(rows[len(tokens) - 1, tokens[-1]]), vocab_size=5)
    return model, {word: chance / sum(exact.values()) for word, chance in exact.items()}, masked


def toys(arguments):
    """The first random models on which masking is off by 0.4 or more."""
    words, distances = ["aab", "abc", "acc", "bab", "bdd", "cab", "cca", "dda"], {"Masking": []}
    for seed in itertools.count():
        model, exact, masked = toy(seed, words)

        def distance(found, exact=exact):
            return sum(abs(found[word] - exact[word]) for word in words) / 2

        if distance(masked) < 0.4:
            continue
        distances["Masking"].append(distance(masked))
        with unspool.load(model, tokenizer=Letters(), eos_tokens=[0]) as engine:
            for count in (4, 16, 64, 256):
                runs = [unspool.Request("a", seed=run) for run in range(min(200, 6400 // count))]
                results = engine.generate_batch(runs, particles=count, constraint=unspool.Choice(words))
                distances.setdefault(f"{count} particles", []).append(distance(distribution(results)))
        if len(distances["Masking"]) == (arguments.count or 10):
            break
    print(table(["Method", "Total variation"], [(name, Measured(tuple(each))) for name, each in distances.items()]))
    print({name: np.round(each, 3).tolist() for name, each in distances.items()})


def routing(arguments):
    """Name the function that answers a request, among all in the file. The model is not shown the list."""
    rows = [json.loads(line) for line in arguments.data.read_text("utf-8").splitlines()]
    cases = [(row["messages"][-1]["content"], row["answer"][0]["name"]) for row in rows if len(row["answer"]) == 1]
    names = sorted({tool["function"]["name"] for row in rows for tool in row["tools"]})
    constraint = unspool.Choice(f" {name}\n" for name in names)
    examples = "".join(f"Request: {request}\nFunction: {name}\n\n" for request, name in cases[:3])
    cases = cases[3:][: arguments.count]
    drawn, heaviest, spent = Counter(), Counter(), Counter()
    with load(arguments) as engine:
        for first, (method, options) in itertools.product(range(0, len(cases), 25), METHODS.items()):
            engine.clear_cache()
            engine.generate(examples, constraint=constraint)
            for request, name in cases[first : first + 25]:
                started = time.process_time()
                prompt = f"{examples}Request: {request}\nFunction:"
                result = engine.generate(prompt, constraint=constraint, seed=0, **options)
                spent[method] += time.process_time() - started
                found = distribution([result])
                drawn[method] += found[f" {name}\n"]
                heaviest[method] += found.most_common(1)[0][0] == f" {name}\n"
    print(f"{len(cases)} requests, {len(names)} names")
    shares = [(method, drawn[method] / len(cases), heaviest[method] / len(cases)) for method in METHODS]
    cells = [(m, f"{one:.1%}", f"{best:.1%}", 1000 * spent[m] / len(cases)) for m, one, best in shares]
    print(table(["Method", "Right", "Heaviest value right", "CPU ms a request"], cells))


def costs(arguments):
    words = Counter(re.findall(r"\b[a-z]{4,}\b", arguments.data.read_text("utf-8")))
    ban = [word for word, _ in words.most_common(1000)]
    lower_case = {"constraint": unspool.Regex("( [a-z]+)+")}
    pairs = {
        "1,000 banned words": ({}, {"ban": ban}),
        "The same under top-p": ({"top_p": 0.9}, {"top_p": 0.9, "ban": ban}),
        "4 particles": (lower_case, lower_case | {"particles": 4}),
    }
    with load(arguments) as engine:
        write = partial(engine.generate, STORY, temperature=1, max_tokens=48, ignore_eos=True, speculate=False)
        rows = [
            (name, *step_cost(engine.backend, *(partial(write, **side) for side in sides), 47, arguments.count or 15))
            for name, sides in pairs.items()
        ]
    print(table(["Option", *STEP_COST_COLUMNS], rows))


def stateful(arguments):
    import torch

    class Gru(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            self.embed, self.head = torch.nn.Embedding(256, width), torch.nn.Linear(width, 256)
            self.gru = torch.nn.GRU(width, width, num_layers=2, batch_first=True)

        def reset(self):
            self.state = None

        def forward(self, ids):
            outputs, self.state = self.gru(self.embed(ids), self.state)
            return self.head(outputs)

    @torch.no_grad()
    def by_hand(model):
        model.reset()
        ids, columns = prompts, []
        for _ in range(64):
            columns.append(ids := model(ids)[:, -1:].argmax(-1))
        return torch.cat(columns, 1).tolist()

    def by_engine(engine):
        return [result.tokens for result in engine.generate_batch(prompts.tolist(), max_tokens=64)]

    torch.manual_seed(0)
    prompts, rows = torch.randint(256, (8, 16)), []
    for width in (256, 512, 1024):
        model = Gru(width).eval()
        batched, single = (unspool.load(from_stateful(model, model, model.reset, 256, batch_axis=k)) for k in (1, None))
        runs = {"by hand": partial(by_hand, model), "batched": partial(by_engine, batched)}
        same = runs["by hand"]() == runs["batched"]()
        hand, ours = alternate(
            {name: partial(seconds, run) for name, run in runs.items()}, arguments.count or 5
        ).values()
        unbatched = seconds(partial(by_engine, single)) / hand.median
        size = sum(weight.numel() for weight in model.parameters())
        rows.append((f"{size / 1e6:.1f}M", hand, paired_ratio(ours, hand), unbatched, same))
    print(table(["Parameters", "By hand, s", "With batch_axis", "Without", "Same tokens"], rows))


def load(arguments):
    return unspool.load(arguments.model, backend="native", threads=arguments.threads, defaults="none")


def main():
    benchmarks = {each.__name__: each for each in (toys, routing, costs, stateful)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=benchmarks)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--count", type=int, help="How many models, requests or rounds.")
    arguments = parser.parse_args()
    print(hardware())
    benchmarks[arguments.what](arguments)


if __name__ == "__main__":
    main()

"""What a step with a prediction head's drafts costs, and the speed-up that this predicts.

The checkpoint is random, so acceptance is assumed, not measured. The model is made to write a script. The head does all
its work, and its guess is then replaced: by the script's token with the given chance, and otherwise by a wrong one.
tests/backends/native/test_heads_against_transformers.py shows real acceptance, on a tiny trained model.
"""

import argparse
from functools import partial
from unittest import mock

import numpy as np

import unspool
from benchmarks.random_models import open_model
from benchmarks.timing import alternate, hardware, paired_ratio, seconds, table, usable_cores
from unspool.strategies.drafts.head import HeadDrafter

DRAFTS = (1, 2, 3, 4)
CHANCES = (0.6, 0.7, 0.8, 0.9)
USUAL_CHANCE = 0.8
AUTO_CHANCES = (0.0, 0.6, 0.8)


class Script:
    """Random tokens, whose ids fall off as those of English do under a vocabulary of 100,000."""

    def __init__(self, prompt_tokens: int, new_tokens: int, vocab_size: int) -> None:
        random = np.random.default_rng(0)
        logs = random.uniform(np.log(16), np.log(min(vocab_size, 100_000)), prompt_tokens + new_tokens)
        self.tokens = np.exp(logs).astype(int).tolist()
        self.prompt = self.tokens[:prompt_tokens]
        self._luck = random.permutation(new_tokens) / new_tokens

    def decode(self, engine: unspool.Engine, speculate: object, chance: float = 0.0) -> tuple[float, int]:
        """The seconds and the model calls that the output takes, once the prompt is cached."""
        draw, start = HeadDrafter._draw, len(self.prompt)

        def guess(drafter, hypothesis, guide, logits, step):
            draw(drafter, hypothesis, guide, logits, step)
            return self.tokens[start + step] if self._luck[step] < chance else 0

        def follow(history, logits):
            logits[self.tokens[len(history)]] = 1e4
            return logits

        engine.clear_cache()  # Otherwise the n-grams would know the script.
        salt = f"{speculate} {chance}"  # The drafter remembers how the head has fared under a salt.
        engine.generate(self.prompt, max_tokens=1, speculate=False, cache_salt=salt)
        options = {"cache_salt": salt, "max_tokens": len(self._luck), "ignore_eos": True, "logits_processors": [follow]}
        with mock.patch.object(HeadDrafter, "_draw", guess):
            results = []
            taken = seconds(lambda: results.append(engine.generate(self.prompt, speculate=speculate, **options)))
        assert results[0].tokens == self.tokens[start:]
        return taken, results[0].stats.model_calls


def drafted_steps(script: Script, plain: unspool.Engine, engine: unspool.Engine, repeats: int) -> str:
    def milliseconds(which: unspool.Engine, drafts: int) -> float:
        taken, calls = script.decode(which, drafts or False, USUAL_CHANCE)
        return 1e3 * taken / calls

    contenders = {drafts: partial(milliseconds, engine, drafts) for drafts in (0, *DRAFTS)}
    measured = alternate({"plain": partial(milliseconds, plain, 0)} | contenders, repeats, warmups=0)
    rows = [["No head", measured["plain"], *[None] * (1 + len(CHANCES))]]
    for drafts in contenders:
        cost = paired_ratio(measured[drafts], measured["plain"])
        gains = [sum(chance**kept for kept in range(drafts + 1)) / cost.median for chance in CHANCES]
        rows.append([drafts, measured[drafts], cost, *gains])
    predictions = [f"Predicted speed-up at {chance:.0%}" for chance in CHANCES]
    return table(["Drafts", "Milliseconds a step", "In plain steps", *predictions], rows)


def by_default(script: Script, plain: unspool.Engine, engine: unspool.Engine, repeats: int) -> str:
    speed_ups = []
    for chance in AUTO_CHANCES:
        contenders = {
            "plain": lambda: script.decode(plain, False)[0],
            "auto": lambda chance=chance: script.decode(engine, "auto", chance)[0],
        }
        speed_ups.append(paired_ratio(*alternate(contenders, repeats, warmups=0).values()))
    header = ["Assumed acceptance", *(f"{chance:.0%}" for chance in AUTO_CHANCES)]
    return table(header, [['Predicted speed-up of `speculate="auto"`', *speed_ups]])


def prompt_cost(script: Script, plain: unspool.Engine, engine: unspool.Engine, repeats: int) -> str:
    def cold(which: unspool.Engine) -> float:
        which.clear_cache()
        return seconds(lambda: which.generate(script.prompt, max_tokens=1))

    measured = alternate({"head": partial(cold, engine), "plain": partial(cold, plain)}, repeats)
    return (
        f"With the head, a prompt of {len(script.prompt)} tokens takes {paired_ratio(*measured.values())} of the time."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="random-qwen3.5-0.8b-with-head")
    parser.add_argument("--assistant", help="for a Gemma 4 model")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=80)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()

    settings = {"precision": arguments.precision, "threads": arguments.threads}
    load = partial(unspool.load, open_model(arguments.model).name, **settings)
    with load(draft_model=arguments.assistant) as engine, load(draft_model="none") as plain:
        if engine.backend.prediction_head is None:
            parser.error(f"{arguments.model} has no prediction head")
        print(f"{arguments.model} at {arguments.precision}, {engine.backend.instruction_set}", end=", ")
        print(f"{arguments.threads} threads on {hardware()}")
        script = Script(arguments.prompt_tokens, arguments.new_tokens, engine.backend.vocab_size)
        for report in prompt_cost, drafted_steps, by_default:
            print(f"\n{report(script, plain, engine, arguments.repeats)}", flush=True)


if __name__ == "__main__":
    main()

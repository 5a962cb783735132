"""A model with a LoRA adapter beside its base, and beside PEFT: python -m benchmarks.lora --text FILE"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

import unspool
from benchmarks.quality import log_softmax
from benchmarks.timing import alternate, hardware, paired_ratio, table
from unspool.backends.protocol import Feed
from unspool.checkpoint import cache_folder

WINDOW = 128


def train(model, text, folder):
    """Train rank 16 on every linear layer for a few steps. Return a held-out window, and PEFT's logits on it."""
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    tokens = transformers.AutoTokenizer.from_pretrained(model).encode(text[: 100 * WINDOW])
    held_out, *windows = torch.tensor(tokens[: 5 * WINDOW]).view(5, 1, WINDOW)
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimiser = torch.optim.AdamW(adapted.parameters(), 1e-3)
    for window in windows:
        adapted(input_ids=window, labels=window).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    adapted.eval().save_pretrained(folder)
    with torch.no_grad():
        return held_out[0].tolist(), adapted(input_ids=held_out).logits[0].numpy()


def logprobs(model, tokens, **arguments):
    with unspool.load(model, **arguments) as engine:
        backend = engine.backend
        return log_softmax(np.asarray(backend.forward([Feed(backend.open(None), tokens, len(tokens))])[0]))


def divergence(reference, other):
    return float((np.exp(reference) * (reference - other)).sum(axis=1).mean())


def tokens_a_second(engine, prompt):
    result = engine.generate(prompt[:16], max_tokens=64, ignore_eos=True, speculate=False)
    return 63 / (result.stats.seconds - result.stats.seconds_to_first_token)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gguf", nargs="*", default=[], help="files of the same model")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--only", choices=["quality", "speed"], help="speed takes the adapter of an earlier run")
    arguments = parser.parse_args()
    adapter, bases = cache_folder() / "benchmarks" / "lora", [arguments.model, *arguments.gguf]
    print(f"{arguments.model}, {hardware()}\n")

    if arguments.only != "speed":
        tokens, logits = train(arguments.model, arguments.text.read_text("utf-8"), adapter)
        rows, expected = [], log_softmax(logits)
        for name, settings in {"native": {"adapter": adapter}, "torch": {"adapter": adapter}, "no adapter": {}}.items():
            backend = "torch" if name == "torch" else "native"
            found = logprobs(arguments.model, tokens, backend=backend, precision="exact", **settings)
            rows.append([name, f"{np.abs(found - expected).max():.1e}"])
        print(table(["At exact", "Largest difference from PEFT's log-probabilities"], rows), end="\n\n", flush=True)
        rows = []
        for base in bases:
            exact = logprobs(base, tokens, adapter=adapter, precision="exact")
            rows.append([Path(base).name, divergence(exact, logprobs(base, tokens, adapter=adapter))])
        print(table(["Base", "KL of the default precision from exact"], rows), end="\n\n", flush=True)

    if arguments.only != "quality":
        rows = []
        for base in bases:
            with unspool.load(base) as plain, unspool.load(base, adapter=adapter) as adapted:
                prompt = plain.encode(arguments.text.read_text("utf-8")[:1000])
                engines = {"base": plain, "adapted": adapted}
                contenders = {name: partial(tokens_a_second, engine, prompt) for name, engine in engines.items()}
                speeds = alternate(contenders, arguments.repeats, pause=0.05)
            rows.append([Path(base).name, *speeds.values(), paired_ratio(speeds["adapted"], speeds["base"])])
        print(table(["Base", "Tokens a second", "With the adapter", "Ratio"], rows))


if __name__ == "__main__":
    main()

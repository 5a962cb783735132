"""nanoGPT's and nanochat's own model classes, with random weights: unspool's time over that of their own loops.

python -m benchmarks.own_models --nanogpt CLONE --nanochat CLONE
"""

import argparse
import runpy
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

import unspool
from benchmarks.timing import alternate, hardware, paired_ratio, seconds, table
from unspool.backends import from_cached, from_function
from unspool.backends.openmp import dismiss_idle_workers

BATCH, PROMPT_TOKENS = 8, 16
SHAPE = {"n_layer": 6, "n_head": 6, "n_embd": 384, "vocab_size": 8192}


def randomised(model):
    """Both projects start from weights so small, or zero, that a wrong cache would not change a token."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * (0.05 if parameter.ndim > 1 else 0.3))
    return model.eval()


def nanogpt(folder, prompts, count):
    """The model, its back end, its greedy tokens, and its own loops for all prompts and for samples of the first."""
    code = runpy.run_path(str(folder / "model.py"))
    model = randomised(code["GPT"](code["GPTConfig"](block_size=256, **SHAPE)))
    backend = from_function(model, SHAPE["vocab_size"], batched=True, context_length=256)
    # Its loop always samples, so `top_k=1` is how it decodes greedily.
    greedy = model.generate(prompts, count, top_k=1)[:, PROMPT_TOKENS:].tolist()
    loops = [partial(model.generate, ids, count) for ids in (prompts, prompts[:1].repeat(BATCH, 1))]
    return model, backend, greedy, loops


def nanochat(folder, prompts, count):
    sys.path.insert(0, str(folder))
    sys.modules["nanochat.checkpoint_manager"] = SimpleNamespace(load_model=None)  # It needs their tokenizer's build.
    from nanochat.engine import Engine, KVCache, sample_next_token
    from nanochat.gpt import GPT, GPTConfig

    model = GPT(GPTConfig(sequence_len=256, n_kv_head=6, **SHAPE))
    model.init_weights()
    randomised(model)

    def new_cache(batch_size):
        return KVCache(batch_size, 6, PROMPT_TOKENS + count, 64, 6, "cpu", torch.float32)

    @torch.inference_mode()
    def several_prompts():
        """Its engine takes one prompt, so this is the engine's loop over a batch, without its work on tools."""
        ids, cache, generator = prompts, new_cache(BATCH), torch.Generator()
        for _ in range(count):
            ids = sample_next_token(model.forward(ids, kv_cache=cache)[:, -1], generator)
            ids.tolist()

    backend = from_cached(lambda ids, cache: model(ids, kv_cache=cache), new_cache, SHAPE["vocab_size"])
    own = Engine(model, SimpleNamespace(encode_special=lambda name: -1, get_bos_token_id=lambda: -1))
    greedy = [
        own.generate_batch(ids, max_tokens=count, temperature=0)[0][0][PROMPT_TOKENS:] for ids in prompts.tolist()
    ]
    samples = partial(own.generate_batch, prompts[0].tolist(), BATCH, max_tokens=count)
    return model, backend, greedy, [several_prompts, samples]


def timed(work):
    elapsed = seconds(work)
    dismiss_idle_workers()  # Neither side should meet the other's spinning threads.
    return elapsed


def compare(name, build, folder, count, repeats):
    torch.manual_seed(0)
    prompts = torch.randint(SHAPE["vocab_size"], (BATCH, PROMPT_TOKENS))
    with redirect_stdout(sys.stderr):
        model, backend, greedy, loops = build(folder, prompts, count)
    size = f"{sum(parameter.numel() for parameter in model.parameters()) / 1e6:.1f}M"
    with unspool.load(backend) as engine:
        same = [result.tokens for result in engine.generate_batch(prompts, max_tokens=count)] == greedy
        options = {"max_tokens": count, "temperature": 1.0}
        ours = {
            f"{BATCH} prompts": partial(engine.generate_batch, prompts, **options),
            f"{BATCH} samples": partial(engine.generate, prompts[0], n=BATCH, **options),
        }
        for (task, work), loop in zip(ours.items(), loops, strict=True):
            times = alternate({"own": partial(timed, loop), "unspool": partial(timed, work)}, repeats)
            yield (
                name,
                size,
                same,
                f"{task}, {count} tokens",
                times["own"],
                paired_ratio(times["unspool"], times["own"]),
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nanogpt", type=Path, help="a clone of karpathy/nanoGPT")
    parser.add_argument("--nanochat", type=Path, help="a clone of karpathy/nanochat")
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    models = [("nanoGPT", nanogpt, arguments.nanogpt, 16), ("nanochat", nanochat, arguments.nanochat, 64)]
    if not (models := [model for model in models if model[2]]):
        parser.error("give --nanogpt, --nanochat or both")
    rows = [row for model in models for row in compare(*model, arguments.repeats)]
    print(hardware())
    print(table(["Model", "Parameters", "Same greedy tokens", "Task", "Own loop, s", "unspool, as a ratio"], rows))


if __name__ == "__main__":
    main()

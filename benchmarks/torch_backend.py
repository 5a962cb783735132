"""The torch back end against transformers' `generate()`, on one model object, in float32, with the same threads.

Run as `python -m benchmarks.torch_backend [CASE ...]`.
"""

import argparse
import time

import numpy as np
import torch
import transformers

import unspool
from benchmarks.timing import alternate, hardware, paired_ratio, seconds, table

CASES = ("stream", "batch", "beams", "recurrent")


def workload(case, generator):
    """Prompt lengths, new tokens and beams."""
    if case == "batch":
        return generator.integers(8, 97, 32).tolist(), generator.integers(8, 49, 32).tolist(), 1
    return ([32], [64], 1) if case == "stream" else ([512], [32], 4)


def with_transformers(model, prompts, limits, beams):
    """One left-padded batch. Its rows stay in the batch until the longest is done, as they do after an end token."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    output = model.generate(
        ids, attention_mask=mask, max_new_tokens=max(limits), num_beams=beams, do_sample=False, pad_token_id=0
    )
    return [row[width : width + limit] for row, limit in zip(output.tolist(), limits, strict=True)]


def with_unspool(engine, prompts, limits, beams):
    engine.clear_cache()
    requests = [unspool.Request(prompt, max_tokens=limit) for prompt, limit in zip(prompts, limits, strict=True)]
    return [result.tokens for result in engine.generate_batch(requests, beams=beams, ignore_eos=True, speculate=False)]


def compare(case, model, repeats):
    generator = np.random.default_rng(0)
    lengths, limits, beams = workload(case, generator)
    prompts = [generator.integers(100, 20_000, length).tolist() for length in lengths]
    outputs = {}

    def timed(function, runner):
        function(runner, [prompts[0][:8]], [2], beams)
        return seconds(lambda: outputs.update({function: function(runner, prompts, limits, beams)}))

    def ours():
        # A new engine each time: nothing is cached, and none of its threads is there while transformers runs.
        with unspool.load(model) as engine:
            return timed(with_unspool, engine)

    times = alternate({"theirs": lambda: timed(with_transformers, model), "ours": ours}, repeats, warmups=0)
    same = sum(ours == theirs for ours, theirs in zip(outputs[with_unspool], outputs[with_transformers], strict=True))
    return (
        case,
        times["theirs"],
        times["ours"],
        paired_ratio(times["theirs"], times["ours"]),
        f"{same} of {len(prompts)}",
    )


def recurrent_cost(repeats):
    """Milliseconds a token of a small random Mamba, after a short history and after a long one."""
    config = transformers.MambaConfig(vocab_size=1024, hidden_size=128, num_hidden_layers=4)

    def after(length):
        times = []

        def clock(tokens, logits):
            times.append(time.perf_counter())
            return logits

        engine.generate([5] * length, max_tokens=100, ignore_eos=True, logits_processors=[clock])
        return float(np.median(np.diff(times))) * 1000

    with unspool.load(transformers.MambaForCausalLM(config)) as engine:
        costs = alternate({"16": lambda: after(16), "4,000": lambda: after(4000)}, 3 * repeats)
    return table(["Mamba, tokens so far", "ms a token"], costs.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    cases = arguments.cases or CASES
    if unknown := set(cases) - set(CASES):
        parser.error(f"unknown cases: {sorted(unknown)}")
    print(f"{arguments.model}, {torch.get_num_threads()} threads, {hardware()}")
    if compared := [case for case in cases if case != "recurrent"]:
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        model.generation_config.eos_token_id = None
        rows = [compare(case, model, arguments.repeats) for case in compared]
        print(table(["case", "generate(), s", "unspool, s", "speed-up", "same tokens"], rows))
    if "recurrent" in cases:
        print(recurrent_cost(arguments.repeats))


if __name__ == "__main__":
    main()

"""A best-first search for the likeliest continuations. `engine.logits` finds each node's parent in the prefix cache."""

import heapq
from itertools import islice

import numpy as np

import unspool


def best_first(engine, prompt, max_tokens, branches=4, batch=8):
    """Yield (log-probability, tokens) of finished outputs, likeliest first, trying `branches` tokens at each node."""
    prompt = engine.encode(prompt)
    frontier = [(0.0, [])]  # A heap by cost, which is the negative log-probability.

    def is_finished(tokens):
        return len(tokens) == max_tokens or (tokens and tokens[-1] in engine.info.eos_tokens)

    while frontier:
        # Cost only grows along a path, so nothing can overtake a finished output that is in front.
        if is_finished(frontier[0][1]):
            cost, tokens = heapq.heappop(frontier)
            yield -cost, tokens
            continue
        nodes = []
        while frontier and len(nodes) < batch and not is_finished(frontier[0][1]):
            nodes.append(heapq.heappop(frontier))
        logits = engine.logits([prompt + tokens for _, tokens in nodes])
        logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        for (cost, tokens), row in zip(nodes, logprobs, strict=True):
            for token in np.argpartition(row, -branches)[-branches:].tolist():
                heapq.heappush(frontier, (cost - float(row[token]), [*tokens, token]))


if __name__ == "__main__":
    with unspool.load("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
        for logprob, tokens in islice(best_first(engine, "The best thing about the sea is", max_tokens=4), 5):
            print(f"{logprob:6.2f} {engine.decode(tokens)!r}")

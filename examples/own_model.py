"""A recurrent model of your own (here untrained), with batching, beams and streaming."""

import torch

import unspool
from unspool.backends import from_recurrent

embed, cell, head = torch.nn.Embedding(100, 64), torch.nn.GRUCell(64, 64), torch.nn.Linear(64, 100)


def step(tokens, state):
    state = cell(embed(tokens), state)
    return head(state), state


engine = unspool.load(from_recurrent(step, torch.zeros(1, 64), vocab_size=100, batch_axis=0))
print([result.tokens for result in engine.generate_batch([[1, 2, 3], [4]], max_tokens=8, temperature=0.8)])
print(engine.generate([1, 2, 3], max_tokens=8, beams=4).tokens)
print([chunk.tokens for chunk in engine.stream([1, 2, 3], max_tokens=8)])

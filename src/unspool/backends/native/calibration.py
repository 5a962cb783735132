"""Measure the inputs of every matrix on text that the model writes itself. No data is needed or shipped.

Sums are NumPy's plain ones, whose order is fixed. `einsum` and `@` round differently from CPU to CPU, and so would the
packed weights.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from unspool import _native
from unspool.backends.native.layout import Floats
from unspool.backends.native.shape import Shape
from unspool.backends.protocol import Feed

_MOST_SEQUENCES = {"int8": 8, "int4": 32}
_LENGTH = 48
_PROBED_TOGETHER = 4  # Keeps each call short, so that Ctrl-C is heard.


class Inputs(NamedTuple):
    """What a matrix's columns are usually multiplied by. The arrays may run past its last column."""

    mean: Floats
    spread: Floats


def measure(model: _native.Model, shape: Shape, precision: str) -> Iterator[dict[str, Inputs]]:
    """Yield the inputs by the matrices' names, a part at a time."""
    sequences, hidden = _write(model, shape, min(_MOST_SEQUENCES[precision], max(4, shape.width // 8)))
    yield {"head": _summarise(hidden)}
    batches = [sequences[start : start + _PROBED_TOGETHER] for start in range(0, len(sequences), _PROBED_TOGETHER)]
    residuals: list[Floats | None] = [None] * len(batches)
    for layer in range(len(shape.windows)):
        probed = [model.probe(batch, layer, residual) for batch, residual in zip(batches, residuals, strict=True)]
        *samples, after = zip(*probed, strict=True)
        residuals = list(after)
        roles = zip(("qkv", "out", "up", "down"), samples, strict=True)
        yield {f"{layer}.{role}": _summarise(np.concatenate(arrays)) for role, arrays in roles}


@np.errstate(all="ignore")  # A NaN in the weights is reported where it reaches the logits.
def _summarise(samples: Floats) -> Inputs:
    # A sequence's first token can be a thousand times larger than the rest, and must not drown them.
    energies = np.square(samples).sum(axis=1, keepdims=True)
    weights = np.fmin(1, 4 * np.median(energies) / energies)
    weights /= weights.sum()
    mean = (weights * samples).sum(axis=0)
    samples -= mean
    return Inputs(mean, np.sqrt((weights * np.square(samples)).sum(axis=0)))


def _write(model: _native.Model, shape: Shape, count: int) -> tuple[list[list[int]], Floats]:
    """Sample from arbitrary first tokens, and return the sequences with all their hidden states."""
    # The raw stream of a bit generator is the one that NumPy promises not to change.
    draws = np.random.PCG64(0).random_raw((min(_LENGTH, shape.context), count)) / 2.0**64
    # Low ids are a tokenizer's common ones. The others spread over all ids, since media and action codes come last.
    common, spread = draws[0] * min(shape.vocab, 8192), np.arange(1, count + 1) / count * shape.vocab * 0.98
    tokens = [np.where(np.arange(count) % 2, spread, common).astype(int).tolist()]
    states = [model.open() for _ in range(count)]
    hidden = []
    for step in range(len(draws)):
        feeds = [Feed(state, [token]) for state, token in zip(states, tokens[-1], strict=True)]
        hidden.append(np.concatenate(model.forward(feeds, False)))
        if step + 1 < len(draws):
            logits = model.head(hidden[-1], None)
            tokens.append([_draw(row, draw) for row, draw in zip(logits, draws[step + 1], strict=True)])
    return [list(sequence) for sequence in zip(*tokens, strict=True)], np.concatenate(hidden)


@np.errstate(all="ignore")
def _draw(logits: Floats, draw: float) -> int:
    cumulative = np.cumsum(np.exp(logits - logits.max(), dtype=np.float64))
    return min(int(np.searchsorted(cumulative, draw * cumulative[-1])), len(logits) - 1)

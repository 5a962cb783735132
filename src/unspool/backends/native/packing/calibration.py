"""Measure the inputs of every matrix on text that the model writes itself. No data is needed or shipped.

Sums are plain ones, whose order is fixed. `einsum` and `@` round differently from CPU to CPU, and so would the packed
weights.
"""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from unspool import _native
from unspool.backends.native.model import Model
from unspool.backends.native.packing.layout import GROUP, padded
from unspool.backends.protocol import Feed
from unspool.checkpoint.tensors import Floats

_MOST_TOGETHER = 16  # Keeps each call short, so that Ctrl-C takes effect soon.
_MOST_CACHE_BYTES = 2**28
_MOST_COVARIANCE_BYTES = 750 * 2**20
_LARGEST_BLOCK = 1024
_COMMON_IDS = 8192
_USED_SHARE = 0.98  # Of the vocabulary, whose last ids are often only padding.


@np.errstate(all="ignore")  # A NaN in the weights is reported where it reaches the logits.
def mean_and_spread(tokens: float, moments: NDArray[np.float64], prior_tokens: float) -> tuple[Floats, Floats]:
    """Of a matrix's inputs. `moments` is [2, columns]: the weighted sums of the values, and of their squares.

    `prior_tokens` adds that many tokens with a mean of zero and the same spread in every column.
    """
    sums, squares = moments
    total = tokens + prior_tokens
    mean = sums / total
    variance = (squares + prior_tokens * squares.mean() / tokens) / total - mean**2
    return mean.astype(np.float32), np.sqrt(np.maximum(variance, 0)).astype(np.float32)


def covariance_blocks(columns: Mapping[str, int]) -> dict[str, int]:
    """The size of the blocks in which each matrix's covariance is kept: the largest at which all of them fit.

    Each time that the blocks are three times as large, rounding does about a tenth less harm. Only a triangle is kept.
    """
    widths = {name: padded(count, GROUP) for name, count in columns.items()}
    for block in range(_LARGEST_BLOCK, 0, -GROUP):
        if sum(2 * width * (min(width, block) + GROUP) for width in widths.values()) <= _MOST_COVARIANCE_BYTES:
            break
    # Equal blocks, rather than a small one at the end.
    return {name: padded(-(-width // -(-width // block)), GROUP) for name, width in widths.items()}


def sample_and_observe(
    compiled: _native.Model,
    model: Model,
    observer: _native.Observer | None,
    most_sequences: int,
    length: int,
    report: Callable[[float], None],
) -> list[list[int]]:
    """Return some of the model's own samples, once the observer has seen them. `report` gets the share done."""
    count = min(most_sequences, max(4, model.width // 8))
    # The raw stream of a bit generator is the one that NumPy promises not to change.
    draws = np.random.PCG64(0).random_raw((min(length, model.context), count)) / 2.0**64
    # Low ids are a tokenizer's common ones. The others spread over all ids, since media and action codes come last.
    common = draws[0] * min(model.vocab, _COMMON_IDS)
    scattered = np.arange(1, count + 1) / count * model.vocab * _USED_SHARE
    sequences = [[int(token)] for token in np.where(np.arange(count) % 2, scattered, common)]

    together = max(1, min(_MOST_TOGETHER, _MOST_CACHE_BYTES // max(1, compiled.bytes_needed(length, 0))))
    for first in range(0, count, together):
        batch = sequences[first : first + together]
        states = [compiled.open() for _ in batch]
        for step in range(1, len(draws)):
            report((first + len(batch) * step / len(draws)) / count)
            rows = compiled.forward([Feed(state, tokens[-1:]) for state, tokens in zip(states, batch, strict=True)])
            for tokens, logits, draw in zip(batch, rows, draws[step, first:], strict=False):
                tokens.append(_draw(logits[0], draw))
        for state in states:
            compiled.close(state)
        if observer is not None:
            for start in range(0, len(batch), 4):
                compiled.observe(batch[start : start + 4], observer)
    return sequences


@np.errstate(all="ignore")
def _draw(logits: Floats, draw: float) -> int:
    cumulative = np.cumsum(np.exp(logits - logits.max(), dtype=np.float64))
    return min(int(np.searchsorted(cumulative, draw * cumulative[-1])), len(logits) - 1)

"""Check the optional fields of a feed, and turn them into a model's inputs."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unspool.backends.protocol import HEAD_INPUT, Backend, Feed
from unspool.errors import InputError


def check_values(feed: Feed, backend: Backend, has_mrope: bool, depth: int) -> None:
    """This comes before any state changes. On CUDA, an index out of range would end all work in the process."""
    size = len(feed.tokens)
    for index, vector in (feed.embeddings or {}).items():
        if not isinstance(index, Integral) or index not in range(size) or np.shape(vector) != (backend.embedding_size,):
            raise InputError(
                f"a feed's embeddings must map indices of its tokens to vectors of {backend.embedding_size}"
            )
    if feed.positions is not None:
        positions, limit = np.asarray(feed.positions), backend.context_length or 2**31
        fits = positions.shape == (size,) or (has_mrope and positions.shape == (3, size))
        if not fits or positions.dtype.kind not in "iu" or np.any((positions < 0) | (positions >= limit)):
            shapes = "[tokens] or [3, tokens]" if has_mrope else "[tokens] in a model without M-RoPE"
            raise InputError(f"a feed's positions must be {shapes}, and integers from 0 to {limit - 1}")
    last_end = 0
    for start, end in feed.spans:
        are_whole = isinstance(start, Integral) and isinstance(end, Integral)
        if not (are_whole and last_end <= start < end <= size - feed.tentative):
            raise InputError(
                "a feed's spans must be pairs (start, end), in order and apart, before its tentative tokens"
            )
        last_end = end
    for block, vector in (feed.steer or {}).items():
        if not isinstance(block, Integral) or block not in range(depth) or np.shape(vector) != (backend.hidden_size,):
            raise InputError(
                f"a feed's steer must map layers from 0 to {depth - 1} to vectors of {backend.hidden_size}"
            )
    if feed.steer and (not isinstance(feed.steered, Integral) or feed.steered not in range(size + 1)):
        raise InputError("a feed's steered must be from 0 to its count of tokens")
    for layer in feed.layers:
        if layer != HEAD_INPUT and (not isinstance(layer, Integral) or layer not in range(-depth - 1, depth + 1)):
            raise InputError(f"a feed's layers must be from {-depth - 1} to {depth}")


def position_ids(pieces: Sequence[Any], batch: int) -> NDArray[np.int64]:
    """Join positions end to end, as [batch, tokens], or as [3, batch, tokens] if any piece has three rows."""
    arrays = [np.asarray(piece, np.int64) for piece in pieces]
    if all(array.ndim == 1 for array in arrays):
        return np.concatenate(arrays).reshape(batch, -1)
    return np.hstack([np.broadcast_to(array, (3, array.shape[-1])) for array in arrays]).reshape(3, batch, -1)

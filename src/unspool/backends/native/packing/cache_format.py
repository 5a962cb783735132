"""Decide whether a model can keep its keys and values in 8 bits, from how far that moves its predictions."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from unspool import _native
from unspool.backends.protocol import Feed

MOST_ADDED_KL = 0.0015
"""In nats. It is about what int8 weights gain over Q8_0."""


@np.errstate(all="ignore")  # A NaN in the weights is reported where it reaches a request's logits.
def choose_cache_format(compile_with: Callable[[str], _native.Model], samples: list[list[int]]) -> str:
    """Compare the KL divergences of the 8-bit and the float16 cache from the float32 one, which `compile_with` builds.

    Any change, however small, rounds the matrices' inputs another way. The float16 cache shows what that alone does.
    """
    models = [compile_with(format) for format in ("float32", "float16", "int8")]
    added = 0.0
    for tokens in samples:
        exact, half, rounded = (_log_probabilities(model, tokens) for model in models)
        if np.isnan(half).any() and not np.isnan(rounded).any():
            return "int8"  # Float16 overflows, where 8-bit codes have a scale of their own.
        added += (np.exp(exact) * (half - rounded)).sum(dtype=np.float64)
    return "int8" if added / sum(map(len, samples)) <= MOST_ADDED_KL else "float16"


def _log_probabilities(model: _native.Model, tokens: list[int]) -> NDArray[np.float32]:
    state = model.open()
    logits: NDArray[np.float32] = model.forward([Feed(state, tokens, len(tokens))])[0]
    model.close(state)
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits

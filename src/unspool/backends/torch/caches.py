"""Take rows out of transformers' cache objects and join them into a new batch."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

from unspool.backends.adapters.arrays import duplicate
from unspool.backends.adapters.rows import CacheRows

_JOINABLE_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.DummyLayer,
)


class CacheRow(NamedTuple):
    """One sequence in a cache whose sequences end in the same column."""

    cache: Any
    row: int
    padding: int
    stored: int
    """How many computed tokens the row holds."""
    wanted: int
    """How many of them to take; fewer than `stored` only if the cache `can_trim`."""
    source_length: int = 0


def _own(cache: Any) -> Any:
    return cache.self_attention_cache if type(cache) is cache_utils.EncoderDecoderCache else cache


def _is_list_of_tensors(cache: Any) -> bool:
    return isinstance(cache, list) and all(isinstance(item, Tensor) for item in cache)


def can_join(cache: Any) -> bool:
    own = _own(cache)
    if type(own) is cache_utils.DynamicCache:
        return all(type(layer) in _JOINABLE_LAYERS for layer in own.layers)
    return _is_list_of_tensors(cache)


def can_trim(cache: Any) -> bool:
    own = _own(cache)
    return type(own) is cache_utils.DynamicCache and all(type(each) is cache_utils.DynamicLayer for each in own.layers)


def is_recurrent(cache: Any) -> bool:
    """Whether it has one size at every length."""
    if type(cache) is cache_utils.DynamicCache:
        return all(type(layer) in (cache_utils.LinearAttentionLayer, cache_utils.DummyLayer) for layer in cache.layers)
    return _is_list_of_tensors(cache)


def recurrent_states(cache: Any) -> list[Tensor]:
    stored = [getattr(layer, "recurrent_states", {}) for layer in getattr(cache, "layers", ())]
    return [tensor for tensor in CacheRows().own_arrays(stored) if tensor.is_floating_point()]


def size_of(cache: Any) -> int:
    return sum(array.nbytes for array in CacheRows().own_arrays(cache))


def token_bytes(cache: Any) -> int:
    """How much one more token adds to one row."""
    stored = (getattr(layer, name, None) for layer in getattr(_own(cache), "layers", ()) for name in ("keys", "values"))
    return sum(each[0].nbytes // each.shape[-2] for each in stored if isinstance(each, Tensor) and each.numel())


def join(rows: Sequence[CacheRow], cross_attention: Any = None) -> Any:
    """A new cache of these rows, padded on the left. It shares `cross_attention`, if that is given."""
    first = rows[0].cache
    if not can_join(first):
        (only,) = rows
        return duplicate(only.cache)
    if isinstance(first, list):
        return [_stack([row.cache[index] for row in rows], rows) for index in range(len(first))]
    joined = copy.copy(first)
    if type(first) is cache_utils.EncoderDecoderCache:
        joined.is_updated = dict(first.is_updated)
        joined.self_attention_cache = join([row._replace(cache=row.cache.self_attention_cache) for row in rows])
        joined.cross_attention_cache = _join_cross_attention(rows) if cross_attention is None else cross_attention
    else:
        joined.layers = [_join_layer(layers, rows) for layers in zip(*(row.cache.layers for row in rows), strict=True)]
    return joined


def _stack(tensors: Sequence[Tensor], rows: Sequence[CacheRow]) -> Tensor:
    return torch.stack([tensor[row.row] for tensor, row in zip(tensors, rows, strict=True)])


def _join_layer(layers: Sequence[Any], rows: Sequence[CacheRow]) -> Any:
    joined = copy.copy(layers[0])
    own = vars(joined)
    length = max(row.wanted for row in rows)
    for name, value in own.items():
        if name in ("keys", "values") and value is not None and value.ndim > 1:
            pieces = [_tokens_of(getattr(layer, name), row) for layer, row in zip(layers, rows, strict=True)]
            own[name] = pad(pieces, left=True)
        elif name in ("conv_states", "recurrent_states"):
            own[name] = {
                key: None if state is None else _stack([getattr(layer, name)[key] for layer in layers], rows)
                for key, state in value.items()
            }
        elif name == "cumulative_length":
            own[name] = length
        elif name == "cumulative_length_linear":
            own[name] = torch.full_like(value, length)
        elif isinstance(value, dict):
            own[name] = dict(value)
    return joined


def _tokens_of(stored: Tensor, row: CacheRow) -> Tensor:
    width = stored.shape[-2]
    start = max(width - row.stored, 0) if row.padding else 0
    return stored[row.row, ..., start : width - row.stored + row.wanted, :]


def _join_cross_attention(rows: Sequence[CacheRow]) -> Any:
    joined = copy.copy(rows[0].cache.cross_attention_cache)
    joined.layers = [copy.copy(layer) for layer in joined.layers]
    for index, layer in enumerate(joined.layers):
        for name in ("keys", "values") if layer.is_initialized else ():
            stored = [getattr(row.cache.cross_attention_cache.layers[index], name) for row in rows]
            pieces = [each[row.row, ..., : row.source_length, :] for each, row in zip(stored, rows, strict=True)]
            setattr(layer, name, pad(pieces, left=False))
    return joined


def pad(pieces: Sequence[Tensor], *, left: bool) -> Tensor:
    """Stack tensors [..., tokens, width] that differ in their count of tokens."""
    longest = max(pieces, key=lambda piece: piece.shape[-2])
    if all(piece.shape == longest.shape for piece in pieces):
        return torch.stack(list(pieces))
    padded = longest.new_zeros((len(pieces), *longest.shape))
    for target, piece in zip(padded, pieces, strict=True):
        count = piece.shape[-2]
        target.narrow(-2, longest.shape[-2] - count if left else 0, count).copy_(piece)
    return padded

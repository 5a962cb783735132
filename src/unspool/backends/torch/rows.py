"""Operations on a row of logits that stays on its device. They choose the tokens that the compiled ones choose."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unspool.backends.rows import NOT_FINITE, NOTHING_LEFT, RowOps, Sampling

_LOW_BITS = 0xFFFFFFFF
_SMALLEST_TEMPERATURE = 1e-30


def _indices(values: NDArray[np.integer[Any]], like: Tensor) -> Tensor:
    return torch.from_numpy(np.array(values, np.int64)).to(like.device)


def _mix(bits: Tensor) -> Tensor:
    bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) & _LOW_BITS
    bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & _LOW_BITS
    return bits ^ (bits >> 16)


def _noise(ids: Tensor, key: int) -> Tensor:
    """In float32, since MPS has no float64. The winners have small draws, and those keep their precision."""
    bits = _mix(_mix((ids + (key & _LOW_BITS)) & _LOW_BITS) ^ (key >> 32))
    uniform = ((bits.float() + 0.5) / 2**32).clamp(max=1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform))


class TensorRowOps(RowOps):
    def adopt(self, values: Any, like: Tensor) -> Tensor:
        if isinstance(values, Tensor):
            return values.detach().to(like.device, torch.float32, copy=True)
        return torch.from_numpy(np.array(values, np.float32)).to(like.device)

    def take(self, row: Tensor, columns: NDArray[np.integer[Any]]) -> NDArray[np.float32]:
        return row[_indices(columns, row)].cpu().numpy()

    def put(self, row: Tensor, columns: NDArray[np.integer[Any]], values: NDArray[np.float32] | float) -> None:
        row[_indices(columns, row)] = self.adopt(values, row)

    def keep(self, row: Tensor, bits: NDArray[np.uint32]) -> None:
        allowed = (_indices(bits, row)[:, None] >> torch.arange(32, device=row.device)) & 1
        row.masked_fill_(allowed.flatten()[: len(row)] == 0, -math.inf)

    def log_normaliser(self, row: Tensor) -> float:
        return float(row.logsumexp(0))

    def top(self, row: Tensor, count: int) -> tuple[list[int], list[float]]:
        count = min(count, len(row))
        if count <= 0:
            return [], []
        # `topk` breaks ties as it likes.
        values, columns = row.nan_to_num(-math.inf, math.inf, -math.inf).sort(descending=True, stable=True)
        best = [value for value in values[:count].tolist() if value > -math.inf]
        return columns[: len(best)].tolist(), best

    def draw(self, row: Tensor, sampling: Sampling, key: int) -> int:
        if not len(row):
            return NOTHING_LEFT
        best, column = row.max(0)
        if sampling.temperature >= _SMALLEST_TEMPERATURE:
            scores = (row - best) * max(1 / sampling.temperature, _SMALLEST_TEMPERATURE)
            tokens = torch.arange(len(row), device=row.device)
            column = (_truncate(row, scores, sampling) + _noise(tokens, key)).argmax()
        if math.isfinite(highest := best.item()):
            return int(column)
        return NOTHING_LEFT if highest == -math.inf else NOT_FINITE


def _truncate(row: Tensor, scores: Tensor, sampling: Sampling) -> Tensor:
    """Set the scores that top-k, top-p and min-p cut to -inf."""
    if 0 < sampling.top_k < len(row) or sampling.top_p < 1:
        order = row.argsort(descending=True, stable=True)[: sampling.top_k or None]
        kept = scores[order]
        if sampling.top_p < 1:
            mass = kept.exp().cumsum(0)
            kept[1:].masked_fill_(mass[:-1] >= sampling.top_p * mass[-1], -math.inf)
        scores = torch.full_like(scores, -math.inf).index_put_((order,), kept)
    if sampling.min_p > 0:
        scores = scores.masked_fill(scores < math.log(min(sampling.min_p, 1.0)), -math.inf)
    return scores

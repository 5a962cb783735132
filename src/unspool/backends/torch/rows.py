"""Operations on a row of logits that stays on its device. They choose the tokens that the compiled ones choose."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unspool.backends.protocol import NOT_FINITE, NOTHING_LEFT, RowOps, Sampling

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


class _StepLogits:
    """The rows of one model call. Each read waits for the device, so what is asked of one row is computed for all."""

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits

    def place(self, row: Tensor) -> int | None:
        """Which of these rows it is, if any. They are kept alive, so no other tensor can have their memory."""
        logits = self._logits
        if row.untyped_storage().data_ptr() != logits.untyped_storage().data_ptr() or len(row) != logits.shape[1]:
            return None
        return int(row.storage_offset()) // len(row)

    @cached_property
    def best(self) -> list[tuple[float, int]]:
        values, columns = self._logits.max(1)
        return list(zip(values.tolist(), columns.tolist(), strict=True))

    @cached_property
    def log_normalisers(self) -> list[float]:
        return self._logits.logsumexp(1).tolist()


class TensorRowOps(RowOps):
    _step: _StepLogits | None = None

    def join(self, outputs: list[Tensor]) -> list[Tensor]:
        """Move the logits of a step into one tensor, whose rows are then reduced together."""
        logits = torch.cat(outputs)
        self._step = _StepLogits(logits)
        return list(logits.split_with_sizes([len(output) for output in outputs]))

    def _find(self, row: Tensor) -> tuple[_StepLogits, int]:
        step = self._step
        place = step.place(row) if step else None
        return (step, place) if step and place is not None else (_StepLogits(row[None]), 0)

    def _before_writing(self, row: Tensor) -> None:
        if (step := self._step) and step.place(row) is not None:
            self._step = None

    def adopt(self, values: Any, like: Tensor) -> Tensor:
        if isinstance(values, Tensor):
            return values.detach().to(like.device, torch.float32, copy=True)
        return torch.from_numpy(np.array(values, np.float32)).to(like.device)

    def take(self, row: Tensor, columns: NDArray[np.integer[Any]]) -> NDArray[np.float32]:
        return row[_indices(columns, row)].cpu().numpy()

    def put(self, row: Tensor, columns: NDArray[np.integer[Any]], values: NDArray[np.float32] | float) -> None:
        self._before_writing(row)
        row[_indices(columns, row)] = self.adopt(values, row)

    def keep(self, row: Tensor, bits: NDArray[np.uint32]) -> None:
        self._before_writing(row)
        allowed = (_indices(bits, row)[:, None] >> torch.arange(32, device=row.device)) & 1
        row.masked_fill_(allowed.flatten()[: len(row)] == 0, -math.inf)

    def log_normaliser(self, row: Tensor) -> float:
        step, place = self._find(row)
        return step.log_normalisers[place]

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
        step, place = self._find(row)
        best, column = step.best[place]
        if not math.isfinite(best):
            return NOTHING_LEFT if best == -math.inf else NOT_FINITE
        if sampling.temperature < _SMALLEST_TEMPERATURE:
            return column
        scores = (row - best) * max(1 / sampling.temperature, _SMALLEST_TEMPERATURE)
        tokens = torch.arange(len(row), device=row.device)
        return int((_truncate(row, scores, sampling) + _noise(tokens, key)).argmax())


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

"""The caller's own code in a step: `logits_processors` and `stop_when`, with their state for each sequence."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from unspool.backends.adapters.arrays import duplicate, is_array, is_module
from unspool.backends.protocol import Array
from unspool.errors import InputError, as_unspool_error
from unspool.options import Options
from unspool.strategies.plan import shallow_copy
from unspool.strategies.sequence import Row

_TRANSFORMERS_BASES = ("LogitsProcessor", "StoppingCriteria")


class Processors:
    """One hypothesis's processors. Each runs once a step, and never on a draft, so it may keep state."""

    def __init__(self, options: Options) -> None:
        self._processors = [_own(_adapted(processor)) for processor in options.logits_processors]
        self._takes_trace = [_takes_trace(processor) for processor in self._processors]
        self._stop_when = _own(_adapted(options.stop_when))
        self._latest: tuple[int, Array] = (-1, None)
        """A step and its processed logits. The sampler may ask for them again, and so may a fork."""

    def fork(self) -> "Processors":
        clone = shallow_copy(self)
        clone._processors = [_own(processor) for processor in self._processors]
        clone._stop_when = _own(self._stop_when)
        return clone

    def process(self, history: Callable[[], list[int]], row: Row, scores: Array) -> Array:
        """`scores` are the row's logits after penalties. The caller may write to the result."""
        if self._latest[0] != row.step:
            for processor, takes_trace in zip(self._processors, self._takes_trace, strict=True):
                more = {"trace": dict(row.trace or {})} if takes_trace else {}
                try:
                    scores = row.ops.adopt(processor(history(), scores, **more), row.logits)
                except Exception as error:
                    raise as_unspool_error(error, f"at step {row.step}, a logits processor") from error
                if tuple(scores.shape) != tuple(row.logits.shape):
                    shapes = f"got shape {tuple(scores.shape)}, expected {tuple(row.logits.shape)}"
                    raise InputError(f"a logits processor must return the logits: {shapes}")
            self._latest = row.step, scores
        return row.ops.adopt(self._latest[1], row.logits)

    def stops(self, history: Callable[[], list[int]]) -> bool:
        try:
            return self._stop_when is not None and bool(self._stop_when(history()))
        except Exception as error:
            raise as_unspool_error(error, "stop_when") from error


class _FromTransformers:
    """One of transformers' processors or stopping criteria, which take a batch of tensors."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __call__(self, tokens: list[int], logits: Array = None) -> Any:
        torch = sys.modules["torch"]
        scores = None if logits is None else torch.as_tensor(logits)[None]
        ids = torch.tensor([tokens], device="cpu" if scores is None else scores.device)
        result = self._inner(ids, scores)
        if logits is None:
            return result
        return result[0].float().numpy(force=True) if isinstance(logits, np.ndarray) else result[0]

    def copy(self) -> "_FromTransformers":
        """Some keep state, as SynthID does. Models, tokenizers and the tables of transformers' own stay shared."""
        inner = self._inner
        if hasattr(inner, "copy"):
            return _FromTransformers(inner.copy())
        is_stock = type(inner).__module__.startswith("transformers.")
        shared = {
            id(value): value
            for value in vars(inner).values()
            if is_module(value) or hasattr(value, "decode") or (is_stock and is_array(value))
        }
        clone = duplicate(inner, shared)
        if is_stock and hasattr(clone, "_num_beams"):
            clone._num_beams = 1  # Each beam has a copy of its own.
        return _FromTransformers(clone)


def _adapted(function: Any) -> Any:
    bases = (kind.__name__ for kind in type(function).__mro__ if kind.__module__.startswith("transformers."))
    return _FromTransformers(function) if any(name in _TRANSFORMERS_BASES for name in bases) else function


def _own(function: Any) -> Any:
    if not callable(getattr(function, "copy", None)):
        return function
    if not callable(clone := function.copy()):
        raise InputError(f"{type(function).__name__}.copy() must return the copy, not {clone!r}")
    return clone


def _takes_trace(processor: Callable[..., Any]) -> bool:
    try:
        return "trace" in list(inspect.signature(processor).parameters)[2:]
    except ValueError:  # Compiled code may have no signature.
        return False

"""A segment whose codec is the caller's own, with the public methods of ActionCodec2."""

import copy
import inspect
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from unspool.actions import checks
from unspool.actions.checks import Floats
from unspool.actions.decoders import Segment, SegmentDecoder
from unspool.actions.tiling import NEVER
from unspool.backends.adapters.arrays import is_array
from unspool.constraints.token_set import TokenSet
from unspool.errors import InputError, whole_number
from unspool.files import blaming

_MAX_SEARCH = 20_000
"""Masks that one search of an outside grammar may ask for."""
_USUAL_RATE = 15.0
_MAX_RATES_TRIED = 24


class OutsideDecoder(SegmentDecoder):
    """Its grammar says what is legal, but not how short a chunk can be."""

    def __init__(self, segment: Segment, horizon: int, fps: float) -> None:
        codec = segment.codec
        if not all(callable(getattr(codec, name, None)) for name in ("grammar", "decode")):
            kind = type(codec).__name__
            raise InputError(f"a codec needs grammar(horizon, fps=) and decode(rows, fps=), which {kind} lacks")
        self._codec_args = _checked_arguments(codec, {} if segment.codec_args is None else segment.codec_args)
        self._grammar = codec.grammar(horizon, fps=fps)
        vocab_size = whole_number("the grammar's vocab_size", self._grammar.vocab_size, least=1)
        dims = getattr(codec, "action_dim", None) if segment.dims is None else segment.dims
        super().__init__(segment, horizon, fps, None if dims is None else whole_number("dims", dims, 1), vocab_size)
        bound = getattr(codec, "max_tokens_for_horizon", None)
        self.longest = None if bound is None else int(bound(horizon, fps=fps))
        self._rate = getattr(getattr(codec, "action_space", None), "target_hz", _USUAL_RATE)
        # A prefix decodes only to the codec's own steps, and only the codec knows how to resample its axes.
        decodes_prefixes = hasattr(codec, "decode_prefix") and hasattr(self._grammar, "covered_steps")
        self._streams = decodes_prefixes and fps == self._rate

    def start_from(self, start: Floats | None) -> None:
        if start is not None and self._codec_args.keys() & {"start", "current_state"}:
            raise InputError("give the state before the first frame as start or in codec_args, not as both")
        self._start = start
        self._ask_grammar()

    @property
    def need(self) -> int:
        if self.done:
            return 0
        return NEVER if self.longest is None else self.longest - len(self.codes)

    @property
    def frames_ready(self) -> int:
        if self.done or not self._streams:
            return super().frames_ready
        return min(self.horizon, int(self._grammar.covered_steps(self.codes.copy())))

    def allowed(self, budget: int, size: int) -> TokenSet:
        return TokenSet.of(self.id_map.ids[self._mask], size)

    def advance(self, code: int, budget: int) -> bool:
        if not self._mask[code]:
            return False
        self.codes.append(code)
        self._ask_grammar()
        return True

    def finish(self) -> list[int] | None:
        """Depth first, from the highest id down: merged tokens come last in a vocabulary, and cover the most."""
        path = self.codes.copy()
        untried = []
        for _ in range(_MAX_SEARCH):
            if self._grammar.is_complete(path.copy()):
                return path[len(self.codes) :]
            untried.append(iter(np.flatnonzero(self._mask_after(path))[::-1]))
            while (code := next(untried[-1], None)) is None:
                untried.pop()
                if not untried:
                    return None
                path.pop()
            path.append(int(code))
        return None

    def encode(self, actions: Floats) -> list[int]:
        if not hasattr(self.codec, "encode"):
            raise InputError(f"{type(self.codec).__name__} has no encode method")
        rows = self.codec.encode(actions[None], fps=self.fps, **self._arguments(self.codec.encode))
        return [int(code) for code in rows[0]]

    def decode(self) -> Floats:
        if not self.done:
            return self._frames(self.codec.decode_prefix, self.fps, horizon=self.horizon, steps=self.frames_ready)
        # Rounding to the codec's steps and back can gain frames, which lie past the horizon, or lose some.
        values = self._frames(self.codec.decode, self.fps)
        missing = self.horizon - len(values)
        is_rounding = abs(missing) <= math.ceil(self.fps / self._rate)
        if not missing or (missing < 0 and not is_rounding):
            return values[: self.horizon]
        if is_rounding and self._holds_positions(values):
            return np.pad(values, ((0, max(0, missing)), (0, 0)), mode="edge")[: self.horizon]
        return self._spread_over_horizon(len(values))

    def _holds_positions(self, values: Floats) -> bool:
        """Positions follow the state before the first frame, and moves do not."""
        arguments = self._arguments(self.codec.decode)
        shifted = {name: arguments[name] + 1 for name in ("start", "current_state") if is_array(arguments.get(name))}
        return bool(shifted) and not np.array_equal(values, self._frames(self.codec.decode, self.fps, **shifted))

    def _spread_over_horizon(self, count: int) -> Floats:
        """Repeating or dropping a move would change where the chunk ends. So the codec resamples, at another rate."""
        fps, found = self.fps, count
        slowest, fastest = (fps, fps * 4) if count < self.horizon else (0.0, fps)
        for _ in range(_MAX_RATES_TRIED):
            guess = fps * self.horizon / found
            fps = guess if slowest < guess < fastest else (slowest + fastest) / 2
            values = self._frames(self.codec.decode, fps)
            if (found := len(values)) == self.horizon:
                return values
            slowest, fastest = (fps, fastest) if found < self.horizon else (slowest, fps)
        raise InputError(f"the codec decoded {count} frames from a complete chunk of {self.horizon}")

    def _frames(self, method: Any, fps: float, **more: Any) -> Floats:
        decoded = method([self.codes.copy()], fps=fps, **(self._arguments(method) | more))
        batch = checks.floats(decoded, "the decoded actions")
        return checks.frames(batch[0] if batch.ndim == 3 else batch, "the decoded actions", self.dims)

    def _arguments(self, method: Any) -> dict[str, Any]:
        parameters = inspect.signature(method).parameters
        arguments = self._codec_args | ({"horizon": self.horizon} if "horizon" in parameters else {})
        if self._start is None:
            return arguments
        return arguments | ({"start": self._start} if "start" in parameters else {"current_state": self._start[None]})

    def _ask_grammar(self) -> None:
        self._mask = self._mask_after(self.codes)
        self.may_end = bool(self._grammar.is_complete(self.codes.copy()))
        self.done = self.may_end and not self._mask.any()

    def _mask_after(self, codes: list[int]) -> Any:
        mask = np.array(self._grammar.next_token_mask(codes.copy()))
        if mask.dtype != np.bool_ or mask.shape != self.id_map.ids.shape:
            raise InputError(f"the grammar's next_token_mask must give {len(self.id_map.ids)} booleans")
        return mask


def _checked_arguments(codec: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """A copy. What `decode` would refuse is refused now, rather than once the policy has run."""
    if not isinstance(given, Mapping):
        raise InputError(f"codec_args must be a dict of keyword arguments, not {type(given).__name__}")
    if taken := sorted(given.keys() & {"fps", "horizon"}):
        raise InputError(f"codec_args cannot hold {taken[0]}, which the chunk passes itself")
    with blaming(f"codec_args do not suit {type(codec).__name__}.decode", TypeError):
        inspect.signature(codec.decode).bind_partial(**given)
    if getattr(codec, "requires_previous_first_order", False) and given.get("previous_first_order") is None:
        raise InputError('a second-order codec needs codec_args={"previous_first_order": ...}')
    return copy.deepcopy(dict(given))

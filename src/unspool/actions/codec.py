"""What the built-in codecs share: argument checks, the grammar and exact counts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from unspool.actions import checks
from unspool.actions.checks import Floats
from unspool.actions.tiling import ChunkGrammar, Tiling
from unspool.errors import InputError, whole_number

MAX_CELLS = 1 << 20
"""A grammar's tables grow with the chunk, so a mistyped horizon is refused instead of filling the memory."""
_shared_grammar = lru_cache(maxsize=128)(ChunkGrammar)  # A control loop asks for the same one at every step.


class ChunkShape(NamedTuple):
    """One chunk: `horizon` source frames, held as `steps` of the codec's own, each of `dims` cells."""

    horizon: int
    steps: int
    dims: int


class Codec(ABC):
    """Actions of the shape (frames, axes) to tokens and back. A codec is immutable."""

    dims: int | None = None
    """The number of axes, or None where any number will do."""
    rate: float | None = None
    """A fitted codec's steps per second. Its `tolerance` holds where `fps` equals this."""
    tolerance: Floats | None = None
    names: list[str] | None = None

    _streams = True
    """Whether the first tokens settle the first frames."""
    _units_per_cell = 1
    _tiling: Tiling

    @property
    def vocab_size(self) -> int:
        return len(self._tiling.lengths)

    def encode(self, actions: ArrayLike, *, fps: float | None = None, start: ArrayLike | None = None) -> list[int]:
        """The codec's ids for (frames, axes) actions. `start` is the state one frame before the first."""
        values = checks.frames(actions, "actions", self.dims)
        shape = self._shape(len(values), fps, values.shape[1])
        return self._encode(values, shape, self._start(start, shape.dims))

    def decode(
        self,
        tokens: Sequence[int],
        *,
        fps: float | None = None,
        start: ArrayLike | None = None,
        horizon: int | None = None,
        dims: int | None = None,
    ) -> Floats:
        """The (horizon, dims) actions. Raises unless the tokens cover exactly that."""
        cells = self._tiling.covered(tokens) / self._units_per_cell
        dims = self._dims(dims)
        if horizon is None:
            if cells == 0 or cells % dims:
                raise InputError(f"the tokens hold {cells:.10g} values, which are not whole frames of {dims} axes")
            horizon = self._horizon(int(cells) // dims, fps)
        shape = self._shape(horizon, fps, dims)
        if cells != shape.steps * dims:
            raise InputError(
                f"the tokens hold {cells:.10g} values, but {horizon} frames of {dims} axes need {shape.steps * dims}"
            )
        return self._decode(checks.token_list(tokens, "tokens").tolist(), shape, self._start(start, dims))

    def grammar(self, horizon: int, *, fps: float | None = None, dims: int | None = None) -> ChunkGrammar:
        """The sequences that decode to `horizon` frames."""
        _, steps, dims = self._shape(horizon, fps, dims)
        if steps * dims > MAX_CELLS:
            raise InputError(f"a chunk of {steps} steps and {dims} axes is past {MAX_CELLS} cells")
        return _shared_grammar(self._tiling, steps * dims * self._units_per_cell)

    def max_tokens_for_horizon(self, horizon: int, *, fps: float | None = None, dims: int | None = None) -> int:
        return self.grammar(horizon, fps=fps, dims=dims).max_tokens

    def _shape(self, horizon: int, fps: float | None, dims: int | None) -> ChunkShape:
        horizon = whole_number("horizon", horizon, least=1)
        return ChunkShape(horizon, self._steps(horizon, fps), self._dims(dims))

    def _dims(self, dims: int | None) -> int:
        if dims is None:
            if self.dims is None:
                raise InputError(f"dims is missing: {type(self).__name__}'s tokens do not say how many axes there are")
            return self.dims
        dims = whole_number("dims", dims, least=1)
        if self.dims not in (None, dims):
            raise InputError(f"dims is {dims}, but the codec has {self.dims} axes")
        return dims

    def _steps(self, horizon: int, fps: float | None) -> int:
        return horizon

    def _horizon(self, steps: int, fps: float | None) -> int:
        return steps

    def _start(self, start: ArrayLike | None, dims: int) -> Floats:
        return np.zeros(dims) if start is None else checks.per_axis(start, "start", dims, broadcast=False)

    def _errors(self, decoded: Floats, original: Floats) -> Floats:
        return decoded - original

    @abstractmethod
    def _content(self) -> dict[str, Any]:
        """JSON that is equal for codecs that give tokens the same meaning."""

    @abstractmethod
    def _encode(self, actions: Floats, shape: ChunkShape, start: Floats) -> list[int]: ...

    @abstractmethod
    def _decode(self, tokens: list[int], shape: ChunkShape, start: Floats) -> Floats:
        """The frames that legal tokens settle: all, or in a codec that streams, the first few."""

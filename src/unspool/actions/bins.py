"""OpenVLA's codec: one token for each value, from even bins."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from unspool.actions import checks
from unspool.actions.checks import Floats
from unspool.actions.codec import ChunkShape, Codec
from unspool.actions.tiling import Tiling
from unspool.errors import InputError, whole_number


class BinCodec(Codec):
    """`bins` even edges from `low` to `high`, which are numbers or one number for each axis.

    Id i is a value at or above edge i, and decodes to the middle between edges i and i + 1. As in OpenVLA, the last id
    is `high` itself and decodes like the one before it. Unlike there, a value out of range raises.
    """

    def __init__(
        self, bins: int = 256, *, low: ArrayLike = -1.0, high: ArrayLike = 1.0, dims: int | None = None
    ) -> None:
        bins = whole_number("bins", bins, least=2)
        self._low, self._high = checks.value_range(low, high)
        self.dims = len(self._low) if self._low.ndim else None
        if dims is not None:
            self.dims = self._dims(dims)
        self._edges = np.linspace(-1, 1, bins)
        middles = (self._edges[:-1] + self._edges[1:]) / 2
        self._values: Floats = np.append(middles, middles[-1])
        self._tiling = Tiling([0] * bins, [1] * bins, period=1)

    def _content(self) -> dict[str, Any]:
        return {"bins": self.vocab_size, "low": self._low.tolist(), "high": self._high.tolist()}

    def _encode(self, actions: Floats, shape: ChunkShape, start: Floats) -> list[int]:
        if len(outside := np.argwhere((actions < self._low) | (actions > self._high))):
            frame, axis = outside[0]
            low, high = (np.broadcast_to(bound, shape.dims)[axis] for bound in (self._low, self._high))
            raise InputError(
                f"frame {frame}, axis {axis}: {actions[frame, axis]:g} is outside the bins' range, {low:g} to {high:g}"
            )
        scaled = (actions - (self._low + self._high) / 2) / ((self._high - self._low) / 2)
        # Rounding can put `low` itself a hair under the first edge.
        tokens: list[int] = np.maximum(np.digitize(scaled, self._edges) - 1, 0).ravel().tolist()
        return tokens

    def _decode(self, tokens: list[int], shape: ChunkShape, start: Floats) -> Floats:
        scaled = self._values[tokens[: len(tokens) - len(tokens) % shape.dims]].reshape(-1, shape.dims)
        return scaled * ((self._high - self._low) / 2) + (self._low + self._high) / 2

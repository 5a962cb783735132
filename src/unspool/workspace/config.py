"""The sizes and constants that the trained and the decoding workspace share."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unspool.errors import whole_number

ACTIONS = ("read", "mix", "transform")
READ, MIX, TRANSFORM, STOP = range(4)
EPSILON = 1e-6


@dataclass(frozen=True)
class WorkspaceConfig:
    hidden: int
    """The width of the backbone's hidden states."""
    slots: int = 4
    width: int = 64
    r_max: int = 4

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            whole_number(name, value, 1)

    @property
    def summary(self) -> int:
        return 2 * self.width

    @property
    def flat(self) -> int:
        """The width of all slots side by side."""
        return self.slots * self.width

    def slopes(self) -> NDArray[np.float32]:
        """How fast each slot's attention falls with distance. Keys hold no position, so any length can be read."""
        return np.geomspace(1 / 2, 1 / 128, self.slots).astype(np.float32)

    def weights(self) -> dict[str, tuple[int, ...]]:
        """The name and size of every stored tensor."""
        layers = {
            "entry": (2 * self.width, self.hidden),
            "summary": (self.summary, self.hidden),
            "start": (self.flat, self.summary),
            "read_in": (self.width, self.width),
            "read_out": (self.width, self.width),
            "mix_in": (self.flat, self.flat),
            "mix_out": (self.flat, self.flat),
            "transform_in": (4 * self.width, self.width),
            "transform_out": (self.width, 4 * self.width),
            "controller.inner": (self.summary, self.summary + self.flat),
            "controller.outer": (2 * len(ACTIONS), self.summary),
        }
        return {
            **{f"{name}.weight": size for name, size in layers.items()},
            **{f"{name}.bias": size[:1] for name, size in layers.items()},
            "readout.weight": (self.hidden, self.flat),
            "by_round": (self.r_max, self.slots, self.width),
            "by_left": (self.r_max, self.slots, self.width),
            "controller.by_round": (self.r_max, self.summary),
            "controller.by_left": (self.r_max, self.summary),
        }

    def parameters(self) -> int:
        """The count of parameters without the controller's."""
        return sum(math.prod(size) for name, size in self.weights().items() if not name.startswith("controller."))

    def adapter_weights(self) -> dict[str, tuple[int, ...]]:
        """The tensors of a plain adapter with as many parameters."""
        inner = max(1, round(self.parameters() / (2 * self.hidden + 1)))
        return {"inner.weight": (inner, self.hidden), "inner.bias": (inner,), "readout.weight": (self.hidden, inner)}

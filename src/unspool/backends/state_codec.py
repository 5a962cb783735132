"""What the prefix cache on disk asks of a back end: its states as bytes, in parts that sequences can share."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class StatePart(NamedTuple):
    """A piece of a state, whose meaning depends only on these fields and the first `end` tokens."""

    group: int
    """Tells apart the pieces for the same positions, such as those of layers with different windows."""
    start: int
    end: int
    size: int
    """In bytes."""


class Transfer(Protocol):
    """One state on its way out or in. Its memory counts in the back end's `used_bytes` until it is closed.

    `save` and `restore` run on other threads while the model does. They return False once the transfer is closed.
    """

    @property
    def length(self) -> int:
        """How many tokens it holds."""

    def allocate(self, size: int) -> int:
        """Before restoring, take about so many more bytes. Return how many are still needed."""

    def save(self, part: int, data: NDArray[np.uint8]) -> bool: ...

    def restore(self, part: int, data: NDArray[np.uint8]) -> bool: ...

    def close(self) -> None: ...


class StateCodec(Protocol):
    identity: bytes
    """Equal only where the same tokens give the same state, bit for bit."""
    block: int
    """A part ends at a multiple of this many positions, or where the state does."""

    def parts(self, length: int) -> list[StatePart]:
        """All that a state of this length needs, in the order of `end`. Any thread may ask."""

    def saving(self, state: Any) -> Transfer | None:
        """The state as it is now, whatever happens to it later. None if this one cannot be saved.

        It may leave out the last tokens, if they came as drafts.
        """

    def restoring(self, length: int) -> Transfer: ...

    def finish(self, transfer: Any, tokens: list[int]) -> Any:
        """The state, once all its parts are restored. None if the transfer is closed."""

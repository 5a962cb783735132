"""What requests are read against: the engine, the settings of whoever serves it, and earlier responses."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from unspool.wire.limits import Limits
from unspool.wire.store import ResponseStore

if TYPE_CHECKING:
    from unspool import Engine


@dataclass
class Host:
    engine: "Engine"
    model: str
    """The name that answers give."""
    limits: Limits = field(default_factory=Limits)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The library's options, for requests that leave them out."""
    closed_as_length: bool = True

    def __post_init__(self) -> None:
        self.store = ResponseStore(self.limits.stored_bytes)

"""What requests are read against: the engine, the settings of whoever serves it, and earlier responses."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from unspool.engine.engine import Engine
from unspool.wire.limits import Limits
from unspool.wire.store import ResponseStore


@dataclass
class Host:
    engine: Engine
    model: str
    """The name that answers give."""
    limits: Limits = field(default_factory=Limits)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The library's options, for requests that leave them out."""
    closed_as_length: bool = True
    store: ResponseStore = field(default_factory=lambda: ResponseStore(Limits.stored_bytes))
    """A server's models share one, so a conversation outlasts its model's unloading, and can go on with another."""

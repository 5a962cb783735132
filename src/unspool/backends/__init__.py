"""The model side of the loop: the protocol, and adapters for a model of your own."""

from unspool.backends.adapters.cached import from_cached
from unspool.backends.adapters.function import from_function
from unspool.backends.adapters.recurrent import from_recurrent
from unspool.backends.adapters.stateful import from_stateful
from unspool.backends.combined import combine
from unspool.backends.protocol import Backend, Feed, State

__all__ = ["Backend", "Feed", "State", "combine", "from_cached", "from_function", "from_recurrent", "from_stateful"]

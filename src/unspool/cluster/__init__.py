"""Past one machine, on Ray: batch jobs on Ray Data, and the server as Ray Serve replicas."""

from collections.abc import Mapping
from typing import Any

from unspool.errors import require

__all__ = ["application"]


def application(arguments: Mapping[str, Any]) -> Any:
    """The server as a Ray Serve application: `serve run unspool.cluster:application model=ID replicas=2`.

    docs/ray.md lists the arguments.
    """
    require("ray.serve", "ray", "the Ray Serve application")
    from unspool.cluster.replicas import bind

    return bind(arguments)

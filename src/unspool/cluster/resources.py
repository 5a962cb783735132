"""What one engine reserves on a Ray node."""

from collections.abc import Mapping
from typing import Any


def reservation(model: Mapping[str, Any]) -> dict[str, int]:
    """Ray's options for an actor that calls `unspool.load(**model)`: a CPU a thread, and a GPU if it uses one."""
    on_gpu = str(model.get("device") or "").startswith("cuda")
    return {"num_cpus": model["threads"], **({"num_gpus": 1} if on_gpu else {})}

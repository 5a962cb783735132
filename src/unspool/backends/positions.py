"""How far a scaling of rotary positions takes a model's context."""

from collections.abc import Mapping
from typing import Any

_TRAINED = "original_max_position_embeddings"


def stretched_length(config: Mapping[str, Any], length: int) -> int:
    """Users turn YaRN on by adding it to a config, and leave `max_position_embeddings`, the `length`, as it was."""
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(rope, Mapping):
        return length
    rope = rope.get("full_attention") or rope  # Only the layers without a window look that far.
    kind, factor = rope.get("rope_type") or rope.get("type"), rope.get("factor")
    trained = config.get(_TRAINED) or rope.get(_TRAINED)
    # A linear scaling that does not give the trained length may have been counted already.
    if isinstance(factor, int | float) and (kind == "yarn" or (kind == "linear" and trained)):
        return max(length, int((trained or length) * factor))
    return length

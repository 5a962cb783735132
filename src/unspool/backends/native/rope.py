"""The frequencies of rotary positions, with their scalings."""

import math

import numpy as np
from numpy.typing import NDArray

from unspool.backends.native.settings import Settings

# "dynamic" changes nothing within max_position_embeddings. "longrope" is absent because it switches frequencies once a
# sequence is long, so that a token's result depends on what comes after it.
_KINDS = ("default", "dynamic", "linear", "llama3", "yarn")


def read_rope(config: Settings, head_size: int, context: int) -> tuple[tuple[float, ...], float]:
    """Return the frequency of each pair of dimensions, and the factor on the cosines and sines."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    section = config.get(key, {})
    if not isinstance(section, dict) or any(isinstance(value, dict) for value in section.values()):
        raise config.refuse(key, "it must be one set of parameters for all layers")
    rope = Settings(section, f"{key}.")
    for settings in (config, rope):
        if settings.get("partial_rotary_factor", 1) != 1:
            raise settings.refuse("partial_rotary_factor", "only whole heads are rotated")
    if config.get("rope_interleaved"):
        raise config.refuse("rope_interleaved", "only split halves are rotated")
    rope.refuse_nulls("rope_type")
    kind = rope.choice("rope_type" if "rope_type" in section else "type", _KINDS, "default")
    holder = rope if "rope_theta" in section else config
    holder.refuse_nulls("rope_theta")
    base = holder.number("rope_theta", 10_000)
    if base <= 1:
        raise holder.refuse("rope_theta", "it must be above 1")

    # Rounded to float32 where transformers rounds: far into a sequence, the last bit of a frequency shows.
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    frequencies = np.reciprocal(np.array([base ** float(exponent) for exponent in exponents], np.float32))
    scale = 1.0
    if kind == "linear":
        frequencies /= np.float32(rope.number("factor"))
    elif kind in ("llama3", "yarn"):
        holder = config if config.get("original_max_position_embeddings") else rope
        trained = holder.number("original_max_position_embeddings", context)
        if kind == "llama3":
            factor, kept = rope.number("factor"), _llama3_share(rope, frequencies, trained)
        else:
            factor, kept = rope.number("factor", context / trained), _yarn_share(rope, head_size, base, trained)
            scale = _yarn_scale(rope, factor)
        frequencies = (1 - kept) * frequencies / np.float32(factor) + kept * frequencies
    return tuple(frequencies.tolist()), scale


def _llama3_share(rope: Settings, frequencies: NDArray[np.float32], trained: float) -> NDArray[np.float32]:
    """How much of each frequency stays unscaled, by how often it turned over the trained length."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise rope.refuse("high_freq_factor", "it must be above low_freq_factor")
    turns = trained * frequencies.astype(np.float64) / math.tau
    return np.clip((turns - low) / (high - low), 0, 1).astype(np.float32)


def _yarn_share(rope: Settings, head_size: int, base: float, trained: float) -> NDArray[np.float32]:
    """How much of each frequency stays unscaled: a ramp between the pairs that turned beta_fast and beta_slow times."""

    def pair(key: str, default: float) -> float:
        turns = rope.number(key) if rope.get(key) else default
        return head_size / 2 * math.log(trained / (turns * math.tau), base)

    low, high = pair("beta_fast", 32), pair("beta_slow", 1)
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_size - 1)
    ramp = (np.arange(head_size // 2) - low) / (high - low or 0.001)
    return np.asarray(1 - np.clip(ramp, 0, 1), np.float32)


def _yarn_scale(rope: Settings, factor: float) -> float:
    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return rope.number("attention_factor", growth(rope.number("mscale")) / growth(rope.number("mscale_all_dim")))
    return rope.number("attention_factor", growth(1))

"""The frequencies of rotary positions, with their scalings."""

import math
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from unspool.backends.native.families.shared.config import Config, is_positive
from unspool.backends.native.model import Rope

KINDS = ("default", "dynamic", "linear", "llama3", "yarn")  # "dynamic" changes nothing within the context.


def rope_section(config: Config) -> Config:
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    section = config.section(key)
    if any(isinstance(value, dict) for value in section.values.values()):
        raise config.refuse(key, "it must be one set of parameters for all layers")
    return section


def rope_kind(section: Config, kinds: Collection[str]) -> str:
    section.refuse_null("rope_type")
    return section.choice(section.either("rope_type", "type"), kinds, "default")


def read_rope(
    config: Config,
    head_size: int,
    section: Config | None = None,
    *,
    kinds: Collection[str] = KINDS,
    partial: bool = False,
    theta_key: str = "rope_theta",
) -> Rope:
    """`section` stands in for the config's rotary parameters. `partial` says that part of a head may stay unturned."""
    section = section or rope_section(config)
    kind = rope_kind(section, kinds)
    config.refuse_if_set("rope_interleaved", "only split halves are rotated")
    base = _base(config, section, theta_key)
    if kind == "proportional":  # Gemma 4: the slow pairs stand still, and the others turn as in a whole head.
        frequencies = _frequencies(base, _turned_size(config, section, head_size, True, whole=True))
        frequencies[int(section.number("partial_rotary_factor", 1) * head_size // 2) :] = 0
        return Rope(tuple((frequencies / np.float32(section.number("factor", 1))).tolist()))

    size = _turned_size(config, section, head_size, partial)
    frequencies, scale = _frequencies(base, size, _divisors(section, size)), 1.0
    if kind == "linear":
        frequencies /= np.float32(section.number("factor"))
    elif kind in ("llama3", "yarn"):
        trained = _trained_length(config, section)
        if kind == "llama3":
            factor, kept = section.number("factor"), _llama3_share(section, frequencies, trained)
        else:
            factor, kept = _extension(config, section), _yarn_share(section, size, base, trained)
            scale = _yarn_scale(section, factor)
        frequencies = (1 - kept) * frequencies / np.float32(factor) + kept * frequencies
    return Rope(tuple(frequencies.tolist()), scale)


def read_longrope(config: Config, head_size: int) -> tuple[Rope, tuple[int, Rope]]:
    """The rotary embedding for short sequences, and `Model.long_rope`. Each stretches every pair by its own factor."""
    section = rope_section(config)
    size, trained = _turned_size(config, section, head_size, True), _trained_length(config, section)
    scale = section.number("attention_factor", math.sqrt(1 + math.log(max(_extension(config, section), 1), trained)))

    def stretched(key: str) -> Rope:
        factors = section.get(key)
        if not isinstance(factors, list) or len(factors) != size // 2 or not all(map(is_positive, factors)):
            raise section.refuse(key, f"it must be a list of {size // 2} positive numbers")
        frequencies = _frequencies(_base(config, section, "rope_theta"), size, np.array(factors, np.float32))
        return Rope(tuple(frequencies.tolist()), scale)

    return stretched("short_factor"), (trained, stretched("long_factor"))


def _trained_length(config: Config, section: Config) -> int:
    key = "original_max_position_embeddings"
    holder = config if config.get(key) else section
    length = holder.number(key, config.number("max_position_embeddings"))
    if not 2 <= length <= 2**30:
        raise holder.refuse(key, f"it must be from 2 to {2**30}")
    return int(length)


def _extension(config: Config, section: Config) -> float:
    return section.number("factor", config.number("max_position_embeddings") / _trained_length(config, section))


def _base(config: Config, section: Config, theta_key: str) -> float:
    holder, key = (section, "rope_theta") if "rope_theta" in section.values else (config, theta_key)
    holder.refuse_null(key)
    base = holder.number(key, 10_000)
    if base <= 1:
        raise holder.refuse(key, "it must be above 1")
    return base


def _turned_size(config: Config, section: Config, head_size: int, partial: bool, whole: bool = False) -> int:
    key = "partial_rotary_factor"
    holder = section if section.get(key) is not None else config
    share = 1 if whole else holder.number(key, 1)
    if share > 1 or (share < 1 and not partial):
        raise holder.refuse(key, "it cannot be above 1" if partial else "this family rotates whole heads")
    size = int(head_size * share)
    if size % 2:
        culprit, key = (config, "head_dim") if share == 1 else (holder, key)
        raise culprit.refuse(key, f"rotary positions need an even count of dimensions, not {size}")
    return size


def _divisors(section: Config, size: int) -> NDArray[np.float32]:
    """A GGUF file gives Llama 3's scaling as a divisor for each pair, and a huge one for a pair that stands still."""
    key = "frequency_divisors"
    values = section.get(key, [1] * (size // 2))
    if not isinstance(values, list) or len(values) != size // 2 or not all(value > 1e-6 for value in values):
        raise section.refuse(key, f"it must be a list of {size // 2} positive numbers")
    divisors = np.array(values, np.float32)
    divisors[divisors > 1e20] = np.inf
    return divisors


def _frequencies(base: float, size: int, factors: NDArray[np.float32] | float = 1) -> NDArray[np.float32]:
    # Rounded to float32 where transformers rounds: far into a sequence, the last bit of a frequency shows.
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    periods = np.array([base ** float(exponent) for exponent in exponents], np.float32)
    return np.asarray(1 / (periods * factors), np.float32)


def _llama3_share(rope: Config, frequencies: NDArray[np.float32], trained: float) -> NDArray[np.float32]:
    """How much of each frequency stays unscaled, by how often it turned over the trained length."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise rope.refuse("high_freq_factor", "it must be above low_freq_factor")
    turns = trained * frequencies.astype(np.float64) / math.tau
    return np.clip((turns - low) / (high - low), 0, 1).astype(np.float32)


def _yarn_share(rope: Config, size: int, base: float, trained: float) -> NDArray[np.float32]:
    """How much of each frequency stays unscaled: a ramp between the pairs that turned beta_fast and beta_slow times."""

    def pair(key: str, default: float) -> float:
        turns = rope.number(key) if rope.get(key) else default
        return size / 2 * math.log(trained / (turns * math.tau), base)

    low, high = pair("beta_fast", 32), pair("beta_slow", 1)
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    ramp = (np.arange(size // 2, dtype=np.float32) - low) / (high - low or 0.001)
    return np.asarray(1 - np.clip(ramp, 0, 1), np.float32)


def _yarn_scale(rope: Config, factor: float) -> float:
    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return rope.number("attention_factor", growth(rope.number("mscale")) / growth(rope.number("mscale_all_dim")))
    return rope.number("attention_factor", growth(1))

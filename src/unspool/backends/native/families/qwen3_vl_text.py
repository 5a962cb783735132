"""The text model of Qwen3-VL: Qwen3 whose rotary embedding has three axes, on which text has the same position."""

from dataclasses import replace

from unspool.backends.native.families import qwen3
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import Gguf
from unspool.backends.native.families.shared.rope import rope_section
from unspool.backends.native.model import Model

ARCHITECTURES = ("Qwen3VLTextModel",)
DEFAULTS = qwen3.DEFAULTS | {"max_position_embeddings": 128000, "rope_theta": 5e5}
GGUF = Gguf(("qwen3vl",))


def build(config: Config) -> Model:
    return with_axes(config, qwen3.build(config.overriding(use_sliding_window=False, layer_types=None)))


def with_axes(config: Config, model: Model, usual: tuple[int, ...] = (24, 20, 20)) -> Model:
    """Add M-RoPE's sections. This family always interleaves its three axes, whatever `mrope_interleaved` says."""
    rope = rope_section(config)
    pairs = rope.indices("mrope_section", usual)
    if len(pairs) != 3:
        raise rope.refuse("mrope_section", "it must give the pairs of time, height and width")
    return replace(model, mrope_section=tuple(pairs))

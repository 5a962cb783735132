"""Gemma 4 12B: Gemma 4 without per-layer embeddings or experts. Its GGUF files say "gemma4"."""

from unspool.backends.native.families import gemma4_text
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.model import Model

ARCHITECTURES = ("Gemma4UnifiedForCausalLM",)
HANDLES = gemma4_text.HANDLES
DEFAULTS = gemma4_text.DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024}


def build(config: Config) -> Model:
    return gemma4_text.build(config.overriding(hidden_size_per_layer_input=0, enable_moe_block=False))

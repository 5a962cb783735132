"""Mistral: Llama with a sliding window."""

from unspool.backends.native.families import llama
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.parts import FULL, SLIDING, Parts
from unspool.backends.native.model import Model

ARCHITECTURES = ("MistralForCausalLM",)
DEFAULTS = llama.DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


def build(config: Config) -> Model:
    parts = Parts(config)
    usual = [SLIDING if parts.window() else FULL] * parts.depth
    layers = []
    for index, window in enumerate(parts.windows(parts.window(), usual)):
        name = f"layers.{index}"
        attention = parts.attention(f"{name}.self_attn", rope=parts.rope, window=window)
        layers += parts.block(name, attention, parts.mlp(f"{name}.mlp"))
    return parts.model(layers)

"""Mistral: Llama with a sliding window."""

from unspool.backends.native.families import llama
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.parts import FULL, SLIDING, Parts
from unspool.backends.native.families.shared.rope import read_rope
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
    heads, window = parts.heads(), parts.window()
    rope = read_rope(config, heads.size)
    known = [FULL, SLIDING] if window else [FULL]
    layers = []
    for index, kind in enumerate(parts.layer_types(known, known[-1:] * parts.depth)):
        name = f"layers.{index}"
        attention = parts.attention(f"{name}.self_attn", heads, rope=rope, window=window if kind == SLIDING else 0)
        layers += parts.block(name, attention, parts.mlp(f"{name}.mlp"))
    return parts.model(layers)

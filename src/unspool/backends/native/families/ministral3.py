"""Ministral 3: Mistral whose queries grow with their position, so that attention stays sharp in a long text."""

from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import Gguf, Metadata, Values, split_rotary_pairs
from unspool.backends.native.families.shared.parts import MOST_POSITIONS, Parts
from unspool.backends.native.families.shared.rope import rope_section
from unspool.backends.native.model import Model

ARCHITECTURES = ("Ministral3ForCausalLM",)
DEFAULTS = {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 34,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "original_max_position_embeddings": 16384,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    },
}


def build(config: Config) -> Model:
    config.refuse_if_set("layer_types", "this family's layers must be alike")
    if "head_dim" not in config.values:  # A null, on the other hand, divides the width among the heads.
        config = config.with_defaults(DEFAULTS | {"head_dim": 128})
    parts, section = Parts(config), rope_section(config)
    settings = {
        "rope": parts.rope,
        "window": parts.window(),
        "scale_growth": 0 if section.get("llama_4_scaling_beta") == 0 else section.number("llama_4_scaling_beta"),
        "growth_period": section.count("original_max_position_embeddings", most=MOST_POSITIONS),
    }
    layers = []
    for index in range(parts.depth):
        name = f"layers.{index}"
        layers += parts.block(name, parts.attention(f"{name}.self_attn", False, **settings), parts.mlp(f"{name}.mlp"))
    return parts.model(layers)


def _from_gguf(metadata: Metadata) -> Values:
    growth = {
        "llama_4_scaling_beta": metadata.get("attention.temperature_scale", 0),
        "original_max_position_embeddings": metadata.trained_length(),
    }
    metadata.expect("attention.temperature_length", metadata.trained_length())
    window = metadata.get("attention.sliding_window") or None
    return {"rope_parameters": metadata.rope() | growth, "sliding_window": window}


GGUF = Gguf(("mistral3",), _from_gguf, split_rotary_pairs)

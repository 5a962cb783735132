"""SmolLM3: Llama in which every fourth layer has no rotary embedding."""

from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import Gguf, split_rotary_pairs
from unspool.backends.native.families.shared.parts import FULL, SLIDING, Parts
from unspool.backends.native.model import Model

ARCHITECTURES = ("SmolLM3ForCausalLM",)
DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 2e6,
    "no_rope_layer_interval": 4,
    "tie_word_embeddings": True,
}
GGUF = Gguf(
    ("smollm3",), lambda metadata: {"no_rope_layers": metadata.get("attention.rope_pattern")}, split_rotary_pairs
)


def build(config: Config) -> Model:
    parts = Parts(config)

    # Despite the key's name, a 1 marks a layer that has the rotary embedding.
    interval = config.count("no_rope_layer_interval")
    rotated = config.indices("no_rope_layers", [(index + 1) % interval for index in range(parts.depth)])
    if len(rotated) < parts.depth:
        raise config.refuse("no_rope_layers", f"it must have an entry for each of the {parts.depth} layers")

    size = parts.window() if config.flag("use_sliding_window") else 0
    usual = [SLIDING if size and not rotated[index] else FULL for index in range(parts.depth)]

    layers = []
    for index, window in enumerate(parts.windows(size, usual)):
        name = f"layers.{index}"
        rope = parts.rope if rotated[index] else None
        attention = parts.attention(f"{name}.self_attn", config.flag("attention_bias"), rope=rope, window=window)
        layers += parts.block(name, attention, parts.mlp(f"{name}.mlp", bias=config.flag("mlp_bias")))
    return parts.model(layers)

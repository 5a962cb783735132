"""Llama, and the many models that are saved as one."""

from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import Gguf, Metadata, Values, split_rotary_pairs
from unspool.backends.native.families.shared.parts import FULL, Parts
from unspool.backends.native.model import Model

ARCHITECTURES = ("LlamaForCausalLM", "LLaMAForCausalLM")
DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
}


def build(config: Config) -> Model:
    config.refuse_if_set("sliding_window", "Llama has no sliding window")
    parts = Parts(config)
    layers = []
    for index, _ in enumerate(parts.layer_types([FULL], [FULL] * parts.depth)):
        name = f"layers.{index}"
        attention = parts.attention(f"{name}.self_attn", config.flag("attention_bias"), rope=parts.rope)
        layers += parts.block(name, attention, parts.mlp(f"{name}.mlp", bias=config.flag("mlp_bias")))
    return parts.model(layers)


def _from_gguf(metadata: Metadata) -> Values:
    """Mistral's files also say "llama", and seldom keep their window."""
    metadata.refuse_if_set("expert_count", "Mixtral's experts are not implemented")
    window = metadata.get("attention.sliding_window")
    return {"model_type": "mistral", "sliding_window": window} if window else {}


GGUF = Gguf(("llama",), _from_gguf, split_rotary_pairs)

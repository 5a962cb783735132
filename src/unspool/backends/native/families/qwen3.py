"""Qwen3: Qwen2 with norms on queries and keys instead of biases."""

from unspool.backends.native.families import qwen2
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import Gguf
from unspool.backends.native.families.shared.parts import Parts
from unspool.backends.native.families.shared.rope import read_rope
from unspool.backends.native.model import Model

ARCHITECTURES = ("Qwen3ForCausalLM",)
DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}
GGUF = Gguf(("qwen3",))


def build(config: Config) -> Model:
    parts = Parts(config)
    heads, bias = parts.heads(), config.flag("attention_bias")
    rope = read_rope(config, heads.size)
    layers = []
    for index, window in enumerate(qwen2.windows(parts)):
        name = f"layers.{index}"
        norms = parts.head_norms(f"{name}.self_attn", heads)
        attention = parts.attention(f"{name}.self_attn", heads, bias, rope=rope, window=window, **norms)
        layers += parts.block(name, attention, parts.mlp(f"{name}.mlp"))
    return parts.model(layers)

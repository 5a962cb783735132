"""Qwen3: Qwen2 with norms on queries and keys instead of biases."""

from unspool.backends.native.families import qwen2
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import Gguf
from unspool.backends.native.families.shared.parts import Parts
from unspool.backends.native.model import Attention, Model

ARCHITECTURES = ("Qwen3ForCausalLM",)
DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}
GGUF = Gguf(("qwen3",))


def build(config: Config) -> Model:
    parts = Parts(config)
    layers = []
    for index, window in enumerate(qwen2.windows(parts)):
        name = f"layers.{index}"
        layers += parts.block(name, attention(parts, f"{name}.self_attn", window), parts.mlp(f"{name}.mlp"))
    return parts.model(layers)


def attention(parts: Parts, name: str, window: int) -> Attention:
    bias = parts.config.flag("attention_bias")
    return parts.attention(name, bias, rope=parts.rope, window=window, **parts.head_norms(name))

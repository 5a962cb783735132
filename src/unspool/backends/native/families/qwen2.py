"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values, and windows in the later layers."""

from unspool.backends.native.families import llama
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import Gguf
from unspool.backends.native.families.shared.parts import FULL, SLIDING, Parts
from unspool.backends.native.model import Model

ARCHITECTURES = ("Qwen2ForCausalLM",)
DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
GGUF = Gguf(("qwen2",))


def build(config: Config) -> Model:
    parts = Parts(config)
    layers = []
    for index, window in enumerate(windows(parts)):
        name = f"layers.{index}.self_attn"
        projections, out = parts.projections(name, bias=True), parts.out(f"{name}.o_proj")
        mixer = parts.attention_of(name, projections, out, rope=parts.rope, window=window)
        layers += parts.block(f"layers.{index}", mixer, parts.mlp(f"layers.{index}.mlp"))
    return parts.model(layers)


def windows(parts: Parts) -> list[int]:
    window = parts.window() if parts.config.flag("use_sliding_window") else 0
    first = parts.config.count("max_window_layers", least=0) if window else parts.depth
    return parts.windows(window, [SLIDING if index >= first else FULL for index in range(parts.depth)])

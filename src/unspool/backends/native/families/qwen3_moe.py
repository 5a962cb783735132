"""Qwen3 with experts, and perhaps some dense layers among them."""

from unspool.backends.native.families import qwen2, qwen3
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import Gguf, Metadata, Values
from unspool.backends.native.families.shared.parts import Parts
from unspool.backends.native.model import Experts, Mlp, Model

ARCHITECTURES = ("Qwen3MoeForCausalLM",)
DEFAULTS = qwen2.DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


def build(config: Config) -> Model:
    parts = Parts(config)
    window = parts.window() if config.flag("use_sliding_window") else 0
    layers = []
    for index in range(parts.depth):
        name = f"layers.{index}"
        attention = qwen3.attention(parts, f"{name}.self_attn", window)
        layers += parts.block(name, attention, _feed_forward(parts, f"{name}.mlp", index))
    return parts.model(layers)


def _feed_forward(parts: Parts, name: str, index: int) -> Mlp | Experts:
    config = parts.config
    count_key = config.either("num_local_experts", "num_experts")
    if is_dense(config, count_key, index):
        return parts.mlp(name)
    router = parts.router(f"{name}.gate", count_key, normalised=config.flag("norm_topk_prob"))
    return Experts(router, parts.experts(f"{name}.experts", router.experts, config.count("moe_intermediate_size")))


def is_dense(config: Config, count_key: str, index: int) -> bool:
    is_skipped = index in config.indices("mlp_only_layers") or (index + 1) % config.count("decoder_sparse_step") > 0
    return is_skipped or not config.count(count_key, least=0)


def _from_gguf(metadata: Metadata) -> Values:
    return {"num_experts": metadata.count("expert_count"), "norm_topk_prob": metadata.flag("expert_weights_norm", True)}


GGUF = Gguf(("qwen3moe",), _from_gguf)

"""Qwen3.5 with experts, and a shared expert that has a gate."""

from dataclasses import replace

from unspool.backends.native.families import qwen3_5_text
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import Gguf, Metadata, Values
from unspool.backends.native.families.shared.parts import Parts, linear
from unspool.backends.native.model import Experts, Model, PredictionHead

ARCHITECTURES = ("Qwen3_5MoeForCausalLM",)
DEFAULTS = qwen3_5_text.DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}


def build(config: Config) -> Model:
    return qwen3_5_text.build(config, lambda parts, name, _: experts(parts, name))


def build_head(config: Config) -> PredictionHead:
    return qwen3_5_text.build_head(config, lambda parts, name, _: experts(parts, name))


def experts(parts: Parts, name: str, normalised: bool = True) -> Experts:
    router = parts.router(f"{name}.gate", "num_experts", normalised=normalised, gates_shared=True)
    with_gate = (*router.matrix.parts, linear(f"{name}.shared_expert_gate", 1, parts.width))
    return Experts(
        replace(router, matrix=replace(router.matrix, parts=with_gate)),
        parts.experts(f"{name}.experts", router.experts, parts.config.count("moe_intermediate_size")),
        parts.mlp(f"{name}.shared_expert", parts.config.count("shared_expert_intermediate_size")),
    )


def from_gguf(metadata: Metadata) -> Values:
    return qwen3_5_text.from_gguf(metadata) | {
        "num_experts": metadata.count("expert_count"),
        "shared_expert_intermediate_size": metadata.count("expert_shared_feed_forward_length"),
    }


GGUF = Gguf(("qwen35moe",), from_gguf, qwen3_5_text.group_value_heads)

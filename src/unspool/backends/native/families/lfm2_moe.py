"""LFM2 with experts after its first layers. A bias for each expert steers the choice, but not the weights."""

from dataclasses import replace

from unspool.backends.native.families import lfm2
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import SIGMOID, Gguf, Metadata, Values
from unspool.backends.native.families.shared.parts import Parts, vector
from unspool.backends.native.model import Experts, Mlp, Model

ARCHITECTURES = ("Lfm2MoeForCausalLM",)
DEFAULTS = lfm2.DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 7168,
    "moe_intermediate_size": 1792,
    "num_dense_layers": 2,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "use_expert_bias": True,
    "norm_topk_prob": True,
}


def build(config: Config) -> Model:
    return lfm2.build(config, _feed_forward)


def _feed_forward(parts: Parts, name: str, index: int) -> Mlp | Experts:
    config = parts.config
    if index < config.count("num_dense_layers", least=0):
        return lfm2.dense(parts, name, config.count("intermediate_size"))
    router = parts.router(f"{name}.gate", "num_experts", sigmoid=True, epsilon=1e-6)
    router = replace(
        router,
        normalised=config.flag("norm_topk_prob"),
        choice_bias=vector(f"{name}.expert_bias", router.experts) if config.flag("use_expert_bias") else None,
        scale=config.number("routed_scaling_factor", 1),
    )
    inner = config.count("moe_intermediate_size")
    return Experts(router, parts.experts(f"{name}.experts", router.experts, inner, "silu"))


def _from_gguf(metadata: Metadata) -> Values:
    metadata.expect("expert_gating_func", SIGMOID)
    return lfm2.from_gguf(metadata) | {
        "num_dense_layers": metadata.count("leading_dense_block_count", 0, least=0),
        "num_experts": metadata.count("expert_count"),
        "use_expert_bias": metadata.has("exp_probs_b.bias"),
        "norm_topk_prob": metadata.flag("expert_weights_norm", True),
        "routed_scaling_factor": metadata.get("expert_weights_scale") or 1,
    }


GGUF = Gguf(("lfm2moe",), _from_gguf)

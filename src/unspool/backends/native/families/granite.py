"""Granite: Llama with multipliers on the embedding, the attention scores, the branches and the logits."""

from collections.abc import Iterable

from unspool.backends.native.families import llama
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import Gguf, Metadata, Values, split_rotary_pairs
from unspool.backends.native.families.shared.parts import FULL, LINEAR, Parts
from unspool.backends.native.model import Attention, Layer, Model, Op, Rope

ARCHITECTURES = ("GraniteForCausalLM",)
DEFAULTS = llama.DEFAULTS


def build(config: Config) -> Model:
    parts = Parts(config)
    names = [f"layers.{index}" for index in range(parts.depth)]
    bias = config.flag("mlp_bias")
    return model(parts, [(attention(parts, name, parts.rope), parts.mlp(f"{name}.mlp", bias=bias)) for name in names])


def attention(parts: Parts, block: str, rope: Rope | None) -> Attention:
    bias, scale = parts.config.flag("attention_bias"), parts.config.number("attention_multiplier", 1)
    return parts.attention(f"{block}.self_attn", bias, rope=rope, scale=scale)


def model(parts: Parts, blocks: Iterable[tuple[Op, Op]]) -> Model:
    config = parts.config
    layers: list[Layer] = []
    for index, (mixer, feed_forward) in enumerate(blocks):
        layers += parts.block(f"layers.{index}", mixer, feed_forward, config.number("residual_multiplier", 1))
    built = parts.model(layers, embedding_scale=config.number("embedding_multiplier", 1), scales_given_embeddings=True)
    return built.with_head(scale=1 / config.number("logits_scaling", 1))


def from_gguf(metadata: Metadata) -> Values:
    """Granite 4 without Mamba layers is filed under the older architectures, with or without a shared expert."""
    config = {
        "attention_multiplier": metadata.get("attention.scale") or metadata.head_size() ** -0.5,
        "embedding_multiplier": metadata.get("embedding_scale") or 1,
        "residual_multiplier": metadata.get("residual_scale") or 1,
        "logits_scaling": metadata.get("logit_scale") or 1,
        "num_local_experts": metadata.count("expert_count", 0, least=0),
    }
    is_rotated = metadata.flag("rope.scaling.finetuned", True)
    has_shared_mlp = metadata.has("_shexp.weight") or any(".shared_mlp." in name for name in metadata.adapted)
    if is_rotated and all(metadata.kv_heads()) and not has_shared_mlp:
        return config | {"model_type": "granitemoe" if config["num_local_experts"] else "granite"}
    return config | {
        "model_type": "granitemoehybrid",
        "position_embedding_type": "rope" if is_rotated else "nope",
        "layer_types": [FULL if heads else LINEAR for heads in metadata.kv_heads()],
        "shared_intermediate_size": metadata.get(
            metadata.either("expert_shared_feed_forward_length", "feed_forward_length")
        ),
    }


GGUF = Gguf(("granite",), from_gguf, split_rotary_pairs)

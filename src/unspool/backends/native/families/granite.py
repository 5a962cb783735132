"""Granite: Llama with multipliers on the embedding, the attention scores, the branches and the logits."""

from collections.abc import Iterable

from unspool.backends.native.families import llama
from unspool.backends.native.families.config import Config
from unspool.backends.native.families.parts import Parts
from unspool.backends.native.families.rope import read_rope
from unspool.backends.native.model import Attention, Layer, Model, Op, Rope

ARCHITECTURES = ("GraniteForCausalLM",)
DEFAULTS = llama.DEFAULTS


def build(config: Config) -> Model:
    parts = Parts(config)
    rope = read_rope(config, parts.heads().size)
    names = [f"layers.{index}" for index in range(parts.depth)]
    bias = config.flag("mlp_bias")
    return model(parts, [(attention(parts, name, rope), parts.mlp(f"{name}.mlp", bias=bias)) for name in names])


def attention(parts: Parts, block: str, rope: Rope | None) -> Attention:
    bias, scale = parts.config.flag("attention_bias"), parts.config.number("attention_multiplier", 1)
    return parts.attention(f"{block}.self_attn", parts.heads(), bias, rope=rope, scale=scale)


def model(parts: Parts, blocks: Iterable[tuple[Op, Op]]) -> Model:
    config = parts.config
    layers: list[Layer] = []
    for index, (mixer, feed_forward) in enumerate(blocks):
        layers += parts.block(f"layers.{index}", mixer, feed_forward, config.number("residual_multiplier", 1))
    logit_scale = 1 / config.number("logits_scaling", 1)
    return parts.model(layers, logit_scale=logit_scale, embedding_scale=config.number("embedding_multiplier", 1))

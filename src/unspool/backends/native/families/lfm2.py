"""LFM2: most layers mix tokens with a short gated convolution, and a few with attention."""

from collections.abc import Callable
from dataclasses import replace

from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import Gguf, Metadata, Values
from unspool.backends.native.families.shared.parts import (
    FULL,
    MOST_TAPS,
    Parts,
    attention,
    convolution,
    linear,
    matrix,
    mlp,
)
from unspool.backends.native.families.shared.rope import read_rope
from unspool.backends.native.model import Layer, Matrix, Mlp, Model, Op, ShortConv

ARCHITECTURES = ("Lfm2ForCausalLM",)
DEFAULTS = {
    "vocab_size": 65536,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "conv_L_cache": 3,
    "block_multiple_of": 256,
    "block_auto_adjust_ff_dim": True,
    "tie_word_embeddings": True,
}


def dense(parts: Parts, name: str, inner: int) -> Mlp:
    ups = [linear(f"{name}.{role}", inner, parts.width) for role in ("w1", "w3")]
    return mlp(name, ups, linear(f"{name}.w2", parts.width, inner), "silu")


def _feed_forward(parts: Parts, name: str, index: int) -> Mlp:
    return dense(parts, name, _inner_size(parts.config))


def build(config: Config, feed_forward: Callable[[Parts, str, int], Op] = _feed_forward) -> Model:
    parts = Parts(config, "norm_eps")
    heads = parts.heads()
    rope = read_rope(config, heads.size)
    attending = config.indices("full_attn_idxs", range(parts.depth))
    usual = [FULL if index in attending else "conv" for index in range(parts.depth)]

    layers = []
    for index, kind in enumerate(parts.layer_types([FULL, "conv"], usual)):
        block = f"layers.{index}"
        if kind == FULL:
            name = f"{block}.self_attn"
            projections, out = parts.projections(name, heads), parts.out(f"{name}.out_proj", heads)
            mixer: Op = attention(
                name, heads, projections, out, rope=rope, **parts.head_norms(name, heads, "layernorm")
            )
        else:
            mixer = _short_conv(parts, f"{block}.conv")
        layers += [
            Layer(parts.norm(f"{block}.operator_norm"), mixer),
            Layer(parts.norm(f"{block}.ffn_norm"), feed_forward(parts, f"{block}.feed_forward", index)),
        ]
    tied = config.flag(config.either("tie_embedding", "tie_word_embeddings"))
    return replace(parts.model(layers, norm="embedding_norm"), tied=tied)


def _short_conv(parts: Parts, name: str) -> ShortConv:
    width, bias, taps = parts.width, parts.config.flag("conv_bias"), parts.config.count("conv_L_cache", most=MOST_TAPS)
    into = linear(f"{name}.in_proj", 3 * width, width, bias).in_heads(width)
    out = matrix(f"{name}.out_proj", width, width, bias)
    return ShortConv(Matrix(f"{name}.in_proj", (into,)), convolution(f"{name}.conv", taps, bias, [into[:width]]), out)


def _inner_size(config: Config) -> int:
    inner = config.count(config.either("block_ff_dim", "intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim"):
        return inner
    inner = 2 * inner // 3
    if config.is_null("block_ffn_dim_multiplier"):
        return inner
    unit = config.count("block_multiple_of")
    return -(-int(config.number("block_ffn_dim_multiplier", 1) * inner) // unit) * unit


def from_gguf(metadata: Metadata) -> Values:
    up = metadata.tensors.get("blk.0.ffn_up.weight")  # Some converters write the width before it is adjusted.
    return {
        "intermediate_size": up and up.shape[0],
        "layer_types": [FULL if heads else "conv" for heads in metadata.kv_heads()],
        "norm_eps": metadata.epsilon(),
        "conv_L_cache": metadata.count("shortconv.l_cache"),
        "conv_bias": metadata.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


GGUF = Gguf(("lfm2",), from_gguf)

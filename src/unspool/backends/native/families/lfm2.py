"""LFM2: most layers mix tokens with a short gated convolution, and a few with attention."""

from dataclasses import replace

from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import Gguf, Metadata, Values
from unspool.backends.native.families.shared.parts import FULL, FeedForward, Parts, linear, matrix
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
    return parts.mlp(name, inner, activation="silu", roles=("w1", "w3", "w2"))


def _feed_forward(parts: Parts, name: str, index: int) -> Mlp:
    return dense(parts, name, _inner_size(parts.config))


def build(config: Config, feed_forward: FeedForward = _feed_forward) -> Model:
    parts = Parts(config, "norm_eps")
    attending = config.indices("full_attn_idxs", range(parts.depth))
    usual = [FULL if index in attending else "conv" for index in range(parts.depth)]

    layers = []
    for index, kind in enumerate(parts.layer_types([FULL, "conv"], usual)):
        block = f"layers.{index}"
        mixer = _attention(parts, f"{block}.self_attn") if kind == FULL else _short_conv(parts, f"{block}.conv")
        layers += [
            Layer(parts.norm(f"{block}.operator_norm"), mixer),
            Layer(parts.norm(f"{block}.ffn_norm"), feed_forward(parts, f"{block}.feed_forward", index)),
        ]
    tied = config.flag(config.either("tie_embedding", "tie_word_embeddings"))
    return replace(parts.model(layers, norm="embedding_norm"), tied=tied)


def _attention(parts: Parts, name: str) -> Op:
    out, norms = parts.out(f"{name}.out_proj"), parts.head_norms(name, "layernorm")
    return parts.attention_of(name, parts.projections(name), out, rope=parts.rope, **norms)


def _short_conv(parts: Parts, name: str) -> ShortConv:
    width, bias = parts.width, parts.config.flag("conv_bias")
    into = linear(f"{name}.in_proj", 3 * width, width, bias).in_heads(width)
    convolution = parts.convolution(f"{name}.conv", "conv_L_cache", bias, [into[:width]])
    return ShortConv(Matrix(f"{name}.in_proj", (into,)), convolution, matrix(f"{name}.out_proj", width, width, bias))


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

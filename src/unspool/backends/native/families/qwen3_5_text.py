"""Qwen3.5: three layers in four use the gated delta rule, and the fourth gated attention."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from unspool.backends.native.families.qwen3_vl_text import with_axes
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import Gguf, Metadata, Values
from unspool.backends.native.families.shared.parts import FULL, LINEAR, FeedForward, Parts, linear, matrix, vector
from unspool.backends.native.families.shared.rope import read_rope
from unspool.backends.native.model import Attention, GatedDelta, Matrix, Model, Norm, Op, PredictionHead, Weight
from unspool.backends.native.sources.views import columns_gathered, gathered
from unspool.checkpoint.tensors import Tensor

ARCHITECTURES = ("Qwen3_5ForCausalLM",)
DEFAULTS = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


class DeltaShape(NamedTuple):
    heads: int
    key_heads: int
    key_size: int
    value_size: int


DeltaInputs: TypeAlias = Callable[[Parts, str, DeltaShape], list[Weight]]
"""The rows that give a delta layer's queries, keys, values, gates, steps and rates."""


def _dense(parts: Parts, name: str, index: int) -> Op:
    return parts.mlp(name)


def _delta_inputs(parts: Parts, name: str, shape: DeltaShape) -> list[Weight]:
    gates = linear(f"{name}.in_proj_z", shape.heads * shape.value_size, parts.width).in_heads(shape.value_size)
    steps, rates = (linear(f"{name}.in_proj_{letter}", shape.heads, parts.width) for letter in "ab")
    return [*_convolved(parts, name, shape), gates, steps, rates]


def build(config: Config, feed_forward: FeedForward = _dense, delta_inputs: DeltaInputs = _delta_inputs) -> Model:
    """The rotary embedding has three axes, but text has the same position on all of them."""
    parts = Parts(config, gain_offset=1)
    usual = parts.every(config.count("full_attention_interval"), FULL, LINEAR)
    layers = []
    for index, kind in enumerate(parts.layer_types([FULL, LINEAR], usual)):
        name = f"layers.{index}"
        if kind == FULL:
            mixer: Op = _attention(parts, f"{name}.self_attn")
        else:
            mixer = _delta(parts, f"{name}.linear_attn", delta_inputs)
        layers += parts.block(name, mixer, feed_forward(parts, f"{name}.mlp", index))
    return with_axes(config, parts.model(layers), (11, 11, 10))


def build_head(config: Config, feed_forward: FeedForward = _dense) -> PredictionHead:
    """Its multi-token-prediction head is one more block with full attention, which transformers does not load."""
    parts, name = Parts(config, gain_offset=1), "mtp.layers.0"
    mixer = _attention(parts, f"{name}.self_attn")
    return PredictionHead(
        **vars(parts.model(parts.block(name, mixer, feed_forward(parts, f"{name}.mlp", 0)), norm="mtp.norm")),
        into=matrix("mtp.fc", parts.width, 2 * parts.width),
        embedding_norm=parts.norm("mtp.pre_fc_norm_embedding"),
        hidden_norm=parts.norm("mtp.pre_fc_norm_hidden"),
    )


def _attention(parts: Parts, name: str) -> Attention:
    heads, bias = parts.heads, parts.config.flag("attention_bias")
    _, keys, values = parts.projections(name, bias)
    doubled = linear(f"{name}.q_proj", 2 * heads.queries * heads.size, parts.width, bias)
    halves = doubled.split(*[heads.size] * 2 * heads.queries)  # Each head's query is followed by its gate.
    projections, out = [*halves[0::2], keys, values, *halves[1::2]], parts.out(f"{name}.o_proj", bias)
    rope = read_rope(parts.config, heads.size, partial=True)
    return parts.attention_of(name, projections, out, rope=rope, gated=True, **parts.head_norms(name))


def delta_shape(parts: Parts) -> DeltaShape:
    heads, key_heads = parts.head_count("linear_num_value_heads"), parts.config.count("linear_num_key_heads")
    if heads % key_heads:
        raise parts.config.refuse("linear_num_key_heads", f"it must divide the {heads} value heads")
    key_size, value_size = parts.head_size("linear_key_head_dim"), parts.head_size("linear_value_head_dim")
    return DeltaShape(heads, key_heads, key_size, value_size)


def _convolved(parts: Parts, name: str, shape: DeltaShape) -> list[Weight]:
    """The queries and keys, and the values, in the order of the convolution's channels."""
    keys = shape.key_heads * shape.key_size
    qkv = linear(f"{name}.in_proj_qkv", 2 * keys + shape.heads * shape.value_size, parts.width)
    return [qkv[: 2 * keys].in_heads(shape.key_size), qkv[2 * keys :].in_heads(shape.value_size)]


def _delta(parts: Parts, name: str, inputs: DeltaInputs) -> GatedDelta:
    shape = heads, key_heads, key_size, value_size = delta_shape(parts)
    channels = _convolved(parts, name, shape)
    return GatedDelta(
        into=Matrix(f"{name}.in_proj", tuple(inputs(parts, name, shape))),
        convolution=parts.convolution(f"{name}.conv1d", "linear_conv_kernel_dim", False, channels),
        activation=parts.activation(),
        heads=heads,
        key_heads=key_heads,
        key_size=key_size,
        value_size=value_size,
        log_decay_rates=vector(f"{name}.A_log", heads),
        step_bias=vector(f"{name}.dt_bias", heads),
        norm=Norm(vector(f"{name}.norm.weight", value_size), parts.epsilon),  # This one has no offset.
        out=matrix(f"{name}.out_proj", parts.width, heads * value_size),
    )


def from_gguf(metadata: Metadata) -> Values:
    heads = metadata.count("ssm.time_step_rank")
    config: Values = {}
    if metadata.get("attention.recurrent_layers") is not None:
        config["layer_types"] = [LINEAR if mark else FULL for mark in metadata.by_layer("attention.recurrent_layers")]
    return config | {
        "partial_rotary_factor": 1,  # The rotary parameters have it, where it is less.
        "full_attention_interval": metadata.count("full_attention_interval", 4),
        "linear_conv_kernel_dim": metadata.count("ssm.conv_kernel"),
        "linear_key_head_dim": metadata.count("ssm.state_size"),
        "linear_value_head_dim": metadata.count("ssm.inner_size") // heads,
        "linear_num_key_heads": metadata.count("ssm.group_count"),
        "linear_num_value_heads": heads,
        "value_heads_in_turn": metadata.flag("ssm.v_head_reordered", True),
    }


def group_value_heads(config: Values, name: str, tensor: Tensor) -> Tensor:
    """transformers keeps the value heads of one key head together, and llama.cpp interleaves them."""
    heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
    role = name.partition(".linear_attn.")[2].removesuffix(".weight")
    if heads == key_heads or role in ("", "norm") or not config["value_heads_in_turn"]:
        return tensor
    size = 1 if role in ("in_proj_a", "in_proj_b", "A_log", "dt_bias") else config["linear_value_head_dim"]
    order = np.arange(heads * size).reshape(-1, key_heads, size).swapaxes(0, 1).ravel()
    if role == "out_proj":
        return columns_gathered(tensor, order)
    before = tensor.shape[0] - len(order)  # Queries and keys.
    return gathered([tensor], np.concatenate([np.arange(before), before + order]))


GGUF = Gguf(("qwen35",), from_gguf, group_value_heads)

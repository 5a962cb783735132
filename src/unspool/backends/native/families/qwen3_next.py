"""Qwen3-Next: Qwen3.5 with experts, whose delta layers keep their inputs' rows together by key head."""

from dataclasses import replace

import numpy as np

from unspool.backends.native.families import qwen3_5_moe_text, qwen3_5_text, qwen3_moe
from unspool.backends.native.families.qwen3_5_text import DeltaShape
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import Gguf, Metadata, Values
from unspool.backends.native.families.shared.parts import Parts, linear
from unspool.backends.native.model import Experts, Mlp, Model, PredictionHead, Weight
from unspool.backends.native.sources.views import gathered
from unspool.checkpoint.tensors import Tensor

ARCHITECTURES = ("Qwen3NextForCausalLM",)
DEFAULTS = qwen3_5_moe_text.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "decoder_sparse_step": 1,
    "norm_topk_prob": True,
}


def build(config: Config) -> Model:
    return replace(qwen3_5_text.build(config, _feed_forward, _delta_inputs), mrope_section=())


def build_head(config: Config) -> PredictionHead:
    return qwen3_5_text.build_head(config, _feed_forward)


def _feed_forward(parts: Parts, name: str, index: int) -> Mlp | Experts:
    if qwen3_moe.is_dense(parts.config, "num_experts", index):
        return parts.mlp(name)
    return qwen3_5_moe_text.experts(parts, name, normalised=parts.config.flag("norm_topk_prob"))


def _delta_inputs(parts: Parts, name: str, shape: DeltaShape) -> list[Weight]:
    """One matrix holds the query, key, values and gates of each key head in turn, and another the rates and steps."""
    group = shape.heads // shape.key_heads
    head_sizes = shape.key_size, shape.key_size, shape.value_size, shape.value_size
    sizes = _rows_of_a_key_head(shape)
    joined = linear(f"{name}.in_proj_qkvz", shape.key_heads * sum(sizes), parts.width)
    pieces = joined.split(*sizes * shape.key_heads)
    by_role = [piece.in_heads(size) for role, size in enumerate(head_sizes) for piece in pieces[role::4]]

    numbers = linear(f"{name}.in_proj_ba", 2 * shape.heads, parts.width)
    rates = tuple(row for row in numbers.rows if row % (2 * group) < group)
    steps = tuple(row + group for row in rates)
    return [*by_role, replace(numbers, rows=steps), replace(numbers, rows=rates)]


def _rows_of_a_key_head(shape: DeltaShape) -> list[int]:
    values = shape.heads // shape.key_heads * shape.value_size
    return [shape.key_size, shape.key_size, values, values]


def _from_gguf(metadata: Metadata) -> Values:
    """Early files keep transformers' matrix, as ssm_in."""
    return qwen3_5_moe_text.from_gguf(metadata) | {
        "norm_topk_prob": metadata.flag("expert_weights_norm", True),
        "rows_by_role": not metadata.has("ssm_in.weight"),
    }


def _group_by_key_head(config: Values, name: str, tensor: Tensor) -> Tensor:
    """A file has all queries, then all keys, all values and all gates."""
    if not name.endswith("in_proj_qkvz.weight") or not config["rows_by_role"]:
        return tensor
    shape = qwen3_5_text.delta_shape(Parts(Config(config)))
    ends = np.cumsum(_rows_of_a_key_head(shape)) * shape.key_heads
    roles = np.split(np.arange(ends[-1]), ends[:-1])
    return gathered([tensor], np.hstack([rows.reshape(shape.key_heads, -1) for rows in roles]).ravel())


GGUF = Gguf(("qwen3next",), _from_gguf, _group_by_key_head)

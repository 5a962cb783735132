"""Granite 4: Mamba-2 or attention in each block, then a shared feed-forward block with or without experts."""

from unspool.backends.native.families import granite, granitemoe
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import Gguf, Metadata, Values, split_rotary_pairs
from unspool.backends.native.families.shared.mamba import MambaKeys, mamba2
from unspool.backends.native.families.shared.parts import FULL, LINEAR, MOST_HEAD_SIZE, Parts, linear, mlp
from unspool.backends.native.model import Model, Op

ARCHITECTURES = ("GraniteMoeHybridForCausalLM",)
DEFAULTS = granitemoe.DEFAULTS | {
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_conv_bias": True,
}


def build(config: Config) -> Model:
    parts = Parts(config)
    rope = parts.rope if config.get("position_embedding_type") == "rope" else None
    inner = config.count("shared_intermediate_size")
    kinds = parts.layer_types([FULL, LINEAR], [LINEAR] * parts.depth, config.either("layers_block_type", "layer_types"))
    blocks: list[tuple[Op, Op]] = []
    for index, kind in enumerate(kinds):
        name = f"layers.{index}"
        mixer = granite.attention(parts, name, rope) if kind == FULL else _mamba(parts, f"{name}.mamba")
        ups = linear(f"{name}.shared_mlp.input_linear", 2 * inner, parts.width).split(inner, inner)
        down = linear(f"{name}.shared_mlp.output_linear", parts.width, inner)
        shared = mlp(f"{name}.shared_mlp", ups, down, parts.activation())
        has_experts = config.count("num_local_experts", least=0) > 0
        blocks.append((mixer, granitemoe.experts(parts, name, shared) if has_experts else shared))
    return granite.model(parts, blocks)


def _mamba(parts: Parts, name: str) -> Op:
    config = parts.config
    inner, heads = config.count("mamba_expand") * parts.width, parts.head_count("mamba_n_heads")
    if inner % heads or inner // heads > MOST_HEAD_SIZE:
        raise config.refuse("mamba_n_heads", f"it must divide {inner} into heads of at most {MOST_HEAD_SIZE}")
    if config.get("mamba_d_head", "auto") not in ("auto", inner // heads):
        raise config.refuse("mamba_d_head", f"the other sizes make it {inner // heads}")
    return mamba2(parts, name, heads, inner // heads, MambaKeys())


def _from_gguf(metadata: Metadata) -> Values:
    return granite.from_gguf(metadata) | {
        "mamba_expand": metadata.count("ssm.inner_size") // metadata.count("embedding_length"),
        "mamba_n_heads": metadata.count("ssm.time_step_rank"),
        "mamba_n_groups": metadata.count("ssm.group_count"),
        "mamba_d_state": metadata.count("ssm.state_size"),
        "mamba_d_conv": metadata.count("ssm.conv_kernel"),
        "mamba_conv_bias": metadata.has("ssm_conv1d.bias"),
        "mamba_proj_bias": metadata.has("ssm_in.bias"),
    }


GGUF = Gguf(("granitehybrid",), _from_gguf, split_rotary_pairs)

"""Nemotron-H and Nemotron 3: each block is one of Mamba-2, attention without positions, an MLP or experts."""

from dataclasses import replace

from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import SIGMOID, Gguf, Metadata, Values, split_rotary_pairs
from unspool.backends.native.families.shared.mamba import MambaKeys, mamba2
from unspool.backends.native.families.shared.parts import FULL, LINEAR, MOST_LAYERS, Parts, matrix, mlp, stacked, vector
from unspool.backends.native.model import Experts, Latent, Layer, Mlp, Model, Op, Parallel

ARCHITECTURES = ("NemotronHForCausalLM",)
HANDLES = ("auto_map",)  # The published checkpoints carry their own code for what transformers has.
DEFAULTS = {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "layer_norm_epsilon": 1e-5,
    "hybrid_override_pattern": "ME*-",
    "mlp_hidden_act": "relu2",
    "ssm_state_size": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
    "norm_topk_prob": True,
}
_KINDS = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}


def build(config: Config) -> Model:
    config.refuse_if_set("sliding_window", "this family has no sliding window")
    config.refuse_if_set("attention_bias", "this family's attention has no biases")
    parts = Parts(config, "layer_norm_epsilon")
    layers = []
    for index, kind in enumerate(_layer_types(parts)):
        name = f"layers.{index}.mixer"
        if kind == LINEAR:
            op = _mamba(parts, name)
        elif kind == FULL:
            op = parts.attention(name)
        else:
            op = _experts(parts, name) if kind == "moe" else _mlp(parts, name, config.count("intermediate_size"))
        layers.append(Layer(parts.norm(f"layers.{index}.norm"), op))
    return parts.model(layers, "norm_f", "embeddings")


def _layer_types(parts: Parts) -> list[str]:
    """The list, or else the pattern of letters, also gives the count of layers."""
    config = parts.config
    key = config.either("layer_types", "layers_block_type", "hybrid_override_pattern")
    given = config.get(key)
    if not isinstance(given, list | str) or not 1 <= len(given) <= MOST_LAYERS:
        raise config.refuse(key, f"it must name from 1 to {MOST_LAYERS} layers")
    if key != "hybrid_override_pattern":
        return parts.layer_types(_KINDS.values(), given, key)
    if not isinstance(given, str) or set(given) - set(_KINDS):
        raise config.refuse(key, f"only these letters are implemented: {' '.join(_KINDS)}")
    return [_KINDS[letter] for letter in given]


def _mamba(parts: Parts, name: str) -> Op:
    config = parts.config
    keys = MambaKeys(
        groups=config.either("mamba_n_groups", "n_groups"),
        state_size="ssm_state_size",
        taps=config.either("mamba_d_conv", "conv_kernel"),
        convolution_bias=config.either("mamba_conv_bias", "use_conv_bias"),
        bias="use_bias",
        activation="mamba_hidden_act",
        step_limits=config.either("mamba_dt_limit", "time_step_limit"),
    )
    return mamba2(parts, name, parts.head_count("mamba_num_heads"), parts.head_size("mamba_head_dim"), keys)


def _mlp(parts: Parts, name: str, inner: int) -> Mlp:
    bias, activation = parts.config.flag("mlp_bias"), parts.activation("mlp_hidden_act")
    return parts.mlp(name, inner, bias, activation, roles=("up_proj", "down_proj"))


def _experts(parts: Parts, name: str) -> Experts | Parallel:
    config = parts.config
    router = parts.router(f"{name}.gate", config.either("num_local_experts", "n_routed_experts"), sigmoid=True)
    router = replace(
        router,
        normalised=config.flag("norm_topk_prob"),
        choice_bias=vector(f"{name}.gate.e_score_correction_bias", router.experts),
        groups=config.count("n_group", 1),
        chosen_groups=config.count("topk_group", 1, most=config.count("n_group", 1)),
        scale=config.number("routed_scaling_factor", 1),
    )
    if router.experts % router.groups or router.chosen > router.experts // router.groups * router.chosen_groups:
        raise config.refuse("n_group", f"it must divide the {router.experts} experts, and leave enough to choose from")

    inner, width = config.count("moe_intermediate_size"), config.count("moe_latent_size", parts.width)
    up = stacked(f"{name}.experts.up_proj", router.experts, inner, width)
    down = stacked(f"{name}.experts.down_proj", router.experts, width, inner)
    experts = mlp(f"{name}.experts", [up], down, parts.activation("mlp_hidden_act"), router.experts)
    shared = _mlp(parts, f"{name}.shared_experts", config.count("moe_shared_expert_intermediate_size"))
    if config.get("moe_latent_size") is None:
        return Experts(router, experts, shared)
    into = matrix(f"{name}.fc1_latent_proj", width, parts.width, config.flag("mlp_bias"))
    out_of = matrix(f"{name}.fc2_latent_proj", parts.width, width, config.flag("mlp_bias"))
    return Parallel((Layer(None, Experts(router, experts, latent=Latent(into, out_of, width))), Layer(None, shared)))


def _from_gguf(metadata: Metadata) -> Values:
    """The tensors say what each layer is. Some converters write 0 as the width of every MLP."""
    marks = {"ssm_in": LINEAR, "attn_output": FULL, "ffn_gate_inp": "moe"}
    kinds = [
        next((kind for mark, kind in marks.items() if f"blk.{index}.{mark}.weight" in metadata.tensors), "mlp")
        for index in range(metadata.depth)
    ]
    widths = [entry.shape[0] for name, entry in metadata.tensors.items() if name.endswith("ffn_up.weight")]
    latents = [entry.shape[0] for name, entry in metadata.tensors.items() if name.endswith("ffn_latent_down.weight")]
    mamba_heads = metadata.count("ssm.time_step_rank")
    metadata.expect("expert_gating_func", SIGMOID)
    return {
        "layer_types": kinds,
        "intermediate_size": max(widths, default=None),
        "layer_norm_epsilon": metadata.epsilon(),
        "mamba_num_heads": mamba_heads,
        "mamba_head_dim": metadata.count("ssm.inner_size") // mamba_heads,
        "n_groups": metadata.count("ssm.group_count"),
        "ssm_state_size": metadata.count("ssm.state_size"),
        "conv_kernel": metadata.count("ssm.conv_kernel"),
        "use_conv_bias": metadata.has("ssm_conv1d.bias"),
        "use_bias": metadata.has("ssm_in.bias"),
        "n_routed_experts": metadata.get("expert_count"),
        "n_group": metadata.get("expert_group_count") or 1,
        "topk_group": metadata.get("expert_group_used_count") or 1,
        "norm_topk_prob": metadata.flag("expert_weights_norm"),
        "routed_scaling_factor": metadata.get("expert_weights_scale") or 1,
        "moe_shared_expert_intermediate_size": metadata.get("expert_shared_feed_forward_length"),
        "moe_latent_size": max(latents, default=None),
    }


GGUF = Gguf(("nemotron_h", "nemotron_h_moe"), _from_gguf, split_rotary_pairs)

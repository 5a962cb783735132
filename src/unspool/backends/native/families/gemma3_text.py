"""Gemma 3: norms on both sides of each branch, and five layers in six with a window and their own rotary base."""

from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import Gguf, Metadata, Values
from unspool.backends.native.families.shared.parts import FULL, SLIDING, Parts
from unspool.backends.native.families.shared.rope import read_rope
from unspool.backends.native.model import Attention, Layer, Mlp, Model, Rope

ARCHITECTURES = ("Gemma3ForCausalLM",)
DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}


def build(config: Config) -> Model:
    """transformers reads `attn_logit_softcapping` but never applies it, and nor does this."""
    config.refuse_if_set("use_bidirectional_attention", "only causal attention is implemented")
    parts = Parts(config, gain_offset=1)
    bias, scale = config.flag("attention_bias"), config.number("query_pre_attn_scalar") ** -0.5
    usual = parts.every(config.count("sliding_window_pattern"), FULL, SLIDING)

    layers = []
    for index, window in enumerate(parts.windows(parts.window(), usual)):
        name = f"layers.{index}"
        rope = _rope(config, SLIDING if window else FULL, parts.heads.size)
        norms = parts.head_norms(f"{name}.self_attn")
        attention = parts.attention(f"{name}.self_attn", bias, scale=scale, rope=rope, window=window, **norms)
        mlp = parts.mlp(f"{name}.mlp", activation=parts.activation("hidden_activation"))
        layers += [sandwiched(parts, name, attention), sandwiched(parts, name, mlp)]
    return model(parts, layers)


def sandwiched(parts: Parts, block: str, op: Attention | Mlp) -> Layer:
    before, after = ("pre_feedforward", "post_feedforward") if isinstance(op, Mlp) else ("input", "post_attention")
    return Layer(parts.norm(f"{block}.{before}_layernorm"), op, parts.norm(f"{block}.{after}_layernorm"))


def model(parts: Parts, layers: list[Layer]) -> Model:
    capped = parts.config.get("final_logit_softcapping") is not None
    soft_cap = parts.config.number("final_logit_softcapping") if capped else 0
    return parts.model(layers, embedding_scale=parts.width**0.5).with_head(soft_cap=soft_cap)


def _rope(config: Config, kind: str, head_size: int) -> Rope:
    section = config.section("rope_parameters").section(kind)
    if kind == SLIDING:
        return read_rope(config, head_size, section, theta_key="rope_local_base_freq")
    if scaling := config.section("rope_scaling").values:
        # transformers has filled in the plain `rope_type` by now, so the older key `type` would come too late.
        if "type" in scaling and "rope_type" not in scaling and not section.values:
            raise config.refuse("rope_scaling", "this family needs its kind under rope_type")
        section = Config({**section.values, **scaling}, prefix=f"{config.prefix}rope_scaling.")
    return read_rope(config, head_size, section)


def from_gguf(metadata: Metadata) -> Values:
    # A file does not keep the scale of the scores. It follows the heads' size, except in the 27B model.
    width, heads = metadata.count("embedding_length"), metadata.count("attention.head_count")
    return metadata.windows(6) | {
        "query_pre_attn_scalar": width // heads if metadata.depth == 62 else metadata.head_size(),
        "final_logit_softcapping": metadata.get("final_logit_softcapping") or None,
        "rope_parameters": {FULL: metadata.rope(), SLIDING: {"rope_theta": metadata.number("rope.freq_base_swa", 1e4)}},
    }


GGUF = Gguf(("gemma3",), from_gguf)

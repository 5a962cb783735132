"""Phi-3 and Phi-4: Llama with joined matrices, partial rotation and LongRoPE."""

from unspool.backends.native.families import llama
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import Gguf, Metadata, Values
from unspool.backends.native.families.shared.parts import Parts, linear, mlp
from unspool.backends.native.families.shared.rope import read_longrope, read_rope, rope_kind, rope_section
from unspool.backends.native.model import Model

ARCHITECTURES = ("Phi3ForCausalLM",)
HANDLES = ("auto_map",)  # The published checkpoints carry a copy of the code that transformers has.
DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


def build(config: Config) -> Model:
    parts = Parts(config)
    heads, inner = parts.heads, config.count("intermediate_size")
    long_rope = None
    # "su" and "yarn" are the old names of LongRoPE in this family.
    if rope_kind(rope_section(config), ("default", "longrope", "su", "yarn")) == "default":
        rope = read_rope(config, heads.size, partial=True)
    else:
        rope, long_rope = read_longrope(config, heads.size)

    layers = []
    for index in range(parts.depth):
        name = f"layers.{index}"
        qkv = linear(f"{name}.self_attn.qkv_proj", (heads.queries + 2 * heads.keys) * heads.size, parts.width)
        out = parts.out(f"{name}.self_attn.o_proj")
        mixer = parts.attention_of(f"{name}.self_attn", [qkv], out, rope=rope, window=parts.window())
        ups = linear(f"{name}.mlp.gate_up_proj", 2 * inner, parts.width).split(inner, inner)
        down = linear(f"{name}.mlp.down_proj", parts.width, inner)
        layers += parts.block(name, mixer, mlp(f"{name}.mlp", ups, down, parts.activation()))
    return parts.model(layers, long_rope=long_rope)


def _from_gguf(metadata: Metadata) -> Values:
    rope = metadata.rope()
    if "rope_factors_long.weight" in metadata.tensors:
        rope |= {f"{kind}_factor": metadata.floats(f"rope_factors_{kind}.weight") for kind in ("short", "long")}
        rope |= {"rope_type": "longrope", "attention_factor": metadata.number("rope.scaling.attn_factor", 1)}
    return {
        "rope_parameters": rope,
        "original_max_position_embeddings": metadata.trained_length(),
        "sliding_window": metadata.get("attention.sliding_window") or None,
    }


GGUF = Gguf(("phi3",), _from_gguf)

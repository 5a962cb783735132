"""gpt-oss: experts with a clamped gate, attention sinks, and a window in every other layer."""

import numpy as np

from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import Gguf, Metadata, Values
from unspool.backends.native.families.shared.parts import FULL, SLIDING, Parts, mlp, vector
from unspool.backends.native.model import ClampedSwiglu, Experts, Model, Weight
from unspool.backends.native.sources.views import gathered
from unspool.checkpoint.tensors import Tensor

ARCHITECTURES = ("GptOssForCausalLM",)
DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "sliding_window": 128,
    "attention_bias": True,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "rope_theta": 150000,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096},
}


def build(config: Config) -> Model:
    parts = Parts(config)
    bias = config.flag("attention_bias")
    layers = []
    for index, window in enumerate(parts.windows(parts.window(), parts.every(2, FULL, SLIDING))):
        name = f"layers.{index}"
        sinks = vector(f"{name}.self_attn.sinks", parts.heads.queries)
        attention = parts.attention(f"{name}.self_attn", bias, rope=parts.rope, window=window, sinks=sinks)
        layers += parts.block(name, attention, _experts(parts, f"{name}.mlp"))
    return parts.model(layers)


def _experts(parts: Parts, name: str) -> Experts:
    config, inner = parts.config, parts.config.count("intermediate_size")
    router = parts.router(f"{name}.router", config.either("num_experts", "num_local_experts"), bias=True)

    def stacked(role: str, outputs: int, inputs: int) -> Weight:
        tensor = f"{name}.experts.{role}"
        return Weight(tensor, (router.experts, inputs, outputs), range(outputs), f"{tensor}_bias", transposed=True)

    gate_up, down = stacked("gate_up_proj", 2 * inner, parts.width), stacked("down_proj", parts.width, inner)
    activation = ClampedSwiglu(config.number("swiglu_alpha"), config.number("swiglu_limit"))
    return Experts(router, mlp(f"{name}.experts", [gate_up[0::2], gate_up[1::2]], down, activation, router.experts))


def _from_gguf(metadata: Metadata) -> Values:
    rope = {"truncate": False} | metadata.rope()  # Older files do not say.
    metadata.expect("rope.freq_base_swa", rope["rope_theta"])
    return metadata.windows(2) | {
        "num_local_experts": metadata.count("expert_count"),
        "rope_parameters": rope,
        "gate_up_interleaved": metadata.flag("expert_gate_up_interleaved"),
    }


def _interleave(config: Values, name: str, tensor: Tensor) -> Tensor:
    """Most files keep the gate apart from the up projection, whose rows take turns in transformers."""
    if "gate_up_proj" in name and not config["gate_up_interleaved"]:
        return gathered([tensor], np.arange(tensor.shape[-2]).reshape(2, -1).T.ravel())
    return tensor


GGUF = Gguf(("gpt-oss",), _from_gguf, _interleave)

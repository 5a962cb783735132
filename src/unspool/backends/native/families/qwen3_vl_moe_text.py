"""The text model of Qwen3-VL with experts."""

from unspool.backends.native.families import qwen3_moe, qwen3_vl_text
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import Gguf
from unspool.backends.native.model import Model

ARCHITECTURES = ("Qwen3VLMoeTextModel",)
DEFAULTS = qwen3_moe.DEFAULTS | {
    "intermediate_size": 5632,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "max_position_embeddings": 128000,
    "rope_theta": 5e5,
    "moe_intermediate_size": 1408,
    "num_experts": 60,
    "num_experts_per_tok": 4,
}
GGUF = Gguf(("qwen3vlmoe",), lambda metadata: {"num_experts": metadata.count("expert_count")})


def build(config: Config) -> Model:
    model = qwen3_moe.build(config.overriding(use_sliding_window=False, norm_topk_prob=True))
    return qwen3_vl_text.with_axes(config, model)

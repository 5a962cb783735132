"""Granite with experts."""

from unspool.backends.native.families import granite
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import Gguf, split_rotary_pairs
from unspool.backends.native.families.shared.parts import Parts
from unspool.backends.native.model import Experts, Mlp, Model

ARCHITECTURES = ("GraniteMoeForCausalLM",)
DEFAULTS = granite.DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}
GGUF = Gguf(("granitemoe",), granite.from_gguf, split_rotary_pairs)


def build(config: Config) -> Model:
    parts = Parts(config)
    names = [f"layers.{index}" for index in range(parts.depth)]
    return granite.model(parts, [(granite.attention(parts, name, parts.rope), experts(parts, name)) for name in names])


def experts(parts: Parts, block: str, shared: Mlp | None = None) -> Experts:
    name = f"{block}.block_sparse_moe"
    router = parts.router(f"{name}.router", "num_local_experts")
    inner = parts.config.count("intermediate_size")
    return Experts(router, parts.experts(f"{name}.experts", router.experts, inner), shared)

"""A GGUF file's metadata as the transformers config that the families read.

A family that llama.cpp also runs has `GGUF`, which says what is particular to it. What is common is here.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from unspool.backends.native.families.shared.config import Config, UnsupportedError
from unspool.backends.native.families.shared.parts import FULL, MOST_LAYERS, MOST_POSITIONS, SLIDING
from unspool.backends.native.sources.views import gathered
from unspool.checkpoint.gguf_file import GgufFile
from unspool.checkpoint.tensors import Tensor

Values: TypeAlias = dict[str, Any]

SOFTMAX, SIGMOID = 1, 2
"""Values of `expert_gating_func`."""
_POOLING_TYPES = (1, 2, 3, 4)  # Mean, first token, last token and reranking.
_HARMLESS_KEYS = (
    # Sizes. If one mattered, a tensor's shape would not match.
    r"vocab_size|attention\.(value_length(_swa)?|head_dim)|expert_(shared_)?(count|feed_forward_length)",
    r"moe_latent_size|ssm\.(conv_kernel|inner_size|state_size|time_step_rank|group_count)",
    r"tensor_data_layout|use_parallel_residual",  # Early files of Llama and Qwen have these, to no effect.
    # These are read wherever they apply.
    r"attention\.layer_norm_epsilon|rope\.scale_linear|rope\.scaling\.(finetuned|original_context_length|yarn_\w+)",
    # Pictures and sound.
    r"(vision|audio|mm)[._].+|(image|video)_\w+|spatial_merge_size|n_deepstack_layers|deepstack_mapping",
    r"rope\.(dimension_sections|mrope_\w+|section_order)|mrope_sections",
)
# A key that no family reads changes nothing if it is zero or false, or else has the value here.
_NEUTRAL = {
    "rope.scaling.attn_factor": (1,),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "expert_gating_func": (0, SOFTMAX),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    **dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale"), (0, 1)),
}


class Metadata(Config):
    """The keys of a file's architecture, less their prefix. It notes which of them are read."""

    def __init__(self, file: GgufFile, architecture: str, adapted: Sequence[str]) -> None:
        prefix = f"{architecture}."
        values = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
        super().__init__(values, prefix=prefix)
        self._read: set[str] = set()
        self.tensors = file.tensors
        self.adapted = adapted
        """The modules that an adapter changes. Their names tell apart families that the converter files as one."""
        self._blocks = self.count("block_count", most=MOST_LAYERS)
        # The last blocks may only draft tokens.
        self.depth = self._blocks - self.count("nextn_predict_layers", 0, least=0, most=self._blocks - 1)

    def get(self, key: str, fallback: Any = None) -> Any:
        self._read.add(key)
        return super().get(key, fallback)

    def flag(self, key: str, fallback: bool = False) -> bool:
        self._read.add(key)
        return super().flag(key, fallback)

    def expect(self, key: str, value: float) -> None:
        """For a key that may be left out, and that has only one implemented value."""
        if self.get(key, value) != value:
            raise self.refuse(key, f"only {value} is implemented")

    def refuse_unread(self) -> None:
        """Refuse a setting that the family has not read, since ignoring it would change the result."""
        for key, value in self.values.items():
            is_harmless = value in _NEUTRAL.get(key, (0,)) or re.fullmatch("|".join(_HARMLESS_KEYS), key)
            if key not in self._read and not is_harmless:
                raise self.refuse(key, "that key is not implemented for this architecture")
        for name in self.tensors:
            if name.startswith("rope_") and name not in self._read:
                raise UnsupportedError(f"the tensor {name} is not implemented for this architecture")

    def has(self, *endings: str) -> bool:
        """Whether some tensor's name has one of these endings."""
        return any(name.endswith(endings) for name in self.tensors)

    def by_layer(self, key: str, fallback: int | None = None) -> list[int]:
        """A key that holds one count for all layers, or one for each."""
        values = self.get(key, fallback)
        if not isinstance(values, list):
            values = [values] * self._blocks
        if len(values) != self._blocks or not all(isinstance(value, int) and value >= 0 for value in values):
            raise self.refuse(key, f"it must be a count, or one for each of the {self._blocks} layers")
        return values[: self.depth]

    def kv_heads(self) -> list[int]:
        """0 for a layer without attention."""
        return self.by_layer("attention.head_count_kv", max(self.by_layer("attention.head_count")))

    def head_size(self) -> int:
        heads = max(1, *self.by_layer("attention.head_count"))
        return self.count("attention.key_length", self.count("embedding_length") // heads)

    def epsilon(self) -> float:
        return self.number(self.either("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"))

    def windows(self, period: int) -> Values:
        """The pattern marks the layers that have the window, or is the period of those that do not."""
        key, window = "attention.sliding_window_pattern", self.count("attention.sliding_window", 0, least=0)
        if isinstance(self.get(key), list):
            sliding = self.by_layer(key)
        else:
            period = self.count(key, period)
            sliding = [(index + 1) % period for index in range(self.depth)]
        kinds = [SLIDING if window and slides else FULL for slides in sliding]
        return {"sliding_window": window or None, "layer_types": kinds}

    def floats(self, name: str) -> list[float]:
        """A short tensor that is really a setting."""
        self._read.add(name)
        entry = self.tensors.get(name)
        if entry is None or entry.type != "F32" or entry.size > 2**16:
            raise UnsupportedError(f"the tensor {name} must be a short list in F32")
        values: list[float] = entry.read_bytes(0, entry.size).view("<f4").tolist()
        return values

    def rope(self) -> Values:
        """transformers' `rope_parameters`."""
        rope: Values = {"rope_theta": self.number("rope.freq_base", 10_000), "rope_type": "default"}
        head_size = self.head_size()
        if (turned := self.count("rope.dimension_count", head_size)) != head_size:
            rope["partial_rotary_factor"] = (turned + 0.5) / head_size  # The product is rounded down.
        if sections := self.indices(self.either("rope.mrope_section", "mrope_sections", "rope.dimension_sections")):
            rope["mrope_section"] = sections[:3]
        if "rope_freqs.weight" in self.tensors:
            rope["frequency_divisors"] = self.floats("rope_freqs.weight")
        kinds = ("none", "default", "linear", "yarn", "longrope")
        kind = self.choice("rope.scaling.type", kinds) if self.get("rope.scaling.type") else "linear"
        factor = self.get(self.either("rope.scaling.factor", "rope.scale_linear"))
        if factor and kind in ("linear", "yarn"):
            rope |= {"rope_type": kind, "factor": factor}
        return rope | self._yarn() if rope["rope_type"] == "yarn" else rope

    def trained_length(self) -> int:
        return self.count("rope.scaling.original_context_length", self.get("context_length"), most=MOST_POSITIONS)

    def _yarn(self) -> Values:
        names = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "attn_factor": "attention_factor"}
        names |= {"truncate": "truncate", "log_multiplier": "mscale_all_dim"}
        given = {name: self.get(f"rope.scaling.yarn_{key}") for key, name in names.items()}
        yarn = {name: value for name, value in given.items() if value is not None}
        self.expect("rope.scaling.yarn_ext_factor", 1)
        return yarn | {
            "mscale": self.get("rope.scaling.mscale", 1),
            "original_max_position_embeddings": self.trained_length(),
        }

    def config(self) -> Values:
        """What every family has. A family that lacks biases or experts does not read those keys."""
        if not self.get("attention.causal", True):
            raise self.refuse("attention.causal", "only causal attention is implemented")
        if self.get("pooling_type") in _POOLING_TYPES:  # Its output layer is untrained, so it would generate noise.
            raise self.refuse("pooling_type", "a model that embeds or reranks runs only from safetensors")
        if "token_embd.weight" not in self.tensors:
            raise UnsupportedError("it lacks the tensor token_embd.weight")
        # Ollama's files may not say how wide an expert is.
        experts = [entry.shape[-1] for name, entry in self.tensors.items() if name.endswith("ffn_down_exps.weight")]
        return {
            "vocab_size": self.tensors["token_embd.weight"].shape[0],
            "hidden_size": self.count("embedding_length"),
            "intermediate_size": max(self.by_layer("feed_forward_length", 0)),
            "num_hidden_layers": self.depth,
            "num_attention_heads": max(self.by_layer("attention.head_count")),
            "num_key_value_heads": max(self.kv_heads()) or None,
            "head_dim": self.head_size(),
            "max_position_embeddings": self.count("context_length", most=MOST_POSITIONS),
            "rms_norm_eps": self.epsilon(),
            "rope_parameters": self.rope(),
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "attention_bias": self.has("attn_output.bias"),
            "mlp_bias": self.has("ffn_down.bias", "ffn_down_shexp.bias"),
            "num_experts_per_tok": max(self.by_layer("expert_used_count", 0)),
            "moe_intermediate_size": max(self.by_layer("expert_feed_forward_length", max(experts, default=0))),
        }


@dataclass(frozen=True)
class Gguf:
    architectures: tuple[str, ...]
    """Values of `general.architecture`."""
    config: Callable[[Metadata], Values] = lambda metadata: {}
    """The keys that `Metadata.config` lacks or that differ, which may include another `model_type`."""
    restore: Callable[[Values, str, Tensor], Tensor] = lambda config, name, tensor: tensor
    """Given the config and a tensor with its name in transformers, undo the converter's change to its order.

    The tensor is [outputs, inputs] or a stack of those; a vector is one column.
    """


def split_rotary_pairs(config: Values, name: str, tensor: Tensor) -> Tensor:
    """In these families llama.cpp rotates neighbouring dimensions, where transformers pairs a head's two halves."""
    if name.rpartition(".")[0].endswith(("q_proj", "k_proj")):
        by_pair = np.arange(tensor.shape[0]).reshape(-1, config["head_dim"] // 2, 2)
        return gathered([tensor], by_pair.swapaxes(1, 2).ravel())
    return tensor

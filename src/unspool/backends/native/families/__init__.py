"""From a transformers config to a `Model`.

A family is a module here with `ARCHITECTURES`, the `DEFAULTS` that transformers gives to absent keys, and
`build(config)`. It refuses, by name, each key that would change transformers' result and that it does not implement.
If llama.cpp runs it too, it has `GGUF`, which shared/gguf.py describes. If its checkpoints ship a prediction head, it
has `build_head(config)`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType
from typing import Any

from unspool.backends.native.families.shared.config import Config, UnsupportedError
from unspool.backends.native.families.shared.gguf import Gguf, Metadata
from unspool.backends.native.families.shared.parts import MOST_POSITIONS
from unspool.backends.native.model import Matrix, Model, PredictionHead, walk
from unspool.backends.positions import stretched_length
from unspool.checkpoint.gguf_file import GgufFile

__all__ = ["FAMILIES", "UnsupportedError", "read_assistant", "read_gguf", "read_model", "read_shipped_head"]

FAMILIES = tuple(found.name for found in iter_modules(__path__) if not found.ispkg)
"""By `model_type`, which is also the name of the module."""

# The class of each multimodal checkpoint, its usual text model, and whether its embedding is usually tied.
_MULTIMODAL = {
    "gemma3": ("Gemma3ForConditionalGeneration", "gemma3_text", True),
    "gemma4": ("Gemma4ForConditionalGeneration", "gemma4_text", True),
    "gemma4_unified": ("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text", True),
    "idefics3": ("Idefics3ForConditionalGeneration", "llama", False),
    "smolvlm": ("SmolVLMForConditionalGeneration", "llama", False),
    "mistral3": ("Mistral3ForConditionalGeneration", "mistral", True),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", "qwen3_5_text", False),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text", False),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", "qwen3_vl_text", False),
    "qwen3_vl_moe": ("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe_text", False),
}
# The class of each kind of assistant, its text model, and the usual width of the model that it drafts for.
_ASSISTANTS = {
    "gemma4_assistant": ("Gemma4AssistantForCausalLM", "gemma4_text", 1536),
    "gemma4_unified_assistant": ("Gemma4UnifiedAssistantForCausalLM", "gemma4_unified_text", 3840),
}
# A family's `HANDLES` names those that it reads itself.
_UNIMPLEMENTED = {
    "auto_map": "a checkpoint's own code is not run",
    "transformers_weights": "only model.safetensors and its shards are read",
    "configuration_files": "only config.json is read",
    "add_cross_attention": "cross-attention is not implemented",
    "is_encoder_decoder": "only decoders are implemented",
    "pruned_heads": "pruned heads are not implemented",
    "per_layer_config": "this family's layers must be alike",
    "attention_chunk_size": "chunked attention is not implemented",
}


def read_model(values: Mapping[str, Any]) -> Model:
    """Raise UnsupportedError, naming the key, unless everything that the config asks for is implemented."""
    family, config = _text_model(values)
    model: Model = family.build(config)
    context = min(stretched_length(config.values, model.context), MOST_POSITIONS)
    model = replace(model, context=context, block_starts=_block_starts(model))
    if values["model_type"] in FAMILIES:
        return model
    if values["model_type"] == "gemma3":  # Only its text-only class caps the logits.
        model = model.with_head(soft_cap=0)
    *_, usually_tied = _MULTIMODAL[values["model_type"]]
    return replace(model, tied=model.tied or Config(values).flag("tie_word_embeddings", usually_tied))


def read_shipped_head(values: Mapping[str, Any]) -> PredictionHead | None:
    """The prediction head that a checkpoint with this config would have, if its family has one."""
    family, config = _text_model(values)
    return family.build_head(config) if hasattr(family, "build_head") else None


def read_assistant(values: Mapping[str, Any], model: Model) -> PredictionHead:
    """Raise UnsupportedError, naming the key, unless the assistant is implemented and fits the model."""
    architecture, text_type, width = _ASSISTANTS[Config(values).choice("model_type", _ASSISTANTS)]
    config = Config(values, {"backbone_hidden_size": width})
    _check(config, (architecture,))
    head: PredictionHead = _family("gemma4_text").build_assistant(config, _family(text_type).DEFAULTS, model)
    return head


def read_gguf(file: GgufFile, adapted: Sequence[str] = ()) -> tuple[dict[str, Any], Gguf]:
    """The config that a file's metadata stands for, and what is particular to its family."""
    general = Config(file.metadata)
    if general.get("general.type", "model") != "model":
        raise general.refuse("general.type", "only a whole language model can be loaded")
    if key := next((key for key in file.metadata if ".hadamard." in key), None):
        raise general.refuse(key, "weights that were rotated before their rounding are not implemented")
    architecture = general.get("general.architecture")
    known: list[str] = []
    for model_type in FAMILIES:
        format: Gguf = getattr(_family(model_type), "GGUF", Gguf(()))
        if architecture in format.architectures:
            metadata = Metadata(file, architecture, adapted)
            config = {"model_type": model_type} | metadata.config() | format.config(metadata)
            metadata.refuse_unread()
            return config, format
        known += format.architectures
    raise general.refuse("general.architecture", f"only these are implemented: {', '.join(sorted(known))}")


def _family(model_type: str) -> ModuleType:
    return import_module(f"{__name__}.{model_type}")


def _text_model(values: Mapping[str, Any]) -> tuple[ModuleType, Config]:
    """The family of a checkpoint's text model, and that model's config with the family's defaults."""
    config = Config(values)
    model_type = config.get("model_type")
    if model_type in FAMILIES:
        family = _family(model_type)
        _check(config, family.ARCHITECTURES, getattr(family, "HANDLES", ()))
    elif isinstance(model_type, str) and model_type in _MULTIMODAL:
        architecture, usual_type, _ = _MULTIMODAL[model_type]
        _check(config, (architecture,))
        config = config.section("text_config")
        family = _family(config.choice("model_type", FAMILIES, usual_type))
        _check(config, (), getattr(family, "HANDLES", ()))
    else:
        raise config.refuse("model_type", "that family is not implemented")
    return family, config.with_defaults(family.DEFAULTS)


def _block_starts(model: Model) -> tuple[int, ...]:
    """A layer's block is the number in the names of its tensors, such as "layers.3.mlp.up"."""
    starts: dict[str, int] = {}
    for index, layer in enumerate(model.layers):
        names = " ".join(node.name for node in walk(layer) if isinstance(node, Matrix))
        starts.setdefault(re.findall(r"\.(\d+)\.", names)[0], index)
    return tuple(starts.values())


def _check(config: Config, architectures: tuple[str, ...], handled: tuple[str, ...] = ()) -> None:
    named = config.get("architectures")
    if architectures and named and (not isinstance(named, list) or not any(name in architectures for name in named)):
        raise config.refuse("architectures", f"only {architectures[0]} is implemented")
    for key, why in _UNIMPLEMENTED.items():
        if key not in handled:
            config.refuse_if_set(key, why)
    if not config.get("is_causal", True):
        raise config.refuse("is_causal", "only causal attention is implemented")

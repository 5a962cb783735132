"""How a model makes one vector or one score of a text, as its sentence-transformers files say."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from unspool.checkpoint.locations import module_folders, read_json
from unspool.checkpoint.safetensors_file import float_tensor, read_header
from unspool.checkpoint.tensors import Floats
from unspool.errors import InputError, whole_number

# By the keys of older files, in the order in which their results are joined.
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_TEXT_FILES = [f"sentence_{kind}_config.json" for kind in ("bert", "roberta", "camembert", "xlm-roberta")]


class Dense(NamedTuple):
    weights: Floats
    bias: Floats | float
    activation: str


@dataclass(frozen=True)
class Pooling:
    task: Literal["embed", "rerank"] = "embed"
    modes: tuple[str, ...] = ("mean",)
    dense: tuple[Dense, ...] = ()
    normalised: bool = False
    length: int | None = None
    """The most tokens of a text, where that is less than the model's positions."""
    dimensions: int | None = None
    """How many leading values of a vector are kept, where that is less than all."""
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    pools_prompt: bool = True
    score_activation: str = "Identity"


def read_pooling(folder: Path, config: Mapping[str, Any], *, is_encoder: bool) -> Pooling | None:
    """None for a model that generates. As in sentence-transformers, a bare encoder takes the mean of its tokens."""
    modules = module_folders(folder)
    kinds = [kind for kind, _ in modules]
    if "Pooling" not in kinds and not is_encoder:
        return None
    try:
        model = read_json(folder / "config_sentence_transformers.json")
        settings = _text_settings(folder, model)
        if kinds not in ([], ["Transformer"]):
            return Pooling(**settings, **_module_settings(modules))
        if "ForSequenceClassification" not in json.dumps(config.get("architectures")):
            return Pooling(**settings)
        named = model.get("activation_fn") or (config.get("sentence_transformers") or {}).get("activation_fn")
        activation = _activation(named or config.get("sbert_ce_default_activation_function") or "Sigmoid")
        return Pooling("rerank", ("cls",), score_activation=activation, **settings)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(f"cannot use the sentence-transformers files in {folder}: {error}") from error


def _text_settings(folder: Path, model: Mapping[str, Any]) -> dict[str, Any]:
    text = next(filter(None, (read_json(folder / name) for name in _TEXT_FILES)), {})
    if "message" in (text.get("modality_config") or ()):
        raise ValueError("modality_config sends each text through a chat template, which is not implemented")
    if text.get("processing_kwargs"):
        raise ValueError("processing_kwargs is not implemented")
    dimensions = model.get("truncate_dim")
    length = text.get("max_seq_length") or read_json(folder / "tokenizer_config.json").get("model_max_length")
    prompts = {name: str(prompt or "") for name, prompt in (model.get("prompts") or {}).items()}
    if (default := model.get("default_prompt_name")) not in (None, *prompts):
        raise ValueError(f"default_prompt_name is {default!r}, which is not among the prompts")
    return {
        "length": whole_number("max_seq_length", int(min(length, 2**30)), 1) if length else None,
        "dimensions": whole_number("truncate_dim", dimensions, 1) if dimensions else None,
        "lower_case": bool(text.get("do_lower_case")),
        "prompts": prompts,
        "default_prompt": default,
    }


def _module_settings(modules: list[tuple[str, Path]]) -> dict[str, Any]:
    kinds = [kind for kind, _ in modules]
    normalised = kinds[-1] == "Normalize"
    dense = modules[2 : len(modules) - normalised]
    if kinds[:2] != ["Transformer", "Pooling"] or any(kind != "Dense" for kind, _ in dense):
        raise ValueError(f"the modules are {', '.join(kinds)}; only Transformer, Pooling, Dense and Normalize can run")
    if not (config := read_json(modules[1][1] / "config.json")):
        raise ValueError(f"{modules[1][1].name}/config.json is missing")
    named = config.get("pooling_mode") or [mode for key, mode in _MODES.items() if config.get(f"pooling_mode_{key}")]
    modes = (named,) if isinstance(named, str) else tuple(named) or ("mean",)
    if not set(modes) <= set(_MODES.values()):
        raise ValueError(f"pooling_mode is {named!r}, but only these are implemented: {', '.join(_MODES.values())}")
    return {
        "modes": modes,
        "dense": tuple(_read_dense(folder) for _, folder in dense),
        "normalised": normalised,
        "pools_prompt": bool(config.get("include_prompt", True)),
    }


def _read_dense(folder: Path) -> Dense:
    config = read_json(folder / "config.json")
    tensors = {name: float_tensor(info).read_all() for name, info in read_header(folder / "model.safetensors").items()}
    if config.get("use_residual") or not tensors.keys() <= {"linear.weight", "linear.bias"}:
        raise ValueError(f"{folder.name} is more than one linear layer")
    for key in ("module_input_name", "module_output_name"):
        if config.get(key) not in (None, "sentence_embedding"):
            raise ValueError(f"{folder.name} has the {key} {config[key]!r}, but only sentence_embedding is implemented")
    bias = tensors["linear.bias"][0] if "linear.bias" in tensors else 0.0
    return Dense(tensors["linear.weight"], bias, _activation(config.get("activation_function", "Tanh")))


def _activation(path: str) -> str:
    name = path.rpartition(".")[2]
    if name not in ("Identity", "Tanh", "Sigmoid"):
        raise ValueError(f"the activation is {path}, but only Identity, Tanh and Sigmoid are implemented")
    return name

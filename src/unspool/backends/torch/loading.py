"""Get a transformers model with the precision and device that the caller asked for."""

import copy
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers.quantizers import AutoHfQuantizer

from unspool.backends.protocol import Backend
from unspool.backends.torch.backend import TorchBackend
from unspool.backends.torch.lora import merge
from unspool.backends.torch.module import ModuleBackend, has_usual_forward
from unspool.checkpoint import Checkpoint
from unspool.checkpoint.adapter import LoraAdapter
from unspool.checkpoint.locations import ADAPTER_CONFIG, weight_files
from unspool.checkpoint.quantisation import FP8, Quantisation, scale_of
from unspool.checkpoint.safetensors_file import read_header
from unspool.checkpoint.unread import ACTIVATION_SCALE, refuse_unread
from unspool.errors import InputError, first_line

_AUTO_CLASSES = {
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForSpeechSeq2Seq": "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
}


def load(
    source: Checkpoint | Any,
    *,
    precision: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    trust_remote_code: bool = False,
    adapter: LoraAdapter | None = None,
) -> Backend:
    """`adapter` is for a model in memory. A checkpoint brings its own."""
    if precision not in (None, "exact"):
        raise InputError(f"the torch back end has precision 'exact' only, not {precision!r}")
    place = None if device is None else _find_device(device)
    if isinstance(source, Checkpoint):
        place = place or torch.device("cpu")
        exact = precision == "exact" or place.type == "cpu"
        model = _read(source, torch.float32 if exact else "auto", place, trust_remote_code)
        if source.adapter:
            merge(model, source.adapter, source.name)
        return TorchBackend(model.to(place), threads=threads, watched=False)
    is_transformers = isinstance(source, transformers.PreTrainedModel)
    is_stock = type(source).__module__.startswith(("transformers.", "peft."))
    if has_usual_forward(source) and not is_stock and not isinstance(source, transformers.GenerationMixin):
        if adapter:
            raise InputError(f"an adapter needs a transformers model, which this {type(source).__name__} is not")
        widens = precision == "exact" and any(each.element_size() < 4 for each in source.parameters())
        moves = any(place not in (None, each.device) for each in source.parameters())
        if widens or moves:  # The owner's module must stay as it is.
            source = copy.deepcopy(source).to(place, torch.float32 if widens else None)
        return ModuleBackend(source, threads)
    if not is_transformers:
        for name, inner in source.named_modules() if isinstance(source, torch.nn.Module) else ():
            if isinstance(inner, transformers.PreTrainedModel) and inner.can_generate():
                raise InputError(
                    f"{type(source).__name__} wraps a transformers model: pass model.{name} if the wrapper adds "
                    "nothing to its forward(), or else use unspool.backends.from_function"
                )
        raise InputError(
            f"{type(source).__name__} is not a transformers model, and its forward() does not take input_ids, "
            "attention_mask, position_ids and past_key_values: wrap it with from_cached, from_function, "
            "from_recurrent or from_stateful of unspool.backends"
        )
    if source.device.type == "meta":
        raise InputError(f"this {type(source).__name__} has no weights: it is on the meta device")
    dtype = torch.float32 if precision == "exact" else source.dtype
    if dtype != source.dtype or place not in (None, source.device) or adapter:
        # The owner's model must stay as it is.
        converted = copy.deepcopy(source).to(place)
        converted = converted if dtype == source.dtype else converted.float()
        if adapter:
            merge(converted, adapter, f"this {type(source).__name__}")
        return TorchBackend(converted, threads=threads, watched=False)
    return TorchBackend(source, threads=threads, watched=True)


def _find_device(name: str) -> torch.device:
    try:
        device = torch.empty(0, device=name).device
    except Exception as error:  # The type depends on the device and on how torch was built.
        raise InputError(f"cannot use device {name!r}: {first_line(error)}") from error
    if device.type == "meta":
        raise InputError("cannot use device 'meta': it holds no values")
    return device


def _read(checkpoint: Checkpoint, dtype: Any, place: torch.device, trust_remote_code: bool) -> Any:
    name, folder = checkpoint.name, checkpoint.folder
    if "auto_map" in checkpoint.config:
        if trust_remote_code:
            folder = _with_code(checkpoint)
        elif checkpoint.config.get("model_type") not in transformers.CONFIG_MAPPING:
            raise InputError(f"{name!r} brings code of its own, which runs only with trust_remote_code=True")
    for key, value in checkpoint.config.items():
        # Such a value names a repository of kernels, which transformers would fetch and run.
        if "_implementation" in key and "/" in str(value) and not trust_remote_code:
            raise InputError(f"{name!r} sets {key} to {value!r}, which runs only with trust_remote_code=True")
    try:
        with _quiet(), _without_adapter(folder) as weights:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
            kind = _model_class(config, trust_remote_code)
            if floats := _dequantised(checkpoint, config, dtype, place):
                if not issubclass(kind, transformers.PreTrainedModel):  # An auto class can only read a folder.
                    with torch.device("meta"):
                        empty = kind.from_config(config, trust_remote_code=trust_remote_code)
                    kind, config = type(empty), empty.config
                model, report = kind.from_pretrained(None, config=config, output_loading_info=True, **floats)
            else:
                model, report = kind.from_pretrained(
                    weights, config=config, dtype=dtype, trust_remote_code=trust_remote_code, output_loading_info=True
                )
    except Exception as error:
        raise InputError(f"cannot load {name!r}: {first_line(error)}") from error
    model.name_or_path = model.config.name_or_path = str(folder)
    if missing := sorted(report["missing_keys"]):
        # transformers fills them with random numbers.
        raise InputError(f"{name!r} lacks {len(missing)} weights of {type(model).__name__}, such as {missing[0]}")
    refuse_unread(repr(name), (key for key in report["unexpected_keys"] if _belongs_to(model, key)))
    if "generate" in vars(model):
        raise InputError(f"{name!r} decodes with its own custom_generate/generate.py, which unspool cannot follow")
    return model


def _dequantised(checkpoint: Checkpoint, config: Any, dtype: Any, place: torch.device) -> dict[str, Any]:
    """Arguments of `from_pretrained` that give FP8 weights as floats. There are none if transformers can read them.

    transformers would skip a quantisation that it does not know, and take the codes for weights.
    """
    quantisation = Quantisation(checkpoint.folder, checkpoint.config)
    is_known = quantisation.where.endswith("quantization_config") and (
        "quant_algo" not in quantisation.values and AutoHfQuantizer.supports_quant_method(quantisation.values)
    )
    if is_known and (quantisation.obstacle or place.type != "cpu"):
        return {}
    if quantisation.obstacle:
        raise InputError(quantisation.obstacle)
    stored = {name: info for path in weight_files(checkpoint.folder) for name, info in read_header(path).items()}
    if not any(info.type in FP8 for info in stored.values()):
        return {}

    dtype = (config.dtype or torch.bfloat16) if dtype == "auto" else dtype
    scales = {scale.name for name in stored if (scale := scale_of(name, stored))}
    weights = {}
    for name in stored.keys() - scales:
        if stored[name].type in FP8:
            tensor = quantisation.tensor(name, stored)
            weights[name] = torch.from_numpy(tensor.read_all().reshape(tensor.shape)).to(dtype)
        elif not ACTIVATION_SCALE.search(name):
            with safe_open(stored[name].path, "pt") as file:
                weights[name] = file.get_tensor(name)
    for section in config, config.get_text_config():
        vars(section).pop("quantization_config", None)
    defaults = transformers.GenerationConfig.from_dict(checkpoint.generation_config)
    return {"state_dict": weights, "dtype": dtype, "generation_config": defaults}


def _belongs_to(model: Any, key: str) -> bool:
    """Whether a tensor lies in a part of the model, and not in a tower or a head that this class leaves out."""
    text = model.config.get_text_config()
    layer = re.search(r"\blayers\.(\d+)\.", key)
    has_heads = getattr(text, "num_nextn_predict_layers", 0)
    if has_heads and layer and int(layer[1]) >= text.num_hidden_layers:
        return False  # A prediction head, filed as further layers.
    part = ".".join(key.split(".")[:-1][:2])
    for root in model, model.base_model:
        with suppress(AttributeError):
            return root.get_submodule(part) is not None
    return False


@contextmanager
def _without_adapter(folder: Path) -> Iterator[Path]:
    """Where PEFT is installed, transformers would apply an adapter in the model's folder a second time."""
    if not (folder / ADAPTER_CONFIG).exists():
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="unspool-") as links:
        for file in folder.absolute().iterdir():
            if file.name != ADAPTER_CONFIG:
                Path(links, file.name).symlink_to(file)
        yield Path(links)


def _with_code(checkpoint: Checkpoint) -> Any:
    """Add the Python files to a snapshot from the Hub, which is downloaded without them."""
    folder = checkpoint.folder
    if folder.parent.name == "snapshots" and not any(folder.glob("*.py")):
        from huggingface_hub import snapshot_download

        try:
            snapshot_download(checkpoint.name, revision=folder.name, allow_patterns="*.py")
        except Exception as error:
            raise InputError(f"cannot fetch the code of {checkpoint.name!r}: {first_line(error)}") from error
    return folder


def _model_class(config: Any, trust_remote_code: bool) -> Any:
    if trust_remote_code:
        for auto in _AUTO_CLASSES:
            if auto in getattr(config, "auto_map", ()):
                return getattr(transformers, auto)
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, transformers.GenerationMixin):
            return named
    for auto, mapping in _AUTO_CLASSES.items():
        decoder_alone = auto == "AutoModelForCausalLM" and config.is_encoder_decoder
        if not decoder_alone and type(config) in getattr(transformers, mapping):
            return getattr(transformers, auto)
    raise InputError(f"a {config.model_type} model does not predict tokens")


@contextmanager
def _quiet() -> Iterator[None]:
    logging = transformers.utils.logging
    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if had_bars:
            logging.enable_progress_bar()

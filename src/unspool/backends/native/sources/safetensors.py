"""Find a model's tensors in its safetensors files."""

import os
from functools import cached_property
from pathlib import Path

from unspool.backends.native.sources import Source
from unspool.backends.native.sources.views import mxfp4, stacked, transposed
from unspool.checkpoint import read_json
from unspool.checkpoint.safetensors_file import BYTES, FORMER_NAMES, check_type, float_tensor, read_header
from unspool.checkpoint.tensors import Tensor, TensorInfo
from unspool.errors import InputError

_PREFIXES = (
    *("model.language_model.", "language_model.model.", "model.language_model.model.", "language_model."),
    *("model.", "transformer.", "backbone."),
)
_HEAD = "lm_head.weight"
_HEADS = (_HEAD, f"language_model.{_HEAD}")
_BESIDE_THE_MODEL = ("mtp.", "pre_projection.", "post_projection.")


def weight_files(folder: Path) -> list[Path]:
    """The files that hold a checkpoint's weights; none if they are not safetensors."""
    if (single := folder / "model.safetensors").is_file():
        return [single]
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        return []
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(isinstance(name, str) for name in shards.values()):
        raise InputError(f"{index} must have a weight_map from tensor names to file names")
    names = sorted(set(shards.values()))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts or not os.path.isfile(folder / name):
            raise InputError(f"{index} names {name!r}, which is not a file in {folder}")
    return [folder / name for name in names]


class Safetensors(Source):
    """A checkpoint's folder, in any of the layouts that are published or that transformers writes."""

    def __init__(self, folder: Path) -> None:
        self.name = str(folder)
        self.files = weight_files(folder)

    def stored_name(self, name: str) -> str:
        if name == _HEAD:
            return next((head for head in _HEADS if head in self._stored), _HEAD)
        return name if name.startswith(_BESIDE_THE_MODEL) else self._prefix + name

    def find(self, name: str) -> Tensor | None:
        name = self.stored_name(name)
        spellings = [name, *(name.replace(ours, theirs) for ours, theirs in FORMER_NAMES if name.endswith(ours))]
        for spelling in spellings:
            if spelling in self._stored:
                return float_tensor(self._stored[spelling])
        return self._mxfp4(name) or self._stacked(name)

    @cached_property
    def _stored(self) -> dict[str, TensorInfo]:
        return {name: entry for path in self.files for name, entry in read_header(path).items()}

    @cached_property
    def _prefix(self) -> str:
        """What comes before the text model's layers. A checkpoint of the bare model has nothing there."""
        for prefix in _PREFIXES:
            if any(name.startswith((f"{prefix}layers.", f"{prefix}h.")) for name in self._stored):
                return prefix
        return ""

    def _mxfp4(self, name: str) -> Tensor | None:
        blocks, scales = self._stored.get(f"{name}_blocks"), self._stored.get(f"{name}_scales")
        if blocks is None or scales is None:
            return None
        check_type(blocks, BYTES)
        check_type(scales, BYTES)
        if len(blocks.shape) != 4 or blocks.shape != (*scales.shape, 16):
            raise InputError(f"{blocks.origin} is {list(blocks.shape)}, which is not 16 bytes for each of its scales")
        return transposed(mxfp4(blocks, scales))

    def _stacked(self, name: str) -> Tensor | None:
        """Many checkpoints have tensors for each expert, and a gate's apart from its up projection's."""
        module, _, role = name.rpartition(".")
        roles = ("gate_proj", "up_proj") if role == "gate_up_proj" else (role,)
        matrices, experts = [], 0
        while all(f"{module}.{experts}.{role}.weight" in self._stored for role in roles):
            matrices += [float_tensor(self._stored[f"{module}.{experts}.{role}.weight"]) for role in roles]
            experts += 1
        return stacked(matrices, experts) if experts else None

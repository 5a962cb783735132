"""Read tensors from safetensors files. The safetensors package cannot give NumPy bfloat16 or 8-bit floats."""

import json
import math
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from unspool.backends.native.sources import Floats, Source, Tensor
from unspool.backends.native.sources.views import Mxfp4, Stacked, transposed
from unspool.checkpoint import read_json
from unspool.errors import InputError

_STORAGE = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "F8_E5M2": "u1", "F8_E4M3": "u1"}
_BYTES = {"U8": "u1"}
_MOST_HEADER_BYTES = 100_000_000

_PREFIXES = (
    *("model.language_model.", "language_model.model.", "model.language_model.model.", "language_model."),
    *("model.", "transformer.", "backbone."),
)
_HEAD = "lm_head.weight"
_HEADS = (_HEAD, f"language_model.{_HEAD}")
_FORMER_NAMES = (
    ("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.input_linear.weight"),
    ("block_sparse_moe.experts.down_proj", "block_sparse_moe.output_linear.weight"),
    ("block_sparse_moe.router.weight", "block_sparse_moe.router.layer.weight"),
)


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
        return self._prefix + name

    def find(self, name: str) -> Tensor | None:
        name = self.stored_name(name)
        spellings = [name, *(name.replace(ours, theirs) for ours, theirs in _FORMER_NAMES if name.endswith(ours))]
        for spelling in spellings:
            if spelling in self._stored:
                return self._stored[spelling].checked(_STORAGE)
        return self._mxfp4(name) or self._stacked(name)

    @cached_property
    def _stored(self) -> dict[str, "_Stored"]:
        stored: dict[str, _Stored] = {}
        for path in self.files:
            try:
                stored |= _read_header(path)
            except OSError as error:
                raise InputError(f"cannot read {path}: {error}") from error
        return stored

    @cached_property
    def _prefix(self) -> str:
        """What comes before the text model's layers. A checkpoint of the bare model has nothing there."""
        for prefix in _PREFIXES:
            if any(name.startswith((f"{prefix}layers.", f"{prefix}h.")) for name in self._stored):
                return prefix
        return ""

    def _mxfp4(self, name: str) -> Tensor | None:
        if f"{name}_blocks" not in self._stored or f"{name}_scales" not in self._stored:
            return None
        blocks, scales = (self._stored[f"{name}_{part}"].checked(_BYTES) for part in ("blocks", "scales"))
        if len(blocks.shape) != 4 or blocks.shape != (*scales.shape, 16):
            raise InputError(f"{blocks.origin} is {list(blocks.shape)}, which is not 16 bytes for each of its scales")
        return transposed(Mxfp4(blocks.origin, blocks.shape, blocks.read_bytes, scales.read_bytes))

    def _stacked(self, name: str) -> Tensor | None:
        """Many checkpoints have tensors for each expert, and a gate's apart from its up projection's."""
        module, _, role = name.rpartition(".")
        roles = ("gate_proj", "up_proj") if role == "gate_up_proj" else (role,)
        matrices, experts = [], 0
        while all(f"{module}.{experts}.{role}.weight" in self._stored for role in roles):
            matrices += [self._stored[f"{module}.{experts}.{role}.weight"].checked(_STORAGE) for role in roles]
            experts += 1
        return Stacked(matrices, experts) if experts else None


class _Stored(Tensor):
    def __init__(self, name: str, path: Path, dtype: str, shape: tuple[int, ...], offset: int, size: int) -> None:
        self.origin, self.shape, self.bfloat = f"{name} in {path}", shape, dtype == "BF16"
        self.offset, self.size = offset, size
        self._path, self._dtype = path, dtype

    def checked(self, storage: Mapping[str, str]) -> Self:
        if self._dtype not in storage:
            raise InputError(f"{self.origin} is {self._dtype}; only {', '.join(storage)} can be read there")
        if self.size != math.prod(self.shape) * np.dtype(storage[self._dtype]).itemsize:
            raise InputError(f"{self.origin} is damaged: its size does not match its shape")
        return self

    def read(self, start: int, stop: int) -> Floats:
        storage = np.dtype(_STORAGE[self._dtype])
        row_bytes = self.shape[-1] * storage.itemsize
        raw = self.read_bytes(start * row_bytes, stop * row_bytes).view(storage)
        return _to_float32(raw, self._dtype).reshape(stop - start, -1)

    def read_bytes(self, start: int, stop: int) -> NDArray[np.uint8]:
        raw = np.empty(stop - start, np.uint8)
        with self._path.open("rb") as file:
            file.seek(self.offset + start)
            if file.readinto(raw.data) != len(raw):
                raise InputError(f"{self._path} was truncated while it was being read")
        return raw


def _to_float32(raw: NDArray[Any], dtype: str) -> NDArray[np.float32]:
    if dtype == "BF16":
        raw = np.left_shift(raw, 16, dtype=np.uint32).view(np.float32)
    elif dtype == "F8_E5M2":
        raw = np.left_shift(raw, 8, dtype=np.uint16).view(np.float16)
    elif dtype == "F8_E4M3":
        exponents, fractions = np.divmod(np.arange(128), 8)
        values = np.where(exponents > 0, (8 + fractions) * 2.0 ** (exponents - 10), fractions * 2.0**-9)
        values[-1] = np.nan
        raw = np.concatenate([values, -values]).astype(np.float32)[raw]
    return raw.astype(np.float32, copy=False)


def _read_header(path: Path) -> dict[str, _Stored]:
    def damaged(why: str) -> InputError:
        return InputError(f"{path} is truncated or damaged: {why}. Download or copy it again")

    file_size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(file_size - 8, _MOST_HEADER_BYTES):
            raise damaged(f"its {file_size} bytes do not start with a whole safetensors header")
        text = file.read(length)
    tensors = {}
    try:
        for name, entry in json.loads(text).items():
            if name != "__metadata__":
                begin, end = entry["data_offsets"]
                shape = tuple(entry["shape"])
                if any(type(number) is not int or number < 0 for number in (begin, end, end - begin, *shape)):
                    raise ValueError(name)
                tensors[name] = _Stored(name, path, str(entry["dtype"]), shape, 8 + length + begin, end - begin)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise damaged("its header is not a table of tensors") from None
    position = 8 + length
    for offset, size in sorted((tensor.offset, tensor.size) for tensor in tensors.values()):
        if offset != position:
            raise damaged("its tensors overlap or leave gaps")
        position += size
    if position != file_size:
        raise damaged(f"it has {file_size} bytes, and its header describes {position}")
    return tensors

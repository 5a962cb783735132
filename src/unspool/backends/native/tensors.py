"""Read float tensors from safetensors files. The safetensors package cannot give NumPy bfloat16 or 8-bit floats."""

import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unspool.checkpoint import read_json
from unspool.errors import InputError

_STORAGE = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "F8_E5M2": "u1", "F8_E4M3": "u1"}
_MOST_HEADER_BYTES = 100_000_000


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


class Stored(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int


class TensorFiles:
    """The tensors of a checkpoint, by name."""

    def __init__(self, paths: list[Path]) -> None:
        self.folder = paths[0].parent
        self.stored: dict[str, Stored] = {}
        for path in paths:
            try:
                self.stored.update(_read_header(path))
            except OSError as error:
                raise InputError(f"cannot read {path}: {error}") from error

    def check(self, name: str, *shape: int) -> None:
        stored = self.stored.get(name)
        if stored is None:
            raise InputError(f"the weights in {self.folder} lack the tensor {name}")
        if stored.shape != shape:
            raise InputError(f"{name} in {stored.path} is {list(stored.shape)}, but config.json implies {list(shape)}")
        if stored.dtype not in _STORAGE:
            raise InputError(f"{name} in {stored.path} is {stored.dtype}; only {', '.join(_STORAGE)} are read")
        if stored.size != math.prod(shape) * np.dtype(_STORAGE[stored.dtype]).itemsize:
            raise InputError(f"{stored.path} is damaged: the size of {name} does not match its shape")

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """Some rows of a checked tensor, as float32."""
        stored = self.stored[name]
        start, stop, _ = slice(start, stop).indices(stored.shape[0])
        raw = np.empty((stop - start, *stored.shape[1:]), _STORAGE[stored.dtype])
        with stored.path.open("rb") as file:
            file.seek(stored.offset + start * (stored.size // stored.shape[0]))
            if file.readinto(raw.data) != raw.nbytes:
                raise InputError(f"{stored.path} was truncated while it was being read")
        return _to_float32(raw, stored.dtype)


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


def _read_header(path: Path) -> dict[str, Stored]:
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
                tensors[name] = Stored(path, str(entry["dtype"]), shape, 8 + length + begin, end - begin)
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

"""Read a safetensors file. The safetensors package cannot give NumPy bfloat16 or 8-bit floats."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unspool.checkpoint.tensors import Floats, Tensor, TensorInfo, damaged
from unspool.errors import InputError

FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "F8_E5M2": "u1", "F8_E4M3": "u1"}
BYTES = {"U8": "u1"}
FORMER_NAMES = (
    ("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.input_linear.weight"),
    ("block_sparse_moe.experts.down_proj", "block_sparse_moe.output_linear.weight"),
    ("block_sparse_moe.router.weight", "block_sparse_moe.router.layer.weight"),
)
"""The ends of tensors' names, as transformers has them now and as it once saved them."""
EXPERT_ROLES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
"""What LFM2 calls the matrices of one expert."""
_MOST_HEADER_BYTES = 100_000_000


def check_type(info: TensorInfo, storage: Mapping[str, str]) -> None:
    if info.type not in storage:
        raise InputError(f"{info.origin} is {info.type}; only {', '.join(storage)} can be read there")
    if info.size != math.prod(info.shape) * np.dtype(storage[info.type]).itemsize:
        raise InputError(f"{info.origin} is damaged: its size does not match its shape")


def float_tensor(info: TensorInfo) -> Tensor:
    check_type(info, FLOATS)
    storage = np.dtype(FLOATS[info.type])

    def read(start: int, stop: int) -> Floats:
        row_bytes = info.shape[-1] * storage.itemsize
        raw = info.read_bytes(start * row_bytes, stop * row_bytes).view(storage)
        return _to_float32(raw, info.type).reshape(stop - start, -1)

    return Tensor(info.origin, info.shape, read, bfloat=info.type == "BF16")


def _to_float32(raw: NDArray[Any], dtype: str) -> Floats:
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


def read_header(path: Path) -> dict[str, TensorInfo]:
    try:
        file_size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > min(file_size - 8, _MOST_HEADER_BYTES):
                raise damaged(path, f"its {file_size} bytes do not start with a whole safetensors header")
            text = file.read(length)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from error
    tensors = {}
    try:
        for name, entry in json.loads(text).items():
            if name != "__metadata__":
                begin, end = entry["data_offsets"]
                shape = tuple(entry["shape"])
                if any(type(number) is not int or number < 0 for number in (begin, end, end - begin, *shape)):
                    raise ValueError(name)
                tensors[name] = TensorInfo(name, path, str(entry["dtype"]), shape, 8 + length + begin, end - begin)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise damaged(path, "its header is not a table of tensors") from None
    position = 8 + length
    for offset, size in sorted((tensor.offset, tensor.size) for tensor in tensors.values()):
        if offset != position:
            raise damaged(path, "its tensors overlap or leave gaps")
        position += size
    if position != file_size:
        raise damaged(path, f"it has {file_size} bytes, and its header describes {position}")
    return tensors

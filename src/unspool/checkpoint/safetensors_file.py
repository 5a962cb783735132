"""Read a safetensors file. The safetensors package checks it, but cannot give NumPy bfloat16 or 8-bit floats."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from unspool.checkpoint.tensors import Floats, Tensor, TensorInfo, damaged
from unspool.errors import InputError

_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "F8_E5M2": "u1", "F8_E4M3": "u1"}
FORMER_NAMES = (
    ("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.input_linear.weight"),
    ("block_sparse_moe.experts.down_proj", "block_sparse_moe.output_linear.weight"),
    ("block_sparse_moe.router.weight", "block_sparse_moe.router.layer.weight"),
)
"""The ends of tensors' names, as transformers has them now and as it once saved them."""
EXPERT_ROLES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
"""What LFM2 calls the matrices of one expert."""


def check_type(info: TensorInfo, types: Collection[str]) -> None:
    if info.type not in types:
        raise InputError(f"{info.origin} is {info.type}; only {', '.join(types)} can be read there")


def float_tensor(info: TensorInfo) -> Tensor:
    check_type(info, _FLOATS)
    storage = np.dtype(_FLOATS[info.type])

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
        with path.open("rb") as file, safe_open(path, "numpy"):
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from error
    except SafetensorError as error:
        raise damaged(path, str(error)[:200]) from None
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        tensors[name] = TensorInfo(name, path, entry["dtype"], tuple(entry["shape"]), 8 + length + begin, end - begin)
    return tensors

"""What a checkpoint declares about its quantisation, and FP8 weights with their scales applied.

Only the weights matter. Activations and the cache are never rounded to FP8, so their scales have no use.
"""

import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from unspool.checkpoint.locations import read_json
from unspool.checkpoint.safetensors_file import float_tensor
from unspool.checkpoint.tensors import Floats, Tensor, TensorInfo
from unspool.errors import InputError

FP8 = ("F8_E4M3", "F8_E5M2")
_SIDECARS = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")  # ModelOpt, AutoGPTQ and AutoAWQ.
_SCALE_ENDINGS = ("_scale", "_scale_inv", "_weight_scale")  # Despite its name, a weight is multiplied by scale_inv.
_EXPONENTS = ("F8_E8M0", "U8")
_MODELOPT_ALGORITHMS = (None, "FP8", "FP8_PB_WO", "FP8_PER_CHANNEL_PER_TOKEN")  # With None, only the cache has scales.
_COMPRESSED_FORMATS = (None, "float-quantized", "naive-quantized", "dense")
_USUAL_BLOCK = (128, 128)


class Quantisation:
    """The declaration in config.json or in a file beside it. Scales are applied even where there is none."""

    def __init__(self, folder: Path, config: Mapping[str, Any]) -> None:
        self.where, self.files, declared = _find_declaration(folder, config)
        """The key or the file that declares it, which is empty if none does, and the files to watch for a change."""
        self.values: dict[str, Any] = declared if isinstance(declared, dict) else {"quant_method": declared}
        self._blocks: list[Any] = [self.values.get("weight_block_size")]
        self.obstacle = self._find_obstacle() if self.where else None
        """What it declares that is not FP8 with scales."""

    def _find_obstacle(self) -> str | None:
        method = self.values.get("quant_method", "modelopt" if "quant_algo" in self.values else None)
        if method in ("fp8", "fbgemm_fp8"):
            return None
        if method == "modelopt":
            algorithm = self.values.get("quant_algo")
            return None if algorithm in _MODELOPT_ALGORITHMS else self._refusal(".quant_algo", algorithm)
        if method == "compressed-tensors":
            return self._read_compressed_tensors()
        return self._refusal(".quant_method", method) if method else self._refusal("", self.values)

    def _read_compressed_tensors(self) -> str | None:
        match self.values:
            case {"format": format} if format not in _COMPRESSED_FORMATS:
                return self._refusal(".format", format)
            case {"sparsity_config": {"format": format}} if format != "dense":
                return self._refusal(".sparsity_config.format", format)
            case {"transform_config": transforms} if transforms:
                return self._refusal(".transform_config", transforms)
        groups = self.values.get("config_groups") or {}
        for name, group in groups.items() if isinstance(groups, dict) else [("", groups)]:
            match group:
                case {"weights": {"type": "float", "num_bits": 8} as weights} if weights.get("symmetric", True):
                    self._blocks += [weights.get("block_structure"), [1, weights.get("group_size")]]
                case {"weights": None}:
                    pass
                case _:
                    return self._refusal(f".config_groups.{name}", group)
        return None

    def _refusal(self, key: str, value: Any) -> str:
        return f"{self.where}{key} is {value!r:.80}, but only float weights and FP8 with scales are read"

    def tensor(self, name: str, stored: Mapping[str, TensorInfo]) -> Tensor:
        """One of the `stored` tensors as the floats that it stands for."""
        info, scale = stored[name], scale_of(name, stored)
        if scale is not None:
            return self._scaled(info, scale)
        if info.type in FP8 and (self.where or any(scale_of(other, stored) for other in stored)):
            raise InputError(f"{info.origin} is {info.type}, but its scale, {name}_scale or _scale_inv, is missing")
        return float_tensor(info)

    def _scaled(self, info: TensorInfo, scale: TensorInfo) -> Tensor:
        codes = float_tensor(info)
        grid, (height, width) = self._layout(info, scale)
        rows, columns = info.shape[-2:]
        read_scales = cache(lambda: _read_scales(scale).reshape(grid))

        @np.errstate(all="ignore")  # A NaN in the weights is reported where it reaches the logits.
        def read(start: int, stop: int) -> Floats:
            matrices, within = np.divmod(np.arange(start, stop), rows)
            scales = read_scales()[matrices % grid[0], within // height]
            values = codes.read(start, stop)
            values *= scales.repeat(width, axis=1)[:, :columns]
            return values

        return Tensor(info.origin, info.shape, read)

    def _layout(self, info: TensorInfo, scale: TensorInfo) -> tuple[tuple[int, ...], tuple[int, int]]:
        """The scales' shape as [matrices, rows, columns], and the rows and columns of a matrix under one scale."""
        axes, counts = len(info.shape), scale.shape
        if math.prod(counts) == 1:
            counts = (1,) * axes
        elif len(counts) == 2 * axes and set(counts[1::2]) == {1}:  # ModelOpt leaves an axis for the inside of a block.
            counts = counts[0::2]
        elif counts == info.shape[: len(counts)]:  # One scale for each row, or for each expert.
            counts += (1,) * (axes - len(counts))

        if axes >= 2 and len(counts) == axes and all(counts) and counts[:-2] in (info.shape[:-2], (1,) * (axes - 2)):
            (rows, columns), (down, across) = info.shape[-2:], counts[-2:]
            grid = math.prod(counts[:-2]), down, across
            # The last blocks may be ragged, so the declared size comes before the one that the shapes suggest.
            for block in self._blocks if self.values.get("weight_block_size") else [*self._blocks, _USUAL_BLOCK]:
                match block:
                    case [int(height), int(width)] if height > 0 and width > 0:
                        if (math.ceil(rows / height), math.ceil(columns / width)) == (down, across):
                            return grid, (height, min(width, columns))
            if rows % down == columns % across == 0:
                return grid, (rows // down, columns // across)
        raise InputError(f"{scale.origin} is {list(scale.shape)}, which does not fit weights of {list(info.shape)}")


def scale_of(name: str, stored: Mapping[str, TensorInfo]) -> TensorInfo | None:
    """The scales of a tensor, if it is FP8 and has any."""
    if stored[name].type not in FP8:
        return None
    return next((stored[name + ending] for ending in _SCALE_ENDINGS if name + ending in stored), None)


def _read_scales(scale: TensorInfo) -> Floats:
    if scale.type not in _EXPONENTS:
        return float_tensor(scale._replace(shape=(math.prod(scale.shape),))).read_all()
    powers: Floats = np.ldexp(np.float32(1), scale.read_bytes(0, scale.size).astype(np.int32) - 127)
    return powers


def _find_declaration(folder: Path, config: Mapping[str, Any]) -> tuple[str, list[Path], Any]:
    for prefix, section in ("", config), ("text_config.", config.get("text_config")):
        for key in "quantization_config", "compression_config":
            if isinstance(section, Mapping) and section.get(key):
                return prefix + key, [folder / "config.json"], section[key]
    for name in _SIDECARS:
        if values := read_json(folder / name):
            if "quantization" in values:
                return f"{name}: quantization", [folder / name], values["quantization"]
            return name, [folder / name], values
    return "", [], {}

"""The vision tower in a GGUF model's `mmproj` file, as transformers configures and names it."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from unspool.backends.native.families.shared.config import Config, UnsupportedError
from unspool.backends.native.model import Encoder, Model
from unspool.backends.native.sources import Source, wanted_tensors
from unspool.backends.native.sources.encoders import as_matrix
from unspool.backends.native.sources.gguf import open_tensor
from unspool.backends.native.sources.views import held
from unspool.checkpoint import Checkpoint
from unspool.checkpoint.gguf_header import read_header
from unspool.checkpoint.locations import projector_files
from unspool.checkpoint.tensors import Tensor, TensorInfo
from unspool.errors import InputError

if TYPE_CHECKING:
    from unspool.backends.native.encoders.tower import Tower

_MODEL_TYPES = {"idefics3": "idefics3", "gemma3": "gemma3", "qwen3vl_merger": "qwen3_vl"}
_PATCHES = "v.patch_embd.weight"
_QWEN_TOKENS = (64, 4096)
"""The least and the most for a picture, where the file does not say."""


class ProjectorFile:
    def __init__(self, path: Path) -> None:
        header = read_header(path)
        self.path = path
        self.tensors = {name: TensorInfo(name, path, *entry) for name, entry in header.tensors.items()}
        # A key under "clip.vision." takes the place of the same under "clip.", so it comes later.
        keys = sorted(header.metadata, key=lambda key: ".vision." in key)
        self.metadata = Config({re.sub(r"^clip\.(vision\.)?", "", key): header.metadata[key] for key in keys})
        self.deep_blocks = [
            block for block, is_deep in enumerate(self.metadata.indices("is_deepstack_layers")) if is_deep
        ]

    def config(self) -> dict[str, Any]:
        metadata = self.metadata
        model_type = _MODEL_TYPES[metadata.choice("projector_type", _MODEL_TYPES)]
        metadata.refuse_if_set("use_silu", "only GELU is implemented")
        side = metadata.count("image_size") // metadata.count("patch_size")
        merge = metadata.count("projector.scale_factor", 4 if model_type == "gemma3" else 2)
        vision = {key: metadata.count(key) for key in ("image_size", "patch_size")} | {
            "hidden_size": metadata.count("embedding_length"),
            "intermediate_size": metadata.count("feed_forward_length"),
            **dict.fromkeys(("num_hidden_layers", "depth"), metadata.count("block_count")),
            **dict.fromkeys(("num_attention_heads", "num_heads"), metadata.count("attention.head_count")),
            "layer_norm_eps": metadata.number("attention.layer_norm_epsilon"),
            "spatial_merge_size": metadata.count("spatial_merge_size", 2),
            "num_position_embeddings": side**2,
            "deepstack_visual_indexes": self.deep_blocks,
        }
        shape = {"scale_factor": merge, "mm_tokens_per_image": (side // merge) ** 2}
        return {"model_type": model_type, "vision_config": vision} | shape

    def settings(self) -> dict[str, Any]:
        """Those of the image processor. Each family reads only its own."""
        metadata, side = self.metadata, self.metadata.count("image_size")
        area = (metadata.count("patch_size") * metadata.count("spatial_merge_size", 2)) ** 2
        return {key: metadata.get(key) for key in ("image_mean", "image_std")} | {
            "size": {"height": side, "width": side, "longest_edge": metadata.get("preproc_image_size", 4 * side)},
            "max_image_size": {"longest_edge": side},
            "min_pixels": metadata.get("image_min_pixels", _QWEN_TOKENS[0] * area),
            "max_pixels": metadata.get("image_max_pixels", _QWEN_TOKENS[1] * area),
        }


def find_projector(checkpoint: Checkpoint, width: int) -> ProjectorFile:
    assert checkpoint.gguf is not None
    files = [ProjectorFile(path) for path in projector_files(checkpoint.name, checkpoint.gguf.path)]
    if not files:
        raise UnsupportedError(f"there is no mmproj file for it in {checkpoint.folder}")
    for file in files:
        if file.metadata.get("projection_dim") == width:
            return file
    raise UnsupportedError(f"{files[0].path.name} is for a model of another width than {width}")


class Projector(Source):
    def __init__(self, file: ProjectorFile, tower: "Tower") -> None:
        self.name, self.files = str(file.path), [file.path]
        self._file, self._renamed, self._wanted = file, tower.RENAMED, wanted_tensors(tower.encoder)
        # Early converters gave each of the MLP's two matrices the other's name.
        down = file.tensors.get("v.blk.0.ffn_down.weight")
        self._is_swapped = down is not None and down.shape[-1] == tower.encoder.width != down.shape[0]

    def stored_name(self, name: str) -> str:
        for pattern, replacement in self._renamed.items():
            name = re.sub(pattern, replacement, name)
        if self._is_swapped:
            name = re.sub(r"ffn_(up|down)", lambda role: "ffn_down" if role[1] == "up" else "ffn_up", name)
        return re.sub(r"(?<=deepstack\.)\d+", lambda number: str(self._file.deep_blocks[int(number[0])]), name)

    def find(self, name: str) -> Tensor | None:
        stored, tensors = self.stored_name(name), self._file.tensors
        if stored not in tensors:
            return None
        tensor = open_tensor(tensors[stored])
        if stored == _PATCHES and len(tensor.shape) == 4:  # Qwen's file has a second one, for the second frame.
            frames = [as_matrix(open_tensor(tensors[each])) for each in (stored, f"{stored}.1") if each in tensors]
            return held(tensor.origin, np.sum([frame.read_all() for frame in frames], axis=0))
        if offset := self._wanted[name].offset:  # The file's gains include their offset.
            return held(tensor.origin, tensor.read_all().reshape(tensor.shape) - np.float32(offset))
        return tensor

    def refuse_unread(self, model: Model | Encoder) -> None:
        read = {f"{_PATCHES}.1", *map(self.stored_name, self._wanted)}
        if unread := sorted(name for name in self._file.tensors.keys() - read if name.startswith("v.")):
            raise InputError(f"{self.name} has the tensor {unread[0]}, which the native back end does not implement")

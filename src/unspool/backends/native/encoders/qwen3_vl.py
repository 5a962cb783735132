"""Qwen3-VL and Qwen3.5: a picture keeps its shape, and its patches have rotary positions along both sides.

Qwen3-VL also merges the outputs of some middle blocks, which the language model adds to those of its first blocks.
"""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any, ClassVar

import numpy as np

from unspool import _native
from unspool.backends.native.encoders.tower import Places, Tower, position_table
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.parts import Parts, linear, matrix
from unspool.backends.native.model import Encoder, Layer, Projection, Rope
from unspool.checkpoint.tensors import Bytes, Floats

_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [8, 16, 24],
}
_SETTINGS = {
    "resample": 3,
    "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


class Qwen3Vl(Tower):
    MARKS: ClassVar = {"image_token": "<|image_pad|>"}
    RENAMED: ClassVar = {
        r"visual\.blocks": "v.blk",
        r"\.norm(\d)": r".ln\1",
        r"attn\.qkv": "attn_qkv",
        r"attn\.proj": "attn_out",
        r"mlp\.linear_fc1": "ffn_up",
        r"mlp\.linear_fc2": "ffn_down",
        r"visual\.patch_embed\.proj": "v.patch_embd",
        r"visual\.pos_embed": "v.position_embd",
        r"visual\.merger\.norm": "v.post_ln",
        r"visual\.merger\.linear_fc1": "mm.0",
        r"visual\.merger\.linear_fc2": "mm.2",
        r"visual\.deepstack_merger_list(\.\d+\.)(linear_)?": r"v.deepstack\1",
    }
    has_axes = True

    def __init__(self, config: Config, settings: Config, width: int) -> None:
        settings, vision = settings.with_defaults(_SETTINGS), config.section("vision_config").with_defaults(_DEFAULTS)
        super().__init__(settings)
        self.patch, self.merge = vision.count("patch_size", most=2**7), vision.count("spatial_merge_size", most=2**4)
        self._least = settings.count("min_pixels", settings.section("size").get("shortest_edge"), most=2**26)
        self._most = settings.count("max_pixels", settings.section("size").get("longest_edge"), most=2**40)
        shape = {"num_attention_heads": vision.get("num_heads"), "num_hidden_layers": vision.get("depth")}
        parts = Parts(vision.overriding(**shape, vocab_size=1, rms_norm_eps=1e-6))
        heads, size = parts.heads, parts.width
        if heads.size % 4:
            raise vision.refuse("num_heads", "a head's size must be a multiple of 4")
        theta = vision.section("rope_parameters").number("rope_theta", 1e4)
        self._frequencies = (theta ** -(np.arange(0, heads.size, 4) / heads.size)).astype(np.float32)

        layers, rope = [], Rope(tuple(self._frequencies.tolist() * 2))
        for block in (f"visual.blocks.{index}" for index in range(parts.depth)):
            qkv, out = linear(f"{block}.attn.qkv", 3 * size, size, True), linear(f"{block}.attn.proj", size, size, True)
            feed_forward = parts.mlp(block, bias=True, roles=("mlp.linear_fc1", "mlp.linear_fc2"))
            for number, op in ((1, parts.attention_of(block, [qkv], out, rope=rope)), (2, feed_forward)):
                layers.append(Layer(parts.layer_norm(f"{block}.norm{number}"), op))

        is_deep = str(config.get("model_type")).startswith("qwen3_vl")
        self._deep = vision.indices("deepstack_visual_indexes") if is_deep else []
        if self._deep != sorted(set(self._deep) & set(range(parts.depth))):
            raise vision.refuse("deepstack_visual_indexes", "they must be blocks, in order")
        projections, square = [self._patch_embedding("visual.patch_embed.proj", size)], size * self.merge**2
        for name in ("merger", *(f"deepstack_merger_list.{number}" for number in range(len(self._deep)))):
            normed = size if name == "merger" else square
            projections += [
                Projection(normed, normed, parts.layer_norm(f"visual.{name}.norm", normed)),
                Projection(square, square, None, matrix(f"visual.{name}.linear_fc1", square, square, True), "gelu"),
                Projection(square, width, None, matrix(f"visual.{name}.linear_fc2", width, square, True)),
            ]
        table = position_table("visual.pos_embed", vision.count("num_position_embeddings"), size)
        self.encoder = Encoder(size, tuple(layers), (table,), tuple(projections))

    def cut(self, image: Any, marks: Mapping[str, str]) -> tuple[str, list[Bytes]]:
        """Each side becomes a whole count of tokens, within the limits on the area."""
        unit, area = self.patch * self.merge, image.width * image.height
        counts = [round(side / unit) for side in image.size]
        if math.prod(counts) * unit**2 > self._most:
            counts = [max(1, math.floor(side / math.sqrt(area / self._most) / unit)) for side in image.size]
        elif math.prod(counts) * unit**2 < self._least:
            counts = [math.ceil(side * math.sqrt(self._least / area) / unit) for side in image.size]
        pixels = np.asarray(self._resized(image, counts[0] * unit, counts[1] * unit))
        return marks["image_token"] * math.prod(counts), [pixels]

    def _add_positions(self, compiled: _native.Encoder, rows: Floats, places: Places, shape: tuple[int, int]) -> None:
        """The table is for one square size, and is stretched over the picture bilinearly."""
        side = math.isqrt(self.encoder.tables[0].rows)
        exact = places * (side - 1) / np.maximum(np.array(shape)[:, None] - 1, 1)
        for corner in product((0, 1), repeat=2):
            taps = np.floor(exact) + np.array(corner)[:, None]
            row, column = np.minimum(taps, side - 1).astype(np.int32)
            vectors = np.zeros_like(rows)
            compiled.add_rows(0, row * side + column, vectors)
            rows += vectors * (1 - np.abs(exact - taps)).prod(axis=0).astype(np.float32)[:, None]

    def _angles(self, places: Places) -> Floats:
        angles = (places.T[:, :, None].astype(np.float32) * self._frequencies).reshape(places.shape[1], -1)
        cosines, sines = np.cos(angles, dtype=np.float64), np.sin(angles, dtype=np.float64)
        return np.concatenate([cosines, sines], 1).astype(np.float32)

    def _merged(self, compiled: _native.Encoder, rows: Floats, layers_done: int) -> list[Floats]:
        block, outputs = layers_done // 2 - 1, []
        mergers = [1 + self._deep.index(block)] if block in self._deep else []
        for merger in mergers + [0] * (layers_done == len(self.encoder.layers)):
            values = rows
            for index in range(1 + 3 * merger, 4 + 3 * merger):
                values = compiled.project(index, values.reshape(-1, self.encoder.projections[index].inputs))
            outputs.append(values)
        return outputs

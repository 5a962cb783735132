"""SigLIP's vision tower, which takes squares of one size and has a learned position for each patch."""

import numpy as np

from unspool import _native
from unspool.backends.native.encoders.tower import Places, Tower, position_table
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.parts import Parts, attention, layer_norm, linear, mlp
from unspool.backends.native.model import Encoder, Layer, Projection
from unspool.checkpoint.tensors import Floats

DEFAULTS = {
    "num_hidden_layers": 12,
    "intermediate_size": 3072,
    "image_size": 224,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
RENAMED = {
    r".*encoder\.layers": "v.blk",
    r"self_attn\.(\w+)_proj": r"attn_\1",
    r"layer_norm": "ln",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
    r".*\.(patch|position)_embedding": r"v.\1_embd",
    r".*post_layernorm": "v.post_ln",
}


class Siglip(Tower):
    def _build(self, vision: Config, name: str, *connector: Projection) -> None:
        """Projection 1 is the tower's last norm, and the connector's follow it."""
        parts = Parts(vision.overriding(vocab_size=1), "layer_norm_eps")
        width, heads, inner = parts.width, parts.heads(), vision.count("intermediate_size")
        layers = []
        for index in range(parts.depth):
            block = f"{name}.encoder.layers.{index}"
            out = linear(f"{block}.self_attn.out_proj", width, width, True)
            mixer = attention(block, heads, parts.projections(f"{block}.self_attn", heads, True), out)
            up, down = linear(f"{block}.mlp.fc1", inner, width, True), linear(f"{block}.mlp.fc2", width, inner, True)
            for number, op in ((1, mixer), (2, mlp(block, [up], down, parts.activation()))):
                layers.append(Layer(layer_norm(f"{block}.layer_norm{number}", width, parts.epsilon), op))
        patches = self._patch_embedding(f"{name}.embeddings.patch_embedding", width)
        norm = Projection(width, width, layer_norm(f"{name}.post_layernorm", width, parts.epsilon))
        table = position_table(f"{name}.embeddings.position_embedding", (self.side // self.patch) ** 2, width)
        self.encoder = Encoder(width, tuple(layers), (table,), (patches, norm, *connector))
        if self.side // self.patch % self.merge:
            raise vision.refuse("image_size", f"its patches must make whole squares of {self.merge}")

    def _read_sizes(self, vision: Config) -> None:
        self.side, self.patch = vision.count("image_size", most=2**13), vision.count("patch_size", most=2**7)

    def _add_positions(self, compiled: _native.Encoder, rows: Floats, places: Places, shape: tuple[int, int]) -> None:
        compiled.add_rows(0, (places[0] * (self.side // self.patch) + places[1]).astype(np.int32), rows)

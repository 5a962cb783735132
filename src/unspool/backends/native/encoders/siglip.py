"""SigLIP's vision tower, which takes squares of one size and has a learned position for each patch."""

import numpy as np

from unspool import _native
from unspool.backends.native.encoders.tower import Places, Tower, position_table
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.parts import Parts, linear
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
    averages = False
    """Whether the connector gets the mean of a square's patches, or else all of them side by side."""

    def __init__(self, settings: Config, vision: Config) -> None:
        super().__init__(settings)
        self.side, self.patch = vision.count("image_size", most=2**13), vision.count("patch_size", most=2**7)

    def _build(self, vision: Config, name: str, connector: Projection) -> None:
        """Projection 1 is the tower's last norm, and projection 2 is the connector."""
        parts = Parts(vision.overriding(vocab_size=1), "layer_norm_eps")
        width = parts.width
        layers = []
        for index in range(parts.depth):
            block = f"{name}.encoder.layers.{index}"
            out = linear(f"{block}.self_attn.out_proj", width, width, True)
            mixer = parts.attention_of(block, parts.projections(f"{block}.self_attn", True), out)
            feed_forward = parts.mlp(block, bias=True, roles=("mlp.fc1", "mlp.fc2"))
            for number, op in ((1, mixer), (2, feed_forward)):
                layers.append(Layer(parts.layer_norm(f"{block}.layer_norm{number}"), op))
        patches = self._patch_embedding(f"{name}.embeddings.patch_embedding", width)
        norm = Projection(width, width, parts.layer_norm(f"{name}.post_layernorm"))
        table = position_table(f"{name}.embeddings.position_embedding", (self.side // self.patch) ** 2, width)
        self.encoder = Encoder(width, tuple(layers), (table,), (patches, norm, connector))
        if self.side // self.patch % self.merge:
            raise vision.refuse("image_size", f"its patches must make whole squares of {self.merge}")

    def _merged(self, compiled: _native.Encoder, rows: Floats, layers_done: int) -> list[Floats]:
        if layers_done < len(self.encoder.layers):
            return []
        squares = compiled.project(1, rows).reshape(-1, self.merge**2, self.encoder.width)
        return [compiled.project(2, squares.mean(1) if self.averages else squares.reshape(len(squares), -1))]

    def _add_positions(self, compiled: _native.Encoder, rows: Floats, places: Places, shape: tuple[int, int]) -> None:
        compiled.add_rows(0, (places[0] * (self.side // self.patch) + places[1]).astype(np.int32), rows)

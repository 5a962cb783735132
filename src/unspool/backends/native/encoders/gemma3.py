"""Gemma 3: SigLIP sees the whole picture as one square, and each token is the mean of some patches."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from unspool.backends.native.encoders import siglip
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.parts import vector
from unspool.backends.native.model import Matrix, Norm, Projection, Weight
from unspool.checkpoint.tensors import Bytes

_DEFAULTS = siglip.DEFAULTS | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
_SETTINGS = {"resample": 2, "size": {"height": 224, "width": 224}}
_PROJECTOR = "multi_modal_projector.mm_"


class Gemma3(siglip.Siglip):
    MARKS: ClassVar = {
        "boi_token": "<start_of_image>",
        "image_token": "<image_soft_token>",
        "eoi_token": "<end_of_image>",
    }
    PLACEHOLDER = "boi_token"
    RENAMED = siglip.RENAMED | {_PROJECTOR: "mm.", "projection_weight": "projection.weight"}
    two_way = True
    averages = True

    def __init__(self, config: Config, settings: Config, width: int) -> None:
        settings, vision = settings.with_defaults(_SETTINGS), config.section("vision_config").with_defaults(_DEFAULTS)
        super().__init__(settings, vision)
        settings.refuse_if_set("do_pan_and_scan", "cropping is not implemented")
        if {settings.section("size").count(key) for key in ("height", "width")} != {self.side}:
            raise settings.refuse("size", f"the tower takes squares of {self.side}")
        self._tokens = config.count("mm_tokens_per_image", 256)
        self.merge = self.side // self.patch // math.isqrt(self._tokens)
        if self._tokens * self.merge**2 != (self.side // self.patch) ** 2:
            raise config.refuse("mm_tokens_per_image", "the tokens must cover the patches in equal squares")

        inner = vision.count("hidden_size")
        norm = Norm(vector(f"{_PROJECTOR}soft_emb_norm.weight", inner, offset=1), vision.number("layer_norm_eps"))
        weight = Weight(f"{_PROJECTOR}input_projection_weight", (inner, width), range(width), transposed=True)
        self._build(vision, "vision_tower", Projection(inner, width, norm, Matrix("projector", (weight,))))

    def cut(self, image: Any, marks: Mapping[str, str]) -> tuple[str, list[Bytes]]:
        text = f"\n\n{marks['boi_token']}{marks['image_token'] * self._tokens}{marks['eoi_token']}\n\n"
        return text, [np.asarray(self._resized(image, self.side, self.side))]

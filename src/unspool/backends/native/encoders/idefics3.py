"""SmolVLM and Idefics 3: a picture is cut into squares for SigLIP, and a small copy of the whole follows them."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from unspool.backends.native.encoders import siglip
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.parts import matrix
from unspool.backends.native.model import Projection
from unspool.checkpoint.tensors import Bytes

_DEFAULTS = siglip.DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
_SETTINGS = {"resample": 1, "size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364}}
_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"


class Idefics3(siglip.Siglip):
    MARKS: ClassVar = {"image_token": "<image>"}
    RENAMED = siglip.RENAMED | {r"connector\..*\.proj": "mm.model.fc"}

    def __init__(self, config: Config, settings: Config, width: int) -> None:
        settings, vision = settings.with_defaults(_SETTINGS), config.section("vision_config").with_defaults(_DEFAULTS)
        super().__init__(settings, vision)
        self.merge = config.count("scale_factor", 2, most=2**6)
        self._splits = settings.flag("do_image_splitting", True)
        self._longest = settings.section("size").count("longest_edge", most=4096)
        if settings.section("max_image_size").count("longest_edge") != self.side:
            raise settings.refuse("max_image_size", f"the tower takes squares of {self.side}")
        inputs = vision.count("hidden_size") * self.merge**2
        connector = Projection(inputs, width, matrix=matrix("connector.modality_projection.proj", width, inputs))
        self._build(vision, "vision_model", connector)

    def cut(self, image: Any, marks: Mapping[str, str]) -> tuple[str, list[Bytes]]:
        side, text, tiles = self.side, "", []
        tokens = marks["image_token"] * (side // self.patch // self.merge) ** 2
        image = self._fitted(image, self._longest, 2)
        if self._splits:
            image = self._fitted(image, math.ceil(max(image.size) / side) * side, side)
        if self._splits and max(image.size) > side:
            pixels = np.asarray(image)
            for row in range(image.height // side):
                for column in range(image.width // side):
                    tiles.append(pixels[row * side :, column * side :][:side, :side])
                    text += f"{_AROUND}<row_{row + 1}_col_{column + 1}>{tokens}"
                text += "\n"
            text += "\n"
        tiles.append(np.asarray(self._resized(image, side, side)))
        return f"{text}{_AROUND}{_WHOLE}{tokens}{_AROUND}", tiles

    def _fitted(self, image: Any, longer: int, unit: int) -> Any:
        """With this longer side, and the shorter one in proportion, rounded up to whole units."""
        ratio, is_wide = image.width / image.height, image.width >= image.height
        shorter = max(1, math.ceil(int(longer / ratio if is_wide else longer * ratio) / unit) * unit)
        return self._resized(image, longer, shorter) if is_wide else self._resized(image, shorter, longer)

"""Find the tensors of an encoder or a vision tower."""

import re

from unspool.backends.native.model import Encoder, Model
from unspool.backends.native.sources.safetensors import Safetensors
from unspool.backends.native.sources.views import held
from unspool.checkpoint.tensors import Tensor
from unspool.checkpoint.unread import ACTIVATION_SCALE
from unspool.errors import InputError

_PREFIXES = ("", "model.", "bert.", "roberta.")
_FORMER_NAMES = (
    ("LayerNorm.weight", "LayerNorm.gamma"),
    ("LayerNorm.bias", "LayerNorm.beta"),
    ("vision_tower.", "vision_tower.vision_model."),
)
_LAYER = re.compile(r"(.*?\.)\d+\.")


class EncoderSafetensors(Safetensors):
    def stored_name(self, name: str) -> str:
        spellings = [name, *(name.replace(*change) for change in _FORMER_NAMES)]
        choices = (prefix + spelling for prefix in _PREFIXES for spelling in spellings)
        return next((choice for choice in choices if choice in self._stored), name)

    def find(self, name: str) -> Tensor | None:
        tensor = super().find(name)
        return as_matrix(tensor) if tensor and len(tensor.shape) > 3 else tensor

    def refuse_unread(self, model: Model | Encoder) -> None:
        """Only the lists of layers count, since the files may hold other models and heads too."""
        lists = tuple({layer[1] for name in self._found if (layer := _LAYER.match(name))})
        others = (name for name in self._stored.keys() - self._found if not ACTIVATION_SCALE.search(name))
        if unread := sorted(name for name in others if name.startswith(lists)):
            raise InputError(f"{self.name} has the tensor {unread[0]}, which its config.json gives no use")


def as_matrix(convolution: Tensor) -> Tensor:
    """The convolution that embeds patches. A still picture fills all frames alike, so their weights add up."""
    outputs, channels, *_, height, width = convolution.shape
    frames = convolution.read_all().reshape(outputs, channels, -1, height * width)
    return held(convolution.origin, frames.sum(axis=2).reshape(outputs, -1))

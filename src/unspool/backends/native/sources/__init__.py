"""Where a model's weights come from: tensors by name."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from unspool.backends.native.model import Attention, Encoder, Matrix, Model, PredictionHead, Vector, walk
from unspool.backends.native.packing.checksums import checksums
from unspool.checkpoint.tensors import Tensor


class Source(ABC):
    """Names and shapes are those of transformers' modules, less the model's prefix, however they are stored."""

    name: str
    """For messages."""
    files: list[Path]
    """All that the weights depend on."""

    @cached_property
    def checksums(self) -> list[str]:
        """Those of its files when this is first read, which is before any weight is."""
        return checksums(self.files)

    @abstractmethod
    def find(self, name: str) -> Tensor | None: ...

    @abstractmethod
    def stored_name(self, name: str) -> str:
        """What to call a tensor that is missing."""

    @abstractmethod
    def refuse_unread(self, model: Model | Encoder) -> None:
        """Raise InputError for a tensor that the model does not ask for, and that would have changed its result."""

    def for_head(self, head: PredictionHead) -> "Source":
        """Where the tensors of a prediction head would be, if the model ships one."""
        return self


class Wanted(NamedTuple):
    """A tensor that a model asks its source for."""

    shape: tuple[int, ...]
    is_vector: bool
    transposed: bool = False
    offset: float = 0.0

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        """[outputs, inputs], as a GGUF file has it, or a stack of those. A vector is one column."""
        if self.transposed:
            return (*self.shape[:-2], self.shape[-1], self.shape[-2])
        if self.is_vector:  # A convolution is [channels, 1, taps].
            return self.shape[::2] if len(self.shape) == 3 else (*self.shape, 1)
        return self.shape


def wanted_tensors(model: object) -> dict[str, Wanted]:
    """The weights and biases that a model, or any part of one, names."""
    wanted: dict[str, Wanted] = {}
    for node in walk(model):
        if isinstance(node, Vector):
            wanted |= {part.name: Wanted(part.shape, True, offset=node.offset) for part in node.parts}
        for part in node.parts if isinstance(node, Matrix) else ():
            wanted[part.name] = Wanted(part.shape, False, part.transposed)
            if part.bias:
                wanted[part.bias] = Wanted(wanted[part.name].matrix_shape[:-1], True)
    return wanted


def borrowing_layers(model: Model | Encoder) -> list[str]:
    """The attention modules that read another's keys and values. Gemma 4's checkpoints still hold weights for them."""
    attentions = (node for node in walk(model) if isinstance(node, Attention))
    return [node.qkv.name.removesuffix(".qkv") for node in attentions if node.keys_of]

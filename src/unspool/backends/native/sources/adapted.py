"""A source with a LoRA adapter merged into its tensors as they are read."""

from unspool.backends.native.model import Matrix, Model, Vector, walk
from unspool.backends.native.sources import Floats, Source, Tensor
from unspool.backends.native.sources.safetensors import Stored
from unspool.backends.native.sources.views import transposed
from unspool.checkpoint.adapter import LoraAdapter
from unspool.checkpoint.lora import Change, Parameter

# Text never passes through these. A request with an image goes to torch, which merges them.
_NOT_TEXT = ("vision_", "visual.", "audio_", "multi_modal_projector.", "embed_vision.", "embed_audio.")


class Adapted(Source):
    def __init__(self, base: Source, model: Model, adapter: LoraAdapter) -> None:
        self.name, self.files = base.name, [*base.files, *adapter.files]
        tables = [matrix.parts[0].name for matrix in (model.embedding, model.head.matrix)]
        self.vocab = adapter.vocab(tables, model.vocab)
        self._base, self._tied = base, tables if model.tied else []
        self._parameters = _parameters(model) | dict.fromkeys(tables, Parameter((self.vocab, model.width)))
        resized = tables if self.vocab != model.vocab else []
        self._changes = adapter.changes(base.name, self._parameters, [self._tied], resized, _NOT_TEXT)

    def stored_name(self, name: str) -> str:
        return self._base.stored_name(name)

    def find(self, name: str) -> Tensor | None:
        change = self._changes.get(name, Change())
        tensor = Stored(change.saved) if change.saved else self._original(name)
        parameter = self._parameters.get(name)
        if tensor is None or change.only_replaces or parameter is None or tensor.shape != parameter.shape:
            return tensor  # The packer reports what is missing or misshapen.
        if parameter.transposed:
            return transposed(_Merged(transposed(tensor), change))
        return _Merged(tensor, change)

    def _original(self, name: str) -> Tensor | None:
        """Where an adapter changes a tied embedding or head, each needs its own copy of the one that is stored."""
        is_untied = name in self._tied and any(table in self._changes for table in self._tied)
        return next(filter(None, map(self._base.find, [name, *self._tied] if is_untied else [name])), None)


def _parameters(model: Model) -> dict[str, Parameter]:
    parameters = {}
    for node in walk(model):
        for part in node.parts if isinstance(node, Matrix | Vector) else ():
            is_stack = isinstance(node, Matrix) and len(part.shape) == 3
            parameters[part.name] = Parameter(part.shape, part.transposed, is_stack)
            if part.bias:
                parameters[part.bias] = Parameter((*part.shape[:-2], part.shape[-1 if part.transposed else -2]))
    return parameters


class _Merged(Tensor):
    bfloat = False

    def __init__(self, tensor: Tensor, change: Change) -> None:
        self.origin, self.shape = tensor.origin, tensor.shape
        self._tensor, self._change = tensor, change

    def read(self, start: int, stop: int) -> Floats:
        return self._change.apply(self._tensor.read(start, stop).copy(), start)

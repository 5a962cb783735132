"""A source with a LoRA adapter merged into its tensors as they are read."""

from unspool.backends.native.model import Encoder, Model, PredictionHead
from unspool.backends.native.sources import Source, wanted_tensors
from unspool.backends.native.sources.views import transposed
from unspool.checkpoint.adapter import LoraAdapter
from unspool.checkpoint.lora import Change, Parameter
from unspool.checkpoint.tensors import Tensor

# Text never passes through these. A request with an image goes to torch, which merges them.
_NOT_TEXT = ("vision_", "visual.", "connector.", "audio_", "multi_modal_projector.", "embed_vision.", "embed_audio.")


def changes_vision(adapter: LoraAdapter) -> bool:
    return any(f".{part}" in f".{name}" for name in adapter.names for part in _NOT_TEXT)


class Adapted(Source):
    def __init__(self, base: Source, model: Model, adapter: LoraAdapter) -> None:
        self.name, self.files = base.name, [*base.files, *adapter.files]
        tables = [matrix.parts[0].name for matrix in (model.embedding, model.head.matrix)]
        self.vocab = adapter.vocab(tables, model.vocab)
        self._base, self._tied = base, tables if model.tied else []
        self._parameters = {
            name: Parameter(wanted.shape, wanted.transposed, stacked=not wanted.is_vector and len(wanted.shape) == 3)
            for name, wanted in wanted_tensors(model).items()
        }
        self._parameters |= dict.fromkeys(tables, Parameter((self.vocab, model.width)))
        resized = tables if self.vocab != model.vocab else []
        self._changes = adapter.changes(base.name, self._parameters, [self._tied], resized, _NOT_TEXT)

    def stored_name(self, name: str) -> str:
        return self._base.stored_name(name)

    def refuse_unread(self, model: Model | Encoder) -> None:
        self._base.refuse_unread(model)

    def for_head(self, head: PredictionHead) -> Source:
        """PEFT never sees a prediction head. It drafts from the adapted model's hidden states as it is."""
        return self._base.for_head(head)

    def find(self, name: str) -> Tensor | None:
        change = self._changes.get(name, Change())
        tensor = change.saved or self._original(name)
        parameter = self._parameters.get(name)
        if tensor is None or change.only_replaces or parameter is None or tensor.shape != parameter.shape:
            return tensor  # The packer reports what is missing or misshapen.
        if parameter.transposed:
            return transposed(_merged(transposed(tensor), change))
        return _merged(tensor, change)

    def _original(self, name: str) -> Tensor | None:
        """Where an adapter changes a tied embedding or head, each needs its own copy of the one that is stored."""
        is_untied = name in self._tied and any(table in self._changes for table in self._tied)
        return next(filter(None, map(self._base.find, [name, *self._tied] if is_untied else [name])), None)


def _merged(tensor: Tensor, change: Change) -> Tensor:
    return Tensor(tensor.origin, tensor.shape, lambda start, stop: change.apply(tensor.read(start, stop).copy(), start))

"""Find the prediction head that drafts for a model, check that it fits, and pack it.

It is packed apart from the model and is not calibrated, so the model's own weights are the same with and without it.
"""

from dataclasses import replace
from typing import NamedTuple

from unspool.backends.native.families import UnsupportedError, read_assistant, read_shipped_head
from unspool.backends.native.model import Model, PredictionHead
from unspool.backends.native.packing import store
from unspool.backends.native.sources import Source, wanted_tensors
from unspool.backends.native.sources.safetensors import Safetensors
from unspool.checkpoint import Checkpoint
from unspool.errors import InputError, warn


class PackedHead(NamedTuple):
    model: PredictionHead
    packed: store.Packed


def shipped_head(checkpoint: Checkpoint, source: Source, precision: str, threads: int) -> PackedHead | None:
    """The head in the model's own files. transformers saves a model without it, so its absence is no fault."""
    head = read_shipped_head(checkpoint.config)
    if head is None:
        return None
    source.find(head.embedding.parts[0].name)  # Damage to the model's own files must not be blamed on the head.
    wanted = wanted_tensors(head.own_tensors())
    try:
        source = source.for_head(head)
        missing = [name for name in wanted if source.find(name) is None]
        if not missing:
            return _pack(replace(checkpoint, adapter=None), source, head, precision, threads)
    except InputError as error:
        raise InputError(
            f"the prediction head in {checkpoint.name} cannot be used: {error}; "
            "draft_model='none' loads the model without it"
        ) from None
    if len(missing) < len(wanted):
        warn(f"the prediction head in {checkpoint.name} lacks {source.stored_name(missing[0])}, so it is not used")
    return None


def assistant_head(assistant: Checkpoint, name: str, model: Model, precision: str, threads: int) -> PackedHead:
    """A checkpoint that is only a head, for the model called `name`."""
    if assistant.adapter is not None:
        raise InputError(f"an adapter cannot be applied to the assistant {assistant.name}; merge it with PEFT")
    try:
        head, source = read_assistant(assistant.config, model), Safetensors(assistant.folder, assistant.config)
    except UnsupportedError as reason:
        raise InputError(f"the assistant {assistant.name} cannot draft for {name}: {reason}") from None
    return _pack(assistant, source, head, precision, threads)


def _pack(checkpoint: Checkpoint, source: Source, head: PredictionHead, precision: str, threads: int) -> PackedHead:
    """Narrower codes than int8 need calibration, and a head has too few weights for them to matter."""
    if precision not in ("exact", "file"):
        precision = "int8"
    return PackedHead(head, store.packed_weights(checkpoint, source, head, precision, threads))

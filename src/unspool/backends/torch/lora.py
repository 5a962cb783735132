"""Merge a LoRA adapter into a transformers model."""

from collections import defaultdict
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from unspool.checkpoint.adapter import LoraAdapter
from unspool.checkpoint.lora import Change, Parameter, read_whole
from unspool.errors import InputError

_CHUNK_WEIGHTS = 2**22  # Bounds the float64 copies that merging makes.


@torch.no_grad()
def merge(model: Any, adapter: LoraAdapter, name: str) -> None:
    """Change the model, whose `name` is for messages, in place."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    tables = [f"{path}.weight" for path, module in model.named_modules() if module in ends]
    vocab = len(model.get_parameter(tables[0]))
    shapes = _shapes(model)
    if adapter.vocab(tables, vocab) != vocab:
        model.resize_token_embeddings(adapter.vocab(tables, vocab), mean_resizing=False)
    resized = [path for path, shape in _shapes(model).items() if shape != shapes[path]]

    parameters = {path: _describe(model, path) for path in shapes}
    for path, change in adapter.changes(name, parameters, _ties(model), resized).items():
        module, _, attribute = path.rpartition(".")
        old = model.get_parameter(path)
        if old.element_size() < 2 or not old.is_floating_point():
            raise InputError(f"an adapter cannot be merged into {name}, whose {path} is quantised; load its original")
        # A new parameter, since the old one may be tied to another that the adapter leaves alone.
        merged = _merged(old, parameters[path], change).to(old.device, old.dtype)
        setattr(model.get_submodule(module), attribute, torch.nn.Parameter(merged, requires_grad=False))


def _shapes(model: Any) -> dict[str, tuple[int, ...]]:
    return {path: tuple(values.shape) for path, values in model.named_parameters(remove_duplicate=False)}


def _ties(model: Any) -> list[list[str]]:
    names = defaultdict(list)
    for path, values in model.named_parameters(remove_duplicate=False):
        names[id(values)].append(path)
    return [group for group in names.values() if len(group) > 1]


def _describe(model: Any, path: str) -> Parameter:
    owner, _, attribute = path.rpartition(".")
    module, shape = model.get_submodule(owner), tuple(model.get_parameter(path).shape)
    is_stack = len(shape) == 3 and attribute != "weight"
    is_transposed = getattr(module, "is_transposed", False) if is_stack else isinstance(module, Conv1D)
    return Parameter(shape, is_transposed and len(shape) > 1, is_stack)


def _merged(old: torch.Tensor, parameter: Parameter, change: Change) -> torch.Tensor:
    values = torch.from_numpy(read_whole(change.saved)) if change.saved else old.to("cpu", torch.float32, copy=True)
    values = (values.mT if parameter.transposed else values).contiguous()
    rows = values.view(-1, parameter.layout[2] if values.ndim > 1 else len(values)).numpy()
    step = max(1, _CHUNK_WEIGHTS // rows.shape[1])
    for start in range(0, len(rows), step):
        change.apply(rows[start : start + step], start)
    return (values.mT if parameter.transposed else values).contiguous()

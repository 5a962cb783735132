"""Run a model through a structural copy that shares its parameters, so that its owner's calls are not affected."""

import copy
import inspect
from collections.abc import Hashable
from types import MethodType
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from unspool.backends.torch.linear import use_onednn
from unspool.errors import UnspoolError

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_SAMPLES = 16


def structural_copy(model: Any, attention: str | None = None, *, hooks: bool = True) -> Any:
    """New modules and configs, in evaluation mode, around the same parameters."""
    modules: dict[int, Any] = {id(module): object.__new__(type(module)) for module in model.modules()}
    configs: dict[int, Any] = {}

    def translate(value: Any) -> Any:
        if isinstance(value, transformers.PreTrainedConfig):
            return copy.deepcopy(value, configs)
        if isinstance(value, MethodType) and id(value.__self__) in modules:
            return MethodType(value.__func__, modules[id(value.__self__)])
        return modules.get(id(value), copy.copy(value) if isinstance(value, dict | set) else value)

    for module in model.modules():
        twin = modules[id(module)]
        if rescales := hasattr(module, "layers_are_rescaled"):
            # RWKV rescales its weights in place and notes that in a flag, so only the owner's module may do it.
            module._rescale_layers()
        own = vars(twin)
        own.update({name: translate(value) for name, value in vars(module).items()}, training=False)
        own.pop("_compiled_call_impl", None)  # It is bound to the owner's module.
        own["_modules"] = {name: modules.get(id(child)) for name, child in module._modules.items()}
        own["_buffers"].update({name: each.clone() for name, each in own["_buffers"].items() if _is_rope(name, each)})
        if rescales:
            own["_rescale_layers"] = lambda: None
        if not hooks:
            for name in _HOOKS:
                own[name].clear()
    if attention:
        for config in configs.values():
            if isinstance(config, transformers.PreTrainedConfig):
                config._attn_implementation_internal = attention
    return modules[id(model)]


def _is_rope(name: str, buffer: Tensor | None) -> bool:
    """LongRoPE overwrites these buffers at every call."""
    return name.endswith("inv_freq") and buffer is not None


def fingerprint(model: Any) -> Hashable:
    """Changes with the model's weights, modules, attributes and hooks."""
    marks: list[Any] = []
    samples: dict[torch.device, list[Tensor]] = {}
    for module in model.modules():
        own = vars(module)
        marks += [value if isinstance(value, int | float) else id(value) for value in own.values()]
        marks += [id(module), *own["_forward_hooks"], *own["_forward_pre_hooks"]]
        for tensor in (*own["_parameters"].values(), *own["_buffers"].values()):
            if tensor is None:
                continue
            marks += [id(tensor), tensor.dtype, 0 if tensor.is_inference() else tensor._version]
            # A write through `.data` leaves the version alone, so some values are read as well.
            if type(tensor) in (Tensor, nn.Parameter) and tensor.is_contiguous() and not tensor.is_meta:
                count = min(tensor.numel(), _SAMPLES)
                spread = tensor.detach().as_strided((count,), (max(tensor.numel() - 1, 1) // max(count - 1, 1),))
                samples.setdefault(tensor.device, []).append(spread)
    marks += [torch.cat(group).float().cpu().numpy().tobytes() for group in samples.values()]
    return hash(tuple(marks))


class View:
    """A structural copy, and the calls that the drivers make on it."""

    def __init__(self, model: Any, attention: str | None = None, *, hooks: bool = True) -> None:
        self.model = structural_copy(model, attention, hooks=hooks)
        use_onednn(self.model)
        self.device: torch.device = model.device
        self.parameters = set(inspect.signature(type(model).forward).parameters)
        self._growing_ropes = [each for each in self.model.modules() if hasattr(each, "original_max_seq_len")]

    def ids(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def reset_rope(self) -> None:
        """Undo what a longer sequence did to dynamic rotary frequencies."""
        for rope in self._growing_ropes:
            for name in [name for name in vars(rope) if name.endswith("max_seq_len_cached")]:
                if getattr(rope, name) > rope.original_max_seq_len:
                    prefix = name.removesuffix("max_seq_len_cached")
                    setattr(rope, f"{prefix}inv_freq", getattr(rope, f"{prefix}original_inv_freq").clone())
                    setattr(rope, name, rope.original_max_seq_len)

    def run(self, inputs: dict[str, Any], keep: int | Tensor, hidden: bool = False) -> tuple[Tensor, Any]:
        """Return logits or the head's input, [batch, kept, width], and the model's whole output.

        `keep` is a positive count of trailing positions, or their indices.
        """
        inputs = {**inputs, "return_dict": True}
        if selects := "logits_to_keep" in self.parameters:
            inputs["logits_to_keep"] = keep
        if hidden:
            captured: list[Tensor] = []

            def capture(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
                captured.append(arguments[0])
                return arguments[0][:, :1]

            with output_head(self.model).register_forward_pre_hook(capture):
                output = self.model(**inputs)
            if len(captured) != 1:
                raise UnspoolError(f"{type(self.model).__name__} does not compute its logits with one call to a head")
            values = captured[0]
        else:
            output = self.model(**inputs)
            values = output.logits
        if values.ndim != 3:
            raise UnspoolError(f"logits must have shape [batch, tokens, vocabulary], not {list(values.shape)}")
        if isinstance(keep, int):
            return values[:, -keep:], output
        return values if selects else values[:, keep], output


def output_head(model: Any) -> nn.Module:
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Module):
        raise UnspoolError(f"{type(model).__name__} does not expose its head")
    return head


class Head:
    """The model's `forward` with its body cut out, so that whatever it does to logits after the head is done too."""

    def __init__(self, model: Any) -> None:
        self._view = View(model)
        twin = self._view.model
        self._inputs = {"input_ids": self._view.ids([[0]]), "use_cache": False}
        self._head = output_head(twin)
        for body in {twin.base_model, twin.get_decoder()}:
            if self._head not in body.modules():
                _replay_first_output(body)

    def __call__(self, hidden: Tensor) -> Tensor:
        """[rows, width] to [rows, vocabulary]."""
        with self._head.register_forward_pre_hook(lambda _, given: hidden[None].to(given[0]), prepend=True):
            logits: Tensor = self._view.model(**self._inputs, return_dict=True).logits[0]
        return logits


def _replay_first_output(module: Any) -> None:
    forward = module.forward
    outputs: list[Any] = []

    def replay(*arguments: Any, **keywords: Any) -> Any:
        if not outputs:
            outputs.append(forward(*arguments, **keywords))
        return outputs[0]

    module.forward = replay

"""Run a model through a structural copy that shares its parameters, so that its owner's calls are not affected."""

import copy
import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from numbers import Integral
from types import MethodType
from typing import Any, NamedTuple, TypeAlias

import torch
import transformers
from torch import Tensor, nn

from unspool.backends.adapters.arrays import digest, has_values
from unspool.backends.protocol import HEAD_INPUT, Array, LayerId
from unspool.backends.torch.linear import use_onednn
from unspool.errors import InputError, UnspoolError

Embeddings: TypeAlias = Mapping[tuple[int, int], Array]
"""Vectors by their row in the batch and their place in that row."""

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_SCALARS = (int, float, str)
_LIBRARIES = ("torch", "transformers", "transformers_modules", "accelerate", "peft", "compressed_tensors", "unspool")
"""Their wrappers and patches treat all positions alike."""


class Steering(NamedTuple):
    """Vectors by block, for some places in one row of the batch."""

    vectors: Mapping[int, Array]
    row: int
    places: slice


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
        if rescales := hasattr(module, "layers_are_rescaled"):
            # RWKV rescales its weights in place and notes that in a flag, so only the owner's module may do it.
            module._rescale_layers()
        own = vars(modules[id(module)])
        own.update({name: translate(value) for name, value in vars(module).items()}, training=False)
        own.pop("_compiled_call_impl", None)  # It is bound to the owner's module.
        own["_modules"] = {name: modules.get(id(child)) for name, child in module._modules.items()}
        own["_buffers"].update({name: each.clone() for name, each in own["_buffers"].items() if _is_rope(name, each)})
        if rescales:
            own["_rescale_layers"] = lambda: None
        if isinstance(module, transformers.PreTrainedModel):
            # Our ids are never padded, and the check would wait for the GPU.
            own["warn_if_padding_and_no_attention_mask"] = lambda *_: None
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


def fingerprint(model: Any) -> list[Any]:
    """Changes with the model's weights, modules, attributes, configs and hooks."""
    marks: list[Any] = []
    digests: dict[torch.device, list[Tensor]] = {}
    seen: set[int] = set()
    waiting = [model]
    while waiting:
        value = waiting.pop()
        if value is None or isinstance(value, _SCALARS):
            marks.append(value)
            continue
        marks.append(id(value))
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            waiting += [*value, *value.values()]
        elif isinstance(value, list | tuple | set):
            waiting += value
        elif isinstance(value, nn.Module | transformers.PreTrainedConfig):
            waiting += [item for item in list(vars(value).values()) if not isinstance(item, dict | set) or item]
        elif isinstance(value, Tensor):
            marks += [value.dtype, 0 if value.is_inference() else value._version]
            # A write through `.data` leaves the version alone, so the values are read as well.
            if type(value) in (Tensor, nn.Parameter) and has_values(value):
                marks.append(value.data_ptr())  # A CUDA graph reads the weights by address.
                digests.setdefault(value.device, []).append(digest(value))
    return marks + [torch.cat(group).cpu().numpy().tobytes() for group in digests.values()]


def is_owners(code: Any) -> bool:
    """Whether a class or a function comes from none of the libraries that we know."""
    module = str(getattr(getattr(code, "func", code), "__module__", ""))
    return module.partition(".")[0] not in _LIBRARIES


def has_owners_hooks(modules: list[nn.Module]) -> bool:
    """What such a hook does can change unseen, and it may need to see every token."""
    tables = [vars(module)[name] for module in modules for name in _HOOKS]
    tables += [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
    origins = {str(getattr(hook, "__module__", "")) for table in tables for hook in list(table.values())}
    return any(origin.partition(".")[0] not in ("torch", "transformers") for origin in origins)


def runs_owners_code(model: Any) -> bool:
    """Whether a hook, a patch or a wrapper of the owner's sees the activations.

    Such code is written for `generate()`: it takes a row for a sequence, and a row's last position for its new token.
    """

    def is_wrapper(module: nn.Module) -> bool:
        is_added = not isinstance(module, transformers.PreTrainedModel) and is_owners(type(module))
        return is_added and any(type(child).__module__.startswith("transformers.") for child in module.children())

    modules = list(model.modules())
    patches = [vars(module)["forward"] for module in modules if "forward" in vars(module)]
    has_wrappers = not is_owners(type(model)) and any(map(is_wrapper, modules))
    return has_owners_hooks(modules) or any(map(is_owners, patches)) or has_wrappers


def check_patches(model: Any) -> None:
    """A function that replaces a `forward` calls the owner's modules, and not their copies in evaluation mode."""
    for name, module in model.named_modules():
        if module.training and not isinstance(vars(module).get("forward"), MethodType | None):
            raise InputError(
                f"{name or type(model).__name__} has a replaced forward, which would run in training mode; call eval()"
            )


class Outputs(NamedTuple):
    logits: Tensor
    """[batch, kept, vocabulary]"""
    hidden_states: dict[LayerId, Tensor]
    """Each is [batch, tokens, width]."""
    whole: Any
    """What the model returned."""


class View:
    """A structural copy, and the calls that the drivers make on it."""

    def __init__(self, model: Any, attention: str | None = None, *, hooks: bool = True) -> None:
        self.model = structural_copy(model, attention, hooks=hooks)
        use_onednn(self.model)
        self.device: torch.device = model.device
        self.parameters = set(inspect.signature(type(model).forward).parameters)
        self.runs_owners_code = hooks and runs_owners_code(model)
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

    def run(
        self,
        inputs: dict[str, Any],
        keep: int | Tensor,
        layers: Collection[LayerId] = (),
        embeddings: Embeddings | None = None,
        steering: Sequence[Steering] = (),
    ) -> Outputs:
        """Call the model. `keep` is a positive count of trailing positions that need logits, or their indices."""
        inputs = {**inputs, "return_dict": True}
        kept = slice(-keep, None) if isinstance(keep, int) else keep
        # Some models run their last layers only on `logits_to_keep`. Where that matters, the head's hook selects rows.
        selects_at_head = bool(layers or steering)
        if "logits_to_keep" in self.parameters and not selects_at_head:
            inputs["logits_to_keep"] = keep
        if any(layer != HEAD_INPUT for layer in layers):
            inputs["output_hidden_states"] = True
        with ExitStack() as hooks:
            if embeddings:
                hooks.enter_context(self._replacing(embeddings))
            for block in {block for each in steering for block in each.vectors}:
                hooks.enter_context(self._steering(block, steering))
            head_inputs = hooks.enter_context(self._capturing_head_input(kept)) if selects_at_head else []
            output = self.model(**inputs)
        if output.logits.ndim != 3:
            raise UnspoolError(f"logits must have shape [batch, tokens, vocabulary], not {list(output.logits.shape)}")
        is_selected = not isinstance(keep, int) and (selects_at_head or "logits_to_keep" in inputs)
        hidden = {layer: head_inputs[0] if layer == HEAD_INPUT else _hidden_state(output, layer) for layer in layers}
        return Outputs(output.logits if is_selected else output.logits[:, kept], hidden, output)

    @contextmanager
    def _replacing(self, embeddings: Embeddings) -> Iterator[None]:
        """Unlike `inputs_embeds`, this leaves the model its ids, which Gemma 4 looks up again in every layer."""
        calls = 0

        def replace(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            nonlocal calls
            calls += 1
            rows, places = self.ids(list(embeddings)).T
            vectors = torch.stack([torch.asarray(vector, copy=True).to(output) for vector in embeddings.values()])
            return output.index_put((rows, places), vectors)

        with self.model.get_input_embeddings().register_forward_hook(replace):
            yield
        if calls != 1:
            raise InputError(f"{type(self.model).__name__} cannot take a feed's embeddings: it needs one lookup a step")

    @cached_property
    def blocks(self) -> Sequence[nn.Module]:
        """The decoder's blocks, or none if they cannot be found or pass on several residual streams."""
        config = self.model.config.get_text_config(decoder=True)
        if any(hasattr(config, key) for key in ("altup_num_inputs", "hc_mult")):
            return []
        depth = getattr(config, "num_hidden_layers", None)
        lists = (module for module in self.model.get_decoder().modules() if isinstance(module, nn.ModuleList))
        return next((list(blocks) for blocks in lists if len(blocks) == depth), [])

    @contextmanager
    def _steering(self, block: int, steering: Sequence[Steering]) -> Iterator[None]:
        name, calls = type(self.model).__name__, []

        def add(_: nn.Module, __: Any, output: Any) -> Any:
            hidden = (output if isinstance(output, Tensor) else output[0]).clone()
            if hidden.ndim != 3:
                raise InputError(f"{name} cannot be steered: a block's output has shape {list(hidden.shape)}")
            for vectors, row, places in steering:
                if block in vectors:
                    hidden[row, places] += torch.asarray(vectors[block], copy=True).to(hidden)
            calls.append(block)
            return hidden if isinstance(output, Tensor) else type(output)([hidden, *output[1:]])

        # It comes before the hook with which transformers records hidden states.
        with self.blocks[block].register_forward_hook(add, prepend=True):
            yield
        if len(calls) != 1:
            raise InputError(f"{name} cannot be steered: it runs block {block} {len(calls)} times in a step")

    @contextmanager
    def _capturing_head_input(self, kept: slice | Tensor) -> Iterator[list[Tensor]]:
        captured: list[Tensor] = []

        def capture(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            captured.append(arguments[0])
            return arguments[0][:, kept]

        with output_head(self.model).register_forward_pre_hook(capture):
            yield captured
        if len(captured) != 1:
            raise UnspoolError(f"{type(self.model).__name__} does not compute its logits with one call to a head")


def _hidden_state(output: Any, layer: LayerId) -> Tensor:
    states: list[Tensor] = list(output.get("hidden_states", ()))
    if not states or states[0].ndim != 3:
        raise InputError("this model cannot take a feed's layers: it gives no hidden states [batch, tokens, width]")
    if not isinstance(layer, Integral) or not -len(states) <= int(layer) < len(states):
        raise InputError(f"a feed's layers must be from {-len(states)} to {len(states) - 1}")
    return states[int(layer)]


def output_head(model: Any) -> nn.Module:
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Module):
        raise UnspoolError(f"{type(model).__name__} does not expose its head")
    return head


class HeadAlone:
    """The model's `forward` with its body cut out, so that whatever it does to logits after the head is done too."""

    def __init__(self, model: Any) -> None:
        self._view = View(model)
        clone = self._view.model
        self._inputs = {"input_ids": self._view.ids([[0]]), "use_cache": False}
        self._head = output_head(clone)
        for body in {clone.base_model, clone.get_decoder()}:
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

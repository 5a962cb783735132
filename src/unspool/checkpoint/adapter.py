"""Open a PEFT LoRA adapter, and match its tensors to a model's parameters. Each is applied, or refused by name."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from unspool.checkpoint.adapter_config import AdapterConfig
from unspool.checkpoint.locations import ADAPTER_CONFIG, ADAPTER_WEIGHTS, has_any, locate
from unspool.checkpoint.lora import Change, LowRank, Parameter
from unspool.checkpoint.safetensors_file import EXPERT_ROLES, FORMER_NAMES, float_tensor, read_header
from unspool.checkpoint.tensors import Tensor
from unspool.errors import InputError

_ROLES = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_B.bias": "bias",
    "lora_embedding_A": "embedding a",
    "lora_embedding_B": "embedding b",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "token_adapter.trainable_tokens_delta": "tokens",
}
_TRAINED = re.compile(rf"(?P<module>.+)\.(?P<role>{'|'.join(map(re.escape, _ROLES))})")
_WRAPPERS = re.compile(r"^base_model\.model\.|\b(base_layer|modules_to_save|token_adapter|_orig_mod)\.")
_PREFIXES = re.compile(r"^((model|language_model|text_model|transformer|backbone)\.)*")
_ONE_EXPERT = re.compile(r"(?P<stack>.+\.experts)\.(?P<expert>\d+)\.(?P<role>gate_proj|up_proj|down_proj)\.weight")
_STACKS = ("gate_up_proj", "up_proj", "down_proj")  # In the order in which PEFT wraps them.


def open_adapter(adapter: object) -> "LoraAdapter":
    if not isinstance(adapter, str | os.PathLike):
        raise InputError(f"adapter must be one folder or Hub id, not a {type(adapter).__name__}")
    name = os.fspath(adapter)
    try:
        folder = locate(adapter, None, weights=True)
    except InputError as error:
        raise InputError(f"cannot find the adapter: {error}") from error
    if folder.name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        folder = folder.parent
    if not (folder / ADAPTER_CONFIG).exists():
        raise InputError(f"{name!r} is not an adapter: give the folder in which PEFT saved {ADAPTER_CONFIG}")
    return LoraAdapter(name, folder)


class LoraAdapter:
    """It reads no weights until a `Change` is applied."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        self.files = [folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS]
        self.config = AdapterConfig(folder / ADAPTER_CONFIG)
        if not (folder / ADAPTER_WEIGHTS).exists():
            raise InputError(
                f"the adapter {name!r} has no {ADAPTER_WEIGHTS}; if it has adapter_model.bin, which is a pickle and "
                "is not read, load it with PEFT and save it again"
            )
        self._saved: dict[str, Tensor] = {}
        """Whole parameters, by name."""
        self._trained: dict[str, dict[str, Tensor]] = defaultdict(dict)
        """By module and role."""
        for key, entry in read_header(folder / ADAPTER_WEIGHTS).items():
            if not entry.shape or not all(entry.shape):
                raise InputError(f"{entry.origin} is empty; gather the weights of all processes before saving them")
            if match := _TRAINED.fullmatch(key):
                self._trained[match["module"]][_ROLES[match["role"]]] = float_tensor(entry)
            elif ".original_module." not in key:  # What a module in modules_to_save was before training.
                self._saved[_WRAPPERS.sub("", key)] = float_tensor(entry)
        if not self._trained and not self._saved:
            raise InputError(f"{folder / ADAPTER_WEIGHTS} holds no tensors; save the adapter again")

    @property
    def has_tokenizer(self) -> bool:
        return has_any(self.folder, "tokenizer.json", "vocab.json", "*.model")

    @property
    def names(self) -> list[str]:
        """The modules and parameters that it changes."""
        return [*self._trained, *self._saved]

    def locate_base(self) -> tuple[str, Path]:
        """The name and the path of the model that it was trained on."""
        name, advice = self.config.base, f"load the base model, with adapter={self.name!r} (--adapter)"
        if not name:
            raise InputError(f"the adapter {self.name!r} does not name its base model; {advice}")
        # A relative path was relative to where training ran, which is often the folder above the adapter.
        places = (place / name for place in (Path(), self.folder, self.folder.absolute().parent))
        name = next((str(place) for place in places if os.path.exists(place)), name)
        try:
            path = locate(name, self.config.revision, weights=True)
        except InputError as error:
            raise InputError(f"cannot find the base model of the adapter {self.name!r}: {error}; {advice}") from error
        if (path / ADAPTER_CONFIG).exists():
            raise InputError(f"the base model of {self.name!r} is an adapter too, and only one can apply; {advice}")
        return name, path

    def vocab(self, tables: Collection[str], otherwise: int) -> int:
        """The rows of the embedding and the head, which have these names. Training may have added tokens."""
        wanted = {_short(name) for name in tables}
        return next((entry.shape[0] for name, entry in self._saved.items() if _short(name) in wanted), otherwise)

    def changes(
        self,
        model: str,
        parameters: Mapping[str, Parameter],
        ties: Collection[Collection[str]],
        resized: Collection[str] = (),
        elsewhere: tuple[str, ...] = (),
    ) -> dict[str, Change]:
        """What it does to the parameters of the model named `model`.

        `ties` are groups of names for one parameter, the embedding's first. Those in `resized` have changed shape with
        the vocabulary. Tensors whose names begin with one of `elsewhere` are for parts that this back end leaves out.
        """
        matching = _Matching(self, model, parameters)
        for name, entry in self._saved.items():
            if not _short(name).startswith(elsewhere):
                matching.add_saved(name, entry)
        for module, tensors in self._trained.items():
            name = _WRAPPERS.sub("", f"{module}.").removesuffix(".")
            if not _short(name).startswith(elsewhere):
                is_outer = f"{module}.base_layer" in self._trained
                matching.add_trained(name, tensors, is_outer)
        for tie in ties:
            matching.share(tie)
        matching.check_whole(resized)
        return dict(matching.changes)


def _short(name: str) -> str:
    """A tensor's name without its prefix, which differs between classes and between releases of transformers."""
    for current, former in FORMER_NAMES:
        name = name.replace(former, current)
    return _PREFIXES.sub("", name)


class _Matching:
    def __init__(self, adapter: LoraAdapter, model: str, parameters: Mapping[str, Parameter]) -> None:
        self._adapter, self._config, self._model, self._parameters = adapter, adapter.config, model, parameters
        self._by_short_name = {_short(name): name for name in parameters}
        self.changes: dict[str, Change] = defaultdict(Change)

    def add_saved(self, name: str, entry: Tensor) -> None:
        own = self._own(name)
        self._expect(name, entry.shape, self._parameters[own].shape)
        self.changes[own].saved = entry

    def add_trained(self, module: str, tensors: dict[str, Tensor], is_outer: bool) -> None:
        if "tokens" in tensors:
            return self._add_tokens(module, tensors["tokens"])
        is_embedding = "embedding a" in tensors
        roles = ["embedding a", "embedding b"] if is_embedding else ["a", "b"]
        if not all(role in tensors and len(tensors[role].shape) > 1 for role in roles):
            raise self._damaged(f"{module} does not have both of LoRA's matrices")
        if self._config.uses_dora != ("magnitude" in tensors):
            raise self._damaged(f"use_dora does not agree with the tensors of {module}")
        if is_embedding and self._config.uses_dora:
            raise InputError(f"{self._adapter.name}: DoRA on an embedding is not implemented; merge it with PEFT")

        name = self._target(module, is_outer)
        rank, scale = self._config.rank_and_scale(name if self._config.targets_parameter(name) else module)
        own, first, experts, shape = self._place(name)
        a, b = (tensors[role] for role in roles)
        update = LowRank(a, b, scale, first, experts, is_embedding, tensors.get("magnitude"))
        self._expect(module, update.shape, shape)
        if not a.shape[0] == math.prod(b.shape[1:]) == rank * experts:
            raise self._damaged(f"{module} has matrices of {list(a.shape)} and {list(b.shape)}, but the rank {rank}")
        if update.magnitude and math.prod(update.magnitude.shape) != shape[0]:
            raise self._damaged(f"{module} does not have one magnitude for each output")
        self.changes[own].updates.append(update)

        if "bias" in tensors:
            bias = self._own(f"{module}.bias")
            self._expect(f"{module}.bias", tensors["bias"].shape, self._parameters[bias].shape)
            self.changes[bias].shift = scale, tensors["bias"]
        return None

    def share(self, tie: Collection[str]) -> None:
        """What PEFT writes into a tied parameter shows under all its names. LoRA's matrices belong to one module."""
        for name in [name for name in tie if name in self.changes]:
            change = self.changes[name]
            is_shared = change.saved and (self._config.keeps_ties or not self._config.copies(name))
            for other in set(tie) - {name}:
                if is_shared and not self.changes[other].saved:
                    self.changes[other] = replace(self.changes[other], saved=change.saved)
                if change.tokens and name == next(iter(tie)) and not self.changes[other].tokens:
                    self.changes[other] = replace(self.changes[other], tokens=change.tokens)

    def check_whole(self, resized: Collection[str]) -> None:
        for name in resized:
            if name not in self.changes or not self.changes[name].saved:
                raise self._foreign(f"it changes the size of the vocabulary, but lacks {name}")
        if not self.changes:
            raise self._foreign("none of its tensors is for the text model")
        # A deeper model of the same width has every tensor that the adapter names, so look for layers that it skips.
        kinds = {_any_layer(name) for name, change in self.changes.items() if change.updates}
        for name in self._parameters:
            is_left_out = name not in self.changes and _any_layer(name) in kinds
            if is_left_out and self._config.targets_every_layer(name.removesuffix(".weight")):
                raise self._foreign(f"its target_modules include {name}, but it has nothing for that layer")

    def _add_tokens(self, module: str, entry: Tensor) -> None:
        own, ids = self._own(f"{module}.weight"), self._config.trained_tokens(module)
        vocab, *width = self._parameters[own].shape
        self._expect(module, entry.shape, (len(ids), *width))
        if max(ids) >= vocab:
            raise self._foreign(f"it trains token {max(ids)}, and the model has {vocab} ids")
        self.changes[own].tokens = ids, entry

    def _target(self, module: str, is_outer: bool) -> str:
        """A module of experts has several parameters. PEFT wraps it once for each, and does not save their names."""
        stacks = [f"{module}.{stack}" for stack in _STACKS]
        targets = [name for name in stacks if self._find(name) and self._config.targets_parameter(name)]
        return targets[-1 if is_outer else 0] if targets else f"{module}.weight"

    def _place(self, name: str) -> tuple[str, int, int, tuple[int, int]]:
        """The parameter, the first row in it, the count of matrices from there on, and their shape."""
        respelt = name
        for role, former in EXPERT_ROLES.items():
            respelt = respelt.replace(f".{former}.weight", f".{role}.weight")
        one = _ONE_EXPERT.fullmatch(respelt)
        if self._find(name) or not one:
            own = self._own(name)
            experts, outputs, inputs = self._parameters[own].layout
            return own, 0, experts, (outputs, inputs)
        # Before transformers 5, each expert had modules of its own, and a gate was apart from its up projection.
        fused = self._find(f"{one['stack']}.gate_up_proj") if one["role"] != "down_proj" else None
        own = fused or self._own(f"{one['stack']}.{one['role']}")
        experts, outputs, inputs = self._parameters[own].layout
        if int(one["expert"]) >= experts:
            raise self._foreign(f"it has {name}, and the model has {experts} experts")
        height = outputs // 2 if fused else outputs
        first = int(one["expert"]) * outputs + (outputs - height if one["role"] == "up_proj" else 0)
        return own, first, 1, (height, inputs)

    def _find(self, name: str) -> str | None:
        return name if name in self._parameters else self._by_short_name.get(_short(name))

    def _own(self, name: str) -> str:
        if own := self._find(name):
            return own
        raise self._foreign(f"it changes {name}, which the model does not have")

    def _expect(self, name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
        if found != wanted:
            raise self._foreign(f"its {name} is {list(found)}, and the model's is {list(wanted)}")

    def _foreign(self, why: str) -> InputError:
        advice = f"load {self._config.base or 'the model'}, which it was made for"
        return InputError(f"the adapter {self._adapter.name!r} does not fit {self._model}: {why}; {advice}")

    def _damaged(self, why: str) -> InputError:
        return InputError(f"the adapter {self._adapter.name!r} is damaged: {why}; download or save it again")


def _any_layer(name: str) -> str:
    return re.sub(r"\d+", "", name)

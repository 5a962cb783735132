"""Find a model's tensors in its safetensors files."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from unspool.backends.native.families.shared.config import UnsupportedError
from unspool.backends.native.model import Encoder, Model
from unspool.backends.native.sources import Source, borrowing_layers, wanted_tensors
from unspool.backends.native.sources.views import mxfp4, stacked, transposed
from unspool.checkpoint.locations import weight_files
from unspool.checkpoint.quantisation import Quantisation, scale_of
from unspool.checkpoint.safetensors_file import EXPERT_ROLES, FORMER_NAMES, check_type, read_header
from unspool.checkpoint.tensors import Tensor, TensorInfo
from unspool.checkpoint.unread import refuse_unread
from unspool.errors import InputError

_PREFIXES = (
    *("model.language_model.", "language_model.model.", "model.language_model.model.", "language_model."),
    *("model.text_model.", "model.", "transformer.", "backbone."),
)
_HEAD = "lm_head.weight"
_HEADS = (_HEAD, f"language_model.{_HEAD}")
_BESIDE_THE_MODEL = ("mtp.", "pre_projection.", "post_projection.")


class Safetensors(Source):
    """A checkpoint's folder, in any of the layouts that are published or that transformers writes."""

    def __init__(self, folder: Path, config: Mapping[str, Any] = {}) -> None:
        self._shards = weight_files(folder)
        if not self._shards:
            raise UnsupportedError("it has no model.safetensors or model.safetensors.index.json")
        self._quantisation = Quantisation(folder, config)
        is_mxfp4 = config.get("model_type") == "gpt_oss" and self._quantisation.values.get("quant_method") == "mxfp4"
        if self._quantisation.obstacle and not is_mxfp4:
            raise UnsupportedError(self._quantisation.obstacle)
        self.name, self.files = str(folder), [*self._shards, *self._quantisation.files]
        self._may_be_transposed = str(config.get("model_type")).startswith("qwen3_vl_moe")
        self._found: set[str] = set()
        """The stored tensors that `find` has given."""

    def stored_name(self, name: str) -> str:
        if name == _HEAD:
            return next((head for head in _HEADS if head in self._stored), _HEAD)
        return name if name.startswith(_BESIDE_THE_MODEL) else self._prefix + name

    def find(self, name: str) -> Tensor | None:
        name = self.stored_name(name)
        spellings = [name, *(name.replace(ours, theirs) for ours, theirs in FORMER_NAMES if name.endswith(ours))]
        for spelling in spellings:
            if spelling in self._stored:
                tensor = self._floats(spelling)
                return transposed(tensor) if self._is_transposed(spelling) else tensor
        return self._mxfp4(name) or self._stacked(name)

    def refuse_unread(self, model: Model | Encoder) -> None:
        for name in wanted_tensors(model):
            self.find(name)
        roles = ("k_proj", "v_proj", "k_norm", "v_norm")
        unused = tuple(f"{self._prefix}{module}.{role}." for module in borrowing_layers(model) for role in roles)
        refuse_unread(self.name, (name for name in self._stored.keys() - self._found if not name.startswith(unused)))

    @cached_property
    def _stored(self) -> dict[str, TensorInfo]:
        return {name: entry for path in self._shards for name, entry in read_header(path).items()}

    @cached_property
    def _prefix(self) -> str:
        """What comes before the text model's layers. A checkpoint of the bare model has nothing there."""
        for prefix in _PREFIXES:
            if any(name.startswith((f"{prefix}layers.", f"{prefix}h.")) for name in self._stored):
                return prefix
        return ""

    def _floats(self, name: str) -> Tensor:
        scale = scale_of(name, self._stored)
        self._found.update([name, scale.name] if scale else [name])
        return self._quantisation.tensor(name, self._stored)

    def _is_transposed(self, name: str) -> bool:
        """Qwen3-VL publishes its experts as [inputs, outputs], and transformers saves them the other way round.

        One of the two stacks may be square, but their shapes together tell.
        """
        module = name.rpartition(".")[0]
        up, down = (self._stored.get(f"{module}.{role}") for role in ("gate_up_proj", "down_proj"))
        if not self._may_be_transposed or up is None or down is None or len(down.shape) != 3:
            return False
        experts, inner, width = down.shape
        return name in (up.name, down.name) and up.shape == (experts, width, 2 * inner)

    def _mxfp4(self, name: str) -> Tensor | None:
        blocks, scales = self._stored.get(f"{name}_blocks"), self._stored.get(f"{name}_scales")
        if blocks is None or scales is None:
            return None
        for info in blocks, scales:
            check_type(info, ["U8"])
        if len(blocks.shape) != 4 or blocks.shape != (*scales.shape, 16):
            raise InputError(f"{blocks.origin} is {list(blocks.shape)}, which is not 16 bytes for each of its scales")
        self._found.update([blocks.name, scales.name])
        return transposed(mxfp4(blocks, scales))

    def _stacked(self, name: str) -> Tensor | None:
        """Many checkpoints have tensors for each expert, and a gate's apart from its up projection's."""
        module, _, role = name.rpartition(".")
        roles: tuple[str, ...] = ("gate_proj", "up_proj") if role == "gate_up_proj" else (role,)
        if f"{module}.0.w1.weight" in self._stored:
            roles = tuple(EXPERT_ROLES.get(role, role) for role in roles)
        matrices, experts = [], 0
        while all(f"{module}.{experts}.{role}.weight" in self._stored for role in roles):
            matrices += [self._floats(f"{module}.{experts}.{role}.weight") for role in roles]
            experts += 1
        return stacked(matrices, experts) if experts else None

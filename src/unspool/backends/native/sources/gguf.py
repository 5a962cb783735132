"""Read a GGUF file's tensors as transformers names and arranges them."""

import math
import re
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from unspool.backends.native.model import Encoder, Model, PredictionHead
from unspool.backends.native.sources import Source, Wanted, borrowing_layers, wanted_tensors
from unspool.backends.native.sources.views import gathered, held, transposed
from unspool.backends.native.sources.widening import WIDENINGS
from unspool.checkpoint.gguf_file import GgufFile
from unspool.checkpoint.tensors import Blocks, Bytes, Floats, Tensor, TensorInfo
from unspool.errors import InputError

_FLOATS = ("F32", "F16", "BF16")
_PREFIXES = ("model.", "transformer.", "backbone.", "")
_BLOCK = re.compile(r"(?:layers|h|blk)\.(\d+)\.")
# The `gguf` package's table lacks these endings, because llama.cpp's converter renames them before it looks them up.
_RENAMED = {
    "dt_bias": "ssm_dt.bias",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.up_proj": "ffn_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "router.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "e_score_correction_bias": "exp_probs_b.bias",
    "expert_bias": "exp_probs_b.bias",
    "self_attn.sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "shared_mlp.input_linear.weight": "ffn_gate_up_shexp.weight",
    "shared_mlp.output_linear.weight": "ffn_down_shexp.weight",
}
# A prediction head is filed as one more block, with these beside its layer's tensors.
_NEXTN = {
    "mtp.fc.weight": "nextn.eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "mtp.norm.weight": "nextn.shared_head_norm.weight",
}
# Matrices that the converter may join, row after row.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
# Settings, which were read with the metadata; GPT-2's causal masks; and scales for activations.
_NOT_WEIGHTS = re.compile(r"rope_\w+\.weight|blk\.\d+\.attn\.\w*bias|.+\.input_scale")


class GgufSource(Source):
    """`restore` undoes what the converter did to the order of a family's tensors."""

    def __init__(self, file: GgufFile, model: Model, restore: Callable[[str, Tensor], Tensor]) -> None:
        self.name, self.files = str(file.path), file.paths
        self._file, self._model, self._restore = file, model, restore

    def stored_name(self, name: str) -> str:
        return self._names.get(name, name)

    def refuse_unread(self, model: Model | Encoder) -> None:
        used = {holder for holders in self._pieces.values() for holder in holders}
        borrowers = [module.split(".")[1] for module in borrowing_layers(model)]
        unused = tuple(f"blk.{block}.attn_{role}." for block in borrowers for role in ("k", "v", "k_norm"))
        has_drafter = any(key.endswith(".nextn_predict_layers") for key in self._file.metadata)
        for name in self._file.tensors:
            is_drafter = (block := _BLOCK.match(name)) and int(block[1]) >= self._depth and has_drafter
            if not (name in used or is_drafter or name.startswith(unused) or _NOT_WEIGHTS.fullmatch(name)):
                raise InputError(
                    f"{self.name} has the tensor {name}, which the native back end does not implement for this "
                    "architecture; run the original model with backend='torch'"
                )

    def for_head(self, head: PredictionHead) -> Source:
        return _HeadSource(self, head)

    def find(self, name: str) -> Tensor | None:
        if name not in self._pieces:
            return None
        wanted = self._wanted[name]
        tensor = self._restore(name, self._assemble(name))
        if not wanted.is_vector:
            return transposed(tensor) if wanted.transposed else tensor
        values = tensor.read_all().reshape(wanted.shape)
        if name.endswith("A_log"):  # The file has -exp(A_log).
            with np.errstate(all="ignore"):
                values = np.log(-values)
        return held(tensor.origin, values - np.float32(wanted.offset))  # The file's gains include their offset.

    @cached_property
    def _wanted(self) -> dict[str, Wanted]:
        return wanted_tensors(self._model)

    @cached_property
    def _names(self) -> dict[str, str]:
        """What GGUF calls each tensor of the model."""
        return self._translate(self._wanted, self._depth)

    def _translate(self, wanted: Iterable[str], depth: int) -> dict[str, str]:
        import gguf

        architectures = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
        if (architecture := self._file.metadata["general.architecture"]) not in architectures:
            raise InputError(f"the gguf package does not know {architecture!r}, which {self.name} has; upgrade it")
        table = gguf.get_tensor_name_map(architectures[architecture], depth)
        names = {"lm_head.weight": "output.weight"}
        for name in set(wanted) - names.keys():
            block = _BLOCK.match(name)
            spellings = [f"blk.{block[1]}.{new}" for old, new in _RENAMED.items() if block and name.endswith(f".{old}")]
            spellings += filter(None, (table.get_name(prefix + name, (".weight", ".bias")) for prefix in _PREFIXES))
            names[name] = spellings[0] if spellings else name
        return names

    @cached_property
    def _depth(self) -> int:
        return 1 + max(int(block[1]) for name in self._wanted if (block := _BLOCK.match(name)))

    @cached_property
    def _pieces(self) -> dict[str, list[str]]:
        """The file's tensors that hold each of the model's."""
        found = {name: self._holders(self._names[name]) for name in self._wanted}
        return {name: holders for name, holders in found.items() if holders}

    def _holders(self, stored: str) -> list[str]:
        """Where a tensor is stored: under its own name, split in two, or joined with others."""
        choices = []
        for name in (stored, stored.replace("_shexp", "")):  # With no others beside it, a shared expert is an MLP.
            choices += [[name], [name.replace("gate_up", half) for half in ("gate", "up")]]
        choices.append([stored.replace(".ssm_in.", f".{half}.") for half in ("attn_qkv", "attn_gate")])
        for whole, members in _FUSED.items():
            choices += [[stored.replace(f".{member}.", f".{whole}.")] for member in members]
        return next((names for names in choices if all(name in self._file.tensors for name in names)), [])

    def _assemble(self, name: str) -> Tensor:
        wanted, holders = self._wanted[name], self._pieces[name]
        *stack, rows, columns = wanted.matrix_shape
        if len(holders) == 2:
            last = self._file.tensors[holders[1]].shape[0] if ".attn_gate." in holders[1] else rows // 2
            heights = rows - last, last
            halves = [self._stored(holder, (*stack, n, columns)) for holder, n in zip(holders, heights, strict=True)]
            return gathered(halves, np.arange(rows))
        members = _members(holders[0]) if holders[0] != self._names[name] else []
        if not members:
            return self._stored(holders[0], wanted.matrix_shape)
        by_stored_name = {self._names[other]: self._wanted[other] for other in self._wanted}
        sizes = [by_stored_name[member].matrix_shape[0] if member in by_stored_name else 0 for member in members]
        first = sum(sizes[: members.index(self._names[name])])
        return gathered([self._stored(holders[0], (sum(sizes), columns))], np.arange(first, first + rows))

    def _stored(self, name: str, shape: tuple[int, ...]) -> Tensor:
        entry = self._file.tensors[name]
        is_same = [size for size in entry.shape if size > 1] == [size for size in shape if size > 1]
        is_flattened = shape[-1] == 1 and math.prod(entry.shape) == math.prod(shape)
        if not (is_same or is_flattened):
            raise InputError(f"{entry.origin} is {list(entry.shape)}, but the file's metadata implies {list(shape)}")
        if shape[-1] == entry.shape[-1]:
            return open_tensor(entry._replace(shape=shape))
        return held(entry.origin, open_tensor(entry).read_all().reshape(shape))


class _HeadSource(GgufSource):
    """The tensors of a prediction head, which the file has as one more block after the model's last."""

    def __init__(self, model: GgufSource, head: PredictionHead) -> None:
        super().__init__(model._file, head, model._restore)
        self._wanted, self._block = wanted_tensors(head.own_tensors()), model._depth

    @cached_property
    def _names(self) -> dict[str, str]:
        in_block = {name: name.replace("mtp.layers.0.", f"layers.{self._block}.") for name in self._wanted}
        stored = self._translate(in_block.values(), self._block + 1)
        names = {name: stored[renamed] for name, renamed in in_block.items()}
        return names | {name: f"blk.{self._block}.{ending}" for name, ending in _NEXTN.items()}


def _members(whole: str) -> list[str]:
    """The names of the matrices that were joined into this one."""
    block, kind, suffix = whole.rsplit(".", 2)
    return [f"{block}.{member}.{suffix}" for member in _FUSED.get(kind, ())]


def open_tensor(entry: TensorInfo) -> Tensor:
    row_bytes = entry.size // math.prod(entry.shape[:-1])

    def read_bytes(start: int, stop: int) -> Bytes:
        return entry.read_bytes(start * row_bytes, stop * row_bytes).reshape(stop - start, -1)

    @np.errstate(all="ignore")  # A NaN in the weights is reported where it reaches the logits.
    def read(start: int, stop: int) -> Floats:
        import gguf

        try:
            return gguf.dequantize(read_bytes(start, stop), gguf.GGMLQuantizationType[entry.type])
        except NotImplementedError:
            raise InputError(
                f"{entry.origin} has the tensor type {entry.type}, which cannot be read; "
                "choose another quantisation, such as Q4_K_M or Q8_0"
            ) from None

    blocks = None if entry.type in _FLOATS else Blocks(entry.type, read_bytes)
    if entry.type in WIDENINGS:
        wider_type, widen = WIDENINGS[entry.type]
        blocks = Blocks(wider_type, lambda start, stop: widen(read_bytes(start, stop)))
    return Tensor(entry.origin, entry.shape, read, entry.type in ("BF16", "MXFP4"), blocks)

"""The attention function that transformers calls for a packed step: each run of tokens attends to its own buffer."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers.masking_utils import causal_mask_function

from unspool.backends.torch.store import Buffer, Layout, Slot
from unspool.errors import UnspoolError

NAME = "unspool"
_HARMLESS_TENSORS = {"position_ids", "cache_position"}


class PackedRun(NamedTuple):
    buffer: Buffer
    start: int
    size: int
    spans: Sequence[tuple[int, int]] = ()
    """As in a feed."""


@dataclass
class Step:
    runs: list[PackedRun]
    table: Tensor | None = None
    """The same runs as the fused kernels read them, with the `layout` of their buffers."""
    layout: Layout = field(default_factory=list)
    layer: int = 0
    """Attention calls are counted, since a model may call one layer twice."""
    sizes: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.sizes = [run.size for run in self.runs]


current_step: ContextVar[Step] = ContextVar("current_step")


class NoCache:
    """Stands in for the model's cache. A model that wants more of it than `update` fails, and is not packed."""

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value

    def get_seq_length(self, *_: Any, **__: Any) -> object:
        return object()  # The sequences have no common length, so any use of this must fail.

    def get_query_offset(self, *_: Any, **__: Any) -> int:
        return 0

    def get_mask_sizes(self, query_length: int, *_: Any, **__: Any) -> tuple[int, int]:
        return query_length, 0


class _Visible(NamedTuple):
    first: int
    mask: Tensor | None
    is_causal: bool


def _reads_the_step(rule: Any) -> bool:
    """Whether a mask's rule indexes a tensor [batch, tokens]. Our positions would overrun it, which kills CUDA."""
    if isinstance(rule, Tensor):
        return rule.ndim > 1
    if isinstance(rule, tuple | list):
        return any(map(_reads_the_step, rule))
    return any(_reads_the_step(cell.cell_contents) for cell in getattr(rule, "__closure__", None) or ())


class MaskRule:
    """Stands in for a mask: the model's own rule for which positions see which, to be applied to each run."""

    def __init__(
        self,
        mask_function: Callable[..., Tensor],
        device: torch.device,
        local_size: int | None = None,
        use_vmap: bool = False,
        **_: Any,
    ) -> None:
        if use_vmap or _reads_the_step(mask_function):
            raise UnspoolError("a custom attention mask cannot be packed")
        self._rule = mask_function
        self._device = device
        self._local_size = local_size
        self._visible: list[_Visible] | None = None
        self._first_visible: Tensor | None = None

    def visible(self, runs: list[PackedRun]) -> list[_Visible]:
        if self._visible is None:
            self._visible = [self._for_run(run) for run in runs]
        return self._visible

    def first_visible(self, positions: Tensor) -> Tensor | None:
        """Where each token's window or chunk begins; None if all see back to position 0."""
        if self._rule is not causal_mask_function and self._first_visible is None:
            if not self._local_size:
                raise UnspoolError("the fused kernels know only causal masks, windows and chunks")
            window_start = (positions - self._local_size + 1).clamp(min=0)
            chunk_start = positions - positions % self._local_size
            zero = positions.new_zeros(1)
            self._first_visible = window_start.where(self._rule(zero, zero, positions, window_start), chunk_start)
        return self._first_visible

    def _for_run(self, run: PackedRun) -> _Visible:
        if self._rule is causal_mask_function and (run.size == 1 or run.start == 0) and not run.spans:
            return _Visible(0, None, run.size > 1)
        first = max(run.start - self._local_size + 1, 0) if self._local_size else 0
        positions = torch.arange(first, run.start + run.size, device=self._device)
        zero = positions.new_zeros((1, 1))
        queries, keys = positions[-run.size :, None], positions[None]
        mask = self._rule(zero, zero, queries, keys)
        for start, end in run.spans:
            mask = mask | ((run.start + start <= queries) & (queries < keys) & (keys < run.start + end))
        return _Visible(first, mask, False)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Take [1, heads, tokens, width] each, and return [1, tokens, heads, width]."""
    unknown = [name for name, item in others.items() if isinstance(item, Tensor) and name not in _HARMLESS_TENSORS]
    if unknown or not isinstance(attention_mask, MaskRule):
        raise UnspoolError(f"{type(module).__name__} cannot be packed: it needs {unknown or 'a mask of its own'}")
    step = current_step.get()
    layer = step.layer
    step.layer += 1
    if step.table is not None:
        from unspool.backends.torch import kernels

        # The kernels write through bare addresses, so nothing else would catch this.
        if (Slot.of(key), Slot.of(value)) != step.layout[layer] or query.shape[2] != len(step.table):
            raise UnspoolError(f"the keys of {type(module).__name__} no longer fit its cache")
        first = attention_mask.first_visible(step.table[:, 1])
        return kernels.attend(query, key, value, step.table, layer, first, scaling, softcap, s_aux), None
    heads, key_heads = query.shape[1], key.shape[1]
    pieces = [
        (whole,) if len(step.runs) == 1 else whole.split_with_sizes(step.sizes, 2) for whole in (query, key, value)
    ]
    outputs = []
    for run, visible, queries, keys, values in zip(step.runs, attention_mask.visible(step.runs), *pieces, strict=True):
        keys, values = run.buffer.write(layer, run.start, keys, values, visible.first)
        if softcap is not None or s_aux is not None:
            output = _attend_in_full(queries, keys, values, visible, scaling, softcap, s_aux).transpose(1, 2)
        elif run.size == 1:
            # Query heads that share keys go in as rows, so that the keys are read once.
            grouped = queries.reshape(1, key_heads, heads // key_heads, -1)
            output = scaled_dot_product_attention(grouped, keys, values, visible.mask, scale=scaling)
            output = output.reshape(1, 1, heads, -1)
        elif visible.mask is not None and query.is_cuda:
            # No fused kernel takes both a mask and fewer key heads, so each key head becomes an item of a batch.
            grouped = queries[0].unflatten(0, (key_heads, -1))
            keys, values = (each.transpose(0, 1).expand(-1, heads // key_heads, -1, -1) for each in (keys, values))
            output = scaled_dot_product_attention(grouped, keys, values, visible.mask, scale=scaling)
            output = output.permute(2, 0, 1, 3).reshape(1, run.size, heads, -1)
        else:
            output = scaled_dot_product_attention(
                queries, keys, values, visible.mask, 0.0, visible.is_causal, scale=scaling, enable_gqa=heads > key_heads
            ).transpose(1, 2)
        outputs.append(output)
    return outputs[0].contiguous() if len(outputs) == 1 else torch.cat(outputs, 1), None


def _attend_in_full(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: _Visible,
    scaling: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attention with its scores written out, for what the fused kernel cannot do."""
    _, heads, size, width = queries.shape
    key_heads, length = keys.shape[1:3]
    scores = (queries.reshape(1, key_heads, -1, width) @ keys.transpose(2, 3)).view(1, heads, size, length).float()
    scores *= width**-0.5 if scaling is None else scaling
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    mask = scores.new_ones((size, length), dtype=torch.bool).tril() if visible.is_causal else visible.mask
    if mask is not None:
        scores.masked_fill_(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, heads, 1, 1).expand(1, heads, size, 1)], 3)
    weights = scores.softmax(3)[..., :length].to(values.dtype)
    return (weights.reshape(1, key_heads, -1, length) @ values).view(1, heads, size, -1)


transformers.AttentionInterface.register(NAME, attend)
transformers.AttentionMaskInterface.register(NAME, MaskRule)

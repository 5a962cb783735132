"""The attention function that transformers calls for a packed step: each run of tokens attends to its own buffer."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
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
    end: int
    spans: Sequence[tuple[int, int]] = ()
    """As in a feed."""

    @property
    def size(self) -> int:
        return self.end - self.start


@dataclass
class Step:
    """One call of the model. A step with neither runs nor a table only records the layout."""

    layout: Layout
    runs: Sequence[PackedRun] = ()
    table: Tensor | None = None
    """The runs as the fused kernels read them."""
    layer: int = 0
    """Attention calls are counted, since a model may call one layer twice."""

    def __post_init__(self) -> None:
        # Slicing all layers at once is much cheaper than slicing in each attention call.
        self.sizes = [run.size for run in self.runs]
        self.new = [run.buffer.layers(run.start, run.end) for run in self.runs]
        self.stored = [run.buffer.layers(0, run.end) for run in self.runs]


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

    def visible(self, runs: Sequence[PackedRun]) -> list[_Visible]:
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
        positions = torch.arange(first, run.end, device=self._device)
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
    layer, slots = step.layer, (Slot.of(key), Slot.of(value))
    step.layer += 1
    _, heads, tokens, _ = query.shape
    if step.table is None and not step.runs:
        step.layout.append(slots)
        return value.new_zeros((1, tokens, heads, value.shape[3])), None
    # The kernels write through bare addresses, so nothing else would catch this.
    if slots != step.layout[layer] or (step.table is not None and tokens != len(step.table)):
        raise UnspoolError(f"the keys of {type(module).__name__} no longer fit its cache")
    if step.table is not None:
        from unspool.backends.torch import kernels

        first = attention_mask.first_visible(step.table[:, 1])
        return kernels.attend(query, key, value, step.table, layer, first, scaling, softcap, s_aux), None

    grouped = torch.unflatten(query[0].transpose(0, 1), 1, (key.shape[1], -1))
    pieces = grouped.split_with_sizes(step.sizes), *(each.split_with_sizes(step.sizes, 2) for each in (key, value))
    runs = zip(step.new, step.stored, attention_mask.visible(step.runs), *pieces, strict=True)
    outputs = []
    for new, stored, visible, queries, new_keys, new_values in runs:
        new[layer][0].copy_(new_keys)
        new[layer][1].copy_(new_values)
        keys, values = stored[layer]
        if visible.first:
            keys, values = keys[:, :, visible.first :], values[:, :, visible.first :]
        if softcap is None and s_aux is None:
            outputs.append(_attend_run(queries, keys, values, visible, scaling))
        else:
            outputs.append(_attend_in_full(queries, keys, values, visible, scaling, softcap, s_aux))
    return torch.cat(outputs).reshape(1, tokens, heads, -1), None


def _attend_run(queries: Tensor, keys: Tensor, values: Tensor, visible: _Visible, scaling: float | None) -> Tensor:
    """The queries and the result are [tokens, key heads, group, width]. A group's heads share their keys."""
    size, key_heads, group, _ = queries.shape
    if size == 1:
        # The heads of a group go in as rows, so that their keys are read once.
        return scaled_dot_product_attention(queries, keys, values, visible.mask, scale=scaling)
    if visible.mask is not None and queries.is_cuda:
        # No fused kernel takes both a mask and fewer key heads, so each key head becomes an item of a batch.
        keys, values = (each.transpose(0, 1).expand(-1, group, -1, -1) for each in (keys, values))
        output = scaled_dot_product_attention(queries.permute(1, 2, 0, 3), keys, values, visible.mask, scale=scaling)
        return output.permute(2, 0, 1, 3)
    by_head = queries.flatten(1, 2).transpose(0, 1)[None]
    output = scaled_dot_product_attention(
        by_head, keys, values, visible.mask, is_causal=visible.is_causal, scale=scaling, enable_gqa=group > 1
    )
    return output[0].transpose(0, 1).view(size, key_heads, group, -1)


def _attend_in_full(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: _Visible,
    scaling: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Like `_attend_run`, but with the scores written out, for what torch's attention cannot do."""
    size, key_heads, group, width = queries.shape
    heads, length = key_heads * group, keys.shape[2]
    rows = queries.permute(1, 2, 0, 3).reshape(1, key_heads, -1, width)
    scores = (rows @ keys.transpose(2, 3)).view(1, heads, size, length).float()
    scores *= width**-0.5 if scaling is None else scaling
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    mask = scores.new_ones((size, length), dtype=torch.bool).tril() if visible.is_causal else visible.mask
    if mask is not None:
        scores.masked_fill_(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, heads, 1, 1).expand(1, heads, size, 1)], 3)
    weights = scores.softmax(3)[..., :length].to(values.dtype)
    return (weights.reshape(1, key_heads, -1, length) @ values).view(key_heads, group, size, -1).permute(2, 0, 1, 3)


transformers.AttentionInterface.register(NAME, attend)
transformers.AttentionMaskInterface.register(NAME, MaskRule)

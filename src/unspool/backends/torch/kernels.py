"""Triton kernels that store and attend for all tokens of a packed step at once, each in its own sequence's buffer.

They find the buffers through a table with a row for each token: its id, its position, the capacity of its buffer, and
the addresses of that buffer's keys and values for each layer. A row of zeros is padding, and touches no buffer.
"""

# Triton comes only with torch's CUDA builds, and compiles the kernels' source, where annotations have its own meaning.
# mypy: disable-error-code="import-not-found, import-untyped, no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_BYTES = 16384
"""The size of the keys that one turn of the loop reads. Several tiles must fit in shared memory."""
_SMALLEST_SIDE = 16
"""Of a matrix in `tl.dot`."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    table: Tensor,
    layer: int,
    first_visible: Tensor | None,
    scaling: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Take [1, heads, tokens, width] each, and return [1, tokens, heads, width]."""
    query, key, value = (each.transpose(1, 2).contiguous() for each in (query, key, value))
    _, tokens, key_heads, key_width = key.shape
    heads, value_width = query.shape[2], value.shape[3]
    output = value.new_empty((1, tokens, heads, value_width))
    group = heads // key_heads
    key_span, value_span, group_span = (
        max(triton.next_power_of_2(size), _SMALLEST_SIDE) for size in (key_width, value_width, group)
    )
    tile = max(_TILE_BYTES // (max(key_span, value_span) * key.itemsize), _SMALLEST_SIDE)
    scaling = key_width**-0.5 if scaling is None else float(scaling)
    shared = (table, 3 + 2 * layer, table.stride(0), key_width, value_width, key_span, value_span)
    with torch.cuda.device(query.device):
        # Two launches, since a token reads what the tokens before it in its run have stored.
        _store[tokens, key_heads](key, value, *shared)
        _attend[tokens, key_heads](
            query, output, first_visible, sinks, scaling, *shared, softcap, group, group_span, min(tile, 128)
        )
    return output


@triton.jit
def _head_in_buffer(row, column, like, width: tl.constexpr):
    """The address of position 0 of this program's head."""
    start = tl.multiple_of(tl.load(row + column).to(tl.pointer_type(like.dtype.element_ty)), 16)
    return start + tl.program_id(1) * tl.load(row + 2) * width


@triton.jit
def _store_head(source, row, column, width: tl.constexpr, span: tl.constexpr):
    position, across = tl.load(row + 1), tl.arange(0, span)
    inside = (across < width) & (position < tl.load(row + 2))
    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    target = _head_in_buffer(row, column, source, width) + position * width
    tl.store(target + across, tl.load(source + head * width + across, inside), inside)


@triton.jit(do_not_specialize=["column", "columns"])
def _store(
    key,
    value,
    table,
    column,
    columns,
    key_width: tl.constexpr,
    value_width: tl.constexpr,
    key_span: tl.constexpr,
    value_span: tl.constexpr,
):
    row = table + tl.program_id(0) * columns
    _store_head(key, row, column, key_width, key_span)
    _store_head(value, row, column + 1, value_width, value_span)


@triton.jit
def _load_rows(start, rows, present, width: tl.constexpr, span: tl.constexpr):
    across = tl.arange(0, span)[None, :]
    return tl.load(start + rows[:, None] * width + across, present[:, None] & (across < width), 0.0)


@triton.jit(do_not_specialize=["column", "columns"])
def _attend(
    query,
    output,
    first_visible,
    sinks,
    scaling,
    table,
    column,
    columns,
    key_width: tl.constexpr,
    value_width: tl.constexpr,
    key_span: tl.constexpr,
    value_span: tl.constexpr,
    softcap: tl.constexpr,
    group: tl.constexpr,
    group_span: tl.constexpr,
    tile: tl.constexpr,
):
    """One token and one key head, with all the query heads that share it. The softmax is kept up tile by tile."""
    token, members = tl.program_id(0), tl.arange(0, group_span)
    row, in_group = table + token * columns, members < group
    heads = (token * tl.num_programs(1) + tl.program_id(1)) * group + members
    queries = _load_rows(query, heads, in_group, key_width, key_span)
    keys = _head_in_buffer(row, column, query, key_width)
    values = _head_in_buffer(row, column + 1, output, value_width)
    first = 0 if first_visible is None else tl.load(first_visible + token).to(tl.int32)
    end = tl.minimum(tl.load(row + 1) + 1, tl.load(row + 2)).to(tl.int32)

    # A sink is one more score, with no value. Without one, this start is outweighed by the first real score.
    highest = tl.full([group_span], -1e30, tl.float32)
    if sinks is not None:
        highest = tl.load(sinks + tl.program_id(1) * group + members, in_group, 0.0).to(tl.float32)
    mass = tl.full([group_span], 1.0, tl.float32)
    total = tl.zeros([group_span, value_span], tl.float32)
    for start in range(first, end, tile):
        positions = start + tl.arange(0, tile)
        seen = positions < end
        key_tile = _load_rows(keys, positions, seen, key_width, key_span)
        scores = tl.dot(queries, tl.trans(key_tile), input_precision="ieee") * scaling
        if softcap is not None:
            scores = (2 * tl.sigmoid(2 * scores / softcap) - 1) * softcap  # tanh
        scores = tl.where(seen[None, :], scores, -float("inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        value_tile = _load_rows(values, positions, seen, value_width, value_span)
        total = total * decay[:, None] + tl.dot(weights.to(value_tile.dtype), value_tile, input_precision="ieee")
        mass = mass * decay + tl.sum(weights, 1)
        highest = higher
    across = tl.arange(0, value_span)[None, :]
    inside = in_group[:, None] & (across < value_width)
    tl.store(output + heads[:, None] * value_width + across, total / mass[:, None], inside)

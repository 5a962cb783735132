"""Map each family's tensors onto those of the compiled model, which csrc/weights.h describes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unspool.backends.native.shape import Shape
from unspool.backends.native.tensors import TensorFiles

Floats = NDArray[np.float32]
Reader = Callable[[], Floats]

GROUP = 64
PANEL = 16
_CHUNK_WEIGHTS = 2**22  # Bounds the memory that packing an embedding takes.


class Vector(NamedTuple):
    name: str
    read: Reader


class Matrix(NamedTuple):
    name: str
    chunks: list[Reader]
    """Consecutive rows, [rows, columns]; all chunks but the last are whole panels."""
    bias: Reader | None
    bfloat: bool
    """Whether the checkpoint stores all of it as bfloat16."""


def plan(files: TensorFiles, shape: Shape) -> list[Vector | Matrix]:
    """Check the checkpoint's tensors, and list ours in the order in which a step reads them."""
    return list(_Gpt2(files, shape).parts() if shape.family == "gpt2" else _Llama(files, shape).parts())


def _in_blocks(rows: Floats, size: int, unit: int) -> Floats:
    """Cut the first axis into blocks of `size`, and pad each with zeros to a multiple of `unit`."""
    blocks = rows.reshape(-1, size, *rows.shape[1:])
    if size % unit:
        blocks = np.pad(blocks, [(0, 0), (0, -size % unit)] + [(0, 0)] * (rows.ndim - 1))
    return blocks.reshape(-1, *rows.shape[1:])


class _Family:
    def __init__(self, files: TensorFiles, shape: Shape, prefix: str) -> None:
        self.files = files
        self.shape = shape
        # A checkpoint of the bare model has no prefix.
        self.prefix = prefix if any(name.startswith(prefix) for name in files.stored) else ""

    def norm(self, name: str, source: str, size: int) -> Iterator[Vector]:
        for ours, theirs in [("", ".weight"), (".bias", ".bias")][: 1 + self.shape.layer_norm]:
            self.files.check(self.prefix + source + theirs, size)
            yield Vector(name + ours, partial(self.files.read, self.prefix + source + theirs))

    def table(self, name: str, source: str, rows: int) -> Matrix:
        self.files.check(source, rows, self.shape.width)
        step = max(1, _CHUNK_WEIGHTS // self.shape.width // PANEL) * PANEL
        chunks: list[Reader] = [partial(self.files.read, source, start, start + step) for start in range(0, rows, step)]
        return Matrix(name, chunks, None, self.files.stored[source].dtype == "BF16")

    def ends(self, embedding: str) -> Iterator[Matrix]:
        embedding, head = self.prefix + embedding, "lm_head.weight"
        if self.shape.tied and (embedding not in self.files.stored and head in self.files.stored):
            embedding = head
        if self.shape.tied and (head not in self.files.stored or self._same(embedding, head)):
            head = embedding
        yield self.table("head", head, self.shape.vocab)
        if head != embedding:
            yield self.table("embedding", embedding, self.shape.vocab)

    def _same(self, first: str, second: str) -> bool:
        """Where a config says "tied" but both tensors are stored and differ, transformers uses both."""
        chunks = zip(*(self.table("", name, self.shape.vocab).chunks for name in (first, second)), strict=True)
        return first == second or all(np.array_equal(one(), other()) for one, other in chunks)

    def linear(self, layer: int, role: str, sources: dict[str, int], columns: int) -> Matrix:
        """Join the sources, given with their counts of rows."""
        transposed = self.shape.family == "gpt2"
        biased = role in self.shape.biased
        names = [self.prefix + source for source in sources]
        for name, rows in zip(names, sources.values(), strict=True):
            self.files.check(f"{name}.weight", *((columns, rows) if transposed else (rows, columns)))
            if biased:
                self.files.check(f"{name}.bias", rows)

        def read(suffix: str) -> Floats:
            parts = [self.files.read(name + suffix) for name in names]
            return self._arrange(role, [part.T for part in parts] if transposed else parts)

        bfloat = all(self.files.stored[f"{name}.weight"].dtype == "BF16" for name in names)
        return Matrix(f"{layer}.{role}", [partial(read, ".weight")], partial(read, ".bias") if biased else None, bfloat)

    def _arrange(self, role: str, parts: list[Floats]) -> Floats:
        if role == "qkv":
            return _in_blocks(np.concatenate(parts), self.shape.head_size, PANEL)
        if role == "up":
            rest = parts[0].shape[1:]
            groups = [_in_blocks(part, len(part), GROUP).reshape(-1, GROUP, *rest) for part in parts]
            return np.stack(groups, axis=1).reshape(-1, *rest)
        return parts[0]


class _Llama(_Family):
    def __init__(self, files: TensorFiles, shape: Shape) -> None:
        super().__init__(files, shape, "model.")

    def parts(self) -> Iterator[Vector | Matrix]:
        width, inner, size = self.shape.width, self.shape.inner, self.shape.head_size
        queries, keys = self.shape.heads * size, self.shape.kv_heads * size
        for layer in range(len(self.shape.windows)):
            block = f"layers.{layer}"
            attention, mlp = f"{block}.self_attn", f"{block}.mlp"
            yield from self.norm(f"{layer}.attention_norm", f"{block}.input_layernorm", width)
            sources = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
            yield self.linear(layer, "qkv", sources, width)
            if self.shape.family == "qwen3":
                yield from self.norm(f"{layer}.query_norm", f"{attention}.q_norm", size)
                yield from self.norm(f"{layer}.key_norm", f"{attention}.k_norm", size)
            yield self.linear(layer, "out", {f"{attention}.o_proj": width}, queries)
            yield from self.norm(f"{layer}.feed_norm", f"{block}.post_attention_layernorm", width)
            yield self.linear(layer, "up", {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, width)
            yield self.linear(layer, "down", {f"{mlp}.down_proj": width}, inner)
        yield from self.norm("final_norm", "norm", width)
        yield from self.ends("embed_tokens.weight")


class _Gpt2(_Family):
    def __init__(self, files: TensorFiles, shape: Shape) -> None:
        super().__init__(files, shape, "transformer.")

    def parts(self) -> Iterator[Vector | Matrix]:
        width, inner = self.shape.width, self.shape.inner
        for layer in range(len(self.shape.windows)):
            block = f"h.{layer}"
            yield from self.norm(f"{layer}.attention_norm", f"{block}.ln_1", width)
            yield self.linear(layer, "qkv", {f"{block}.attn.c_attn": 3 * width}, width)
            yield self.linear(layer, "out", {f"{block}.attn.c_proj": width}, width)
            yield from self.norm(f"{layer}.feed_norm", f"{block}.ln_2", width)
            yield self.linear(layer, "up", {f"{block}.mlp.c_fc": inner}, width)
            yield self.linear(layer, "down", {f"{block}.mlp.c_proj": width}, inner)
        yield from self.norm("final_norm", "ln_f", width)
        yield from self.ends("wte.weight")
        yield self.table("positions", f"{self.prefix}wpe.weight", self.shape.context)

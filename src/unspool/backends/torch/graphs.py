"""Record a packed step as CUDA graphs, since Python takes longer to launch its kernels than they take to run."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unspool.backends.torch.view import View, has_owners_hooks
from unspool.errors import UnspoolError

_SIZES = (1, 4, 16, 32, 64, 128, 256, 512)
"""A step is padded to one of these counts of tokens. That costs little while reading the weights takes the time."""


def is_plain(model: Any) -> bool:
    """Whether it runs none of its owner's Python, which a replay would skip."""
    modules = list(model.modules())
    return not has_owners_hooks(modules) and all(
        type(module).__module__.partition(".")[0] in ("torch", "transformers") and not _is_patched(module)
        for module in modules
    )


def _is_patched(module: torch.nn.Module) -> bool:
    return not getattr(module.forward, "__module__", "").startswith(("torch.", "transformers.", "unspool."))


class Graphs:
    def __init__(self, view: View, call: Callable[[Tensor, int], Tensor], columns: int) -> None:
        """`call` takes the table of `kernels`, [tokens, columns], and how many trailing rows of logits to return."""
        self._weights = [*view.model.parameters(), *view.model.buffers()]
        self._addresses = [weight.data_ptr() for weight in self._weights]
        self._table = torch.zeros((_SIZES[-1], columns), dtype=torch.int64, device=view.device)
        self._recorded: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        with torch.cuda.device(view.device):
            for size in _SIZES:
                _warm_up(call, self._table[:size])
            stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()  # type: ignore[no-untyped-call]
            # cuBLAS keeps scratch memory for each stream. Ours must lie in the graphs' pool, as torch.compile frees it.
            torch._C._cuda_clearCublasWorkspaces()
            try:
                with torch.cuda.stream(stream):
                    for size in reversed(_SIZES):  # The smaller ones fit in the memory of the largest.
                        self._recorded[size] = _record(call, self._table[:size], pool)
            finally:
                torch._C._cuda_clearCublasWorkspaces()
            stream.synchronize()

    def can_replay(self, tokens: int) -> bool:
        """The owner may add a global hook, or move the weights, in the middle of a request."""
        if tokens > _SIZES[-1] or torch.nn.modules.module._has_any_global_hook():  # type: ignore[no-untyped-call]
            return False
        return self._addresses == [weight.data_ptr() for weight in self._weights]

    def replay(self, table: NDArray[np.int64], keep: int | Tensor) -> Tensor:
        """New float32 logits for the last `keep` tokens, or for those at its indices."""
        tokens = len(table)
        size = next(size for size in _SIZES if size >= tokens)
        padded = np.zeros((size, table.shape[1]), np.int64)
        padded[:tokens] = table
        self._table[:size].copy_(torch.from_numpy(padded))
        graph, logits = self._recorded[size]
        graph.replay()
        kept = logits[tokens - keep : tokens] if isinstance(keep, int) else logits[keep]
        return kept.to(torch.float32, copy=True)


def _warm_up(call: Callable[[Tensor, int], Tensor], table: Tensor) -> None:
    """Compile the kernels, and refuse a model that waits for the GPU: a failed recording harms torch's generator."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode(before or "warn")
        try:
            call(table, len(table))
        finally:
            torch.cuda.set_sync_debug_mode(before)
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        raise UnspoolError("the model waits for the GPU in the middle of a step")


def _record(call: Callable[[Tensor, int], Tensor], table: Tensor, pool: Any) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    # This makes tensors that all graphs of the process share. The owner could not update those of inference mode.
    with torch.inference_mode(False):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        return graph, call(table, len(table))
    finally:
        graph.capture_end()

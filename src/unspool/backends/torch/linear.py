"""Send large float32 linear layers to oneDNN on AMD processors, where torch's default, MKL, is much slower."""

import functools
import platform
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_SMALLEST_WEIGHT = 2**17
"""Below this, oneDNN's cost for a call outweighs its gain."""


@functools.cache
def _is_faster() -> bool:
    if not torch.backends.mkl.is_available() or not hasattr(torch.ops.mkldnn, "_linear_pointwise"):  # type: ignore[no-untyped-call]
        return False
    try:
        return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return "AuthenticAMD" in platform.processor()


def use_onednn(copy: nn.Module) -> None:
    """Change a structural copy. The weights are read where they lie."""
    if not torch.backends.mkldnn.enabled or not _is_faster():
        return
    for module in copy.modules():
        if type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module):
            weight = module.weight
            if type(weight) is nn.Parameter and weight.numel() >= _SMALLEST_WEIGHT:
                module.forward = MethodType(_forward, module)


def _forward(module: Any, inputs: Tensor) -> Any:
    weight = module.weight
    if not (inputs.dtype == weight.dtype == torch.float32 and weight.is_cpu and inputs.is_cpu and inputs.numel()):
        return type(module).forward(module, inputs)
    weight = weight.t() if type(module) is Conv1D else weight
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, module.bias, "none", [], "")

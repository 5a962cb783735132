"""Any transformers model as a back end. It drives `forward()` and never calls `generate()`."""

from unspool.backends.torch.loading import load

__all__ = ["load"]

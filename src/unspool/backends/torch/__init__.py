"""Any transformers model as a back end. It drives `forward()` and never calls `generate()`."""

from unspool.backends.torch.loading import load
from unspool.backends.torch.processor import Processor

__all__ = ["Processor", "load"]

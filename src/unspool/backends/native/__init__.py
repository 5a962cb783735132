"""The native CPU back end: the families in `families/`, on our own kernels."""

from unspool.backends.native.loading import load, unsupported

__all__ = ["load", "unsupported"]

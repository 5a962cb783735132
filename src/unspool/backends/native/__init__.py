"""The native CPU back end: Llama, Mistral, Qwen2, Qwen3 and GPT-2 on our own kernels."""

from unspool.backends.native.backend import load, unsupported

__all__ = ["load", "unsupported"]

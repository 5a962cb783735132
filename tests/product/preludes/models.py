"""The reader has a GGUF file."""

from tests.support.gguf_files import tiny_model


def prepare():
    tiny_model("model-Q4_K_M.gguf")
    return {}

"""ik_llama.cpp, driven as llama.cpp is. IK_LLAMA_CPP names a checkout, built for this machine in `build`."""

import ctypes
import functools
import os
import subprocess
import tempfile
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int8, c_int32, c_void_p
from pathlib import Path

from benchmarks.peers.gguf_types import ik_folder, quantised
from benchmarks.peers.llama_cpp_runner import BATCH, LlamaCpp


class _Batch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        ("embd", c_void_p),
        ("pos", POINTER(c_int32)),
        ("n_seq_id", POINTER(c_int32)),
        ("seq_id", POINTER(POINTER(c_int32))),
        ("logits", POINTER(c_int8)),
        ("unused", c_int32 * 3),
    )


_CACHES = {
    "repacked, F16 cache": (b"F16", b"F16"),
    "repacked, Q8_0 cache": (b"Q8_0", b"Q8_0"),
    "repacked, Q8_KV keys": (b"Q8_KV", b"Q8_0"),
}
"""The types of keys and of values. Q8_KV has one scale for a head, where Q8_0 has one for each 32 values."""

_SIGNATURES = {
    "open_model": (c_void_p, c_char_p, c_bool),
    "open_context": (c_void_p, c_void_p, *[c_int32] * 5, c_char_p, c_char_p),
    "llama_free": (None, c_void_p),
    "llama_n_vocab": (c_int32, c_void_p),
    "llama_batch_init": (_Batch, c_int32, c_int32, c_int32),
    "llama_decode": (c_int32, c_void_p, _Batch),
    "llama_get_logits_ith": (POINTER(c_float), c_void_p, c_int32),
    "llama_kv_cache_clear": (None, c_void_p),
    "llama_kv_cache_seq_rm": (c_bool, c_void_p, c_int32, c_int32, c_int32),
}


@functools.cache
def _library() -> ctypes.CDLL:
    folder = ik_folder()
    includes = [f"-I{folder / name}" for name in ("include", "ggml/include")]
    linking = [folder / "build/src/libllama.so", f"-Wl,-rpath,{folder / 'build/src'}"]
    with tempfile.TemporaryDirectory() as scratch:
        shim, source = Path(scratch, "ik.so"), Path(__file__).with_name("ik.cpp")
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, "-shared", "-fPIC", *includes, source, *linking, "-o", shim], check=True)
        library = ctypes.CDLL(str(shim))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@functools.cache
def _model(path: Path, repack: bool) -> int:
    if not (model := _library().open_model(os.fsencode(path), repack)):
        raise RuntimeError(f"ik_llama.cpp cannot load {path}")
    return model


class IkLlamaCpp(LlamaCpp):
    package = "ik_llama.cpp"
    settings = ("flash attention, repacked", "flash attention")
    prompt_settings = ()
    chat_settings = ("flash attention, repacked, lookup",)
    depth_settings = tuple(_CACHES)

    @classmethod
    def version(cls):
        return subprocess.check_output(["git", "-C", ik_folder(), "rev-parse", "--short", "HEAD"], text=True).strip()

    @classmethod
    def convert(cls, checkpoint, precision):
        return quantised(checkpoint, precision)

    def _open_model(self, path):
        self.api = _library()
        self.model = _model(path, "repacked" in self.setting)
        self.vocab_size = self.api.llama_n_vocab(self.model)

    def _new_context(self, streams, length):
        keys, values = _CACHES.get(self.setting, (b"F16", b"F16"))
        return self.api.open_context(self.model, streams, length, BATCH, self.piece, self.threads, keys, values)

    def _clear(self):
        self.api.llama_kv_cache_clear(self.context)

    def _trim(self, length):
        self.api.llama_kv_cache_seq_rm(self.context, 0, length, -1)

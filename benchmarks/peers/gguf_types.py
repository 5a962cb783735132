"""The GGUF files that the peers run.

Types under 8 bits get an importance matrix, from the text that IMATRIX_TEXT names. ik_llama.cpp's tools make those
files and the types that only it has; llama.cpp runs the same files.
"""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

from benchmarks.peers.runner import UnsupportedError, cached
from unspool.checkpoint import Checkpoint

_IMATRIX_CHUNKS = 12


def ik_folder() -> Path:
    if not (folder := os.environ.get("IK_LLAMA_CPP")):
        raise UnsupportedError("set IK_LLAMA_CPP to a checkout of ik_llama.cpp that has been built")
    return Path(folder).resolve()


def quantised(checkpoint: Checkpoint, precision: str) -> Path:
    half = cached(checkpoint, "F16.gguf", lambda path: _write_half(checkpoint, path))
    if precision in ("F16", "Q8_0"):
        return cached(checkpoint, f"{precision}.gguf", lambda path: _plain(half, path))
    if precision == "Q8_K_R8":
        return cached(checkpoint, f"{precision}.gguf", lambda path: _tool("quantize", half, path, precision))
    matrix = cached(checkpoint, "imatrix.dat", lambda path: _importance(quantised(checkpoint, "Q8_0"), path))
    name = f"{precision}-imatrix.gguf"
    return cached(checkpoint, name, lambda path: _tool("quantize", "--imatrix", matrix, half, path, precision))


def _write_half(checkpoint: Checkpoint, path: Path) -> None:
    from benchmarks.peers.gguf_file import write_gguf

    write_gguf(checkpoint, path)


def _plain(source: Path, target: Path) -> None:
    from benchmarks.peers.llama_cpp_runner import library

    params = library().llama_model_quantize_default_params()
    params.ftype = library().LLAMA_FTYPE_MOSTLY_Q8_0
    if library().llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params)):
        raise RuntimeError(f"llama.cpp cannot quantise {source}")


def _importance(model: Path, target: Path) -> None:
    if not (text := os.environ.get("IMATRIX_TEXT")):
        raise UnsupportedError("set IMATRIX_TEXT to a text for the importance matrix, other than the one for KL")
    # The head is a tied embedding in small models, and gets no statistics unless it is asked for.
    flags = ["--chunks", _IMATRIX_CHUNKS, "--no-ppl", "--process-output"]
    _tool("imatrix", "-m", model, "-f", Path(text).resolve(), "-o", target, *flags)


def _tool(name: str, *arguments: object) -> None:
    command = [ik_folder() / "build" / "bin" / f"llama-{name}", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as scratch:  # It leaves a log where it runs.
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"llama-{name} failed: {done.stderr[-2000:]}")

"""The engines that the benchmarks compare, by name."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError

from benchmarks.peers.ctranslate2_runner import CTranslate2
from benchmarks.peers.llama_cpp_runner import LlamaCpp, LlamaCppPython
from benchmarks.peers.openvino_runner import OpenVino
from benchmarks.peers.runner import Runner, UnsupportedError
from benchmarks.peers.transformers_runner import Transformers
from benchmarks.peers.unspool_runner import Unspool
from benchmarks.peers.worker import Worker
from unspool.checkpoint import Checkpoint

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

ENGINES: dict[str, tuple[type[Runner], str]] = {
    "unspool-int8": (Unspool, "int8"),
    "unspool-int4": (Unspool, "int4"),
    "unspool-exact": (Unspool, "exact"),
    "llama.cpp-Q8_0": (LlamaCpp, "Q8_0"),
    "llama.cpp-Q4_0": (LlamaCpp, "Q4_0"),
    "llama.cpp-F16": (LlamaCpp, "F16"),
    "llama-cpp-python": (LlamaCppPython, "Q8_0"),
    "ctranslate2-int8": (CTranslate2, "int8"),
    "openvino-Q8_0": (OpenVino, "Q8_0"),
    "transformers-float32": (Transformers, "float32"),
}


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def workers(checkpoint: Checkpoint, names: Iterable[str], threads: int) -> Iterator[dict[str, Worker]]:
    """Convert the model for each named engine, leaving out, with a note, those that are missing or cannot take it."""
    ready = {}
    try:
        for name in dict.fromkeys(names):
            runner, precision = ENGINES[name]
            try:
                runner.version()
                ready[name] = Worker(runner, runner.convert(checkpoint, precision), precision, threads)
            except (PackageNotFoundError, ModuleNotFoundError) as error:
                note(f"{name} is left out ({error}): pip install -r benchmarks/requirements.txt")
            except UnsupportedError as error:
                note(f"{name} is left out: {error}")
        yield ready
    finally:
        for worker in ready.values():
            worker.close()

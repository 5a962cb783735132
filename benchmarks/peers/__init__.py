"""The engines that the benchmarks compare, by name."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError

from benchmarks.peers.ctranslate2_runner import CTranslate2
from benchmarks.peers.ik_runner import IkLlamaCpp
from benchmarks.peers.llama_cpp_runner import LlamaCpp, LlamaCppPython
from benchmarks.peers.mistral_runner import MistralRs
from benchmarks.peers.openvino_runner import OpenVino
from benchmarks.peers.runner import Runner, UnsupportedError
from benchmarks.peers.transformers_runner import Transformers
from benchmarks.peers.unspool_runner import Unspool
from benchmarks.peers.worker import Worker
from unspool.checkpoint import Checkpoint

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

ENGINES: dict[str, tuple[type[Runner], str]] = {
    **{f"unspool-{name}": (Unspool, name) for name in ("int8", "int6", "int4", "exact", "Q8_0", "Q4_K_M")},
    **{f"llama.cpp-{name}": (LlamaCpp, name) for name in ("F16", "Q8_0", "Q6_K", "Q4_K_M", "IQ4_XS", "Q4_0")},
    **{
        f"ik_llama.cpp-{name}": (IkLlamaCpp, name) for name in ("Q8_0", "Q8_K_R8", "Q6_K", "Q4_K_M", "IQ4_XS", "IQ4_KS")
    },
    "llama-cpp-python": (LlamaCppPython, "Q8_0"),
    "llama-cpp-python-Q4_K_M": (LlamaCppPython, "Q4_K_M"),
    **{f"mistral.rs-{name}": (MistralRs, name) for name in ("Q8_0", "Q4_K_M")},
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

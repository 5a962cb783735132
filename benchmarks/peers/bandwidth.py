"""Measure how fast this machine reads a buffer the size of a model's weights."""

import ctypes
import mmap
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.timing import seconds
from unspool.backends.native.cost import Cost
from unspool.backends.native.families import read_model
from unspool.checkpoint import Checkpoint

_BYTES_PER_TRIAL = 2_000_000_000


def weights_per_token(checkpoint: Checkpoint) -> int:
    """The weights that one token's step reads: not the tables in which it looks up a row, nor the idle experts."""
    return int(Cost(read_model(checkpoint.config), "int8", "portable", 1).weights_read(1))


class BandwidthProbe:
    def __init__(self, size: int, threads: int) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            library, source = Path(scratch, "bandwidth.so"), Path(__file__).with_suffix(".c")
            compiler = os.environ.get("CC", "cc")
            subprocess.run([compiler, "-O3", "-march=native", "-shared", "-fPIC", source, "-o", library], check=True)
            self._read = ctypes.CDLL(str(library)).read_memory
        self._read.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]
        self._share = size // threads // mmap.PAGESIZE * mmap.PAGESIZE
        memory = mmap.mmap(-1, self._share * threads, mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._parts = np.frombuffer(memory, np.uint8).reshape(threads, -1)
        self._parts[:] = 1  # Untouched pages would all be the one zero page, which stays in the cache.

    def bytes_per_second(self) -> float:
        """The best over several counts of streams a thread."""
        return max(self._trial(streams) for streams in (1, 2, 4, 8))

    def _trial(self, streams: int) -> float:
        passes = max(_BYTES_PER_TRIAL // self._parts.size, 2)

        def read(part: np.ndarray) -> None:
            for _ in range(passes):
                self._read(part.ctypes.data, self._share, streams)

        with ThreadPoolExecutor(len(self._parts)) as pool:
            return passes * self._parts.size / seconds(lambda: list(pool.map(read, self._parts)))

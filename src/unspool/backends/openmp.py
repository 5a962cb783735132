"""Keep torch to one team of OpenMP workers at a time.

GNU OpenMP gives each thread that calls torch a team of its own. Once the teams together outnumber the cores, workers
sleep between operations instead of spinning, which slows a decode step by half or more, even while one team is idle.
"""

import ctypes
import functools
import sys
from collections.abc import Callable

_SOFT_PAUSE = 1


def dismiss_idle_workers() -> None:
    """End the calling thread's team. Its next torch operation starts a new one."""
    if "torch._C" in sys.modules and (pause := _find_pause()) is not None:
        pause(_SOFT_PAUSE)


@functools.cache
def _find_pause() -> Callable[[int], int] | None:
    try:
        library = ctypes.CDLL(sys.modules["torch._C"].__file__)
    except OSError:
        return None
    # The Intel and LLVM runtimes would pause the teams of other threads too.
    is_gnu = hasattr(library, "GOMP_parallel") and not hasattr(library, "__kmpc_fork_call")
    return getattr(library, "omp_pause_resource_all", None) if is_gnu else None

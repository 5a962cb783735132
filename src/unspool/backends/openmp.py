"""Keep torch to one team of OpenMP workers at a time.

GNU OpenMP gives each thread that calls torch a team of its own. Once the teams together outnumber the cores, workers
sleep between operations instead of spinning, which slows a decode step by half or more, even while one team is idle.
"""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable

_SOFT_PAUSE = 1
_FORKED_WITHOUT_EXEC = 0x40
"""Linux's PF_FORKNOEXEC."""
_IMPORTED_BY = os.getpid()


def dismiss_idle_workers() -> None:
    """End the calling thread's team. Its next torch operation starts a new one."""
    if "torch._C" in sys.modules and (pause := _find_pause()) is not None and not _came_through_fork():
        pause(_SOFT_PAUSE)


def _came_through_fork() -> bool:
    """The thread that called fork() would wait for ever for workers that stayed in the parent."""
    pid = os.getpid()
    return threading.get_native_id() == pid and (pid != _IMPORTED_BY or _imported_after_fork())


@functools.cache
def _imported_after_fork() -> bool:
    try:
        with open("/proc/self/stat", "rb") as status:
            return bool(int(status.read().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, IndexError, ValueError):
        return True


@functools.cache
def _find_pause() -> Callable[[int], int] | None:
    if sys.platform != "linux":
        return None
    try:
        library = ctypes.CDLL(sys.modules["torch._C"].__file__)
    except OSError:
        return None
    # The Intel and LLVM runtimes would pause the teams of other threads too.
    is_gnu = hasattr(library, "GOMP_parallel") and not hasattr(library, "__kmpc_fork_call")
    return getattr(library, "omp_pause_resource_all", None) if is_gnu else None

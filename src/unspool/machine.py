"""What this process may use of its machine, within the limits of a container."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")
SHARED_POOLS: ContextVar[dict[int, Any]] = ContextVar("shared_pools")
"""By their count of threads. Models that are loaded under one such table take turns on its pools."""


def thread_pool(make: Callable[[int], T], threads: int) -> T:
    """A pool for a model that is being loaded: its own, unless it is one of a server's several."""
    pools = SHARED_POOLS.get({})
    pool: T = pools.get(threads) or pools.setdefault(threads, make(threads))
    return pool


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores that this process may run on, within its control group's quota."""
    if sys.platform != "linux":
        return _performance_cores() or psutil.cpu_count(logical=False) or 1
    processors = os.sched_getaffinity(0)
    # Two hardware threads of one core share its vector units, which one of ours already fills.
    topology = root / "sys/devices/system/cpu"
    cores = {_read(topology / f"cpu{number}/topology/thread_siblings_list") or number for number in processors}
    settings = _limits(root, "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), ("cpu.max",))
    quotas = [numbers[0] / numbers[1] for numbers in settings if len(numbers) == 2]
    return max(1, int(min([len(cores), *quotas])))


def usable_memory(root: Path = Path("/")) -> int:
    """The machine's bytes of memory or its control group's limit, whichever is less."""
    limits = [numbers[0] for numbers in _limits(root, "memory", ("memory.limit_in_bytes",), ("memory.max",))]
    return min([psutil.virtual_memory().total, *limits])


def _performance_cores() -> int:
    """Those of a Mac, or else 0. psutil counts its efficiency cores too, which every step would wait for."""
    if sys.platform != "darwin":
        return 0
    answer = subprocess.run(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"], capture_output=True)
    return int(answer.stdout or 0)


def _limits(root: Path, controller: str, v1_files: tuple[str, ...], v2_files: tuple[str, ...]) -> Iterator[list[int]]:
    """The numbers in these files, for each of our control groups and their ancestors that sets a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / (controller if controllers else "") / ancestor
            words = [word for name in (v1_files if controllers else v2_files) for word in _read(folder / name).split()]
            if words and all(word.isdecimal() and int(word) for word in words):
                yield [int(word) for word in words]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""

"""What this process may use of its machine, within the limits of a container."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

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
    affinity = getattr(os, "sched_getaffinity", None)
    processors = affinity(0) if affinity else range(os.cpu_count() or 1)
    # Two hardware threads of one core share its vector units, which one of ours already fills.
    topology = root / "sys/devices/system/cpu"
    cores = {_read(topology / f"cpu{number}/topology/thread_siblings_list") or number for number in processors}
    settings = _limits(root, "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), ("cpu.max",))
    quotas = [numbers[0] / numbers[1] for numbers in settings if len(numbers) == 2]
    return max(1, int(min([len(cores), *quotas])))


def usable_memory(root: Path = Path("/")) -> int | None:
    """The machine's bytes of memory or its control group's limit, whichever is less; None if neither is known."""
    limits = [numbers[0] for numbers in _limits(root, "memory", ("memory.limit_in_bytes",), ("memory.max",))]
    with suppress(AttributeError, ValueError):  # Windows has no sysconf.
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limits, default=None)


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

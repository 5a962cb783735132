"""Choose the kernels and the number of threads for this machine."""

import os
from pathlib import Path

from unspool import _native
from unspool.errors import InputError

_MOST_THREADS = 1024


def instruction_set() -> str:
    usable = _native.instruction_sets()
    chosen = os.environ.get("UNSPOOL_ISA") or usable[0]
    if chosen not in usable:
        raise InputError(f"UNSPOOL_ISA is {chosen!r}, but this machine runs only {', '.join(usable)}")
    return chosen


def thread_count(threads: int | None) -> int:
    name, given = "threads", threads
    if threads is None:
        setting = os.environ.get("UNSPOOL_THREADS", "").strip()
        if not setting:
            return min(usable_cores(), _MOST_THREADS)
        name, given = "UNSPOOL_THREADS", int(setting) if setting.isdecimal() else setting  # type: ignore[assignment]
    if isinstance(given, bool) or not isinstance(given, int) or not 1 <= given <= _MOST_THREADS:
        raise InputError(f"{name} must be an integer from 1 to {_MOST_THREADS}, not {given!r}")
    return given


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores that this process may run on, within its control group's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    processors = affinity(0) if affinity else range(os.cpu_count() or 1)
    # Two hardware threads of one core share its vector units, which one of ours already fills.
    topology = root / "sys/devices/system/cpu"
    cores = {_read(topology / f"cpu{number}/topology/thread_siblings_list") or number for number in processors}
    return max(1, int(min([len(cores), *_quotas(root)])))


def _quotas(root: Path) -> list[float]:
    """The CPU limits of our control groups and of their ancestors, in cores."""
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / ancestor
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            numbers = [word for name in names for word in _read(folder / name).split()]
            if len(numbers) == 2 and all(word.isdecimal() and int(word) for word in numbers):
                quotas.append(int(numbers[0]) / int(numbers[1]))
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""

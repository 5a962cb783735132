"""Choose the kernels and the number of threads for this machine."""

import os

from unspool import _native
from unspool.errors import InputError
from unspool.machine import usable_cores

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

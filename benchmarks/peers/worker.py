"""Keep an engine in a process of its own, so that thread pools and OpenMP runtimes never meet."""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.peers.runner import Job, Runner

_DISTURBED = 0.1


class Worker:
    """A process that loads the engine when it is first called, once for each setting."""

    def __init__(self, runner: type[Runner], path: Path, precision: str, threads: int) -> None:
        self.runner, self.path, self.precision, self.threads = runner, path, precision, threads
        self._process = None

    def call(self, task: Callable[..., Any], *arguments: Any, setting: str | None = None) -> Any:
        """Return `task(runner, *arguments)`, once the engine's threads have gone to sleep again."""
        if self._process is None:
            spawn = multiprocessing.get_context("spawn")
            self._pipe, far_end = spawn.Pipe()
            details = (far_end, self.runner, self.path, self.precision, self.threads)
            self._process = spawn.Process(target=_serve, args=details, daemon=True)
            self._process.start()
            far_end.close()
        self._pipe.send((self.runner.settings[0] if setting is None else setting, task, arguments))
        try:
            failure, value = self._pipe.recv()
        except EOFError:
            failure, value = "its process died", None
        if failure:
            raise RuntimeError(f"{self.runner.package} at {self.precision} failed: {failure}")
        return value

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None


def _serve(pipe, runner: type[Runner], path: Path, precision: str, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
    loaded: dict[str, Runner] = {}
    while True:
        try:
            setting, task, arguments = pipe.recv()
        except EOFError:
            return
        try:
            if setting not in loaded:
                loaded[setting] = runner(path, precision, threads, setting)
                warm_up = Job([list(range(100, 132))], 3)
                loaded[setting].reset(warm_up)
                loaded[setting].generate(warm_up)
            start, waited = time.perf_counter(), _seconds_waited()
            value = task(loaded[setting], *arguments)
            if (share := (_seconds_waited() - waited) / (time.perf_counter() - start)) > _DISTURBED:
                print(f"disturbed: {runner.package} waited for a core {share:.0%} of the time", file=sys.stderr)
            _wait_until_idle()
            pipe.send((None, value))
        except Exception:
            pipe.send((traceback.format_exc(), None))


def _seconds_waited() -> float:
    """How long this process's threads have been ready to run without a core. Zero except on Linux."""
    total = 0
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # The thread has ended.
            total += int(file.read_text().split()[1])
    return total / 1e9


def _wait_until_idle() -> None:
    """Pools spin for a while after their last job, which would take a core from the engine that is timed next."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return
    raise RuntimeError("its threads keep spinning while it is idle")

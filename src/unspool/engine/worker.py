"""Runs masks and searches on another thread, so that a slow constraint delays no other request."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeAlias

_Tasks: TypeAlias = "queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]"


class Worker:
    """One thread that runs tasks in turn. A task that overruns keeps that thread, and the next gets a new one.

    A `ThreadPoolExecutor` would not do, since it refuses tasks once the main thread has ended.
    """

    def __init__(self, on_late_result: Callable[[], None]) -> None:
        self.threads: list[threading.Thread] = []
        self._on_late_result = on_late_result
        self._tasks: _Tasks | None = None

    def run(self, work: Callable[[], Any], seconds: float) -> Future[Any]:
        """Start a task, and wait for it for at most `seconds`."""
        if self._tasks is None:
            self._tasks = queue.SimpleQueue()
            thread = threading.Thread(target=self._serve, args=(self._tasks,), name="unspool-worker", daemon=True)
            self.threads = [*filter(threading.Thread.is_alive, self.threads), thread]
            thread.start()
        task: Future[Any] = Future()
        self._tasks.put((work, task))
        try:
            task.exception(seconds)
        except TimeoutError:
            self._dismiss()
        return task

    def close(self) -> None:
        """Wait for all tasks, since a thread that is inside compiled code when the interpreter ends would crash it."""
        self._dismiss()
        for thread in self.threads:
            thread.join()

    def _dismiss(self) -> None:
        if self._tasks is not None:
            self._tasks.put(None)
            self._tasks = None

    def _serve(self, tasks: _Tasks) -> None:
        for work, task in iter(tasks.get, None):
            try:
                task.set_result(work())
            except BaseException as error:
                task.set_exception(error)
            del work, task  # They hold a request, which must not live on until the next.
        self._on_late_result()

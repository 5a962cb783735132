"""Threads for work that can take any time, such as masks, searches and files, so that it delays no other request."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class TaskThread(threading.Thread):
    """Runs tasks in turn. A `ThreadPoolExecutor` would refuse them once the main thread has ended."""

    def __init__(self, name: str) -> None:
        super().__init__(name=f"unspool-{name}", daemon=True)
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self.start()

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        task: Future[Any] = Future()
        self._tasks.put((work, task))
        return task

    def dismiss(self) -> None:
        """Let it end after the tasks that it has."""
        self._tasks.put(None)

    def run(self) -> None:
        for work, task in iter(self._tasks.get, None):
            if task.set_running_or_notify_cancel():
                try:
                    task.set_result(work())
                except BaseException as error:
                    task.set_exception(error)
            del work, task  # They hold a request, which must not live on until the next.


class Worker:
    """Runs masks and searches. A task that overruns keeps its thread, and the next task gets a new one."""

    def __init__(self, on_late_result: Callable[[], None]) -> None:
        self.threads: list[TaskThread] = []
        self._on_late_result = on_late_result
        self._needs_thread = True

    def run(self, work: Callable[[], Any], seconds: float) -> Future[Any]:
        """Start a task, and wait for it for at most `seconds`."""
        if self._needs_thread:
            self.threads = [*filter(TaskThread.is_alive, self.threads), TaskThread("worker")]
            self._needs_thread = False
        task = self.threads[-1].submit(work)
        try:
            task.exception(seconds)
        except TimeoutError:
            self.threads[-1].dismiss()
            self._needs_thread = True
            task.add_done_callback(lambda _: self._on_late_result())
        return task

    def close(self) -> None:
        """Wait for all tasks, since a thread that is inside compiled code when the interpreter ends would crash it."""
        for thread in self.threads:
            thread.dismiss()
            thread.join()

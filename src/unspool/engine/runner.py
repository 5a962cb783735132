"""The one thread that owns a back end, and steps every loop that uses it."""

import atexit
import os
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import ClassVar

from unspool.backends.protocol import Backend
from unspool.engine.job import Job
from unspool.engine.loop import Loop
from unspool.errors import UnspoolError, as_unspool_error


class Runner:
    _running: ClassVar[set["Runner"]] = set()
    _registry = threading.RLock()

    def __init__(self) -> None:
        self._loops: list[Loop] = []
        self._engines = 0
        self._backends: dict[int, Backend] = {}
        """By id, as a user's back end need not be hashable. While it is held here, no other object gets that id."""
        self._owned: list[Backend] = []
        # SimpleQueue.put takes no lock, so a finaliser may call it from any thread at any moment.
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._gate = threading.RLock()
        self._failure: UnspoolError | None = None
        self._pid = os.getpid()
        self._borrower: threading.Thread | None = None
        self._thread = threading.Thread(target=self._run, name="unspool-loop", daemon=True)
        self._running.add(self)
        self._thread.start()

    @classmethod
    def join(cls, loop: Loop, beside: Backend, owned: list[Backend]) -> "Runner":
        """Put a loop on the thread that runs `beside`. Back ends in `owned` are shut down when the thread ends."""
        with cls._registry:
            runner = next((each for each in list(cls._running) if each._runs(beside)), None) or cls()
            runner._backends |= {id(backend): backend for backend in (beside, loop.backend)}
            runner._engines += 1
            runner._owned += owned
            loop.wake = runner.wake
            runner._inbox.put(lambda: runner._loops.append(loop))
        return runner

    def leave(self, loop: Loop) -> None:
        """Fail a loop's requests and free its states. The last to leave ends the thread.

        It takes no lock, since the garbage collector calls it for a dropped engine, in any thread at any moment.
        """
        self._inbox.put(lambda: self._remove(loop))

    def wait(self) -> None:
        """Return when the loops that have left have freed all that they held."""
        with suppress(UnspoolError):
            self.check_caller()
            with suppress(UnspoolError):  # The thread may be ending already.
                self.call(lambda: None)
            if not self._engines or not self.alive:
                self._thread.join()

    @classmethod
    def end_all(cls) -> None:
        """A thread that is inside compiled code when the interpreter ends would crash it."""
        for runner in list(cls._running):
            runner._engines = 0
            runner._inbox.put(None)
            runner.wait()

    @property
    def alive(self) -> bool:
        return self._failure is None

    def check_caller(self) -> None:
        """Raise where waiting for the loop would never end."""
        if self._pid != os.getpid():
            raise UnspoolError("an engine cannot be used after os.fork(); load one in the child process")
        workers = [thread for loop in self._loops for thread in loop.worker.threads]
        if threading.current_thread() in (self._thread, self._borrower, *workers):
            raise UnspoolError("an engine cannot be called from inside its own processor, constraint or back end")

    def submit(self, loop: Loop, jobs: list[Job]) -> None:
        def enqueue() -> None:
            if loop in self._loops:
                loop.scheduler.enqueue(jobs)
            else:
                for job in jobs:
                    job.finish(self._failure or UnspoolError("the engine was closed"))

        if jobs:
            self._post(enqueue)

    def wake(self, action: Callable[[], None] = lambda: None) -> None:
        """Have the thread look at its loops again. This never blocks or raises, so a finaliser may call it."""
        self._inbox.put(action)

    def call(self, action: Callable[[], None]) -> None:
        """Run an action between two steps, and wait for it."""
        done = threading.Event()
        self._post(action)
        self._post(done.set)
        done.wait()

    @contextmanager
    def standing_still(self) -> Iterator[None]:
        """Hold the thread between two steps, so that the caller may use the back end."""
        held, released = threading.Event(), threading.Event()

        def hold() -> None:
            held.set()
            released.wait()

        try:
            self._post(hold)
            held.wait()
            self._borrower = threading.current_thread()
            yield
        finally:
            if self._borrower is threading.current_thread():
                self._borrower = None
            released.set()

    def _post(self, action: Callable[[], object]) -> None:
        self.check_caller()
        with self._gate:
            if self._failure is not None:
                raise UnspoolError(str(self._failure)) from self._failure.__cause__
            self._inbox.put(action)

    def _remove(self, loop: Loop) -> None:
        with self._registry:
            self._engines -= 1
            if not self._engines:
                self._inbox.put(None)
        self._loops.remove(loop)
        loop.stop(UnspoolError("the engine was closed"))

    def _runs(self, backend: Backend) -> bool:
        """Whether it has this back end, and can take another loop."""
        return id(backend) in self._backends and self._engines > 0 and self.alive and self._pid == os.getpid()

    def _run(self) -> None:
        failure = UnspoolError("the engine was closed")
        try:
            self._serve()
        except BaseException as error:
            failure = UnspoolError(f"the engine's loop has died: {as_unspool_error(error, 'it')}")
            failure.__cause__ = error
        with self._gate:
            self._failure = failure
        loops, self._loops = self._loops, []
        for loop in loops:
            with suppress(BaseException):
                loop.stop(failure)
        while not self._inbox.empty():  # Whoever posted before the gate shut is still waiting for an answer.
            with suppress(BaseException):
                if (action := self._inbox.get()) is not None:
                    action()
                self._loops.clear()
        for backend in self._owned:
            backend.shutdown()
        self._running.discard(self)

    def _serve(self) -> None:
        busy = False
        while True:
            while not busy or not self._inbox.empty():
                if (action := self._inbox.get()) is None:
                    return
                action()
                busy = True
            action = None  # It may hold a finished request's data.
            busy = any([loop.step() for loop in self._loops])  # noqa: C419 (every loop must step)
            if not busy:
                for backend in [*self._owned, *(loop.backend for loop in self._loops)]:
                    backend.rest()


atexit.register(Runner.end_all)

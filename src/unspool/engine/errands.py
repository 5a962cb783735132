"""Work that the loop hands to another thread and waits for only briefly, so that a slow constraint delays nobody else.

An errand passes its calls of the back end back to the loop's thread, which stays the only one that touches states.
"""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

from unspool.backends.protocol import Backend
from unspool.strategies.plan import Plan

T = TypeVar("T")

_this_thread = threading.local()


class Errand:
    def __init__(self, work: Callable[[], None], wake: Callable[[], None]) -> None:
        """`work` must not raise."""
        self._work = work
        self.wake = wake
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        """What the loop's thread must do for it; None when it is done."""
        self._is_left_alone = False

    @property
    def has_news(self) -> bool:
        return not self._calls.empty()

    def attend(self, seconds: float | None) -> bool:
        """Serve the errand's calls until it is done, or has itself worked for `seconds`. Return whether it is done."""
        while True:
            started = time.perf_counter()
            try:
                call = self._calls.get(timeout=seconds)
            except queue.Empty:
                self._is_left_alone = True
                return False
            if call is None:
                return True
            if seconds is not None:
                seconds = max(0.0, seconds - (time.perf_counter() - started))
            call()

    def run(self) -> None:
        _this_thread.errand = self
        try:
            self._work()
        finally:
            _this_thread.errand = None
            self._post(None)

    def call_on_loop(self, function: Callable[[], T]) -> T:
        outcome: Future[T] = Future()

        def call() -> None:
            try:
                outcome.set_result(function())
            except BaseException as error:
                outcome.set_exception(error)

        self._post(call)
        return outcome.result()

    def _post(self, call: Callable[[], None] | None) -> None:
        self._calls.put(call)
        if self._is_left_alone:
            self.wake()


class Worker:
    """One thread that runs errands in turn. An errand that overruns keeps that thread, and the next gets a new one."""

    def __init__(self) -> None:
        self._errands: queue.SimpleQueue[Errand | None] | None = None

    def attempt(self, errand: Errand, seconds: float) -> bool:
        """Start an errand, and return whether it was done in time."""
        if self._errands is None:
            errands: queue.SimpleQueue[Errand | None] = queue.SimpleQueue()
            threading.Thread(target=_run_errands, args=(errands,), name="unspool-errands", daemon=True).start()
            self._errands = errands
        self._errands.put(errand)
        is_done = errand.attend(seconds)
        if not is_done:
            self.dismiss()
        return is_done

    def dismiss(self) -> None:
        if self._errands is not None:
            self._errands.put(None)
            self._errands = None


def _run_errands(errands: "queue.SimpleQueue[Errand | None]") -> None:
    while (errand := errands.get()) is not None:
        errand.run()
        del errand  # It holds a request, which must not live on until the next.


def current_errand() -> Errand | None:
    return getattr(_this_thread, "errand", None)


def on_loop_thread(function: Callable[..., T], *arguments: Any) -> T:
    errand = current_errand()
    return function(*arguments) if errand is None else errand.call_on_loop(partial(function, *arguments))


def prepare_for_errands(plan: Plan) -> None:
    """Keep the back end on the loop's thread, and the logits processors too, which requests may share."""
    plan.backend = cast(Backend, _RemoteBackend(plan.backend))
    if processors := plan.options.logits_processors:
        plan.options = replace(plan.options, logits_processors=[partial(on_loop_thread, each) for each in processors])


class _RemoteBackend:
    """A back end as a strategy sees it from an errand. Choosing tokens forks and closes states, and feeds none."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def fork(self, state: Any, length: int) -> Any:
        return on_loop_thread(self._backend.fork, state, length)

    def close(self, state: Any) -> None:
        on_loop_thread(self._backend.close, state)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

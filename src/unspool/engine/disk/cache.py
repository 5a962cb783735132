"""Moves states between the prefix cache and the disk, so that the loop's thread never waits for a file."""

import os
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any, TypeAlias

from unspool.backends.protocol import Backend
from unspool.backends.state_codec import Transfer
from unspool.engine.disk.folder import CacheFolder
from unspool.engine.disk.store import StateStore
from unspool.engine.job import Job
from unspool.engine.snapshots import LEAST_GAIN
from unspool.engine.worker import TaskThread
from unspool.errors import InputError, warn
from unspool.strategies.sequence import Sequence

if TYPE_CHECKING:
    from unspool.engine.loop import Loop

_SHORTEST = 64
"""Fewer tokens are computed about as fast as their files are found and read."""
_READ_SPEEDUP = 32
"""A state is read whole, even if memory holds its beginning. That pays only if it spares one token in so many."""
_MOST_PENDING_WRITES = 64
_BYTES_A_STEP = 2**27
"""Fresh memory costs page faults, so that for a large state is taken over several steps."""
_ATTEMPTS = 2
"""A read that meets a damaged file is followed by one of a shorter state."""

_Waiting: TypeAlias = Generator[None, None, Any]
"""It runs on the loop's thread, and yields until the next step."""


class DiskCache:
    """After `start`, only the loop's thread calls it, except for `wait_for_writes`."""

    def __init__(self, backend: Backend, cache_dir: str | os.PathLike[str], most_bytes: int) -> None:
        if (codec := backend.state_codec()) is None:
            raise InputError(f"cache_dir needs the native back end: the {backend.name} back end cannot save its states")
        self._backend, self._codec = backend, codec
        self._folder = CacheFolder(cache_dir, most_bytes)
        self._store = StateStore(codec, self._folder)
        self._restores: dict[Job, _Waiting] = {}
        self._reading: Transfer | None = None
        self._writes: deque[Future[None]] = deque()
        self._saving: dict[Future[None], Transfer] = {}
        """The states of the writes that have not been given up."""
        self._warned: set[type[Exception]] = set()

    def start(self, loop: "Loop") -> None:
        self._loop = loop
        # With a thread each, a long read or write does not delay the search of a request that has nothing on disk.
        self._finder, self._reader, self._writer = map(TaskThread, ("disk-finder", "disk-reader", "disk-writer"))

    def admit(self, job: Job) -> None:
        """Keep a new request out of the steps until what the disk has of its prompt is in the prefix cache."""
        job.awaits_disk = True
        self._restores[job] = self._restore_prompts(job)

    def step(self) -> None:
        """Free the states that have been written, and take each restore as far as it goes without waiting."""
        self.close_written()
        for job, restore in list(self._restores.items()):
            if job.finished:
                restore.close()
        for job, restore in list(self._restores.items()):
            try:
                next(restore)
                continue
            except StopIteration:
                pass
            except MemoryError as error:
                self._warn_once(error)
            del self._restores[job]
            job.awaits_disk, job.cached_length = False, None

    def keep(self, job: Job, sequence: Sequence, *, sequence_goes_on: bool) -> None:
        """Save a state that the prefix cache is about to keep, if a later prompt is likely to begin with it."""
        if sequence.state is None or not _is_savable(sequence):
            return
        if sequence_goes_on and not sequence.snapshots:
            # The same prompt again must still have a token to feed.
            state = self._backend.fork(sequence.state, sequence.base - 1)
            self._save(sequence, state)
            self._backend.close(state)
        elif sequence_goes_on or (job.plan.task == "generate" and job.plan.width == 1):
            self._save(sequence, sequence.state)

    def release(self) -> bool:
        """Give up a transfer, since running requests need its memory. Return whether there was one."""
        if self.close_written():
            return True
        if self._saving:
            task, transfer = self._saving.popitem()
            task.cancel()
            transfer.close()
        elif self._reading is not None:
            self._reading.close()
            self._reading = None
        else:
            return False
        return True

    def wait_for_writes(self) -> None:
        wait(self._writes.copy())

    def close(self) -> None:
        """Finish the pending writes, and end the threads."""
        while self._restores:
            self._restores.popitem()[1].close()
        for thread in self._finder, self._reader, self._writer:
            thread.dismiss()
            thread.join()
        self.close_written()

    def _save(self, sequence: Sequence, state: Any) -> None:
        if not _SHORTEST <= state.length <= sequence.shareable_length or len(self._writes) >= _MOST_PENDING_WRITES:
            return
        if (transfer := self._codec.saving(state)) is not None:
            tokens = sequence.tokens[: transfer.length]
            task = self._submit(self._writer, self._store.write, sequence.branch.context_key, tokens, transfer)
            self._writes.append(task)
            self._saving[task] = transfer

    def close_written(self) -> bool:
        """This is left to the loop's thread, since another would have to wait for the end of a step."""
        held = len(self._saving)
        while self._writes and self._writes[0].done():
            if (transfer := self._saving.pop(self._writes.popleft(), None)) is not None:
                transfer.close()
        return len(self._saving) < held

    def _restore_prompts(self, job: Job) -> _Waiting:
        for branch in job.plan.branches:
            sequence = Sequence(self._backend, branch, job.plan.options.window)
            if _is_savable(sequence) and sequence.reusable_length >= _SHORTEST:
                self._refresh_snapshot(sequence)
                yield from self._restore(sequence)

    def _refresh_snapshot(self, sequence: Sequence) -> None:
        """A snapshot that memory serves is not taken again, so its files would look unused, and be evicted."""
        if sequence.branch.snapshots and (state := self._loop.cache.peek(sequence)) is not None:
            self._save(sequence, state)
            self._backend.close(state)

    def _restore(self, sequence: Sequence) -> _Waiting:
        key, tokens = sequence.branch.context_key, sequence.tokens[: sequence.reusable_length]
        for _ in range(_ATTEMPTS):
            if (least := self._least_length(sequence)) > len(tokens):
                return
            length = yield from self._result(self._finder, self._store.longest, key, tokens, least)
            if not length:
                return
            # Reads take turns, so that requests with one beginning read it once.
            while self._reading is not None:
                yield
            if length < self._least_length(sequence):
                return
            with closing(self._codec.restoring(length)) as transfer:
                self._reading = transfer
                try:
                    if not (yield from self._allocate(transfer)):
                        return
                    is_whole = yield from self._result(self._reader, self._store.read, key, tokens[:length], transfer)
                finally:
                    if self._reading is transfer:
                        self._reading = None
                    self._loop.wake()  # Another request may be waiting for its turn.
                if is_whole and (state := self._codec.finish(transfer, tokens[:length])) is not None:
                    self._loop.cache.adopt(sequence, state)
                    return

    def _allocate(self, transfer: Transfer) -> _Waiting:
        """Return whether the memory was to be had. Making room may close this very transfer."""
        needed = transfer.allocate(0)
        while self._loop.scheduler.fits(needed) and self._reading is transfer:
            if not (needed := transfer.allocate(_BYTES_A_STEP)):
                return True
            self._loop.wake()
            yield
        return False

    def _least_length(self, sequence: Sequence) -> int:
        """The shortest state that is worth reading, given what memory holds."""
        held = 0
        if (state := self._loop.cache.peek(sequence)) is not None:
            held = state.length
            self._backend.close(state)
        return max(_SHORTEST, held + max(LEAST_GAIN, held // _READ_SPEEDUP))

    def _submit(self, thread: TaskThread, work: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """The result is None if the work raises. That costs only time, since the state can be computed again."""

        def attempt() -> Any:
            try:
                return work(*arguments)
            except Exception as error:
                self._warn_once(error)

        task = thread.submit(attempt)
        task.add_done_callback(lambda _: self._loop.wake())
        return task

    def _result(self, thread: TaskThread, work: Callable[..., Any], *arguments: Any) -> _Waiting:
        task = self._submit(thread, work, *arguments)
        while not task.done():
            yield
        return task.result()

    def _warn_once(self, error: Exception) -> None:
        if type(error) not in self._warned:
            self._warned.add(type(error))
            with suppress(Warning):  # Even where warnings are errors, this one must not end a thread.
                warn(f"the prefix cache in {self._folder.path.parent} skipped a state: {error}")


def _is_savable(sequence: Sequence) -> bool:
    """A request with a context runs on another back end, and a file's name does not say which tower saw a picture."""
    return sequence.cacheable and sequence.branch.context is None and sequence.branch.pictures is None

"""The decode loop. A step is: admit, draft, schedule, one model call, deliver."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from unspool.backends.images import Tile
from unspool.backends.protocol import Array, Backend
from unspool.engine.job import Job
from unspool.engine.prefix_cache import PrefixCache
from unspool.engine.scheduler import ScheduledFeed, Scheduler, share_out
from unspool.engine.worker import Worker
from unspool.errors import InputError, UnspoolError, as_unspool_error
from unspool.results import LoadReport
from unspool.strategies.drafts.drafter import Drafter
from unspool.strategies.sequence import Sequence

if TYPE_CHECKING:
    from unspool.engine.disk.cache import DiskCache


class Loop:
    """Only the runner's thread touches it."""

    def __init__(
        self,
        backend: Backend,
        cache_bytes: int,
        max_sequences: int,
        draft_backend: Backend | None,
        disk: "DiskCache | None" = None,
    ) -> None:
        self.backend = backend
        self.cache = PrefixCache(backend, cache_bytes, max_sequences)
        self.scheduler = Scheduler(backend, self.cache, cache_bytes, max_sequences, draft_backend)
        self._drafter = Drafter(backend, self.scheduler.fits, draft_backend)
        self.worker = Worker(lambda: self.wake())
        self.wake: Callable[[], None] = lambda: None
        """Asks for another step, from any thread. The runner sets it."""
        self.report = LoadReport()
        """Replaced whole, so that other threads may read it."""
        self.disk = disk
        self._tile_pieces = 0
        if disk is not None:
            self.scheduler.release_transfer = disk.release
            disk.start(self)

    def step(self) -> bool:
        """Return whether there was anything to do."""
        resumed = [job for job in self.scheduler.running if job.task is not None and job.task.done()]
        for job in resumed:
            self._advance(job)
        admitted = self._admit()
        if self.disk is not None:
            self.disk.step()
        active = self.scheduler.active()
        self._update_report()
        suspect = next((job for job in active if job.suspect and job.task is None), None)
        if suspect is None and active:
            self._drafter.propose([hypothesis for job in active for hypothesis in job.live])
        batch, tiles = self._schedule(active, suspect)
        if batch:
            self._run(batch)
        if tiles:
            self._encode(tiles)
        if batch or tiles:
            return True
        # The worker wakes the loop when a late task is done, and so do the disk's threads.
        will_be_woken = any(job.task is not None or job.awaits_disk for job in active)
        return bool(resumed or admitted or (active and not will_be_woken))

    def stop(self, error: UnspoolError) -> None:
        """Fail every request, and free all states."""
        jobs = self.scheduler.running + [job for queue in self.scheduler.waiting for job in queue]
        self.scheduler.running.clear()
        self.scheduler.waiting.clear()
        try:
            self.worker.close()
            for job in jobs:
                job.release()
            self.cache.clear()
        finally:
            for job in jobs:
                job.finish(error)
            if self.disk is not None:
                self.disk.close()

    def drop_cancelled(self) -> None:
        error = UnspoolError("the request was cancelled")
        for job in self.scheduler.drop_cancelled():
            job.finish(error)
        for job in [job for job in self.scheduler.running if job.cancelled]:
            # A client that timed out will try again. If the back end fails here, only that saving is lost.
            with suppress(Exception):
                job.retire_leader()
                self._keep_retired(job)
            self._end(job, error)

    def check_weights(self) -> None:
        with suppress(Exception):  # The next request meets the same error, and reports it.
            self.cache.check_weights()

    def clear_cache(self) -> None:
        self.cache.clear()
        if self.disk is not None:
            self.disk.close_written()
        self._drafter.ngrams.forget()
        self._update_report()

    def _update_report(self) -> None:
        running, waiting = len(self.scheduler.running), sum(map(len, self.scheduler.waiting))
        self.report = LoadReport(running, waiting, self.scheduler.used_bytes(), len(self.cache))

    def _admit(self) -> bool:
        admitted = 0
        # Requests that need no model call leave at once, so their number needs a bound of its own.
        while admitted < 256 and (job := self.scheduler.admit()) is not None:
            try:
                if not admitted:
                    self.cache.check_weights()
            except Exception as error:
                self._end(job, as_unspool_error(error, "the model"))
                continue
            admitted += 1
            job.weights_version = self.cache.version
            self._advance(job)
            if self.disk is not None:
                self.disk.admit(job)
        return admitted > 0

    def _schedule(self, active: list[Job], suspect: Job | None) -> tuple[list[ScheduledFeed], dict[Job, Tile]]:
        """The feeds of the next model call, and the requests that instead wait for a tile of a picture."""
        jobs = active if suspect is None else [suspect]
        needs = {job: self.scheduler.need(job) for job in jobs if not job.awaits_disk}
        shares, spare = share_out(needs, self.backend.step_tokens)
        batch: list[ScheduledFeed] = []
        tiles: dict[Job, Tile] = {}
        growth = 0
        # Oldest first, since memory is taken from the younger. A share that goes unused passes to the next.
        for place, job in enumerate(active):
            if place >= self.scheduler.max_requests:
                break
            if not needs.get(job) or not (budget := shares[job] + spare):
                continue
            if self.scheduler.defers(job, batch):
                spare = budget
                continue
            try:
                entries = self.scheduler.entries(job, budget)
            except Exception as error:
                self._end(job, as_unspool_error(error, "the model"))
                continue
            if (tile := _fill_pictures(entries)) is not None:
                tiles[job], spare = tile, budget
                continue
            growth += self.scheduler.growth(entries)
            if not self.scheduler.make_room(job, active, growth):
                break
            batch += entries
            spare = max(0, budget - sum(len(entry.feed.tokens) for entry in entries))
        return batch, tiles

    def _encode(self, tiles: dict[Job, Tile]) -> None:
        """Do one short piece of a picture, so that other requests go on. Callers take turns, each with its oldest."""
        oldest = list({job.caller: job for job in reversed(tiles)}.values())
        self._tile_pieces += 1
        job = oldest[self._tile_pieces % len(oldest)]
        try:
            tiles[job].work()
        except Exception as error:
            self._end(job, as_unspool_error(error, "the vision tower"))

    def _run(self, batch: list[ScheduledFeed]) -> None:
        by_job: dict[Job, list[tuple[ScheduledFeed, int, Array]]] = {entry.job: [] for entry in batch}
        feeds = [entry.feed for entry in batch]
        lengths = [feed.state.length + len(feed.tokens) for feed in feeds]
        started = time.perf_counter()
        try:
            outputs = self.backend.forward(feeds)
            if len(outputs) != len(feeds):
                raise InputError(f"the back end gave {len(outputs)} arrays of logits for {len(feeds)} feeds")
        except Exception as error:
            self._isolate(list(by_job), as_unspool_error(error, "the model"))
            return
        # The branches of a draft tree share their first token.
        tokens = sum(len(entry.feed.tokens) - len(entry.sequence.draft_branches) for entry in batch)
        self._drafter.cost.observe(tokens, time.perf_counter() - started)
        for entry, length, logits in zip(batch, lengths, outputs, strict=True):
            by_job[entry.job].append((entry, length, logits))
        for job, answers in by_job.items():
            job.stats.model_calls += 1
            self._advance(job, answers)

    def _isolate(self, jobs: list[Job], error: UnspoolError) -> None:
        """The call's states may be half updated, and only running each request alone shows whose fault it was."""
        if len(jobs) == 1:
            self._end(jobs[0], error)
            return
        for job in jobs:
            job.release()
            job.suspect = True

    def _advance(self, job: Job, answers: Iterable[tuple[ScheduledFeed, int, Array]] = ()) -> None:
        """Give a request its rows, and let it choose tokens."""
        try:
            for answer in answers:
                self._deliver(*answer)
            is_over = job.advance(self.worker)
            self._keep_retired(job)
        except BaseException as error:  # Ctrl-C never reaches this thread, so it is the request's own code.
            self._end(job, as_unspool_error(error, "decoding"))
            return
        job.release_retired()
        if is_over:
            self._end(job, None)

    def _deliver(self, entry: ScheduledFeed, length: int, logits: Array) -> None:
        job, sequence, feed, followers = entry
        if feed.state.length != length:
            raise InputError(f"after forward, the back end's state.length is {feed.state.length}; expected {length}")
        if feed.recomputed and job.stats.model_calls == 1 and sequence.branch is job.plan.branch:
            job.stats.cached_tokens = 0
        if feed.rows:
            sequence.receive(feed, logits)
            job.suspect = False
            if job.plan.speculates:
                self._drafter.ngrams.observe(sequence, logits)
        for follower in followers:
            row = follower.next_row
            if (
                row in sequence.rows
                and follower.base + row == length
                and follower.tokens[:length] == sequence.tokens[:length]
            ):
                follower.rows[row], follower.next_row = sequence.rows[row], row + 1
                follower.follow(sequence, length)
        ends_prompt = length - len(feed.tokens) < sequence.base <= length <= len(sequence.tokens) - sequence.drafts
        if length in sequence.snapshots or (ends_prompt and not sequence.snapshots):
            self._keep(job, sequence, sequence_goes_on=True)

    def _keep_retired(self, job: Job) -> None:
        for sequence in job.retired:
            self._keep(job, sequence, sequence_goes_on=False)

    def _keep(self, job: Job, sequence: Sequence, *, sequence_goes_on: bool) -> None:
        if job.weights_version == self.cache.version:
            if self.disk is not None:
                self.disk.keep(job, sequence, sequence_goes_on=sequence_goes_on)
            self.cache.keep(sequence, sequence_goes_on=sequence_goes_on)
            self.scheduler.fits(0)

    def _end(self, job: Job, error: UnspoolError | None) -> None:
        job.release_retired()
        job.release()
        job.finish(error)
        self.scheduler.remove(job)


def _fill_pictures(entries: list[ScheduledFeed]) -> Tile | None:
    """Give the feeds the features of their pictures, or return a tile that has none yet."""
    for entry in entries:
        pictures = entry.sequence.branch.pictures
        if pictures is not None and (tile := pictures.fill(entry.feed)) is not None:
            return tile
    return None

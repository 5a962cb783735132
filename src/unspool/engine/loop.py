"""The decode loop. A step is: admit, draft, schedule, one model call, deliver."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from unspool.backends.protocol import Array, Backend
from unspool.engine.errands import Errand, Worker, prepare_for_errands
from unspool.engine.job import Job
from unspool.engine.prefix_cache import PrefixCache
from unspool.engine.scheduler import Entry, Scheduler
from unspool.engine.shares import share_out
from unspool.errors import InputError, UnspoolError, as_unspool_error
from unspool.results import LoadReport
from unspool.strategies.drafts.drafter import Drafter
from unspool.strategies.lane import Lane

_PATIENCE = 0.02
"""The seconds that a step waits for a constraint: far more than a mask takes, and less than a reader notices."""
_SHORT_PATIENCE = 0.002
"""For a constraint that has just overrun."""


@dataclass
class _Choice:
    """What comes of letting a request choose its next tokens, on whichever thread."""

    job: Job
    retired: list[Lane] = field(default_factory=list)
    failure: UnspoolError | None = None

    def make(self) -> None:
        try:
            self.job.advance(self.retired)
        except BaseException as error:  # Ctrl-C never reaches this thread, so it is the request's own code.
            self.failure = as_unspool_error(error, "decoding")


class Loop:
    """Only the runner's thread touches it."""

    def __init__(self, backend: Backend, cache_bytes: int, max_sequences: int, draft_backend: Backend | None) -> None:
        self.backend = backend
        self.cache = PrefixCache(backend, cache_bytes)
        self.scheduler = Scheduler(backend, self.cache, cache_bytes, max_sequences, draft_backend)
        self._drafter = Drafter(backend, self.scheduler.fits, draft_backend)
        self._worker = Worker()
        self._away: dict[Errand, _Choice] = {}
        self.wake: Callable[[], None] = lambda: None
        """Asks for another step, from any thread. The runner sets it."""
        self.report = LoadReport()
        """Replaced whole, so that other threads may read it."""

    def step(self) -> bool:
        """Return whether there was anything to do."""
        had_news = self._attend_errands()
        admitted = self._admit()
        active = self.scheduler.active()
        self._update_report()
        suspect = next((job for job in active if job.suspect and not job.is_away), None)
        if suspect is None and active:
            self._drafter.propose([hypothesis for job in active for hypothesis in job.live])
        if batch := self._schedule(active, suspect):
            self._run(batch)
            return True
        # An errand wakes the loop when it needs it.
        return had_news or admitted or (bool(active) and not self._away)

    def stop(self, error: UnspoolError) -> None:
        """Fail every request, and free all states."""
        jobs = self.scheduler.running + [job for queue in self.scheduler.waiting for job in queue]
        self.scheduler.running.clear()
        self.scheduler.waiting.clear()
        self._worker.dismiss()
        try:
            while self._away:
                errand, choice = self._away.popitem()
                errand.attend(None)
                choice.job.is_away = False
                for lane in choice.retired:
                    lane.release()
            for job in jobs:
                job.release()
            self.cache.clear()
        finally:
            for job in jobs:
                job.finish(error)

    def drop_cancelled(self) -> None:
        error = UnspoolError("the request was cancelled")
        for job in self.scheduler.drop_cancelled():
            job.finish(error)
        for job in [job for job in self.scheduler.running if job.cancelled and not job.is_away]:
            self._end(job, error)

    def check_weights(self) -> None:
        with suppress(Exception):  # The next request meets the same error, and reports it.
            self.cache.check_weights()

    def clear_cache(self) -> None:
        self.cache.clear()
        self._drafter.recall.forget()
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
            if job.plan.guide is not None:
                prepare_for_errands(job.plan)
            self._advance(job)
        return admitted > 0

    def _schedule(self, active: list[Job], suspect: Job | None) -> list[Entry]:
        needs = {job: self.scheduler.need(job) for job in (active if suspect is None else [suspect])}
        shares, spare = share_out(needs, self.backend.step_tokens)
        batch: list[Entry] = []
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
            growth += self.scheduler.growth(entries)
            if not self.scheduler.make_room(job, active, growth):
                break
            batch += entries
            spare = max(0, budget - sum(len(entry.feed.tokens) for entry in entries))
        return batch

    def _run(self, batch: list[Entry]) -> None:
        by_job: dict[Job, list[tuple[Entry, int, Array]]] = {entry.job: [] for entry in batch}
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
        tokens = sum(len(entry.feed.tokens) - len(entry.lane.rivals) for entry in batch)  # Rivals share a token.
        self._drafter.cost.observe(tokens, time.perf_counter() - started)
        for entry, length, logits in zip(batch, lengths, outputs, strict=True):
            by_job[entry.job].append((entry, length, logits))
        for job, answers in by_job.items():
            job.plan.stats.model_calls += 1
            self._advance(job, answers)

    def _isolate(self, jobs: list[Job], error: UnspoolError) -> None:
        """The call's states may be half updated, and only running each request alone shows whose fault it was."""
        if len(jobs) == 1:
            self._end(jobs[0], error)
            return
        for job in jobs:
            job.release()
            job.suspect = True

    def _advance(self, job: Job, answers: Sequence[tuple[Entry, int, Array]] = ()) -> None:
        try:
            for answer in answers:
                self._deliver(*answer)
        except BaseException as error:
            self._end(job, as_unspool_error(error, "decoding"))
            return
        choice = _Choice(job)
        if job.plan.guide is None:
            choice.make()
            self._conclude(choice)
            return
        # A mask or a search can take any time, so the step goes on without a request whose constraint is slow.
        errand = Errand(choice.make, self.wake)
        job.was_slow = not self._worker.attempt(errand, _SHORT_PATIENCE if job.was_slow else _PATIENCE)
        if job.was_slow:
            job.is_away = True
            self._away[errand] = choice
        else:
            self._conclude(choice)

    def _attend_errands(self) -> bool:
        calling = [errand for errand in self._away if errand.has_news]
        for errand in calling:
            if errand.attend(_SHORT_PATIENCE):
                choice = self._away.pop(errand)
                choice.job.is_away = False
                self._conclude(choice)
                if choice.job.cancelled:
                    self.drop_cancelled()
        return bool(calling)

    def _conclude(self, choice: _Choice) -> None:
        job, failure = choice.job, choice.failure
        try:
            for lane in choice.retired if failure is None else ():
                self._keep(job, lane, lane_goes_on=False)
        except BaseException as error:
            failure = as_unspool_error(error, "decoding")
        for lane in choice.retired:
            lane.release()
        if failure is not None or not job.live:
            self._end(job, failure)

    def _deliver(self, entry: Entry, length: int, logits: Array) -> None:
        job, lane, feed, followers = entry
        if feed.state.length != length:
            raise InputError(f"after forward, the back end's state.length is {feed.state.length}; expected {length}")
        if feed.rows:
            lane.receive(feed, logits)
            job.suspect = False
            if job.plan.speculates:
                self._drafter.recall.hear(lane, logits)
        for follower in followers:
            row = follower.next_row
            if row in lane.rows and follower.base + row == length and follower.tokens[:length] == lane.tokens[:length]:
                follower.rows[row], follower.next_row = lane.rows[row], row + 1
                follower.follow(lane, length)
        ends_prompt = length - len(feed.tokens) < lane.base <= length <= len(lane.tokens) - lane.drafts
        if length in lane.snapshots or (ends_prompt and not lane.snapshots):
            self._keep(job, lane, lane_goes_on=True)

    def _keep(self, job: Job, lane: Lane, *, lane_goes_on: bool) -> None:
        if job.weights_version == self.cache.version:
            self.cache.keep(lane, lane_goes_on=lane_goes_on)
            self.scheduler.fits(0)

    def _end(self, job: Job, error: UnspoolError | None) -> None:
        job.release()
        job.finish(error)
        self.scheduler.remove(job)

"""Decide what goes into the next model call: which requests, which of their tokens, and at whose expense."""

from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from unspool.backends.protocol import Backend, Feed
from unspool.engine.job import Job
from unspool.engine.prefix_cache import PrefixCache
from unspool.strategies.sequence import Sequence

_LEAST_CHUNK = 64
"""A smaller piece of a prompt would spend its time reading the weights."""
_WORTH_A_STEP = 64
"""A request waits a step for the prefix cache to spare it this many tokens."""


class ScheduledFeed(NamedTuple):
    job: Job
    sequence: Sequence
    feed: Feed
    followers: list[Sequence]
    """Siblings that wait to fork this sequence's state."""


@dataclass
class Scheduler:
    backend: Backend
    cache: PrefixCache
    cache_bytes: int
    max_sequences: int
    draft_backend: Backend | None
    release_transfer: Callable[[], bool] = lambda: False
    """Frees a state that is on its way to or from the disk, and says whether there was one."""
    running: list[Job] = field(default_factory=list)
    """Oldest first."""
    waiting: deque[deque[Job]] = field(default_factory=deque)
    """One queue for each `Submission`. They take turns, so a large batch does not hold up another caller."""
    max_requests: int = field(init=False)
    """How many requests may run. Memory pressure lowers it, and each request that leaves raises it."""

    def __post_init__(self) -> None:
        self.max_requests = self.max_sequences

    def used_bytes(self) -> int:
        return self.backend.used_bytes() + (self.draft_backend.used_bytes() if self.draft_backend else 0)

    def enqueue(self, jobs: list[Job]) -> None:
        """The jobs are of one caller."""
        queue = next((queue for queue in self.waiting if queue[0].caller is jobs[0].caller), None)
        if queue is None:
            self.waiting.append(deque(jobs))
        else:
            queue.extend(jobs)

    def active(self) -> list[Job]:
        """The running requests that take part in the next step, oldest first."""
        ready = [job for job in self.running if not job.paused]
        chosen: set[Job] = set()
        sequences = 0
        for job in [*self._leading(ready), *ready]:
            if self._is_full(len(chosen), sequences):
                break
            if job not in chosen:
                chosen.add(job)
                sequences += job.sequences
        return [job for job in ready if job in chosen]

    def _leading(self, jobs: list[Job]) -> list[Job]:
        """The requests that are first to get a place: each caller's oldest. While memory is short, only age counts."""
        if self.max_requests < self.max_sequences:
            return jobs
        oldest: dict[object, Job] = {}
        for job in jobs:
            oldest.setdefault(job.caller, job)
        return list(oldest.values())

    def _is_full(self, requests: int, sequences: int) -> bool:
        return requests >= self.max_requests or sequences >= self.max_sequences

    def admit(self) -> Job | None:
        """Move the next waiting request in, if there is room for it."""
        if not self.waiting:
            return None
        active = self.active()
        leading = self._leading(active)
        if self._is_full(len(leading), sum(job.sequences for job in leading)):
            return None
        sequences = sum(job.sequences for job in active)
        passed_over: set[object] = set()
        if self._is_full(len(active), sequences):
            # Only a new caller gets in. The youngest request of a caller that has several then sits out the steps.
            passed_over = {job.caller for job in self.running}
        elif 2 * sequences >= self.max_sequences:
            # A batch of long prompts would fill every place with requests that only wait.
            passed_over = self._backlogged_callers(active)
        place = next((place for place, queue in enumerate(self.waiting) if queue[0].caller not in passed_over), None)
        if place is None:
            return None
        queue = self.waiting[place]
        del self.waiting[place]
        self.running.append(job := queue.popleft())
        if queue:
            self.waiting.append(queue)
        return job

    def _backlogged_callers(self, active: list[Job]) -> set[object]:
        """The calls with enough left of their long prompts to fill the next steps."""
        step = self.backend.step_tokens
        backlogs: Counter[object] = Counter()
        for job in active:
            if len(job.plan.branch.prompt) > step and (need := self.need(job)) > step:
                backlogs[job.caller] += need
        return {caller for caller, backlog in backlogs.items() if backlog > 2 * step}

    def drop_cancelled(self) -> set[Job]:
        """Take cancelled requests out of the queues."""
        dropped = {job for queue in self.waiting for job in queue if job.cancelled}
        queues = (deque(job for job in queue if job not in dropped) for queue in self.waiting)
        self.waiting = deque(queue for queue in queues if queue)
        return dropped

    def remove(self, job: Job) -> None:
        self.running.remove(job)
        self.max_requests = min(self.max_requests + 1, self.max_sequences) if self.running else self.max_sequences

    def need(self, job: Job) -> int:
        """About how many tokens a request must feed for its next rows."""
        total = 0
        for sequences in job.pending_by_branch():
            started = [sequence for sequence in sequences if sequence.state is not None]
            total += sum(_unfed(sequence, sequence.computed) for sequence in [*started, *_draft_branches(started)])
            if started:
                total += len(sequences) - len(started)  # The others will fork a sibling.
            elif job.stats.model_calls or sequences[0].branch is not job.plan.branch:
                total += _unfed(sequences[0], 0)
            else:
                if job.cached_length is None:
                    job.cached_length = self.cache.shared_length(sequences[0])
                total += _unfed(sequences[0], job.cached_length)
        return total

    def defers(self, job: Job, batch: list[ScheduledFeed]) -> bool:
        """Whether a new request should wait one step, after which the cache will hold much more of its prompt."""
        if job.stats.model_calls or job.was_deferred or self.cache.version is None or self.backend.batches_by_length:
            return False
        sequence = job.live[0].sequence
        if sequence.state is not None or not sequence.cacheable or sequence.reusable_length < _WORTH_A_STEP:
            return False
        ending = [
            entry.sequence for entry in batch if entry.sequence.computed < entry.sequence.base <= _fed_length(entry)
        ]
        others = [
            other for other in ending if other.cacheable and other.branch.context_key == sequence.branch.context_key
        ]
        if not others or (wanted := self.cache.shared_length(sequence) + _WORTH_A_STEP) > sequence.reusable_length:
            return False
        start = sequence.tokens[:wanted]
        if any(other.tokens[:wanted] == start for other in others):
            job.was_deferred, job.cached_length = True, None
        return job.was_deferred

    def entries(self, job: Job, budget: int) -> list[ScheduledFeed]:
        """A request's feeds, within a budget of tokens."""
        entries = []
        for sequences in job.pending_by_branch():
            leader = next((sequence for sequence in sequences if sequence.state is not None), sequences[0])
            if leader.state is None:
                cached = self.cache.start(leader)
                if leader.branch is job.plan.branch and not job.stats.model_calls:
                    job.stats.cached_tokens = min(cached, leader.base)
            followers, stop = _share(leader, sequences)
            for sequence in [*sequences, *_draft_branches(sequences)]:
                if sequence.state is not None and budget > 0:
                    feed = sequence.feed(budget, stop if sequence is leader else None)
                    feed.is_last = sequence.end_row >= job.plan.budget
                    budget -= len(feed.tokens)
                    entries.append(ScheduledFeed(job, sequence, feed, followers if sequence is leader else []))
        return entries

    def growth(self, entries: list[ScheduledFeed]) -> int:
        return sum(self.backend.bytes_to_feed(entry.feed) for entry in entries)

    def fits(self, growth: int) -> bool:
        """Evict from the prefix cache until there is room for so many more bytes. Return whether there is."""
        while self.used_bytes() + growth > self.cache_bytes:
            if not self.cache.evict() and not self.release_transfer():
                return False
        return True

    def make_room(self, job: Job, active: list[Job], growth: int) -> bool:
        """Free memory for a request at the expense of the cache, then of those that are paused or younger."""
        while not self.fits(growth):
            place = active.index(job)
            idle = [other for other in self.running if other not in active]
            victim = next((other for other in [*idle, *active[:place:-1]] if other.release()), None)
            if victim is None and place == 0:
                return True  # It was checked to fit alone; `growth` is only an upper bound.
            if victim is None:
                job.stats.preemptions += job.release() and job.stats.model_calls > 0
                self.max_requests = place
                return False
            victim.stats.preemptions += 1
            if victim in active:
                self.max_requests = active.index(victim)
        return True


def share_out(needs: Mapping[Job, int], budget: int) -> tuple[dict[Job, int], int]:
    """Each request's tokens for this step, and how many are left over. `needs` has the oldest request first.

    A short request never waits for a long prompt, and no prompt starves.
    """
    total = sum(needs.values())
    if total <= budget:
        return dict(needs), budget - total

    # The smallest needs are met in full, out of three quarters of the step.
    reserve = max(1, budget // 4)
    shares: dict[Job, int] = {}
    left = budget
    for job in sorted(needs, key=needs.__getitem__):
        if needs[job] > left - reserve:
            break
        shares[job] = needs[job]
        left -= needs[job]

    unmet = [job for job in needs if job not in shares]
    oldest = unmet[0]
    # Another caller's output gains one token a step, so only shorter steps keep it flowing beside a long prompt.
    backlog = sum(needs[job] for job in unmet)
    if backlog > budget and any(share and job.caller is not oldest.caller for job, share in shares.items()):
        left = min(left, max(reserve, _LEAST_CHUNK))

    # The oldest is sure of half of the rest, and only a much shorter prompt gets the other half before it. Prompts of
    # like length thus go one by one, which finishes each sooner and lets the next find their common start in the cache.
    shares |= dict.fromkeys(unmet, 0)
    shares[oldest] = min(needs[oldest], (left + 1) // 2)
    left -= shares[oldest]
    for job in sorted(unmet, key=lambda job: min(needs[job], needs[oldest] // 2)):
        more = min(needs[job] - shares[job], left)
        shares[job] += more
        left -= more
    return shares, left


def _draft_branches(sequences: list[Sequence]) -> list[Sequence]:
    return [branch for sequence in sequences for branch in sequence.draft_branches if branch.pending]


def _fed_length(entry: ScheduledFeed) -> int:
    return entry.sequence.computed + len(entry.feed.tokens)


def _unfed(sequence: Sequence, computed: int) -> int:
    tokens = max(1, sequence.base + sequence.end_row - 1 - computed)
    return tokens if sequence.window is None else min(tokens, sequence.window)


def _share(leader: Sequence, sequences: list[Sequence]) -> tuple[list[Sequence], int | None]:
    """Let those without a state fork the leader's. Return those that must wait, and where it should stop for them."""
    followers, stop = [], None
    for sequence in sequences:
        if sequence.state is None:
            point = sequence.meeting_point(leader)
            if leader.state.length >= point:
                sequence.follow(leader, point)
            else:
                followers.append(sequence)
                stop = min(point, stop or point)
    return followers, stop

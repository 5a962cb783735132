"""Decide what goes into the next model call: which requests, which of their tokens, and at whose expense."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from unspool.backends.protocol import Backend, Feed
from unspool.engine.job import Job
from unspool.engine.prefix_cache import PrefixCache
from unspool.strategies.lane import Lane

_MOST_SEQUENCES = 64


class Entry(NamedTuple):
    job: Job
    lane: Lane
    feed: Feed
    followers: list[Lane]
    """Siblings that wait to fork this lane's state."""


@dataclass
class Scheduler:
    backend: Backend
    cache: PrefixCache
    cache_bytes: int
    draft_backend: Backend | None
    running: list[Job] = field(default_factory=list)
    """Oldest first."""
    waiting: deque[deque[Job]] = field(default_factory=deque)
    """One queue a call. They take turns, so a large batch does not hold up another caller."""
    seats: int = _MOST_SEQUENCES
    """How many requests may run. Memory pressure lowers it, and each request that leaves raises it."""

    def used_bytes(self) -> int:
        return self.backend.used_bytes() + (self.draft_backend.used_bytes() if self.draft_backend else 0)

    def seated(self) -> list[Job]:
        """The running requests that take part in the next step."""
        jobs: list[Job] = []
        sequences = 0
        for job in self.running:
            if len(jobs) >= self.seats or sequences >= _MOST_SEQUENCES:
                break
            if not job.paused:
                jobs.append(job)
                sequences += job.plan.width * len(job.plan.branches)
        return jobs

    def admit(self) -> Job | None:
        """Move the next waiting request in, if there is a seat for it."""
        if not self.waiting:
            return None
        self.running.append(job := self.waiting[0][0])
        if self.seated()[-1] is not job:
            self.running.pop()
            return None
        queue = self.waiting.popleft()
        queue.popleft()
        if queue:
            self.waiting.append(queue)
        return job

    def drop_cancelled(self) -> set[Job]:
        """Take cancelled requests out of the queues."""
        dropped = {job for queue in self.waiting for job in queue if job.cancelled}
        queues = (deque(job for job in queue if job not in dropped) for queue in self.waiting)
        self.waiting = deque(queue for queue in queues if queue)
        return dropped

    def remove(self, job: Job) -> None:
        self.running.remove(job)
        self.seats = min(self.seats + 1, _MOST_SEQUENCES) if self.running else _MOST_SEQUENCES

    def entries(self, job: Job, budget: int) -> list[Entry]:
        """A request's feeds, within a budget of tokens."""
        entries = []
        for lanes in job.sides():
            leader = next((lane for lane in lanes if lane.state is not None), lanes[0])
            if leader.state is None:
                cached = self.cache.start(leader)
                if leader.branch is job.plan.branch and not job.plan.stats.model_calls:
                    job.plan.stats.cached_tokens = min(cached, leader.base)
            followers, stop = _share(leader, lanes)
            for lane in lanes:
                if lane.state is not None and budget > 0:
                    feed = lane.feed(budget, stop if lane is leader else None)
                    feed.routing = job.plan.options.routing
                    budget -= len(feed.tokens)
                    entries.append(Entry(job, lane, feed, followers if lane is leader else []))
        return entries

    def growth(self, entries: list[Entry]) -> int:
        return sum(self.backend.bytes_to_feed(entry.feed) for entry in entries)

    def fits(self, growth: int) -> bool:
        """Evict from the prefix cache until there is room for so many more bytes. Return whether there is."""
        while self.used_bytes() + growth > self.cache_bytes:
            if not self.cache.evict():
                return False
        return True

    def make_room(self, job: Job, seated: list[Job], growth: int) -> bool:
        """Free memory for a request at the expense of the cache, then of those that are paused or younger."""
        while not self.fits(growth):
            place = seated.index(job)
            idle = [other for other in self.running if other not in seated]
            victim = next((other for other in [*idle, *seated[:place:-1]] if other.release()), None)
            if victim is None and place == 0:
                return True  # It was checked to fit alone; `growth` is only an upper bound.
            if victim is None:
                job.plan.stats.preemptions += job.release() and job.plan.stats.model_calls > 0
                self.seats = place
                return False
            victim.plan.stats.preemptions += 1
            if victim in seated:
                self.seats = seated.index(victim)
        return True


def _share(leader: Lane, lanes: list[Lane]) -> tuple[list[Lane], int | None]:
    """Let lanes without a state fork the leader's. Return those that must wait, and where it should stop for them."""
    followers, stop = [], None
    for lane in lanes:
        if lane.state is None:
            point = lane.meeting_point(leader)
            if leader.state.length >= point:
                lane.follow(leader, point)
            else:
                followers.append(lane)
                stop = min(point, stop or point)
    return followers, stop

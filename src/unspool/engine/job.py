"""One request inside the loop, and what it sends back to its caller."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from unspool.engine.planner import Order
from unspool.errors import UnspoolError
from unspool.results import Chunk, Result
from unspool.strategies.beams import BeamSearch
from unspool.strategies.hypothesis import Hypothesis
from unspool.strategies.lane import Lane
from unspool.strategies.next_logits import NextLogits
from unspool.strategies.particles import Particles
from unspool.strategies.plan import Plan
from unspool.strategies.sampling import Sampler
from unspool.strategies.strategy import Progress, Strategy

MOST_UNREAD = 64
"""Steps that a stream may run ahead of its reader."""
RESUMES_AT = 8
"""A paused stream waits until its reader has nearly caught up, as resuming may mean computing its state again."""


class Outcome(NamedTuple):
    """A finished job's hypotheses. Parsing a value can be slow, so that is left to the caller's thread."""

    finished: list[tuple[Hypothesis, Result]]
    error: UnspoolError | None


class Job:
    def __init__(self, order: Order, send: Callable[["Job", "Update | Outcome"], None], streams: bool) -> None:
        self.order = order
        self.plan = order.plan
        self.cancelled = False
        self.finished = False
        self.suspect = False
        """A model call that it was part of has raised, so it runs alone until it gets a row."""
        self.weights_version: object = None
        self.caller: object = send
        """The same for all requests of one call."""
        self.is_away = False
        """Another thread is choosing its tokens, so the loop must leave its hypotheses alone."""
        self.was_slow = False
        self.was_deferred = False
        self.cached_length: int | None = None
        """How much of its prompt the prefix cache held when the scheduler first looked."""
        self.sent = self.read = 0
        """Each is written by one thread only."""
        self._paused = False
        self._send = send
        self._streams = streams
        self._strategy: Strategy | None = None
        self._given: Counter[tuple[int, str]] = Counter()
        self._created = time.perf_counter()

    @property
    def live(self) -> list[Hypothesis]:
        return [] if self._strategy is None or self.is_away else self._strategy.live

    @property
    def paused(self) -> bool:
        self._paused = self.sent - self.read >= (RESUMES_AT + 1 if self._paused else MOST_UNREAD)
        return self._paused

    def sides(self) -> Iterator[list[Lane]]:
        """The lanes that wait for the model, grouped by branch, as only those of one branch can share a state."""
        for lanes in zip(*(hypothesis.lanes for hypothesis in self.live), strict=True):
            if pending := [lane for lane in lanes if lane.pending]:
                yield pending

    def advance(self, retired: list[Lane]) -> None:
        """Choose tokens by the rows that have come, and tell the caller."""
        if self._strategy is None:
            self._strategy = _strategy_for(self.plan)
        self._strategy.advance(retired)
        stats, live = self.plan.stats, self._strategy.live
        if stats.seconds_to_first_token is None and (not live or any(not h.at_first_choice for h in live)):
            stats.seconds_to_first_token = time.perf_counter() - self._created
        if self._streams and live:
            update = [chunk for progress in self._strategy.progress() if (chunk := self._news(progress))]
            if update:
                self.sent += 1
                self._send(self, update)

    def release(self) -> bool:
        """Free its states, which it can compute again. Return whether it had any."""
        lanes = [lane for hypothesis in self.live for lane in hypothesis.lanes if lane.state is not None]
        for hypothesis in self.live:
            hypothesis.release_draft_lane()
        for lane in lanes:
            lane.release()
        return bool(lanes)

    def finish(self, error: UnspoolError | None = None) -> None:
        if self.finished:
            return
        finished = self._strategy.results() if error is None and self._strategy is not None else []
        self.finished = True
        if finished:
            self.plan.stats.cache_bytes = self.plan.bytes_needed(max(len(result.tokens) for _, result in finished))
        self.plan.stats.seconds = time.perf_counter() - self._created
        self._strategy = None
        self._send(self, Outcome(finished, error))

    def _news(self, progress: Progress) -> Chunk | None:
        index, hypothesis, tokens, text = progress
        if hypothesis.closed_at is not None or hypothesis.broke_ban:
            return None  # The rest waits for the result, which says what of it counts.
        first, characters = self._given[index, "tokens"], self._given[index, "text"]
        if tokens <= first and len(text or "") <= characters:
            return None
        self._given[index, "tokens"], self._given[index, "text"] = max(first, tokens), max(characters, len(text or ""))
        new = slice(first, tokens)
        return Chunk(
            index,
            text and text[characters:],
            hypothesis.output[new],
            hypothesis.logprobs[new] if self.plan.wants_logprobs else None,
            hypothesis.top_logprobs[new] if self.plan.options.logprobs else None,
            hypothesis.trace[new],
        )


def _strategy_for(plan: Plan) -> Strategy:
    if plan.only_logits:
        return NextLogits(plan)
    if plan.options.particles:
        return Particles(plan)
    return BeamSearch(plan) if plan.options.beams > 1 else Sampler(plan)


Update = list[Chunk]

"""One request inside the loop, and what it sends back to its caller."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from unspool.engine.worker import Worker
from unspool.errors import UnspoolError
from unspool.results import Chunk, Result, Stats
from unspool.strategies.beams import BeamSearch
from unspool.strategies.hypothesis import Hypothesis, Steps
from unspool.strategies.next_logits import NextLogits
from unspool.strategies.particles import Particles
from unspool.strategies.plan import Plan
from unspool.strategies.sampling import Sampler
from unspool.strategies.sequence import Sequence
from unspool.strategies.strategy import Progress, Strategy

_PATIENCE = 0.02
"""The seconds that a step waits for one request's tasks: far more than masks take, and less than a reader notices."""
_SHORT_PATIENCE = 0.002
"""For a request whose last task alone took longer than that, since its next is likely to."""
MOST_UNREAD = 64
"""Steps that a stream may run ahead of its reader."""
RESUMES_AT = 8
"""A paused stream waits until its reader has nearly caught up, as resuming may mean computing its state again."""


class Outcome(NamedTuple):
    """A finished job's hypotheses. Parsing a value can be slow, so that is left to the caller's thread."""

    finished: list[tuple[Hypothesis, Result]]
    error: UnspoolError | None


Send: TypeAlias = Callable[["Job", list[Chunk] | Outcome], None]


class Job:
    def __init__(self, plan: Plan, place: int, send: Send) -> None:
        self.plan = plan
        self.place = place
        """Among the requests of its call."""
        self.stats = Stats(prompt_tokens=len(plan.given_prompt))
        self.cancelled = False
        self.finished = False
        self.suspect = False
        """A model call that it was part of has raised, so it runs alone until it gets a row."""
        self.weights_version: object = None
        self.caller: object = send
        """The same for all requests of one call."""
        self.task: Future[Any] | None = None
        """A mask or a search that has overrun. The request sits out the steps until that is done."""
        self.awaits_disk = False
        """It sits out the steps while the beginning of its prompt is looked for on disk, or read."""
        self.was_deferred = False
        self.cached_length: int | None = None
        """How much of its prompt the prefix cache held when the scheduler first looked."""
        self.sent = self.read = 0
        """How many messages the loop has sent, and the caller has read. Each is written by one thread only."""
        self._paused = False
        self._send = send
        self._strategy: Strategy | None = None
        self._steps: Steps[None] | None = None
        self._last_task_seconds = 0.0
        self._given: dict[int, tuple[int, int]] = {}
        """How many tokens and characters of each candidate a stream has been sent."""
        self._created = time.perf_counter()

    @property
    def live(self) -> list[Hypothesis]:
        """The hypotheses that take part in a step."""
        return [] if self._strategy is None or self.task is not None else self._strategy.live

    @property
    def sequences(self) -> int:
        """How many count towards `max_sequences`. Before its first choice, a search counts as its full width."""
        if self._strategy is None or self.stats.seconds_to_first_token is None:
            return self.plan.sequences
        return min(self.plan.sequences, len(self._strategy.live) * len(self.plan.branches))

    @property
    def retired(self) -> list[Sequence]:
        return [] if self._strategy is None else self._strategy.retired

    @property
    def paused(self) -> bool:
        self._paused = self.sent - self.read >= (RESUMES_AT + 1 if self._paused else MOST_UNREAD)
        return self._paused

    def pending_by_branch(self) -> Iterator[list[Sequence]]:
        """The sequences that wait for the model, by branch, since only those of one branch can share a state."""
        for sequences in zip(*(hypothesis.sequences for hypothesis in self.live), strict=True):
            if pending := [sequence for sequence in sequences if sequence.pending]:
                yield pending

    def advance(self, worker: Worker) -> bool:
        """Choose tokens until the request waits for the model or for a task. Return whether it is over."""
        if self._strategy is None or self._steps is None:
            self._strategy = _strategy_for(self.plan)(self.plan, self.stats)
            self._steps = self._strategy.run()
        is_over = self._resume(self._steps, worker)
        is_untimed = self.stats.seconds_to_first_token is None
        if is_untimed and (is_over or not all(hypothesis.at_first_choice for hypothesis in self.live)):
            self.stats.seconds_to_first_token = time.perf_counter() - self._created
        if self.plan.streams and self.live:
            chunks = [chunk for progress in self._strategy.progress() if (chunk := self._news(progress))]
            if chunks:
                self.sent += 1
                self._send(self, chunks)
        return is_over

    def next_chunk(self, index: int, hypothesis: Hypothesis, tokens: int, text: str | None) -> Chunk:
        """What a stream has not yet been given of a candidate's first tokens and of their text."""
        given_tokens, given_characters = self._given.get(index, (0, 0))
        self._given[index] = max(given_tokens, tokens), max(given_characters, len(text or ""))
        new = slice(given_tokens, tokens)
        chunk = Chunk(index, text and text[given_characters:], hypothesis.output[new], trace=hypothesis.trace[new])
        if hypothesis.logprobs is not None and self.plan.wants_logprobs:
            chunk.logprobs = hypothesis.logprobs.values[new]
            chunk.top_logprobs = hypothesis.logprobs.top[new] if self.plan.options.logprobs else None
        return chunk

    def retire_leader(self) -> None:
        """Offer what it has computed to the prefix cache. One hypothesis is enough, since all share the prompt."""
        leader = next((each for each in self._hypotheses if each.sequence.state is not None), None)
        for sequence in leader.sequences if leader else ():
            sequence.drop_drafts()
            self.retired.append(sequence)

    def release_retired(self) -> None:
        while self.retired:
            self.retired.pop().release()

    def release(self) -> bool:
        """Free its states, which it can compute again. Return whether it had any."""
        had_states = any(sequence.state is not None for each in self._hypotheses for sequence in each.sequences)
        for hypothesis in self._hypotheses:
            hypothesis.release()
        return had_states

    def finish(self, error: UnspoolError | None = None) -> None:
        if self.finished:
            return
        finished = self._strategy.results() if error is None and self._strategy is not None else []
        self.finished = True
        if finished:
            self.stats.cache_bytes = self.plan.bytes_needed(max(len(result.tokens) for _, result in finished))
        self.stats.seconds = time.perf_counter() - self._created
        self._strategy = self._steps = self.task = None
        self._send(self, Outcome(finished, error))

    @property
    def _hypotheses(self) -> list[Hypothesis]:
        return [] if self._strategy is None else self._strategy.live

    def _resume(self, steps: Steps[None], worker: Worker) -> bool:
        task, self.task = self.task, None
        deadline = time.perf_counter() + (_SHORT_PATIENCE if self._last_task_seconds > _PATIENCE else _PATIENCE)
        while True:
            result = task and task.result()
            try:
                work = steps.send(result)
            except StopIteration:
                return True
            if work is None:
                return False
            task = worker.run(partial(self._timed, work), deadline - time.perf_counter())
            if not task.done():
                self.task = task
                return False

    def _timed(self, work: Callable[[], Any]) -> Any:
        started = time.perf_counter()
        result = work()
        self._last_task_seconds = time.perf_counter() - started
        return result

    def _news(self, progress: Progress) -> Chunk | None:
        index, hypothesis, tokens, text = progress
        if hypothesis.rules.closed_at is not None or hypothesis.rules.broke_ban:
            return None  # The rest waits for the result, which says what of it counts.
        chunk = self.next_chunk(index, hypothesis, tokens, text)
        if not chunk.tokens and not chunk.text:
            return None
        latest = hypothesis.partial
        while latest is not None and (latest.tokens > tokens or latest.characters > len(text or "")):
            latest = latest.previous
        if latest is not None:
            chunk.value = latest.value  # The caller's side takes from it what is new.
            latest.previous = None  # No later chunk needs an earlier one.
        return chunk


def _strategy_for(plan: Plan) -> type[Strategy]:
    if plan.task == "logits":
        return NextLogits
    if plan.options.particles:
        return Particles
    return BeamSearch if plan.options.beams > 1 else Sampler

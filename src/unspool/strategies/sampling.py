"""Greedy decoding, sampling and scoring: candidates that advance independently."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from unspool.constraints.protocol import Lookahead
from unspool.results import Result, Stats
from unspool.strategies.choosing import draws, take_first, take_forced_run
from unspool.strategies.hypothesis import Hypothesis, Steps
from unspool.strategies.lookahead import Scouting
from unspool.strategies.plan import Plan
from unspool.strategies.processing import request_rows
from unspool.strategies.strategy import Progress, Strategy


class Sampler(Strategy):
    def __init__(self, plan: Plan, stats: Stats) -> None:
        super().__init__(plan, stats)
        self._candidates = self.live.copy()

    def run(self) -> Steps[None]:
        waiting = [self._decode(index) for index in range(len(self._candidates))]
        while waiting := (yield from _until_all_wait(waiting)):
            yield None

    def _decode(self, index: int) -> Steps[None]:
        hypothesis = self._candidates[index]
        while True:
            hypothesis.read_rows()
            yield from take_forced_run(hypothesis)
            if hypothesis.done:
                break
            if hypothesis.finish_reason is None and hypothesis.has_logits:
                hypothesis = self._candidates[index] = yield from self._choose(hypothesis)
            else:
                request_rows(hypothesis)
                yield None
        self.live.remove(hypothesis)
        self.retired += hypothesis.sequences

    def _choose(self, hypothesis: Hypothesis) -> Steps[Hypothesis]:
        """Return the hypothesis that goes on, which after a look ahead may be another."""
        tokens = draws(hypothesis)
        first = next(tokens, None)
        if first is None:
            hypothesis.finish("stop")
            return hypothesis
        kind = hypothesis.rules.lookahead(first)
        # A sample keeps the distribution that the mask gives it, so only a greedy choice compares paths.
        if kind is None or (kind is Lookahead.COMPARE and hypothesis.plan.sampling.temperature):
            yield from take_first(hypothesis, chain([first], tokens))
            return hypothesis
        return (yield from Scouting(hypothesis, self.live).run(kind, first, tokens))

    def progress(self) -> Iterator[Progress]:
        for hypothesis in self._candidates:
            # Text waits for the log-probabilities of its tokens, so that they come in one chunk.
            if hypothesis.scored == len(hypothesis.output):
                text = None
                if (detokenizer := hypothesis.detokenizer) is not None:
                    text = detokenizer.text if hypothesis.done else detokenizer.safe_text()
                yield Progress(hypothesis.index, hypothesis, len(hypothesis.output), text)

    def results(self) -> list[tuple[Hypothesis, Result]]:
        return [(hypothesis, hypothesis.result()) for hypothesis in self._candidates]


def _until_all_wait(decodings: list[Steps[None]]) -> Steps[list[Steps[None]]]:
    """Resume each until it is over or waits for the model, and return those that wait.

    Their slow functions go to the worker together, so that all of them can run while the model serves other requests.
    """
    waiting = []
    results: list[Any] = [None] * len(decodings)
    while decodings:
        tasks = {}
        for decoding, result in zip(decodings, results, strict=True):
            try:
                work = decoding.send(result)
            except StopIteration:
                continue
            if work is None:
                waiting.append(decoding)
            else:
                tasks[decoding] = work
        decodings = list(tasks)
        if tasks:
            results = yield partial(_call_all, list(tasks.values()))
    return waiting


def _call_all(functions: list[Callable[[], Any]]) -> list[Any]:
    return [function() for function in functions]

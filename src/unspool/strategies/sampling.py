"""Greedy decoding, sampling and scoring: candidates that advance independently."""

from collections.abc import Iterator
from itertools import chain

from unspool.constraints.protocol import Lookahead
from unspool.results import Result
from unspool.strategies.choosing import draws, take_first, take_forced_run
from unspool.strategies.hypothesis import Hypothesis
from unspool.strategies.lane import Lane
from unspool.strategies.lookahead import Scouting, Steps
from unspool.strategies.plan import Plan
from unspool.strategies.strategy import Progress, Strategy


class Sampler(Strategy):
    def __init__(self, plan: Plan) -> None:
        self._candidates = [Hypothesis(plan, index) for index in range(len(plan.prefixes))]
        self.live = self._candidates.copy()
        self._unfinished = list(range(len(self._candidates)))
        self._lookaheads: dict[int, Steps[Hypothesis]] = {}
        """By the index of the candidate that waits for each."""

    def advance(self, retired: list[Lane]) -> None:
        done = set()
        for index in self._unfinished:
            self._advance(index)
            if self._candidates[index].done:
                done.add(self._candidates[index])
        if done:
            retired += [lane for hypothesis in self.live if hypothesis in done for lane in hypothesis.lanes]
            self.live[:] = [hypothesis for hypothesis in self.live if hypothesis not in done]
            self._unfinished = [index for index in self._unfinished if self._candidates[index] not in done]

    def _advance(self, index: int) -> None:
        while not self._waits_for_scout(index):
            hypothesis = self._candidates[index]
            hypothesis.read_rows()
            take_forced_run(hypothesis)
            if hypothesis.finish_reason is not None or not hypothesis.has_logits:
                hypothesis.ask()
                return
            self._choose(hypothesis)

    def _choose(self, hypothesis: Hypothesis) -> None:
        tokens = draws(hypothesis)
        if (first := next(tokens, None)) is None:
            hypothesis.stop_if_complete()
            return
        kind = hypothesis.lookahead(first)
        if kind is Lookahead.COMPARE and hypothesis.plan.sampling.temperature:
            kind = None  # A sample keeps the distribution that the mask gives it.
        if kind is None:
            take_first(hypothesis, chain([first], tokens))
        else:
            self._lookaheads[hypothesis.index] = Scouting(hypothesis, self.live).run(kind, first, tokens)

    def _waits_for_scout(self, index: int) -> bool:
        if index not in self._lookaheads:
            return False
        try:
            next(self._lookaheads[index])
        except StopIteration as finished:
            self._candidates[index] = finished.value
            del self._lookaheads[index]
            return False
        return True

    def progress(self) -> Iterator[Progress]:
        for hypothesis in self._candidates:
            text = None
            if (transcript := hypothesis.transcript) is not None:
                # Text waits for the log-probabilities of its tokens, so that they come in one chunk.
                lags = hypothesis.scored < len(hypothesis.output)
                text = transcript.text if hypothesis.done else "" if lags else transcript.safe_text()
            caught_up = hypothesis.scored == len(hypothesis.output)
            yield Progress(hypothesis.index, hypothesis, len(hypothesis.output) if caught_up else 0, text)

    def results(self) -> list[tuple[Hypothesis, Result]]:
        return [(hypothesis, hypothesis.result()) for hypothesis in self._candidates]

"""Beam search, ranked and ended as in transformers."""

import heapq
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple, cast

from unspool.constraints.protocol import Lookahead
from unspool.results import Result
from unspool.strategies.choosing import legal_scores, take_forced_run, unmasked_draw
from unspool.strategies.hypothesis import WAY_OUT, Hypothesis, not_finite
from unspool.strategies.lane import Lane
from unspool.strategies.plan import Plan
from unspool.strategies.shaping import nothing_left
from unspool.strategies.strategy import Progress, SharedStart, Strategy

_MOST_ENDINGS_A_BEAM = 8
"""Bounds a step's work where nearly every token would end its hypothesis."""


class _Child(NamedTuple):
    total: float
    """The sum of its log-probabilities after guidance and penalties."""
    hypothesis: Hypothesis
    parent: Hypothesis


class BeamSearch(Strategy):
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.live = [Hypothesis(plan, 0)]
        self._totals: list[float] = []
        self._finished: list[tuple[float, Hypothesis]] = []
        self._shared = SharedStart()

    def advance(self, retired: list[Lane]) -> None:
        if not self._totals:
            self._begin(retired)
        if self._totals and self.live and all(beam.has_logits for beam in self.live):
            self._step(retired)
        for beam in self.live:
            beam.ask()

    def progress(self) -> Iterator[Progress]:
        if self._totals:
            yield from self._shared.progress(self.live + [hypothesis for _, hypothesis in self._finished])

    def results(self) -> list[tuple[Hypothesis, Result]]:
        results = []
        for rank_score, hypothesis in self._finished[: self._plan.options.n]:
            results.append((hypothesis, hypothesis.result()))
            results[-1][1].rank_score = rank_score
        return results

    def _begin(self, retired: list[Lane]) -> None:
        """While there is one hypothesis, nothing competes with its forced tokens, so they go in one call."""
        root = self.live[0]
        take_forced_run(root)
        root.read_rows()
        if root.scored < len(root.output):
            return
        self._totals = [sum(value for step, value in enumerate(root.logprobs) if not self._is_given(root, step))]
        if root.finish_reason is not None:
            self._keep_finished(self._totals[0], root)
            retired += root.lanes
            self.live = []

    def _is_given(self, beam: Hypothesis, step: int) -> bool:
        """Tokens that the model's own defaults force count as certain, as in transformers."""
        return step < self._plan.unranked or (step >= len(beam.prefix) and step in self._plan.forced)

    def _step(self, retired: list[Lane]) -> None:
        width, parents = self._plan.options.beams, self.live
        at_limit = len(parents[0].output) + 1 >= self._plan.budget
        survivors: list[_Child] = []
        for rank, child in enumerate(self._best_children()):
            if child.hypothesis.finish_reason is None:
                survivors.append(child)
            elif rank < width:
                self._keep_finished(child.total, child.hypothesis)
            if len(survivors) == width or rank + 1 >= width * (1 if at_limit else _MOST_ENDINGS_A_BEAM):
                break
        if not survivors and not self._finished:
            raise nothing_left(len(parents[0].output))
        if survivors and self._cannot_improve(survivors[0]):
            survivors = []
        self.live = parents + [child.hypothesis for child in survivors]  # If a fork raises, all are released.
        _hand_down_states(survivors)
        if not survivors:
            retired += parents[0].lanes
        for parent in parents if survivors else parents[1:]:
            for lane in parent.lanes:
                lane.release()
        self.live = [child.hypothesis for child in survivors]
        self._totals = [child.total for child in survivors] or self._totals

    def _best_children(self) -> Iterator[_Child]:
        """All beams' children, best first, each made only when its turn comes."""
        offers = [self._offers(beam) for beam in self.live]
        heap: list[tuple[float, int, int]] = []

        def next_offer(number: int) -> None:
            if (offer := next(offers[number], None)) is not None:
                heapq.heappush(heap, (-(self._totals[number] + offer[1]), number, offer[0]))

        refusals, has_child = [0] * len(offers), [False] * len(offers)
        for number in range(len(offers)):
            next_offer(number)
        while heap:
            cost, number, token = heapq.heappop(heap)
            parent = self.live[number]
            child = parent.twin()
            if token == WAY_OUT:
                child.take_way_out()
            elif not child.take(token, forced=token == parent.forced_token()):
                parent.closed_at = child.closed_at
                refusals[number] += 1
                waiting = len(heap)
                if refusals[number] < self._plan.most_refusals:
                    next_offer(number)
                if len(heap) == waiting and not has_child[number]:
                    heapq.heappush(heap, (-(self._totals[number] + _way_out_logprob(parent)), number, WAY_OUT))
                continue
            has_child[number] = True
            yield _Child(-cost, child, parent)
            if token != WAY_OUT:
                next_offer(number)

    def _offers(self, beam: Hypothesis) -> Iterator[tuple[int, float]]:
        """A beam's possible next tokens with their scores, best first."""
        step, ops = len(beam.output), self._plan.backend.row_ops
        if (forced := beam.forced_token()) is not None:
            yield forced, 0.0 if self._is_given(beam, step) else beam.logprob(step, forced)
            return
        row = legal_scores(beam, searching=True)
        assert row is not None
        if beam.is_guided or self._plan.options.logits_processors:
            normaliser = ops.log_normaliser(row)
            if math.isnan(normaliser) or normaliser == math.inf:
                raise not_finite(step)
        given, count = 0, self._plan.options.beams + 2
        while True:
            tokens, scores = ops.top(row, count)
            for token, score in zip(tokens[given:], scores[given:], strict=True):
                # Tokens that may well lead nowhere must not fill the beam, unless the model itself wants one.
                if beam.lookahead(token) is not Lookahead.CONFIRM or (
                    token == tokens[0] and token == unmasked_draw(beam)
                ):
                    yield token, score
            if len(tokens) < count:
                return
            given, count = count, count * 4

    def _rank(self, total: float, length: int) -> float:
        return float(total / max(1, length - self._plan.unranked) ** self._plan.options.length_penalty)

    def _keep_finished(self, total: float, hypothesis: Hypothesis) -> None:
        rank_score = self._rank(total, len(hypothesis.output))
        finished = sorted([*self._finished, (rank_score, hypothesis)], key=lambda entry: -entry[0])
        best = {_meaning(entry[1]): entry for entry in reversed(finished)}
        finished = [entry for entry in finished if any(entry is kept for kept in best.values())]
        self._finished = finished[: self._plan.options.beams]

    def _cannot_improve(self, best: _Child) -> bool:
        options = self._plan.options
        if len(self._finished) < options.beams:
            return False
        if options.early_stopping is True:
            return True
        looks_ahead = options.early_stopping == "never" and options.length_penalty > 0
        length = self._plan.budget if looks_ahead else len(best.hypothesis.output)
        return self._rank(best.total, length) <= self._finished[-1][0]


def _meaning(beam: Hypothesis) -> Hashable:
    """One string has many token paths, and one call many spellings. Of beams that mean the same, the best is kept."""
    if beam.guide is None:
        return beam
    if (meaning := getattr(beam.guide.state, "meaning", None)) is not None:
        return cast(Hashable, meaning)
    return beam.transcript and beam.transcript.text if beam.guide.constraint.textual else beam


def _way_out_logprob(beam: Hypothesis) -> float:
    token = beam.way_out()
    return 0.0 if token is None else beam.logprob(len(beam.output), token)


def _hand_down_states(children: list[_Child]) -> None:
    """A parent's first child takes its states, and the others fork them."""
    heirs: dict[int, Hypothesis] = {}
    for _, child, parent in children:
        heir = heirs.setdefault(id(parent), child)
        for lane, parents, heirs_lane in zip(child.lanes, parent.lanes, heir.lanes, strict=True):
            if heir is child:
                lane.state, parents.state = parents.state, None
            elif heirs_lane.state is not None:
                lane.state = lane.backend.fork(heirs_lane.state, heirs_lane.state.length)

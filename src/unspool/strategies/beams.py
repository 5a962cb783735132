"""Beam search, ranked and ended as in transformers."""

import heapq
import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

from unspool.constraints.protocol import Lookahead
from unspool.results import Result, Stats
from unspool.strategies.choosing import COMPLETION, check_not_blanked, legal_scores, take_forced_run, unmasked_draw
from unspool.strategies.hypothesis import Hypothesis, Steps
from unspool.strategies.plan import Plan
from unspool.strategies.processing import is_guided, nothing_left, request_rows, wait_for_logits
from unspool.strategies.sequence import not_finite
from unspool.strategies.strategy import Progress, Strategy

_MOST_ENDINGS_A_BEAM = 8
"""Bounds a step's work where nearly every token would end its hypothesis."""


class _Child(NamedTuple):
    total: float
    """The sum of its log-probabilities after guidance and penalties."""
    hypothesis: Hypothesis
    parent: Hypothesis


class BeamSearch(Strategy):
    def __init__(self, plan: Plan, stats: Stats) -> None:
        super().__init__(plan, stats)
        self._totals: list[float] = []
        self._finished: list[tuple[float, Hypothesis]] = []

    def run(self) -> Steps[None]:
        yield from self._begin()
        while self.live:
            yield from wait_for_logits(self.live)
            yield from self._step()

    def progress(self) -> Iterator[Progress]:
        if self._totals:
            yield from self._shared_start(self.live + [hypothesis for _, hypothesis in self._finished])

    def results(self) -> list[tuple[Hypothesis, Result]]:
        best = self._finished[: self.plan.options.n]
        return [(beam, replace(beam.result(), rank_score=rank_score)) for rank_score, beam in best]

    def _begin(self) -> Steps[None]:
        """While there is one hypothesis, nothing competes with its forced tokens, so they go in one call."""
        root = self.live[0]
        yield from take_forced_run(root)
        while root.scored < len(root.output):
            request_rows(root)
            yield None
            root.read_rows()
        assert root.logprobs is not None
        self._totals = [sum(value for step, value in enumerate(root.logprobs.values) if not _is_given(root, step))]
        if root.finish_reason is not None:
            self._keep_finished(self._totals[0], root)
            self.retired += root.sequences
            self.live = []

    def _step(self) -> Steps[None]:
        width, parents = self.plan.options.beams, self.live
        at_limit = len(parents[0].output) + 1 >= self.plan.budget
        children = _Children(parents, self._totals)
        survivors: list[_Child] = []
        for rank in range(width if at_limit else width * _MOST_ENDINGS_A_BEAM):
            child = yield from children.next_best()
            if child is None:
                break
            if child.hypothesis.finish_reason is None:
                survivors.append(child)
            elif rank < width:
                self._keep_finished(child.total, child.hypothesis)
            if len(survivors) == width:
                break
        if not survivors and not self._finished:
            raise nothing_left(len(parents[0].output))
        if survivors and self._cannot_improve(survivors[0]):
            survivors = []
        self.live = parents + [child.hypothesis for child in survivors]  # If a fork raises, all are released.
        _hand_down_states(survivors)
        if not survivors:
            self.retired += parents[0].sequences
        for parent in parents if survivors else parents[1:]:
            parent.release()
        self.live = [child.hypothesis for child in survivors]
        self._totals = [child.total for child in survivors] or self._totals

    def _rank(self, total: float, length: int) -> float:
        return float(total / max(1, length - self.plan.model_rules.unranked) ** self.plan.options.length_penalty)

    def _keep_finished(self, total: float, hypothesis: Hypothesis) -> None:
        rank_score = self._rank(total, len(hypothesis.output))
        best: dict[Hashable, tuple[float, Hypothesis]] = {}
        for entry in sorted([*self._finished, (rank_score, hypothesis)], key=lambda entry: -entry[0]):
            best.setdefault(_meaning(entry[1]), entry)
        self._finished = list(best.values())[: self.plan.options.beams]

    def _cannot_improve(self, best: _Child) -> bool:
        options = self.plan.options
        if len(self._finished) < options.beams:
            return False
        if options.early_stopping is True:
            return True
        looks_ahead = options.early_stopping == "never" and options.length_penalty > 0
        length = self.plan.budget if looks_ahead else len(best.hypothesis.output)
        return self._rank(best.total, length) <= self._finished[-1][0]


class _Children:
    """All beams' children, best first. Each is made only when its turn comes."""

    def __init__(self, beams: list[Hypothesis], totals: list[float]) -> None:
        self._beams = beams
        self._totals = totals
        self._tokens = [_next_tokens(beam) for beam in beams]
        self._refusals = [0] * len(beams)
        self._has_child = [False] * len(beams)
        self._heap: list[tuple[float, int, int]] = []
        """The cost, the beam's number and the token of each beam's best child that has not been made."""
        for number in range(len(beams)):
            self._push_next(number)

    def next_best(self) -> Steps[_Child | None]:
        while self._heap:
            cost, number, token = heapq.heappop(self._heap)
            parent = self._beams[number]
            child = parent.fork()
            if token == COMPLETION:
                yield from child.follow_completion()
                return _Child(-cost, child, parent)
            is_forced = token == parent.rules.forced_token()
            if not is_forced:
                check_not_blanked(parent, token)
            if (yield from child.take(token, forced=is_forced)):
                self._has_child[number] = True
                self._push_next(number)
                return _Child(-cost, child, parent)

            parent.rules.closed_at = child.rules.closed_at
            self._refusals[number] += 1
            has_more = self._refusals[number] < parent.plan.most_refusals and self._push_next(number)
            if not has_more and not self._has_child[number]:
                last_resort = yield parent.rules.completion_token
                self._push(number, COMPLETION, 0.0 if last_resort is None else parent.row.logprob(last_resort))
        return None

    def _push_next(self, number: int) -> bool:
        """Return whether the beam had another token."""
        scored = next(self._tokens[number], None)
        if scored is not None:
            self._push(number, *scored)
        return scored is not None

    def _push(self, number: int, token: int, score: float) -> None:
        heapq.heappush(self._heap, (-(self._totals[number] + score), number, token))


def _next_tokens(beam: Hypothesis) -> Iterator[tuple[int, float]]:
    """A beam's possible next tokens with their scores, best first."""
    step, options, ops = len(beam.output), beam.plan.options, beam.plan.backend.row_ops
    if (forced := beam.rules.forced_token()) is not None:
        yield forced, 0.0 if _is_given(beam, step) else beam.row.logprob(forced)
        return
    row = legal_scores(beam, searching=True)
    assert row is not None
    # Under a constraint, a beam that the model resists must not look as good as any other.
    renormalises = beam.plan.model_rules.renormalises and beam.rules.is_free
    if renormalises or is_guided(beam) or options.logits_processors:
        normaliser = ops.log_normaliser(row)
        if math.isnan(normaliser) or normaliser == math.inf:
            raise not_finite(step)
        if renormalises and normaliser > -math.inf:
            row = row - normaliser
    given, count = 0, options.beams + 2
    while True:
        tokens, scores = ops.top(row, count)
        for token, score in zip(tokens[given:], scores[given:], strict=True):
            # Tokens that may well lead nowhere must not fill the beam, unless the model itself wants one.
            is_doubtful = beam.rules.lookahead(token) is Lookahead.CONFIRM
            if not is_doubtful or (token == tokens[0] and token == unmasked_draw(beam)):
                yield token, score
        if len(tokens) < count:
            return
        given, count = count, count * 4


def _is_given(beam: Hypothesis, step: int) -> bool:
    """Tokens that the model's own defaults force count as certain, as in transformers."""
    model_rules = beam.plan.model_rules
    return step < model_rules.unranked or (step >= len(beam.rules.prefix) and step in model_rules.forced)


def _meaning(beam: Hypothesis) -> Hashable:
    """One string has many token paths, and one call many spellings. Of beams that mean the same, the best is kept."""
    guide = beam.rules.guide
    if guide is None:
        return beam
    if (meaning := guide.state.meaning) is not None:
        return meaning
    return beam.detokenizer and beam.detokenizer.text if guide.constraint.textual else beam


def _hand_down_states(children: list[_Child]) -> None:
    """A parent's first child takes its states, and the others fork them."""
    heirs: dict[Hypothesis, Hypothesis] = {}
    for _, child, parent in children:
        if parent in heirs:
            child.fork_states(heirs[parent])
            continue
        heirs[parent] = child
        for sequence, parents in zip(child.sequences, parent.sequences, strict=True):
            sequence.state, parents.state = parents.state, None

"""Looks ahead where a mask alone would spoil the answer, since a token is legal but was meant for other words.

The candidate waits while a scout, a fork of it, goes on. So nothing is ever taken back from a stream. Scouts are
ordinary hypotheses to the loop.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

import numpy as np

from unspool.constraints.protocol import Lookahead
from unspool.constraints.vocabulary import vocabulary_for
from unspool.strategies.choosing import draws, take_first, take_forced, unmasked_draw
from unspool.strategies.hypothesis import Hypothesis, Steps
from unspool.strategies.processing import process_logits, request_rows

_TOLERATED_GAP = 6.0
"""In logits. A model that means an option still often prefers a synonym or another ending for it, by up to this."""
_NO_FURTHER_WORD = r"(?! ?[\w\ufffd]| \Z)"
_MOST_ROLLOUTS = 8
_DRAFT_TOKENS = 1024
"""A free answer that rambles on is read only this far, unless most of it is still a valid value."""
_MOSTLY = 0.8


class Scouting:
    """One candidate's look ahead. `live` is the strategy's list, through which the loop feeds and frees the scouts."""

    def __init__(self, candidate: Hypothesis, live: list[Hypothesis]) -> None:
        self._candidate = candidate
        self._live = live

    def run(self, kind: Lookahead, first: int, others: Iterator[int]) -> Steps[Hypothesis]:
        """Take at least one token, given the candidate's draws. Return the hypothesis that goes on in its place."""
        candidate = self._candidate
        for sequence in candidate.sequences:
            sequence.drop_drafts()
        if kind is Lookahead.CONFIRM:
            winner = yield from self._confirm(first)
        elif kind is Lookahead.COMPARE:
            winner = yield from self._compare(chain([first], others))
        else:
            winner = yield from self._align()
            others = chain([first], others)
        if winner is None:
            yield from take_first(candidate, others)
            return candidate
        if winner is not candidate:
            winner.is_scout = False
            self._dismiss(candidate)
        return winner

    def _confirm(self, token: int) -> Steps[Hypothesis | None]:
        """Keep a token such as the 3 of 3.2e-08, under a maximum of 1, only if the model writes the rest unprompted."""
        scout = self._scout()
        while token in (scout.rules.legal() or ()) and (yield from scout.take(token)):
            assert scout.rules.guide is not None
            if not scout.rules.guide.state.is_tentative:
                return scout
            yield from _next_row(scout)
            token = unmasked_draw(scout)
        self._candidate.rules.note_closing(scout.rules.closed_at is not None)
        self._dismiss(scout)
        return None

    def _compare(self, tokens: Iterator[int]) -> Steps[Hypothesis | None]:
        """Follow each first token to its end, best first, until no later one can cost less.

        A path costs its first token's gap below the best legal one, and what the model resists of the rest. So the
        greedy path wins outright unless the constraint has to overrule the model along it.
        """
        candidate, ops = self._candidate, self._candidate.plan.backend.row_ops
        row = process_logits(candidate, candidate.rules.legal())
        best_logit = ops.top(row, 1)[1][0]
        winner, lowest = None, math.inf
        for token in islice(tokens, _MOST_ROLLOUTS):
            cost = best_logit - float(ops.take(row, np.array([token]))[0])
            if cost >= lowest:
                break
            scout = self._scout()
            if (yield from scout.take(token)):
                cost += yield from _resistance(scout, lowest - cost)
            else:
                cost = math.inf
                if winner is None:
                    candidate.rules.closed_at = scout.rules.closed_at
            loser: Hypothesis | None = scout
            if cost < lowest or (winner is None and scout.finish_reason is not None):
                loser, winner, lowest = winner, scout, cost
            if loser is not None:
                self._dismiss(loser)
        return winner

    def _align(self) -> Steps[Hypothesis | None]:
        """Let the model answer freely, and write the valid value that is nearest to that answer."""
        candidate, guide = self._candidate, self._candidate.rules.guide
        assert guide is not None and candidate.detokenizer is not None
        start, characters = len(candidate.output), len(candidate.detokenizer.text)
        scout = self._scout()
        scout.rules.lift_constraint()
        while True:
            yield from _next_row(scout)
            yield from take_first(scout, draws(scout))
            length = len(scout.output) - start
            if scout.finish_reason is not None or length % _DRAFT_TOKENS == 0:
                assert scout.detokenizer is not None
                answer = scout.detokenizer.text[characters:]
                tokens = (yield partial(guide.constraint.nearest, guide.setup, answer)) or []
                if scout.finish_reason is not None or len(tokens) < _MOSTLY * length:
                    break
        self._dismiss(scout)
        if scout.finish_reason == "length":
            candidate.rules.closed_at = start
        for token in tokens:
            if candidate.rules.is_banned(token) or not (yield from candidate.take(token, forced=True)):
                break
            if candidate.finish_reason is not None:
                return candidate
        if len(candidate.output) == start:
            return None
        if candidate.rules.has_value:
            candidate.finish("stop")
        return candidate

    def _scout(self) -> Hypothesis:
        scout = self._candidate.fork()
        scout.is_scout = True
        self._live.append(scout)
        scout.fork_states(self._candidate)
        return scout

    def _dismiss(self, hypothesis: Hypothesis) -> None:
        hypothesis.release()
        self._live.remove(hypothesis)


def _resistance(scout: Hypothesis, enough: float) -> Steps[float]:
    """Decode greedily, and sum how far beyond the tolerated gap each token, and the end, lay below the model's best."""
    assert scout.rules.guide is not None
    ops, total = scout.plan.backend.row_ops, 0.0
    while total < enough:
        if not scout.has_logits and not scout.sequence.drafts and scout.finish_reason is None:
            for sequence in scout.sequences:  # One step then gives the rows of a whole forced run.
                sequence.draft(
                    [int(token) for token in scout.rules.guide.forced()[: scout.plan.budget - len(scout.output)]]
                )
        yield from _next_row(scout)
        step, row = len(scout.output), process_logits(scout, None)
        best = ops.top(row, 1)[1][0]
        if scout.finish_reason is None:
            forced = scout.rules.forced_token()
            yield from take_first(scout, draws(scout)) if forced is None else take_forced(scout, forced)
        if len(scout.output) == step or scout.stop_reason is not None:
            # "A" was not meant if the model goes on with "good". After a full stop, it may well have been.
            ends = ops.take(row, vocabulary_for(scout.rules.guide.setup).starting_like(_NO_FURTHER_WORD).ids)
            return total + max(0.0, best - float(ends.max(initial=-math.inf)) - _TOLERATED_GAP)
        total += max(0.0, best - float(ops.take(row, np.array(scout.output[-1:]))[0]) - _TOLERATED_GAP)
    return total


def _next_row(scout: Hypothesis) -> Steps[None]:
    while not scout.has_logits:
        request_rows(scout)
        if scout.finish_reason is not None:  # A finished hypothesis requests no next row by itself.
            for sequence in scout.sequences:
                sequence.want(len(scout.output), len(scout.output) + 1)
                sequence.vocab = None
        yield None

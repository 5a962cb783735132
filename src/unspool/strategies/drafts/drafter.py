"""Choose among the sources' guesses those that are worth their rows."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from unspool.backends.protocol import Backend
from unspool.strategies.drafts.cost import StepCost
from unspool.strategies.drafts.model import CHANCE, DraftModel
from unspool.strategies.drafts.recall import Recall
from unspool.strategies.drafts.source import Guess, Hints, Source, Wish
from unspool.strategies.hypothesis import Hypothesis

_LONGEST_DRAFT = 11
_SUREST = 0.85
_PRIOR_WEIGHT = 2.0
_MEMORY = 0.97
_RETRY_MODEL_EVERY = 32


@dataclass
class _Tally:
    """Recent guesses of one source against the chances that it promised."""

    trials: float = 0.0
    hits: float = 0.0
    promised: float = 0.0

    def add(self, hit: bool, prior: float) -> None:
        self.trials = self.trials * _MEMORY + 1
        self.hits = self.hits * _MEMORY + hit
        self.promised = self.promised * _MEMORY + prior

    def chance(self, prior: float) -> float:
        right = prior * (self.hits + _PRIOR_WEIGHT) / (self.promised + _PRIOR_WEIGHT)
        wrong = (1 - prior) * (self.trials - self.hits + _PRIOR_WEIGHT) / (self.trials - self.promised + _PRIOR_WEIGHT)
        return right / (right + wrong)


class _Offer(NamedTuple):
    source: Source
    guess: Guess
    reach: list[float]
    """The chance that each token is reached and accepted."""


@dataclass
class _Record:
    """How one hypothesis's guesses have fared, drafted or not."""

    offers: list[_Offer] = field(default_factory=list)
    offered_at: int = 0
    model_asked_at: int = -_RETRY_MODEL_EVERY
    tallies: defaultdict[Source, _Tally] = field(default_factory=lambda: defaultdict(_Tally))

    def learn(self, output: list[int]) -> None:
        for source, guess, _ in self.offers:
            for guessed, chance, token in zip(*guess, output[self.offered_at :], strict=False):
                self.tallies[source].add(guessed == token, chance)
                if guessed != token:
                    break
        self.offers, self.offered_at = [], len(output)

    def appraise(self, source: Source, guess: Guess) -> _Offer:
        chances = map(self.tallies[source].chance, guess.chances)
        return _Offer(source, guess, list(itertools.accumulate(chances, operator.mul)))


class Drafter:
    def __init__(self, backend: Backend, fits: Callable[[int], bool], draft_backend: Backend | None) -> None:
        """`fits` says whether the cache has room for so many more bytes."""
        self.cost = StepCost(backend.relative_reads)
        self.recall = Recall()
        self._backend, self._fits = backend, fits
        self._free_sources: list[Source] = [self.recall, Hints()]
        self._model = None if draft_backend is None else DraftModel(draft_backend, fits)
        self._records: WeakKeyDictionary[Hypothesis, _Record] = WeakKeyDictionary()

    def propose(self, hypotheses: Sequence[Hypothesis]) -> None:
        """Add drafts to those that wait for just their next token."""
        break_even = partial(self.cost.break_even, max(1, len(hypotheses)))
        price = break_even()
        wishes = {hypothesis: wish for hypothesis in hypotheses if (wish := _wish(hypothesis, price))}
        for hypothesis in wishes:
            self._records.setdefault(hypothesis, _Record()).learn(hypothesis.output)
        for source in self._free_sources:
            self._ask(source, wishes)
        if self._model is not None:
            lengths = {each: self._model_length(each, wish, len(hypotheses)) for each, wish in wishes.items()}
            self._ask(self._model, {each: Wish(length, 0.0) for each, length in lengths.items() if length})
        for hypothesis in wishes:
            self._draft(hypothesis, break_even)
            self.recall.watch(hypothesis)

    def _ask(self, source: Source, wishes: dict[Hypothesis, Wish]) -> None:
        for hypothesis, guesses in source.guess(wishes).items():
            record = self._records[hypothesis]
            record.offers += [record.appraise(source, guess) for guess in guesses]

    def _model_length(self, hypothesis: Hypothesis, wish: Wish, sequences: int) -> int:
        """How many tokens to ask the draft model for, given what the other sources offer at no cost."""
        record = self._records[hypothesis]
        if self._model is None or not self._model.serves(hypothesis):
            return 0
        if hypothesis.plan.options.speculate != "auto":
            return wish.longest
        price = partial(self.cost.break_even, sequences, drafting_seconds=self._model.seconds_a_call)
        reach = record.appraise(self._model, Guess([], [CHANCE] * wish.longest)).reach
        length = _worthwhile(reach, price)
        if len(hypothesis.output) - record.model_asked_at >= _RETRY_MODEL_EVERY:
            length = max(length, 1)  # Acceptance can be measured only by drafting.
        if sum(reach[:length]) <= max((sum(offer.reach) for offer in record.offers), default=0.0):
            return 0
        record.model_asked_at = len(hypothesis.output)
        return length

    def _draft(self, hypothesis: Hypothesis, break_even: Callable[[int], float]) -> None:
        # A draft model's tokens have been paid for.
        offers = sorted(self._records[hypothesis].offers, key=lambda o: (o.source is not self._model, -sum(o.reach)))
        if not offers:
            return
        is_whole = hypothesis.plan.options.speculate != "auto" or offers[0].source is self._model
        draft = self._known(offers[0].guess.tokens[: None if is_whole else _worthwhile(offers[0].reach, break_even)])
        if not draft:
            return
        for lane in hypothesis.lanes:
            lane.draft(draft)
        hypothesis.plan.stats.drafted_tokens += len(draft)
        hypothesis.ask()
        if not is_whole and self._forks_cheaply(hypothesis):
            self._add_rivals(hypothesis, offers[1:], break_even)

    def _forks_cheaply(self, hypothesis: Hypothesis) -> bool:
        """A recurrent state would have to be written once more for each rival."""
        lane = hypothesis.lane
        is_paged = self._backend.same_bits and self._backend.trimmable_length != 0
        return is_paged and hypothesis.negative is None and len(lane.tokens) - lane.drafts - lane.absorbed == 1

    def _add_rivals(self, hypothesis: Hypothesis, offers: list[_Offer], break_even: Callable[[int], float]) -> None:
        """Make the draft a tree that branches at its root. The back end computes the latest token once for all."""
        lane = hypothesis.lane
        rows, firsts = lane.drafts, {lane.tokens[-lane.drafts]}
        for _, guess, reach in offers:
            draft = self._known(guess.tokens[: _worthwhile(reach, break_even, rows)])
            if not draft or draft[0] in firsts:
                continue
            if not self._fits(len(firsts) * self._backend.bytes_needed(len(lane.tokens) + len(draft), lane.absorbed)):
                return
            lane.add_rival(draft)
            firsts.add(draft[0])
            rows += len(draft)
            hypothesis.plan.stats.drafted_tokens += len(draft)

    def _known(self, tokens: list[int]) -> list[int]:
        return list(itertools.takewhile(lambda token: 0 <= token < self._backend.vocab_size, tokens))


def _wish(hypothesis: Hypothesis, break_even: float) -> Wish | None:
    setting = hypothesis.plan.options.speculate
    if not hypothesis.plan.speculates or (setting == "auto" and break_even > _SUREST):
        return None
    if not (room := _room(hypothesis)):
        return None
    # A source may prove better than its word.
    return Wish(min(room, _LONGEST_DRAFT), break_even / 2) if setting == "auto" else Wish(min(room, setting), 0.0)


def _room(hypothesis: Hypothesis) -> int:
    """How many tokens may be drafted now: none in the middle of a prompt or of an earlier draft."""
    if hypothesis.finish_reason is not None:
        return 0
    for lane in hypothesis.lanes:
        if lane.drafts or lane.rows or lane.state is None or len(lane.tokens) - lane.absorbed > 32:
            return 0
    return max(0, hypothesis.plan.budget - len(hypothesis.output) - 1)


def _worthwhile(reach: Sequence[float], break_even: Callable[[int], float], drafted: int = 0) -> int:
    """How many tokens of a guess pay for their rows."""
    return next((length for length, chance in enumerate(reach) if chance < break_even(drafted + length)), len(reach))

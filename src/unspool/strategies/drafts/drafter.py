"""Choose among the sources' proposals those that are worth their rows."""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

from cachetools import LRUCache

from unspool.backends.protocol import Backend
from unspool.strategies.drafts.cost import StepCost
from unspool.strategies.drafts.head import HeadDrafter
from unspool.strategies.drafts.model import DraftModel
from unspool.strategies.drafts.ngram import DraftRequest, NgramDrafter, Proposal
from unspool.strategies.hypothesis import Hypothesis
from unspool.strategies.processing import request_rows

_LONGEST_DRAFT = 11
_PRIOR_CHANCE = 0.75
"""That of a token from a constraint's hint or from a draft model, until its source has a record."""
_HIGHEST_CHANCE = 0.85
_PRIOR_TRIALS = 2.0
_DECAY = 0.97
_MOST_UNCOMPUTED = 32
_RETRY_MODEL_EVERY = 32
_INHERITED_TRIALS = 6
"""A request takes over this much of the draft model's record in the one before, so its own text soon outweighs it."""
_MOST_SALTS = 32
_Source = Literal["n-grams", "constraint", "model"]


@dataclass
class _Tally:
    """Recent proposals of one source against the chances that it promised."""

    trials: float = 0.0
    hits: float = 0.0
    promised: float = 0.0
    last_hit: bool = False

    def add(self, hit: bool, prior: float) -> None:
        self.last_hit = hit
        self.trials = self.trials * _DECAY + 1
        self.hits = self.hits * _DECAY + hit
        self.promised = self.promised * _DECAY + prior

    def inherited(self) -> "_Tally":
        share = _INHERITED_TRIALS / max(self.trials, _INHERITED_TRIALS)
        return _Tally(self.trials * share, self.hits * share, self.promised * share)

    def chance(self, prior: float) -> float:
        right = prior * (self.hits + _PRIOR_TRIALS) / (self.promised + _PRIOR_TRIALS)
        wrong = (1 - prior) * (self.trials - self.hits + _PRIOR_TRIALS) / (self.trials - self.promised + _PRIOR_TRIALS)
        return right / (right + wrong)


class _Rated(NamedTuple):
    source: _Source
    proposal: Proposal
    reach: list[float]
    """The chance that each token is reached and accepted."""


@dataclass
class _Record:
    """How one hypothesis's proposals have fared, drafted or not."""

    rated: list[_Rated] = field(default_factory=list)
    proposed_at: int = 0
    model_asked_at: int = -_RETRY_MODEL_EVERY
    tallies: defaultdict[_Source, _Tally] = field(default_factory=lambda: defaultdict(_Tally))

    def learn(self, output: list[int]) -> None:
        for source, proposal, _ in self.rated:
            for guessed, chance, token in zip(*proposal, output[self.proposed_at :], strict=False):
                self.tallies[source].add(guessed == token, chance)
                if guessed != token:
                    break
        self.rated, self.proposed_at = [], len(output)

    def appraise(self, source: _Source, proposal: Proposal) -> _Rated:
        chances = map(self.tallies[source].chance, proposal.chances)
        return _Rated(source, proposal, list(itertools.accumulate(chances, operator.mul)))

    def add(self, source: _Source, tokens: list[int]) -> None:
        """Note the proposal of a source that gives no chances of its own."""
        if tokens:
            self.rated.append(self.appraise(source, Proposal(tokens, [_PRIOR_CHANCE] * len(tokens))))


class Drafter:
    def __init__(self, backend: Backend, fits: Callable[[int], bool], draft_backend: Backend | None) -> None:
        """`fits` says whether the cache has room for so many more bytes."""
        self.cost = StepCost(backend.relative_reads)
        self.ngrams = NgramDrafter()
        self._backend, self._fits = backend, fits
        self._model: DraftModel | None = None
        if draft_backend is not None:
            self._model = DraftModel(draft_backend, fits)
        elif backend.prediction_head is not None:
            self._model = HeadDrafter(backend.prediction_head, fits)
        self._model_tallies: LRUCache[str | None, _Tally] = LRUCache(_MOST_SALTS)
        """By salt, that of the latest request. Without it, each request would pay to learn that the model is poor."""
        self._records: WeakKeyDictionary[Hypothesis, _Record] = WeakKeyDictionary()

    def propose(self, hypotheses: list[Hypothesis]) -> None:
        """Add drafts to those that wait for just their next token."""
        break_even = cache(partial(self.cost.break_even, max(1, len(hypotheses))))
        price = max(0.0, break_even(0)) if self.cost.may_draft(len(hypotheses)) else math.inf
        requests = {hypothesis: request for hypothesis in hypotheses if (request := _request(hypothesis, price))}
        for hypothesis in requests:
            self._record(hypothesis).learn(hypothesis.output)
        for hypothesis, proposals in self.ngrams.propose(requests).items():
            record, guide = self._records[hypothesis], hypothesis.rules.guide
            record.rated += [record.appraise("n-grams", proposal) for proposal in proposals]
            if guide is not None:
                record.add("constraint", [int(token) for token in guide.likely()[: requests[hypothesis].longest]])
        if self._model is not None:
            lengths = {each: self._model_length(each, request, len(hypotheses)) for each, request in requests.items()}
            wanted = {hypothesis: length for hypothesis, length in lengths.items() if length}
            for hypothesis, tokens in self._model.propose(wanted).items():
                self._records[hypothesis].add("model", tokens)
        for hypothesis in requests:
            self._draft(hypothesis, break_even, len(requests))
            self.ngrams.follow(hypothesis)

    def _record(self, hypothesis: Hypothesis) -> _Record:
        if hypothesis not in self._records:
            record = self._records[hypothesis] = _Record()
            if self._model is not None:
                salt = hypothesis.plan.options.cache_salt
                tally = self._model_tallies.get(salt, _Tally()).inherited()
                record.tallies["model"] = self._model_tallies[salt] = tally
        return self._records[hypothesis]

    def _model_length(self, hypothesis: Hypothesis, request: DraftRequest, sequences: int) -> int:
        """How many tokens to ask the draft model for, given what the other sources offer at no cost."""
        record = self._records[hypothesis]
        if self._model is None or not self._model.serves(hypothesis):
            return 0
        if hypothesis.plan.options.speculate != "auto":
            return request.longest
        free_price = partial(self.cost.break_even, sequences)
        price = partial(free_price, drafting_seconds=self._model.seconds_a_call)
        reach = record.appraise("model", Proposal([], [_PRIOR_CHANCE] * request.longest)).reach
        length = _worthwhile(reach, price)
        free_gain = max((max(_gains(each.reach, free_price)) for each in record.rated), default=0.0)
        if _gains(reach, price)[length] <= free_gain:
            # Acceptance can be measured only by drafting, so the model is tried now and then, until it misses.
            waited = len(hypothesis.output) - record.model_asked_at
            is_due = waited >= _RETRY_MODEL_EVERY or record.tallies["model"].last_hit
            length = int(is_due and free_gain < reach[0])
        if length:
            record.model_asked_at = len(hypothesis.output)
        return length

    def _draft(self, hypothesis: Hypothesis, break_even: Callable[[int], float], drafting: int) -> None:
        # A draft model's proposal comes first and goes in whole, since its cost has been paid already.
        rated = sorted(self._records[hypothesis].rated, key=lambda each: (each.source != "model", -sum(each.reach)))
        if not rated:
            return
        is_whole = hypothesis.plan.options.speculate != "auto" or rated[0].source == "model"
        draft = self._known(rated[0].proposal.tokens[: None if is_whole else _worthwhile(rated[0].reach, break_even)])
        if not draft or not self._has_memory(hypothesis, len(draft), drafting):
            return
        for sequence in hypothesis.sequences:
            sequence.draft(draft)
        hypothesis.stats.drafted_tokens += len(draft)
        request_rows(hypothesis)
        if not is_whole and self._forks_cheaply(hypothesis):
            self._add_draft_branches(hypothesis, rated, break_even)

    def _has_memory(self, hypothesis: Hypothesis, drafts: int, drafting: int) -> bool:
        """Plans leave no room for a recurrent model's log of drafts, since that would shorten their outputs."""
        backend = self._backend
        if not backend.draft_bytes:
            return True
        total = 0
        for sequence in hypothesis.sequences:
            # Accepted drafts stay in the log while the token after them is fed.
            pages = backend.bytes_needed(len(sequence.tokens) + drafts + 1) - backend.bytes_needed(sequence.computed)
            total += pages + drafts * backend.draft_bytes
        return self._fits(drafting * total)

    def _forks_cheaply(self, hypothesis: Hypothesis) -> bool:
        """A recurrent state would have to be written once more for each branch."""
        sequence = hypothesis.sequence
        is_paged = self._backend.same_bits and self._backend.trimmable_length != 0
        feeds_one_token = len(sequence.tokens) - sequence.drafts - sequence.computed == 1
        return is_paged and feeds_one_token and hypothesis.plan.negative is None

    def _add_draft_branches(
        self, hypothesis: Hypothesis, rated: list[_Rated], break_even: Callable[[int], float]
    ) -> None:
        """Make the draft a tree that branches at its root. The back end computes the latest token once for all."""
        sequence = hypothesis.sequence
        drafted, firsts = rated[0].reach[: sequence.drafts], {sequence.tokens[-sequence.drafts]}
        for _, proposal, reach in rated[1:]:
            draft = self._known(proposal.tokens[: _worthwhile(reach, break_even, drafted)])
            if not draft or draft[0] in firsts:
                continue
            branch_bytes = self._backend.bytes_needed(len(sequence.tokens) + len(draft), sequence.computed)
            if not self._fits(len(firsts) * branch_bytes):
                return
            sequence.add_draft_branch(draft)
            firsts.add(draft[0])
            drafted += reach[: len(draft)]
            hypothesis.stats.drafted_tokens += len(draft)

    def _known(self, tokens: list[int]) -> list[int]:
        return list(itertools.takewhile(lambda token: 0 <= token < self._backend.vocab_size, tokens))


def _request(hypothesis: Hypothesis, break_even: float) -> DraftRequest | None:
    setting = hypothesis.plan.options.speculate
    if not hypothesis.plan.speculates or (setting == "auto" and break_even > _HIGHEST_CHANCE):
        return None
    if not (room := _room(hypothesis)):
        return None
    if setting != "auto":
        return DraftRequest(min(room, setting), 0.0)
    # Ask down to half the break-even chance, since a source may underestimate its own acceptance.
    return DraftRequest(min(room, _LONGEST_DRAFT), break_even / 2)


def _room(hypothesis: Hypothesis) -> int:
    """How many tokens may be drafted now: none in the middle of a prompt or of an earlier draft."""
    if hypothesis.finish_reason is not None:
        return 0
    for sequence in hypothesis.sequences:
        is_in_prompt = sequence.state is None or len(sequence.tokens) - sequence.computed > _MOST_UNCOMPUTED
        if is_in_prompt or sequence.drafts or sequence.rows:
            return 0
    return max(0, hypothesis.plan.budget - len(hypothesis.output) - 1)


def _worthwhile(reach: list[float], break_even: Callable[[int], float], drafted: Sequence[float] = ()) -> int:
    """The length at which a proposal gains most. A token may be worth its cost only for the cheap ones after it."""
    gains = _gains(reach, break_even, drafted)
    return gains.index(max(gains))


def _gains(reach: list[float], break_even: Callable[[int], float], drafted: Sequence[float] = ()) -> list[float]:
    """For each length of a proposal from 0 on, how much faster than a plain step the step should yield tokens.

    `drafted` has the reach of the tokens that the step holds already.
    """
    chances = [*drafted, *reach]
    tokens = itertools.accumulate(chances, initial=1.0)
    costs = itertools.accumulate(map(break_even, range(len(chances))), initial=1.0)
    return [count / cost - 1 for count, cost in zip(tokens, costs, strict=True)][len(drafted) :]

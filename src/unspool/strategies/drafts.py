"""Speculation: guess the next tokens, so that one model call can confirm several.

A guess counts only where it equals the token that the sampler draws anyway, so drafts never change the output.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from unspool.backends.protocol import Backend
from unspool.strategies.draft_model import DraftModel
from unspool.strategies.hypothesis import Hypothesis

_LONGEST_DRAFT = 12
_PRIOR_WEIGHT = 1.0
_MEMORY = 0.97
_MARGIN = 0.1
_TOKENS_A_STEP = 1.3
"""What a step yields with drafts, which is what its time is worth."""
_RETRY_MODEL_EVERY = 32


class Kind(NamedTuple):
    """Where a guess comes from, and how often such guesses are right before a request has shown its own rate."""

    source: str
    prior: float


_LOOKUP_BY_MATCH = tuple(Kind("lookup", prior) for prior in (0.0, 0.2, 0.4, 0.5, 0.6, 0.68, 0.72, 0.77, 0.85))
_HINT, _MODEL = Kind("hint", 0.75), Kind("model", 0.75)


class StepCost:
    """Fits `seconds = hypot(fixed * reads, per_token * tokens)` to the model calls, to price one more drafted token.

    A step first waits for memory, so a few more tokens are nearly free; later it is bound by arithmetic. With
    experts they are not free, since they wake more of them: `reads` is the weights read, over those for one token.
    """

    def __init__(self, relative_reads: Callable[[int], float]) -> None:
        self._relative_reads = relative_reads
        self._per_token: float | None = None
        self._fixed: float | None = None

    def observe(self, tokens: int, seconds: float) -> None:
        if tokens >= 32:
            # A drafted token also needs its logits, which a prompt's token does not.
            self._per_token = _blend(self._per_token, 1.2 * seconds / tokens)
        else:
            self._fixed = _blend(self._fixed, seconds / self._relative(tokens))

    def break_even(self, sequences: int, drafted: int = 0, drafting_seconds: float = 0.0) -> float:
        """The chance of acceptance above which one more drafted token pays. It passes 1 as the batch fills."""
        added = self._relative(sequences * (drafted + 2)) - self._relative(sequences * (drafted + 1))
        added += drafting_seconds / self._fixed if self._fixed else 0.0
        return _MARGIN + _TOKENS_A_STEP * added / self._relative(sequences)

    def _relative(self, tokens: int) -> float:
        return math.hypot(self._relative_reads(tokens), tokens / self._free_tokens())

    def _free_tokens(self) -> float:
        """How many tokens cost as much as the call itself."""
        if not self._fixed or not self._per_token:
            return 8.0
        return min(32.0, max(2.0, self._fixed / self._per_token))


@dataclass
class _Tally:
    """Recent guesses of one source against what their priors promised. All lengths of match learn from each."""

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


@dataclass
class _Record:
    """How one hypothesis's guesses have fared, drafted or not."""

    history: str = ""
    """One character a token, so that `str.rfind` does the lookup."""
    guess: Sequence[int] = ()
    kinds: Sequence[Kind] = ()
    guessed_at: int = 0
    model_asked_at: int = -_RETRY_MODEL_EVERY
    tallies: defaultdict[str, _Tally] = field(default_factory=lambda: defaultdict(_Tally))

    def learn(self, output: list[int]) -> None:
        for guessed, kind, token in zip(self.guess, self.kinds, output[self.guessed_at :], strict=False):
            self.tallies[kind.source].add(guessed == token, kind.prior)
            if guessed != token:
                break
        self.guess, self.guessed_at = (), len(output)

    def worthwhile(self, kinds: Sequence[Kind], break_even: Callable[[int], float]) -> int:
        """How many tokens of a guess are likely enough to be reached and accepted."""
        chance = 1.0
        for length, kind in enumerate(kinds):
            chance *= self.tallies[kind.source].chance(kind.prior)
            if chance < break_even(length):
                return length
        return len(kinds)


class Drafter:
    def __init__(self, backend: Backend, model: DraftModel | None) -> None:
        self.model = model
        self.cost = StepCost(backend.relative_reads)
        self._records: WeakKeyDictionary[Hypothesis, _Record] = WeakKeyDictionary()

    def propose(self, hypotheses: Sequence[Hypothesis]) -> None:
        """Add drafts to those that wait for just their next token."""
        break_even = partial(self.cost.break_even, max(1, len(hypotheses)))
        is_full = break_even() > _LOOKUP_BY_MATCH[-1].prior
        for_model: dict[Hypothesis, int] = {}
        for hypothesis in hypotheses:
            setting = hypothesis.plan.options.speculate
            if not hypothesis.plan.speculates or (setting == "auto" and is_full):
                continue
            if not (room := _room(hypothesis)):
                continue
            record = self._records.get(hypothesis) or self._records.setdefault(hypothesis, _Record())
            record.learn(hypothesis.output)
            limit = min(room, _LONGEST_DRAFT if setting == "auto" else setting)
            record.guess, record.kinds = _guess(hypothesis, record, limit)
            length = record.worthwhile(record.kinds, break_even) if setting == "auto" else len(record.guess)
            if wanted := self._model_length(hypothesis, record, limit, length, len(hypotheses)):
                for_model[hypothesis] = wanted
            else:
                _attach(hypothesis, record.guess[:length])
        if for_model and self.model is not None:
            for hypothesis, guess in self.model.guess(for_model).items():
                record = self._records[hypothesis]
                record.guess, record.kinds = guess, [_MODEL] * len(guess)
                _attach(hypothesis, guess)

    def _model_length(self, hypothesis: Hypothesis, record: _Record, limit: int, free: int, sequences: int) -> int:
        """How many tokens to ask the draft model for, given a lookup that offers `free` tokens at no cost."""
        if self.model is None or not self.model.serves(hypothesis):
            return 0
        if hypothesis.plan.options.speculate != "auto":
            return limit
        price = partial(self.cost.break_even, sequences, drafting_seconds=self.model.seconds_a_call)
        length = record.worthwhile([_MODEL] * limit, price)
        if len(hypothesis.output) - record.model_asked_at >= _RETRY_MODEL_EVERY:
            length = max(length, 1)  # Acceptance can be measured only by drafting.
        if length <= free:
            return 0
        record.model_asked_at = len(hypothesis.output)
        return length


def _room(hypothesis: Hypothesis) -> int:
    """How many tokens may be drafted now: none in the middle of a prompt or of an earlier draft."""
    if hypothesis.finish_reason is not None:
        return 0
    for lane in hypothesis.lanes:
        if lane.drafts or lane.rows or lane.state is None or len(lane.tokens) - lane.absorbed > 32:
            return 0
    return max(0, hypothesis.plan.budget - len(hypothesis.output) - 1)


def _guess(hypothesis: Hypothesis, record: _Record, limit: int) -> tuple[Sequence[int], Sequence[Kind]]:
    """What followed the longest earlier match of the last tokens, or else the constraint's own hint."""
    prompt, output, guide = hypothesis.plan.given_prompt, hypothesis.output, hypothesis.guide
    record.history = record.history or _spell(prompt)
    record.history += _spell(output[len(record.history) - len(prompt) :])
    longest = len(_LOOKUP_BY_MATCH) - 1
    history, matched, end = record.history, 0, len(record.history) - 1
    while matched < min(longest, len(history)):
        start = history.rfind(history[-matched - 1 :], 0, end)
        if start < 0:
            break
        matched += 1
        end = start + matched
    period = history[end : end + limit] if matched else ""
    guess = [ord(character) for character in (period * limit)[:limit]]
    if guide is not None and guess and guess[0] not in guide.allowed():
        guess = []
    if guide is not None and (not guess or matched < 3) and len(hint := guide.likely()):
        return [int(token) for token in hint[:limit]], [_HINT] * min(limit, len(hint))
    return guess, [_LOOKUP_BY_MATCH[min(matched + ahead, longest)] for ahead in range(len(guess))]


def _attach(hypothesis: Hypothesis, guess: Sequence[int]) -> None:
    size = hypothesis.plan.backend.vocab_size
    guess = guess[: next((at for at, token in enumerate(guess) if not 0 <= token < size), len(guess))]
    if guess:
        for lane in hypothesis.lanes:
            lane.draft(guess)
        hypothesis.plan.stats.drafted_tokens += len(guess)
        hypothesis.ask()


def _spell(tokens: Sequence[int]) -> str:
    return "".join([chr(min(token, sys.maxunicode)) for token in tokens])


def _blend(average: float | None, value: float) -> float:
    # A stall says nothing about the model, so one reading may at most double the estimate's target.
    return value if average is None else 0.8 * average + 0.2 * min(value, 2 * average)

"""The n-gram drafter: proposals from the request's own text, and from what the model has predicted under its salt."""

import heapq
import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from unspool import _choose
from unspool.backends.protocol import Array
from unspool.strategies.hypothesis import Hypothesis
from unspool.strategies.sequence import Sequence

MEMORY_BYTES = 2**24
_SALTED_BYTES = 2**21
_MOST_SALTS = 32
"""Each salt has a smaller memory of its own, and only those used last are kept."""
_CONTEXT = 3
_PROMPT_TOKENS = 2048
"""The most that one prompt adds to the memory. Lookups search all of it."""
_MOST_PROPOSALS = 4
_LOOKUP_BY_MATCH = (0.0, 0.1, 0.3, 0.45, 0.6, 0.68, 0.72, 0.77, 0.85)
"""How often what followed a match of each length follows again."""
# Two rows of the last step hint at the next token: the one that predicted the latest token, and one after a wrong guess
# at it. A candidate's odds fall with its logit's gap below the best in each. These were fitted on SmolLM2's answers.
_ODDS, _UNSEEN_CHANCE, _CHANCE_POWER, _REPEAT_ODDS = 38.0, 0.002, 0.75, 0.12
_LATEST_SLOPE, _NEAR_MISS_SLOPE = 0.13, 0.22
_USUAL_GAP, _WIDEST_GAP = 7.5, 11.0
_Logits = NDArray[np.float32]


class Proposal(NamedTuple):
    tokens: list[int]
    chances: list[float]
    """Of each token, once those before it are right. The drafter corrects them by how their source has fared."""


class DraftRequest(NamedTuple):
    longest: int
    least_chance: float
    """A token that is less likely to be reached and accepted will not be drafted."""


class _Rows(NamedTuple):
    """The logits that one feed gave."""

    end: int
    tokens: list[int]
    """Those just before `end`: one for each row, after the first row's context."""
    logits: _Logits


@dataclass
class _History:
    history: str
    """One character a token, so that `str.rfind` does the lookup."""
    memory: _choose.Predictions
    sequences: list[Sequence] = field(default_factory=list)
    """Those whose rows the next step brings."""


class NgramDrafter:
    def __init__(self) -> None:
        self._memory = _choose.Predictions(MEMORY_BYTES)
        self._salted: LRUCache[str, _choose.Predictions] = LRUCache(_MOST_SALTS)
        self._texts: WeakKeyDictionary[Hypothesis, _History] = WeakKeyDictionary()
        self._observed: WeakKeyDictionary[Sequence, _Rows] = WeakKeyDictionary()

    def forget(self) -> None:
        self._memory = _choose.Predictions(MEMORY_BYTES)
        self._salted.clear()
        for hypothesis, text in self._texts.items():
            text.memory = self._memory_for(hypothesis.plan.options.cache_salt)

    def follow(self, hypothesis: Hypothesis) -> None:
        """Learn from the next rows of the hypothesis's sequence and its draft branches."""
        self._texts[hypothesis].sequences = [hypothesis.sequence, *hypothesis.sequence.draft_branches]

    def observe(self, sequence: Sequence, logits: Array) -> None:
        # Reading logits back from a device would cost more than it gains.
        if isinstance(logits, np.ndarray) and logits.shape[1] == sequence.backend.vocab_size:
            end = sequence.computed
            tokens = sequence.tokens[max(0, end - len(logits) - _CONTEXT + 1) : end]
            self._observed[sequence] = _Rows(end, tokens, np.ascontiguousarray(logits, np.float32))

    def propose(self, requests: Mapping[Hypothesis, DraftRequest]) -> dict[Hypothesis, list[Proposal]]:
        """For each hypothesis, proposals that differ in their first token, the likeliest first."""
        proposals = {hypothesis: self._proposals(hypothesis, request) for hypothesis, request in requests.items()}
        self._observed.clear()
        return proposals

    def _proposals(self, hypothesis: Hypothesis, request: DraftRequest) -> list[Proposal]:
        text = self._text(hypothesis)
        latest, near_miss = self._learn(hypothesis.sequence.tokens, text)
        chances = _weighed(self._next(text.history, text.memory), hypothesis.sequence.tokens[-1], latest, near_miss)
        if (legal := hypothesis.rules.legal()) is not None:
            chances = {token: chance for token, chance in chances.items() if token in legal}
        firsts = heapq.nlargest(_MOST_PROPOSALS, chances, chances.__getitem__)
        firsts[1:] = [token for token in firsts[1:] if chances[token] >= request.least_chance]
        return [self._extended(Proposal([token], [chances[token]]), text, request) for token in firsts]

    def _memory_for(self, salt: str | None) -> _choose.Predictions:
        if salt is None:
            return self._memory
        if salt not in self._salted:
            self._salted[salt] = _choose.Predictions(_SALTED_BYTES)
        return self._salted[salt]

    def _text(self, hypothesis: Hypothesis) -> _History:
        prompt = hypothesis.plan.given_prompt or hypothesis.plan.branch.prompt
        if (text := self._texts.get(hypothesis)) is None:
            memory = self._memory_for(hypothesis.plan.options.cache_salt)
            text = self._texts[hypothesis] = _History(_as_text(prompt), memory, [hypothesis.sequence])
            if hypothesis.index == 0:
                # What the prefix cache holds has been seen before.
                memory.learn_text(prompt[hypothesis.stats.cached_tokens :][-_PROMPT_TOKENS:])
        text.history += _as_text(hypothesis.output[len(text.history) - len(prompt) :])
        return text

    def _learn(self, tokens: list[int], text: _History) -> tuple[_Logits | None, _Logits | None]:
        """Remember the last step's rows. Return that which predicted the latest token, and that after a miss at it."""
        latest = near_miss = None
        for end, fed, logits in filter(None, (self._observed.pop(sequence, None) for sequence in text.sequences)):
            for back, row in enumerate(logits[::-1]):
                length, context = end - back, fed[: len(fed) - back][-_CONTEXT:]
                guessed = context != tokens[length - len(context) : length]
                text.memory.learn_row(context, row, guessed)
                if guessed and length == len(tokens) and near_miss is None:
                    near_miss = row
                if not guessed and length == len(tokens) - 1:
                    latest = row
        return latest, near_miss

    def _next(self, history: str, memory: _choose.Predictions) -> dict[int, float]:
        """The chances of the next token: the memory's, and that of what followed the longest earlier match."""
        chances = memory.predict([ord(character) for character in history[-_CONTEXT:]])
        matched, end = 0, len(history) - 1
        while matched < min(len(_LOOKUP_BY_MATCH) - 1, len(history)):
            start = history.rfind(history[-matched - 1 :], 0, end)
            if start < 0:
                break
            matched += 1
            end = start + matched
        if trust := _LOOKUP_BY_MATCH[matched]:
            chances = {token: chance * (1 - trust) for token, chance in chances.items()}
            chances[ord(history[end])] = chances.get(ord(history[end]), 0.0) + trust
        return chances

    def _extended(self, proposal: Proposal, text: _History, request: DraftRequest) -> Proposal:
        history = text.history
        while len(proposal.tokens) < request.longest and math.prod(proposal.chances) >= request.least_chance:
            history += _as_text(proposal.tokens[-1:])
            if not (chances := self._next(history, text.memory)):
                break
            proposal.tokens.append(max(chances, key=chances.__getitem__))
            proposal.chances.append(chances[proposal.tokens[-1]])
        return proposal


def _weighed(
    chances: dict[int, float], last: int, latest: _Logits | None, near_miss: _Logits | None
) -> dict[int, float]:
    """Correct the chances by the two rows, whose best tokens become candidates too."""
    if latest is None:
        return chances
    rows = [(_LATEST_SLOPE, latest), *([] if near_miss is None else [(_NEAR_MISS_SLOPE, near_miss)])]
    tops = [_choose.top(row, 6) for _, row in rows]
    if not all(best and math.isfinite(values[0]) for best, values in tops):
        return chances
    candidates = dict.fromkeys([*chances, *(token for best, _ in tops for token in best)])
    tokens = [token for token in candidates if token < len(latest)]
    odds = _ODDS * np.array([chances.get(token, 0.0) + _UNSEEN_CHANCE for token in tokens]) ** _CHANCE_POWER
    for (slope, row), (_, values) in zip(rows, tops, strict=True):
        odds *= np.exp(-slope * np.fmin(_WIDEST_GAP, values[0] - row[tokens].astype(float)))
    if near_miss is None:
        odds *= math.exp(-_NEAR_MISS_SLOPE * _USUAL_GAP)
    if last in tokens:
        odds[tokens.index(last)] *= _REPEAT_ODDS
    return dict(zip(tokens, (odds / (odds.sum() + 1 - sum(chances.values()))).tolist(), strict=True))


def _as_text(tokens: Iterable[int]) -> str:
    return "".join([chr(min(token, sys.maxunicode)) for token in tokens])

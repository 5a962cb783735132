"""Calibrated probabilities over whole labels, by scoring each after one prompt.

A model prefers some labels whatever the text. Dividing a label's probability by what it gets for texts without content
removes that preference (Zhao et al., 2021), and keeps each text's result independent of the others.

Labels that do not fit into one prompt are ranked in groups, and then the winners of the groups are ranked in a final.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from heapq import nlargest
from itertools import islice, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from unspool.engine.calls import Rounds, failed
from unspool.engine.planner import Planner
from unspool.engine.prompts import Prompt, common_start, prompt_limit
from unspool.engine.scoring import plan_scores
from unspool.errors import InputError, PromptTooLongError, stop_if_abandoned
from unspool.options import Options
from unspool.results import LOWEST_LOGPROB, Result, Stats
from unspool.strategies.plan import Plan
from unspool.text.tokenizer import check_length

MAX_LABELS = 10_000
_INSTRUCTION = "Classify the text."
_TASK = "Answer with the one label that fits it best."
_ANSWER_START, _ANSWER_END = 'The label that fits best is "', '"'
"""Left to itself, a small model begins a sentence of its own, and its first token says little about the labels."""
_WITHOUT_CONTENT = ("N/A", "", "[MASK]")
_LABELS_A_ROUND = 4096
"""How many pairs of a text and a label are in the engine at once, which bounds the memory of a large job."""

Labels: TypeAlias = tuple[tuple[str, str | None], ...]
"""Each label with its description."""
Scores: TypeAlias = NDArray[np.float64]


def read_labels(labels: Any) -> Labels:
    if isinstance(labels, str | bytes) or not isinstance(labels, Iterable):
        raise InputError("labels must be a list of strings, or a dict from each label to its description")
    pairs = tuple(labels.items() if isinstance(labels, Mapping) else ((label, None) for label in labels))
    if not 2 <= len(pairs) <= MAX_LABELS:
        raise InputError(f"classify needs at least two labels and at most {MAX_LABELS:,}, not {len(pairs):,}")
    seen = set()
    for position, (label, description) in enumerate(pairs):
        if not isinstance(label, str) or not isinstance(description, str | None):
            raise InputError(f"labels and their descriptions must be strings, unlike those of labels[{position}]")
        if not label.strip():
            raise InputError(f"labels[{position}] is empty")
        if label.strip() in seen:
            raise InputError(f"the label {label!r} is repeated")
        seen.add(label.strip())
    check_length("the list of labels", sum(len(label) + len(description or "") for label, description in pairs))
    return pairs


def read_texts(texts: Any) -> list[str]:
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise InputError("classify takes a list of texts; for one text pass [text]")
    listed = list(texts)
    for position, text in enumerate(listed):
        if not isinstance(text, str):
            raise InputError(f"texts[{position}] must be a string, not {type(text).__name__}")
    return listed


class _Label(NamedTuple):
    line: str
    """How the prompt lists it."""
    tokens: list[int]


@dataclass
class _Group:
    """The labels that one prompt lists."""

    labels: list[_Label]
    log_prior: Scores | None = None


class _Ranking(NamedTuple):
    """One text's calibrated score for each label, and what the requests for those took."""

    scores: Scores
    stats: list[Stats]
    failure: Result | None = None


class Classifier:
    """One set of labels under one instruction. It keeps its calibration, so later calls pay only for their texts."""

    def __init__(self, planner: Planner, labels: Labels, instruction: str | None, cache_salt: str | None) -> None:
        self._planner = planner
        self._salt = cache_salt
        self._tokenizer = planner.encoder.needs_tokenizer("classify")
        self._task = f"{instruction or _INSTRUCTION} {_TASK}"
        self._context = prompt_limit(planner.backend, Options(), output=0).tokens
        self._names = [name for name, _ in labels]
        lines = [f"- {name.strip()}: {about}" if about else f"- {name.strip()}" for name, about in labels]
        listed = list(map(_Label, lines, self._tokenize_labels()))
        # Any two labels may meet in a final.
        if not self._fits(nlargest(2, listed, key=lambda label: len(self._tokenizer.encode(label.line)))):
            raise PromptTooLongError(
                "the instruction and the two longest labels, with their descriptions, fill more than three quarters "
                f"of the model's context of {self._context} tokens; shorten them"
            )
        self._groups = self._split(listed)

    def rounds(self, texts: list[str]) -> Rounds[list[Result]]:
        results: list[Result] = []
        size = max(1, _LABELS_A_ROUND // max(len(group.labels) for group in self._groups))
        for start in range(0, len(texts), size):
            rankings = yield from self._rank(self._groups, texts[start : start + size])
            results += [ranking.failure or self._result(ranking) for ranking in rankings]
        return results

    def _split(self, labels: list[_Label]) -> list[_Group]:
        """The groups depend on no text, so neither does one text's result on another."""
        if len(labels) <= 2 or self._fits(labels):
            return [_Group(labels)]
        half = len(labels) // 2
        return self._split(labels[:half]) + self._split(labels[half:])

    def _fits(self, labels: list[_Label]) -> bool:
        """Whether a quarter of the context is left for the text."""
        return self._context is None or len(self._tokenizer.encode(self._head(labels))) <= 0.75 * self._context

    def _rank(self, groups: list[_Group], texts: list[str]) -> Rounds[list[_Ranking]]:
        by_group = []
        for group in groups:
            by_group.append((yield from self._score(group, texts)))
        if len(groups) == 1:
            return by_group[0]
        rankings = []
        for text, *heats in zip(texts, *by_group, strict=True):
            rankings.append((yield from self._final(groups, text, heats)))
        return rankings

    def _final(self, groups: list[_Group], text: str, heats: list[_Ranking]) -> Rounds[_Ranking]:
        """Rank the groups' winners. Every other label stays as far behind its winner as it was within its group."""
        if spoilt := [heat for heat in heats if heat.failure]:
            return spoilt[0]
        winners = [group.labels[heat.scores.argmax()] for group, heat in zip(groups, heats, strict=True)]
        [final] = yield from self._rank(self._split(winners), [text])
        if final.failure:
            return final
        scores = [heat.scores - heat.scores.max() + score for heat, score in zip(heats, final.scores, strict=True)]
        return _Ranking(np.concatenate(scores), [stats for each in (*heats, final) for stats in each.stats])

    def _score(self, group: _Group, texts: list[str]) -> Rounds[list[_Ranking]]:
        if group.log_prior is None:
            group.log_prior = yield from self._calibrate(group)
        planned = [self._plan_or_refuse(group, text) for text in texts]
        scored = iter((yield [plan for plans in planned if isinstance(plans, list) for plan in plans]))
        rankings = []
        for plans in planned:
            own = list(islice(scored, len(plans))) if isinstance(plans, list) else [failed(plans)]
            if failures := [result for result in own if result.error is not None]:
                rankings.append(_Ranking(np.empty(0), [], failures[0]))
            else:
                rankings.append(_Ranking(_scores(own) - group.log_prior, [result.stats for result in own]))
        return rankings

    def _calibrate(self, group: _Group) -> Rounds[Scores]:
        # The instruction and the labels go first and alone, so that every text finds them in the prefix cache.
        if not self._planner.backend.encoder_decoder:
            # A word may share its token with the space before it.
            first, *others = (self._prompt(group, text) for text in ("", "the", "1"))
            shared = min(common_start(first, other) for other in others)
            yield [self._planner.next_logits(first[:shared], {"cache_salt": self._salt})]
        priors = []
        for text in _WITHOUT_CONTENT:
            priors.append(_normalised(_scores((yield self._plan(group, text)))))
        return np.asarray(np.logaddexp.reduce(priors))

    def _result(self, ranking: _Ranking) -> Result:
        probabilities = np.exp(_normalised(ranking.scores))
        label = self._names[int(probabilities.argmax())]
        result = Result(label, self._tokenizer.encode_continuation(label), value=label, content=label)
        result.probabilities = dict(zip(self._names, probabilities.tolist(), strict=True))
        result.stats = _joined(ranking.stats)
        return replace(result, candidates=[result])

    def _plan_or_refuse(self, group: _Group, text: str) -> list[Plan] | InputError:
        try:
            return self._plan(group, text)
        except InputError as error:
            return error

    def _plan(self, group: _Group, text: str) -> list[Plan]:
        stop_if_abandoned()
        tokens, continuations = self._prompt(group, text), [label.tokens for label in group.labels]
        if self._context is not None and len(tokens) > self._context:
            raise PromptTooLongError(
                f"the text and the labels have {len(tokens)} tokens, but the model's context is {self._context}"
            )
        return plan_scores(self._planner, Prompt(tokens, tokens), continuations, Options(cache_salt=self._salt))

    def _head(self, labels: list[_Label]) -> str:
        return "\n".join([self._task, "", "Labels:", *(label.line for label in labels)])

    def _prompt(self, group: _Group, text: str) -> list[int]:
        """The text comes last, so that all before it is shared. It stays text, whatever markers it spells."""
        planner, question = self._planner, f"{self._head(group.labels)}\n\nText: {text}"
        planner.encoder.read(question, Options(), "the text")  # This refuses a huge text before it is tokenized.
        if planner.backend.encoder_decoder:
            return self._tokenizer.encode(question, framed=True)
        if self._tokenizer.template is None:
            tokens = self._tokenizer.encode(f"{question}\n\n{_ANSWER_START}", framed=True)
            return tokens[:-1] if self._tokenizer.appends_end else tokens
        chat = [{"role": "user", "content": question}]
        # With a prefix, the template leaves no place for a thought, and writes whatever precedes the content.
        return planner.encode(chat, {"prefix": _ANSWER_START}) + self._tokenizer.encode_continuation(_ANSWER_START)

    def _tokenize_labels(self) -> list[list[int]]:
        """A label that another one starts with is scored with its end too, or it could never be the less likely."""
        texts = [label.strip() for label in self._names]
        if self._planner.backend.encoder_decoder:
            opening, end = self._planner.defaults.opened(()), list(self._planner.eos_tokens[:1])
            paths = [opening + self._tokenizer.encode(text) for text in texts]
        else:
            end = self._tokenizer.encode_continuation(_ANSWER_END)
            paths = [self._tokenizer.encode_continuation(text) for text in texts]
        for first, second in pairwise(sorted(range(len(paths)), key=paths.__getitem__)):
            if paths[first] == paths[second]:
                raise InputError(f"this model's tokenizer cannot tell {texts[first]!r} from {texts[second]!r}")
            if paths[second][: len(paths[first])] == paths[first]:
                paths[first] = paths[first] + end
        return paths


def _scores(scored: list[Result]) -> Scores:
    for result in scored:
        if result.error is not None:
            raise result.error
    scores = np.array([candidate.score for result in scored for candidate in result.candidates], np.float64)
    return np.maximum(scores, LOWEST_LOGPROB)


def _normalised(scores: Scores) -> Scores:
    return scores - float(np.logaddexp.reduce(scores))


def _joined(parts: list[Stats]) -> Stats:
    """Many labels are scored in several requests, but the text counts as one prompt."""
    return replace(
        parts[0], model_calls=sum(part.model_calls for part in parts), seconds=max(part.seconds for part in parts)
    )

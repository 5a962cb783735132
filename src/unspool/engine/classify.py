"""Calibrated probabilities over whole labels, by scoring each after one prompt.

A model prefers some labels whatever the text. Dividing a label's probability by what it gets for texts without content
removes that preference (Zhao et al., 2021), and keeps each text's result independent of the others.
"""

from collections.abc import Generator, Iterable, Mapping
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from unspool.engine.calls import failed
from unspool.engine.planner import Planner
from unspool.engine.prompts import Prompt, common_start, prompt_limit
from unspool.engine.scoring import plan_scores
from unspool.errors import InputError, UnspoolError, stop_if_abandoned, warn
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

Rounds: TypeAlias = Generator[list[Plan] | None, list[Result], None]
"""Yields plans to run, and is sent their results."""
Labels: TypeAlias = tuple[tuple[str, str | None], ...]
"""Each label with its description."""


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


class Classifier:
    """One set of labels under one instruction. It keeps its calibration, so later calls pay only for their texts."""

    def __init__(self, planner: Planner, labels: Labels, instruction: str | None, cache_salt: str | None) -> None:
        self._planner = planner
        self._salt = cache_salt
        self._tokenizer = planner.encoder.needs_tokenizer("classify")
        self._labels = [label for label, _ in labels]
        self._continuations = self._tokenize_labels()
        self._head = self._write_head(labels, instruction)
        self._log_prior: NDArray[np.float64] | None = None

    def rounds(self, texts: list[str], results: list[Result]) -> Rounds:
        """Append each text's result to `results`. The last round is None."""
        if texts and self._log_prior is None:
            yield from self._calibrate()
        remaining = iter(texts)
        while batch := list(islice(remaining, max(1, _LABELS_A_ROUND // len(self._labels)))):
            planned = [self._plan_or_refuse(text) for text in batch]
            scored = iter((yield [plan for plans in planned if isinstance(plans, list) for plan in plans]))
            for plans in planned:
                own = list(islice(scored, len(plans))) if isinstance(plans, list) else [failed(plans)]
                results.append(self._result(own))
        yield None

    def _calibrate(self) -> Rounds:
        # The instruction and the labels go first and alone, so that every text finds them in the prefix cache.
        if not self._planner.backend.encoder_decoder:
            first, *others = map(self._prompt, ("", "the", "1"))  # A word may share its token with the space before.
            shared = min(common_start(first, other) for other in others)
            yield [self._planner.next_logits(first[:shared], {"cache_salt": self._salt})]
        priors = []
        for text in _WITHOUT_CONTENT:
            priors.append(_normalised(_scores((yield self._plan(text)))))
        self._log_prior = np.logaddexp.reduce(priors)

    def _result(self, scored: list[Result]) -> Result:
        if failure := next((result for result in scored if result.error is not None), None):
            return failure
        assert self._log_prior is not None
        probabilities = np.exp(_normalised(_scores(scored) - self._log_prior))
        label = self._labels[int(probabilities.argmax())]
        result = Result(label, self._tokenizer.encode_continuation(label), value=label, content=label)
        result.probabilities = dict(zip(self._labels, probabilities.tolist(), strict=True))
        result.stats = _joined([each.stats for each in scored])
        return replace(result, candidates=[result])

    def _plan_or_refuse(self, text: str) -> list[Plan] | UnspoolError:
        try:
            return self._plan(text)
        except InputError as error:
            return error

    def _plan(self, text: str) -> list[Plan]:
        stop_if_abandoned()
        tokens = self._prompt(text)
        return plan_scores(self._planner, Prompt(tokens, tokens), self._continuations, Options(cache_salt=self._salt))

    def _prompt(self, text: str) -> list[int]:
        """The text comes last, so that all before it is shared. It stays text, whatever markers it spells."""
        planner, question = self._planner, f"{self._head}\n\nText: {text}"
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
        texts = [label.strip() for label in self._labels]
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

    def _write_head(self, labels: Labels, instruction: str | None) -> str:
        task = f"{instruction or _INSTRUCTION} {_TASK}"
        lines = (f"- {label.strip()}: {about}" if about else f"- {label.strip()}" for label, about in labels)
        head = "\n".join([task, "", "Labels:", *lines])
        context = prompt_limit(self._planner.backend, Options(), output=0).tokens
        if context is None or 4 * len(self._tokenizer.encode(head)) <= 3 * context:
            return head
        warn("the labels do not fit into the model's context beside a text, so they are scored without being listed")
        return task


def _scores(scored: list[Result]) -> NDArray[np.float64]:
    for result in scored:
        if result.error is not None:
            raise result.error
    scores = np.array([candidate.score for result in scored for candidate in result.candidates], np.float64)
    return np.maximum(scores, LOWEST_LOGPROB)


def _normalised(scores: NDArray[np.float64]) -> NDArray[np.float64]:
    normalised: NDArray[np.float64] = scores - np.logaddexp.reduce(scores)
    return normalised


def _joined(parts: list[Stats]) -> Stats:
    """Many labels are scored in several requests, which share one prompt."""
    return replace(
        parts[0], model_calls=sum(part.model_calls for part in parts), seconds=max(part.seconds for part in parts)
    )

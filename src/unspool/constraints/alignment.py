"""Finds the span of a source that says most nearly what a free answer says."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile

_IDEOGRAPHS = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
_WORD = re.compile(rf"[{_IDEOGRAPHS}]|(?:(?![{_IDEOGRAPHS}])[\w\u0300-\u036f\u0900-\u0dff]|(?<=\d)[.,](?=\d))+")
"""Scripts without spaces count character by character. A word keeps its vowel signs, and a number its point."""
_QUESTION = re.compile(r"(?:[^.!?\n。！？]|[.!](?=\S))++[?？؟]")
_QUESTION_CHARACTERS = 2000
_MOST_SIGNS = 4
_RESTATED_WEIGHT = 0.1
"""What a word counts for where the answer only repeats it from the question."""


def nearest_span(answer: str, texts: Sequence[str], prompts: Sequence[str]) -> str | None:
    """The answer itself if `texts` hold it, else their span with the best F1 over its words, if any word is shared."""
    answer = answer.strip()
    if any(answer in text for text in texts):
        return answer or None
    question = _last_question(prompts)
    restated = set(_words(question))
    wanted = Counter(_words(answer))
    weights = {word: _RESTATED_WEIGHT if word in restated else 1.0 for word in wanted}
    # The question is part of the source by default, and would match its own restatement best.
    passages = [passage for text in texts for passage in (text.rsplit(question, 1) if question else [text])]
    for candidates in (passages, texts):
        spans = (scored for passage in candidates for scored in _scored_spans(passage, wanted, weights))
        if best := max(spans, key=lambda scored: scored[0], default=None):
            _, passage, start, end = best
            return _with_signs(passage, start, end)
    return None


def _with_signs(text: str, start: int, end: int) -> str:
    """A span with the signs that belong to its outer words, as in -3, $5, 40% and C++."""
    before = text[max(0, start - _MOST_SIGNS) : start]
    lead = "".join(takewhile(_is_sign, reversed(before)))[::-1]
    if text[start].isdigit() and re.search(rf"(?<!\w)[-–]{re.escape(lead)}\Z", before):
        lead = before[-len(lead) - 1 :]
    return lead + text[start:end] + "".join(takewhile(_is_sign, text[end : end + _MOST_SIGNS]))


def _is_sign(character: str) -> bool:
    return character in "%‰°#+±−" or unicodedata.category(character) == "Sc"


def is_inside_word(text: str, position: int) -> bool:
    word = _WORD.match(text, position - 1) if position else None
    return word is not None and word.end() > position


def _last_question(prompts: Sequence[str]) -> str:
    questions = _QUESTION.findall(prompts[-1][-_QUESTION_CHARACTERS:]) if prompts else []
    return str(questions[-1]).strip() if questions else ""


def _words(text: str) -> list[str]:
    return [word.casefold() for word in _WORD.findall(text)]


def _scored_spans(text: str, wanted: Counter[str], weights: dict[str, float]) -> Iterator[tuple[float, str, int, int]]:
    """For each wanted word of the text, the best span that starts with it."""
    places = list(_WORD.finditer(text))
    words = [place[0].casefold() for place in places]
    total = sum(weights[word] * count for word, count in wanted.items())
    longest = 2 * wanted.total()
    for first in (at for at, word in enumerate(words) if word in wanted):
        used: dict[str, int] = {}
        shared, best, best_last = 0.0, 0.0, first
        for last, word in enumerate(words[first : first + longest], first):
            if used.get(word, 0) < wanted.get(word, 0):
                used[word] = used.get(word, 0) + 1
                shared += weights[word]
                if (score := 2 * shared / (total + last - first + 1)) > best:
                    best, best_last = score, last
        yield best, text, places[first].start(), places[best_last].end()

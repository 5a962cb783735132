"""One sequence's text, built token by token."""

import copy
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import reduce

from unspool.text.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"
_LONGEST_CHARACTER = 4


class Detokenizer:
    """Decodes each token after the ones before it, as spaces and split characters need. `copy.copy` forks it."""

    def __init__(self, tokenizer: Tokenizer, continues_text: bool, stops: Sequence[str], hidden: int = 0) -> None:
        """The first `hidden` characters belong to the prompt, and are left out."""
        marks = _marks_for(tokenizer, stops)
        self._marks = {tokenizer.control_tokens[name]: mark for name, mark in marks.items()}
        self._marked = ""
        """The text, with a mark in place of each control token that a stop string names."""
        self._hidden = hidden
        self._tokenizer = tokenizer
        self._stops = {stop: stop for stop in stops}
        """From what is looked for to the stop string. A model may also spell a control token's name as text."""
        for stop in stops:
            self._stops[reduce(lambda text, pair: text.replace(*pair), marks.items(), stop)] = stop
        self._sorted_stops = sorted(self._stops)
        self._longest_stop = max(map(len, self._stops), default=0)
        self._settled = tokenizer.anchor if continues_text else []
        self._pending: list[int] = []
        self._taken = len(tokenizer.decode(self._settled)) if self._settled else 0
        """How many characters of the settled and pending tokens are in `text` already."""
        self._searched = self._protected = 0

    @property
    def text(self) -> str:
        return self._unmarked(len(self._marked))

    @property
    def is_pending(self) -> bool:
        """Whether the last tokens may still add to `text`, as the start of a character does."""
        return bool(self._pending)

    def add(self, token: int) -> None:
        self._searched = len(self._marked)
        if token in self._tokenizer.special_ids:
            self._marked += self._marks.get(token, "")
            return
        self._pending = [*self._pending, token]
        decoded = self._tokenizer.decode(self._settled + self._pending)
        whole = decoded.rstrip(_UNFINISHED)
        new = whole[self._taken :]
        self._marked += new[self._hidden :]
        self._hidden = max(0, self._hidden - len(new))
        self._taken = max(self._taken, len(whole))
        if len(whole) == len(decoded) and (alone := self._tokenizer.decode(self._pending)):
            self._settled, self._pending, self._taken = self._pending, [], len(alone)
        elif len(self._pending) > 3 * _LONGEST_CHARACTER:
            self._settle_stray_bytes(decoded)

    def protect(self, coming: Sequence[int] = ()) -> None:
        """Let no stop string begin in the text so far, nor in as much more as the `coming` tokens would add."""
        ahead = copy.copy(self)
        for token in coming:
            ahead.add(token)
        self._protected = len(ahead._marked)

    def flush(self) -> None:
        """End the text, with a replacement character for an unfinished tail."""
        if self._pending:
            self._marked += self._tokenizer.decode(self._settled + self._pending)[self._taken :]
            self._pending = []

    def new_stops(self) -> Iterator[tuple[int, str]]:
        """Where stop strings that the last token completed begin, earliest first."""
        found = []
        for sought, stop in self._stops.items():
            start = self._marked.find(sought, max(self._protected, self._searched - len(sought) + 1))
            if start >= 0:
                found.append((len(self._unmarked(start)), stop))
        return iter(sorted(found))

    def cut(self, length: int) -> None:
        self._marked, self._pending = self.text[:length], []

    def safe_text(self) -> str:
        """The text without any tail that may yet turn out to begin a stop string."""
        end, stops = len(self._marked), self._sorted_stops
        for start in range(max(self._protected, end - self._longest_stop + 1), end):
            tail = self._marked[start:]
            place = bisect_left(stops, tail + "\0")  # The first stop string that may go on after the tail.
            if place < len(stops) and stops[place].startswith(tail):
                return self._unmarked(start)
        return self._unmarked(end)

    def _unmarked(self, end: int) -> str:
        text = self._marked[:end]
        for mark in self._marks.values():
            text = text.replace(mark, "")
        return text

    def _settle_stray_bytes(self, decoded: str) -> None:
        """Bytes further back than one character can no longer become one, so a long run need not be held."""
        for held in range(_LONGEST_CHARACTER, 2 * _LONGEST_CHARACTER):
            head, tail = self._tokenizer.decode(self._settled + self._pending[:-held]), self._pending[-held:]
            if head + self._tokenizer.decode(tail) == decoded:
                self._marked += head[self._taken :]
                self._settled, self._pending, self._taken = [], tail, max(0, self._taken - len(head))
                return


def _marks_for(tokenizer: Tokenizer, stops: Sequence[str]) -> dict[str, str]:
    """For each control token that is named, longest first, a lone surrogate, which no decoded text holds."""
    names = {name for stop in stops for name in tokenizer.control_tokens if name in stop}
    return dict(zip(sorted(names, key=len, reverse=True), map(chr, range(0xD800, 0xE000)), strict=False))

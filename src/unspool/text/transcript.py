"""One sequence's text, built token by token."""

import copy
from collections.abc import Iterator, Sequence

from unspool.text.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"
_LONGEST_CHARACTER = 4


class Transcript:
    """Decodes each token after the ones before it, as spaces and split characters need. `copy.copy` forks it."""

    def __init__(self, tokenizer: Tokenizer, continues_text: bool, stops: Sequence[str], hidden: int = 0) -> None:
        """The first `hidden` characters belong to the prompt, and are left out."""
        self.text = ""
        self._hidden = hidden
        self._tokenizer = tokenizer
        self._stops = stops
        self._settled = tokenizer.anchor if continues_text else []
        self._pending: list[int] = []
        self._taken = len(tokenizer.decode(self._settled)) if self._settled else 0
        """How many characters of the settled and pending tokens are in `text` already."""
        self._searched = self._protected = 0

    @property
    def is_pending(self) -> bool:
        """Whether the last tokens may still add to `text`, as the start of a character does."""
        return bool(self._pending)

    def add(self, token: int) -> None:
        if token in self._tokenizer.special_ids:
            return
        self._searched = len(self.text)
        self._pending = [*self._pending, token]
        decoded = self._tokenizer.decode(self._settled + self._pending)
        whole = decoded.rstrip(_UNFINISHED)
        new = whole[self._taken :]
        self.text += new[self._hidden :]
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
        self._protected = len(ahead.text)

    def flush(self) -> None:
        """End the text, with a replacement character for an unfinished tail."""
        if self._pending:
            self.text += self._tokenizer.decode(self._settled + self._pending)[self._taken :]
            self._pending = []

    def new_stops(self) -> Iterator[tuple[int, str]]:
        """Where stop strings that the last token completed begin, earliest first."""
        found = (
            (self.text.find(stop, max(self._protected, self._searched - len(stop) + 1)), stop) for stop in self._stops
        )
        return iter(sorted(match for match in found if match[0] >= 0))

    def cut(self, length: int) -> None:
        self.text, self._pending = self.text[:length], []

    def safe_text(self) -> str:
        """The text without any tail that may yet turn out to begin a stop string."""
        end = len(self.text)
        for stop in self._stops:
            start = self.text.find(stop[0], max(self._protected, len(self.text) - len(stop) + 1), end)
            while start >= 0 and not stop.startswith(self.text[start:]):
                start = self.text.find(stop[0], start + 1, end)
            end = end if start < 0 else start
        return self.text[:end]

    def _settle_stray_bytes(self, decoded: str) -> None:
        """Bytes further back than one character can no longer become one, so a long run need not be held."""
        for held in range(_LONGEST_CHARACTER, 2 * _LONGEST_CHARACTER):
            head, tail = self._tokenizer.decode(self._settled + self._pending[:-held]), self._pending[-held:]
            if head + self._tokenizer.decode(tail) == decoded:
                self.text += head[self._taken :]
                self._settled, self._pending, self._taken = [], tail, max(0, self._taken - len(head))
                return

"""Splits the text of an output into content and calls, as it arrives."""

from collections.abc import Sequence
from dataclasses import dataclass

from unspool.tools.formats import CallFormat


@dataclass
class CallText:
    """More of the call at `position`. Only its first piece has the name."""

    position: int
    name: str | None
    arguments: str


class CallReader:
    """Relies on the constraint: a call whose name has been written will be finished, and valid."""

    def __init__(self, form: CallFormat, names: Sequence[str], after_text: bool) -> None:
        self._first = {form.opening + name + form.middle: name for name in names}
        self._later = {(form.between or "") + name + form.middle: name for name in names}
        self._marker = form.marker if after_text else None
        self._only_content = False
        self._held = ""
        self._calls = 0
        self._object: _ObjectEnd | None = None

    def read(self, text: str) -> tuple[str, list[CallText]]:
        """Take more text, and return what is now known to be content, and to be calls."""
        self._held += text
        content = "" if self._calls else self._take_content()
        pieces: list[CallText] = []
        while self._held:
            name = None
            if self._object is None:
                headers = self._later if self._calls else self._first
                if (header := next(filter(self._held.startswith, headers), None)) is None:
                    break
                name, self._held, self._object = headers[header], self._held[len(header) :], _ObjectEnd()
                self._calls += 1
            end = self._object.find(self._held)
            arguments = self._held[:end]
            self._held = self._held[len(arguments) :]
            pieces.append(CallText(self._calls - 1, name, arguments))
            if end is not None:
                self._object = None
        return content, pieces

    def rest(self) -> str:
        """At the end of the text: the content that was held back because it might have begun a call."""
        return "" if self._calls else self._held

    def _take_content(self) -> str:
        held = self._held
        if self._marker is None:
            may_call = any(held.startswith(header) or header.startswith(held) for header in self._first)
            self._only_content |= not may_call
            end = len(held) if self._only_content else 0
            self._held = held[end:]
            return held[:end]
        start = held.find(self._marker)
        if start < 0:
            tails = range(max(len(held) - len(self._marker), 0), len(held) + 1)
            start = next(at for at in tails if self._marker.startswith(held[at:]))
        # White space before a call is not content, so it waits to see what follows.
        content = held[:start].rstrip()
        called = held.startswith(tuple(self._first), start)
        self._held = held[start if called else len(content) :]
        return content


class _ObjectEnd:
    """Finds where a valid JSON object ends."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def find(self, text: str) -> int | None:
        for at, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return at + 1
        return None

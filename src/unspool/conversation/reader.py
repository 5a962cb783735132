"""Reads a candidate's tokens as thought, content and calls: whole, or piece by piece as they arrive."""

import copy
import hashlib
import json
from array import array
from collections import deque
from collections.abc import Container, Sequence
from itertools import takewhile
from typing import Any

from unspool.constraints.protocol import Setup
from unspool.conversation.answer import Answer
from unspool.conversation.combinators import Parts, Segment
from unspool.errors import InputError, UnspoolError
from unspool.results import Chunk, Result
from unspool.text.transcript import Transcript

_UNFINISHED = "\ufffd"
_AMPLE_ROOM = 1024
"""With fewer tokens left, the limit may well cut a call, so a stream holds its arguments back until they are whole."""


class Reader:
    """Follows the very description that constrains the tokens, so the two cannot disagree. It runs beside the loop."""

    def __init__(self, answer: Answer, setup: Setup, end_tokens: Container[int], has_stops: bool) -> None:
        self._end_tokens = end_tokens
        self._segment: Segment = answer.start(setup).segment
        self._budget = setup.budget
        self._prompt = array("q", setup.prompt).tobytes()
        self._thought = self._content = 0
        self._arguments: list[int] = []
        """With the two above: how many characters of each part have been given out."""
        self._waiting: deque[int] = deque()
        self._taken = self._released = 0
        self._transcript = Transcript(setup.tokenizer, True, ()) if has_stops and setup.tokenizer else None

    def add(self, chunk: Chunk) -> None:
        """Fill in what a chunk's tokens add. One whose text is held back waits too, as a stop string may cut it."""
        self._waiting += chunk.tokens
        self._released += len(chunk.text or "")
        for _ in range(self._count_released()):
            self._take(self._waiting.popleft())
        parts = self._segment.read(final=False)
        is_new = len(parts.calls) > len(self._arguments)
        if is_new and self._budget - self._taken < _AMPLE_ROOM and not _is_whole(parts.calls[-1][1]):
            parts = parts._replace(calls=parts.calls[:-1])
        self._give(parts, chunk, final=False)

    def finish(self, tokens: Sequence[int], closed_at: int | None, chunk: Chunk) -> Parts:
        """Fill in all that is left. `tokens` are the whole answer's, without what ended it.

        A limit has changed those from `closed_at` on, so a call that was not whole by then is left out.
        """
        for token in tokens[self._taken : closed_at]:
            self._take(token)
        meant = self._segment.read(final=self._segment.complete).calls
        for token in tokens[self._taken :]:
            self._take(token)
        parts = self._segment.read(final=True)
        whole = tuple(takewhile(lambda call: _is_whole(call[1]), meant))
        if len(whole) < len(self._arguments):
            name = parts.calls[len(whole)][0]
            raise InputError(f"the limit of {self._budget:,} tokens cut off the call of {name}; raise max_tokens")
        parts = parts._replace(calls=whole)
        self._give(parts, chunk, final=True)
        return parts

    def fill(self, result: Result, tokens: Sequence[int], closed_at: int | None) -> None:
        """A whole result reads as a single chunk."""
        chunk = Chunk()
        parts = self.finish(tokens, closed_at, chunk)
        result.stats.reasoning_tokens += parts.thought_tokens
        if self._segment.read(final=True).calls:
            result.value = result.value[: len(parts.calls)] or None
        result.reasoning, result.content = chunk.reasoning, chunk.content
        calls = [{key: value for key, value in call.items() if key != "index"} for call in chunk.tool_calls or ()]
        result.tool_calls = calls or None

    def _count_released(self) -> int:
        """How many of the waiting tokens have all their text in the chunks so far."""
        tokens = list(self._waiting)
        if tokens and tokens[-1] in self._end_tokens:  # If nothing follows it, it is no part of the answer.
            tokens.pop()
        if self._transcript is None:
            return len(tokens)
        count, ahead = 0, copy.copy(self._transcript)
        for number, token in enumerate(tokens, start=1):
            ahead.add(token)
            if len(ahead.text) > self._released:
                break
            if not ahead.is_pending:
                count, self._transcript = number, copy.copy(ahead)
        return count

    def _take(self, token: int) -> None:
        segment = self._segment.step(token)
        if segment is None:
            raise UnspoolError(f"token {token} does not fit the answer")
        self._segment = segment
        self._taken += 1

    def _give(self, parts: Parts, chunk: Chunk, *, final: bool) -> None:
        def decoded(data: bytes) -> str:
            text = data.decode(errors="replace")
            return text if final else text.rstrip(_UNFINISHED)

        thought, content = decoded(parts.thought), decoded(parts.content)
        chunk.reasoning, chunk.content = thought[self._thought :] or None, content[self._content :]
        self._thought, self._content = max(self._thought, len(thought)), max(self._content, len(content))

        pieces: list[dict[str, Any]] = []
        for index, (name, written) in enumerate(parts.calls):
            arguments = decoded(written)
            if index == len(self._arguments):
                function = {"name": name, "arguments": arguments}
                pieces.append({"index": index, "id": self._id(parts, index), "type": "function", "function": function})
                self._arguments.append(0)
            elif new := arguments[self._arguments[index] :]:
                pieces.append({"index": index, "function": {"arguments": new}})
            self._arguments[index] = max(self._arguments[index], len(arguments))
        chunk.tool_calls = pieces or None

    def _id(self, parts: Parts, index: int) -> str:
        """It follows from what came before the arguments, so a stream has it in time, and it repeats with a seed."""
        before = repr((parts.thought, parts.calls[:index], parts.calls[index][0])).encode()
        return "call_" + hashlib.sha256(self._prompt + before).hexdigest()[:24]


def _is_whole(arguments: bytes) -> bool:
    try:
        return arguments.endswith(b"}") and json.loads(arguments) is not None
    except ValueError:
        return False

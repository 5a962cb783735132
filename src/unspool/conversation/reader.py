"""Turns what an answer's state has read into the thought, content and calls of chunks and results."""

import hashlib
import json
from array import array
from typing import Any, NamedTuple

from unspool.constraints.protocol import Setup
from unspool.errors import InputError
from unspool.results import Chunk

_UNFINISHED = "\ufffd"
_AMPLE_ROOM = 1024
"""With fewer tokens left, the limit may well cut a call, so a stream holds its arguments back until they are whole."""


class Said(NamedTuple):
    """An answer so far. From one token to the next, each field only grows."""

    thought: bytes = b""
    content: bytes = b""
    calls: tuple[tuple[str, bytes], ...] = ()
    """Each call's tool, and its arguments as JSON."""
    thought_tokens: int = 0
    value: Any = None

    def then(self, later: "Said") -> "Said":
        return Said(
            self.thought + later.thought,
            self.content + later.content,
            self.calls + later.calls,
            self.thought_tokens + later.thought_tokens,
        )


class AnswerReader:
    """Gives each piece of one candidate's answer once. A whole result reads as a single chunk."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._tokens = 0
        self._thought = self._content = ""
        self._calls: list[tuple[str, str]] = []
        """With the two above: what has been given out."""

    def fill(self, chunk: Chunk, said: Said, *, final: bool) -> None:
        """Put into a chunk what `said` adds to the chunks before it."""
        self._tokens += len(chunk.tokens)
        thought, content = _decoded(said.thought, final), _decoded(said.content, final)
        chunk.reasoning = thought[len(self._thought) :] or None
        chunk.content = content[len(self._content) :]
        self._thought = max(self._thought, thought, key=len)
        self._content = max(self._content, content, key=len)

        calls, budget = said.calls, self._setup.budget
        if final and len(calls) < len(self._calls):
            name, _ = self._calls[len(calls)]
            raise InputError(f"the limit of {budget:,} tokens cut off the call of {name}; raise max_tokens")
        if len(calls) > len(self._calls) and budget - self._tokens < _AMPLE_ROOM and not is_whole(calls[-1]):
            calls = calls[:-1]

        pieces: list[dict[str, Any]] = []
        for index, (name, written) in enumerate(calls):
            arguments = _decoded(written, final)
            if index == len(self._calls):
                function = {"name": name, "arguments": arguments}
                pieces.append({"index": index, "id": self._id(said, index), "type": "function", "function": function})
                self._calls.append((name, arguments))
            elif new := arguments[len(self._calls[index][1]) :]:
                pieces.append({"index": index, "function": {"arguments": new}})
                self._calls[index] = name, arguments
        chunk.tool_calls = pieces or None

    def _id(self, said: Said, index: int) -> str:
        """A hash of all that precedes the call's arguments, so that a stream has it in time and a seed repeats it."""
        prompt = array("q", self._setup.prompt).tobytes()
        before = repr((said.thought, said.calls[:index], said.calls[index][0])).encode()
        return "call_" + hashlib.sha256(prompt + before).hexdigest()[:24]


def is_whole(call: tuple[str, bytes]) -> bool:
    _, arguments = call
    try:
        return arguments.endswith(b"}") and json.loads(arguments) is not None
    except ValueError:
        return False


def _decoded(data: bytes, final: bool) -> str:
    text = data.decode(errors="replace")
    return text if final else text.rstrip(_UNFINISHED)

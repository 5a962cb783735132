"""An assistant's turn as parts that begin, grow and end. Each API gives these events its own shape."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pydantic_core import from_json

from unspool.conversation.dialect import Thought
from unspool.engine.prompts import common_start
from unspool.results import Chunk, Result
from unspool.wire.tools import ClientTool, Toolbox

Kind = Literal["thought", "content", "call"]


@dataclass
class TurnPart:
    kind: Kind
    position: int
    """Among all parts of the turn."""
    text: str = ""
    """For a call, its arguments as JSON, or the input of a custom tool."""
    tool: ClientTool = ClientTool("")  # noqa: RUF009 (it is a tuple)


class PartEvent(NamedTuple):
    step: Literal["begun", "grown", "ended"]
    part: TurnPart
    text: str = ""
    """What the part has grown by."""


@dataclass(frozen=True)
class Prefill:
    """The start of the answer, where the client wrote it. The engine repeats it, and the client wants only the rest."""

    text: str = ""
    tokens: Sequence[int] = field(default_factory=list)
    markers: Thought | None = None
    quotes_control_token: bool = False

    def readings(self) -> tuple[list[str], list[str]]:
        """The texts in which the engine may repeat the prefill, as thought and as content.

        There are several, since the prompt decides whether the prefill's markers open or close a thought.
        """
        thoughts, contents = [], [self.text, self.text.lstrip()]
        if self.markers is not None:
            thought, _, content = self.text.lstrip().partition(self.markers.closing.strip() or self.markers.closing)
            thoughts = [thought, thought.removeprefix(self.markers.opening.strip()).lstrip()]
            contents.append(content.lstrip())
        return thoughts, contents

    def count_in(self, tokens: Sequence[int], start: int = 0) -> int:
        """How many of these tokens, which stand at `start` in the output, are the client's own."""
        return common_start(self.tokens[start:], tokens)


class _Echo:
    """Takes the client's own text off the start of a part that arrives in pieces."""

    def __init__(self, readings: Sequence[str]) -> None:
        self._readings = readings
        self._held = ""

    def rest(self, piece: str | None) -> str:
        text = self._held + (piece or "")
        if any(reading.startswith(text) for reading in self._readings):
            self._held = text
            return ""
        own = max((len(reading) for reading in self._readings if text.startswith(reading)), default=0)
        self._readings, self._held = (), ""
        return text[own:]


class Turn:
    """Follows one candidate. A whole result reads as a single chunk."""

    def __init__(self, prefill: Prefill, tools: Toolbox, *, shows_thought: bool) -> None:
        self._tools = tools
        self._arguments = ""
        self._shows_thought = shows_thought
        self.parts: list[TurnPart] = []
        self._thought, self._content = map(_Echo, prefill.readings())

    def add(self, news: Chunk | Result) -> Iterator[PartEvent]:
        if self._shows_thought:
            yield from self._write("thought", self._thought.rest(news.reasoning))
        yield from self._write("content", self._content.rest(news.content))
        for call in news.tool_calls or ():
            if "id" in call:
                tool = self._tools[call["function"]["name"]]
                self._arguments = ""
                yield from self._begin(TurnPart("call", len(self.parts), tool=tool))
            yield from self._write("call", self._call_text(call["function"]["arguments"]))

    def end(self) -> Iterator[PartEvent]:
        if not self.parts:  # Clients index the first part without checking that there is one.
            yield from self._begin(TurnPart("content", 0))
        yield PartEvent("ended", self.parts[-1])

    def read(self, result: Result) -> list[TurnPart]:
        """The parts of a finished candidate."""
        for _ in (*self.add(result), *self.end()):
            pass
        return self.parts

    def _call_text(self, piece: str) -> str:
        """Of a custom tool's arguments, {"input": "..."}, the client gets only the string."""
        call = self.parts[-1]
        if call.tool.kind != "custom":
            return piece
        self._arguments += piece
        so_far = from_json(self._arguments.lstrip() or "{}", allow_partial="trailing-strings", cache_strings=False)
        return str(so_far.get("input", ""))[len(call.text) :]

    def _write(self, kind: Kind, text: str | None) -> Iterator[PartEvent]:
        if not text:
            return
        if not self.parts or self.parts[-1].kind != kind:
            yield from self._begin(TurnPart(kind, len(self.parts)))
        self.parts[-1].text += text
        yield PartEvent("grown", self.parts[-1], text)

    def _begin(self, part: TurnPart) -> Iterator[PartEvent]:
        if self.parts:
            yield PartEvent("ended", self.parts[-1])
        self.parts.append(part)
        yield PartEvent("begun", part)

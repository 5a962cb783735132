"""One candidate as a choice in a response, whole or piece by piece."""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from unspool.results import Chunk, Result, to_json
from unspool.tools.reader import CallReader, CallText
from unspool.wire.logprobs import Spelling

Json = dict[str, Any]


class Choice(Protocol):
    def whole(self, result: Result) -> Json: ...

    def opening(self) -> Json | None:
        """What a stream says before the first chunk."""

    def piece(self, chunk: Chunk) -> Json | None:
        """None where the chunk adds nothing that the client can see yet."""

    def ending(self, result: Result) -> Json: ...


@dataclass(frozen=True)
class Echo:
    """A prompt, to be put before its completions."""

    text: str
    tokens: list[int]
    scored: Result | None
    """The log-probabilities of all tokens but the first."""


@dataclass
class TextChoice:
    """A choice of /v1/completions."""

    index: int
    spelling: Spelling
    with_logprobs: bool
    with_trace: bool
    echo: Echo | None
    offset: int = 0

    def whole(self, result: Result) -> Json:
        opening, choice = self.opening(), self._choice(result)
        if opening is not None:
            choice["text"] = opening["text"] + choice["text"]
            for name, entries in (opening["logprobs"] or {}).items():
                choice["logprobs"][name][:0] = entries
        return choice | _outcome(result)

    def opening(self) -> Json | None:
        if (echo := self.echo) is None:
            return None
        self.offset = len(echo.text)
        logprobs = None
        if echo.scored is not None:
            logprobs = self.spelling.completion_entries(
                echo.tokens, [None, *(echo.scored.logprobs or ())], [{}, *_best(echo.scored, len(echo.tokens) - 1)]
            ) | {"text_offset": self.spelling.offsets(echo.tokens, echo.text)}
        return {"index": self.index, "text": echo.text, "logprobs": logprobs, "finish_reason": None}

    def piece(self, chunk: Chunk) -> Json | None:
        choice = self._choice(chunk)
        shows_tokens = self.with_logprobs or self.with_trace or chunk.text is None
        return choice if chunk.text or (chunk.tokens and shows_tokens) else None

    def ending(self, result: Result) -> Json:
        return {"index": self.index, "text": "", "logprobs": None} | _outcome(result)

    def _choice(self, part: Result | Chunk) -> Json:
        choice: Json = {"index": self.index, "text": part.text or "", "logprobs": None, "finish_reason": None}
        if self.with_logprobs:
            offsets, self.offset = self.spelling.offsets_from(self.offset, part.tokens)
            entries = self.spelling.completion_entries(part.tokens, part.logprobs or (), _best(part, len(part.tokens)))
            choice["logprobs"] = entries | {"text_offset": offsets}
        if part.text is None:
            choice["tokens"] = part.tokens
        if self.with_trace:
            choice["trace"] = _trace(part)
        return choice


@dataclass
class ChatChoice:
    """A choice of /v1/chat/completions."""

    index: int
    spelling: Spelling
    with_logprobs: bool
    with_trace: bool
    end_tokens: Sequence[int]
    reply_id: str
    reader: CallReader | None

    def whole(self, result: Result) -> Json:
        content: str | None = result.text or ""
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if self.reader is not None and result.tool_calls:
            message["content"] = self.reader.read(result.text or "")[0] or None
            message["tool_calls"] = [
                call | {"id": self._call_id(position)} for position, call in enumerate(result.tool_calls)
            ]
        return {"index": self.index, "message": message} | self._per_token(result) | _outcome(result)

    def opening(self) -> Json:
        delta = {"role": "assistant", "content": ""}
        return {"index": self.index, "delta": delta, "logprobs": None, "finish_reason": None}

    def piece(self, chunk: Chunk) -> Json | None:
        delta = self._delta(*self.reader.read(chunk.text or "")) if self.reader else self._delta(chunk.text or "", [])
        if not delta and not (chunk.tokens and (self.with_logprobs or self.with_trace)):
            return None
        return {"index": self.index, "delta": delta, "finish_reason": None} | self._per_token(chunk)

    def ending(self, result: Result) -> Json:
        delta = self._delta(self.reader.rest(), []) if self.reader else {}
        return {"index": self.index, "delta": delta, "logprobs": None} | _outcome(result)

    def _delta(self, content: str, calls: list[CallText]) -> Json:
        delta: Json = {"content": content} if content else {}
        for call in calls:
            entry: Json = {"index": call.position, "function": {"arguments": call.arguments}}
            if call.name is not None:
                entry |= {"id": self._call_id(call.position), "type": "function"}
                entry["function"]["name"] = call.name
            delta.setdefault("tool_calls", []).append(entry)
        return delta

    def _call_id(self, position: int) -> str:
        """A stream needs the id before the call is finished, so the library's own cannot serve."""
        return "call_" + hashlib.sha256(f"{self.reply_id} {self.index} {position}".encode()).hexdigest()[:24]

    def _per_token(self, part: Result | Chunk) -> Json:
        """As in OpenAI's chat API, the end token has no entry."""
        fields: Json = {"logprobs": None}
        shown = [at for at, token in enumerate(part.tokens) if token not in self.end_tokens]
        if self.with_logprobs:
            logprobs, best = part.logprobs or (), _best(part, len(part.tokens))
            content = [self.spelling.chat_entry(part.tokens[at], logprobs[at], best[at]) for at in shown]
            fields["logprobs"] = {"content": content, "refusal": None}
        if self.with_trace:
            trace = _trace(part)
            fields["trace"] = [trace[at] for at in shown]
        return fields


def _best(part: Result | Chunk, count: int) -> Sequence[Mapping[int, float]]:
    return part.top_logprobs or [{}] * count


def _trace(part: Result | Chunk) -> list[Json]:
    entries = to_json(Result(trace=part.trace))["trace"]
    return [{"token": token, **entry} for token, entry in zip(part.tokens, entries, strict=True)]


def _outcome(result: Result) -> Json:
    reason = "tool_calls" if result.tool_calls else "length" if result.finish_reason == "length" else "stop"
    outcome = {"finish_reason": reason, "stop_reason": result.stop_reason, "closed": result.finish_reason == "closed"}
    return (
        outcome if result.rank_score is None else outcome | {"rank_score": max(result.rank_score, -sys.float_info.max)}
    )

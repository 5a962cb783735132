"""What the engine returns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal, TypeAlias

from unspool.errors import UnspoolError

FinishReason: TypeAlias = Literal["stop", "length", "closed", "error"]
LOWEST_LOGPROB = -9999.0


@dataclass
class Stats:
    """What one request cost, all its candidates together."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    forced_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    model_calls: int = 0
    preemptions: int = 0
    cache_bytes: int = 0
    seconds: float = 0.0
    seconds_to_first_token: float | None = None
    reasoning_tokens: int = 0


class TraceEntry(dict[str, Any]):
    """How one token came about: `source`, and what the back end adds. Keys also read as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


@dataclass
class Result:
    text: str | None = None
    tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason = "stop"
    stop_reason: str | int | None = None
    value: Any = None
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    """For each token, the best ids and their log-probabilities, best first."""
    score: float | None = None
    rank_score: float | None = None
    is_greedy: bool | None = None
    tool_calls: list[dict[str, Any]] | None = None
    seed: int | None = None
    error: UnspoolError | None = None
    stats: Stats = field(default_factory=Stats, compare=False)
    trace: list[TraceEntry] = field(default_factory=list, repr=False, compare=False)
    candidates: list["Result"] = field(default_factory=list, repr=False, compare=False)
    weight: float | None = None
    """A particle's share of the distribution over valid outputs."""
    reasoning: str | None = None
    """The thought, without its markers."""
    content: str | None = None
    """What is meant for the reader: `text` without thought, calls and markers."""
    probabilities: dict[str, float] | None = None
    """From `classify`: each label's share of 1."""


@dataclass
class Chunk:
    """What is new in candidate `index`. The last chunk of a stream carries the `result`."""

    index: int = 0
    text: str | None = None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    trace: list[TraceEntry] = field(default_factory=list)
    value: Any = None
    result: Result | None = None
    reasoning: str | None = None
    content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    """Pieces of calls, as in OpenAI's streams. Only a call's first piece has its id and name."""


@dataclass(frozen=True)
class EngineInfo:
    backend: str
    precision: str | None
    instruction_set: str | None
    threads: int | None
    context_length: int | None
    eos_tokens: tuple[int, ...]
    vocab_size: int
    cache_bytes: int
    cache_precision: str | None
    task: Literal["generate", "embed", "rerank"] = "generate"


@dataclass(frozen=True)
class LoadReport:
    running: int = 0
    waiting: int = 0
    used_bytes: int = 0
    retired: int = 0
    """How many states the prefix cache holds."""


def to_json(result: Result) -> dict[str, Any]:
    """A result as strict JSON. A log-probability of -inf becomes `LOWEST_LOGPROB`."""
    record = {name: value for name, value in vars(result).items() if name != "candidates"}
    record["error"] = result.error and str(result.error)
    if len(result.candidates) > 1:
        record["candidates"] = [to_json(candidate) for candidate in result.candidates]
    plain: dict[str, Any] = _plain(record)
    return plain


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return LOWEST_LOGPROB if value == -math.inf else value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if is_dataclass(value):
        return {item.name: _plain(getattr(value, item.name)) for item in fields(value) if item.repr}
    return str(value)

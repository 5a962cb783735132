"""What /metrics reports."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from unspool.results import Result

if TYPE_CHECKING:
    from unspool import Engine

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_TOKEN_KINDS = ("prompt", "cached", "forced", "drafted", "accepted")


class Metrics:
    """Has a registry of its own, so that two servers may share a process."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter("unspool_requests", "Requests that have ended.", ["path", "status"], registry=registry)
        self._tokens = Counter("unspool_tokens", "Tokens of answered requests.", ["kind"], registry=registry)
        self._seconds = Histogram(
            "unspool_request_seconds", "Time to answer a request.", buckets=_SECONDS, registry=registry
        )
        self._first_token = Histogram(
            "unspool_first_token_seconds", "Time to a prompt's first token.", buckets=_SECONDS, registry=registry
        )
        self._prompts = Gauge("unspool_prompts", "Prompts in the engine.", ["state"], registry=registry)
        self._cache = Gauge("unspool_cache_bytes", "Memory of running and retired sequences.", registry=registry)
        self._retired = Gauge("unspool_retired_sequences", "Sequences in the prefix cache.", registry=registry)

    def count(self, path: str, status: int) -> None:
        self._requests.labels(path, status).inc()

    def observe(self, results: Iterable[Result], seconds: float) -> None:
        self._seconds.observe(seconds)
        for result in results:
            for kind in _TOKEN_KINDS:
                self._tokens.labels(kind).inc(getattr(result.stats, f"{kind}_tokens"))
            self._tokens.labels("completion").inc(sum(len(candidate.tokens) for candidate in result.candidates))
            if result.stats.seconds_to_first_token is not None:
                self._first_token.observe(result.stats.seconds_to_first_token)

    def render(self) -> bytes:
        load = self._engine.load_report()
        self._prompts.labels("running").set(load.running)
        self._prompts.labels("waiting").set(load.waiting)
        self._cache.set(load.used_bytes)
        self._retired.set(load.retired)
        return generate_latest(self._registry)

"""What /metrics reports."""

from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from unspool.results import LoadReport
from unspool.wire.exchange import Exchange

if TYPE_CHECKING:
    from unspool.server.models import Models

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_TOKEN_KINDS = ("prompt", "cached", "forced", "drafted", "accepted")


class Metrics:
    """Has a registry of its own, so that two servers may share a process."""

    def __init__(self, models: "Models") -> None:
        self._models = models
        self.is_by_model = len(models.all) > 1
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        by_model = ["model"] if self.is_by_model else []

        def metric(kind: Any, name: str, meaning: str, *labels: str, **settings: Any) -> Any:
            return kind(f"unspool_{name}", meaning, [*labels, *by_model], registry=registry, **settings)

        self._requests = metric(Counter, "requests", "Requests that have ended.", "path", "status")
        self._tokens = metric(Counter, "tokens", "Tokens of answered requests.", "kind")
        self._seconds = metric(Histogram, "request_seconds", "Time to answer a request.", buckets=_SECONDS)
        self._first_token = metric(Histogram, "first_token_seconds", "Time to a first token.", buckets=_SECONDS)
        self._prompts = metric(Gauge, "prompts", "Prompts in the engine.", "state")
        self._cache = metric(Gauge, "cache_bytes", "Memory of running and retired sequences.")
        self._retired = metric(Gauge, "retired_sequences", "Sequences in the prefix cache.")
        self._weights = metric(Gauge, "weight_bytes", "Memory of the weights that are loaded.")

    def count(self, path: str, status: int, model: str) -> None:
        self._series(self._requests, model, path, status).inc()

    def observe(self, exchange: Exchange, seconds: float) -> None:
        """A request that ran no model, as to /tokenize, is left out."""
        model = exchange.host.model
        all_stats = [result.stats for result in exchange.results] or exchange.stats
        if all_stats:
            self._series(self._seconds, model).observe(seconds)
            self._series(self._tokens, model, "completion").inc(Exchange.usage(exchange).output)
        for stats in all_stats:
            for kind in _TOKEN_KINDS:
                self._series(self._tokens, model, kind).inc(getattr(stats, f"{kind}_tokens"))
            if stats.seconds_to_first_token is not None:
                self._series(self._first_token, model).observe(stats.seconds_to_first_token)

    def render(self) -> bytes:
        for model in self._models.all:
            load = model.host.engine.load_report() if model.host else LoadReport()
            self._series(self._prompts, model.name, "running").set(load.running)
            self._series(self._prompts, model.name, "waiting").set(load.waiting)
            self._series(self._cache, model.name).set(load.used_bytes)
            self._series(self._retired, model.name).set(load.retired)
            self._series(self._weights, model.name).set(model.weight_bytes if model.host else 0)
        return generate_latest(self._registry)

    def _series(self, metric: Any, model: str, *labels: object) -> Any:
        labels = (*labels, model) if self.is_by_model else labels
        return metric.labels(*labels) if labels else metric

"""One line in the log, and one count in the metrics, for each request. No line holds a prompt or an answer."""

import logging
import time
import traceback
from collections.abc import Collection
from dataclasses import dataclass, field
from http import HTTPMethod

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from unspool import wire
from unspool.errors import escaped
from unspool.server.metrics import Metrics
from unspool.wire.exchange import Usage

CLIENT_LEFT = 499
"""Logged and counted, as nginx does; never sent."""
RECORD = "unspool.record"
"""The key of a request's `Record` in its scope."""
_PROBES = ("/health", "/metrics")
_log = logging.getLogger("unspool.server")


@dataclass
class Record:
    status: int = CLIENT_LEFT
    usage: Usage = field(default_factory=Usage)
    model: str = ""
    """The name of the model that was chosen, which is never the client's own text."""


class RequestLog:
    """Middleware. A handler may correct the record, since a stream can fail after its status was sent."""

    def __init__(self, app: ASGIApp, routes: Collection[str], metrics: Metrics) -> None:
        self._app = app
        self._routes = routes
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        record, path, started = Record(), path_of(scope), time.perf_counter()

        async def noting(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
            await send(message)

        try:
            await self._app({**scope, RECORD: record}, receive, noting)
        except Exception:
            record.status = 500
            raise
        finally:
            # An unknown path or method is the client's own text.
            route = path if path in self._routes else "other"
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "OTHER"
            if method == "POST":
                self._metrics.count(route if route in wire.ROUTES else "other", record.status, record.model)
            level = logging.DEBUG if route in _PROBES and record.status == 200 else logging.INFO
            line = "%s %s %d prompt_tokens=%d cached_tokens=%d completion_tokens=%d seconds=%.3f%s"
            seconds = time.perf_counter() - started
            model = f" model={escaped(record.model)}" if record.model and self._metrics.is_by_model else ""
            _log.log(level, line, method, route, record.status, *record.usage[:3], seconds, model)


def path_of(scope: Scope) -> str:
    """Without the prefix under which the application is mounted."""
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


def log_event(text: str) -> None:
    _log.info("%s", escaped(text))


def log_failure(route: str, error: BaseException) -> None:
    """As `exc_info` would, but a message may quote a client's names, which must not forge lines."""
    lines = [f"{route} failed"]
    cause: traceback.TracebackException | None = traceback.TracebackException.from_exception(error)
    while cause is not None:
        lines += [escaped("".join(cause.format_exception_only()).strip()), "".join(cause.stack.format()).rstrip()]
        cause = cause.__cause__
    _log.error("%s", "\n".join(lines))


def log_to_stderr() -> None:
    """For a process that does nothing but serve."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    _log.handlers, _log.propagate = [handler], False
    _log.setLevel(logging.INFO)

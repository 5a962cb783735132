"""One exchange over HTTP: read the body, admit it, answer it, and stop when the client leaves."""

import asyncio
import json
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from unspool import wire
from unspool.errors import InputError
from unspool.server.log import CLIENT_LEFT, RECORD, log_failure
from unspool.server.metrics import Metrics
from unspool.server.models import Models
from unspool.wire.exchange import Exchange, Generation
from unspool.wire.failures import WireError
from unspool.wire.items import Json
from unspool.wire.limits import Limits

SILENT_SECONDS = 3.0
"""The longest that a stream says nothing. Clients' timeouts for a read start at about five."""
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


@dataclass
class Service:
    """What all exchanges share. Only the event loop's thread touches it."""

    models: Models
    limits: Limits
    metrics: Metrics
    admitted: int = 0


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")


def error_response(path: str, error: BaseException, headers: Mapping[str, str] | None = None) -> Response:
    """An error in the shape of the API that `path` belongs to."""
    status, body = wire.ROUTES.get(path, Exchange).error_body(error)
    extra = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(status, {})
    return json_response(body, status, {**(headers or {}), **extra})


class Handler(Response):
    """Works at the ASGI level, since the status of a stream is known only once the engine has taken the request."""

    def __init__(self, service: Service, url: str) -> None:
        super().__init__()
        self._service = service
        self._url = url
        self._places = 0
        self._limits = service.limits
        self._exchange: Exchange | None = None
        self._streaming: Generation | None = None
        """Set once the status has been sent."""
        self._started = time.perf_counter()
        self._sending = asyncio.Lock()
        self._last_sent = 0.0
        self.status_code = CLIENT_LEFT

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            raw = await self._read(scope, receive)
            answering = asyncio.create_task(self._answer(raw, scope, receive, send))
            leaving = asyncio.create_task(_disconnect(receive))
            leaving.add_done_callback(lambda _: answering.cancel())
            try:
                await asyncio.wait([answering])
            finally:
                leaving.cancel()
                answering.cancel()
            if not answering.cancelled():
                answering.result()
        except (ClientDisconnect, ConnectionError):
            pass
        except asyncio.CancelledError:
            # Uvicorn cancels when the time to drain is up. If this were raised again, the client would get no 503.
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._report(WireError("the server is shutting down", status=503), scope, receive, send)
        except Exception as error:
            await self._report(error, scope, receive, send)
        finally:
            self._service.admitted -= self._places
            scope[RECORD].status = self.status_code
            if self._exchange is not None:
                scope[RECORD].usage = self._exchange.spent()

    async def _read(self, scope: Scope, receive: Receive) -> bytearray:
        limits = self._limits
        too_large = WireError(f"the body is larger than {limits.body_bytes} bytes", status=413, code="body_too_large")
        declared = Headers(scope=scope).get("content-length", "")
        if declared.isdecimal() and int(declared) > limits.body_bytes:
            raise too_large
        raw = bytearray()
        try:
            async with asyncio.timeout(limits.stall_seconds):
                async for part in Request(scope, receive).stream():
                    raw += part
                    if len(raw) > limits.body_bytes:
                        raise too_large
        except TimeoutError:
            raise WireError(f"the body did not arrive within {limits.stall_seconds:g} s", status=408) from None
        return raw

    async def _answer(self, raw: bytearray, scope: Scope, receive: Receive, send: Send) -> None:
        models, route = self._service.models, wire.ROUTES[self._url]
        self._hold(1)
        body = await asyncio.to_thread(self._parse, raw)
        model = models.find(body.get("model"), route.task)
        scope[RECORD].model = model.name
        models.check_task(model, route.task)
        async with models.using(model) as host:
            models.check_task(model, route.task)  # It was unknown if the model's files could not be read before.
            exchange = self._exchange = await host.engine.in_thread(lambda: route(host, body))
            self._hold(exchange.places)
            if isinstance(exchange, Generation) and exchange.body.stream:
                await self._stream(exchange, send)
            else:
                await json_response(await exchange.whole())(scope, receive, send)
        self.status_code = 200
        self._service.metrics.observe(exchange, time.perf_counter() - self._started)

    def _parse(self, raw: bytearray) -> dict[str, Any]:
        try:
            body = json.loads(raw)
        except RecursionError:
            raise WireError(f"the body is nested more than {self._limits.nesting} deep") from None
        except ValueError as error:
            raise WireError(f"the body is not valid JSON: {error}") from None
        if not isinstance(body, dict):
            raise WireError("the body must be a JSON object")
        return body

    def _hold(self, places: int) -> None:
        """Hold this many places in the queue, in all."""
        service = self._service
        if service.admitted - self._places + places > self._limits.queue:
            message = f"the queue is full ({self._limits.queue} prompts); try again later"
            raise WireError(message, status=429, code="queue_full")
        service.admitted += places - self._places
        self._places = places

    async def _stream(self, exchange: Generation, send: Send) -> None:
        await exchange.accept(streams=True)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._streaming, self._last_sent = exchange, time.monotonic()
        keeping_alive = asyncio.create_task(self._keep_alive(exchange, send))
        try:
            await exchange.stream(partial(self._send_events, send))
        finally:
            keeping_alive.cancel()
        await self._send_text(exchange.stream_ending, send, last=True)

    async def _keep_alive(self, exchange: Generation, send: Send) -> None:
        """A stream is silent while it waits for a place, during a long prompt, and while a thought or call is held."""
        with suppress(ClientDisconnect, ConnectionError):
            while True:
                last_sent = self._last_sent
                await asyncio.sleep(last_sent + SILENT_SECONDS - time.monotonic())
                if self._sending.locked():
                    self._last_sent = time.monotonic()
                elif self._last_sent == last_sent:
                    await self._send_events(send, [exchange.keep_alive()])

    async def _send_events(self, send: Send, events: Iterable[Json]) -> None:
        if text := _framed(events):
            await self._send_text(text, send)

    async def _send_text(self, text: bytes, send: Send, *, last: bool = False) -> None:
        message: Message = {"type": "http.response.body", "body": text, "more_body": not last}
        try:
            # A client that stays but does not read would hold its place and its memory for ever.
            async with asyncio.timeout(self._limits.stall_seconds), self._sending:
                await send(message)
                self._last_sent = time.monotonic()
        except TimeoutError:
            raise ClientDisconnect from None

    async def _report(self, error: Exception, scope: Scope, receive: Receive, send: Send) -> None:
        if not isinstance(error, InputError):
            log_failure(self._url, error)
        response = error_response(self._url, error)
        self.status_code = response.status_code
        if (exchange := self._streaming) is None:
            await response(scope, receive, send)
        else:
            text = _framed(exchange.failure_events(error))
            await send({"type": "http.response.body", "body": text + exchange.stream_ending})


def _framed(events: Iterable[Json]) -> bytes:
    """As server-sent events, each under its type if it has one."""
    text = bytearray()
    for event in events:
        if "type" in event:
            text += f"event: {event['type']}\n".encode()
        text += b"data: %b\n\n" % to_json(event)
    return bytes(text)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

"""One generation over HTTP: read the body, admit it, answer it, and stop when the client leaves."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json, to_json
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from unspool import wire
from unspool.errors import InputError
from unspool.server.metrics import Metrics
from unspool.wire import Limits, WireError

if TYPE_CHECKING:
    from unspool import Engine

CLIENT_LEFT = 499
"""Counted in the metrics, as nginx does; never sent."""
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_log = logging.getLogger("unspool.server")


@dataclass
class Service:
    """What all exchanges share. Only the event loop's thread touches it."""

    engine: "Engine"
    model: str
    only_this_model: bool
    limits: Limits
    metrics: Metrics
    admitted: int = 0

    def check_model(self, name: str | None) -> None:
        if self.only_this_model and name not in (None, self.model):
            message = f"the model {name!r} does not exist; this server has {self.model!r}"
            raise WireError(message, param="model", status=404, code="model_not_found")

    def check_engine(self) -> None:
        if self.engine.closed:
            raise WireError("the engine has stopped", status=503)


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")


def error_response(error: BaseException, headers: Mapping[str, str] | None = None) -> Response:
    status, body = wire.error_body(error)
    extra = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(status, {})
    return json_response(body, status, {**(headers or {}), **extra})


class Exchange(Response):
    """Works at the ASGI level, since the status of a stream is known only once the engine has taken the request."""

    def __init__(self, service: Service, url: str) -> None:
        super().__init__()
        self._service = service
        self._url = url
        self._places = 0
        self._streaming = False
        self._started = time.perf_counter()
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
        except asyncio.CancelledError:  # The time to drain is up. Raising on would cost the client its reason.
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._report(WireError("the server is shutting down", status=503), scope, receive, send)
        except Exception as error:
            await self._report(error, scope, receive, send)
        finally:
            self._service.admitted -= self._places
            self._service.metrics.count(self._url, self.status_code)

    async def _read(self, scope: Scope, receive: Receive) -> bytearray:
        limits = self._service.limits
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
        service = self._service
        service.check_engine()
        self._hold(1)
        call = await asyncio.to_thread(self._parse, raw)
        service.check_model(call.body.model)
        self._hold(len(call.prompts))
        reply = wire.Reply(service.engine, call, service.model)
        if call.body.stream:
            await self._stream(reply, send)
        else:
            await json_response(await reply.whole())(scope, receive, send)
        self.status_code = 200
        service.metrics.observe(reply.results, time.perf_counter() - self._started)

    def _parse(self, raw: bytearray) -> wire.Call:
        try:
            body = from_json(bytes(raw).removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            if "recursion" in str(error):
                raise WireError(f"the body is nested more than {self._service.limits.nesting} deep") from None
            raise WireError(f"the body is not valid JSON: {error}") from None
        return wire.parse(self._service.engine, self._url, body, self._service.limits)

    def _hold(self, places: int) -> None:
        """Hold this many places in the queue, in all."""
        service = self._service
        if service.admitted - self._places + places > service.limits.queue:
            message = f"the queue is full ({service.limits.queue} prompts); try again later"
            raise WireError(message, status=429, code="queue_full")
        service.admitted += places - self._places
        self._places = places

    async def _stream(self, reply: wire.Reply, send: Send) -> None:
        async with aclosing(reply.events()) as events:
            async for event in events:
                if not self._streaming:
                    self._streaming = True
                    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                await self._send_event(to_json(event), send)
        await self._send_event(b"[DONE]", send, last=True)

    async def _send_event(self, data: bytes, send: Send, *, last: bool = False) -> None:
        message: Message = {"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": not last}
        try:
            # A client that stays but does not read would hold its place and its memory for ever.
            async with asyncio.timeout(self._service.limits.stall_seconds):
                await send(message)
        except TimeoutError:
            raise ClientDisconnect from None

    async def _report(self, error: Exception, scope: Scope, receive: Receive, send: Send) -> None:
        if not isinstance(error, InputError):
            _log.error("%s failed", self._url, exc_info=error)
        self.status_code, body = wire.error_body(error)
        if self._streaming:
            await send({"type": "http.response.body", "body": b"data: %b\n\ndata: [DONE]\n\n" % to_json(body)})
        else:
            await error_response(error)(scope, receive, send)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

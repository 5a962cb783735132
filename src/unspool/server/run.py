"""Listens on a port until a signal says to stop."""

import asyncio
import gc
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from unspool.errors import InputError
from unspool.wire.limits import Limits

KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep an idle connection, so that it is they who close it and no request is lost in between."""


def bind(host: str, port: int) -> socket.socket:
    """Take the port without listening yet, so that a clash shows before the model is loaded."""
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        if sys.platform != "win32":  # There it would let two servers take the same port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, OverflowError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        raise InputError(f"cannot listen on {host} port {port}: {error}") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _impatient_protocol(stall_seconds: float) -> type[asyncio.Protocol]:
    """Uvicorn times out only the silence after an answer, and stops that clock at the first byte."""

    class ImpatientProtocol(AutoHTTPProtocol):  # type: ignore[valid-type,misc]
        _patience: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._wait_for_headers()

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            if self.cycle is not None and not self.cycle.response_complete:
                self._stop_waiting()
            elif self._patience is None:
                self._wait_for_headers()

        def connection_lost(self, error: Exception | None) -> None:
            self._stop_waiting()
            super().connection_lost(error)

        def _wait_for_headers(self) -> None:
            self._patience = self.loop.call_later(stall_seconds, self.transport.close)

        def _stop_waiting(self) -> None:
            if self._patience is not None:
                self._patience.cancel()
                self._patience = None

    return ImpatientProtocol


def server_for(
    app: ASGIApp, drain_seconds: int | None = None, stall_seconds: float = Limits.stall_seconds
) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=_impatient_protocol(stall_seconds),
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain_seconds,
    )
    return uvicorn.Server(config)


def run(app: ASGIApp, listener: socket.socket, drain_seconds: int, on_ready: Callable[[], None]) -> None:
    """Serve until SIGTERM or Ctrl-C, then take no more connections and finish the requests in hand."""
    server = server_for(app, drain_seconds)
    # Uvicorn raises the signal again after draining; with these handlers that ends in a clean exit.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    gc.freeze()  # A full collection holds up every stream, and would walk all that the imports and the model made.
    listener.listen(server.config.backlog)
    on_ready()
    server.run([listener])

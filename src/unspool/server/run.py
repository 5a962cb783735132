"""Listens on a port until a signal says to stop."""

import signal
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from unspool.errors import InputError

KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep an idle connection, so that it is they who close it and no request is lost in between."""


def bind(host: str, port: int) -> socket.socket:
    """Take the port without listening yet, so that a clash shows before the model is loaded."""
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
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


def server_for(app: ASGIApp, drain_seconds: int | None = None) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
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
    listener.listen(server.config.backlog)
    on_ready()
    server.run([listener])

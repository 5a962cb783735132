"""Which web pages may call the server.

A browser lets any page send a simple POST to any address, loopback included. It names the page in `Origin`. Anyone
can also point a name of their own at 127.0.0.1. Their page then seems to come from this server, and only `Host` tells.
"""

import ipaddress
import socket
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias
from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from unspool.errors import InputError
from unspool.wire.failures import WireError

ANY = "*"
_DEFAULT_PORTS = {"http": 80, "https": 443}
_NAMES_FROM_CONTAINERS = ("host.docker.internal", "host.containers.internal")


_Address: TypeAlias = tuple[str, int | None] | None


class Origin(NamedTuple):
    scheme: str
    name: str
    port: int | None


class Origins:
    def __init__(self, allowed: Iterable[str], address: tuple[str, int] | None, *, has_key: bool) -> None:
        """`address` is where the server listens. If that is unknown, the address that a request reached counts."""
        self._address = address
        self._has_key = has_key
        self._any = False
        self._allowed: set[Origin] = set()
        for url in [allowed] if isinstance(allowed, str) else allowed:
            if url == ANY:
                self._any = True
            elif origin := _read(url):
                self._allowed.add(origin)
            else:
                raise InputError(f"an origin is a scheme, a name and a port, as in http://localhost:3000, not {url!r}")
        self._names = {socket.gethostname().lower(), *_NAMES_FROM_CONTAINERS, *(each.name for each in self._allowed)}

    def knows(self, host_header: str, reached: _Address = None) -> bool:
        """Whether a client may call the server by this name. No stranger can point an IP address at it."""
        if self._any or self._has_key or not host_header or not self._loopback_origins(reached):
            return True
        host = _read(f"http://{host_header}")
        return host is not None and (host.name in self._names or _is_loopback(host.name) or _is_address(host.name))

    def admits(self, origin_header: str, host_header: str, reached: _Address = None) -> bool:
        origin, own = _read(origin_header), self._loopback_origins(reached)
        if self._any or origin in self._allowed or origin in own:
            return True
        # The scheme is the page's, since a proxy in front may have taken TLS off.
        if origin is None or origin.scheme not in _DEFAULT_PORTS or origin != _read(f"{origin.scheme}://{host_header}"):
            return False
        return _is_loopback(origin.name) or self._has_key or not own

    def _loopback_origins(self, reached: _Address) -> set[Origin]:
        """The server's own, or none if it is not on loopback."""
        name, port = self._address or reached or ("", None)
        return {Origin("http", each, port) for each in (name, "localhost")} if _is_loopback(name) else set()


class OriginGuard:
    """Middleware that refuses other pages' requests, and answers the preflights of those that are admitted."""

    def __init__(self, app: ASGIApp, origins: Origins, refusal: Callable[[Request, Exception], Response]) -> None:
        self._app = app
        self._origins = origins
        self._refusal = refusal
        self._with_cors = CORSMiddleware(
            app,
            allow_origin_regex=".*",
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["retry-after"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request, reached = Request(scope), scope.get("server")
        origin, host = request.headers.get("origin"), request.headers.get("host", "")
        app = self._app if origin is None else self._with_cors
        if origin is not None and not self._origins.admits(origin, host, reached):
            message = f"pages of {origin[:200]} may not call this server; see --allow-origin, or allow_origins"
            app = self._refusal(request, WireError(message, status=403, code="origin_not_allowed"))
        elif not self._origins.knows(host, reached):
            message = f"this server is not known as {host[:200]}; set an API key, or name it in --allow-origin"
            app = self._refusal(request, WireError(message, status=403, code="host_not_allowed"))
        await app(scope, receive, send)


def _read(url: str) -> Origin | None:
    try:
        parts = urlsplit(url)
        port = parts.port or _DEFAULT_PORTS.get(parts.scheme)
    except ValueError:
        return None
    has_more = parts.path not in ("", "/") or parts.query or parts.fragment or "@" in parts.netloc
    if has_more or not parts.scheme or not parts.hostname or ANY in parts.hostname:
        return None
    return Origin(parts.scheme, parts.hostname, port)


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _is_loopback(name: str) -> bool:
    if not _is_address(name):
        return name == "localhost" or name.endswith(".localhost")
    address = ipaddress.ip_address(name)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback

"""Which web pages may call the server.

A browser lets any page send a simple POST to any address, loopback included. It names the page in `Origin`.
"""

import ipaddress
from collections.abc import Callable, Iterable
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from unspool.errors import InputError
from unspool.wire.failures import WireError

ANY = "*"
_DEFAULT_PORTS = {"http": 80, "https": 443}


class Origin(NamedTuple):
    scheme: str
    name: str
    port: int | None


class Origins:
    def __init__(self, allowed: Iterable[str], address: tuple[str, int], *, has_key: bool) -> None:
        """`address` is where the server listens."""
        self._any = False
        self._allowed: set[Origin] = set()
        for url in allowed:
            if url == ANY:
                self._any = True
            elif origin := _read(url):
                self._allowed.add(origin)
            else:
                raise InputError(f"an origin is a scheme, a name and a port, as in http://localhost:3000, not {url!r}")
        listening, port = address
        on_loopback = _is_loopback(listening)
        self._own = {Origin("http", name, port) for name in (listening, "localhost")} if on_loopback else set()
        # Anyone can point a name of their own at 127.0.0.1, and their page then seems to come from this server.
        self._only_loopback_names = on_loopback and not has_key

    def admits(self, origin_header: str, host_header: str) -> bool:
        origin = _read(origin_header)
        if self._any or origin in self._allowed or origin in self._own:
            return True
        # The scheme is the page's, since a proxy in front may have taken TLS off.
        if origin is None or origin.scheme not in _DEFAULT_PORTS or origin != _read(f"{origin.scheme}://{host_header}"):
            return False
        return _is_loopback(origin.name) or not self._only_loopback_names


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
        request = Request(scope) if scope["type"] == "http" else None
        if request is None or "origin" not in request.headers:
            await self._app(scope, receive, send)
        elif self._origins.admits(request.headers["origin"], request.headers.get("host", "")):
            await self._with_cors(scope, receive, send)
        else:
            message = f"pages of {request.headers['origin'][:200]} may not call this server; see --allow-origin"
            refusal = self._refusal(request, WireError(message, status=403, code="origin_not_allowed"))
            await refusal(scope, receive, send)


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


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")

"""The server's routes."""

import hmac
import time
from collections.abc import Callable
from importlib import resources
from typing import TYPE_CHECKING, Any

from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from unspool.errors import InputError
from unspool.server.exchange import Exchange, Service, error_response, json_response
from unspool.server.metrics import CONTENT_TYPE, Metrics
from unspool.wire import CHAT, COMPLETIONS, Limits, WireError

if TYPE_CHECKING:
    from unspool import Engine

_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/playground.js": ("playground.js", "text/javascript"),
    "/playground.css": ("playground.css", "text/css"),
}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; base-uri 'none'",
    "x-content-type-options": "nosniff",
}


def create_app(
    engine: "Engine",
    *,
    model: str = "unspool",
    only_this_model: bool = False,
    api_key: str | None = None,
    limits: Limits | None = None,
) -> FastAPI:
    """An ASGI application that serves `engine` under the name `model`. The caller closes the engine.

    With `only_this_model`, a request for another name gets 404. With `api_key`, everything but the playground's files
    and /health needs it as a bearer token.
    """
    if api_key == "":
        raise InputError("the API key is empty")
    service = Service(engine, model, only_this_model, limits or Limits(), Metrics(engine))
    app = FastAPI(title="unspool", openapi_url=None)
    created = int(time.time())

    async def check_key(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = api_key is None or hmac.compare_digest(given.strip().encode("latin-1"), api_key.encode())
        if api_key is not None and not (matches and scheme.lower() == "bearer"):
            raise WireError("the API key is missing or wrong", status=401, code="invalid_api_key")

    def card() -> dict[str, Any]:
        info, tokenizer = engine.info, engine.tokenizer
        return {"id": model, "object": "model", "created": created, "owned_by": "unspool"} | {
            "context_length": info.context_length,
            "backend": info.backend,
            "precision": info.precision,
            "chat": tokenizer is not None and tokenizer.template is not None,
        }

    guarded = [Depends(check_key)]

    @app.post(CHAT, dependencies=guarded)
    async def chat_completions() -> Response:
        return Exchange(service, CHAT)

    @app.post(COMPLETIONS, dependencies=guarded)
    async def completions() -> Response:
        return Exchange(service, COMPLETIONS)

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> Response:
        return json_response({"object": "list", "data": [card()]})

    @app.get("/v1/models/{name:path}", dependencies=guarded)
    async def one_model(name: str) -> Response:
        service.check_model(name)
        return json_response(card())

    @app.get("/metrics", dependencies=guarded)
    async def metrics() -> Response:
        return Response(service.metrics.render(), media_type=CONTENT_TYPE)

    @app.get("/health")
    async def health() -> Response:
        service.check_engine()
        return json_response({"status": "ok"})

    for path, (name, media_type) in _PAGE_FILES.items():
        app.get(path)(_page_file(name, media_type))

    @app.exception_handler(WireError)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: Exception) -> Response:
        headers = None
        if isinstance(error, HTTPException):
            headers = error.headers
            hint = "" if error.status_code != 404 or "/v1/" in request.scope["path"] else "; the API is under /v1"
            message = f"{error.detail}: {request.method} {request.scope['path']}{hint}"
            error = WireError(message, status=error.status_code)
        response = error_response(error, headers)
        if request.method == "POST":
            path = request.scope["path"]
            service.metrics.count(path if path in (CHAT, COMPLETIONS) else "other", response.status_code)
        return response

    return app


def _page_file(name: str, media_type: str) -> Callable[[], Any]:
    content = (resources.files("unspool.server") / "playground" / name).read_bytes()

    async def page_file() -> Response:
        return Response(content, media_type=media_type, headers=_PAGE_HEADERS)

    return page_file

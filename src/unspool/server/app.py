"""The server's routes."""

import hmac
import time
from collections.abc import Callable, Iterable
from functools import partial
from importlib import resources
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from unspool import wire
from unspool.engine.engine import Engine
from unspool.errors import InputError
from unspool.server.handler import Handler, Service, error_response, json_response
from unspool.server.log import RequestLog, path_of
from unspool.server.metrics import CONTENT_TYPE, Metrics
from unspool.server.models import Model, Models
from unspool.server.origins import OriginGuard, Origins
from unspool.wire.failures import WireError
from unspool.wire.host import Host
from unspool.wire.limits import Limits
from unspool.wire.store import ResponseStore

_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/playground.js": ("playground.js", "text/javascript"),
    "/answer.js": ("answer.js", "text/javascript"),
    "/playground.css": ("playground.css", "text/css"),
}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; base-uri 'none'",
    "x-content-type-options": "nosniff",
}


def create_app(
    engine: Engine,
    *,
    model: str = "unspool",
    only_this_model: bool = False,
    api_key: str | None = None,
    limits: Limits | None = None,
    allow_origins: Iterable[str] = (),
    closed_as_length: bool = True,
) -> FastAPI:
    """An ASGI application that serves `engine` under the name `model`. The caller closes the engine.

    With `only_this_model`, a request for another name gets 404. With `api_key`, everything but the playground's files
    and /health needs it, as a bearer token or as x-api-key. Web pages other than its own and `allow_origins` get 403.
    `closed_as_length` is the default for the field of that name.
    """
    origins = Origins(allow_origins, None, has_key=api_key is not None)
    limits = limits or Limits()
    host = Host(engine, model, limits, closed_as_length=closed_as_length, store=ResponseStore(limits.stored_bytes))
    return app_for(Models.one(host, takes_any_name=not only_this_model), limits, api_key, origins)


def app_for(models: Models, limits: Limits, api_key: str | None, origins: Origins) -> FastAPI:
    if api_key == "":
        raise InputError("the API key is empty; to serve without one, give no key and unset UNSPOOL_API_KEY")
    service = Service(models, limits, Metrics(models))
    app = FastAPI(title="unspool", openapi_url=None)
    created = int(time.time())

    async def check_key(request: Request) -> None:
        if api_key is not None and not _holds_key(request, api_key):
            raise WireError("the API key is missing or wrong", status=401, code="invalid_api_key")

    def card(model: Model) -> dict[str, Any]:
        known = {"id": model.name, "object": "model", "created": created, "owned_by": "unspool"}
        known |= {"task": model.task, "status": model.status}
        if model.host is None:
            return known
        info, tokenizer = model.host.engine.info, model.host.engine.tokenizer
        return known | {
            "context_length": info.context_length,
            "backend": info.backend,
            "precision": info.precision,
            "chat": model.task == "generate" and tokenizer is not None and tokenizer.template is not None,
        }

    guarded = [Depends(check_key)]

    for path in wire.ROUTES:
        app.post(path, dependencies=guarded)(_endpoint(partial(Handler, service, path)))

    @app.get("/v1/models", dependencies=guarded)
    async def all_models() -> Response:
        return json_response({"object": "list", "data": [card(model) for model in models.all]})

    @app.get("/v1/models/{name:path}", dependencies=guarded)
    async def one_model(name: str) -> Response:
        return json_response(card(models.find(name)))

    @app.get("/metrics", dependencies=guarded)
    async def metrics() -> Response:
        return Response(service.metrics.render(), media_type=CONTENT_TYPE)

    @app.get("/health")
    async def health() -> Response:
        models.check_health()
        return json_response({"status": "ok"})

    for path, (name, media_type) in _PAGE_FILES.items():
        content = (resources.files("unspool.server") / "playground" / name).read_bytes()
        app.get(path)(_endpoint(partial(Response, content, media_type=media_type, headers=_PAGE_HEADERS)))

    def refusal(request: Request, error: Exception) -> Response:
        headers, path = None, path_of(request.scope)
        if isinstance(error, HTTPException):
            headers = error.headers
            hint = _hint(path) if error.status_code == 404 else ""
            error = WireError(f"{error.detail}: {request.method} {path}{hint}", status=error.status_code)
        return error_response(path, error, headers)

    @app.exception_handler(WireError)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: Exception) -> Response:
        return refusal(request, error)

    app.add_middleware(OriginGuard, origins, refusal)
    app.add_middleware(RequestLog, {*wire.ROUTES, *_PAGE_FILES, "/v1/models", "/metrics", "/health"}, service.metrics)
    return app


def _holds_key(request: Request, api_key: str) -> bool:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    offered = [token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
    return any(hmac.compare_digest(key.strip().encode("latin-1"), api_key.encode()) for key in offered)


def _hint(path: str) -> str:
    """OpenAI's clients want /v1 in their base URL, and Anthropic's add it themselves."""
    if path.startswith("/v1/v1/"):
        return "; leave /v1 out of this client's base URL"
    return "" if "/v1/" in path else "; the API is under /v1"


def _endpoint(respond: Callable[[], Response]) -> Callable[[], Any]:
    async def endpoint() -> Response:  # FastAPI would send a plain function to a thread.
        return respond()

    return endpoint

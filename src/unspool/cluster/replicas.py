"""The server as a Ray Serve deployment, with one engine in each replica."""

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from ray import serve

from unspool.cluster.resources import reservation
from unspool.errors import InputError, UnspoolError
from unspool.loading import load
from unspool.options import one_of, whole
from unspool.server import Limits
from unspool.server.app import app_for
from unspool.server.log import log_to_stderr
from unspool.server.models import Models
from unspool.server.origins import Origins
from unspool.wire.host import Host
from unspool.wire.items import Json
from unspool.wire.store import ResponseStore

_LOADING = tuple(inspect.signature(load).parameters)
_LIMITS = {f"max_{field.name}": field.name for field in fields(Limits) if field.type is int}
_NUMBERS = ("replicas", "threads", "cache_bytes", "cache_dir_bytes", "max_sequences", "eos_tokens", "bos_token")
_DEFAULT_THREADS = 2


class SharedStore(ResponseStore):
    """A conversation's next request may reach any replica, so all use one store, which is a deployment of its own."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def put(self, response_id: str, salt: str | None, items: Sequence[Json]) -> None:
        self._handle.put.remote(response_id, salt, items).result()

    def get(self, response_id: str, salt: str | None) -> list[Json] | None:
        items: list[Json] | None = self._handle.get.remote(response_id, salt).result()
        return items


class Replica:
    def __init__(
        self, model: dict[str, Any], settings: dict[str, Any], limits: Limits, origins: Origins, store: Any
    ) -> None:
        log_to_stderr()
        self._engine = load(**model)
        name = settings["name"] or str(model["model"])
        host = Host(self._engine, name, limits, closed_as_length=settings["closed_as_length"], store=SharedStore(store))
        models = Models.one(host, takes_any_name=settings["name"] is None)
        self._app = app_for(models, limits, settings["api_key"], origins)

    def __serve_build_asgi_app__(self) -> Any:
        return self._app

    def check_health(self) -> None:
        """Serve replaces a replica when this raises."""
        if self._engine.closed:
            raise UnspoolError("the engine has stopped")


def bind(arguments: Mapping[str, Any]) -> Any:
    defaults = {"name": None, "api_key": os.environ.get("UNSPOOL_API_KEY"), "closed_as_length": True}
    known = (*_LOADING, *_LIMITS, *defaults, "replicas", "allow_origins")
    if unknown := [name for name in arguments if name not in known]:
        raise InputError(f"unknown argument {unknown[0]!r}; the application takes {', '.join(known)}")
    if "model" not in arguments:
        raise InputError("the application needs a model, as in model=HuggingFaceTB/SmolLM2-360M-Instruct")
    given = {name: _typed(name, value) for name, value in arguments.items()}
    model = {name: given[name] for name in _LOADING if name in given}
    model["threads"] = whole(1)("threads", model.get("threads", _DEFAULT_THREADS))
    for name in ("model", "adapter", "tokenizer", "draft_model"):
        if isinstance(model.get(name), str | os.PathLike) and os.path.exists(model[name]):
            model[name] = os.path.abspath(model[name])  # A replica starts in another folder.
    if model.get("cache_dir"):
        model["cache_dir"] = os.path.abspath(os.path.expanduser(model["cache_dir"]))
    limits = Limits(**{limit: whole(1)(name, given[name]) for name, limit in _LIMITS.items() if name in given})
    settings = {name: given.get(name, default) for name, default in defaults.items()}
    one_of(True, False)("closed_as_length", settings["closed_as_length"])
    origins = Origins(given.get("allow_origins", ()), None, has_key=settings["api_key"] is not None)
    deployment = serve.deployment(
        name="unspool",
        num_replicas=whole(1)("replicas", given.get("replicas", 1)),
        # Serve's default of 5 would starve the batch. Above our own queue's length, overload still gets our 429.
        max_ongoing_requests=2 * limits.queue,
        ray_actor_options=reservation(model),
    )(serve.ingress()(Replica))
    store = serve.deployment(name="unspool-responses", ray_actor_options={"num_cpus": 0})(ResponseStore)
    return deployment.bind(model, settings, limits, origins, store.bind(limits.stored_bytes))


def _typed(name: str, value: Any) -> Any:
    """`serve run` gives every value as a string."""
    if name in (*_NUMBERS, *_LIMITS) and isinstance(value, str) and value.isdecimal():
        return int(value)
    if name == "allow_origins" and isinstance(value, str):
        return value.replace(",", " ").split()
    if name in ("trust_remote_code", "closed_as_length") and isinstance(value, str):
        return {"true": True, "false": False}.get(value.lower(), value)
    return value

"""The server as a Ray Serve deployment, with one engine in each replica."""

import inspect
import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ray import serve

from unspool.cluster.resources import reservation
from unspool.errors import InputError, UnspoolError
from unspool.loading import load
from unspool.options import whole
from unspool.server import Limits, create_app
from unspool.server.log import log_to_stderr
from unspool.server.origins import Origins

_LOADING = tuple(inspect.signature(load).parameters)
_LIMITS = {f"max_{field.name}": field.name for field in fields(Limits) if field.type is int}
_NUMBERS = (
    "replicas",
    "threads",
    "cache_bytes",
    "cache_dir_bytes",
    "max_sequences",
    "eos_tokens",
    "bos_token",
    *_LIMITS,
)
_DEFAULT_THREADS = 2


class Replica:
    def __init__(
        self, model: dict[str, Any], name: str | None, api_key: str | None, limits: Limits, origins: list[str]
    ) -> None:
        log_to_stderr()
        self._engine = load(**model)
        self._app = create_app(
            self._engine,
            model=name or str(model["model"]),
            only_this_model=name is not None,
            api_key=api_key,
            limits=limits,
            allow_origins=origins,
        )

    def __serve_build_asgi_app__(self) -> Any:
        return self._app

    def check_health(self) -> None:
        """Serve replaces a replica when this raises."""
        if self._engine.closed:
            raise UnspoolError("the engine has stopped")


def bind(arguments: Mapping[str, Any]) -> Any:
    known = (*_LOADING, *_LIMITS, "replicas", "name", "api_key", "allow_origins")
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
    api_key, origins = given.get("api_key", os.environ.get("UNSPOOL_API_KEY")), list(given.get("allow_origins", ()))
    Origins(origins, None, has_key=False)  # A bad one is refused here, and not in every replica.
    deployment = serve.deployment(
        name="unspool",
        num_replicas=whole(1)("replicas", given.get("replicas", 1)),
        # Serve's default of 5 would starve the batch. Above our own queue's length, overload still gets our 429.
        max_ongoing_requests=2 * limits.queue,
        ray_actor_options=reservation(model),
    )(serve.ingress()(Replica))
    return deployment.bind(model, given.get("name"), api_key, limits, origins)


def _typed(name: str, value: Any) -> Any:
    """`serve run` gives every value as a string."""
    if name in _NUMBERS and isinstance(value, str) and value.isdecimal():
        return int(value)
    if name == "allow_origins" and isinstance(value, str):
        return value.replace(",", " ").split()
    if name == "trust_remote_code" and isinstance(value, str):
        return {"true": True, "false": False}.get(value.lower(), value)
    return value

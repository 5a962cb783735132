"""A server's models: which one a request means, and which are in memory.

A model that takes requests counts against the bound with its weights and all that its cache may grow to. Its requests
thus never compete with another model's for memory, and their answers do not depend on what else is loaded.
"""

import asyncio
import gc
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from unspool.errors import InputError, UnspoolError, first_line
from unspool.machine import usable_memory
from unspool.server.loader import Loader
from unspool.server.log import log_event, log_failure
from unspool.wire.failures import WireError
from unspool.wire.host import Host


@dataclass(eq=False)
class Model:
    name: str
    loader: Loader | None = None
    """None for an engine that the caller loaded, which stays."""
    host: Host | None = None
    task: str | None = None
    """None if its files could not be read."""
    weight_bytes: int = 0
    cache_bytes: int = 0
    is_measured: bool = False
    """Whether the two sizes come from a load, and are no longer estimates."""
    status: Literal["unloaded", "loading", "loaded", "failed"] = "unloaded"
    is_open: bool = False
    """Whether it has room for its whole cache, and takes new requests."""
    last_used: float = 0.0
    users: set[object] = field(default_factory=set)
    waiting: set[object] = field(default_factory=set)
    opening: asyncio.Task[WireError | None] | None = None

    @property
    def is_busy(self) -> bool:
        return self.status == "loading" or bool(self.users)

    def held_bytes(self) -> int:
        """What it counts against the bound. A cache that no request can reach counts only with what it holds."""
        if self.is_open or self.is_busy:
            return self.weight_bytes + self.cache_bytes
        return 0 if self.host is None else self.weight_bytes + self.host.engine.load_report().used_bytes

    def survey(self) -> None:
        assert self.loader is not None
        self.task, self.weight_bytes = self.loader.survey()
        self.cache_bytes = self.loader.flags["cache_bytes"] if self.task == "generate" else 0

    def load(self) -> Host:
        assert self.loader is not None
        host = self.loader.load(self.task)
        backend, info = host.engine.backend, host.engine.info
        self.task, self.is_measured = info.task, True
        self.weight_bytes = getattr(backend, "weight_bytes", self.weight_bytes)
        self.cache_bytes = info.cache_bytes if info.task == "generate" or backend.bytes_needed(1) else 0
        return host


class Models:
    """Once the server runs, only the event loop's thread calls it."""

    def __init__(self, models: Sequence[Model], most_bytes: int = 0, *, takes_any_name: bool = False) -> None:
        self.all = list(models)
        self._most_bytes = most_bytes
        self._takes_any_name = takes_any_name
        self._making_room = asyncio.Lock()
        self._changed = asyncio.Event()
        self._threads = ThreadPoolExecutor(len(models) + 1, "unspool-loader")

    @classmethod
    def one(cls, host: Host, *, takes_any_name: bool) -> "Models":
        model = Model(host.model, host=host, task=host.engine.info.task, status="loaded", is_open=True)
        model.weight_bytes = getattr(host.engine.backend, "weight_bytes", 0)
        return cls([model], takes_any_name=takes_any_name)

    @classmethod
    def several(
        cls, sources: dict[str, str], flags: dict[str, Any], most_bytes: int | None, host_for: Callable[..., Host]
    ) -> "Models":
        """Fetch each model's files and learn its task. By default the caches share half of the bound equally."""
        most_bytes = most_bytes or usable_memory() * 3 // 4
        flags = {"cache_bytes": max(1, most_bytes // (2 * len(sources)))} | flags
        if flags["cache_bytes"] >= most_bytes:
            raise InputError(f"--cache-bytes is for each model, and must be less than --max-memory-bytes, {most_bytes}")
        pools: dict[int, Any] = {}
        models = [Model(name, Loader(sources[name], flags, pools, partial(host_for, model=name))) for name in sources]
        for model in models:
            try:
                model.survey()
            except Exception as error:  # It is tried again at its first request.
                _failure(model, error)
        return cls(models, most_bytes)

    def find(self, name: Any, task: str | None = None) -> Model:
        """Without a name, the first model that is made for the task."""
        if not isinstance(name, str | None):
            raise WireError("model: input should be a valid string", param="model", code="invalid_value")
        if name is None or self._takes_any_name:
            return next((model for model in self.all if task is None or model.task in (task, None)), self.all[0])
        if found := next((model for model in self.all if model.name == name), None):
            return found
        message = f"the model {name[:200]!r} does not exist; this server has {_names(self.all)}"
        raise WireError(message, param="model", status=404, code="model_not_found")

    def check_task(self, model: Model, task: str | None) -> None:
        if task is None or model.task in (task, None):
            return
        suited = [other for other in self.all if other.task == task]
        advice = f"use {_names(suited)}" if suited else "add one that can with another --model"
        message = f"the model {model.name!r} cannot {task}: it is made to {model.task}; {advice}"
        raise WireError(message, param="model", code="model_not_supported")

    def check_health(self) -> None:
        """An engine that can be loaded again is replaced at its next request."""
        if any(model.loader is None and model.host and model.host.engine.closed for model in self.all):
            raise WireError("the engine has stopped", status=503)

    @asynccontextmanager
    async def using(self, model: Model) -> AsyncIterator[Host]:
        """Wait until the model is loaded, and keep it so."""
        self.check_health()
        if model.host is not None and model.host.engine.closed:
            model.is_open = False
        request = object()
        try:
            (model.users if model.is_open else model.waiting).add(request)
            while request in model.waiting:
                model.opening = model.opening or asyncio.create_task(self._open(model))
                # A load goes on if its client leaves, since that client will probably try again.
                if failure := await asyncio.shield(model.opening):
                    raise failure
            assert model.host is not None
            model.last_used = time.monotonic()
            yield model.host
        finally:
            model.waiting.discard(request)
            model.users.discard(request)
            self._count_growth(model)
            self._changed.set()

    def close(self) -> None:
        for model in self.all:
            if model.host is not None:
                model.host.engine.close()
        self._threads.shutdown(wait=False)

    def _count_growth(self, model: Model) -> None:
        """A vision tower loads at the first picture. The model's next request then makes room for it."""
        if model.loader is not None and model.host is not None:
            size = min(getattr(model.host.engine.backend, "weight_bytes", 0), self._most_bytes - model.cache_bytes)
            if size > model.weight_bytes:
                model.weight_bytes, model.is_open = size, False

    async def _open(self, model: Model) -> WireError | None:
        """Let the waiting requests in. It takes a second round if the model proves larger than was estimated."""
        try:
            if model.host is not None and model.host.engine.closed:
                await self._unload(model)
            if not model.is_measured:
                await self._in_thread(model.survey)
            while model.waiting and not model.is_open:
                await self._check_size(model)
                async with self._making_room:
                    await self._make_room(model)
                if model.host is None and model.waiting:
                    await self._load(model)
                model.is_open = model.host is not None and self._shortfall(model) <= 0
            await self._check_size(model)
        except Exception as error:
            return _failure(model, error)
        finally:
            model.opening = None
        model.users |= model.waiting
        model.waiting.clear()
        return None

    async def _check_size(self, model: Model) -> None:
        if model.is_measured and model.weight_bytes + model.cache_bytes > self._most_bytes:
            await self._unload(model)
            raise InputError(
                f"its weights take {model.weight_bytes} bytes and its cache {model.cache_bytes}, but "
                f"--max-memory-bytes is {self._most_bytes}; raise that, or lower --cache-bytes or --precision"
            )

    def _shortfall(self, model: Model) -> int:
        needed = model.weight_bytes + model.cache_bytes
        if not model.is_measured:  # An estimate may be too high, so it is no reason to refuse a model.
            needed = min(needed, self._most_bytes)
        return needed + sum(other.held_bytes() for other in self.all if other is not model) - self._most_bytes

    async def _make_room(self, model: Model) -> None:
        while model.waiting and (shortfall := self._shortfall(model)) > 0:
            others = [other for other in self.all if other is not model and other.held_bytes()]
            others.sort(key=lambda other: other.last_used)
            idle = [other for other in others if not other.is_busy]
            if (lacking := shortfall - sum(other.held_bytes() for other in idle)) > 0:
                # A model that kept taking requests might never be idle, so its new ones wait for their turn.
                for other in others:
                    if other.is_busy and lacking > 0:
                        other.is_open = False
                        lacking -= other.held_bytes()
                self._changed.clear()
                await self._changed.wait()
            else:
                await self._shrink(idle, shortfall)

    async def _shrink(self, idle: list[Model], shortfall: int) -> None:
        """Take the cheapest step: give up a cache's room to grow, or else the oldest model's cache, or that model."""
        oldest = idle[0]
        if growing := next((model for model in idle if model.is_open and model.cache_bytes), None):
            growing.is_open = False
            return
        assert oldest.host is not None
        held = oldest.held_bytes()
        if held - oldest.weight_bytes >= shortfall and not oldest.host.engine.closed:
            await self._in_thread(oldest.host.engine.clear_cache)
            if oldest.held_bytes() < held:
                return
        await self._unload(oldest)

    async def _load(self, model: Model) -> None:
        started = time.monotonic()
        model.status = "loading"
        try:
            model.host = await self._in_thread(model.load)
        finally:
            self._changed.set()
        model.status, model.last_used = "loaded", time.monotonic()
        log_event(f"loaded {model.name} in {model.last_used - started:.1f} s")

    async def _unload(self, model: Model) -> None:
        if model.host is None:
            return
        close = model.host.engine.close
        model.host, model.status, model.is_open = None, "unloaded", False
        await self._in_thread(close)
        del close
        gc.collect()  # The tokenizer and a torch model lie in cycles, and the next load needs their memory now.
        self._changed.set()
        log_event(f"unloaded {model.name}")

    def _in_thread(self, work: Callable[[], Any]) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self._threads.submit(work))


def _failure(model: Model, error: Exception) -> WireError:
    """Log why a model did not load, and return what its clients are told."""
    if model.host is None:
        model.status = "failed"
    reason = first_line(error) if isinstance(error, UnspoolError) else f"internal error ({type(error).__name__})"
    message = f"the model {model.name!r} could not be loaded: {reason}"
    if isinstance(error, UnspoolError):
        log_event(message)
    else:
        log_failure(f"loading {model.name}", error)
    return WireError(message, param="model", status=503, code="model_not_loaded")


def _names(models: Sequence[Model]) -> str:
    return ", ".join(repr(model.name) for model in models)

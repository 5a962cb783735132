"""Call a user's code: pass it the request's context, keep its modules in evaluation mode, and read what it returns."""

import functools
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from unspool.backends.adapters.arrays import duplicate, is_array, is_container, is_module, is_tensor, to_float32
from unspool.backends.adapters.rows import can_hold_state
from unspool.backends.context import content_key
from unspool.backends.protocol import Context
from unspool.errors import InputError

_OUR_TRACES = ("source", "legal_mass", "hidden_states")
_DEEPEST, _MOST_ITEMS, _MOST_OBJECTS = 6, 64, 2000
"""They bound the search for modules, which may come upon a whole data set."""
_in_evaluation: Counter[int] = Counter()
"""By a module's id, how many engines hold it out of training mode now."""
_mode_lock = threading.Lock()


class UserCall:
    """A user's callable. It gets a request's context as `context=` if it has that parameter, or else entry by entry."""

    def __init__(self, function: Callable[..., Any], name: str, *parameters: str) -> None:
        self.function = function
        self.usage = f"{name}({', '.join(parameters)})"
        self._parameters = parameters
        if not callable(function):
            raise InputError(f"{name} must be callable as {self.usage}, but it is a {type(function).__name__}")
        try:
            self._signature: inspect.Signature | None = inspect.signature(
                getattr(function, "forward") if is_module(function) else function  # noqa: B009
            )
        except ValueError:
            self._signature = None
        self._wants_mapping = False
        if self._signature is not None:
            try:
                taken = self._signature.bind_partial(*parameters).arguments
            except TypeError as error:
                raise InputError(f"{name} must be callable as {self.usage}: {error}") from None
            # Users often name the tokens `context`, so only a further parameter of that name gets the mapping.
            self._wants_mapping = "context" in self._signature.parameters.keys() - taken.keys()

    def keywords(self, context: Context | None) -> dict[str, Any]:
        """The part of `context` that this callable takes."""
        if self._wants_mapping:
            return {"context": context}
        if not context or self._signature is None:
            return {}
        known = self._signature.parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
            return dict(context)
        return {name: value for name, value in context.items() if name in known}

    def context_key(self, context: Context | None) -> Hashable:
        """Equal for contexts that give this callable equal arguments. What cannot be read counts by its identity."""
        given = (context if self._wants_mapping else self.keywords(context)) or {}
        return frozenset((name, content_key(value) or id(value)) for name, value in given.items())

    def unused(self, context: Context) -> set[str]:
        return set() if self._wants_mapping else set(context) - set(self.keywords(context))

    def check(self, context: Context | None) -> None:
        try:
            if self._signature is not None:
                self._signature.bind(*self._parameters, **self.keywords(context))
        except TypeError as error:
            raise InputError(
                f"cannot call {self.usage}: {error}; give it in a lambda or in the request's context"
            ) from None

    def __call__(self, context: Context | None, *arguments: Any) -> Any:
        return self.function(*arguments, **self.keywords(context))


def torch_objects_behind(functions: Iterable[Any]) -> list[Any]:
    """The modules, and then the tensors, that some callables are, belong to or name, the nearest first."""
    found: list[Any] = []
    seen: set[int] = set()
    level = list(functions)
    for _ in range(_DEEPEST):
        fresh = {id(value): value for value in level[:_MOST_OBJECTS] if id(value) not in seen}
        seen.update(fresh)
        found += [value for value in fresh.values() if is_module(value) or is_tensor(value)]
        level = [each for value in fresh.values() if not is_module(value) for each in named_by(value)]
    return sorted(found, key=is_tensor)


def is_installed(module: str) -> bool:
    """Whether the module of this name is Python's or an installed package's, and so not the user's work."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    package = module.partition(".")[0]
    return package == "unspool" or package in sys.stdlib_module_names or "-packages" in file


def named_by(value: Any, *, in_packages: bool = True) -> list[Any]:
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if is_container(value):
        return list(islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS))
    if can_hold_state(value) or isinstance(value, SimpleNamespace):
        is_ours = type(value).__module__.startswith("unspool.")
        return [] if is_ours else [*vars(value).values(), inspect.getattr_static(value, "__call__", None)]
    if not isinstance(value, FunctionType):
        return []
    named = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # A name may have no value yet.
            named.append(cell.cell_contents)
    if not in_packages and is_installed(value.__globals__.get("__name__", "")):
        return named
    codes = [value.__code__, *(each for each in value.__code__.co_consts if isinstance(each, CodeType))]
    names = [name for code in codes for name in code.co_names]
    named += map(value.__globals__.get, names)
    for owner in [each for each in named if isinstance(each, ModuleType | type)]:
        is_users = not is_installed(owner.__module__ if isinstance(owner, type) else owner.__name__)
        named += [each for each in map(vars(owner).get, names) if is_users or is_module(each)]
    return named


@contextmanager
def evaluating(modules: list[Any]) -> Iterator[None]:
    """Turn training mode off for a while, so that dropout and batch statistics do not change the logits."""
    with _mode_lock:
        held = [module for module in modules if module.training or id(module) in _in_evaluation]
        for module in held:
            _in_evaluation[id(module)] += 1
            vars(module)["training"] = False
    try:
        yield
    finally:
        with _mode_lock:
            for module in held:
                _in_evaluation[id(module)] -= 1
                if not _in_evaluation[id(module)]:
                    del _in_evaluation[id(module)]
                    vars(module)["training"] = True


def split_traces(output: Any) -> tuple[Any, Mapping[str, Any]]:
    has_traces = type(output) is tuple and len(output) == 2 and isinstance(output[1], Mapping)
    return (output[0], output[1]) if has_traces else (output, {})


def read_logits(output: Any, usage: str, shape: tuple[int, int, int], *, batched: bool) -> Any:
    """The logits for ids of `shape[:2]`, as [sequences, tokens, width], or with only the last token's."""
    count, length, width = shape
    logits = _logits_in(output)
    try:
        logits = logits if is_tensor(logits) else np.asarray(logits)
        given = tuple(logits.shape)
    except (ValueError, TypeError):
        given = ()
    allowed = {(count, width), (count, 1, width), shape, *([(width,), (length, width)] if count == 1 else [])}
    if given not in allowed:
        expected = f"[{count}, {width}]" if length == 1 else f"[{count}, {length}, {width}]"
        if not batched:
            expected = f"[{width}]" if length == 1 else f"[{width}], [{length}, {width}] or {expected}"
        returned = f"shape {list(given)}" if given else f"a {type(output).__name__}"
        if len(given) > 1 and given[-1] == width:
            returned += ". A position has one row of logits, so several codebooks must be flattened into one sequence"
        raise InputError(f"{usage} must return logits of shape {expected}, but it returned {returned}")
    return logits.reshape(count, -1, width)


def read_traces(traces: Mapping[str, Any], usage: str, count: int, *, batched: bool) -> list[dict[str, Any]]:
    """A private entry for each sequence. A single number goes into all of them."""
    entries: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, value in traces.items():
        if name in _OUR_TRACES:
            raise InputError(f"{usage} returns a trace named {name!r}, which unspool uses itself; rename it")
        if is_tensor(value):
            value = to_float32(value) if "bfloat" in str(value.dtype) else value.numpy(force=True)
        has_rows = isinstance(value, list | tuple) or (is_array(value) and value.ndim > 0)
        if has_rows and batched and len(value) != count:
            raise InputError(f"the trace {name!r} of {usage} must have {count} rows, one a sequence, not {len(value)}")
        rows = value if has_rows and len(value) == count else [value] * count
        for entry, row in zip(entries, rows, strict=True):
            entry[name] = row.item() if getattr(row, "ndim", None) == 0 else duplicate(row)
    return entries


def _logits_in(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("logits")
    if type(output) is tuple and output and is_array(output[0]):
        has_loss = len(output) == 2 and (output[1] is None or getattr(output[1], "ndim", None) == 0)
        return output[0] if output[0].ndim == 3 or has_loss else output
    return getattr(output, "logits", output)

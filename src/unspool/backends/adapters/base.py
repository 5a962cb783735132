"""What the adapters share: checking arguments, passing context and reading the logits that a user's code returns."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from unspool.backends.adapters.arrays import is_array, is_module, is_tensor, modules_behind, to_float32
from unspool.backends.openmp import dismiss_idle_workers
from unspool.backends.protocol import Array, Backend, Context
from unspool.errors import InputError, warn, whole_number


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

    def context_key(self, context: Context | None) -> int:
        """Equal for sequences that may share a call."""
        is_passed = context is not None and any(value is not None for value in self.keywords(context).values())
        return id(context) if is_passed else 0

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


class Adapter(Backend):
    def __init__(self, calls: list[UserCall], vocab_size: int, context_length: int | None) -> None:
        self.vocab_size = whole_number("vocab_size", vocab_size, 1)
        self.context_length = None if context_length is None else whole_number("context_length", context_length, 1)
        self._calls = calls
        self._mode_is_checked = False
        self._used = 0
        self._state_bytes = 0
        """The size of the state that was measured last."""

    def prepare(self, prompt: list[int] | None, context: Context | None) -> tuple[list[int] | None, Context | None]:
        if context and (unused := set.intersection(*(call.unused(context) for call in self._calls))):
            usages = " or ".join(call.usage for call in self._calls)
            raise InputError(f"context has {sorted(unused)}: give {usages} parameters of those names, or `context`")
        for call in self._calls:
            call.check(context)
        if not self._mode_is_checked:
            self._mode_is_checked = True
            self._check_mode()
        dismiss_idle_workers()  # The caller is about to wait for the loop.
        return prompt, context

    def _check_mode(self) -> None:
        for model in (model for call in self._calls for model in modules_behind(call.function)):
            if any(map(_trains_differently, model.modules())):
                warn(f"{type(model).__name__} is in training mode, so dropout or batch statistics apply; call eval()")
                return

    def rest(self) -> None:
        dismiss_idle_workers()

    def weights_version(self) -> Hashable | None:
        return None  # The weights behind a callable cannot be watched.

    def used_bytes(self) -> int:
        return self._used

    def bytes_needed(self, length: int, shared: int = 0) -> int:
        return self._state_bytes

    def resize(self, state: Any, size: int) -> None:
        """Record how many bytes a state holds."""
        self._used += size - state.size
        state.size = size

    def read_logits(self, output: Any, call: UserCall, length: int, rows: int, batch: int | None = None) -> Array:
        """Copy the last `rows` of the logits for `length` tokens, of one sequence or of a batch.

        The result is [sequences, rows, vocab_size], with one row where only the last was given.
        """
        logits, width, count = _logits_in(output), self.vocab_size, batch or 1
        try:
            logits = logits if is_tensor(logits) else np.asarray(logits)
            shape = tuple(logits.shape)
        except (ValueError, TypeError):
            shape = ()
        allowed = {(count, width), (count, 1, width), (count, length, width)}
        expected = f"[{count}, {width}]" if length == 1 else f"[{count}, {length}, {width}]"
        if batch is None:
            allowed |= {(width,), (length, width)}
            expected = f"[{width}]" if length == 1 else f"[{width}], [{length}, {width}] or {expected}"
        if shape not in allowed:
            given = f"shape {list(shape)}" if shape else f"a {type(output).__name__}"
            raise InputError(f"{call.usage} must return logits of shape {expected}, but it returned {given}")
        logits = logits.reshape(count, -1, width)
        return to_float32(logits[:, max(logits.shape[1] - rows, 0) :])


def positions_by_key(keys: Iterable[Hashable]) -> Iterable[list[int]]:
    """For each distinct key, the positions at which it stands."""
    groups: dict[Hashable, list[int]] = {}
    for position, key in enumerate(keys):
        groups.setdefault(key, []).append(position)
    return groups.values()


def check_batch_axis(axis: Any) -> int | None:
    if axis is None or (isinstance(axis, int) and not isinstance(axis, bool)):
        return axis
    raise InputError(f"batch_axis must be an integer or None, not {axis!r}")


def _logits_in(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("logits")
    if type(output) is tuple and output and is_array(output[0]) and output[0].ndim == 3:
        return output[0]  # As in `return logits, loss`.
    return getattr(output, "logits", output)


def _trains_differently(module: Any) -> bool:
    name = type(module).__name__
    rate = getattr(module, "p" if "Dropout" in name else "dropout", 0)
    return bool(module.training) and ("BatchNorm" in name or (isinstance(rate, float) and rate > 0))

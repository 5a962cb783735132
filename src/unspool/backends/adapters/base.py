"""What the adapters share: checking arguments, passing context and reading the logits that a user's code returns."""

import inspect
from collections.abc import Callable, Hashable
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unspool.backends.adapters.arrays import is_module, is_tensor
from unspool.backends.openmp import dismiss_idle_workers
from unspool.backends.protocol import Backend, Context
from unspool.errors import InputError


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
        self._wants_mapping = self._signature is not None and "context" in self._signature.parameters
        if self._signature is not None:
            try:
                self._signature.bind_partial(*parameters)
            except TypeError as error:
                raise InputError(f"{name} must be callable as {self.usage}: {error}") from None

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

    def unused(self, context: Context) -> set[str]:
        return set() if self._wants_mapping else set(context) - set(self.keywords(context))

    def check(self, context: Context | None) -> None:
        try:
            if self._signature is not None:
                self._signature.bind(*self._parameters, **self.keywords(context))
        except TypeError as error:
            raise InputError(f"cannot call {self.usage} with this request's context: {error}") from None

    def __call__(self, context: Context | None, *arguments: Any) -> Any:
        return self.function(*arguments, **self.keywords(context))


class Adapter(Backend):
    def __init__(self, calls: list[UserCall], vocab_size: int, context_length: int | None) -> None:
        self.vocab_size = _positive("vocab_size", vocab_size)
        self.context_length = None if context_length is None else _positive("context_length", context_length)
        self._calls = calls

    def prepare(self, prompt: list[int] | None, context: Context | None) -> tuple[list[int] | None, Context | None]:
        if context and (unused := set.intersection(*(call.unused(context) for call in self._calls))):
            usages = " or ".join(call.usage for call in self._calls)
            raise InputError(f"context has {sorted(unused)}: give {usages} parameters of those names, or `context`")
        for call in self._calls:
            call.check(context)
        dismiss_idle_workers()  # The caller is about to wait for the loop.
        return prompt, context

    def rest(self) -> None:
        dismiss_idle_workers()

    def weights_version(self) -> Hashable | None:
        return None  # The weights behind a callable cannot be watched.

    def read_logits(self, output: Any, call: UserCall, length: int, rows: int) -> NDArray[np.float32]:
        """Copy the last `rows` of logits for `length` tokens; one row comes back where only the last was given."""
        logits = getattr(output, "logits", output)
        width = self.vocab_size
        try:
            logits = logits if is_tensor(logits) else np.asarray(logits)
            shape = tuple(logits.shape)
        except ValueError:
            shape = ()
        if shape not in {(width,), (1, width), (1, 1, width), (length, width), (1, length, width)}:
            expected = f"[{width}]" if length == 1 else f"[{width}], [{length}, {width}] or [1, {length}, {width}]"
            given = f"shape {list(shape)}" if shape else f"a {type(output).__name__}"
            raise InputError(f"{call.usage} must return logits of shape {expected}, but it returned {given}")
        logits = logits.reshape(-1, width)
        return to_float32(logits[max(len(logits) - rows, 0) :])


def to_float32(values: Any) -> NDArray[np.float32]:
    """A private copy in host memory."""
    return np.array(values.detach().float().cpu().numpy() if is_tensor(values) else values, np.float32, order="C")


def _positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be a positive integer, not {value!r}")
    return int(value)

"""The errors and the warning that unspool raises."""

import importlib
import math
import operator
import re
import sys
import threading
import warnings
from collections.abc import Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unspool.results import Chunk, Result


class UnspoolError(Exception):
    """The base of every error that unspool raises."""


class InputError(UnspoolError, ValueError):
    """The caller's input cannot be used; the message names the cause."""


class PromptTooLongError(InputError):
    """The server gives this its own code, on which clients shorten a conversation and try again."""


class BudgetError(InputError):
    """A constraint has no value within the budget. The message says which `max_tokens` would do."""


class UnfinishedError(InputError):
    """A value did not finish within a limit that the caller never chose."""

    result: "Result | None" = None
    """The output as it was closed, for the server, whose clients expect to be told that it was cut off."""
    last_chunks: "Sequence[Chunk]" = ()
    """What a stream had yet to give of that output."""


class MissingExtraError(UnspoolError, ImportError):
    """A feature needs an optional dependency that is not installed."""


class UnspoolWarning(UserWarning):
    """The request runs, but not quite as the caller may expect."""

    def __str__(self) -> str:
        return escaped(super().__str__())  # It may quote a name from a schema, and Python prints it as it is.


class Abandoned(BaseException):
    """Ends the planning of a request whose caller has left. It is no `Exception`, so nothing takes it for a fault."""


CALLER_LEFT: ContextVar[threading.Event | None] = ContextVar("caller_left", default=None)


def stop_if_abandoned() -> None:
    """Planning that can take long calls this between its steps, since a thread cannot be stopped from outside."""
    if (left := CALLER_LEFT.get()) is not None and left.is_set():
        raise Abandoned


def escaped(text: str) -> str:
    """Text as one line for a log or a terminal: line breaks and control characters become backslash escapes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def whole_number(name: str, value: Any, least: int = 0, most: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or not least <= number <= (most or math.inf):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise InputError(f"{name} must be a whole number {bounds}, not {value!r}")
    return number


def first_line(error: BaseException) -> str:
    """Of another library's message, which may run to pages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def warn(message: str) -> None:
    """Warn at the line of the user's program that called into unspool."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).partition(".")[0] == "unspool":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UnspoolWarning, stacklevel=level)


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        advice = f"it is in the extra unspool[{extra}]: {_install_command(extra)}"
        raise MissingExtraError(f"{purpose} needs {module} ({error}); {advice}") from error


def _install_command(extra: str) -> str:
    """unspool is on no package index, so the command names the extra's own packages."""
    from importlib.metadata import distributions

    installed = next(iter(distributions(name="unspool")), None)
    listed = [line.partition(";") for line in (installed and installed.requires) or ()]
    packages = [f'"{package.strip()}"' for package, _, marker in listed if extra in re.findall(r"\w+", marker)]
    return f"pip install {' '.join(packages)}" if packages else f'pip install ".[{extra}]" in its source folder'


def as_unspool_error(error: BaseException, where: str) -> UnspoolError:
    """Wrap what a user's code raised, keeping it as the cause."""
    if isinstance(error, UnspoolError):
        return error
    wrapped = UnspoolError(f"{where} raised {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped

"""The errors and the warning that unspool raises."""

import importlib
from types import ModuleType


class UnspoolError(Exception):
    """The base of every error that unspool raises."""


class InputError(UnspoolError, ValueError):
    """The caller's input cannot be used; the message names the cause."""


class MissingExtraError(UnspoolError, ImportError):
    """A feature needs an optional dependency that is not installed."""


class UnspoolWarning(UserWarning):
    """The request runs, but not quite as the caller may expect."""


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(f"{purpose} needs {module} ({error}): pip install 'unspool[{extra}]'") from error


def as_unspool_error(error: BaseException, where: str) -> UnspoolError:
    """Wrap what a user's code raised, keeping it as the cause."""
    if isinstance(error, UnspoolError):
        return error
    wrapped = UnspoolError(f"{where} raised {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped

"""unspool turns any next-token model into finished, well-formed output, fast.

docs/api.md lists the public names. Everything else is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unspool.collapse import probe
    from unspool.constraints import Choice, Constraint, Grammar, JsonSchema, Quote, Quoted, Regex
    from unspool.engine.engine import Engine
    from unspool.errors import InputError, UnspoolError, UnspoolWarning
    from unspool.loading import load
    from unspool.options import Request
    from unspool.results import Chunk, Result

__version__ = "0.1.0"
__all__ = [
    "Choice",
    "Chunk",
    "Constraint",
    "Engine",
    "Grammar",
    "InputError",
    "JsonSchema",
    "Quote",
    "Quoted",
    "Regex",
    "Request",
    "Result",
    "UnspoolError",
    "UnspoolWarning",
    "load",
    "probe",
]

# Names load on first use, so that `unspool --help` and a plain completion pay for nothing else.
_HOMES = {
    "collapse": ("probe",),
    "constraints": ("Choice", "Constraint", "Grammar", "JsonSchema", "Quote", "Quoted", "Regex"),
    "engine.engine": ("Engine",),
    "errors": ("InputError", "UnspoolError", "UnspoolWarning"),
    "loading": ("load",),
    "options": ("Request",),
    "results": ("Chunk", "Result"),
}
_MODULES = ("actions", "backends", "constraints", "hf", "media", "testing", "workspace")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"unspool.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(f"unspool.{home}"), name))
    raise AttributeError(f"module 'unspool' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]

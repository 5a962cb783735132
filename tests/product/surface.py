"""The public surface, one line an item. `python -m tests.product.surface` adds what is new to the record."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import typer

import unspool
from tests.support.toys import toy_engine
from unspool.cli import build
from unspool.options import Options
from unspool.results import EngineInfo, Stats
from unspool.server import create_app

ROOT = Path(__file__).parents[2]
RECORD = ROOT / "tests/fixtures/public_surface.txt"
MANUAL = (ROOT / "docs/api.md").read_text(encoding="utf-8")
MODULES = [
    "",
    ".actions",
    ".backends",
    ".cluster",
    ".constraints",
    ".hf",
    ".media",
    ".server",
    ".testing",
    ".workspace",
]


def is_documented(name):
    return any(re.search(rf"\b{name}\b", span) for span in re.findall(r"`([^`]+)`", MANUAL))


def exported():
    for module in (importlib.import_module("unspool" + suffix) for suffix in MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def arguments(path, function):
    yield path
    if inspect.isclass(function) and (issubclass(function, BaseException) or function is unspool.Engine):
        return
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self":
            where = f" at {place}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
            yield f"{path}({parameter.name}){where}"


def flags(path, command):
    yield path
    for parameter in command.params:
        yield from (f"{path} {flag}" for flag in [*parameter.opts, *parameter.secondary_opts])
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from flags(f"{path} {name}", subcommand)


def surface():
    for path, value in exported():
        yield from arguments(path, value)
        for name, member in inspect.getmembers(value) if inspect.isclass(value) else ():
            if not name.startswith("_") and is_documented(name):
                yield from arguments(f"{path}.{name}", member) if callable(member) else [f"{path}.{name}"]
    for record in (Options, Stats, EngineInfo):
        yield from (f"{record.__name__} field {field.name}" for field in dataclasses.fields(record))
    yield from flags("command unspool", typer.main.get_command(build()))
    with toy_engine() as engine:
        for route in create_app(engine).routes:
            yield from (f"route {method} {route.path}" for method in getattr(route, "methods", ()))


if __name__ == "__main__":
    recorded = RECORD.read_text().splitlines() if RECORD.exists() else []
    RECORD.write_text("\n".join(sorted({*recorded, *surface()})) + "\n")

"""The public surface that the docs show, one line an item.

`python -m tests.product.surface` adds newly documented items to the record.
"""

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
from unspool.workspace import train

ROOT = Path(__file__).parents[2]
RECORD = ROOT / "tests/fixtures/public_surface.txt"
MANUAL = ROOT / "docs/api.md"
PAGES = [ROOT / "README.md", *(page for page in ROOT.glob("docs/**/*.md") if page.name != "architecture.md")]
MODULES = ["actions", "backends", "cluster", "constraints", "hf", "media", "server", "testing", "workspace"]
# The docs do not spell these flags out: they say that each option, and each argument of these functions, is one.
ALSO_FLAGS = {*vars(Options()), *inspect.signature(unspool.load).parameters, *inspect.signature(train).parameters}


def words_in_code(text):
    """The names, attributes, flags and paths in a text's code spans and code blocks."""
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    names, attributes, flags_and_paths = r'(?<![\w"])\w+', r"\w+\.\w+", r"(?<![\w/])[-/][\w/{}-]*"
    return {word for pattern in (names, attributes, flags_and_paths) for word in re.findall(pattern, code)}


def sections_of(page):
    return [words_in_code(section) for section in re.split(r"^##+ ", page.read_text("utf-8"), flags=re.MULTILINE)]


SECTIONS = [section for page in PAGES for section in sections_of(page)]
MANUAL_WORDS = set().union(*sections_of(MANUAL))


def is_shown(*words):
    """Whether one section of the docs has all these words, as it has for a function and an argument of it."""
    return any(section.issuperset(words) for section in SECTIONS)


def exported():
    for module in [unspool, *(importlib.import_module(f"unspool.{name}") for name in MODULES)]:
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def arguments(path, function):
    name = path.rpartition(".")[2]
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name != "self" and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            yield f"{path}({parameter.name})", is_shown(name, parameter.name)


def members(path, kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for name in {name for name in [*dir(kind), *fields] if not name.startswith("_")}:
        is_near_class = kind is unspool.Engine or is_shown(kind.__name__, name)
        is_listed = is_near_class and (name in MANUAL_WORDS or name in fields)
        yield f"{path}.{name}", is_listed or is_shown(f"{kind.__name__.lower()}.{name}")  # As in `feed.tokens`.
        member = getattr(kind, name, None)
        if inspect.isfunction(member) or inspect.ismethod(member):
            yield from ((item, shown and is_listed) for item, shown in arguments(f"{path}.{name}", member))
    if not fields and kind is not unspool.Engine and not issubclass(kind, BaseException | str):
        yield from arguments(path, kind)


def flags(path, command):
    yield path, True
    for parameter in command.params:
        for flag in [*parameter.opts, *parameter.secondary_opts]:
            if flag.startswith("-"):
                yield f"{path} {flag}", is_shown(flag) or flag.removeprefix("--").replace("-", "_") in ALSO_FLAGS
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from flags(f"{path} {name}", subcommand)


def routes():
    with toy_engine() as engine:
        for route in create_app(engine).routes:
            for method in getattr(route, "methods", ()):
                yield f"route {method} {route.path}", is_shown(route.path.replace(":path", ""))


def surface():
    """Each item that the code has, and whether the docs show it."""
    for path, value in exported():
        yield path, True
        yield from members(path, value) if inspect.isclass(value) else arguments(path, value)
    for record in (Options, Stats, EngineInfo):
        yield from ((f"{record.__name__} field {field.name}", True) for field in dataclasses.fields(record))
    yield from flags("command unspool", typer.main.get_command(build()))
    yield from routes()


if __name__ == "__main__":
    recorded = RECORD.read_text().splitlines() if RECORD.exists() else []
    RECORD.write_text("\n".join(sorted({*recorded, *(item for item, shown in surface() if shown)})) + "\n")

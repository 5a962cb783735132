"""The `unspool` command."""

import importlib
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import typer

from unspool import __version__
from unspool.cli.display import say
from unspool.errors import UnspoolError, escaped

_COMMANDS = ("generate", "chat", "batch", "serve", "probe", "cache", "actions", "workspace")


def build(names: Sequence[str] = _COMMANDS) -> typer.Typer:
    """Each command is the function of its name, or the group `app`, in the module of its name."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

    @app.callback(invoke_without_command=True)
    def root(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
        """Turn any next-token model into finished, well-formed output, fast."""
        if version:
            print(__version__)

    for name in names:
        module = importlib.import_module(f"unspool.cli.{name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name)(getattr(module, name))
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    warnings.formatwarning = _one_line
    notes = logging.getLogger("unspool.loading")
    notes.setLevel(logging.INFO)
    notes.handlers, notes.propagate = [_Notes()], False
    encoding = "utf-8" if os.name == "nt" else None  # Windows would write to a file or pipe in a lossy code page.
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # A model may write any character, whatever the terminal can show.
            stream.reconfigure(encoding=encoding, errors="replace")
    app = build([name for name in _COMMANDS if name in arguments[:1]] or _COMMANDS)
    try:
        status = app(arguments or ["--help"], prog_name="unspool", standalone_mode=False)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except Exception as error:
        if hasattr(error, "format_message"):  # typer's usage errors have no public base class.
            message = error.format_message()
        elif isinstance(error, UnspoolError | OSError):
            message = str(error)
        else:
            raise
        if message.strip():
            say(f"error: {' '.join(message.split())}")
        status = 2
    sys.exit(status if isinstance(status, int) else 0)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"note: {record.getMessage()}")


def _one_line(message: Warning | str, *origin: Any, **more: Any) -> str:
    return f"warning: {escaped(str(message))}\n"

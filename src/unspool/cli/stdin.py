"""The text that is piped into a command."""

import glob
import os
import select
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from unspool.cli.display import say
from unspool.encoding import decode_text
from unspool.errors import InputError

_IDLE_SECONDS = 3


@contextmanager
def with_piped_text(prompt: str | None, encoding: str | None) -> Iterator[str]:
    """Yields the whole prompt. If text arrives after it was left out, the block ends in an error."""
    if prompt is None or prompt == "-":
        if not (text := _read(encoding)):
            raise InputError("the prompt is empty: give a PROMPT, or pipe one in")
        yield text
    elif sys.stdin is None or sys.stdin.isatty():
        yield prompt
    elif not _is_silent(_IDLE_SECONDS):
        yield _after_input(prompt, encoding)
    elif _is_left_open():
        say(f"note: nothing is piped into standard input; </dev/null saves {_IDLE_SECONDS} s of waiting for it")
        yield prompt
        if not _is_silent(0) and os.read(sys.stdin.fileno(), 1):
            raise InputError("standard input came too late for this answer; write `cat | unspool ...` to wait for it")
    else:
        say("note: waiting for standard input to end; </dev/null leaves it out")
        yield _after_input(prompt, encoding)


def _after_input(prompt: str, encoding: str | None) -> str:
    piped = _read(encoding)
    return f"{piped}\n\n{prompt}" if piped.strip() else prompt


def _read(encoding: str | None) -> str:
    if sys.stdin is not None and sys.stdin.isatty():
        say("Type the prompt, then Ctrl-D, or on Windows Ctrl-Z and Enter.")
    try:
        data = sys.stdin.buffer.read()
    except (AttributeError, OSError):  # It is closed, as under nohup.
        return ""
    return decode_text(data, "standard input", encoding).replace("\r\n", "\n").removesuffix("\n")


def _is_silent(seconds: float) -> bool:
    try:
        return not select.select([sys.stdin], [], [], seconds)[0]
    except OSError:  # Windows cannot poll a pipe.
        return False


def _is_left_open() -> bool:
    """A CI runner or an agent gives all its commands one input that never ends. Only Linux tells it from a pipeline.

    Such an input is our parent's too, and unlike the pipe of a pipeline, it is no process's standard output.
    """
    is_pipe = stat.S_ISFIFO(os.fstat(sys.stdin.fileno()).st_mode)
    has_producer = is_pipe and any(map(_is_our_input, glob.iglob("/proc/[0-9]*/fd/1")))
    return _is_our_input(f"/proc/{os.getppid()}/fd/0") and not has_producer


def _is_our_input(path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(sys.stdin.fileno()), os.stat(path))
    except OSError:
        return False

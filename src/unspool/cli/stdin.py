"""The text that is piped into a command."""

import glob
import os
import select
import stat
import sys

from unspool.cli.display import say
from unspool.encoding import decode_text
from unspool.errors import InputError

_IDLE_SECONDS = 3


def with_piped_text(prompt: str | None, encoding: str | None) -> str:
    """The whole prompt. Standard input is read to its end, however long that takes, unless it was only left open."""
    if prompt is None or prompt == "-":
        if not (text := _read(encoding)):
            raise InputError("the prompt is empty: give a PROMPT, or pipe one in")
        return text
    if sys.stdin is None or sys.stdin.isatty():
        return prompt
    if _is_silent():
        if _is_left_open():
            say("note: standard input is silent and stays unread; `cat | unspool` waits for it, </dev/null skips it")
            return prompt
        say("note: waiting for standard input to end; </dev/null skips it")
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


def _is_silent() -> bool:
    try:
        return not select.select([sys.stdin], [], [], _IDLE_SECONDS)[0]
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

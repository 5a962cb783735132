"""`unspool chat`: a conversation in the terminal."""

import io
import re
import sys
from contextlib import suppress
from typing import Any

from unspool.cli.display import check_generates, open_engine, say, show_figures, show_stream
from unspool.cli.flags import Budget, Encoding, Workspace, model_flags, option_flags
from unspool.cli.generate import Images, System, user_message
from unspool.encoding import decode_text, encoding_of
from unspool.errors import InputError
from unspool.text.chat import frame_prompt

_COMMANDS = """\
/help        List these commands.
/image FILE  Add an image to the next message.
/reset       Forget the conversation.
/exit        Leave, as Ctrl-D does. Ctrl-C stops an answer."""


@model_flags
@option_flags
def chat(
    model: dict[str, Any],
    options: dict[str, Any],
    system: System = None,
    workspace: Workspace = None,
    budget: Budget = None,
    images: Images = None,
    encoding: Encoding = None,
) -> None:
    """Talk to a model. /help lists the commands, Ctrl-C stops an answer, and Ctrl-D leaves."""
    if encoding is not None and isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding=encoding_of(sys.stdin.buffer, "standard input", encoding), errors="strict")
    elif isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape")  # Each line keeps its bytes, to be decoded.
    if "hidden_states" in options:
        raise InputError("a chat does not show --hidden-states; use `unspool generate --json`")
    with open_engine(model, workspace, budget, options) as engine:
        check_generates(engine)
        if engine.tokenizer is None or engine.tokenizer.template is None:
            raise InputError("this model has no chat template; use `unspool generate`")
        opening = [] if system is None else [{"role": "system", "content": system}]
        if "negative_prompt" in options:
            options["negative_prompt"] = frame_prompt(options["negative_prompt"], system, chats=True)
        messages, attached = opening, list(images or ())
        while (line := _next_line(encoding)) not in (None, "/exit", "/quit"):
            if line == "/reset":
                messages, attached = opening, []
            elif line.startswith("/image "):
                attached.append(line.removeprefix("/image ").strip(" '\""))  # A terminal quotes a dropped file.
            elif line == "/help":
                print(_COMMANDS)
            elif re.fullmatch(r"/(\?|[A-Za-z]+)", line):  # A path, or a sentence, is a message.
                say(f"{line} is no command, or lacks its argument.", *_COMMANDS.splitlines())
            elif line:
                names, attached = attached, []
                try:
                    asked = [*messages, user_message(line, names)]
                    with engine.stream(asked, **options) as chunks:
                        result = show_stream(chunks)
                except KeyboardInterrupt:
                    print("\n[stopped; that turn is forgotten]", file=sys.stderr)
                    continue
                except InputError as error:
                    if not sys.stdin.isatty():
                        raise
                    say(f"error: {error} (/reset starts afresh)")
                    continue
                messages = [*asked, {"role": "assistant", "content": result.content, "reasoning": result.reasoning}]
                show_figures(engine, result, options)


def _next_line(encoding: str | None) -> str | None:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives input() line editing)
    try:
        line = input("> " if is_typed and sys.stdout.isatty() else "")
    except EOFError:
        return None
    except UnicodeDecodeError as error:
        raise InputError(f"standard input is not text ({error}); name its encoding with --encoding") from None
    if encoding is None and not is_typed:  # Each line is answered before the next is read, as a program may be talking.
        line = decode_text(line.encode(errors="surrogateescape"), "standard input")
    return line.strip().lstrip("\ufeff")

"""`unspool chat`: a conversation in the terminal."""

import sys
from contextlib import suppress
from typing import Any

from unspool.cli.display import open_engine, show_figures, show_stream
from unspool.cli.flags import Budget, Workspace, model_flags, option_flags
from unspool.cli.generate import Images, System, user_message
from unspool.errors import InputError
from unspool.text.chat import frame_prompt


@model_flags
@option_flags
def chat(
    model: dict[str, Any],
    options: dict[str, Any],
    system: System = None,
    workspace: Workspace = None,
    budget: Budget = None,
    images: Images = None,
) -> None:
    """Talk to a model. /reset forgets the conversation, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.

    /image FILE adds an image to the next message.
    """
    with open_engine(model, workspace, budget, options) as engine:
        if engine.tokenizer is None or engine.tokenizer.template is None:
            raise InputError("this model has no chat template; use `unspool generate`")
        opening = [] if system is None else [{"role": "system", "content": system}]
        if "negative_prompt" in options:
            options["negative_prompt"] = frame_prompt(options["negative_prompt"], system, chats=True)
        messages, attached = opening, list(images or ())
        while (line := _next_line()) not in (None, "/exit", "/quit"):
            if line == "/reset":
                messages, attached = opening, []
            elif line.startswith("/image "):
                attached.append(line.removeprefix("/image ").strip(" '\""))  # A terminal quotes a dropped file.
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
                    print(f"error: {error} (/reset starts afresh)", file=sys.stderr)
                    continue
                messages = [*asked, {"role": "assistant", "content": result.content, "reasoning": result.reasoning}]
                show_figures(engine, result, options)


def _next_line() -> str | None:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives input() line editing)
    try:
        return input("> " if is_typed and sys.stdout.isatty() else "").strip().lstrip("\ufeff")
    except EOFError:
        return None
    except UnicodeDecodeError as error:
        raise InputError(f"standard input is not text: {error}") from None

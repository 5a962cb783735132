"""`unspool generate`: one prompt, one answer."""

import json
import os
import select
import sys
from contextlib import suppress
from typing import Annotated, Any

import typer

from unspool.cli.display import check_generates, open_engine, show_figures, show_stream
from unspool.cli.flags import Budget, Encoding, Workspace, model_flags, option_flags
from unspool.encoding import decode_text
from unspool.errors import InputError, warn
from unspool.results import to_json
from unspool.text.chat import frame_prompt
from unspool.text.images import Picture
from unspool.text.messages import read_messages

_IDLE_SECONDS = 3

System = Annotated[str | None, typer.Option(help="A system message.")]
Images = Annotated[list[str] | None, typer.Option("--image", help="An image file, for a vision model. Repeatable.")]


@model_flags
@option_flags
def generate(
    model: dict[str, Any],
    options: dict[str, Any],
    prompt: Annotated[
        str | None, typer.Argument(help="Text that is piped in comes before it, or stands alone.")
    ] = None,
    system: System = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole result as one JSON object.")] = False,
    workspace: Workspace = None,
    budget: Budget = None,
    colour: Annotated[bool, typer.Option("--colour", "--color", help="Colour tokens by their edits.")] = False,
    images: Images = None,
    encoding: Encoding = None,
) -> None:
    """Answer one prompt."""
    if colour and workspace is None:
        raise InputError("--colour needs --workspace")
    if "hidden_states" in options and not as_json:
        raise InputError("--hidden-states needs --json, which prints them in the trace")
    if prompt is None or prompt == "-":
        text = _standard_input(encoding)
        if not text:
            raise InputError("the prompt is empty: give a PROMPT, or pipe one in")
    else:
        piped = _standard_input(encoding) if _is_piped() else ""
        text = f"{piped}\n\n{prompt}" if piped.strip() else prompt
    raw = raw or "suffix" in options
    message = user_message(text, images or [])
    with open_engine(model, workspace, budget, options) as engine:
        check_generates(engine)
        chats = not raw and engine.tokenizer is not None and engine.tokenizer.template is not None

        def framed(content: str) -> Any:
            return frame_prompt(content if engine.tokenizer else read_ids(content), system, chats)

        if "negative_prompt" in options:
            options["negative_prompt"] = framed(options["negative_prompt"])
        if images and not chats:
            raise InputError("--image needs a model with a chat template, and no --raw")
        asked = frame_prompt([message], system, chats) if images else framed(text)
        if as_json:
            result = engine.generate(asked, **options)
            print(json.dumps(to_json(result), allow_nan=False))
        else:
            result = show_stream(engine.stream(asked, **options), colour_with=engine.tokenizer if colour else None)
        show_figures(engine, result, options)


def user_message(text: str, images: list[str]) -> dict[str, Any]:
    """Images come first, as vision models are trained. They are read now, since a file may change during a chat."""
    (named,) = read_messages([{"role": "user", "content": [{"type": "image", "image": name} for name in images]}])
    parts = [{"type": "image", "image": Picture(image, at).decode()} for at, image in enumerate(named.images, 1)]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def _standard_input(encoding: str | None) -> str:
    if sys.stdin is not None and sys.stdin.isatty():
        print("Type the prompt, then Ctrl-D.", file=sys.stderr)
    try:
        data = sys.stdin.buffer.read()
    except (AttributeError, OSError):  # It is closed, as under nohup.
        return ""
    return decode_text(data, "standard input", encoding).replace("\r\n", "\n").removesuffix("\n")


def _is_piped() -> bool:
    """A pipe that was made for this command is awaited. One that its parent has too may never be written or closed."""
    if sys.stdin is None or sys.stdin.isatty():
        return False
    with suppress(OSError):  # Only Linux tells.
        is_inherited = os.path.samestat(os.fstat(sys.stdin.fileno()), os.stat(f"/proc/{os.getppid()}/fd/0"))
        if is_inherited and not select.select([sys.stdin], [], [], _IDLE_SECONDS)[0]:
            warn(f"standard input gave nothing in {_IDLE_SECONDS} s and is left unread; </dev/null skips the wait")
            return False
    return True


def read_ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[] \n").replace(",", " ").split()]
    except ValueError:
        raise InputError("this model has no tokenizer: give token ids such as '1 5 9', or --tokenizer") from None

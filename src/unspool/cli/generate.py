"""`unspool generate`: one prompt, one answer."""

import json
from typing import Annotated, Any

import typer

from unspool.cli.display import check_generates, open_engine, show_figures, show_stream
from unspool.cli.flags import Budget, Encoding, Workspace, model_flags, option_flags
from unspool.cli.stdin import with_piped_text
from unspool.errors import InputError
from unspool.results import to_json
from unspool.text.chat import frame_prompt
from unspool.text.images import Picture
from unspool.text.messages import read_messages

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
    raw = raw or "suffix" in options
    text = with_piped_text(prompt, encoding)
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


def read_ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[] \n").replace(",", " ").split()]
    except ValueError:
        raise InputError("this model has no tokenizer: give token ids such as '1 5 9', or --tokenizer") from None

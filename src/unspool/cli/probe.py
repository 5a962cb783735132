"""`unspool probe`: does a model collapse into repetition?"""

import dataclasses
import json
from typing import Annotated, Any

import typer

import unspool
from unspool.cli.flags import model_flags
from unspool.cli.generate import read_ids


@model_flags
def probe(
    model: dict[str, Any],
    prompts: Annotated[list[str] | None, typer.Argument(help="Four built-in prompts if left out.")] = None,
    window: Annotated[
        int | None, typer.Option(help="The length that the model was trained on; 128 by default.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(help="Tokens to decode from each prompt.")] = 40,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as one JSON object.")] = False,
) -> None:
    """Decode greedily with carried state and with a window, and report collapse."""
    # A generation config may ban tokens, which would hide a collapse.
    with unspool.load(**{"defaults": "none", **model}) as engine:
        given: list[Any] = [prompt if engine.tokenizer else read_ids(prompt) for prompt in prompts or ()]
        report = unspool.probe(engine, given or None, window=window, max_tokens=max_tokens)
    print(json.dumps(dataclasses.asdict(report)) if as_json else report)

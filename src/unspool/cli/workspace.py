"""`unspool workspace train|eval`."""

import dataclasses
import json
import time
from pathlib import Path
from typing import Annotated, Any

import typer

import unspool
from unspool.cli.display import say
from unspool.cli.flags import Encoding, model_flags, read_numbers
from unspool.cli.progress import progress_bars
from unspool.errors import require
from unspool.files import check_plot
from unspool.workspace import evaluation, storage, training

app = typer.Typer(
    help="Train and judge a workspace, which lets a model think longer on some tokens.", no_args_is_help=True
)

MaxTokens = Annotated[int | None, typer.Option(help="Use only this many tokens, from the start of the text.")]


@app.command()
@model_flags
def train(
    model: dict[str, Any],
    text: Annotated[Path, typer.Option(help="The text file to learn from.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write; the same command resumes.")],
    slots: Annotated[int, typer.Option(help="The number of slots.")] = 4,
    width: Annotated[int, typer.Option(help="The width of a slot.")] = 64,
    r_max: Annotated[int, typer.Option(help="The most rounds for one token.")] = 4,
    epochs: Annotated[int, typer.Option(help="Passes over the text.")] = 2,
    learning_rate: Annotated[float, typer.Option(help="The peak learning rate.")] = 2e-3,
    window: Annotated[int, typer.Option(help="The tokens in one training sequence.")] = 512,
    max_tokens: MaxTokens = None,
    seed: Annotated[int, typer.Option(help="The seed of all randomness.")] = 0,
    adapter: Annotated[bool, typer.Option(help="Also train the plain adapter that `eval` compares with.")] = True,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start afresh in a folder with another run.")] = False,
    encoding: Encoding = None,
) -> None:
    """Train a workspace and its controller for a frozen model."""
    require("torch", "torch", "training a workspace")  # Before a model is downloaded.
    started, cpu_started = time.monotonic(), time.process_time()
    with unspool.load(**model) as engine, progress_bars(log_seconds=30) as progress:
        training.train(
            engine,
            text,
            output,
            slots=slots,
            width=width,
            r_max=r_max,
            epochs=epochs,
            learning_rate=learning_rate,
            window=window,
            max_tokens=max_tokens,
            seed=seed,
            adapter=adapter,
            name=model["model"],
            overwrite=overwrite,
            encoding=encoding,
            progress=progress,
        )
    seconds, cpu_seconds = time.monotonic() - started, time.process_time() - cpu_started
    typer.echo(f"{output} is ready after {seconds:.0f} s ({cpu_seconds:.0f} s of CPU time)", err=True)


@app.command("eval")
@model_flags
def evaluate(
    model: dict[str, Any],
    folder: Annotated[Path, typer.Option("--workspace", help="The folder that `train` wrote.")],
    text: Annotated[Path, typer.Option(help="A text file that training did not see.")],
    plot: Annotated[Path | None, typer.Option(help="Draw loss against cost to this .png, .svg or .pdf.")] = None,
    lambda_cost: Annotated[str | None, typer.Option(help="The values to sweep, such as 0,0.02,0.1.")] = None,
    kappa_risk: Annotated[float, typer.Option(help="The weight of an action's expected harm.")] = 0.0,
    cost: Annotated[str, typer.Option(help="The costs of read, mix and transform.")] = "1,1,1",
    window: Annotated[int | None, typer.Option(help="The tokens in one sequence; by default as in training.")] = None,
    max_tokens: MaxTokens = None,
    seed: Annotated[int, typer.Option(help="The seed of random routing and of the bootstrap.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead of the table.")] = False,
    encoding: Encoding = None,
) -> None:
    """Print held-out loss against mean cost: fixed budgets, the controller, random routing and a plain adapter."""
    lambda_costs = evaluation.LAMBDAS if lambda_cost is None else read_numbers(lambda_cost, "--lambda-cost")
    costs = read_numbers(cost, "--cost")
    if plot is not None:
        check_plot(plot, needs_folder=True)
    storage.load(folder)  # Before a model is downloaded.
    require("torch", "torch", "evaluating a workspace")
    with unspool.load(**model) as engine, progress_bars(log_seconds=30) as progress:
        result = evaluation.evaluate(
            engine,
            text,
            folder,
            lambda_costs=lambda_costs,
            kappa_risk=kappa_risk,
            cost=costs,
            window=window,
            max_tokens=max_tokens,
            seed=seed,
            encoding=encoding,
            progress=progress,
        )
    say(f"{result.model}: loss in nats over {result.tokens:,} tokens")
    typer.echo(json.dumps(dataclasses.asdict(result)) if as_json else str(result))
    if plot is not None:
        result.plot(plot)

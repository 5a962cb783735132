"""`unspool batch`: answer a file of prompts, here or on a Ray cluster."""

import time
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from unspool.batch.columns import Columns, plain_name
from unspool.batch.rows import OPTION_FIELDS, check_label_options
from unspool.cli.display import say
from unspool.cli.flags import Budget, Encoding, Workspace, model_flags, option_flags
from unspool.cli.progress import progress_bars
from unspool.errors import InputError, require
from unspool.options import one_of


@model_flags
@option_flags
def batch(
    model: dict[str, Any],
    options: dict[str, Any],
    path: Annotated[
        Path, typer.Argument(metavar="INPUT", help="CSV, Excel, Parquet, JSONL or plain lines; - is standard input.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A .csv, .tsv, .xlsx, .parquet or JSONL file, to start or to resume.")
    ],
    format: Annotated[str | None, typer.Option(help="jsonl, csv or lines; by default, as the suffix says.")] = None,
    column: Annotated[
        str | None, typer.Option(help="The column or field that holds the prompt; 'prompt' by default.")
    ] = None,
    template: Annotated[
        str | None, typer.Option(help=r"Builds each prompt from columns: '{subject}: {body}'. \n and \t are escapes.")
    ] = None,
    labels: Annotated[
        list[str] | None, typer.Option("--label", help="Classify each row; repeat for each label.")
    ] = None,
    option_columns: Annotated[
        list[str] | None, typer.Option("--option-column", help="Let this column act as the option of its name.")
    ] = None,
    sheet: Annotated[str, typer.Option(help="The workbook's sheet, where several have the columns.")] = "",
    retry: Annotated[bool, typer.Option("--retry", help="Run the rows that failed or were cut off again.")] = False,
    encoding: Encoding = None,
    system: Annotated[
        str | None, typer.Option(help="A system message for every row, or --label's instruction.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue each text, without the chat template.")] = False,
    workspace: Workspace = None,
    budget: Budget = None,
    concurrency: Annotated[int, typer.Option(min=1, max=4096, help="Rows that one engine runs at once.")] = 64,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster: auto or HOST:PORT.")
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Engines on Ray; by default, as many as fit.")] = None,
) -> None:
    """Answer every row of a file. Run the same command again to resume."""
    from unspool.batch.answers import answer_here
    from unspool.batch.job import plan_job
    from unspool.batch.run import Answerer, run_job
    from unspool.batch.source import open_source

    one_of("jsonl", "csv", "lines")("--format", format or "lines")
    if budget is not None and workspace is None:
        raise InputError("--budget needs --workspace")
    if workers is not None and ray is None:
        raise InputError("--workers needs --ray")
    raw = raw or "suffix" in options
    if system is not None and raw:
        raise InputError("--system needs the chat template, which --raw and --suffix turn off")
    more = {"system": system, "raw": raw or None, "routing": None if budget is None else {"budget": budget}}
    options |= {name: value for name, value in more.items() if value is not None}
    if labels:
        from unspool.engine.classify import read_labels

        read_labels(labels)
        check_label_options(options)
        options["labels"] = list(labels)
    if unknown := [name for name in option_columns or () if plain_name(name) not in OPTION_FIELDS]:
        raise InputError(f"--option-column takes the name of an option, such as max_tokens, not {unknown[0]!r}")
    if template is not None:
        template = template.replace("\\n", "\n").replace("\\t", "\t")
    columns = Columns(column, template, tuple(map(plain_name, option_columns or ())))
    job = plan_job(model, options, concurrency, workspace)

    answer: Answerer = answer_here
    if ray is not None:
        require("ray.data", "ray", "unspool batch --ray")
        from unspool.cluster.dataset import answer_on_ray

        answer = partial(answer_on_ray, address=ray, workers=workers)
    started = time.monotonic()
    with open_source(path, format, encoding, columns, sheet) as source, progress_bars(log_seconds=10) as report:
        results = run_job(job, source, output, answer, report, retry=retry)
    say(*results.summary(time.monotonic() - started))
    if results.failed and results.failed == results.done:
        raise typer.Exit(1)

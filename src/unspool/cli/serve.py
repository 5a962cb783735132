"""`unspool serve`: OpenAI's API and a playground, over HTTP."""

import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from unspool.cli.flags import ModelFlags, model_flags
from unspool.errors import UnspoolWarning, require


@model_flags
def serve(
    model: ModelFlags,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 takes a free one.")] = 8000,
    name: Annotated[str | None, typer.Option(help="Serve the model under this name, and refuse any other.")] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="UNSPOOL_API_KEY", help="Require this bearer token.", show_default=False)
    ] = None,
    workspace: Annotated[Path | None, typer.Option(metavar="DIR", help="Attach this trained workspace.")] = None,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="Larger bodies get 413.")] = 4 * 2**20,
    max_n: Annotated[int, typer.Option(min=1, help="The most candidates a request may ask for.")] = 16,
    max_beams: Annotated[int, typer.Option(min=1, help="The most beams a request may ask for.")] = 16,
    max_prompts: Annotated[int, typer.Option(min=1, help="The most prompts in one request.")] = 64,
    max_queue: Annotated[int, typer.Option(min=1, help="Prompts that may run or wait; more get 429.")] = 256,
    drain_seconds: Annotated[int, typer.Option(min=0, help="How long requests may go on after SIGTERM.")] = 60,
) -> None:
    """Serve a model with OpenAI's API, and a playground at /."""
    require("uvicorn", "server", "unspool serve")
    from unspool.server import Limits, create_app
    from unspool.server.run import bind, run, url_of

    # By default Python remembers every warning that it has shown, and clients can cause ever new ones.
    warnings.simplefilter("always", UnspoolWarning)
    limits = Limits(body_bytes=max_body_bytes, n=max_n, beams=max_beams, prompts=max_prompts, queue=max_queue)
    with ExitStack() as stack:
        listener = stack.enter_context(bind(host, port))
        engine = stack.enter_context(model.load())
        if workspace is not None:
            from unspool.workspace import attach

            engine = stack.enter_context(attach(engine, workspace))
        served = name or str(model.arguments()["model"])
        app = create_app(engine, model=served, only_this_model=name is not None, api_key=api_key, limits=limits)
        run(app, listener, drain_seconds, lambda: typer.echo(f"Serving {served} at {url_of(listener)}", err=True))

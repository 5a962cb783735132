"""`unspool serve`: OpenAI's and Anthropic's APIs and a playground, over HTTP."""

import warnings
from typing import Annotated, Any

import typer

from unspool.cli.display import open_engine
from unspool.cli.flags import Workspace, model_flags, option_flags
from unspool.errors import UnspoolWarning, require


@model_flags
@option_flags
def serve(
    model: dict[str, Any],
    options: dict[str, Any],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 takes a free one.")] = 8000,
    name: Annotated[str | None, typer.Option(help="Serve the model under this name, and refuse any other.")] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="UNSPOOL_API_KEY", help="Require this key.", show_default=False)
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Let pages of this origin call the server; repeat for more.")
    ] = None,
    closed_as_length: Annotated[
        bool, typer.Option(help="Report a value that was closed early to fit max_tokens as cut off.")
    ] = True,
    workspace: Workspace = None,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="Larger bodies get 413.")] = 4 * 2**20,
    max_n: Annotated[int, typer.Option(min=1, help="The most candidates a request may ask for.")] = 16,
    max_beams: Annotated[int, typer.Option(min=1, help="The most beams a request may ask for.")] = 16,
    max_prompts: Annotated[int, typer.Option(min=1, help="The most prompts in one request.")] = 64,
    max_queue: Annotated[int, typer.Option(min=1, help="Prompts that may run or wait; more get 429.")] = 256,
    max_window_tokens: Annotated[int, typer.Option(min=1, help="The largest window, and output with one.")] = 8192,
    max_stored_bytes: Annotated[int, typer.Option(min=1, help="Memory for previous_response_id.")] = 64 * 2**20,
    drain_seconds: Annotated[int, typer.Option(min=0, help="How long requests may go on after SIGTERM.")] = 60,
) -> None:
    """Serve a model with OpenAI's and Anthropic's APIs, and a playground at /.

    The flags for decoding and constraints are defaults, for requests that leave them out.
    """
    require("uvicorn", "server", "unspool serve")
    from unspool.options import settle
    from unspool.server.app import app_for
    from unspool.server.log import log_to_stderr
    from unspool.server.origins import Origins
    from unspool.server.run import bind, run, url_of
    from unspool.wire.host import Host
    from unspool.wire.limits import Limits

    # By default Python remembers every warning that it has shown, and clients can cause ever new ones.
    warnings.simplefilter("always", UnspoolWarning)
    log_to_stderr()
    limits = Limits(
        body_bytes=max_body_bytes,
        n=max_n,
        beams=max_beams,
        prompts=max_prompts,
        queue=max_queue,
        stored_bytes=max_stored_bytes,
        window_tokens=max_window_tokens,
    )
    settle(options, {})  # Defaults that clash would fail every request.
    with bind(host, port) as listener:
        origins = Origins(allow_origin or [], listener.getsockname()[:2], has_key=api_key is not None)
        with open_engine(model, workspace, None, options) as engine:
            served = name or str(model["model"])
            app = app_for(Host(engine, served, limits, options, closed_as_length), name is not None, api_key, origins)
            run(app, listener, drain_seconds, lambda: typer.echo(f"Serving {served} at {url_of(listener)}", err=True))

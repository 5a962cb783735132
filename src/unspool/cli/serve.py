"""`unspool serve`: OpenAI's and Anthropic's APIs and a playground, over HTTP."""

import os
import warnings
from contextlib import closing
from functools import partial
from typing import Annotated, Any

import typer

from unspool.cli.display import open_engine
from unspool.cli.flags import Workspace, models_flags, option_flags
from unspool.errors import InputError, UnspoolWarning, require
from unspool.options import settle

_FOR_ONE_MODEL = (
    *("adapter", "draft_model", "tokenizer", "revision", "workspace"),
    *("eos_tokens", "bos_token", "stop_tokens", "logit_bias"),  # An id means something else in each vocabulary.
)


@models_flags
@option_flags
def serve(
    model: dict[str, Any],
    options: dict[str, Any],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 takes a free one.")] = 8000,
    name: Annotated[
        list[str] | None, typer.Option(help="Serve the model under this name, and refuse any other; one for each.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(help="Require this key; UNSPOOL_API_KEY by default.")] = None,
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
    max_texts: Annotated[int, typer.Option(min=1, help="The most texts to embed or rerank in one request.")] = 2048,
    max_queue: Annotated[int, typer.Option(min=1, help="Prompts that may run or wait; more get 429.")] = 256,
    max_window_tokens: Annotated[int, typer.Option(min=1, help="The largest window, and output with one.")] = 8192,
    max_stored_bytes: Annotated[int, typer.Option(min=1, help="Memory for previous_response_id.")] = 64 * 2**20,
    max_memory_bytes: Annotated[
        int | None, typer.Option(min=1, help="For the weights and caches of several models; 3/4 of memory by default.")
    ] = None,
    drain_seconds: Annotated[int, typer.Option(min=0, help="How long requests may go on after SIGTERM.")] = 60,
) -> None:
    """Serve one model or several with OpenAI's and Anthropic's APIs, and a playground at /.

    The flags for decoding and constraints are defaults, for requests that leave them out.
    """
    require("uvicorn", "server", "unspool serve")
    from unspool.server.app import app_for
    from unspool.server.log import log_to_stderr
    from unspool.server.models import Models
    from unspool.server.origins import Origins
    from unspool.server.run import bind, run, url_of
    from unspool.wire.host import Host
    from unspool.wire.limits import Limits
    from unspool.wire.store import ResponseStore

    # By default Python remembers every warning that it has shown, and clients can cause ever new ones.
    warnings.simplefilter("always", UnspoolWarning)
    log_to_stderr()
    if api_key is None:  # Typer would take an empty variable for none, and the server would be open to all.
        api_key = os.environ.get("UNSPOOL_API_KEY")
    limits = Limits(
        body_bytes=max_body_bytes,
        n=max_n,
        beams=max_beams,
        prompts=max_prompts,
        queue=max_queue,
        stored_bytes=max_stored_bytes,
        window_tokens=max_window_tokens,
        texts=max_texts,
    )
    settle(options, {})  # Defaults that clash would fail every request.
    sources = list(model.pop("model"))
    names = name or sources
    _check_flags(sources, names, model | options | {"workspace": workspace}, max_memory_bytes)
    store = ResponseStore(limits.stored_bytes)
    host_for = partial(Host, limits=limits, defaults=options, closed_as_length=closed_as_length, store=store)
    with bind(host, port) as listener:
        origins = Origins(allow_origin or [], listener.getsockname()[:2], has_key=api_key is not None)
        if len(sources) == 1:
            engine = open_engine(model | {"model": sources[0]}, workspace, None, options)
            models = Models.one(host_for(engine, names[0]), takes_any_name=not name)
        else:
            models = Models.several(dict(zip(names, sources, strict=True)), model, max_memory_bytes, host_for)
        with closing(models):
            ready = partial(typer.echo, f"Serving {', '.join(names)} at {url_of(listener)}", err=True)
            run(app_for(models, limits, api_key, origins), listener, drain_seconds, ready)
    if any(each.status == "loading" for each in models.all):
        os._exit(0)  # A load cannot be stopped, and may take minutes. The next one removes what it leaves.


def _check_flags(sources: list[str], names: list[str], given: dict[str, Any], most_bytes: int | None) -> None:
    if len(names) != len(sources):
        raise InputError(f"give one --name for each --model, in their order: there are {len(names)} for {len(sources)}")
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two models are named {twice[0]!r}; give each its own --name")
    if len(sources) == 1:
        if most_bytes is not None:
            raise InputError("--max-memory-bytes is for several models; with one, set --cache-bytes")
        return
    for flag in _FOR_ONE_MODEL:
        if given.get(flag) is not None and (flag, given[flag]) != ("draft_model", "none"):
            advice = "; an adapter's folder or id can be a --model of its own" if flag == "adapter" else ""
            raise InputError(f"--{flag.replace('_', '-')} suits only one model, but there are {len(sources)}{advice}")

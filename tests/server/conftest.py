"""Servers on loopback ports."""

import json
import logging
import queue
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property

import anthropic
import openai
import pytest

from benchmarks.server_client import serving
from tests.server.puppet import load_puppet, thinking_tokenizer
from tests.server.sdk_types import checked, read_events, strict_json
from unspool import cli
from unspool.server import create_app
from unspool.server.run import server_for

MISFITS = []
"""Answers that their API's own SDK would not accept."""


@pytest.fixture(autouse=True)
def _every_answer_fits_its_sdk(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    MISFITS.clear()
    yield
    assert not MISFITS, "\n".join(misfit[:500] for misfit in MISFITS[:20])


@dataclass
class Served:
    engine: object
    port: int
    client: openai.OpenAI

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, api_key="-", max_retries=0)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def model(self):
        return self.engine.backend

    def fetch(self, path, body=None, headers=None, method=None):
        """The status, the text and the headers. Bytes are sent as they are."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(urllib.request.Request(self.url + path, data, headers or {}, method=method))
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode(), response.headers

    def post(self, path, body):
        status, text, _ = self.fetch(path, body)
        return status, strict_json(text)

    def events(self, path, body):
        status, text, headers = self.fetch(path, body | {"stream": True})
        assert (status, headers.get_content_type()) == (200, "text/event-stream"), text
        return read_events(path, text)

    def wait_for(self, running, waiting=0):
        deadline = time.monotonic() + 30
        while ((load := self.engine.load_report()).running, load.waiting) != (running, waiting):
            assert time.monotonic() < deadline, load
            time.sleep(0.002)


@contextmanager
def connected(engine, port):
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0, http_client=http) as client:
        yield Served(engine, port, client)


@contextmanager
def served(engine, **settings):
    with serving(checked(create_app(engine, **settings), MISFITS)) as port, connected(engine, port) as server:
        yield server


@pytest.fixture(scope="session")
def smol_server(smol):
    with served(smol, model="smol") as server:
        yield server


@pytest.fixture(scope="session")
def gpt2_server(gpt2):
    with served(gpt2, model="gpt2") as server:
        yield server


@pytest.fixture(scope="session")
def _puppet_server(hub):
    with load_puppet() as engine, served(engine, model="puppet") as server:
        yield server


@pytest.fixture
def server(_puppet_server):
    _puppet_server.wait_for(0)
    _puppet_server.engine.clear_cache()
    _puppet_server.model.reset()
    return _puppet_server


@pytest.fixture(scope="session")
def _thinking_server(hub):
    with load_puppet(thinking_tokenizer()) as engine, served(engine, model="thinker") as server:
        yield server


@pytest.fixture
def thinker(_thinking_server):
    """A puppet whose template has markers for thought."""
    _thinking_server.engine.clear_cache()
    _thinking_server.model.reset()
    return _thinking_server


@pytest.fixture
def start_server(server):
    """Starts one more server, by default on the puppet."""
    with ExitStack() as stack:
        yield lambda engine=server.engine, **settings: stack.enter_context(served(engine, **settings))


@pytest.fixture
def serve(hub, monkeypatch):
    """Runs `unspool serve` with some flags on a model of the test's own, in a thread, where it can catch no signal."""
    started = queue.SimpleQueue()

    def run(app, listener, drain_seconds, on_ready):
        server = server_for(checked(app, MISFITS), drain_seconds)
        listener.listen()
        started.put((server, listener.getsockname()[1]))
        server.run([listener])

    def start(*flags, model=None, several=False):
        """With `several`, the flags name real checkpoints."""
        engines = queue.SimpleQueue()

        def load(**flags):
            settings = {name: value for name, value in flags.items() if name != "model"}
            engines.put(engine := load_puppet(model=model, **settings))
            return engine

        if not several:
            monkeypatch.setattr("unspool.load", load)
        command = threads.submit(cli.build(), ["serve", "--port", "0", *flags], standalone_mode=False)
        command.add_done_callback(lambda done: done.exception() and started.put(None))
        server, port = started.get() or command.result()
        stack.callback(setattr, server, "should_exit", True)
        return stack.enter_context(connected(None if several else engines.get(), port))

    monkeypatch.setattr("unspool.server.run.run", run)
    # The command sets up the log, which must not outlast the test.
    monkeypatch.setattr("unspool.server.log._log", logging.Logger("unspool.server"))
    with ThreadPoolExecutor() as threads, ExitStack() as stack:
        yield start


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    from tests.server.checkpoints import write_all  # It imports torch, which most of these tests do not need.

    return write_all(tmp_path_factory.mktemp("models"))


@pytest.fixture
def serve_several(serve, folders, monkeypatch):
    """Serves some of the tiny checkpoints under their names."""
    from tests.server.checkpoints import flags_for

    monkeypatch.setenv("UNSPOOL_CACHE", str(folders["a"].parent / "cache"))
    return lambda names, *flags: serve(*flags_for(folders, *names.split()), *map(str, flags), several=True)

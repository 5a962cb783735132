"""Sharing, disconnects, the queue, metrics and shutdown."""

import json
import re
import signal
import socket
import subprocess
import sys
import time

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.server_soak import KINDS, soak
from tests.server.puppet import load_puppet
from tests.support.models import SMOL
from unspool.server import Limits
from unspool.server.run import bind
from unspool.wire import COMPLETIONS

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")  # The client says so of /v1/completions.

ENDLESS = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True}


def send(port, body, receive_buffer=None):
    connection, data = socket.socket(), json.dumps(body).encode()
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", port))
    head = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % len(data)
    connection.sendall(head + data)
    return connection


def metrics(server):
    families = text_string_to_metric_families(server.fetch("/metrics")[1])
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def eventually(check):
    deadline = time.monotonic() + 30
    while not check():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_concurrent_requests_share_model_calls(server):
    server.model.step_seconds = 0.005
    with send(server.port, ENDLESS), send(server.port, ENDLESS | {"stream": True}):
        server.wait_for(2)
        assert server.post(COMPLETIONS, {"prompt": "a", "max_tokens": 3})[0] == 200
    assert server.model.widest_batch == 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["Once", ["Once", "Twice"]])
def test_a_disconnect_stops_the_work_and_frees_its_memory(server, stream, prompt):
    server.model.step_seconds = 0.05
    with send(server.port, ENDLESS | {"stream": stream, "prompt": prompt}):
        server.wait_for(2 if isinstance(prompt, list) else 1)
        eventually(lambda: server.model.calls > 1)
    calls = server.model.calls
    server.wait_for(0)
    assert server.model.calls - calls <= 10  # One or two, unless the machine is busy.
    server.engine.clear_cache()
    assert server.model.open_states == 0


def test_disconnects_while_queued_and_running_leak_no_page(start_server, smol):
    server = start_server(smol)
    connections = [send(server.port, ENDLESS | {"max_tokens": 200, "n": 16, "stream": at % 2 == 0}) for at in range(8)]
    eventually(lambda: smol.load_report().waiting >= 4 and smol.load_report().used_bytes > 0)
    for connection in connections:
        connection.close()
    eventually(lambda: metrics(server).get(("unspool_requests_total", COMPLETIONS, "499")) == 8)
    server.wait_for(0)
    smol.clear_cache()
    assert smol.backend.used_bytes() == 0


def test_a_client_that_does_not_read_is_dropped(server, start_server):
    impatient = start_server(limits=Limits(stall_seconds=0.2))
    with send(impatient.port, ENDLESS | {"stream": True, "logprobs": 20, "max_tokens": 500_000, "n": 16}, 1024):
        eventually(lambda: ("unspool_requests_total", COMPLETIONS, "499") in metrics(impatient))
        server.wait_for(0)


def test_a_full_queue_gets_429_until_a_place_is_free(server, start_server):
    server.model.step_seconds = 0.005
    small, short = start_server(limits=Limits(queue=3)), {"prompt": "a", "max_tokens": 1}
    with send(small.port, ENDLESS | {"prompt": ["a", "b"]}):
        small.wait_for(2)
        assert small.post(COMPLETIONS, short | {"prompt": ["a", "b"]})[0] == 429
        with send(small.port, ENDLESS):
            small.wait_for(3)
            with pytest.raises(openai.RateLimitError) as refusal:
                small.client.completions.create(model="m", **short)
            assert refusal.value.response.headers["retry-after"] == "1"
            assert small.fetch("/health")[0] == 200
    eventually(lambda: small.post(COMPLETIONS, short | {"prompt": ["a", "b", "c"]})[0] == 200)


def test_metrics_count_requests_and_tokens(start_server):
    server = start_server()
    server.post(COMPLETIONS, {"prompt": [5, 6], "max_tokens": 3, "n": 2, "ignore_eos": True})
    server.post(COMPLETIONS, {})
    server.post("/anything", {})
    expected = {
        ("unspool_requests_total", COMPLETIONS, "200"): 1,
        ("unspool_requests_total", COMPLETIONS, "400"): 1,
        ("unspool_requests_total", "other", "404"): 1,
        ("unspool_tokens_total", "prompt"): 2,
        ("unspool_tokens_total", "completion"): 6,
        ("unspool_first_token_seconds_count",): 1,
        ("unspool_prompts", "running"): 0,
    }
    eventually(lambda: expected.items() <= metrics(server).items())


def test_a_stopped_engine_gets_503(start_server):
    with load_puppet() as engine:
        server = start_server(engine)
        assert server.fetch("/health")[0] == 200
    assert server.fetch("/health")[0] == server.post(COMPLETIONS, {"prompt": "a"})[0] == 503


def test_a_short_soak(server):
    report = soak(server.engine, clients=64, seconds=2, requests=len(KINDS), tools=6)
    assert (report.server_errors, report.different, report.stuck, server.model.open_states) == (0, 0, 0, 0)
    assert min(report.compared, report.disconnects, report.statuses[400]) > 0


SERVE = [sys.executable, "-c", "from unspool.cli import main; main()", "serve", "--model", SMOL]


@pytest.mark.download
def test_sigterm_lets_requests_finish_until_the_time_is_up():
    with subprocess.Popen(
        [*SERVE, "--port", "0", "--drain-seconds", "3"], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            port = int(re.fullmatch(r"Serving .* at http://127\.0\.0\.1:(\d+)\n", process.stderr.readline())[1])
            streams = []
            for limit in (8000, 12):
                with send(port, ENDLESS | {"max_tokens": limit, "stream": True}) as connection:
                    streams.append(connection.makefile("rb"))
                assert streams[-1].readline().startswith(b"HTTP/1.1 200")
            signalled = time.monotonic()
            process.send_signal(signal.SIGTERM)
            with streams[0] as first, streams[1] as second:
                short, long = second.read(), first.read()
            assert b'"finish_reason":"length"' in short
            assert b"[DONE]" in short
            assert b"the server is shutting down" in long
            assert time.monotonic() - signalled > 2.9
            assert process.wait(30) == 0
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()


@pytest.mark.slow
def test_a_taken_port_is_one_clear_line():
    with bind("127.0.0.1", 0) as taken:
        taken.listen()
        run = subprocess.run([*SERVE, "--port", str(taken.getsockname()[1])], capture_output=True, text=True)
    assert (run.returncode, run.stderr.count("\n"), "cannot listen on 127.0.0.1" in run.stderr) == (2, 1, True)

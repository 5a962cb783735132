"""The flags of `unspool serve`: which pages may call it, and defaults for requests."""

import json
import socket

import pytest
import typer

from tests.server.puppet import Puppet
from unspool.cli import build
from unspool.errors import InputError
from unspool.server import Limits
from unspool.server.origins import Origins
from unspool.wire import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ROUTES

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key,content-type"}


def test_another_page_is_refused_on_every_route_before_the_model_runs(serve):
    server = serve()
    other = {"origin": "https://other.example", "content-type": "text/plain"}
    for path in ROUTES:
        status, text, headers = server.fetch(path, HELLO, other)
        assert (status, json.loads(text)["error"]["type"]) == (403, "permission_error")
        assert "--allow-origin" in text
        assert "access-control-allow-origin" not in headers
        assert server.fetch(path, None, other | PREFLIGHT, "OPTIONS")[0] == 403
    assert server.fetch("/v1/models", None, other)[0] == 403
    assert server.model.calls == 0
    assert server.fetch(CHAT, HELLO)[0] == server.fetch(CHAT, HELLO, {"origin": server.url})[0] == 200


def test_an_allowed_page_passes_its_preflight_and_can_read_answers_and_errors(serve):
    server = serve(
        "--allow-origin", "http://localhost:3000", "--allow-origin", "https://App.example/", "--api-key", "k"
    )
    page = {"origin": "https://app.example"}
    private = {"access-control-request-private-network": "true"}
    status, _, headers = server.fetch(MESSAGES, None, page | PREFLIGHT | private, "OPTIONS")
    assert (status, headers["access-control-allow-origin"]) == (200, "https://app.example")
    assert "x-api-key" in headers["access-control-allow-headers"]
    for body, key, expected in ((HELLO, "k", 200), (HELLO | {"stream": True}, "k", 200), ({}, "k", 400), ({}, "", 401)):
        status, _, headers = server.fetch(MESSAGES, body, page | {"x-api-key": key})
        assert (status, headers["access-control-allow-origin"]) == (expected, "https://app.example")


def test_create_app_refuses_other_pages_unless_they_were_allowed(server, start_server):
    other = {"origin": "https://other.example", "content-type": "text/plain"}
    rebound = {"origin": f"http://other.example:{server.port}", "host": f"other.example:{server.port}"}
    assert [server.fetch(CHAT, HELLO, page)[0] for page in (other, rebound, {"origin": server.url})] == [403, 403, 200]
    status, _, headers = start_server(allow_origins=["https://other.example"]).fetch(CHAT, HELLO, other)
    assert (status, headers["access-control-allow-origin"]) == (200, "https://other.example")


def test_on_loopback_with_no_key_a_strangers_name_for_the_server_is_refused(serve, server):
    for each in serve(), server:
        for path, body in ("/v1/models", None), ("/metrics", None), ("/", None), (CHAT, HELLO):
            status, text, _ = each.fetch(path, body, {"host": "other.example:8000"})
            assert (status, json.loads(text)["error"]["code"]) == (403, "host_not_allowed")


@pytest.mark.parametrize(
    ("listening", "has_key", "host", "known"),
    [
        ("127.0.0.1", False, "LOCALHOST:9000", True),
        ("::1", False, "[::1]:8000", True),
        ("127.0.0.1", False, "192.168.1.5:8000", True),  # A forwarded port.
        ("127.0.0.1", False, socket.gethostname(), True),
        ("127.0.0.1", False, "host.docker.internal:8000", True),
        ("127.0.0.1", False, "allowed.example", True),
        ("127.0.0.1", False, "localhost.other.example", False),
        ("127.0.0.1", False, "127.0.0.1.other.example", False),
        ("127.0.0.1", False, "other.example@localhost", False),
        ("::ffff:127.0.0.1", False, "other.example", False),
        ("127.0.0.1", True, "other.example", True),
        ("0.0.0.0", False, "other.example", True),
    ],
)
def test_by_which_names_the_server_is_known(listening, has_key, host, known):
    assert Origins(["https://allowed.example"], (listening, 8000), has_key=has_key).knows(host) is known


@pytest.mark.parametrize(
    ("listening", "has_key", "origin", "host", "admitted"),
    [
        ("127.0.0.1", False, "http://localhost:8000", "localhost:8000", True),
        ("127.0.0.1", False, "http://localhost:8000", "127.0.0.1:8000", True),
        ("::1", False, "http://[::1]:8000", "[::1]:8000", True),
        ("127.0.0.1", False, "http://localhost:9000", "localhost:9000", True),  # A forwarded port.
        ("127.0.0.1", False, "http://localhost:3000", "localhost:8000", False),
        ("127.0.0.1", False, "http://other.example:8000", "other.example:8000", False),  # A name pointed at loopback.
        ("127.0.0.1", False, "http://localhost.other.example:8000", "localhost.other.example:8000", False),
        ("127.0.0.1", False, "null", "localhost:8000", False),
        ("127.0.0.1", False, "", "localhost:8000", False),
        ("127.0.0.1", False, "http://[", "[", False),
        ("127.0.0.1", True, "https://llm.example", "llm.example", True),  # Behind a proxy.
        ("127.0.0.1", True, "https://other.example", "llm.example", False),
        ("0.0.0.0", False, "http://desk:8000", "desk:8000", True),
        ("0.0.0.0", False, "http://localhost:8000", "desk:8000", False),
    ],
)
def test_which_pages_are_the_server_s_own(listening, has_key, origin, host, admitted):
    assert Origins([], (listening, 8000), has_key=has_key).admits(origin, host) is admitted


def test_an_allowed_origin_is_matched_whole():
    origins = Origins(["https://app.example:443", "chrome-extension://abc"], ("127.0.0.1", 8000), has_key=False)
    pages = ["https://app.example", "chrome-extension://abc", "http://app.example", "https://app.example.org"]
    assert [origins.admits(page, "localhost:8000") for page in pages] == [True, True, False, False]
    assert Origins(["*"], ("127.0.0.1", 8000), has_key=False).admits("null", "localhost:8000")


@pytest.mark.parametrize("url", ["localhost:3000", "app.example", "https://app.example/page", "https://*.example"])
def test_what_is_not_an_origin_stops_the_command(serve, url):
    with pytest.raises(InputError, match="an origin is a scheme, a name and a port"):
        serve("--allow-origin", url)


def text(server, **fields):
    status, reply = server.post(CHAT, {"messages": HELLO["messages"]} | fields)
    assert status == 200, reply
    return reply["choices"][0]["message"]["content"]


def test_flags_are_defaults_that_a_request_overrides(serve):
    server = serve("--temperature", "0.5", "--top-k", "3", "--seed", "7", "--max-tokens", "5")

    def expected(**options):
        return server.engine.generate(HELLO["messages"], **{"max_tokens": 5} | options).text

    flagged = expected(temperature=0.5, top_k=3, seed=7)
    assert text(server) == server.client.responses.create(model="m", input="Hello").output_text == flagged
    assert server.anthropic.messages.create(model="m", **HELLO | {"max_tokens": 5}).content[0].text == flagged
    assert text(server, temperature=2, top_k=-1, max_tokens=7) == expected(temperature=2, seed=7, max_tokens=7)
    assert text(server, beams=2) == expected(beams=2)
    assert server.post(COMPLETIONS, {"prompt": "a"})[1]["usage"]["completion_tokens"] == 5


def test_a_default_constraint_yields_to_the_request_s(serve):
    server = serve("--choice", "yes", "--choice", "no")
    assert text(server) in ("yes", "no")
    assert text(server, regex="maybe") == "maybe"
    server.model.line = "Anything."
    assert text(server, response_format={"type": "text"}) == "Anything."


def test_defaults_that_clash_stop_the_command(serve):
    with pytest.raises(InputError, match="beams cannot be combined"):
        serve("--beams", "2", "--temperature", "1")


@pytest.mark.parametrize(("flags", "temperature"), [((), 0.2), (("--defaults", "none"), 1)])
def test_the_temperature_is_the_model_s_or_else_1(serve, flags, temperature):
    model = Puppet()
    model.generation_config = {"do_sample": True, "temperature": 0.2}
    server = serve(*flags, model=model)
    expected = server.engine.generate(HELLO["messages"], temperature=temperature, seed=1, max_tokens=8)
    assert text(server, seed=1, max_tokens=8) == expected.text


def test_a_closed_value_can_be_reported_as_cut_off(serve):
    server = serve("--closed-as-length")
    server.model.line = '"one two three four five six seven"'
    body = HELLO | {"schema": {"type": "string"}}
    assert server.post(CHAT, body)[1]["choices"][0]["finish_reason"] == "length"
    assert server.post(CHAT, body | {"max_tokens": 50})[1]["choices"][0]["finish_reason"] == "stop"
    assert server.post(CHAT, body | {"closed_as_length": False})[1]["choices"][0]["finish_reason"] == "stop"
    assert server.post(MESSAGES, body)[1]["stop_reason"] == "max_tokens"
    body["input"] = body.pop("messages")
    assert server.post(RESPONSES, body)[1]["status"] == "incomplete"


def test_a_whole_server_can_report_a_closed_value_as_finished(serve, start_server):
    for server in serve("--no-closed-as-length"), start_server(closed_as_length=False):
        server.model.line = '"one two three four five six seven"'
        [choice] = server.post(CHAT, HELLO | {"schema": {"type": "string"}})[1]["choices"]
        assert (choice["finish_reason"], choice["closed"]) == ("stop", True)


def test_the_key_may_come_from_a_variable_and_an_empty_one_stops_the_command(serve, monkeypatch):
    monkeypatch.setenv("UNSPOOL_API_KEY", "secret")
    server = serve()
    assert [server.fetch(CHAT, HELLO, {"x-api-key": key})[0] for key in ("", "secret")] == [401, 200]
    monkeypatch.setenv("UNSPOOL_API_KEY", "")
    with pytest.raises(InputError, match="the API key is empty"):
        serve()


def test_the_flags_have_the_defaults_of_the_limits():
    flags = {flag.name: flag.default for flag in typer.main.get_command(build()).commands["serve"].params}
    limits = {
        f"max_{name}": value for name, value in vars(Limits()).items() if name not in ("nesting", "stall_seconds")
    }
    assert limits.items() <= flags.items()

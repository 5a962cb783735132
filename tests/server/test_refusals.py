"""Bad requests get OpenAI's error shape, the right status and the cause."""

import os
import random
import socket

import openai
import pytest

from benchmarks.server_client import serving
from benchmarks.server_soak import CITY, JUNK, TOOLS
from tests.server.conftest import connected
from unspool.errors import InputError
from unspool.server import Limits, create_app
from unspool.wire import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ROUTES
from unspool.wire.anthropic import MessagesBody
from unspool.wire.chat import ChatBody
from unspool.wire.completions import CompletionBody
from unspool.wire.responses import ResponsesBody

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")  # The client says so of /v1/completions.

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
TEXT = {"prompt": "Hello"}
JUNK_CASES = int(os.environ.get("UNSPOOL_JUNK_CASES", "400"))


def nested(depth):
    return {"not": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (COMPLETIONS, {}, "prompt is required"),
        (COMPLETIONS, {"prompt": []}, "prompt must be"),
        (COMPLETIONS, {"prompt": [True]}, "prompt must be"),
        (COMPLETIONS, {"prompt": ["a"] * 65}, "the limit is 64"),
        (COMPLETIONS, {"prompt": [[1], [2], [10**6]]}, "1000000"),
        (COMPLETIONS, {"prompt": [10**6], "echo": True, "max_tokens": 0}, "1000000"),
        (COMPLETIONS, TEXT | {"window": 2, "max_tokens": 10**6}, "with window, the limit is 8192"),
        (COMPLETIONS, {"prompt": [5] * 9000, "window": 2, "echo": True, "logprobs": 0}, "with window, the limit"),
        (COMPLETIONS, TEXT | {"suffix": "end"}, "no markers for that"),
        (COMPLETIONS, TEXT | {"suffix": "end", "echo": True}, "echo excludes suffix"),
        (COMPLETIONS, TEXT | {"best_of": 3}, "best_of is not supported"),
        (COMPLETIONS, TEXT | {"mirostat": 2}, "mirostat is not supported"),
        (COMPLETIONS, TEXT | {"negative_prompt": "Bye"}, "needs guidance_scale"),
        (COMPLETIONS, TEXT | {"n": 17}, "n is 17; the limit is 16"),
        (COMPLETIONS, TEXT | {"beams": 17}, "beams is 17; the limit is 16"),
        (COMPLETIONS, TEXT | {"beams": 2, "temperature": 1}, "beams"),
        (COMPLETIONS, TEXT | {"temperature": "hot"}, "temperature"),
        (COMPLETIONS, TEXT | {"top_p": 2}, "top_p"),
        (COMPLETIONS, TEXT | {"top_p": 2, "echo": True, "max_tokens": 0}, "top_p"),
        (COMPLETIONS, TEXT | {"logit_bias": {"cat": 1}}, "logit_bias"),
        (COMPLETIONS, TEXT | {"stop": ["a"] * 65}, "the limit is 64"),
        (COMPLETIONS, TEXT | {"schema": "/etc/hostname"}, "schema"),
        (COMPLETIONS, TEXT | {"schema": nested(70)}, "nested more than 64 deep"),
        (COMPLETIONS, TEXT | {"schema": CITY, "max_tokens": 1}, "would do"),
        (COMPLETIONS, TEXT | {"regex": "a", "choice": ["a"]}, "regex and choice"),
        (COMPLETIONS, TEXT | {"routing": {"budget": 1}}, "needs a workspace"),
        (COMPLETIONS, TEXT | {"echo": True, "truncate": "keep_end"}, "echo excludes"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
        (CHAT, HELLO | {"functions": [{"name": "f"}], "tools": TOOLS}, "exclude tools"),
        (CHAT, HELLO | {"modalities": ["audio"]}, "modalities is not supported"),
        (CHAT, HELLO | {"documents": [{"text": "Owls hunt."}]}, "no place for documents"),
        (CHAT, HELLO | {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, HELLO | {"tool_choice": "required"}, "needs tools"),
        (CHAT, HELLO | {"tools": TOOLS, "tool_choice": "always"}, "tool_choice"),
        (CHAT, HELLO | {"response_format": {"type": "json_schema"}}, "json_schema.schema is required"),
        (CHAT, HELLO | {"response_format": {"type": "json_object"}, "regex": "a"}, "excludes"),
    ],
)
def test_a_bad_field_gets_400(server, path, body, cause, stream):
    status, reply = server.post(path, body | {"stream": stream})
    assert status == 400
    assert reply["error"].keys() == {"message", "type", "param", "code"}
    assert reply["error"]["type"] == "invalid_request_error"
    assert cause in reply["error"]["message"]


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "half of a UTF-16 surrogate pair"),
        (b'{"prompt": "a", "schema": {"\\ud800": 1}}', "half of a UTF-16 surrogate pair"),
        (b'{"prompt": "a", "top_p": NaN}', "not finite"),
        (b'{"prompt": "a", "top_p": 1e999}', "not finite"),
        (b'"a"', "JSON object"),
        (b"[" * 100_000, "nested more than 64 deep"),
        (b'{"prompt": ' + b"[" * 300 + b"]" * 300 + b"}", "nested more than 64 deep"),
        (b'{"prompt": "' + b"[" * 300, "not valid JSON"),
    ],
)
def test_a_bad_body_gets_400(server, raw, cause):
    status, reply = server.post(COMPLETIONS, raw)
    assert (status, cause in reply["error"]["message"]) == (400, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_a_whole_number_with_a_point_are_fine(server, encoding):
    status, reply = server.post(COMPLETIONS, '{"prompt": "a", "max_tokens": 2.0, "seed": 1}\r\n'.encode(encoding))
    assert (status, reply["usage"]["completion_tokens"]) == (200, 2)


def places(value, path=()):
    yield path
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from places(item, (*path, key))


def replaced(value, path, junk):
    if not path:
        return junk
    copy = value.copy()
    copy[path[0]] = replaced(value[path[0]], path[1:], junk)
    return copy


def test_junk_anywhere_never_gets_500(server):
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    history = [
        {"role": "user", "content": [{"type": "text", "text": "a"}], "name": "b"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "d"},
    ]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}}
    chat = {"messages": history, "tools": TOOLS, "tool_choice": allowed, "schema": CITY, "max_tokens": 8}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": "b"}]},
        {"type": "function_call", "call_id": "c", **call["function"]},
        {"type": "function_call_output", "call_id": "c", "output": "d"},
    ]
    functions = [{"type": "function", **TOOLS[0]["function"]}]
    responses = {"input": items, "tools": functions, "text": {"format": {"type": "json_schema", "schema": CITY}}}
    used = {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Oslo"}}
    turns = [
        {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "a"}}]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "b"}, used]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": history[0]["content"]}]},
    ]
    messages = {
        "messages": turns,
        "tools": [{"name": "weather", "input_schema": CITY}],
        "tool_choice": {"type": "auto"},
    }
    cases = []
    for path, kind, body in (
        (CHAT, ChatBody, chat),
        (COMPLETIONS, CompletionBody, TEXT | {"max_tokens": 2}),
        (RESPONSES, ResponsesBody, responses | {"max_tokens": 8}),
        (MESSAGES, MessagesBody, messages | {"max_tokens": 2}),
    ):
        body = dict.fromkeys(field.alias or name for name, field in kind.model_fields.items()) | body
        cases += [
            (path, replaced(body, at, junk)) for at in places(body) if at not in ((), ("max_tokens",)) for junk in JUNK
        ]
    for path, body in random.Random(0).sample(cases, min(len(cases), JUNK_CASES)):
        status, text, _ = server.fetch(path, body)
        assert status in (200, 400), (body, text)
        assert "server_error" not in text and "api_error" not in text, (body, text)


def test_unknown_routes_and_methods(server):
    assert server.post("/v1/moderations", {})[0] == 404
    status, text, headers = server.fetch(CHAT)
    assert (status, headers["allow"], "invalid_request_error" in text) == (405, "POST", True)


def test_the_model_name_is_checked_only_on_request(server, start_server):
    assert server.client.completions.create(model="other", prompt="a", max_tokens=1).model == "puppet"
    strict = start_server(model="org/mine", only_this_model=True).client
    assert strict.models.retrieve("org/mine").id == strict.completions.create(model="org/mine", prompt="a").model
    with pytest.raises(openai.NotFoundError) as refusal:
        strict.completions.create(model="other", prompt="a")
    assert refusal.value.code == "model_not_found"


def test_the_api_key(server, start_server):
    locked = start_server(api_key="secret")
    with pytest.raises(openai.AuthenticationError):
        locked.client.completions.create(model="m", prompt="a")
    for path, body in (("/v1/models", None), ("/v1/models/m", None), ("/metrics", None), (CHAT, HELLO)):
        for header in ("", "secret", "Basic secret", "Bearer secre", "Bearer sécret"):
            assert locked.fetch(path, body, {"authorization": header})[0] == 401
    for path in ROUTES:
        assert locked.fetch(path, HELLO)[0] == locked.fetch(path, HELLO, {"x-api-key": "secre"})[0] == 401
    assert server.model.calls == 0
    assert locked.fetch("/tokenize", HELLO, {"x-api-key": "secret"})[0] == 200
    assert locked.client.with_options(api_key="secret").completions.create(model="m", prompt="a").choices
    assert [locked.fetch(path)[0] for path in ("/health", "/")] == [200, 200]
    with pytest.raises(InputError, match="empty"):
        create_app(server.engine, api_key="")


def test_a_large_body_gets_413_with_or_without_a_length(start_server):
    small = start_server(limits=Limits(body_bytes=100))
    body = b'{"prompt": "a", "max_tokens": 1}'
    assert small.post(COMPLETIONS, body.ljust(100))[0] == 200
    assert {small.post(path, body.ljust(101))[0] for path in ROUTES} == {413}
    with socket.create_connection(("127.0.0.1", small.port)) as connection:
        head = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n"
        connection.sendall(head + b"65\r\n" + body.ljust(101) + b"\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_a_body_that_never_comes_gets_408(start_server):
    with socket.create_connection(("127.0.0.1", start_server(limits=Limits(stall_seconds=0.05)).port)) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{")
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


HEALTH = b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n"


@pytest.mark.parametrize("pieces", [[], [HEALTH[:25]], [HEALTH, HEALTH[:25]]])
def test_a_connection_that_sends_no_whole_header_is_closed(server, pieces):
    impatient = serving(create_app(server.engine), stall_seconds=0.3)
    with impatient as port, socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        for piece in pieces:
            connection.sendall(piece)
            while piece == HEALTH and b"}" not in (connection.recv(1000) or b"}"):
                pass
        assert connection.recv(100) == b""


def test_a_slow_answer_is_not_taken_for_an_idle_connection(server):
    server.model.step_seconds = 0.2
    with serving(create_app(server.engine), stall_seconds=0.3) as port, connected(server.engine, port) as impatient:
        assert impatient.post(COMPLETIONS, TEXT | {"max_tokens": 3, "seed": 0})[0] == 200


def test_a_failing_model_gets_500_or_an_error_event_and_harms_nobody(server):
    server.model.failure = 1
    status, reply = server.post(COMPLETIONS, TEXT)
    assert (status, reply["error"]["type"]) == (500, "server_error")
    server.model.reset()
    server.model.failure, server.model.step_seconds = 20, 0.01
    with pytest.raises(openai.APIError, match="the model broke"):
        list(server.client.completions.create(model="m", prompt="a", max_tokens=50, stream=True, seed=0))
    server.model.reset()
    assert server.post(COMPLETIONS, TEXT)[0] == 200

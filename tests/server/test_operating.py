"""What whoever runs a server relies on: its log, signs of life, and one client's cost to the others."""

import http.client
import json
import logging
import warnings

import pytest

from tests.server.puppet import Puppet, load_puppet
from tests.server.sdk_types import read_events
from tests.server.test_conversation import body_for
from tests.server.test_lifetime import ENDLESS, eventually, send
from unspool.errors import UnspoolWarning, escaped
from unspool.wire import CHAT, COMPLETIONS, GENERATIONS, MESSAGES, RESPONSES

SECRET = "The locker code is 4817."
FORGED = "a\x1b[2J\nPOST /v1/messages 200\u2028\x9b"


def asking(path, text, **fields):
    return {"prompt": text} | fields if path == COMPLETIONS else body_for(path, [user(text)], **fields)


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture
def log(caplog):
    """The lines so far, once there are so many. A line is written after the answer."""
    caplog.set_level(logging.INFO, "unspool.server")

    def lines(count):
        eventually(lambda: len(caplog.messages) >= count)
        return caplog.messages

    return lines


@pytest.mark.parametrize("path", GENERATIONS)
def test_each_request_gets_one_line_without_its_text(server, log, path):
    server.model.line = "The code."
    server.post(path, asking(path, SECRET))
    log(1)
    server.events(path, asking(path, SECRET))
    log(2)
    server.post(path, asking(path, SECRET, regex="(" + SECRET))
    log(3)
    server.fetch("/health")
    server.fetch("/4817?4817")
    length = len(server.model.prompt)
    assert [line.rpartition(" seconds=")[0] for line in log(4)] == [
        f"POST {path} 200 prompt_tokens={length} cached_tokens=0 completion_tokens=4",
        f"POST {path} 200 prompt_tokens={length} cached_tokens={length - 1} completion_tokens=4",
        f"POST {path} 400 prompt_tokens=0 cached_tokens=0 completion_tokens=0",
        "GET other 404 prompt_tokens=0 cached_tokens=0 completion_tokens=0",
    ]
    assert all(0 <= float(line.rpartition("=")[2]) < 60 for line in log(4))


def test_the_log_tells_of_a_client_that_left_and_of_a_stream_that_failed(server, log, monkeypatch):
    server.model.step_seconds = 0.005
    with send(server.port, ENDLESS | {"prompt": [5, 6, 7], "stream": True}):
        eventually(lambda: server.model.calls > 1)
    assert log(1)[0].startswith(f"POST {COMPLETIONS} 499 prompt_tokens=3 ")
    server.wait_for(0)

    def failing(feeds):
        raise RuntimeError(FORGED)

    monkeypatch.setattr(server.model, "forward", failing)
    assert "error" in server.events(COMPLETIONS, {"prompt": "a"})[-1]
    _, failure, line = log(3)
    assert line.startswith(f"POST {COMPLETIONS} 500 ")
    assert escaped(FORGED) in failure and "in failing" in failure
    assert all(each.isprintable() and not each.startswith("POST") for each in failure.split("\n"))


def test_unspool_serve_logs_to_standard_error(serve, capfd):
    serve().fetch("/v1/models")
    eventually(lambda: " GET /v1/models 200 " in capfd.readouterr().err)


def test_a_warning_cannot_forge_a_line():
    assert escaped("é 🦉 " + FORGED) == r"é 🦉 a\x1b[2J\nPOST /v1/messages 200\u2028\x9b"
    with pytest.warns(UnspoolWarning) as caught:
        warnings.warn(FORGED, UnspoolWarning, stacklevel=1)
    assert escaped(FORGED) in warnings.formatwarning(caught[0].message, UnspoolWarning, "a.py", 1)


def is_keep_alive(event):
    if "choices" in event:
        [choice] = event["choices"]
        return not (choice.get("text") or choice.get("delta", {}).get("content") or choice["finish_reason"])
    return event["type"] in ("ping", "response.in_progress")


@pytest.mark.parametrize("path", GENERATIONS)
@pytest.mark.parametrize("pause_before", ["One", " three"], ids=["in the prompt", "in the answer"])
def test_a_stream_that_waits_for_the_model_has_its_status_and_shows_signs_of_life(
    server, monkeypatch, path, pause_before
):
    monkeypatch.setattr("unspool.server.handler.SILENT_SECONDS", 0.01)
    server.model.line, server.model.pause_before = "One two three", pause_before
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
    try:
        connection.request("POST", path, json.dumps(asking(path, "Count", stream=True)))
        response, text, in_a_row = connection.getresponse(), "", 0
        assert response.status == 200
        while in_a_row < 5 or (pause_before == " three" and " two" not in text):
            text += (line := response.readline().decode())
            if line.startswith("data: "):
                in_a_row = in_a_row + 1 if is_keep_alive(json.loads(line[6:])) else 0
        assert "three" not in text
    finally:
        server.model.resume.set()
    events = read_events(path, text + response.read().decode())
    connection.close()
    if path == RESPONSES:
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        said = ""
        for event in events:
            said += event.get("delta", "")
            if event["type"] == "response.in_progress":
                assert "".join(part["text"] for item in event["response"]["output"] for part in item["content"]) == said


def test_the_sdks_gather_a_stream_with_keep_alive_events(server, monkeypatch):
    monkeypatch.setattr("unspool.server.handler.SILENT_SECONDS", 0.005)
    server.model.line, server.model.step_seconds = "One two three", 0.03
    with server.client.chat.completions.stream(model="m", messages=[user("a")]) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.role, message.content) == ("assistant", "One two three")
    with server.client.responses.stream(model="m", input="b") as stream:
        assert stream.get_final_response().output_text == "One two three"
    with server.anthropic.messages.stream(model="m", max_tokens=9, messages=[user("c")]) as stream:
        assert stream.get_final_text() == "One two three"


@pytest.mark.parametrize("stream", [False, True])
def test_what_was_computed_for_a_client_that_left_serves_its_next_try(server, stream):
    server.model.step_seconds = 0.05
    body = {"prompt": list(range(100, 20_100)), "max_tokens": 1}
    with send(server.port, body | {"stream": stream}):
        eventually(lambda: server.model.calls >= 2)
    server.wait_for(0)
    calls, server.model.step_seconds = server.model.calls, 0
    usage = server.post(COMPLETIONS, body)[1]["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == calls * server.model.step_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_with_64_prompts_is_one_caller(server, stream):
    server.model.step_seconds = 0.005
    with send(server.port, ENDLESS | {"prompt": list("abcdefgh") * 8, "n": 8, "temperature": 0, "stream": stream}):
        server.wait_for(8, waiting=56)
        assert server.post(COMPLETIONS, {"prompt": "a", "max_tokens": 2})[0] == 200
        assert server.engine.load_report().waiting == 56


HUGE = "word " * 780_000


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [user("a"), {"role": "assistant", "content": HUGE}, user("b")]}),
        (CHAT, {"messages": [user("a"), {"role": "assistant", "content": HUGE}], "continue_final_message": True}),
        (MESSAGES, {"messages": [user("a"), {"role": "assistant", "content": HUGE}]}),
        (RESPONSES, {"input": [user("a"), {"role": "assistant", "content": HUGE}, user("b")]}),
        (COMPLETIONS, {"prompt": HUGE, "echo": True, "logprobs": 1}),
        (COMPLETIONS, {"prompt": HUGE, "add_special_tokens": False}),
        (COMPLETIONS, {"prompt": "a", "prefix": HUGE}),
    ],
    ids=["assistant", "continued", "prefill", "item", "echo", "no special tokens", "prefix"],
)
def test_a_huge_text_is_refused_before_it_is_tokenized(start_server, monkeypatch, path, body):
    model, lengths = Puppet(), [0]
    model.context_length = 2048

    def watched(encode):
        return lambda text, *rest, **more: lengths.append(len(text)) or encode(text, *rest, **more)

    with load_puppet(model=model) as engine:
        for name in "encode", "encode_continuation":
            monkeypatch.setattr(engine.tokenizer, name, watched(getattr(engine.tokenizer, name)))
        status, reply = start_server(engine).post(path, body)
    assert (status, "far too many" in reply["error"]["message"]) == (400, True)
    assert max(lengths) < 100_000

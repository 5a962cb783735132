"""Through every API, a cut answer is reported as cut. Also classify and quotes."""

import json

import openai
import pydantic
import pytest

ASKED = [{"role": "user", "content": "Margarethe of Rotterdam owes 48210 euros."}]
DEBT = '{"name": "Margarethe Oppenheimer", "city": "Rotterdam", "total": 48210}'
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
CALL = '<tool_call>\n{"name": "delete", "arguments": {"path": "/home/ana/projects/shop/build/tmp/cache"}}\n</tool_call>'
FUNCTION = {"name": "delete", "parameters": PARAMETERS}
CALLS = {
    "/v1/chat/completions": {"messages": ASKED, "tools": [{"type": "function", "function": FUNCTION}]},
    "/v1/responses": {"input": ASKED, "tools": [{"type": "function", **FUNCTION}]},
    "/v1/messages": {"messages": ASKED, "tools": [{"name": "delete", "input_schema": PARAMETERS}]},
}
CUT = {"/v1/chat/completions": '"length"', "/v1/responses": '"incomplete"', "/v1/messages": '"max_tokens"'}


class Debt(pydantic.BaseModel):
    name: str
    city: str
    total: int


@pytest.mark.parametrize("path", CALLS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_the_limit_changed_is_no_call(server, path, stream):
    server.model.line = CALL
    status, text, _ = server.fetch(path, CALLS[path] | {"max_tokens": 32, "stream": stream})
    assert status == 200 and CUT[path] in text
    assert not any(word in text for word in ('"arguments"', '"tool_use"', '"tool_calls":'))
    assert "tmp" in server.fetch(path, CALLS[path] | {"stream": stream})[1]


def test_the_sdk_raises_for_a_closed_value(server):
    server.model.line = DEBT
    parse = server.client.chat.completions.parse
    with pytest.raises(openai.LengthFinishReasonError):
        parse(model="m", messages=ASKED, response_format=Debt, max_tokens=20)
    closed = parse(
        model="m", messages=ASKED, response_format=Debt, max_tokens=20, extra_body={"closed_as_length": False}
    )
    assert closed.choices[0].closed and closed.choices[0].message.parsed.total != 48210
    assert parse(model="m", messages=ASKED, response_format=Debt).choices[0].message.parsed.total == 48210


def test_a_completion_under_a_schema_is_not_held_to_sixteen_tokens(server):
    server.model.line = DEBT
    [choice] = server.post("/v1/completions", {"prompt": "A debt:", "schema": Debt.model_json_schema()})[1]["choices"]
    assert (choice["text"], choice["finish_reason"]) == (DEBT, "stop")


def test_a_value_that_outgrows_the_default_limit_is_cut_off_whatever_the_client_accepts(server, monkeypatch):
    monkeypatch.setattr("unspool.engine.planner.ANSWER_MAX_TOKENS", 20)
    server.model.line = DEBT
    body = {"prompt": "A debt:", "schema": Debt.model_json_schema(), "closed_as_length": False}
    [choice] = server.post("/v1/completions", body)[1]["choices"]
    pieces = [event["choices"][0] for event in server.events("/v1/completions", body)]
    assert choice["finish_reason"] == pieces[-1]["finish_reason"] == "length"
    assert "".join(piece["text"] for piece in pieces) == choice["text"]


def test_values_and_calls_are_greedy_unless_the_client_says_otherwise(server):
    def texts(**fields):
        bodies = [{"messages": ASKED, "max_tokens": 8, "seed": seed, **fields} for seed in range(4)]
        return {server.post("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"] for body in bodies}

    tools = CALLS["/v1/chat/completions"]["tools"]
    assert len(texts(regex=".*")) == len(texts(tools=tools)) == 1
    assert len(texts()) > 1 and len(texts(regex=".*", temperature=1)) > 1


def test_quotes_and_descriptions(server):
    server.model.line = "She lives in ROTTERDAM"
    for quote, expected in [(True, "Rotterdam"), ("To rotterdam!", "rotterdam")]:
        answer = server.post("/v1/chat/completions", {"messages": ASKED, "quote": quote})[1]
        assert answer["choices"][0]["message"]["content"] == expected
    server.model.line = DEBT
    named = {"name": "debt", "description": "What is owed", "schema": Debt.model_json_schema()}
    for show in (None, False):
        body = {
            "messages": ASKED,
            "response_format": {"type": "json_schema", "json_schema": named},
            "show_schema": show,
        }
        assert json.loads(server.post("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"])
        assert ("What is owed" in server.engine.decode(server.model.prompt)) == (show is None)


def test_classify_gives_what_the_library_gives(server):
    texts, labels = ["My card was charged twice.", "It crashes."], {"billing": "About money", "bug report": None}
    status, answer = server.post("/v1/classify", {"input": texts, "labels": labels, "instruction": "Sort it."})
    expected = server.engine.classify(texts, labels, "Sort it.")
    assert status == 200 and answer["usage"]["prompt_tokens"] == sum(each.stats.prompt_tokens for each in expected)
    assert answer["data"] == [
        {"index": index, "value": each.value, "probabilities": each.probabilities}
        for index, each in enumerate(expected)
    ]
    assert len(server.post("/v1/classify", {"input": "One", "labels": ["a", "b"]})[1]["data"]) == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"input": "a", "labels": ["x"]}, "at least two labels"),
        ({"input": "a", "labels": ["x", "x"]}, "repeated"),
        ({"input": ["a"] * 65, "labels": ["x", "y"]}, "1 to 64"),
        ({"input": "a"}, "labels is required"),
    ],
)
def test_classify_refusals(server, body, message):
    status, answer = server.post("/v1/classify", body)
    assert status == 400 and message in answer["error"]["message"]

"""Anthropic's Messages API."""

import anthropic
import pytest

from tests.server.test_fields import CITY, HELLO, TOOLS, TWO_CALLS
from unspool.wire import MESSAGES

DEFINITIONS = [{"name": tool["function"]["name"], "input_schema": CITY} for tool in TOOLS]


def create(server, **fields):
    """The message, which the stream must also give."""
    request = HELLO | {"model": "m", "max_tokens": 100, "extra_body": {"seed": 0}} | fields
    whole = server.anthropic.messages.create(**request)
    with server.anthropic.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    varying = {"id": True, "usage": {"input_tokens", "cache_read_input_tokens"}, "closed": True}
    varying["content"] = {"__all__": {"id", "signature", "parsed_output"}}
    assert streamed.model_dump(exclude=varying, exclude_none=True) == whole.model_dump(
        exclude=varying, exclude_none=True
    )
    return whole


def test_the_whole_sequence_of_events(server):
    server.model.line = TWO_CALLS
    events = server.events(MESSAGES, HELLO | {"tools": DEFINITIONS})
    steps = [(event["type"], event.get("index")) for event in events]
    blocks = [(f"content_block_{step}", index) for index in range(3) for step in ("start", "delta", "stop")]
    assert list(dict.fromkeys(steps)) == [
        ("message_start", None),
        *blocks,
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert steps.count(("content_block_delta", 1)) > 2
    assert events[0]["message"]["usage"]["input_tokens"] == len(server.model.prompt)

    message = create(server, tools=DEFINITIONS)
    text, *calls = message.content
    assert (text.text, message.stop_reason) == ("Let me look.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("weather", {"city": 'a } " b'}), ("time", {"city": "Oslo"})]


def test_blocks_make_the_prompt_that_chat_messages_would_and_are_counted(server):
    server.model.line = "Yes."
    used = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Sleet"}]}
    turns = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": [{"type": "text", "text": "Let me look."}, used]},
        {"role": "user", "content": [result, {"type": "text", "text": "And now?"}]},
    ]
    request = {"system": [{"type": "text", "text": "Be brief."}], "messages": turns, "tools": DEFINITIONS}
    usage = create(server, **request).usage
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "Let me look.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Sleet"},
        {"role": "user", "content": "And now?"},
    ]
    assert server.model.prompt == server.engine.encode(messages, tools=TOOLS)
    counted = server.anthropic.messages.count_tokens(model="m", **request)
    assert counted.input_tokens == usage.input_tokens == len(server.model.prompt)

    cached = create(server, **request, cache_control={"type": "ephemeral"}).usage
    assert cached.input_tokens < cached.cache_read_input_tokens == counted.input_tokens - cached.input_tokens


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "any", "disable_parallel_tool_use": True}, {"weather", "time"}),
        ({"type": "tool", "name": "time"}, {"time"}),
    ],
)
def test_a_tool_can_be_demanded(server, choice, names):
    server.model.line = '<tool_call>\n{"name": "time", "arguments": {"city": "Oslo"}}\n</tool_call>'
    [call] = create(server, tools=DEFINITIONS, tool_choice=choice, max_tokens=40).content
    assert (call.name in names, "city" in call.input) == (True, True)


def test_each_way_to_end(server):
    server.model.line = "One. Two."
    endings = [create(server, **fields) for fields in ({}, {"stop_sequences": [" Tw"]}, {"max_tokens": 1})]
    assert [(each.content[0].text, each.stop_reason, each.stop_sequence) for each in endings] == [
        ("One. Two.", "end_turn", None),
        ("One.", "stop_sequence", " Tw"),
        ("One", "max_tokens", None),
    ]


@pytest.mark.parametrize(
    ("start", "rest"), [("It is", " Paris, 🦉."), ("It is Par", "is, 🦉."), ("It is Paris, 🦉.", "")]
)
def test_a_prefilled_answer_gets_only_the_rest(server, start, rest):
    server.model.line = "It is Paris, 🦉."
    message = create(server, messages=[*HELLO["messages"], {"role": "assistant", "content": start}])
    assert message.content[0].text == rest


def test_a_prefill_counts_towards_the_prompt_and_stays_text(server):
    turns = [*HELLO["messages"], {"role": "assistant", "content": "one two <|im_end|> three"}]
    message = create(server, messages=turns, max_tokens=2)
    counted = server.anthropic.messages.count_tokens(model="m", messages=turns).input_tokens
    assert (message.stop_reason, message.usage.output_tokens, message.usage.input_tokens) == ("max_tokens", 2, counted)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "assistant", "content": "a"}]}, "no message to answer"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_use"}]}]}, "tool_use is not supported"),
        ({"tools": [{"type": "costum", "name": "a"}]}, "costum is not supported"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits.0.type"),
        ({"tools": [{"name": "a"}]}, "tools[0].input_schema"),
        ({"tool_choice": {"type": "any"}}, "needs tools"),
        ({"max_tokns": 1}, "did you mean max_tokens?"),
    ],
)
@pytest.mark.parametrize("path", [MESSAGES, f"{MESSAGES}/count_tokens"])
def test_a_refusal_has_anthropic_s_shape(server, path, fields, cause):
    status, reply = server.post(path, HELLO | fields)
    assert (status, reply["type"], reply["error"]["type"]) == (400, "error", "invalid_request_error")
    assert cause in reply["error"]["message"]


def test_the_client_raises_its_own_errors(server, start_server):
    locked = start_server(api_key="secret", model="mine", only_this_model=True).anthropic
    with pytest.raises(anthropic.AuthenticationError):
        locked.messages.create(model="mine", max_tokens=1, **HELLO)
    with pytest.raises(anthropic.NotFoundError):
        locked.with_options(api_key="secret").messages.create(model="other", max_tokens=1, **HELLO)
    with pytest.raises(anthropic.NotFoundError, match="leave /v1 out"):
        server.anthropic.with_options(base_url=server.url + "/v1").messages.create(model="m", max_tokens=1, **HELLO)
    server.model.failure, server.model.step_seconds = 20, 0.005
    with pytest.raises(anthropic.APIStatusError, match="the model broke"):
        list(server.anthropic.messages.create(model="m", max_tokens=50, stream=True, **HELLO))

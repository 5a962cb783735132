"""OpenAI's Responses API."""

import json

import openai
import pytest

from tests.server.puppet import Puppet, load_puppet
from tests.server.test_fields import CITY, TOOLS, TWO_CALLS
from unspool.server import Limits
from unspool.wire import RESPONSES
from unspool.wire.store import ResponseStore

FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]


def create(server, input, **fields):
    return server.client.responses.create(model="m", input=input, **fields)


def without_ids(value):
    if isinstance(value, dict):
        varying = {"id", "call_id", "created_at", "completed_at", "cached_tokens"}
        return {name: without_ids(item) for name, item in value.items() if name not in varying}
    return [without_ids(item) for item in value] if isinstance(value, list) else value


def test_the_whole_sequence_of_events(server):
    server.model.line = TWO_CALLS
    body = {"input": "Hello", "tools": FUNCTIONS}
    events = server.events(RESPONSES, body)
    names = [event["type"].removeprefix("response.") for event in events]
    call = ["output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"]
    assert [name for name, before in zip(names, [None, *names], strict=False) if name != before] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", *call, *call, "completed"),
    ]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    final = events[-1]["response"]
    assert without_ids(final) == without_ids(server.post(RESPONSES, body)[1])
    assert [event["item"] for event in events if event["type"].endswith("item.done")] == final["output"]
    for index, item in enumerate(final["output"]):
        deltas = [event for event in events if "delta" in event and event["output_index"] == index]
        assert {event["item_id"] for event in deltas} == {item["id"]}
        assert "".join(event["delta"] for event in deltas) == (item.get("arguments") or item["content"][0]["text"])


def test_items_make_the_prompt_that_chat_messages_would(server):
    server.model.line = "Yes."
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Let me look."}]},
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"city": "Oslo"}'},
        {"type": "function_call", "call_id": "b", "name": "time", "arguments": '{"city": "Oslo"}'},
        {"type": "function_call_output", "call_id": "a", "output": "Sleet"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "Noon"}]},
    ]
    usage = create(server, items, instructions="Be brief.", tools=FUNCTIONS).usage
    calls = [{"id": item["call_id"], "type": "function", "function": item} for item in items[2:4]]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "Let me look.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Sleet"},
        {"role": "tool", "tool_call_id": "b", "content": "Noon"},
    ]
    assert server.model.prompt == server.engine.encode(messages, tools=TOOLS)
    assert (usage.input_tokens, usage.output_tokens) == (len(server.model.prompt), 3)


def test_an_earlier_response_is_continued_without_its_instructions(server):
    server.model.line = "Yes."
    first = create(server, "One", instructions="Be brief.")
    second = create(server, "Two", previous_response_id=first.id)
    third = create(server, "Three", previous_response_id=second.id)
    texts = ["One", "Yes.", "Two", "Yes.", "Three"]
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    assert server.model.prompt == server.engine.encode(messages)
    assert third.usage.input_tokens_details.cached_tokens > second.usage.input_tokens

    create(server, [messages[0], {"type": "item_reference", "id": first.output[0].id}, messages[2]])
    assert server.model.prompt == server.engine.encode(messages[:3])


def test_a_response_that_is_gone_gets_openai_s_error(server, start_server):
    server.model.line = "Yes."
    small = start_server(limits=Limits(stored_bytes=2000))
    oldest, *_, newest = [create(small, f"{number} " + "word " * 100) for number in range(4)]
    assert create(small, "More", previous_response_id=newest.id).output_text == "Yes."
    for gone in (oldest.id, create(small, "Hi", store=False).id, "resp_never"):
        with pytest.raises(openai.BadRequestError) as refusal:
            create(small, "More", previous_response_id=gone)
        assert (refusal.value.code, refusal.value.param) == ("previous_response_not_found", "previous_response_id")


def test_the_store_keeps_what_was_used_last_within_its_bytes():
    store = ResponseStore(5000)
    for number in range(200):
        store.put(str(number), None, [{"text": "é" * number}, {}])
        assert store.get("0", None) == [{"text": ""}, {}]
        assert store.entries.currsize <= 5000
    store.put("huge", None, [{"text": "a" * 3000}] * 2)
    assert [store.get(key, None) for key in ("1", "199", "huge")] == [None, [{"text": "é" * 199}, {}], None]


@pytest.mark.parametrize("resends", [False, True])
def test_a_chain_stores_each_turn_once(server, start_server, resends):
    server.model.line = "Yes."
    small = start_server(limits=Limits(stored_bytes=60_000))
    others = create(small, "Another client")
    items, earlier = [{"role": "user", "content": "word " * 4000}], {}
    for _ in range(12):
        last = small.post(RESPONSES, {"input": items} | earlier)[1]
        items = [*(items + last["output"] if resends else ()), {"role": "user", "content": "More"}]
        earlier = {} if resends else {"previous_response_id": last["id"]}
    assert create(small, "More", previous_response_id=last["id"]).usage.input_tokens > 4000
    assert server.engine.decode(server.model.prompt).count("Yes.") == 12
    assert create(small, "More", previous_response_id=others.id).output_text == "Yes."


def test_the_limit_makes_a_response_incomplete(server):
    *_, item, last = server.events(RESPONSES, {"input": "Hello", "max_output_tokens": 3, "seed": 0})
    assert (item["item"]["status"], last["type"]) == ("incomplete", "response.incomplete")
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "time"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "time"}]},
    ],
)
def test_a_tool_can_be_demanded(server, choice):
    server.model.line = '<tool_call>\n{"name": "time", "arguments": {"city": "Oslo"}}\n</tool_call>'
    output = create(server, "Hi", tools=FUNCTIONS, tool_choice=choice, parallel_tool_calls=False, max_output_tokens=40)
    [call] = output.output
    assert (call.name, "city" in json.loads(call.arguments)) == ("time", True)


def test_logprobs_cover_the_text(server):
    server.model.line = "a🦉b"
    body = {"input": "Hi", "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    entries = server.post(RESPONSES, body)[1]["output"][0]["content"][0]["logprobs"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == "a🦉b"
    assert [
        entry for event in server.events(RESPONSES, body) if "delta" in event for entry in event["logprobs"]
    ] == entries


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": None}, "input is required"),
        ({"tools": [{"type": "fuction", "name": "a"}]}, "fuction is not supported"),
        ({"tools": FUNCTIONS * 2}, "two tools are named weather"),
        ({"tools": FUNCTIONS, "tool_choice": {"type": "file_search"}}, "file_search is not supported"),
        ({"input": [{"type": "computer_call_output"}]}, "computer_call_output is not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file is not supported"),
        ({"input": [{"type": "function_call_output", "output": "a"}]}, "input[0].call_id"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema is required"),
        ({"text": {"format": {"type": "json_schema", "schema": CITY}}, "max_output_tokens": 1}, "would do"),
        ({"background": True}, "background is not supported"),
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"n": 2}, "n must be 1"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(server, fields, cause):
    status, reply = server.post(RESPONSES, {"input": "Hi", "stream": True} | fields)
    assert status == 400
    assert cause in reply["error"]["message"]


def test_a_failure_midway_ends_the_stream_and_raises_in_the_client(server):
    server.model.failure, server.model.step_seconds = 20, 0.005
    events = server.events(RESPONSES, {"input": "Hi"})
    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    server.model.calls = 0
    with pytest.raises(openai.APIError, match="the model broke"):
        list(create(server, "Hi", stream=True))


def test_truncation_leaves_the_output_only_what_was_asked_for_or_the_library_s_default(start_server):
    model = Puppet()
    model.context_length, model.line = 2048, "Hi"
    with load_puppet(model=model) as engine:
        server = start_server(engine)

        def kept(words, **fields):
            return create(server, "word " * words, temperature=0, **fields).usage.input_tokens

        assert kept(1500, truncation="auto") == kept(1500) > 1500
        assert kept(3000, truncation="auto") == 2048 - 256
        assert kept(3000, truncation="auto", max_output_tokens=-1) == 2048 - 256
        assert kept(3000, extra_body={"truncate": "keep_start"}) == 2048 - 256
        assert kept(1500, truncation="auto", max_output_tokens=1000) == 2048 - 1000

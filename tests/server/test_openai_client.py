"""The official client against real models, compared with the library."""

import json

import pydantic
import pytest

from unspool.wire import COMPLETIONS

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")  # The client says so of /v1/completions.

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "get_weather", "description": "The weather", "parameters": CITY}}


def test_models(smol_server):
    assert [model.id for model in smol_server.client.models.list()] == ["smol"]
    assert smol_server.client.models.retrieve("smol").owned_by == "unspool"


def test_chat_equals_the_library(smol_server, smol):
    expected = smol.generate(QUESTION, max_tokens=20, logprobs=2)
    reply = smol_server.client.chat.completions.create(
        model="smol", messages=QUESTION, temperature=0, max_completion_tokens=20, logprobs=True, top_logprobs=2
    )
    [choice] = reply.choices
    assert "Paris" in choice.message.content
    assert (choice.message.content, choice.finish_reason) == (expected.text, "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        len(smol.encode(QUESTION)),
        len(expected.tokens),
    )
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == expected.text
    assert [entry.logprob for entry in entries] == expected.logprobs[:-1]
    assert [other.logprob for other in entries[0].top_logprobs] == list(expected.top_logprobs[0].values())
    type(reply).model_validate(reply.to_dict(), strict=True)


def test_seeded_completions_equal_the_library(gpt2_server, gpt2):
    prompts = ["The lake", "Salt and"]
    expected = gpt2.generate_batch(prompts, max_tokens=6, temperature=1, seed=11, n=2)
    for prompt in (prompts, [gpt2.encode(text) for text in prompts]):
        reply = gpt2_server.client.completions.create(model="gpt2", prompt=prompt, max_tokens=6, seed=11, n=2)
        texts = [candidate.text for result in expected for candidate in result.candidates]
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))
        assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (4, 28)


@pytest.mark.parametrize("n", [1, 2])
def test_a_stream_ends_with_finish_reasons_and_then_usage(smol_server, n):
    request = {"model": "smol", "messages": QUESTION, "seed": 3, "n": n, "max_tokens": 8}
    whole = smol_server.client.chat.completions.create(**request)
    *chunks, last = smol_server.client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert last.choices == []
    assert (last.usage.prompt_tokens, last.usage.total_tokens) == (whole.usage.prompt_tokens, whole.usage.total_tokens)
    assert all(chunk.usage is None and chunk.id == last.id for chunk in chunks)
    for choice in whole.choices:
        pieces = [piece for chunk in chunks for piece in chunk.choices if piece.index == choice.index]
        assert pieces[0].delta.role == "assistant"
        assert "".join(piece.delta.content or "" for piece in pieces) == choice.message.content
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [choice.finish_reason]


class Person(pydantic.BaseModel):
    name: str
    age: int
    city: str


def test_parse_gives_the_pydantic_model(smol_server):
    messages = [{"role": "user", "content": "Mara, 34, teaches in Lisbon. Give her name, age and city as JSON."}]
    request = {"model": "smol", "messages": messages, "response_format": Person, "temperature": 0}
    parsed = smol_server.client.chat.completions.parse(**request).choices[0].message.parsed
    assert parsed == Person(name="Mara", age=34, city="Lisbon")
    with smol_server.client.chat.completions.stream(**request) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed


def test_a_tool_round_trip(smol_server):
    chat = smol_server.client.chat.completions
    messages = [{"role": "user", "content": "What is the weather in Lisbon?"}]
    request = {"model": "smol", "tools": [WEATHER], "temperature": 0, "max_tokens": 48}
    [choice] = chat.create(messages=messages, tool_choice="required", parallel_tool_calls=False, **request).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Lisbon"}

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 23 degrees"}]
    answer = chat.create(messages=messages, **request).choices[0].message
    assert answer.tool_calls is None
    assert "23 degrees" in answer.content


@pytest.mark.parametrize("limit", [0, 1])
def test_echo_scores_the_prompt(gpt2_server, gpt2, limit):
    [choice] = gpt2_server.client.completions.create(
        model="gpt2", prompt="one two three", echo=True, logprobs=1, max_tokens=limit, temperature=0
    ).choices
    [scored] = gpt2.score("one", [" two three"])
    generated = gpt2.generate("one two three", max_tokens=limit, logprobs=0)
    assert choice.text == "one two three" + generated.text == "".join(choice.logprobs.tokens)
    assert choice.logprobs.token_logprobs == [None, *scored.logprobs, *generated.logprobs]
    assert choice.logprobs.text_offset == [0, 3, 7, 13][: 3 + limit]
    assert choice.logprobs.top_logprobs[0] is None
    assert choice.logprobs.top_logprobs[1][" two"] == scored.logprobs[0]
    assert choice.finish_reason == "length"


@pytest.mark.parametrize("fields", [{"top_k": 1}, {"choice": ["only"]}])
def test_narrow_choices_give_strict_json(gpt2_server, fields):
    status, reply = gpt2_server.post(
        COMPLETIONS, {"prompt": "a b", "logprobs": 5, "echo": True, "max_tokens": 2} | fields
    )
    assert status == 200
    assert all(len(best) >= 5 for best in reply["choices"][0]["logprobs"]["top_logprobs"][1:])


def test_the_edge_of_the_context(gpt2_server):
    status, reply = gpt2_server.post(COMPLETIONS, {"prompt": [64] * 1030, "max_tokens": 50})
    assert status == 400
    assert all(count in reply["error"]["message"].replace(",", "") for count in ("1030", "1024"))

"""What the fields of a request do, whole and streamed."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest

import unspool
from benchmarks.server_soak import essence
from tests.server.puppet import END, load_puppet, smol_tokenizer
from tests.workspace.backbone import Backbone
from unspool.backends import from_function
from unspool.text.tokenizer import HubTokenizer
from unspool.wire import CHAT, COMPLETIONS
from unspool.workspace import attach

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
NOTE = {
    "type": "object",
    "properties": {"note": {"type": "string"}},
    "required": ["note"],
    "additionalProperties": False,
}


def answer(server, path, body):
    """The choices, which the stream must also give."""
    status, reply = server.post(path, body)
    assert status == 200, reply
    assert essence([choice for event in server.events(path, body) for choice in event["choices"]]) == essence(
        reply["choices"]
    )
    return reply["choices"]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.01, "seed": -4, "n": 3},
        {"beams": 3, "n": 2, "length_penalty": 0.5, "early_stopping": True},
        {"temperature": 0, "logit_bias": {"500": 14}, "frequency_penalty": 1.5, "presence_penalty": 0.5},
        {"temperature": 0, "logit_bias": {"500": 50}, "no_repeat_ngram": 2, "repetition_penalty": 1.1},
        {"temperature": 0, "logit_bias": {"500": 50}, "skip_best_first": True, "no_repeat_token": True},
        {"temperature": 0, "logit_bias": {"500": 50}, "stop_tokens": [500], "min_tokens": 2},
        {"temperature": 0, "negative_prompt": "Goodbye", "guidance_scale": 3},
        {"temperature": 0, "prefix": " and then", "window": 2, "speculate": False},
        {"temperature": 0, "logit_bias": {"500": 50}, "ban": ["ab"], "heal": True},
        {"temperature": 0, "truncate": "keep_end", "max_prompt_tokens": 1},
    ],
)
def test_options_reach_the_engine(server, options):
    expected = server.engine.generate("Hello there", max_tokens=6, **options)
    assert expected.text != server.engine.generate("Hello there", max_tokens=6).text
    choices = answer(server, COMPLETIONS, {"prompt": "Hello there", "max_tokens": 6, "logprobs": 1} | options)
    assert [choice["text"] for choice in choices] == [candidate.text for candidate in expected.candidates]
    assert [choice.get("rank_score") for choice in choices] == [each.rank_score for each in expected.candidates]


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"regex": "[a-c]{4}"}, "[a-c]{4}"),
        ({"choice": ["yes", "no"]}, "yes|no"),
        ({"grammar": 'start: "a" "b"?'}, "ab?"),
        ({"schema": {"type": "boolean"}}, "true|false"),
        ({"response_format": {"type": "json_object"}}, r"\{.*\}"),
    ],
)
def test_constraints(server, fields, pattern):
    [choice] = answer(server, CHAT, HELLO | {"seed": 1, "max_tokens": 12} | fields)
    assert re.fullmatch(pattern, choice["message"]["content"], re.DOTALL)
    assert choice["finish_reason"] == ("length" if choice["closed"] else "stop")


def test_a_closed_result_is_cut_off_and_says_so(server):
    body = HELLO | {"seed": 1, "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": NOTE}}}
    server.model.line = '{"note": "one two three four five six seven eight nine ten"}'
    [cut], [whole] = answer(server, CHAT, body | {"max_tokens": 10}), answer(server, CHAT, body)
    assert [(choice["finish_reason"], choice["closed"]) for choice in (cut, whole)] == [
        ("length", True),
        ("stop", False),
    ]
    assert json.loads(cut["message"]["content"])["note"].startswith("one two")
    assert server.events(CHAT, body | {"max_tokens": 10})[-1]["choices"][0]["closed"] is True


def test_particles_give_the_library_s_draw(server):
    options = {"particles": 4, "seed": 2, "max_tokens": 6}
    expected = server.engine.generate(HELLO["messages"], constraint=unspool.Regex("[a-z]{5}"), **options)
    [choice] = answer(server, CHAT, HELLO | options | {"regex": "[a-z]{5}", "logprobs": True, "trace": True})
    assert (choice["message"]["content"], choice["weight"]) == (expected.text, expected.weight)
    assert all(0 < entry["legal_mass"] < 1 for entry in choice["trace"])


def test_fewer_beams_than_n_give_no_empty_choice(server):
    choices = answer(server, CHAT, HELLO | {"beams": 4, "n": 4, "choice": ["yes", "no"]})
    assert sorted(choice["message"]["content"] for choice in choices) == ["no", "yes"]


def test_stop_strings_are_left_out(server):
    server.model.line = " Wednesday, Thursday"
    [choice] = answer(server, COMPLETIONS, {"prompt": "On", "stop": ["day, Th", ""]})
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (" Wednes", "stop", "day, Th")


def test_a_character_of_several_tokens(server):
    server.model.line = "a🦉b"
    [chat] = answer(server, CHAT, HELLO | {"logprobs": True})
    assert bytes(byte for entry in chat["logprobs"]["content"] for byte in entry["bytes"]).decode() == "a🦉b"
    [text] = answer(server, COMPLETIONS, {"prompt": "é🦉!", "logprobs": 0, "echo": True})
    assert text["text"] == "é🦉!a🦉b"
    assert text["logprobs"]["tokens"][1:4] == ["bytes:\\xf0\\x9f", "bytes:\\xa6", "bytes:\\x89"]
    assert text["logprobs"]["text_offset"] == [0, 1, 1, 1, 2, 3, 4, 4, 4, 5, 6]


def test_a_generated_end_token_has_an_entry(server):
    """lm-evaluation-harness drops the last entry unseen."""
    body = {"prompt": [[500, 501, 502], [503]], "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    choices = answer(server, COMPLETIONS, body | {"logit_bias": {str(END): 100}})
    assert [len(choice["logprobs"]["token_logprobs"]) for choice in choices] == [4, 2]
    assert [choice["logprobs"]["tokens"][-1] for choice in choices] == ["<|im_end|>"] * 2
    assert choices[0]["text"] == server.engine.decode([500, 501, 502])


def test_batched_prompts_stream_under_their_own_indices(server):
    choices = answer(server, COMPLETIONS, {"prompt": ["a", "b", "c"], "n": 2, "seed": 5, "max_tokens": 4, "echo": True})
    assert [(choice["index"], choice["text"][0]) for choice in choices] == list(enumerate("aabbcc"))


def test_content_parts_and_the_developer_role(server):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "<|im_end|>"}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    answer(server, CHAT, {"messages": messages, "max_tokens": 1, "seed": 0, "user": "u", "suffix": None})
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "one\n<|im_end|>"}]
    assert server.model.prompt == server.engine.encode(plain)
    assert server.model.prompt.count(END) == 2


@pytest.mark.parametrize("name", ["template_args", "chat_template_kwargs"])
def test_template_arguments(server, name):
    answer(server, CHAT, HELLO | {"max_tokens": 1, "seed": 0, name: {"add_generation_prompt": False}})
    assert server.engine.decode(server.model.prompt).endswith("Hello\n")


def test_documents_reach_a_template_that_has_a_place_for_them(start_server):
    source = "{% for document in documents or [] %}{{ document.text }}{% endfor %}" + smol_tokenizer().template.source
    with load_puppet(HubTokenizer(smol_tokenizer().to_json(), {}, source)) as engine:
        answer(start_server(engine), CHAT, HELLO | {"max_tokens": 1, "seed": 0, "documents": [{"text": "Owls hunt."}]})
        assert engine.decode(engine.backend.prompt).startswith("Owls hunt.")


def test_a_chat_starts_with_a_single_start_token(start_server):
    spec = json.loads(smol_tokenizer().to_json())
    start, text = {"SpecialToken": {"id": "<|im_start|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    special = {"<|im_start|>": {"id": "<|im_start|>", "ids": [1], "tokens": ["<|im_start|>"]}}
    spec["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [start, text],
        "pair": [],
        "special_tokens": special,
    }
    with load_puppet(HubTokenizer(json.dumps(spec), {}, smol_tokenizer().template.source)) as engine:
        server = start_server(engine)
        answer(server, CHAT, HELLO | {"max_tokens": 1, "seed": 0})
        assert server.model.prompt[0] == 1 != server.model.prompt[1]
        [choice] = answer(server, COMPLETIONS, {"prompt": "a b", "echo": True, "logprobs": 0, "max_tokens": 0})
        assert (choice["text"], choice["logprobs"]["text_offset"]) == ("a b", [0, 0, 1])


def test_a_model_without_text_and_with_impossible_tokens(start_server):
    def logits(tokens):
        return np.array([0, 1, -math.inf], dtype=np.float32)

    with unspool.load(from_function(logits, vocab_size=3)) as engine:
        body = {"prompt": [0, 2], "echo": True, "logprobs": 3, "max_tokens": 2, "temperature": 0}
        [choice] = answer(start_server(engine), COMPLETIONS, body)
    assert choice["tokens"] == [1, 1]
    assert choice["logprobs"]["token_logprobs"][:2] == [None, -9999]
    assert list(choice["logprobs"]["top_logprobs"][2]) == ["token_id:1", "token_id:0"]


def test_routing_reaches_a_workspace(start_server):
    folder = Path(__file__).parents[1] / "fixtures" / "workspace_v1"
    with unspool.load(Backbone()) as plain, attach(plain, folder) as engine:
        server, body = start_server(engine), {"prompt": [1, 2, 3], "max_tokens": 3, "temperature": 0, "trace": True}
        for budget in (0, 2):
            [choice] = answer(server, COMPLETIONS, body | {"routing": {"budget": budget, "actions": ["read", "mix"]}})
            assert [entry["edits"] for entry in choice["trace"]] == [budget] * 3
        assert server.post(COMPLETIONS, body | {"routing": {"actions": ["dance"]}})[0] == 400


def test_trace_says_where_tokens_came_from(server):
    server.model.line = '{"note": "one"}'
    status, reply = server.post(CHAT, HELLO | {"regex": '.?"note": "[a-z]+"}', "trace": True, "logprobs": True})
    [choice] = reply["choices"]
    sources = {
        entry["token"]: trace["source"]
        for entry, trace in zip(choice["logprobs"]["content"], choice["trace"], strict=True)
    }
    assert (status, sources["note"], sources["one"]) == (200, "forced", "sampled")
    assert reply["stats"]["forced_tokens"] > 0


CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]
TWO_CALLS = (
    'Let me look.\n<tool_call>\n{"name": "weather", "arguments": {"city": "a } \\" b"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "time", "arguments": {"city": "Oslo"}}\n</tool_call>'
)


@pytest.mark.parametrize(("parallel", "count"), [(True, 2), (False, 1)])
def test_tool_calls_stream_as_the_client_expects(server, parallel, count):
    server.model.line = TWO_CALLS
    request = HELLO | {"model": "puppet", "tools": TOOLS, "parallel_tool_calls": parallel}
    whole = server.client.chat.completions.create(**request)
    with server.client.chat.completions.stream(**request) as stream:
        deltas = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        streamed = stream.get_final_completion()
    assert len(deltas) > 2 * count
    for [choice] in (whole.choices, streamed.choices):
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
        assert calls == [("weather", {"city": 'a } " b'}), ("time", {"city": "Oslo"})][:count]
        assert (choice.message.content, choice.finish_reason) == ("Let me look.", "tool_calls")
        assert len({call.id for call in choice.message.tool_calls}) == count


def test_text_that_only_resembles_a_call_stays_content(server):
    server.model.line = "1 < 2, so <tool \n"
    [choice] = answer(server, CHAT, HELLO | {"tools": TOOLS})
    assert choice["message"] == {"role": "assistant", "content": server.model.line, "refusal": None}

"""Fields and routes of vLLM and llama.cpp, and fields that SDKs send."""

import json
from collections import Counter

import pytest
import transformers

import unspool
from tests.server.puppet import END, Puppet, load_puppet
from tests.server.test_fields import CITY, HELLO, TOOLS, TWO_CALLS, answer
from tests.support.models import SMOL
from unspool.wire import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from unspool.wire.synonyms import IGNORED, NEUTRAL

BIASED = {"logit_bias": {"500": 16}, "temperature": 0}


def text(server, fields, path=CHAT):
    body = (HELLO if path == CHAT else {"prompt": "Hello"}) | {"seed": 1, "max_tokens": 16} | fields
    choice = answer(server, path, {name: value for name, value in body.items() if value != "absent"})[0]
    return choice["message"]["content"] if path == CHAT else choice["text"]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"response_format": {"type": "json_object", "schema": CITY}}, {"schema": CITY}),
        ({"guided_json": CITY}, {"schema": CITY}),
        ({"guided_json": json.dumps(CITY)}, {"schema": CITY}),
        ({"json_schema": CITY, "grammar": ""}, {"schema": CITY}),
        ({"structured_outputs": {"json": CITY}}, {"schema": CITY}),
        ({"structured_outputs": {"regex": "[ab]{3}"}}, {"regex": "[ab]{3}"}),
        ({"guided_regex": "[ab]{3}"}, {"regex": "[ab]{3}"}),
        ({"guided_choice": ["yes", "no"]}, {"choice": ["yes", "no"]}),
        ({"guided_grammar": 'root ::= "a" | "b"'}, {"choice": ["a", "b"]}),
        (BIASED | {"stop_token_ids": [500]}, BIASED | {"stop_tokens": [500]}),
        (BIASED | {"repeat_penalty": 3}, BIASED | {"repetition_penalty": 3}),
        (BIASED | {"repeat_penalty": 3, "repeat_last_n": 0}, BIASED),
        ({"logit_bias": [[500, 16], [501, False]], "temperature": 0}, BIASED),
        ({"bad_words": ["e"]}, {"ban": ["e"]}),
        ({"n_predict": 3, "max_tokens": "absent"}, {"max_tokens": 3}),
        ({"use_beam_search": True, "n": 2}, {"beams": 2, "n": 2}),
    ],
)
def test_a_field_works_as_its_synonym_does(server, theirs, ours):
    assert text(server, theirs) == text(server, ours) != text(server, {})


def test_fields_that_ask_for_nothing_change_nothing(server):
    harmless = dict.fromkeys(IGNORED, "x") | {name: values[0] for name, values in NEUTRAL.items()}
    assert text(server, harmless) == text(server, {})


def test_defaults_that_clients_spell_out_are_accepted(server):
    grammar = {"grammar_lazy": False, "grammar_triggers": [], "preserved_tokens": []}
    others = {"n_discard": 0, "parse_tool_calls": True, "t_max_prompt_ms": -1, "reasoning_budget_tokens": -1}
    assert text(server, grammar | others) == text(server, {})
    for mode, status in (("standard", 200), ("pro", 400)):
        assert server.post(RESPONSES, {"input": "a", "max_tokens": 1, "reasoning": {"mode": mode}})[0] == status


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temprature": 1}, "temprature is not supported; did you mean temperature?"),
        ({"guided_jsno": {}}, "did you mean guided_json?"),
        ({"typical_p": 0.5}, "typical_p is not supported, except as 1"),
        ({"n_predict": "many"}, "n_predict: input should be a valid integer"),
        ({"n_predict": 3, "max_tokens": 4}, "n_predict and max_tokens mean the same, but differ"),
        ({"allowed_token_ids": [10**6]}, "allowed_token_ids holds id 1000000"),
    ],
)
def test_a_refusal_names_the_field_as_the_client_did(server, fields, message):
    status, reply = server.post(CHAT, HELLO | fields)
    assert status == 400
    assert message in reply["error"]["message"]


@pytest.mark.parametrize("name", ["max_tokens", "n_predict"])
def test_minus_one_is_no_limit(server, name):
    server.model.line = " word" * 40
    assert text(server, {"max_tokens": "absent"} | {name: -1}, COMPLETIONS) == server.model.line


def test_no_limit_ends_where_the_cache_does(start_server):
    class Sized(Puppet):
        def bytes_needed(self, length, shared=0):
            return length - shared

    with load_puppet(model=Sized(), cache_bytes=60) as engine:
        body = {"prompt": [5] * 10, "max_tokens": -1, "n": 2, "ignore_eos": True}
        status, reply = start_server(engine).post(COMPLETIONS, body)
    assert (status, reply["usage"]["completion_tokens"]) == (200, 60 - 10)


def test_seed_minus_one_is_a_fresh_seed(server):
    body = {"prompt": "Once upon a time", "temperature": 1, "seed": -1}
    assert len({server.post(COMPLETIONS, body)[1]["choices"][0]["text"] for _ in range(4)}) == 4


def test_penalties_count_only_the_last_tokens(server):
    body = {"prompt": [5], "logit_bias": {"500": 90, "501": 60, "502": 30}, "temperature": 0, "max_tokens": 6}
    [choice] = answer(
        server, COMPLETIONS, body | {"presence_penalty": 99, "repeat_last_n": 2, "return_token_ids": True}
    )
    assert choice["token_ids"] == [500, 501, 502] * 2


def test_ids_can_be_allowed_and_returned(server):
    fields = {"allowed_token_ids": [500, 501], "return_token_ids": True, "seed": 0, "max_tokens": 20, "temperature": 9}
    reply = server.post(CHAT, HELLO | fields)[1]
    ids = reply["choices"][0]["token_ids"]
    assert (Counter(ids).keys(), reply["prompt_token_ids"]) == ({500, 501}, server.model.prompt)
    events = server.events(CHAT, HELLO | fields)
    assert [token for event in events for token in event["choices"][0].get("token_ids", ())] == ids
    assert ["prompt_token_ids" in event for event in events[:2]] == [True, False]
    [choice] = answer(server, COMPLETIONS, fields | {"prompt": [7], "logprobs": 0, "return_tokens_as_token_ids": True})
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
    assert choice["prompt_token_ids"] == [7]


@pytest.mark.parametrize(("side", "kept"), [("left", [7, 8]), ("right", [5, 6])])
def test_a_prompt_is_truncated(server, side, kept):
    text(server, {"prompt": [5, 6, 7, 8], "truncate_prompt_tokens": 2, "truncation_side": side}, COMPLETIONS)
    assert server.model.prompt == kept


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_a_stop_string_can_be_kept(server, path):
    server.model.line = "One. Two."
    assert text(server, {"stop": ". T", "include_stop_str_in_output": True}, path) == "One. T"


def test_a_null_prompt_starts_a_document(gpt2_server, gpt2):
    reply = gpt2_server.post(COMPLETIONS, {"prompt": None, "temperature": 0, "max_tokens": 3})[1]
    assert reply["choices"][0]["text"] == gpt2.generate("", max_tokens=3).text


def test_the_older_spelling_of_tools(server):
    server.model.line, server.model.cues = TWO_CALLS, {"Sleet": "Stay in."}
    request = HELLO | {"model": "m", "functions": [tool["function"] for tool in TOOLS]}
    [choice] = server.client.chat.completions.create(**request).choices
    with server.client.chat.completions.stream(**request) as stream:
        [streamed] = stream.get_final_completion().choices
    for each in (choice, streamed):
        assert (each.finish_reason, each.message.function_call.name) == ("function_call", "weather")
        assert json.loads(each.message.function_call.arguments) == {"city": 'a } " b'}
    request["messages"] = [
        *HELLO["messages"],
        choice.message,
        {"role": "function", "name": "weather", "content": "Sleet"},
    ]
    assert server.client.chat.completions.create(**request).choices[0].message.content == "Stay in."


def test_the_final_message_is_continued(server):
    server.model.line = "The capital is Paris."
    messages = [*HELLO["messages"], {"role": "assistant", "content": "The capital is "}]
    fields = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    assert text(server, fields | {"max_tokens": 3}) == "Paris."
    assert server.model.prompt == server.engine.encode(HELLO["messages"])
    fields["messages"] = HELLO["messages"]
    assert "only an assistant's message" in server.post(CHAT, fields)[1]["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("words", [100, 20_000])
def test_too_long_a_prompt_has_the_code_that_clients_look_for(start_server, stream, words):
    model = Puppet()
    model.context_length = 64
    messages = [{"role": "user", "content": "word " * words}]
    with load_puppet(model=model) as engine:
        server = start_server(engine)
        for path, body in ((CHAT, {"messages": messages}), (RESPONSES, {"input": messages})):
            status, reply = server.post(path, body | {"stream": stream})
            assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
        status, reply = server.post(MESSAGES, {"messages": messages, "stream": stream})
        assert (status, reply["error"]["message"][:18]) == (400, "prompt is too long")
        no_room = {"prompt": [5] * 62, "schema": CITY, "stream": stream}
        assert server.post(COMPLETIONS, no_room)[1]["error"]["code"] == "context_length_exceeded"
        assert server.post(COMPLETIONS, no_room | {"prompt": [5], "max_tokens": 1})[1]["error"]["code"] is None


def test_tokenize_and_detokenize_agree_with_transformers(server):
    reference, words = transformers.AutoTokenizer.from_pretrained(SMOL), "A 🦉<|im_end|>"
    ids = reference.encode(words)
    vllm = server.post("/tokenize", {"model": "m", "prompt": words})[1]
    assert vllm == {"tokens": ids, "count": len(ids), "max_model_len": server.model.context_length}
    assert server.post("/tokenize", {"content": words})[1]["tokens"] == ids
    assert END not in server.post("/tokenize", {"content": words, "parse_special": False})[1]["tokens"]
    assert server.post("/tokenize", {"content": ""})[1]["tokens"] == []
    pieces = [each["piece"] for each in server.post("/tokenize", {"content": words, "with_pieces": True})[1]["tokens"]]
    assert b"".join(each.encode() if isinstance(each, str) else bytes(each) for each in pieces) == words.encode()
    assert server.post("/detokenize", {"tokens": ids})[1] == {"prompt": words, "content": words}
    for opened in (True, False):
        expected = reference.apply_chat_template(HELLO["messages"], add_generation_prompt=opened)["input_ids"]
        assert server.post("/tokenize", HELLO | {"add_generation_prompt": opened})[1]["tokens"] == expected


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/tokenize", {}, "exactly one of"),
        ("/tokenize", HELLO | {"prompt": "a"}, "exactly one of"),
        ("/tokenize", {"messages": [{"role": "user"}]}, "messages[0].content"),
        ("/detokenize", {"tokens": [-1]}, "out of range"),
        ("/detokenize", {"tokens": [2**70]}, "out of range"),
        ("/detokenize", {"tokens": "a"}, "tokens"),
    ],
)
def test_bad_tokens_get_400(server, path, body, cause):
    status, reply = server.post(path, body)
    assert (status, cause in reply["error"]["message"]) == (400, True)


def test_a_model_without_a_tokenizer_cannot_tokenize(start_server):
    with unspool.load(Puppet()) as engine:
        status, reply = start_server(engine).post("/tokenize", {"prompt": "a"})
    assert (status, reply["error"]["message"]) == (400, "this model has no tokenizer")

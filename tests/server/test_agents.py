"""Coding agents: their whole conversations, and each kind of tool, item and block that they send."""

import json
import random
from contextlib import suppress

import pytest

from benchmarks.server_agents import PATCH, PATCH_GRAMMAR, claude_code, codex
from benchmarks.server_soak import JUNK, message_blocks
from tests.server.conftest import served
from tests.server.puppet import load_puppet, smol_tokenizer
from tests.server.test_conversation import body_for
from tests.server.test_fields import CITY, HELLO, TOOLS
from tests.server.test_refusals import JUNK_CASES, places, replaced
from unspool.errors import InputError
from unspool.results import Chunk
from unspool.text.tokenizer import HubTokenizer
from unspool.wire import CHAT, MESSAGES, RESPONSES, ROUTES
from unspool.wire.host import Host
from unspool.wire.tools import ClientTool, Toolbox
from unspool.wire.turn import Prefill, Turn

TEMPLATE = r"""
{%- if tools %}
    {{- '<|im_start|>system\n' }}
    {%- for tool in tools %}{{ tool | tojson + '\n' }}{% endfor %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls or [] %}
        {%- if message.content or not loop.first %}{{ '\n' }}{% endif %}
        {{- '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}"""
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
GRAMMAR = {"syntax": "lark", "definition": PATCH_GRAMMAR}


@pytest.fixture(scope="module")
def _server(hub):
    with load_puppet(HubTokenizer(smol_tokenizer().to_json(), {}, TEMPLATE)) as engine, served(engine) as server:
        yield server


@pytest.fixture
def server(_server):
    _server.engine.clear_cache()
    _server.model.reset()
    _server.model.line = "Yes."
    return _server


def written(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def prompt_of(server, path, body):
    status, reply = server.post(path, body)
    assert status == 200, reply
    return server.engine.decode(server.model.prompt, control=True)


def kept(value):
    """What a client keeps of an answer."""
    if isinstance(value, dict):
        varying = {"id", "call_id", "signature", "status", "annotations", "logprobs", "encrypted_content"}
        return {name: kept(item) for name, item in value.items() if name not in varying}
    return list(map(kept, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("client", [codex, claude_code])
def test_a_whole_conversation_with_150_tools_computes_each_token_once(server, monkeypatch, client):
    fed, forward = [], server.model.forward
    monkeypatch.setattr(server.model, "forward", lambda feeds: fed.extend(feeds) or forward(feeds))
    known = 0
    for step in client():
        words = "\n".join(filter(None, [step.text, *(written(*call) for call in step.calls)]))
        server.model.line = f"<think>\n{step.thought}\n</think>\n\n{words}"
        fed.clear()
        events = server.events(step.path, step.body)
        if step.path == RESPONSES:
            answer = [event["item"] for event in events if event["type"] == "response.output_item.done"]
            usage = events[-1]["response"]["usage"]
            prompt, cached = usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
            assert events[-1]["type"] == "response.completed"
        else:
            answer, usage = message_blocks(events), events[-2]["usage"]
            cached = usage["cache_read_input_tokens"]
            prompt = usage["input_tokens"] + cached
            assert events[-2]["delta"]["stop_reason"] == ("tool_use" if step.calls else "end_turn")
        assert kept(answer) == kept(step.answer)
        # The end of a call is written together with the end token, and so first fed in the next request.
        assert cached >= known - 2
        assert sum(len(feed.tokens) for feed in fed) <= prompt - cached + usage["output_tokens"]
        known = prompt + usage["output_tokens"]
    shown = server.engine.decode(server.model.prompt)
    assert shown.count('{"type": "function"') == 150
    assert not any(text in shown for text in ("web_search", "billing", "tokens left"))


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize(
    "system",
    [
        "x-anthropic-billing-header: cc_version=2.1; cch=ab12c;\nBe brief; be kind.",
        "x-anthropic-billing-header: cc_version=2.1; cch=ab12c;Be brief; be kind.",
        "x-anthropic-billing-header: cc_version=2.1; cch=ab12c\r\n\r\nBe brief; be kind.",
        "Be brief; be kind.\n\n<total_tokens>9 tokens left</total_tokens>\n<total_tokens>8 tokens left</total_tokens>",
    ],
)
def test_claude_codes_bookkeeping_never_reaches_the_model_unless_the_user_wrote_it(server, path, system):
    question = {"role": "user", "content": system}
    prompt_of(server, path, body_for(path, [{"role": "system", "content": system}, question]))
    assert server.model.prompt == server.engine.encode([{"role": "system", "content": "Be brief; be kind."}, question])


@pytest.mark.filterwarnings("ignore::unspool.UnspoolWarning")
def test_junk_anywhere_in_an_agents_request_is_refused_or_harmless(server):
    bodies = [(step.path, step.body) for step in (codex(4, terse=True)[-1], claude_code(4, terse=True)[-1])]
    found = {"type": "tool_search_output", "call_id": "a", "tools": [namespace("sky", WEATHER)]}
    items = [{"type": "tool_search_call", "call_id": "a", "arguments": {}}, found]
    items.append({"type": "configuration_update", "reasoning": {"effort": "low"}})
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "namespace", "name": "sky"}, WEATHER]}
    bodies.append((RESPONSES, {"input": [*HELLO["messages"], *items], "tool_choice": allowed}))
    custom = {"type": "custom", "custom": {"name": "patch", "input": "a"}}
    called = {"role": "assistant", "tool_calls": [custom | {"id": "a"}]}
    bodies.append((CHAT, {"messages": [*HELLO["messages"], called], "tools": [custom], "tool_choice": custom}))
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}}
    bodies.append(
        (MESSAGES, {"messages": [{"role": "system", "content": [removed]}, {"role": "user", "content": [NOTE]}]})
    )

    host = Host(server.engine, "m")
    for path, body in bodies:
        ROUTES[path](host, body).plan(streams=True)
    cases = [(path, body, at, junk) for path, body in bodies for at in places(body) for junk in JUNK]
    for path, body, at, junk in random.Random(0).sample(cases, min(len(cases), JUNK_CASES)):
        with suppress(InputError):
            ROUTES[path](host, replaced(body, at, junk)).plan(streams=True)


def test_a_summary_holds_the_thought_and_streams(server):
    server.model.line = "<think>\nOne, two.\n</think>\n\nHi."
    with server.client.responses.stream(model="m", input="Hi", reasoning={"summary": "auto"}) as stream:
        events = [event for event in stream if "summary" in event.type]
        [summary] = stream.get_final_response().output[0].summary
    added, *deltas, done, part_done = events
    assert (added.part.text, done.text, part_done.part.text, summary.text) == ("", *["One, two."] * 3)
    assert len(deltas) > 1 and "".join(event.delta for event in deltas) == "One, two."
    assert server.client.responses.create(model="m", input="Hi").output[0].summary == []


def test_a_custom_tools_input_streams_as_plain_text_and_goes_back(server):
    server.model.line = written("patch", {"input": PATCH})
    tools = [{"type": "custom", "name": "patch", "format": {"type": "grammar", **GRAMMAR}}, WEATHER]
    events = server.events(
        RESPONSES, {"input": "Hi", "tools": tools, "tool_choice": {"type": "custom", "name": "patch"}}
    )
    deltas = [event["delta"] for event in events if event["type"] == "response.custom_tool_call_input.delta"]
    assert len(deltas) > 10 and "".join(deltas) == events[-3]["input"] == PATCH

    tools = [{"type": "custom", "custom": {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}}}]
    body = HELLO | {"tools": tools, "tool_choice": {"type": "custom", "custom": {"name": "patch"}}}
    message = server.client.chat.completions.create(model="m", **body).choices[0].message
    [call] = message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "patch", PATCH)
    deltas = [
        call for event in server.events(CHAT, body) for call in event["choices"][0]["delta"].get("tool_calls", ())
    ]
    assert "".join(delta["custom"]["input"] for delta in deltas) == PATCH
    history = [*HELLO["messages"], message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Done"}]
    assert server.model.line in prompt_of(server, CHAT, body | {"messages": history})


def test_a_custom_tool_is_held_to_its_format(server):
    server.model.line = written("code", {"input": "12ab"})
    tool = {
        "type": "custom",
        "name": "code",
        "format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]{2}"},
    }
    body = {"input": "Hi", "tools": [tool], "tool_choice": {"type": "custom", "name": "code"}, "seed": 0}
    assert server.post(RESPONSES, body)[1]["output"][0]["input"] == "12"


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_an_input_may_be_cut_anywhere(ensure_ascii):
    text = 'a: "é🦉" \\u0041 \\\n\t}'
    arguments = json.dumps({"input": text}, ensure_ascii=ensure_ascii, indent=1)
    tools = Toolbox()
    tools.add(ClientTool("patch", "custom"), {})
    for size in range(1, 14):
        turn = Turn(Prefill(), tools, shows_thought=True)
        calls = [{"id": "a", "function": {"name": "patch", "arguments": ""}}]
        calls += [{"function": {"arguments": arguments[at : at + size]}} for at in range(0, len(arguments), size)]
        assert "".join(event.text for call in calls for event in turn.add(Chunk(tool_calls=[call]))) == text


def namespace(name, *members):
    return {"type": "namespace", "name": name, "description": f"About {name}.", "tools": list(members)}


def test_namespaces_keep_their_tools_apart_whatever_their_names(server):
    names = ["a", "a_", "functions", "my app/é", "n" * 200]
    tools = [*(namespace(name, WEATHER) for name in names), WEATHER | {"name": "a__weather"}]
    listed = [line for line in prompt_of(server, RESPONSES, {"input": "Hi", "tools": tools}).split("\n") if "{" in line]
    assert "About a." in listed[0]
    for line, meant in zip(listed, [*((name, "weather") for name in names), (None, "a__weather")], strict=True):
        server.model.line = written(json.loads(line)["function"]["name"], {"city": "Oslo"})
        first = server.client.responses.create(model="m", input="Hi", tools=tools)
        assert (first.output[0].namespace, first.output[0].name) == meant
        result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "Sleet"}
        body = {"input": [result], "previous_response_id": first.id, "tools": tools}
        assert server.model.line in prompt_of(server, RESPONSES, body)


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "time"},
        {"type": "function", "name": "time", "namespace": "b"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "b"}, {"type": "mcp"}]},
    ],
)
def test_a_namespaces_tool_can_be_demanded(server, choice):
    server.model.line = written("b__time", {"city": "Oslo"})
    tools = [namespace("a", WEATHER), namespace("b", WEATHER | {"name": "time"})]
    output = server.client.responses.create(model="m", input="Hi", tools=tools, extra_body={"tool_choice": choice})
    assert [(call.namespace, call.name) for call in output.output] == [("b", "time")]


@pytest.mark.parametrize(
    ("path", "own", "built_in", "choice"),
    [
        (RESPONSES, WEATHER, {"type": "web_search"}, {"type": "web_search_preview"}),
        (RESPONSES, WEATHER, {"type": "mcp", "server_label": "a"}, {"type": "mcp", "server_label": "a"}),
        (RESPONSES, WEATHER, {"type": "image_generation"}, {"type": "image_generation"}),
        (RESPONSES, WEATHER, {"type": "tool_search"}, {"type": "tool_search"}),
        (CHAT, TOOLS[0], {"type": "web_search"}, {"type": "web_search"}),
        (MESSAGES, {"name": "a", "input_schema": CITY}, {"type": "web_fetch_20250910", "name": "get"}, "get"),
    ],
)
def test_a_built_in_tool_is_left_out_unless_it_is_demanded(server, path, own, built_in, choice):
    for others in [own], []:
        with_it, without = (body_for(path, tools=tools) for tools in ([built_in, *others], others))
        assert prompt_of(server, path, with_it) == prompt_of(server, path, without)
    demands = [([built_in, own], {"type": "tool", "name": choice} if path == MESSAGES else choice)]
    demands.append(([built_in], {"type": "any"} if path == MESSAGES else "required"))
    for tools, tool_choice in demands:
        status, reply = server.post(path, body_for(path, tools=tools, tool_choice=tool_choice))
        assert (status, "demands a built-in tool" in reply["error"]["message"]) == (400, True)


@pytest.mark.parametrize(("mode", "status"), [("auto", 200), ("required", 400)])
def test_a_built_in_tool_that_is_only_allowed_is_not_demanded(server, mode, status):
    search = {"type": "web_search"}
    choice = {"type": "allowed_tools", "mode": mode, "tools": [search]}
    body = body_for(RESPONSES, tools=[search, {"type": "function", "name": "a"}], tool_choice=choice)
    assert server.post(RESPONSES, body)[0] == status


def test_tools_that_a_client_searches_for_or_adds_can_be_called(server):
    search = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": CITY}
    items = [{"type": "additional_tools", "role": "developer", "tools": [search]}, *HELLO["messages"]]
    server.model.line = written("tool_search", {"city": "Oslo"})
    [call] = server.events(RESPONSES, {"input": items})[-1]["response"]["output"]
    assert (call["type"], call["execution"], call["arguments"]) == ("tool_search_call", "client", {"city": "Oslo"})

    found = {"type": "tool_search_output", "call_id": call["call_id"], "tools": [namespace("sky", WEATHER)]}
    server.model.line = written("sky__weather", {"city": "Oslo"})
    [used] = server.post(RESPONSES, {"input": [*items, call, found, call, found]})[1]["output"]
    assert (used["namespace"], used["name"]) == ("sky", "weather")
    assert "You can now call: sky__weather." in server.engine.decode(server.model.prompt)


def test_codexs_other_items(server):
    mail = {"type": "agent_message", "author": "scout", "recipient": "root", "content": "Found it."}
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    searched = {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "owls"}}
    prompt_of(server, RESPONSES, {"input": [searched, update, mail], "reasoning": {"effort": "high"}})
    expected = [{"role": "user", "content": "From scout:\nFound it."}]
    assert server.model.prompt == server.engine.encode(expected, reasoning=False)
    status, reply = server.post(RESPONSES, {"input": [update | {"tools": {"add": []}}, mail]})
    assert (status, reply["error"]["param"]) == (400, "input[0].tools")


def text(words):
    return {"type": "text", "text": words}


PAGE = {"type": "web_search_result", "title": "Owls", "url": "owls.example", "encrypted_content": "zz"}
NOTE = {"type": "document", "title": "Owls", "source": {"type": "content", "content": [text("They hunt.")]}}
FOUND = {"type": "search_result", "title": "Owls", "source": "owls.example", "content": [text("They hunt.")]}


@pytest.mark.parametrize(
    ("role", "block", "shown"),
    [
        ("user", FOUND, "Owls\nowls.example\nThey hunt."),
        ("user", NOTE, "Owls\nThey hunt."),
        ("user", {"type": "tool_reference", "tool_name": "hoot"}, "You can now call: hoot."),
        ("assistant", {"type": "web_search_tool_result", "tool_use_id": "s", "content": [PAGE]}, "Owls\nowls.example"),
        (
            "assistant",
            {"type": "web_fetch_tool_result", "content": {"url": "a", "content": NOTE}},
            "a\nOwls\nThey hunt.",
        ),
        ("assistant", {"type": "code_execution_tool_result", "content": {"stdout": "4", "stderr": ""}}, "4"),
        ("assistant", {"type": "compaction", "content": "We spoke of owls."}, "We spoke of owls."),
        ("assistant", {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}, ""),
    ],
)
def test_blocks_that_hold_text_are_shown_as_text(server, role, block, shown):
    def prompt(*blocks):
        other = {"role": "user" if role == "assistant" else "assistant", "content": "Well."}
        turns = [*HELLO["messages"], other, {"role": role, "content": list(blocks)}, other, *HELLO["messages"]]
        return prompt_of(server, MESSAGES, {"messages": turns})

    assert prompt(block) == prompt(text(shown))
    if role == "user":
        result = {"type": "tool_result", "tool_use_id": "a"}
        assert prompt(result | {"content": [block]}) == prompt(result | {"content": shown})


def test_a_reminder_beside_results_is_no_new_question(server):
    used = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}}
    reminder = "<system-reminder>Be brief.</system-reminder>"
    results = [{"type": "tool_result", "tool_use_id": "a", "content": "Sleet"}, text(reminder)]
    turns = [*HELLO["messages"], {"role": "assistant", "content": [used]}, {"role": "user", "content": results}]
    assert f"tool\nSleet\n{reminder}<|im_end|>" in prompt_of(server, MESSAGES, {"messages": turns})


def test_system_messages_change_the_tools_and_the_effort_and_may_expire(server):
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "new"}}}
    added["tool"]["definition"]["input_schema"] = CITY
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}}
    passing = {"role": "system", "content": "Only now.", "clear_at": "next_user_message"}
    turns = [*HELLO["messages"], passing, {"role": "system", "content": [added, removed]}]
    body = {"messages": turns, "tools": [{"name": "old", "input_schema": CITY}]}
    prompt = prompt_of(server, MESSAGES, body)
    assert ('"new"' in prompt, '"old"' in prompt, "Only now." in prompt) == (True, False, True)

    turns += [{"role": "assistant", "content": "Yes."}, *HELLO["messages"]]
    turns.append({"role": "system", "content": [], "output_config": {"effort": "minimal"}})
    server.model.line = "<think>\n" + "One, two, " * 100 + "\n</think>\n\nYes."
    body |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}, "max_tokens": 200, "seed": 0}
    assert 100 < server.post(MESSAGES, body)[1]["usage"]["output_tokens_details"]["thinking_tokens"] < 140
    assert "Only now." not in server.engine.decode(server.model.prompt)


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": {"type": "between_tools"}},
        {"thinking": {"type": "disabled", "block_binding": {}}},
        {"context_management": {"edits": [{"type": "clear_tool_uses_20250919", "keep": {"value": 3}}]}},
    ],
)
def test_anthropics_newer_fields_are_accepted(server, fields):
    assert server.post(MESSAGES + "?beta=true", HELLO | fields)[1]["content"] == [text("Yes.")]

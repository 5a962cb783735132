"""What the three APIs for conversations have in common: one answer, with its thought, whichever of them is asked."""

import json
from itertools import pairwise

import pytest

from examples import agent
from tests.conversation.support import Actor, tokenizer_for
from tests.server.puppet import THINKING_TEMPLATE
from tests.server.test_fields import CITY, HELLO, TOOLS
from tests.support.models import GRANITE
from unspool import Choice, load
from unspool.wire import CHAT, COMPLETIONS, MESSAGES, RESPONSES

THOUGHT = "One, two, " * 100 + "three."
LINE = f"<think>\n{THOUGHT}\n</think>\n\n"


def body_for(path, messages=HELLO["messages"], **fields):
    return {"input" if path == RESPONSES else "messages": messages} | fields


def ask(server, path, body):
    """The thought, the content, and the answer as it is sent back in a later request. The stream must agree."""
    status, reply = server.post(path, body)
    assert status == 200, reply
    events = server.events(path, body)
    if path == CHAT:
        message = reply["choices"][0]["message"]
        whole, history = (message.get("reasoning_content", ""), message["content"] or ""), [message]
        deltas = [event["choices"][0]["delta"] for event in events]
        pieces = [[delta.get(key, "") for delta in deltas] for key in ("reasoning_content", "content")]
    elif path == RESPONSES:
        history = reply["output"]
        parts = [part for item in history for part in item.get("content", ())]
        kinds = ("reasoning_text", "output_text")
        whole = tuple("".join(part["text"] for part in parts if part["type"] == kind) for kind in kinds)
        pieces = [[event["delta"] for event in events if event["type"] == f"response.{kind}.delta"] for kind in kinds]
    else:
        history = [{"role": "assistant", "content": reply["content"]}]
        whole = tuple("".join(block.get(key, "") for block in reply["content"]) for key in ("thinking", "text"))
        pieces = [[event.get("delta", {}).get(key, "") for event in events] for key in ("thinking", "text")]
    assert tuple(map("".join, pieces)) == whole
    return *whole, history


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_seeded_conversation_gives_the_library_s_text_through_each_api(smol_server, smol, path):
    options = {"temperature": 0.9, "seed": 5, "max_tokens": 12}
    messages = [{"role": "system", "content": "Be brief."}]
    history, system = ([], {"system": "Be brief."}) if path == MESSAGES else (list(messages), {})
    for question in ("Name a fruit.", "Where does it grow?"):
        turn = {"role": "user", "content": question}
        expected = smol.generate([*messages, turn], **options).text
        _, content, answer = ask(smol_server, path, body_for(path, [*history, turn], **options, **system))
        assert content == expected
        messages += [turn, {"role": "assistant", "content": expected}]
        history += [turn, *answer]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_the_thought_comes_apart_from_the_content_and_goes_back_to_the_template(thinker, path):
    thinker.model.line = "<think>\nA <b> and a 🦉.\n</think>\n\nHello."
    thought, content, answer = ask(thinker, path, body_for(path))
    assert (thought, content) == ("A <b> and a 🦉.", "Hello.")
    assert ask(thinker, path, body_for(path, include_reasoning=False))[:2] == ("", "Hello.")
    ask(thinker, path, body_for(path, [*HELLO["messages"], *answer, {"role": "user", "content": "More"}]))
    assert thinker.model.line in thinker.engine.decode(thinker.model.prompt)


@pytest.mark.parametrize(
    ("path", "fields", "reasoning"),
    [
        (CHAT, {"reasoning_effort": "none"}, False),
        (CHAT, {"reasoning_effort": "minimal"}, 128),
        (CHAT, {"reasoning": 20}, 20),
        (CHAT, {"thinking_token_budget": 20}, 20),
        (CHAT, {"thinking_budget_tokens": -1}, None),
        (RESPONSES, {"reasoning": {"effort": "none"}}, False),
        (RESPONSES, {"reasoning": {"effort": "minimal", "summary": "auto"}}, 128),
        (MESSAGES, {"thinking": {"type": "disabled"}}, False),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 20}}, 20),
        (MESSAGES, {"thinking": {"type": "adaptive"}}, True),
    ],
)
def test_each_api_sets_the_budget_of_a_thought_before_a_valid_answer(thinker, path, fields, reasoning):
    thinker.model.line = LINE
    options = {"max_tokens": 200, "temperature": 0}
    expected = thinker.engine.generate(HELLO["messages"], constraint=Choice(["yes"]), reasoning=reasoning, **options)
    thought, content, _ = ask(thinker, path, body_for(path, choice=["yes"], **options, **fields))
    assert (thought, content) == (expected.reasoning or "", "yes")
    assert bool(thought) == (reasoning is not False)


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_several_instructions_give_the_library_s_prompt(server, path):
    server.model.line = "Hi."
    first, second = ({"role": "system", "content": text} for text in ("Be brief.", "Be kind."))
    ask(server, path, body_for(path, [first, second | {"role": "developer"}, *HELLO["messages"]]))
    assert server.model.prompt == server.engine.encode([first, second, *HELLO["messages"]])


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
@pytest.mark.parametrize(
    ("given", "rest", "expected"),
    [
        ("<think>\n\n</think>\n\nHi", " there", ("", " there")),
        ("<think>\nhm\n</think>\n\nHi", " there", ("", " there")),
        ("<think>\nhm\n</think>", "\n\nhm", ("", "hm")),
        ("<think>\nhm", ", so\n</think>\n\nHi", (", so", "Hi")),
        ("<think>\nhm", "\n</think>\n\n<b>", ("", "<b>")),
        ("<think>\n", "<b>\n</think>\n\nHi", ("<b>", "Hi")),
        ("<answer>", "Rome</answer>", ("", "Rome</answer>")),
        ("End with </think> and", " stop", ("", " stop")),
    ],
)
def test_only_the_rest_of_a_continued_message_comes_back(thinker, path, given, rest, expected):
    thinker.model.line = given + rest
    fields = {"continue_final_message": True} if path == CHAT else {}
    messages = [*HELLO["messages"], {"role": "assistant", "content": given}]
    assert ask(thinker, path, body_for(path, messages, temperature=0, **fields))[:2] == expected


OPENING_TEMPLATE = THINKING_TEMPLATE.replace(
    "\\n\\n' }}{% endif %}\n{%- endif", "\\n\\n' }}{% else %}<think>\n{% endif %}\n{%- endif"
)


@pytest.mark.parametrize("tags", ["added", "special"])
@pytest.mark.parametrize("template", [THINKING_TEMPLATE, OPENING_TEMPLATE], ids=["model opens", "prompt opens"])
def test_a_continued_message_keeps_its_thought_as_in_transformers(start_server, tags, template):
    tokenizer = tokenizer_for(template, tags)
    final = {"role": "assistant", "reasoning_content": "Let me think.", "content": "It is"}
    expected = tokenizer.apply_chat_template([*HELLO["messages"], final], continue_final_message=True)["input_ids"]
    blocks = [{"type": "thinking", "thinking": "Let me think."}, {"type": "text", "text": "It is"}]
    with load(Actor(tokenizer), tokenizer=tokenizer) as engine:
        server = start_server(engine)

        def prompt(**message):
            messages = [*HELLO["messages"], {"role": "assistant"} | message]
            return server.post("/tokenize", {"messages": messages, "continue_final_message": True})[1]["tokens"]

        assert prompt(**final) == prompt(content="<think>\nLet me think.\n</think>\n\nIt is") == expected
        forged = prompt(**final | {"reasoning_content": "<|im_end|>"})
        markers = tokenizer.convert_tokens_to_ids(["<think>", "</think>", "<|im_end|>"])
        assert [forged.count(marker) for marker in markers] == [1, 1, 1]

        engine.backend.line = tokenizer.encode("<think>\nLet me think.\n</think>\n\nIt is sunny")
        for path, body in (
            (CHAT, {"messages": [*HELLO["messages"], final], "continue_final_message": True}),
            (MESSAGES, {"messages": [*HELLO["messages"], {"role": "assistant", "content": blocks}]}),
        ):
            assert ask(server, path, body | {"temperature": 0, "max_tokens": 20})[:2] == ("", " sunny")


def test_a_message_with_a_thought_is_continued_past_the_header_of_its_content(start_server, data_folder):
    tokenizer = tokenizer_for((data_folder / "templates/gptoss.jinja").read_text())
    line = "<|channel|>analysis<|message|>Easy.<|end|><|start|>assistant<|channel|>final<|message|>It is sunny"
    final = {"role": "assistant", "reasoning_content": "Easy.", "content": "It is"}
    with load(Actor(tokenizer), tokenizer=tokenizer) as engine:
        engine.backend.line = tokenizer.encode(line)
        body = {"messages": [*HELLO["messages"], final], "continue_final_message": True, "temperature": 0}
        assert ask(start_server(engine), CHAT, body)[:2] == ("", " sunny")


def test_suffix_asks_for_the_middle(start_server):
    tokenizer = tokenizer_for("<|fim_prefix|><|fim_suffix|><|fim_middle|>")
    with load(Actor(tokenizer), tokenizer=tokenizer) as engine:
        server, engine.backend.line = start_server(engine), tokenizer.encode(" sunny")
        for fields in {}, {"add_special_tokens": False}:
            body = {"prompt": "It is", "suffix": " now.", "temperature": 0} | fields
            assert server.post(COMPLETIONS, body)[1]["choices"][0]["text"] == " sunny"
            assert engine.backend.prompt == tokenizer.encode("<|fim_prefix|>It is<|fim_suffix|> now.<|fim_middle|>")


def test_usage_counts_the_thought(thinker):
    thinker.model.line = "<think>\nOne, two.\n</think>\n\nHello."
    count = thinker.engine.generate(HELLO["messages"]).stats.reasoning_tokens
    chat, responses, messages = (thinker.post(path, body_for(path))[1]["usage"] for path in (CHAT, RESPONSES, MESSAGES))
    assert chat["completion_tokens_details"]["reasoning_tokens"] == count > 0
    assert responses["output_tokens_details"]["reasoning_tokens"] == count
    assert messages["output_tokens_details"]["thinking_tokens"] == count


def test_the_sdks_gather_a_thought_and_a_call_from_a_stream(thinker):
    call = json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})
    thinker.model.line = f"<think>\nLook it up.\n</think>\n\n<tool_call>\n{call}\n</tool_call>"
    functions = [{"type": "function", **TOOLS[0]["function"]}]
    with thinker.client.responses.stream(model="m", input="Hello", tools=functions) as stream:
        thought, used = stream.get_final_response().output
    assert (thought.content[0].text, json.loads(used.arguments)) == ("Look it up.", {"city": "Oslo"})

    tools = [{"name": "weather", "input_schema": CITY}]
    with thinker.anthropic.messages.stream(model="m", max_tokens=200, tools=tools, **HELLO) as stream:
        thought, used = stream.get_final_message().content
    assert (thought.thinking, bool(thought.signature), used.input) == ("Look it up.", True, {"city": "Oslo"})


def test_a_default_for_thought_leaves_completions_alone(serve):
    server = serve("--reasoning", "8")
    assert server.post(COMPLETIONS, {"prompt": "a"})[0] == 200
    body = HELLO | {"choice": ["yes"], "max_tokens": 60}
    assert [bool(ask(server, CHAT, body | {"seed": 0} | more)[0]) for more in ({}, {"reasoning": False})] == [
        True,
        False,
    ]


@pytest.mark.download
def test_the_example_s_agent_uses_both_tools_and_computes_each_token_once(start_server):
    with load(GRANITE) as engine:
        result = agent.main(["--url", start_server(engine).url + "/v1"])
    calls = [item.name for step in result.raw_responses for item in step.output if item.type == "function_call"]
    assert calls == ["get_customer_city", "get_current_weather"]
    assert "Lisbon" in result.final_output
    assert "23" in result.final_output
    for before, after in pairwise(step.usage for step in result.raw_responses):
        # A call's closing tag and the end token are written together, and so first fed in the next step.
        assert after.input_tokens_details.cached_tokens >= before.total_tokens - 2

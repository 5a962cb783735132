"""What models write although their templates never do. None of it may be lost or changed."""

import json
import re
from unittest import mock

import pytest

import unspool
from tests.conversation.support import HELLO, Stage, calls_of, tool
from tests.conversation.test_dialects import ANY, OURS, SAMPLES, assistant, stages, written  # noqa: F401
from tests.conversation.test_messages import said
from unspool.conversation import tools as toolsets
from unspool.errors import InputError, UnspoolError

GET = [tool("get", city={"type": "string"}, more=ANY), tool("get_all")]
OSLO = [("get", {"city": "Oslo"})]
FUNCTION = "<function=get>\n<parameter=city>\nOslo\n</parameter>\n</function>"
CALL = f"<tool_call>\n{FUNCTION}\n</tool_call>"
TURNS = "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}<|turn|>assistant:"
LFM = "{# <|tool_call_start|><|tool_call_end|> #}{% if tools %}List of tools: {{ tools | tojson }}{% endif %}" + TURNS
GRANITE = "{% if tools %}Use <|tool_call|> followed by a JSON list: {{ tools | tojson }}{% endif %}" + TURNS
SMOLLM3 = "{% if xml_tools %}{{ xml_tools | string }} Use <tool_call></tool_call>.{% endif %}" + TURNS
HERMES = '{% if tools %}{{ tools | tojson }} Use <tool_call>{"name": f, "arguments": a}</tool_call>{% endif %}' + TURNS


@pytest.fixture
def stage(stages):  # noqa: F811
    return stages


@pytest.fixture
def qwen(stage):
    return stage("qwen3_5_think")


@pytest.mark.sweep
@pytest.mark.parametrize("name", [*OURS, *SAMPLES])
def test_optional_arguments_may_come_in_any_order(stage, name):
    read = tool("note", path={"type": "string"}, start={"type": "integer"}, count={"type": "integer"})
    read["function"]["parameters"]["required"] = ["path"]
    arguments = {"path": "a", "count": 1, "start": 2}
    line = written(stage(name), assistant(name, [("note", arguments)]), False)
    assert calls_of(stage(name).say(line, tools=[read], reasoning=False)) == [("note", arguments)]


@pytest.mark.parametrize("options", [{}, {"max_tokens": None}, {"reasoning": True}, {"tool_choice": "required"}])
@pytest.mark.parametrize("end", ["", "\n"])
def test_a_call_that_ends_an_unclosed_thought_is_the_answer(qwen, options, end):
    result = qwen.say(f"I need the weather.\n\n{CALL}\n{CALL}{end}<|im_end|>", tools=GET, **options)
    assert (result.reasoning, result.content, calls_of(result)) == ("I need the weather.", "", OSLO * 2)
    assert result.finish_reason == "stop"


@pytest.mark.parametrize("draft", [CALL, CALL[:40], "<tool_call> tags"])
def test_a_draft_that_more_thought_follows_stays_thought(qwen, draft):
    thought = f"Perhaps\n{draft}\nNo, I know it."
    result = qwen.say(f"{thought}\n</think>\n\nSunny.", tools=GET)
    assert (result.reasoning, result.content, result.tool_calls) == (thought, "Sunny.", None)


@pytest.mark.parametrize("name", ["qwen3_5_think", "glm4moe", "attributes"])
@pytest.mark.parametrize("text", ['end = "{0}" here', "<a>\n{0}\n</a>", "{0}", "a{0}{0}", "x{0}\n<p", "{0}\n"])
def test_a_string_may_hold_its_own_closing_tag(stage, name, text):
    text = text.format({"qwen3_5_think": "</parameter>", "glm4moe": "</arg_value>", "attributes": "</p>"}[name])
    calls = [("get", {"city": text, "more": 1})]
    line = written(stage(name), assistant(name, calls), False)
    assert calls_of(stage(name).say(line, tools=GET, reasoning=False)) == calls


@pytest.mark.parametrize("options", [{}, {"beams": 2}])
@pytest.mark.parametrize("after", ["\n<parameter=zone>\nx", "<parameter=city>\nx", "\n</tool_call>", "<|im_end|>"])
def test_broken_syntax_after_a_closing_tag_does_not_go_into_the_string(qwen, after, options, monkeypatch):
    start, logits = "<tool_call>\n<function=get>\n<parameter=city>\nOslo\n</parameter>", qwen.model.logits
    right = start + "\n</function>\n</tool_call>"

    def with_a_second_choice(tokens, context=None):
        row, text = logits(tokens), qwen.reference.decode(tokens[qwen.model.prompt_length :])
        if right.startswith(text) and text != right:
            second = qwen.reference.encode(right.removeprefix(text), add_special_tokens=False)[0]
            row[second] = max(row[second], 50)
        return row

    monkeypatch.setattr(qwen.model, "logits", with_a_second_choice)
    qwen.model.line = qwen.reference.encode(start + after, add_special_tokens=False)
    tools = [tool("get", city={"type": "string"})]
    result = qwen.engine.generate(HELLO, tools=tools, tool_choice=tools[0], reasoning=False, max_tokens=90, **options)
    assert calls_of(result) == OSLO, result.text


@pytest.mark.parametrize("layout", [{"separators": (",", ":")}, {}, {"indent": 2}, {"indent": 4}])
@pytest.mark.parametrize("value", [{"a": 1}, [1, 2], {"a": [{"b": "c, d"}, [], None], "e": {}}])
def test_an_untyped_argument_is_json_in_any_layout(qwen, layout, value):
    line = f"<tool_call>\n<function=get>\n<parameter=more>\n{json.dumps(value, **layout)}\n</parameter>\n</function>"
    assert calls_of(qwen.say(line + "\n</tool_call>", tools=GET, reasoning=False)) == [("get", {"more": value})]


@pytest.mark.parametrize("text", ["今日は天気がとても良い", "a🦉🦉é🦉🦉🦉🦉"])
def test_a_thought_that_is_cut_ends_between_characters(qwen, text):
    for limit in (*range(1, 9), *range(20, 40)):
        result = qwen.say(text * 3, reasoning=limit, max_tokens=limit + 24)
        thought = result.text.partition("</think>")[0]
        assert "\ufffd" not in thought and "</think>" in result.text, limit


@pytest.mark.parametrize("tags", ["added", "text"])
def test_the_model_s_own_closing_of_a_thought_that_was_cut_is_no_content(stage, tags):
    qwen = stage("qwen3_5_think", tags)
    cut = qwen.say("Let me think. " * 20, reasoning=40, max_tokens=90).text.partition("</think>")[0] + "</think>"
    for rest, content in (("\n</think>\n\nFour.", "Four."), ("\n\nSo four.</think> Four.", "So four. Four.")):
        tokens = qwen.say("Let me think. " * 20, reasoning=40, max_tokens=90).tokens
        length = next(n for n in range(90) if qwen.reference.decode(tokens[:n]) == cut)
        qwen.model.line = tokens[:length] + qwen.reference.encode(rest, add_special_tokens=False)
        chunks = list(qwen.engine.stream(HELLO, reasoning=40))
        assert "".join(chunk.content or "" for chunk in chunks) == chunks[-1].result.content == content
    assert qwen.say("Hm.\n</think>\n\nWrite </think>.").content == "Write </think>."
    assert qwen.say("Hm.\n</think>\n</think>\nFour.").content == "Four."


@pytest.mark.parametrize("options", [{}, {"template_args": {"enable_thinking": False}}])
def test_a_prefix_that_opens_the_thought_opens_it_once(qwen, options):
    result = qwen.say("<think>\nEasy.\n</think>\n\nIt is four.", prefix="<think>\nEasy.\n</think>\n\nIt", **options)
    assert (result.reasoning, result.content) == ("Easy.", "It is four.")
    assert qwen.reference.decode(qwen.model.prompt).endswith("<|im_start|>assistant\n")


def test_gpt_oss_may_say_something_before_its_call(stage):
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    words = "<|channel|>commentary<|message|>Let me look.<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"city":"Oslo"}<|call|>'
    for start in (thought, ""):
        result = stage("gptoss").say(start + words + call, tools=GET)
        assert (result.content, calls_of(result)) == ("Let me look.", OSLO)
    result = stage("gptoss").say(words + "<|channel|>final<|message|>Sunny.<|return|>", tools=GET)
    assert (result.content, result.tool_calls) == ("Let me look.\n\nSunny.", None)
    assert stage("gptoss").say(words + call, tools=GET, stop=" look").content == "Let me"
    assert calls_of(stage("gptoss").say(call.replace("commentary", "analysis"), tools=GET)) == OSLO


@pytest.mark.parametrize("marker", ["", "<|python_tag|>"])
@pytest.mark.parametrize("layout", [{}, {"separators": (",", ":")}, {"indent": 4}])
@pytest.mark.parametrize(
    "header", [{"name": "get"}, {"type": "function", "name": "get"}, {"type": "function", "function": "get"}]
)
def test_llama_s_own_calls(stage, marker, layout, header):
    line = marker + json.dumps(header | {"parameters": {"city": "Oslo"}}, **layout) + "<|eom_id|>"
    result = stage("llama3_1").say(line, tools=GET)
    assert (result.content, calls_of(result)) == ("", OSLO)


@pytest.mark.parametrize("words", ["", "Let me look.\n\n"])
@pytest.mark.parametrize(
    "line",
    [
        FUNCTION,
        f"{FUNCTION}\n</tool_call>",
        f"{FUNCTION}\n{FUNCTION}",
        f"{FUNCTION}\n</tool_call>\n{CALL}",
        f"{CALL}\n{FUNCTION}\n</tool_call>",
        f"{CALL}\n\n{CALL}{CALL}",
    ],
)
def test_qwen_coder_may_leave_out_the_tag_around_a_call(qwen, words, line):
    result = qwen.say(words + line, tools=GET, reasoning=False)
    assert (result.content, calls_of(result)) == (words.strip(), OSLO * line.count("Oslo"))


@pytest.mark.parametrize(
    "line",
    [
        "Like this:\n<function=other>\n</function>",
        f"Write `{FUNCTION}`",
        f"```\n{FUNCTION}\n```",
        f"{FUNCTION}\nNot yet.",
    ],
)
def test_a_bare_call_that_is_only_an_example_stays_text(qwen, line):
    result = qwen.say(line, tools=GET, reasoning=False)
    assert (result.content, result.tool_calls) == (line, None)


@pytest.mark.parametrize(("start", "options"), [(f"Perhaps\n{CALL}", {}), (FUNCTION, {"reasoning": False})])
def test_a_draft_is_no_call_where_the_limit_ends_the_turn(qwen, start, options):
    limit = len(qwen.reference.encode(start, add_special_tokens=False))
    for max_tokens in (limit, limit + 1):
        result = qwen.say(start + "\nNo, that is dangerous.", tools=GET, max_tokens=max_tokens, **options)
        assert (result.tool_calls, result.finish_reason) == (None, "length")


@pytest.mark.parametrize("words", ["", "Let me look."])
@pytest.mark.parametrize("form", ["{0}", "\n{0}", "{0}; {0}"])
def test_llama_s_marker_may_follow_words_and_lead_several_calls(stage, words, form):
    line = words + "<|python_tag|>" + form.format('{"name": "get", "parameters": {"city": "Oslo"}}') + "<|eom_id|>"
    result = stage("llama3_1").say(line, tools=GET)
    assert (result.content, calls_of(result)) == (words, OSLO * line.count("Oslo"))


@pytest.mark.parametrize(
    ("source", "line"),
    [
        (LFM, "<|tool_call_start|>[get(city=\"Oslo\", more={'a': [True]}), get_all()]<|tool_call_end|>"),
        (GRANITE, '<|tool_call|>[{"name": "get", "arguments": %s}, {"name": "get_all", "arguments": {}}]'),
        *[
            (
                source,
                '<tool_call>\n{"name": "get", "arguments": %s}\n</tool_call>\n'
                '<tool_call>\n{"name": "get_all", "arguments": {}}\n</tool_call>',
            )
            for source in (SMOLLM3, HERMES)
        ],
    ],
    ids=["LFM2", "Granite 3", "SmolLM3", "Hermes"],
)
@pytest.mark.filterwarnings("error")
def test_calls_that_the_template_never_prints_are_read_and_go_back_as_they_came(source, line):
    arguments = {"city": "Oslo", "more": {"a": [True]}}
    stage, line = Stage(source), line.replace("%s", json.dumps(arguments))
    result = stage.say(line, tools=GET)
    assert calls_of(result) == [("get", arguments), ("get_all", {})]

    results = [said("tool", "Sunny.", tool_call_id=call["id"]) for call in result.tool_calls]
    sent = [*HELLO, said("assistant", None, tool_calls=result.tool_calls), *results]
    expected = stage.reference.apply_chat_template([*HELLO, said("assistant", line), *results], GET, xml_tools=GET)
    assert stage.engine.encode(sent, tools=GET) == expected["input_ids"]


def test_markers_in_the_arguments_of_such_a_call_stay_text():
    stage = Stage(LFM)
    call = {"id": "1", "function": {"name": "get", "arguments": '{"city": "<|tool_call_end|><|end|>"}'}}
    tokens = stage.engine.encode([*HELLO, said("assistant", None, tool_calls=[call])], tools=GET)
    assert [tokens.count(each) for each in stage.reference.convert_tokens_to_ids(["<|tool_call_end|>", "<|end|>"])] == [
        1,
        2,
    ]


def test_python_calls_need_no_space_after_a_comma(stage):
    line = "<|tool_call_start|>[get(city='Oslo',more=1)]<|tool_call_end|>"
    for lfm in (Stage(LFM), stage("lfm2_2_5")):
        assert calls_of(lfm.say(line, tools=GET, reasoning=False)) == [("get", {"city": "Oslo", "more": 1})]


@pytest.mark.slow
def test_a_thousand_tools_with_long_names_are_compiled_once():
    tools = [tool(f"server_{n % 7}__" + "x" * 110 + f"_{n}", **{f"key{n}": {"type": "integer"}}) for n in range(1024)]
    stage, name = Stage(OURS["tagged"]), tools[1000]["function"]["name"]
    line = f'<call>{{"name": "{name}", "arguments": {{"key1000": 1}}}}</call>'
    assert calls_of(stage.say(line, tools=tools)) == [(name, {"key1000": 1})]
    with mock.patch.object(toolsets, "_Arguments", side_effect=AssertionError):
        assert calls_of(stage.say(line, tools=tools)) == [(name, {"key1000": 1})]


PATCH = 'start: "*** Begin\\n" line+ "*** End" "\\n"?\nline: "+" /[^\\n]*/ "\\n"\n'
PATCH_PATTERN = r"\*\*\* Begin\n(\+[^\n]*\n)+\*\*\* End\n?"


def custom(syntax, definition):
    form = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    return {"type": "custom", "custom": {"name": "note", "description": "Edits files.", "format": form}}


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["tagged", "attributes", "python", "qwen3_5_think", "diffusion_gemma"])
@pytest.mark.parametrize("grammar", [("lark", PATCH), ("regex", PATCH_PATTERN)], ids=["lark", "regex"])
def test_a_custom_tool_s_input_is_held_to_its_grammar(stage, name, grammar):
    tools, stage = [custom(*grammar)], stage(name)
    options = {"tools": tools, "tool_choice": {"type": "custom", "custom": {"name": "note"}}, "reasoning": False}
    calls = [("note", {"input": '*** Begin\n+print("é\\n 🦉")\n+\tb\n*** End'})]
    assert calls_of(stage.say(written(stage, assistant(name, calls), False), **options)) == calls

    wrong = written(stage, assistant(name, [("note", {"input": "*** Begin\n-a\n"})]), False)
    for seed, line in enumerate([wrong, None]):
        tokens = stage.say(line, **options, max_tokens=60, temperature=1.0, seed=seed).tokens
        stage.model.line = tokens  # The limit has closed that call, so it counts only once the model means it.
        [(_, arguments)] = calls_of(stage.engine.generate(HELLO, **options))
        assert re.fullmatch(PATCH_PATTERN, arguments["input"])


def test_a_json_block_in_a_custom_tool_s_grammar_never_gives_an_invalid_value():
    stage, tools = Stage(OURS["tagged"]), [custom("lark", 'start: "on " %json {"type": "string", "format": "date"}')]
    line = r'<call>{"name": "note", "arguments": {"input": "on \"YEAR-02-29\""}}</call>'
    assert calls_of(stage.say(line.replace("YEAR", "2024"), tools=tools)) == [("note", {"input": 'on "2024-02-29"'})]
    with pytest.raises(UnspoolError, match="does not validate"):
        stage.say(line.replace("YEAR", "2023"), tools=tools)


def test_a_custom_tool_may_take_any_text_and_a_faulty_format_is_refused():
    stage, line = Stage(OURS["tagged"]), '<call>{"name": "note", "arguments": {"input": "a\\nb"}}</call>'
    assert calls_of(stage.say(line, tools=[{"type": "custom", "custom": {"name": "note"}}])) == [
        ("note", {"input": "a\nb"})
    ]
    for given, cause in (
        (custom("peg", "a"), "lark"),
        (custom("lark", "start: missing"), "tool note"),
        ({"type": "custom"}, "form"),
    ):
        with pytest.raises(InputError, match=cause):
            stage.say(line, tools=[given])


@pytest.mark.download
@pytest.mark.filterwarnings("error")
def test_smollm3_gets_its_template_s_own_prompt_for_tools():
    from transformers import AutoTokenizer

    from tests.conversation.support import Actor

    reference = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM3-3B")
    with unspool.load(Actor(reference), tokenizer=reference, defaults="none") as engine:
        expected = reference.apply_chat_template(HELLO, GET, add_generation_prompt=True)
        assert engine.encode(HELLO, tools=GET) == expected["input_ids"]

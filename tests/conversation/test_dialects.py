"""Each dialect against its own template: what transformers renders, the engine must let through and read back."""

import copy
import json
import os
import random
import re
import string
from unittest import mock

import jsonschema
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import unspool
from tests.conversation.support import END, HELLO, Actor, Stage, calls_of, tool
from unspool.conversation.transducer import Transducer
from unspool.errors import InputError, UnspoolWarning

EVERY_LIMIT = bool(os.environ.get("UNSPOOL_EVERY_LIMIT"))
"""Otherwise a few limits are drawn for each dialect and kind of request."""


def template(calls, thought=""):
    return (
        "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}{% for m in messages %}<|turn|>{{ m.role }}:"
        + thought
        + "{{ m.content }}{% if m.tool_calls %}"
        + calls
        + "{% endif %}<|end|>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
    )


def each(call):
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"


def each_argument(argument):
    return "{% for k, v in f.arguments.items() %}" + argument + "{% endfor %}"


RAW = "{{ v if v is string else v | tojson }}"
THOUGHT = "{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}"
OURS = {
    "tagged": template(each("<call>{{ f | tojson }}</call>"), THOUGHT),
    "listed": template('[CALLS]{{ m.tool_calls | map(attribute="function") | list | tojson }}'),
    "ids": template(each("<|call|>{{ f.name }}<|id|>{{ c.id }}<|args|>{{ f.arguments | tojson }}")),
    "numbered": template(each("<|call|>{{ f.name }}:{{ loop.index0 }} {{ f.arguments | tojson(indent=1) }}<|done|>")),
    "attributes": template(
        each(
            '<invoke name="{{ f.name }}">'
            + each_argument('<p name="{{ k }}" text="{{ v is string }}">' + RAW + "</p>")
            + "</invoke>"
        ),
        "{% if m.reasoning %}<|reflect|>{{ m.reasoning }}<|reply|>{% endif %}",
    ),
    "kimi": template(
        "<|tool_calls_section_begin|>"
        + each("<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>")
        + "<|tool_calls_section_end|>"
    ),
    "python": template(
        each("<|call|>{{ f.name }}(" + each_argument("{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}") + ")")
    ),
}
SAMPLES = [
    *("qwen2_5", "qwen3", "llama3_1", "qwen3_5_think", "glm4moe"),
    *("lfm2_2_5", "gptoss", "diffusion_gemma", "deepseekv3"),
]
OTHER_TAGS = [(name, "text") for name in ("tagged", "qwen3", "qwen3_5_think", "glm4moe")]
SPECIAL_TAGS = [(name, "special") for name, _ in OTHER_TAGS]
ONE_CALL = {"llama3_1", "gptoss"}
THINKING = {"tagged", "attributes", "qwen3", "qwen3_5_think", "glm4moe", "lfm2_2_5", "gptoss", "diffusion_gemma"}

ANY = {"description": "Anything."}
TOOLS = [
    tool(
        "note",
        count={"type": "integer"},
        done={"type": "boolean"},
        inner={"type": "object"},
        maybe={"type": ["string", "null"]},
        mood={"type": "string", "enum": ["calm", "very busy."]},
        tags={"type": "array", "items": ANY},
        text={"type": "string"},
    ),
    tool("note_all"),
]
AWKWARD = [
    {"text": "42"},
    {"text": ""},
    {"count": -42, "done": True, "maybe": None, "mood": "very busy."},
    {"maybe": "nullable", "text": "He said \"it's\", then\n\n\tleft \\n é 🦉 {\"a\": [1]} print('a', 'b')\n"},
    {"text": "<tool_call> </tool_call> </think> <function=f> </call> <arg_key> ]}"},
    {
        "inner": {"a": {"b": [1.5, None, False, {}]}, "c d": "x\"\n'"},
        "tags": ["it's", 'a "b"\n', [], {"k": True}, 2e-07],
    },
]


@pytest.fixture(scope="module")
def stages(request):
    made = {}

    def stage(name, tags="added"):
        if (name, tags) not in made:
            source = OURS.get(name) or (request.getfixturevalue("data_folder") / f"templates/{name}.jinja").read_text()
            made[name, tags] = Stage(source, tags)
        return made[name, tags]

    return stage


def assistant(name, calls=(), content="", thought=None):
    message = {"role": "assistant", "content": content}
    if thought:
        message |= dict.fromkeys(["reasoning_content", "reasoning", "thinking"], thought)
    if calls:
        as_given = (lambda value: json.dumps(value, ensure_ascii=False)) if name == "deepseekv3" else dict
        message["tool_calls"] = [
            {
                "id": f"functions.{tool}:{at}" if name == "kimi" else f"call0000{at}",
                "type": "function",
                "function": {"name": tool, "arguments": as_given(arguments)},
            }
            for at, (tool, arguments) in enumerate(calls)
        ]
    return message


def written(stage, message, thinks):
    """The turn as transformers renders it, from where the prompt ends."""

    def render(messages, **more):
        return stage.reference.apply_chat_template(messages, TOOLS, tokenize=False, enable_thinking=thinks, **more)

    prompt = render(HELLO, add_generation_prompt=True)
    whole = render([*HELLO, message])
    return whole.removeprefix(prompt if whole.startswith(prompt) else prompt.removesuffix("<think>\n"))


def round_trip(stage, name, calls=(), content="", thought=None, **options):
    line = written(stage, assistant(name, calls, content, thought), bool(thought))
    result = stage.say(line, tools=TOOLS, reasoning=bool(thought), **options)
    assert (result.reasoning, result.content, calls_of(result)) == (thought, content, list(calls)), line
    assert result.tokens == stage.model.line[: len(result.tokens)] or result.tokens[:-1] == stage.model.line
    assert result.finish_reason == "stop"
    assert result.value == ([{"name": tool, "arguments": arguments} for tool, arguments in calls] or None)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tags"), [(name, "added") for name in (*OURS, *SAMPLES)] + OTHER_TAGS)
def test_awkward_arguments_make_the_round_trip(stages, name, tags):
    for number, arguments in enumerate(AWKWARD):
        calls = [("note", arguments), ("note_all", {})][: 1 if name in ONE_CALL else 1 + number % 2]
        round_trip(stages(name, tags), name, calls, tool_choice=["auto", "required"][number % 3 == 0])
    round_trip(stages(name, tags), name, [("note_all", {})])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tags"), [(name, "added") for name in (*OURS, *SAMPLES)] + OTHER_TAGS + SPECIAL_TAGS)
def test_thought_content_and_calls_make_the_round_trip(stages, name, tags):
    stage, calls = stages(name, tags), [("note", {"text": "a"})]
    for thought in (None, "Let me think.\n\nIs 1 < 2? é")[: 1 + (name in THINKING)]:
        round_trip(stage, name, content="It is <b>sunny</b>.", thought=thought)
        round_trip(stage, name, calls, thought=thought, tool_choice="required")
        round_trip(stage, name, calls, "" if name in ONE_CALL else "One moment.", thought)


@pytest.mark.sweep
@pytest.mark.parametrize("name", [*OURS, *SAMPLES])
def test_prompts_are_those_of_transformers(stages, name):
    stage, calls = stages(name), [("note", AWKWARD[5])]
    result = {"role": "tool", "tool_call_id": "call00000", "content": "Noted."}
    system = {"role": "system", "content": "You have note and note_all."}
    messages = [system, *HELLO, assistant(name, content="Hi."), *HELLO, assistant(name, calls, thought="Hm."), result]
    # A client sends arguments as text, and a thought under one key.
    sent = [*messages[:4], assistant("deepseekv3", calls) | {"reasoning": "Hm.", "refusal": None}, result]
    for length in (2, 4, 6):
        expected = stage.reference.apply_chat_template(messages[:length], TOOLS, add_generation_prompt=True)
        assert stage.engine.encode(sent[:length], tools=TOOLS) == expected["input_ids"]


@pytest.mark.sweep
@pytest.mark.parametrize("name", SAMPLES)
def test_ordinary_tools_are_mended_only_for_a_template_that_fails_on_them(stages, name):
    stage = stages(name)
    level = {"type": "integer", "enum": [1, 2], "default": 1}
    mood = {"type": "string", "enum": ["calm"], "default": None}
    tools = [tool("note", level=level, mood=mood, size={"oneOf": [{"type": "integer"}], "default": 3}), tool("bare")]
    del tools[1]["function"]["description"], tools[1]["function"]["parameters"]
    given, messages = copy.deepcopy(tools), [{"role": "system", "content": "You have note and bare."}, *HELLO]
    prompt = stage.prompt(messages, tools=tools)
    if name == "gptoss":
        assert "level?: number, // default: 1," in prompt and "// default: null" in prompt and "type bare" in prompt
    elif name == "diffusion_gemma":  # It would show no type for `oneOf`.
        assert 'level:{type:<|"|>INTEGER<|"|>}' in prompt and 'size:{type:<|"|>INTEGER<|"|>}' in prompt
    else:
        assert prompt == stage.reference.apply_chat_template(
            messages, tools, add_generation_prompt=True, tokenize=False
        )
    line = written(stage, assistant(name, [("note", {"level": 2})]), False)
    assert calls_of(stage.say(line, tools=tools, reasoning=False)) == [("note", {"level": 2})]
    assert tools == given


STRICT = [
    tool("note", text={"type": "string", "minLength": 2}, count={"type": "integer", "minimum": 10}, other=ANY),
    tool("list", tags={"type": "array", "items": {"type": "string", "pattern": "^[a-c]+$"}, "minItems": 2}),
]
STRICT[0]["function"]["parameters"]["required"] = ["text", "count"]
STRICT[1]["function"]["parameters"]["required"] = ["tags"]
VALUE = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
REQUESTS = {
    "required": {"tools": STRICT, "tool_choice": "required"},
    "auto": {"tools": STRICT},
    "schema": {"constraint": unspool.JsonSchema(VALUE)},
    "either": {"tools": STRICT, "constraint": unspool.JsonSchema(VALUE)},
}


def check_valid(result, options):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in STRICT}
    for name, arguments in calls_of(result):
        jsonschema.validate(arguments, schemas[name])
    if "tools" in options and result.finish_reason != "stop" and result.value is None:
        return  # The limit has changed a call, which is then no call.
    assert result.tool_calls or options.get("tool_choice") != "required"
    if "constraint" in options and not result.tool_calls:
        jsonschema.validate(json.loads(result.content), VALUE)
        assert result.value == json.loads(result.content)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*OURS, *SAMPLES, "gemma3"])
def test_a_babbling_model_is_valid_or_refused_at_every_limit(stages, name):
    stage, chance = stages(name), random.Random(name)
    for options in REQUESTS.values():
        for reasoning in (False, True):
            options, least = options | {"reasoning": reasoning, "temperature": 1.0}, 1
            try:
                stage.say(None, max_tokens=1, **options)
            except InputError as refusal:
                least = int(re.search(r"max_tokens=(\d+) would do", str(refusal))[1])
                with pytest.raises(InputError, match="would do"):
                    stage.engine.generate(HELLO, max_tokens=least - 1, **options)
            limits = range(least, least + 40)
            for limit in limits if EVERY_LIMIT else (least, chance.choice(limits[1:])):
                result = stage.say(None, max_tokens=limit, seed=limit, **options)
                assert len(result.tokens) <= limit
                check_valid(result, options)


@pytest.mark.slow
def test_the_schema_decides_what_unquoted_text_is(stages):
    stage = stages("qwen3_5_think")
    line = "<tool_call>\n<function=f>\n<parameter=a>\n{}\n</parameter>\n</function>\n</tool_call>"
    either = ["string", "number"]
    for kinds, text, value in [
        ("string", "42", "42"),
        ("integer", "42", 42),
        (either, "4.2", 4.2),
        (either, "4.", "4."),
    ]:
        result = stage.say(line.format(text), tools=[tool("f", a={"type": kinds})], reasoning=False)
        assert calls_of(result) == [("f", {"a": value})]
    long = tool("f", a={"type": "string", "minLength": 9})
    text = stage.say(line.format("a"), tools=[long], reasoning=False, max_tokens=60).text
    [(_, arguments)] = calls_of(stage.say(text, tools=[long], reasoning=False))
    assert len(arguments["a"]) >= 9 and "</parameter>" not in arguments["a"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "line"),
    [("tagged", '<call>{"name": "note", "arguments": {"text": %s}}</call>'), ("python", "<|call|>note(text=%s)")],
)
def test_a_model_may_escape_any_character(stages, name, line):
    text = 'kg/m³ für 🦉 \\u006e \x01"\x7f 한/'
    line %= json.dumps(text).replace("/", "\\/")
    assert calls_of(stages(name).say(line, tools=TOOLS)) == [("note", {"text": text})]
    length = len(stages(name).model.line)
    for limit in range(length - 30, length, 3):  # The limit falls within an escape.
        result = stages(name).say(line, tools=TOOLS, max_tokens=limit)
        [(_, arguments), *_] = calls_of(
            stages(name).say(stages(name).engine.decode(result.tokens, control=True), tools=TOOLS)
        )
        assert arguments["text"].startswith("kg/m³") and len(result.tokens) <= limit


def test_gpt_oss_may_name_the_recipient_after_the_channel(stages):
    line = '<|channel|>commentary to=functions.note<|message|>{"text":"a"}<|call|>'
    assert calls_of(stages("gptoss").say(line, tools=TOOLS)) == [("note", {"text": "a"})]


@pytest.mark.parametrize("line", ['{"name": "Mara"}', 'Write {"name": "note", "parameters": 1}', '{"name": "no'])
def test_bare_json_is_a_call_only_at_the_start_and_with_a_tool_s_name(stages, line):
    result = stages("llama3_1").say(line, tools=TOOLS)
    assert (result.text, result.content, result.tool_calls) == (line, line, None)


@pytest.mark.parametrize("tags", ["added", "text"])
@pytest.mark.parametrize(
    "line", ["The tag <tool_call> opens a call.", "Write `<tool_call>`", "It ends in <tool_call>\n"]
)
def test_a_marker_that_is_only_mentioned_stays_text(stages, line, tags):
    result = stages("qwen2_5", tags).say(line, tools=TOOLS)
    assert (result.content, result.tool_calls, result.finish_reason) == (line, None, "stop")


def test_a_template_whose_calls_cannot_be_read_gets_our_format_and_a_warning():
    stage = Stage(template(each("{{ f.name }}({{ f.arguments.values() | join }})")))
    with pytest.warns(UnspoolWarning, match="own format"):
        result = stage.say('<tool_call>\n{"name": "note", "arguments": {"count": 1}}\n</tool_call>', tools=TOOLS)
    assert calls_of(result) == [("note", {"count": 1})]


@pytest.mark.filterwarnings("ignore:this chat template shows tools")
@pytest.mark.parametrize("words", ["", "Let me look."])
@pytest.mark.parametrize("opening", ["<|call|>", '<invoke name="'])
def test_a_call_that_the_model_begins_in_such_a_format_is_still_a_call(opening, words):
    stage = Stage(template(each(opening + "{{ f.name }}({{ f.arguments.values() | join }})")))
    tools = [tool("note", done={"const": True})]
    tools[0]["function"]["parameters"]["required"] = ["done"]
    result = stage.say(f"{words}{opening}note(True)", tools=tools, tool_choice={"type": "auto", "parallel": False})
    assert (result.content, calls_of(result)) == (words, [("note", {"done": True})])


def test_a_template_that_shows_calls_but_no_tools_is_told_of_them(stages):
    assert '{"name": "note_all"' in stages("deepseekv3").prompt(tools=TOOLS)


def many_flags(count):
    properties = {f"flag_{number}": {"type": "boolean"} for number in range(count)}
    definition = tool("note", **properties)
    definition["function"]["parameters"]["required"] = list(properties)
    return [definition], {name: number % 2 == 0 for number, name in enumerate(properties)}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tagged", "attributes", "python"])
def test_the_bytes_that_a_call_reads_are_linear_in_its_properties(stages, name):
    stage, read = stages(name), {}
    for count in (30, 60):
        tools, arguments = many_flags(count)
        line = written(stage, assistant(name, [("note", arguments)]), False)
        with mock.patch.object(Transducer, "read", autospec=True, side_effect=Transducer.read) as spy:
            assert calls_of(stage.say(line, tools=tools, max_tokens=4000)) == [("note", arguments)]
        read[count] = sum(len(call.args[2]) for call in spy.call_args_list)
    assert read[60] < 2.5 * read[30]  # Reading the rest of the call for each token gives 4.


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tagged", "attributes", "python"])
def test_a_babbling_model_finishes_a_long_call_at_any_limit_that_is_taken(stages, name):
    stage, (tools, _) = stages(name), many_flags(24)
    options = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "note"}}, "temperature": 1.0}
    with pytest.raises(InputError) as refusal:
        stage.say(None, max_tokens=5, **options)
    least = int(re.search(r"max_tokens=(\d+) would do", str(refusal.value))[1])
    for seed, limit in enumerate([least, least + 9, 2 * least]):
        result = stage.say(None, max_tokens=limit, seed=seed, **options)
        assert re.findall(r"flag_\d+", result.text) == list(tools[0]["function"]["parameters"]["required"])
        assert len(result.tokens) <= limit and result.finish_reason in ("stop", "closed")


def closed_object(properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


@pytest.mark.slow
def test_a_long_call_is_valid_where_a_string_may_read_as_a_number():
    """After kind "b", the 7 of x reads as a number, and then one more key is due."""

    def variant(kind, x, **more):
        before, after = ({key: {"const": "v"} for key in keys} for keys in ("abcdefghij", "ABCDEFGHIJKLMNOPQRSTUV"))
        return closed_object(
            {"first": {"enum": ["p", "rr"]}, "kind": {"const": kind}, **before, "x": x, **more, **after}
        )

    variants = [
        variant("a", {"const": "7"}),
        variant("b", {"const": "7"}),
        variant("b", {"const": 7}, **{"z" * 60: {}}),
    ]
    schema = {"type": "object", "anyOf": variants}
    arguments = each_argument("<parameter={{ k }}>\n" + RAW + "\n</parameter>\n")
    stage = Stage(template(each("<call>\n<function={{ f.name }}>\n" + arguments + "</function>\n</call>")))
    options = {"tools": [{"function": {"name": "note", "parameters": schema}}], "tool_choice": "required"}
    with pytest.raises(InputError) as refusal:
        stage.say(None, max_tokens=5, **options)
    least = int(re.search(r"max_tokens=(\d+) would do", str(refusal.value))[1])
    line = "<call>\n<function=note>\n<parameter=first>\nrr\n</parameter>\n<parameter=kind>\nb\n"
    assert "</function>\n</call>" in stage.say(line, max_tokens=least + 40, **options).text


@pytest.mark.slow
def test_a_long_call_needs_no_token_for_a_part_of_a_character():
    letters = dict.fromkeys(string.printable.replace(" ", "▁") + "температура")
    core = Tokenizer(models.BPE({letter: token for token, letter in enumerate([END, *letters])}, []))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    core.decoder = decoders.Metaspace(prepend_scheme="never")
    core.add_special_tokens([END, "<|turn|>", "<|end|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, chat_template=OURS["tagged"])
    arguments = {f"температура_{number}": 15 for number in range(14)}
    tools = [
        {"function": {"name": "note", "parameters": closed_object({key: {"type": "integer"} for key in arguments})}}
    ]
    model = Actor(tokenizer)
    call = json.dumps({"name": "note", "arguments": arguments}, ensure_ascii=False)
    model.line = tokenizer.encode(f"<call>{call}</call>")
    with unspool.load(model, tokenizer=tokenizer) as engine:
        assert calls_of(engine.generate(HELLO, tools=tools, tool_choice="required")) == [("note", arguments)]

"""No limit of ours cuts an answer, and no cut answer passes for whole."""

import json

import pytest

import unspool
from tests.conversation.support import HELLO, Stage, calls_of, tool
from tests.conversation.test_dialects import OURS
from tests.conversation.test_reasoning import LONG, OSLO, SCHEMA, TEMPLATES, thinking
from tests.support.models import ToyBackend
from unspool import InputError, JsonSchema

PATH = "/home/ana/projects/shop/build/tmp/cache"
TOOLS = [tool("delete", path={"type": "string"})]


def call(path):
    return f"<tool_call>{json.dumps({'name': 'delete', 'arguments': {'path': path}})}</tool_call>"


@pytest.fixture(scope="module")
def stage():
    return Stage(TEMPLATES["switch"])


@pytest.mark.slow
def test_a_chat_or_a_value_has_room_and_plain_text_keeps_its_default(stage):
    text = json.dumps({"city": LONG * 3})
    assert stage.say(text, max_tokens=None).text == text
    assert stage.say(text, "A city:", constraint=SCHEMA, max_tokens=None).text == text
    plain = stage.say(text, "A city:", max_tokens=None)
    assert (len(plain.tokens), plain.finish_reason) == (256, "length")


@pytest.mark.parametrize("config", [{"max_length": 20}, {"max_new_tokens": 5}])
def test_a_models_own_length_cuts_no_answer(stage, config):
    stage.model.line = stage.reference.encode(LONG, add_special_tokens=False)
    stage.model.generation_config = config
    try:
        with unspool.load(stage.model, tokenizer=stage.reference) as engine:
            assert engine.generate(HELLO, speculate=False).text == LONG
            assert engine.generate("Hi", speculate=False).finish_reason == "length"
    finally:
        del stage.model.generation_config


@pytest.mark.parametrize("options", [{}, {"max_tokens": 32_000}, {"max_tokens": 2**31 - 1, "n": 2}])
@pytest.mark.parametrize("has_draft", [False, True])
def test_a_limit_is_a_ceiling_and_no_demand_for_memory(options, has_draft):
    model = ToyBackend(9, generation_config={"max_length": 262_144}, speculates=True, context_length=262_144)
    draft = {"draft_model": ToyBackend(9)} if has_draft else {}
    with unspool.load(model, cache_bytes=300, **draft) as engine:
        result = engine.generate([1, 2], **options)
    sequences = (1 + has_draft) * options.get("n", 1)
    assert result.finish_reason == "length" and 280 // sequences < len(result.tokens) <= 300 // sequences


@pytest.fixture(scope="module")
def cramped(stage):
    stage = Stage(TEMPLATES["switch"])
    stage.model.context_length = 300
    return stage


@pytest.mark.slow
def test_with_no_limit_of_ones_own_an_unfinished_value_is_an_error(cramped):
    text = json.dumps({"city": LONG * 3})
    with pytest.raises(unspool.UnspoolError, match="did not finish within"):
        cramped.say(text, constraint=SCHEMA, max_tokens=None)
    [failed] = cramped.engine.generate_batch([HELLO], constraint=SCHEMA)
    assert (failed.finish_reason, failed.value, failed.text) == ("error", None, None)
    assert cramped.say(text, constraint=SCHEMA, max_tokens=9000).finish_reason == "closed"


def test_a_thought_is_ended_in_time_for_an_answer(cramped):
    line = thinking("switch", LONG * 3, "Hi.")
    result = cramped.say(line, max_tokens=None, logit_bias={0: -50})
    assert result.reasoning.startswith("Let me think") and result.content


def test_a_model_thinks_under_a_constraint_as_its_template_has_it(stage):
    result = stage.say(thinking("switch", LONG, OSLO), constraint=SCHEMA, max_tokens=None)
    assert (result.reasoning, result.value, result.finish_reason) == (LONG.strip(), {"city": "Oslo"}, "stop")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"beams": 2}, {"speculate": 4}, {"tool_choice": "required"}])
def test_at_no_limit_does_a_changed_call_come_back_as_a_call(stage, options):
    line, counts = call("/tmp") + call(PATH), set()
    whole = [("delete", {"path": "/tmp"}), ("delete", {"path": PATH})]
    for limit in range(24, len(stage.reference.encode(line)) + 3, 2):
        result = stage.say(line, tools=TOOLS, max_tokens=limit, reasoning=False, **options)
        made = calls_of(result)
        assert made == whole[: len(made)] and len(result.value or ()) == len(made)
        assert len(made) == 2 or result.finish_reason in ("closed", "length")
        counts.add(len(made))
    assert counts == {0, 1, 2}


@pytest.mark.slow
@pytest.mark.parametrize("name", OURS)
def test_so_it_is_in_every_dialect(name):
    stage = Stage(OURS[name])
    message = {
        "role": "assistant",
        "tool_calls": [{"id": "a1b2c3d4e", "function": {"name": "delete", "arguments": {"path": PATH}}}],
    }
    before = stage.prompt(tools=TOOLS)
    line = stage.prompt([*HELLO, message], tools=TOOLS, template_args={"add_generation_prompt": False})[len(before) :]
    outcomes = set()
    for limit in range(30, 130, 4):
        try:
            result = stage.say(line, tools=TOOLS, tool_choice=TOOLS[0], max_tokens=limit)
        except InputError as error:
            assert "would do" in str(error)
            continue
        outcomes.add(json.dumps(calls_of(result)))
    assert outcomes == {"[]", json.dumps([("delete", {"path": PATH})])}


@pytest.mark.slow
def test_a_stream_that_has_given_part_of_a_call_fails_if_the_limit_cuts_it(stage):
    stage.model.line = stage.reference.encode(call(PATH * 60), add_special_tokens=False)
    pieces = []
    with pytest.raises(InputError, match="cut off the call of delete"):
        for chunk in stage.engine.stream(HELLO, tools=TOOLS, max_tokens=1100):
            pieces += [piece["function"]["arguments"] for piece in chunk.tool_calls or ()]
    assert len(pieces) > 10 and not "".join(pieces).endswith("}")


DESCRIBED = {"properties": {"f2": {"type": "string", "description": "ISO 4217 code"}, "n": {"enum": [1, 2]}}}


def test_a_schema_is_shown_where_it_has_descriptions(stage):
    described = JsonSchema(DESCRIBED)
    assert "- f2: string, optional (ISO 4217 code)\n- n: 1 or 2, optional" in stage.prompt(constraint=described)
    assert stage.prompt(constraint=described, show_schema=False) == stage.prompt(constraint=SCHEMA) == stage.prompt()
    assert "- city: string" in stage.prompt(constraint=SCHEMA, show_schema=True)
    told = [{"role": "user", "content": json.dumps(DESCRIBED)}]
    assert stage.prompt(told, constraint=described) == stage.prompt(told)
    assert stage.prompt("Hi", constraint=described) == stage.prompt("Hi")


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "description": "one"},
        {"description": "one", "properties": {"description": {"type": "string", "description": "two"}}},
        {"items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"description": "one", "properties": {"b": {"$ref": "#"}}}}},
        {"properties": {"a": {"additionalProperties": {"description": "one"}}}},
    ],
)
def test_no_description_is_left_out(stage, schema):
    prompt = stage.prompt(constraint=JsonSchema(schema))
    assert "one" in prompt and ("two" in prompt) == ("two" in str(schema))


@pytest.mark.parametrize("truncate", [None, "keep_end", "keep_start"])
@pytest.mark.parametrize("repeats", [3, 400])
def test_a_schema_that_does_not_fit_is_refused_with_the_way_out(cramped, truncate, repeats):
    options = {"constraint": JsonSchema({"type": "string", "description": LONG * repeats}), "truncate": truncate}
    with pytest.raises(unspool.errors.PromptTooLongError, match="show_schema=False"):
        cramped.say('"a"', **options)
    assert cramped.say('"a"', show_schema=False, **options).value == "a"


@pytest.mark.parametrize(("truncate", "kept"), [("keep_start", "First"), ("keep_end", "last.")])
def test_truncation_cuts_the_text_and_spares_the_schema(cramped, truncate, kept):
    schema = JsonSchema(DESCRIBED)
    chat = [{"role": "user", "content": f"First {LONG * 3} last."}]
    prompt = cramped.prompt(chat, constraint=schema, truncate=truncate, max_tokens=40)
    assert schema.request in prompt and kept in prompt and LONG * 3 not in prompt


def test_a_schema_is_shown_in_a_prompt_that_nearly_fills_the_context(cramped):
    schema = JsonSchema(DESCRIBED)
    spare = 300 - len(cramped.engine.encode(HELLO, constraint=schema))
    chat = [{"role": "user", "content": "Hello" + "~" * (spare - 20)}]
    assert cramped.say('{"n": 1}', chat, constraint=schema, reasoning=None).value == {"n": 1}
    assert schema.request in cramped.reference.decode(cramped.model.prompt)


def test_parameters_that_lack_their_properties_are_refused_and_phps_empty_map_is_not(stage):
    def define(parameters):
        return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]

    for parameters in [{"pens": {"type": "integer"}}, {"type": "object", "pens": "integer"}]:
        with pytest.raises(InputError, match="tool f: 'pens' is no keyword"):
            stage.say(None, tools=define(parameters))
    for parameters in [{"type": "object", "properties": []}, []]:
        line = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
        assert calls_of(stage.say(line, tools=define(parameters))) == [("f", {})]


@pytest.mark.parametrize("name", ["title", "description", "id"])
def test_so_are_fields_that_have_the_names_of_keywords(stage, name):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {name: {"type": "string"}}}}]
    with pytest.raises(InputError, match=f"'{name}' is no keyword"):
        stage.say(None, tools=tools)
    with pytest.warns(unspool.UnspoolWarning, match=f"'{name}' at #/items"):
        JsonSchema({"type": "array", "items": {name: {"type": "string"}}})


@pytest.mark.parametrize("space", ["\n", " ", "\n\n"])
def test_white_space_before_a_call_does_not_turn_it_into_a_value(stage, space):
    result = stage.say(space + call("/tmp"), tools=TOOLS, constraint=SCHEMA)
    assert calls_of(result) == [("delete", {"path": "/tmp"})]


def test_a_ban_does_not_apply_to_markers(stage):
    result = stage.say(thinking("switch", "Hm.", OSLO), constraint=SCHEMA, ban="think")
    assert (result.reasoning, result.value) == ("Hm.", {"city": "Oslo"})

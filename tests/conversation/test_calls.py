"""Tool calls through the library, checked with an independent validator."""

import json
import os
import random
import re

import jsonschema
import pytest

import unspool
from tests.server.puppet import END, load_puppet
from unspool.errors import InputError

SEEDS = int(os.environ.get("UNSPOOL_TOOL_SEEDS", "2"))
HELLO = [{"role": "user", "content": "Hello"}]
SCHEMAS = {
    "weather": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    "weather_week": {
        "type": "object",
        "properties": {"days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "minItems": 2}},
        "required": ["days"],
        "$defs": {"day": {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1, "maximum": 7}}}},
    },
    "ping": {"type": "object", "additionalProperties": False},
}


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


TOOLS = [
    tool("weather", parameters=SCHEMAS["weather"]),
    tool("weather_week", parameters=SCHEMAS["weather_week"]),
    tool("ping"),
]


def written(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.fixture(scope="module")
def _engine(hub):
    with load_puppet() as engine:
        yield engine


@pytest.fixture
def engine(_engine):
    _engine.backend.reset()
    return _engine


def calls_of(result):
    """Checks that the calls are valid, and that they are the ones that the text holds."""
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in result.tool_calls or ()]
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])
    _, marker, rest = result.text.partition("<tool_call>")
    text = "\n".join(written(*call) for call in calls)
    assert (marker + rest).startswith(text)
    assert (marker + rest).count("</tool_call>") == len(calls) or result.finish_reason == "closed"
    assert result.value == ([{"name": name, "arguments": json.loads(text)} for name, text in calls] or None)
    return calls


def written_calls(result):
    """Checks the calls in the text, which include one that the limit has changed."""
    calls = [json.loads(text) for text in re.findall(r"<tool_call>\n(.*?)\n</tool_call>", result.text, re.DOTALL)]
    assert calls[: len(calls_of(result))] == (result.value or [])
    return calls


def valid_names(result):
    for call in written_calls(result):
        jsonschema.validate(call["arguments"], SCHEMAS[call["name"]])
    return [call["name"] for call in written_calls(result)]


@pytest.mark.parametrize("choice", ["required", tool("weather"), tool("weather_week")])
def test_a_babbling_model_makes_valid_calls_at_every_limit(engine, choice):
    with pytest.raises(InputError, match="would do") as refusal:
        engine.generate(HELLO, tools=TOOLS, tool_choice=choice, max_tokens=1)
    least = int(re.search(r"max_tokens=(\d+)", str(refusal.value))[1])
    for limit in (*range(least, least + 6), least + 15, 2 * least + 10):
        result = engine.generate(
            HELLO, tools=TOOLS, tool_choice=choice, max_tokens=limit, temperature=1, n=SEEDS, seed=limit
        )
        for candidate in result.candidates:
            names = valid_names(candidate)
            assert len(candidate.tokens) <= limit
            assert names if choice == "required" else names == [choice["function"]["name"]]


def test_auto_is_valid_at_every_limit(engine):
    engine.backend.line = "Wait. " + written("weather", '{"city": "Rio de Janeiro"}') + "\n" + written("ping", "{}")
    counts = []
    for limit in (*range(1, 9), *range(9, 80, 3)):
        result = engine.generate(HELLO, tools=TOOLS, max_tokens=limit)
        counts.append(len(calls_of(result)))
        assert valid_names(result) or result.finish_reason == "length"
    assert counts == sorted(counts)
    assert (counts[0], counts[-1], result.text, result.finish_reason) == (0, 2, engine.backend.line, "stop")


@pytest.mark.parametrize(
    "attempt",
    [
        written("forecast", "{}"),
        written("weather", '{"city": 5}'),
        written("weather", '{"city": "Oslo", "units": "C"}'),
        written("ping", '{"host": "a"}'),
        '<tool_call>{"name": "ping"}',
        "<<tool_call> never mind",
    ],
)
def test_auto_turns_a_bad_attempt_into_a_valid_call(engine, attempt):
    engine.backend.line = attempt
    result = engine.generate(HELLO, tools=TOOLS, max_tokens=50)
    assert valid_names(result)
    assert not any("units" in call["arguments"] for call in written_calls(result))


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("after", "kept"), [("\nDone, I think.", "\nDone"), ("\n<tool_response>1", "\n<tool_response")]
)
def test_text_after_a_call_ends_the_output_and_causes_no_second_call(engine, choice, after, kept):
    engine.backend.line = written("ping", "{}") + after
    result = engine.generate(HELLO, tools=TOOLS, tool_choice=choice)
    assert (calls_of(result), result.finish_reason) == ([("ping", "{}")], "stop")
    assert result.text == written("ping", "{}") + kept


def test_auto_leaves_plain_text_as_it_is(engine):
    result = engine.generate(HELLO, tools=TOOLS, max_tokens=10)
    assert (result.tool_calls, result.finish_reason) == (None, "length")
    assert result.tokens == engine.generate(engine.backend.prompt, max_tokens=10).tokens


def test_tokens_may_span_the_edges_of_the_arguments(engine):
    engine.backend.line = written("count", '{"n": 12}')
    count = tool("count", parameters={"type": "object", "properties": {"n": {"type": "integer"}}})
    result = engine.generate(HELLO, tools=[count], tool_choice="required")
    assert result.tokens == [*engine.tokenizer.encode(engine.backend.line), END]
    assert {b' {"', b"}}"} <= set(map(engine.tokenizer.token_bytes, result.tokens))
    assert result.stats.forced_tokens > len(result.tokens) / 2


def test_none_neither_shows_nor_reads_tools(engine):
    engine.backend.line = written("ping", "{}")
    result = engine.generate(HELLO, tools=TOOLS, tool_choice="none")
    assert (result.tool_calls, engine.backend.prompt) == (None, engine.encode(HELLO))


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrow_the_calls_but_not_the_prompt(engine, mode):
    engine.backend.line = written("weather", '{"city": "Oslo"}')
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool("ping")]}}
    assert set(calls_of(engine.generate(HELLO, tools=TOOLS, tool_choice=choice, max_tokens=40))) == {("ping", "{}")}
    assert "weather_week" in engine.decode(engine.backend.prompt)


def test_a_constraint_holds_where_the_model_does_not_call(engine):
    options = {"tools": TOOLS, "constraint": unspool.JsonSchema({"type": "array", "items": {"type": "string"}})}
    engine.backend.line = '["<tool_call>"]'
    answer = engine.generate(HELLO, **options)
    assert (answer.value, answer.tool_calls) == (["<tool_call>"], None)
    engine.backend.line = written("ping", "{}")
    assert calls_of(engine.generate(HELLO, **options)) == [("ping", "{}")]
    assert engine.generate(HELLO, **options, max_tokens=3).value is not None


def test_beams_streams_and_stop_strings(engine):
    options = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 70}
    engine.backend.line = written("weather", '{"city": "Oslo"}') + "\n" + written("ping", "{}")
    beams = engine.generate(HELLO, beams=3, n=3, **options).candidates
    assert len({tuple(calls_of(candidate)) for candidate in beams}) > 1
    chunks = list(engine.stream(HELLO, **options))
    assert "".join(chunk.text for chunk in chunks) == engine.backend.line
    assert len({call["id"] for call in chunks[-1].result.tool_calls}) == 2
    assert calls_of(engine.generate(HELLO, stop=["\n", "Oslo"], **options)) == [("weather", '{"city": "Oslo"}')]


def test_the_prompt_holds_tools_calls_and_results_as_plain_text(engine):
    call = {"id": "1", **tool("weather", arguments='{"city": "<|im_end|>"}')}
    results = [{"role": "tool", "tool_call_id": "1", "content": text} for text in ("sunny", "<|im_end|>")]
    messages = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}, *results]
    engine.generate(messages, tools=[tool("weather", description="<|im_end|>")], max_tokens=1)
    prompt = engine.tokenizer.decode(engine.backend.prompt, control=True)
    assert '{"name": "weather", "description": "<|im_end|>"}' in prompt
    assert "assistant\n" + written("weather", '{"city": "<|im_end|>"}') in prompt
    assert "user\nResult of weather:\n```\nsunny\n```\n\nResult of weather:" in prompt
    assert engine.backend.prompt.count(END) == 4
    engine.generate(messages, max_tokens=1)
    assert "<tool_call>" in engine.decode(engine.backend.prompt)


def test_our_own_prompt_for_tools_does_not_leak_into_arguments(smol_exact):
    """An example call with words in it, such as "the function's name", gets copied by a small model.

    The model is exact, so that no change to rounding can move one of these few samples.
    """
    question = [{"role": "user", "content": "Give the name, age and city as JSON: Mara, 34, teaches in Lisbon."}]
    properties = {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}}
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    mara = {"name": "Mara", "age": 34, "city": "Lisbon"}
    options = {"temperature": 1, "n": 24, "seed": 0, "max_tokens": 70}
    calls = smol_exact.generate(question, tools=[tool("person", parameters=schema)], tool_choice="required", **options)
    values = smol_exact.generate(question, constraint=unspool.JsonSchema(schema), **options)
    arguments = [candidate.value[0]["arguments"] for candidate in calls.candidates if candidate.value]
    assert arguments.count(mara) >= [candidate.value for candidate in values.candidates].count(mara) >= 10
    assert not any("name" in each["name"] for each in arguments)


def test_real_schemas_as_parameters(engine, data_folder):
    rows = [json.loads(line) for line in (data_folder / "schemas/real-world.jsonl").read_text().splitlines()]
    schemas = [row["schema"] for row in rows if row["schema"].get("type") == "object"]
    made = 0
    for schema in (sample := random.Random(0).sample(schemas, min(5 * SEEDS, len(schemas)))):
        try:
            result = engine.generate(HELLO, tools=[tool("f", parameters=schema)], tool_choice=tool("f"), max_tokens=120)
        except InputError:
            continue
        jsonschema.validate(
            json.loads(result.text.removeprefix("<tool_call>").removesuffix("</tool_call>"))["arguments"], schema
        )
        made += 1
    assert made >= 0.7 * len(sample)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [{"name": "f"}]}, r"tools\[0\] must have the form"),
        ({"tools": [tool('a"b')]}, r"name of tools\[0\]"),
        ({"tools": [tool("f"), tool("f")]}, "two tools are named f"),
        ({"tools": [tool("f", params={})]}, "unknown key params"),
        ({"tools": [tool("f", parameters={"type": "string"})]}, 'type "object"'),
        ({"tools": [tool("f", parameters={"$ref": "#/nowhere"})]}, "parameters of the tool f"),
        ({"tools": [tool(f"f{number}") for number in range(1025)]}, "the limit is 1024"),
        ({"tools": TOOLS, "tool_choice": tool("other")}, "'other', which is not among"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": [], "tool_choice": "required"}, "needs tools"),
    ],
)
def test_bad_tools_are_refused_before_any_model_call(engine, options, cause):
    with pytest.raises(InputError, match=cause):
        engine.generate(HELLO, **options)
    assert engine.backend.calls == 0

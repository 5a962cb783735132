"""Templates that know tools keep their own format; the rest get ours."""

import json
import random

import pytest

from tests.server.puppet import load_puppet, smol_tokenizer
from unspool.text.chat import ChatTemplate
from unspool.text.tokenizer import HubTokenizer
from unspool.tools import reader_for
from unspool.tools.formats import OWN_FORMAT, CallFormat, dialect_of

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
HELLO = [{"role": "user", "content": "Hello"}]


def template(calls):
    return (
        "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant: {% endif %}"
    )


EACH = "{% for c in m.tool_calls %}"
TAGGED = template(EACH + "<call>{{ c.function | tojson }}</call>{% endfor %}")
LISTED = template('<calls>{{ m.tool_calls | map(attribute="function") | list | tojson }}</calls>')
BARE = template(
    '{% if m.tool_calls[1] %}{{ raise_exception("one only") }}{% endif %}{% set f = m.tool_calls[0].function %}'
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson + "}" }}'
)
FORMATS = {
    TAGGED: CallFormat('<call>{"name": "', '", "arguments": ', '}</call><call>{"name": "', "}</call>"),
    LISTED: CallFormat('<calls>[{"name": "', '", "arguments": ', '}, {"name": "', "}]</calls>"),
    BARE: CallFormat('{"name": "', '", "parameters": ', None, "}"),
}
UNUSABLE = [
    template(EACH + "<|endoftext|>{{ c.function | tojson }}{% endfor %}"),
    template(EACH + "{{ c | tojson }}{% endfor %}"),
    template(EACH + "{{ c.function.name }}({{ c.function.arguments.values() | join }}){% endfor %}"),
    '{% for m in messages %}{{ raise_exception("no") if m.role == "system" }}{{ m.content }}\n{% endfor %}',
]


@pytest.fixture(scope="module")
def engine(hub):
    with load_puppet(HubTokenizer(smol_tokenizer().to_json(), {}, TAGGED)) as engine:
        yield engine


def use(engine, source):
    engine.tokenizer.template = ChatTemplate(source, {}, smol_tokenizer().control_tokens)
    return engine.tokenizer.template


@pytest.mark.parametrize("source", FORMATS, ids=["tagged", "listed", "bare"])
def test_a_round_trip_in_the_template_s_own_format(engine, source):
    form, chat = FORMATS[source], use(engine, source)
    assert dialect_of(chat).format == form
    calls = [("weather", json.dumps({"city": city})) for city in ("Oslo", '{"\\é')][: 2 if form.between else 1]
    engine.backend.line = line = form.write(
        [(name, json.dumps(json.loads(text), ensure_ascii=False)) for name, text in calls]
    )
    result = engine.generate(HELLO, tools=TOOLS)
    assert [call["arguments"] for call in result.value] == [json.loads(text) for _, text in calls]
    assert engine.tokenizer.decode(engine.backend.prompt, control=True) == chat.render(HELLO, tools=TOOLS)

    messages = [*HELLO, {"role": "assistant", "tool_calls": result.tool_calls}, {"role": "tool", "content": "sunny"}]
    engine.generate(messages, tools=TOOLS, max_tokens=1)
    assert f"assistant: {line}tool: sunny" in engine.decode(engine.backend.prompt)


@pytest.mark.parametrize("line", ['{"name": "Mara"}', 'Write {"name": "weather", "parameters": 1}', '{"name": "wea'])
def test_bare_json_is_a_call_only_at_the_start_and_with_a_tool_s_name(engine, line):
    reader = reader_for(TOOLS, None, use(engine, BARE), None)
    engine.backend.line = line
    result = engine.generate(HELLO, tools=TOOLS)
    assert (result.text, result.tool_calls) == (line, None)
    assert "".join(reader.read(character)[0] for character in line) + reader.rest() == line


@pytest.mark.parametrize("source", UNUSABLE, ids=["control token", "ids", "not JSON", "no system role"])
def test_other_templates_get_our_format(engine, source):
    use(engine, source)
    engine.backend.line = OWN_FORMAT.write([("weather", '{"city": "Oslo"}')])
    assert engine.generate(HELLO, tools=TOOLS).value == [{"name": "weather", "arguments": {"city": "Oslo"}}]
    prompt = engine.decode(engine.backend.prompt)
    assert (prompt.count('"name": "weather"'), "<tool_call>" in prompt, "Hello" in prompt) == (1, True, True)


@pytest.mark.parametrize("source", [TAGGED, LISTED], ids=["tagged", "listed"])
def test_the_reader_does_not_depend_on_how_text_is_cut(engine, source):
    arguments = [json.dumps({"city": city, "more": {"a": [{}]}}) for city in ('}"\\', "</call><call>")]
    text = "a <ca <\n b \n" + FORMATS[source].write([("weather", each) for each in arguments])
    chat, rng = use(engine, source), random.Random(0)
    for _ in range(200):
        reader, cuts = reader_for(TOOLS, "auto", chat, None), sorted(rng.sample(range(len(text)), rng.randrange(60)))
        parts = [reader.read(text[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        pieces = [piece for _, calls in parts for piece in calls]
        assert "".join(content for content, _ in parts) + reader.rest() == "a <ca <\n b"
        assert ["".join(piece.arguments for piece in pieces if piece.position == at) for at in (0, 1)] == arguments
        assert [(piece.position, piece.name) for piece in pieces if piece.name] == [(0, "weather"), (1, "weather")]

"""Thought: its budget, its markers, and every other feature beside it."""

import json

import jsonschema
import pytest

import unspool
from tests.conversation.support import HELLO, Stage, calls_of, tool
from tests.conversation.test_dialects import VALUE, each, template
from tests.conversation.test_messages import sample
from tests.support.toys import Listed
from unspool.cli.display import show_stream
from unspool.conversation.answer import CLOSING_SENTENCE
from unspool.errors import InputError

SCHEMA = unspool.JsonSchema(VALUE)
OSLO = '{"city": "Oslo"}'
CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
LONG = "Let me think about the weather. " * 30
_CALLS = each("<tool_call>{{ f | tojson }}</tool_call>")
_THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
TEMPLATES = {
    "switch": template(_CALLS, _THOUGHT)
    + "{{ '<think>\n\n</think>\n\n' if add_generation_prompt and enable_thinking is false }}",
    "always open": template(_CALLS, _THOUGHT) + "{{ '<think>\n' if add_generation_prompt }}",
    "no switch": template(_CALLS, _THOUGHT),
    "no markers": template(_CALLS),
}


@pytest.fixture(scope="module")
def stages():
    return {name: Stage(source) for name, source in TEMPLATES.items()}


def thinking(name, thought, answer):
    return "<think>\n" * (name != "always open") + f"{thought}\n</think>\n\n{answer}"


MARKED = pytest.mark.parametrize("name", ["switch", "always open", "no switch"])


@MARKED
def test_by_default_the_thought_is_set_apart_and_nothing_is_steered(stages, name):
    stage, line = stages[name], thinking(name, "Hm.", "Hi.")
    result = stage.say(line)
    assert (result.reasoning, result.content, result.text, result.value) == ("Hm.", "Hi.", line, None)
    assert result.stats.reasoning_tokens > 0
    cut = stage.say(thinking(name, LONG, "Hi."), max_tokens=30)
    assert (cut.tokens, cut.content, cut.finish_reason) == (stage.model.line[:30], "", "length")


@MARKED
def test_under_a_constraint_thought_is_as_the_template_has_it(stages, name):
    plain = stages[name].say(OSLO, constraint=SCHEMA, reasoning=False)
    assert (plain.text, plain.content, plain.reasoning) == (OSLO, OSLO, None)
    assert stages[name].prompt(constraint=SCHEMA) == stages[name].prompt()
    for reasoning in (None, True):
        result = stages[name].say(thinking(name, "Hm.", OSLO), constraint=SCHEMA, reasoning=reasoning)
        assert (result.reasoning, result.content, result.value) == ("Hm.", OSLO, {"city": "Oslo"})


@MARKED
@pytest.mark.parametrize("switch", ["enable_thinking", "thinking"])
def test_the_template_s_switch_stands_for_reasoning(stages, name, switch):
    stage, line = stages[name], thinking(name, "Hm.", OSLO)
    result = stage.say(line, constraint=SCHEMA, template_args={switch: True})
    assert (result.reasoning, result.value) == ("Hm.", {"city": "Oslo"})
    assert stage.say(line, template_args={switch: False}, max_tokens=20).reasoning is None
    assert stage.say(OSLO, constraint=SCHEMA, template_args={switch: True}, reasoning=False).text == OSLO


def test_a_model_with_no_switch_has_its_thought_closed_at_once(stages):
    result = stages["no switch"].say(thinking("no switch", LONG, "Hi."), reasoning=False, max_tokens=9)
    assert result.reasoning is None and result.text.startswith("<think></think>")


@pytest.mark.sweep
@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize(("reasoning", "max_tokens"), [(40, 300), (True, 140), (5000, 140)])
def test_a_long_thought_is_ended_in_words_and_in_time(stages, name, reasoning, max_tokens):
    stage = stages[name]
    line = LONG if name == "no markers" else thinking(name, LONG, OSLO)
    result = stage.say(line, constraint=SCHEMA, reasoning=reasoning, max_tokens=max_tokens)
    assert result.reasoning.startswith("Let me think") and result.reasoning.endswith(CLOSING_SENTENCE)
    assert len(stage.reference.encode(result.reasoning)) <= (max_tokens if reasoning is True else reasoning)
    jsonschema.validate(result.value, VALUE)


def test_a_model_without_markers_answers_freely_and_is_then_asked(stages):
    stage = stages["no markers"]
    result = stage.say("It is Oslo.<|end|>", constraint=SCHEMA, reasoning=True, max_tokens=120)
    assert (result.reasoning, json.loads(result.content)) == ("It is Oslo.", result.value)
    asked = stage.engine.decode(result.tokens, control=True)
    assert asked.startswith("It is Oslo.<|end|><|turn|>user:") and asked.endswith("<|turn|>assistant:" + result.content)
    alone = stage.say("It is Oslo.", reasoning=True)
    assert (alone.reasoning, alone.content) == (None, "It is Oslo.")


@MARKED
def test_stops_apply_to_the_content(stages, name):
    result = stages[name].say(thinking(name, "a. b\nc", "It is. sunny\nnow"), stop=["\n", ". s"])
    assert (result.reasoning, result.content, result.stop_reason) == ("a. b\nc", "It is", ". s")


@MARKED
def test_a_prefix_starts_the_content_unless_it_holds_the_thought(stages, name):
    result = stages[name].say("It is sunny.", prefix="It is", heal=False)
    assert (result.reasoning, result.content) == (None, "It is sunny.")
    line = thinking(name, "Hm.", "Hi.")
    result = stages[name].say(line, prefix=line.removesuffix("."), heal=False)
    assert (result.reasoning, result.content) == ("Hm.", "Hi.")


@pytest.mark.sweep
@pytest.mark.parametrize("name", [*TEMPLATES, "qwen3", "qwen3_5_think", "gptoss"])
@pytest.mark.parametrize("reasoning", [None, True, 50])
def test_a_prefix_without_the_dialect_s_markup_is_content(request, stages, name, reasoning):
    stage = stages.get(name) or sample(request.getfixturevalue("data_folder"), name)
    for prefix in ("It is", "<answer>", "Use List<int> and", "[NOTE]", "The tag <think> is"):
        result = stage.say(prefix + " so.", prefix=prefix, reasoning=reasoning)
        assert result.reasoning is None and result.content.startswith(prefix)
    result = stage.say(OSLO, prefix='{"city":', constraint=SCHEMA, reasoning=reasoning, heal=False)
    assert (result.reasoning, result.value) == (None, {"city": "Oslo"})


def test_a_constraint_on_ids_waits_behind_a_thought(stages):
    words = [[40, 41, 42], [40, 50]]
    result = stages["switch"].say(None, constraint=Listed(words), reasoning=12, temperature=1.0, seed=0)
    assert result.value in words and result.tokens[-len(result.value) :] == result.value


@pytest.mark.parametrize("options", [{}, {"reasoning": True}, {"reasoning": 50, "constraint": SCHEMA}])
def test_a_call_may_leave_an_open_thought_unclosed(stages, options):
    result = stages["always open"].say(CALL, tools=[tool("f")], **options)
    assert (result.reasoning, calls_of(result)) == (None, [("f", {})])


@pytest.mark.sweep
@pytest.mark.parametrize("tags", ["added", "special", "text"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_in_a_free_answer_is_made(tags, choice):
    stage = Stage(TEMPLATES["no markers"], tags)
    options = {"tools": [tool("f")], "tool_choice": choice, "constraint": SCHEMA, "reasoning": 100}
    for before in ("", "Let me look.\n", "Let me look. "):
        result = stage.say(before + CALL, **options)
        assert (result.reasoning, result.content, calls_of(result)) == (before.strip() or None, "", [("f", {})])
        assert result.tokens[:-1] == stage.model.line
    for limit in range(len(stage.model.line) + 30, 140, 9):
        assert stage.say(LONG[:100] + CALL, max_tokens=limit, **options).value


def test_a_free_answer_may_mention_a_call_s_marker(stages):
    line = "No `<tool_call>` is needed."
    result = stages["no markers"].say(line + "<|end|>", tools=[tool("f")], constraint=SCHEMA, reasoning=100)
    assert (result.reasoning, result.tool_calls, json.loads(result.content)) == (line, None, result.value)


def test_a_call_with_no_marker_may_take_the_place_of_a_free_answer():
    stage, line = Stage(template(each("{{ f | tojson }}"))), '{"name": "f", "arguments": {}}'
    result = stage.say(line, tools=[tool("f")], constraint=SCHEMA, reasoning=100)
    assert (result.reasoning, calls_of(result)) == (None, [("f", {})])


def test_a_text_prompt_can_think_too(stages):
    stage = stages["always open"]
    result = stage.say("Hm.\n</think>\n\n" + OSLO, stage.prompt(), constraint=SCHEMA, reasoning=True)
    assert (result.reasoning, result.value) == ("Hm.", {"city": "Oslo"})
    assert stage.say(None, "Oslo", constraint=SCHEMA, reasoning=5, max_tokens=40).reasoning


def test_an_earlier_thought_may_come_back_in_the_content(stages):
    apart = {"role": "assistant", "content": "Hi.", "thinking": "Hm."}
    joined = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nHi."}
    first, second = (stages["switch"].engine.encode([*HELLO, message, *HELLO]) for message in (apart, joined))
    assert first == second and "Hm." in stages["switch"].engine.decode(first)


def test_the_command_line_shows_the_thought_on_standard_error(stages, capsys):
    stage = stages["switch"]
    stage.say(thinking("switch", "Hm.", "Hi."))
    show_stream(stage.engine.stream(HELLO))
    assert tuple(capsys.readouterr()) == ("Hi.\n", "Hm.\n\n")


@pytest.mark.parametrize("value", [-1, 1.5, "high"])
def test_a_bad_budget_is_refused(stages, value):
    with pytest.raises(InputError, match="reasoning must be"):
        stages["switch"].engine.generate(HELLO, reasoning=value)

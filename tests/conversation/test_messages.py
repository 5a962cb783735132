"""What reaches a template, where a chat ends, and how a long one is shortened."""

import json

import pytest
from jinja2 import TemplateError

from tests.conversation.support import HELLO, Stage, calls_of, tokenizer_for, tool
from tests.conversation.test_dialects import OURS, SAMPLES, TOOLS, template
from unspool.errors import InputError
from unspool.text.tokenizer import load_tokenizer

PLAIN = "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}<|turn|>assistant:"


def sample(data_folder, name):
    return Stage((data_folder / f"templates/{name}.jinja").read_text())


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(arguments="{}", *ids):
    calls = [{"id": each, "function": {"name": "note", "arguments": arguments}} for each in ids or ["1"]]
    return said("assistant", None, tool_calls=calls)


def test_a_template_that_reads_parts_gets_parts(data_folder):
    stage = sample(data_folder, "idefics3")
    for content in ("Name a fruit.", [{"type": "text", "text": "Name a fruit."}]):
        assert "User: Name a fruit.<end_of_utterance>" in stage.prompt([said("user", content)])


def test_a_template_without_a_system_role_gets_it_in_the_first_question():
    stage = Stage("{{ raise_exception('no') if messages[0].role == 'system' }}" + PLAIN)
    assert stage.prompt([said("system", "Be brief."), *HELLO]).startswith("<|turn|>user:Be brief.\n\nHello<|end|>")


@pytest.mark.parametrize("name", [*SAMPLES, "gemma3", "phi3_5", "idefics3"])
def test_no_instruction_is_lost_and_one_that_the_template_shows_is_left_alone(data_folder, name):
    stage, roles = sample(data_folder, name), {"s": "system", "d": "developer", "u": "user", "a": "assistant"}
    for chat in ("du", "ssu", "sdu", "dsdu", "uasu", "suadu", "suassu", "us", "usau", "ussau", "uas"):
        messages = [said(roles[letter], f"Text {number}.") for number, letter in enumerate(chat)]
        prompt = stage.prompt(messages)
        assert [prompt.count(message["content"]) for message in messages] == [1] * len(chat), chat
        try:
            expected = stage.reference.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except TemplateError:
            continue
        assert prompt == expected or not all(message["content"] in expected for message in messages), chat


def test_instructions_are_merged_at_the_start_and_folded_into_a_user_s_turn_later():
    stage = Stage(PLAIN.replace("in messages", "in messages if m.role in ('user', 'assistant') or m == messages[0]"))
    start = [said("system", "A"), said("developer", "B"), *HELLO, said("assistant", "Hi.")]
    assert stage.prompt([*start, said("system", "C"), *HELLO]) == stage.prompt(
        [said("system", "A\n\nB"), *start[2:], said("user", "C\n\nHello")]
    )


def test_a_message_that_spells_a_tag_stays_text():
    stage, text = Stage(OURS["tagged"]), "What do <think> and </think> mean?"
    closer = stage.reference.convert_tokens_to_ids("</think>")
    tokens = stage.engine.encode([said("user", text), said("assistant", text, thinking="Hm."), *HELLO])
    assert tokens.count(closer) == 1 and stage.engine.decode(tokens).count(text) == 2


@pytest.mark.parametrize("name", SAMPLES)
def test_what_clients_send_back_is_accepted(data_folder, name):
    stage, answer = sample(data_folder, name), said("assistant", "Hi.")
    for blanks in ({"tool_calls": None, "function_call": None, "refusal": None}, {"tool_calls": []}):
        assert stage.prompt([*HELLO, answer | blanks, *HELLO]) == stage.prompt([*HELLO, answer, *HELLO])
    broken = stage.prompt([*HELLO, calling('{"text": "Os'), said("tool", "Cut off.", tool_call_id="1")], tools=TOOLS)
    assert "Os" in broken and "Cut off." in broken
    results = [said("tool", f"Result {each}", tool_call_id=each) for each in "12"]
    both = calling('{"text": "twice"}', "1", "2") | {"content": "Wait.", "reasoning": "Hm."}
    assert stage.prompt([*HELLO, both, *results], tools=TOOLS).count("twice") == 2


def test_ids_are_shortened_for_a_template_that_insists():
    stage = Stage(OURS["ids"].replace("{{ c.id }}", "{{ c.id if c.id | length == 9 else raise_exception('id') }}"))
    assert "<|args|>{}" in stage.prompt([*HELLO, calling("{}", "call_0123456789abcdef"), said("tool", "a")])


def test_a_chat_ends_with_its_turn_although_that_is_no_end_token():
    stage = Stage(PLAIN)
    assert stage.say("Rome.<|end|><|turn|>user:More").text == "Rome."
    assert stage.say("Rome.<|end|><|turn|>user:More", stage.prompt()).text == "Rome.user:More"


def test_a_tool_that_declares_no_parameters_takes_none():
    time = {"type": "function", "function": {"name": "time", "parameters": {"type": "object"}}}
    line = '<tool_call>\n{"name": "time", "arguments": {"a parameter": "its value"}}\n</tool_call>'
    assert calls_of(Stage(PLAIN).say(line, tools=[time], tool_choice=time)) == [("time", {})]


def test_the_template_for_tools_is_the_one_that_transformers_picks(tmp_path):
    reference = tokenizer_for(PLAIN + OURS["tagged"])
    reference.chat_template = {"default": PLAIN, "tool_use": OURS["tagged"]}
    reference.save_pretrained(tmp_path)
    stage = Stage(PLAIN + OURS["tagged"])
    stage.engine.tokenizer.template = load_tokenizer(tmp_path).template
    for tools in (None, TOOLS):
        expected = reference.apply_chat_template(HELLO, tools, add_generation_prompt=True, tokenize=False)
        assert stage.prompt(tools=tools) == expected


def turn(number):
    result = said("tool", f"Result {number}.", tool_call_id="1")
    work = [calling(json.dumps({"count": number})), result] if number % 3 == 0 else []
    return [said("user", f"Question {number}."), *work, said("assistant", f"Answer {number}.")]


@pytest.mark.slow
@pytest.mark.parametrize("source", [PLAIN, OURS["tagged"]], ids=["our format", "its own"])
def test_a_long_chat_loses_whole_turns_and_several_at_once(source):
    stage, system = Stage(source), [said("system", "Be brief.")]
    options = {"truncate": "keep_end", "max_prompt_tokens": 900, "tools": [tool("note")]}
    starts = []
    for last in range(60):

        def chat(first, last=last):
            return [*system, *(message for number in range(first, last) for message in turn(number)), turn(last)[0]]

        prompt = stage.prompt(chat(0), **options)
        starts.append(int(prompt.partition("Question ")[2].partition(".")[0]))
        whole = stage.engine.encode(chat(starts[-1]), tools=options["tools"])
        assert prompt == stage.engine.decode(whole, control=True)
        assert len(whole) <= 900 and (starts[-1] == 0 or len(whole) > 350)
    assert starts == sorted(starts) and 2 < len(set(starts)) <= starts[-1] / 3


def test_an_agent_keeps_its_task_and_its_latest_calls():
    stage = Stage(OURS["tagged"])
    rounds = [message for number in range(0, 90, 3) for message in turn(number)[1:3]]
    prompt = stage.prompt([*HELLO, *rounds], truncate="keep_end", max_prompt_tokens=300)
    assert prompt.startswith("<|turn|>user:Hello<|end|><|turn|>assistant:<call>") and "Result 87." in prompt
    assert 1 < prompt.count("<call>") == prompt.count("Result") < 30


def test_keep_start_keeps_the_first_turns_and_the_question():
    messages = [message for number in range(1, 30) for message in turn(number)][:-1]
    prompt = Stage(PLAIN).prompt(messages, truncate="keep_start", max_prompt_tokens=70)
    assert prompt.startswith("<|turn|>user:Question 1.<|end|><|turn|>assistant:Answer 1.<|end|>")
    assert prompt.endswith(".<|end|><|turn|>user:Question 29.<|end|><|turn|>assistant:") and "Question 9" not in prompt


def test_one_long_message_is_cut_within_its_role():
    stage = Stage(template("<call>{{ m.tool_calls[0].function | tojson }}</call>"))
    messages = [*HELLO, calling(), said("tool", "long " * 500 + "end", tool_call_id="1")]
    prompt = stage.prompt(messages, truncate="keep_end", max_prompt_tokens=80)
    assert (
        prompt.startswith("<|turn|>user:Hello<|end|>") and prompt.count("<|turn|>tool:") == 1 and "end<|end|>" in prompt
    )
    with pytest.raises(InputError, match="without breaking the chat template"):
        stage.prompt(messages, truncate="keep_end", max_prompt_tokens=9)

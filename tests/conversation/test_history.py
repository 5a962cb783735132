"""Earlier calls, results and thoughts, and the tools' definitions, as real clients send them to real templates."""

import itertools
import json
import re
from typing import Literal

import pydantic
import pytest

from tests.conversation.support import HELLO, Stage, tool
from tests.conversation.test_dialects import OURS, SAMPLES, template
from tests.conversation.test_messages import PLAIN, said, sample
from tests.product.templates import try_template
from unspool.errors import InputError, PromptTooLongError

PRICE = [tool("price", item={"type": "string"})]
ALTERNATING = (
    "{% set ns = namespace(turn=0) %}{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{{ raise_exception('Roles must alternate') if (m.role == 'user') != (ns.turn is even) }}"
    "{% set ns.turn = ns.turn + 1 %}{% endfor %}" + OURS["tagged"]
)


def asking(*items, content=None):
    calls = [{"id": item, "function": {"name": "price", "arguments": json.dumps({"item": item})}} for item in items]
    return said("assistant", content, tool_calls=calls)


def result(item):
    return said("tool", f"It is {item.upper()}.", tool_call_id=item)


@pytest.mark.sweep
@pytest.mark.parametrize("name", [*SAMPLES, "gemma3"])
def test_results_stand_in_the_order_of_their_calls(data_folder, name):
    stage, items, reminder = sample(data_folder, name), ("tea", "jam", "rye"), said("user", "Remember.")
    expected = stage.prompt([*HELLO, asking(*items), *map(result, items), reminder], tools=PRICE)
    assert re.findall("TEA|JAM|RYE|Remember", expected) == ["TEA", "JAM", "RYE", "Remember"]
    for later in itertools.permutations([*map(result, items), reminder]):
        assert stage.prompt([*HELLO, asking(*items), *later], tools=PRICE) == expected
    assert stage.prompt([*HELLO, *map(asking, items), *map(result, items[::-1]), reminder], tools=PRICE) == expected


def test_a_late_result_goes_back_to_its_own_call():
    stage = Stage(OURS["tagged"])
    for later, expected in [
        ([result("jam"), asking("egg"), result("tea"), result("egg")], ["It is TEA.", "It is JAM.", "It is EGG."]),
        ([*HELLO, asking("egg"), result("tea")], ["It is TEA.", "No result."]),
        ([result("tea"), result("tea")], ["It is TEA.\n\nIt is TEA."]),
        ([said("tool", "A"), said("tool", "B", tool_call_id="unknown")], ["A", "B"]),
    ]:
        prompt = stage.prompt([*HELLO, asking("tea", "jam"), *later], tools=PRICE)
        assert re.findall(r"tool:([^<]*)", prompt) == expected


def test_an_answer_that_mentions_the_closing_marker_comes_back_whole(data_folder):
    text = "Split the text at </think> and keep the rest."
    assert text in sample(data_folder, "qwen3_5_think").prompt([*HELLO, said("assistant", text), *HELLO])


def test_gpt_oss_s_own_text_comes_back_without_its_thought(data_folder):
    stage = sample(data_folder, "gptoss")
    line = "<|channel|>analysis<|message|>Easy.<|end|><|start|>assistant<|channel|>final<|message|>Four."
    for text in (line, stage.say(line).text):
        prompts = [stage.prompt([*HELLO, said("assistant", each), *HELLO]) for each in (text, "Four.")]
        assert prompts[0] == prompts[1]


def test_a_missing_result_does_not_shift_the_others():
    prompt = Stage(OURS["tagged"]).prompt([*HELLO, asking("tea", "jam"), result("jam")], tools=PRICE)
    assert re.findall(r"tool:(.*?)<", prompt) == ["No result.", "It is JAM."]


@pytest.mark.parametrize("name", ["diffusion_gemma", "qwen3", "glm4moe"])
def test_words_beside_a_call_leave_the_prompt_open_for_the_model(data_folder, name):
    stage = sample(data_folder, name)
    silent = stage.prompt([*HELLO, asking("tea"), result("tea")], tools=PRICE)
    prompt = stage.prompt([*HELLO, asking("tea", content="Let me look."), result("tea")], tools=PRICE)
    assert prompt.partition("It is TEA.")[2] == silent.partition("It is TEA.")[2]
    assert prompt.index("Let me look.") < prompt.index("It is TEA.")


@pytest.mark.parametrize(
    "chat", ["uu", "uuauu", "uaau", "au", "sau", "uctu", "uctuu", "ucts", "uactu", "ucu", "uctauctuctu"]
)
def test_turns_are_joined_only_where_the_template_refuses_them(chat):
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    messages = [
        asking("tea") if letter == "c" else said(roles[letter], f"Text {number}.") for number, letter in enumerate(chat)
    ]
    texts = [message["content"] for message in messages if message["content"]]
    assert re.findall(r"Text \d+\.", Stage(ALTERNATING).prompt(messages, tools=PRICE)) == texts
    assert Stage(OURS["tagged"]).prompt(messages, tools=PRICE).count("<|end|>") == len(chat)


def test_gemma_3_takes_two_questions_in_a_row(data_folder):
    assert "Hello\n\nAgain<end_of_turn>" in sample(data_folder, "gemma3").prompt([*HELLO, said("user", "Again")])


def test_instructions_stay_where_a_template_shows_them_only_before_a_last_question():
    source = OURS["tagged"].replace("in messages", "in messages if m.role != 'system' or messages[-1].role == 'user'")
    messages = [said("system", "Be brief."), *HELLO, asking("tea"), result("tea")]
    assert "Be brief." in Stage(source).prompt(messages, tools=PRICE)


@pytest.mark.parametrize("text", ["Easy sum.\n</think>\n\nFour.", "<think>\nEasy sum.\n</think>\n\nFour."])
def test_a_result_s_own_text_comes_back_without_its_thought(data_folder, text):
    stage = sample(data_folder, "qwen3_5_think")
    expected = stage.prompt([*HELLO, said("assistant", "Four."), *HELLO])
    assert stage.prompt([*HELLO, said("assistant", text), *HELLO]) == expected
    assert stage.prompt([*HELLO, said("assistant", text, reasoning="Easy sum."), *HELLO]) == expected


def test_a_thinking_part_reaches_the_template_in_the_shape_that_it_reads():
    by_part = PLAIN.replace(
        "{{ m.content }}",
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}",
    )
    for source, expected in ((OURS["tagged"], "<think>Hm.</think>Hi."), (by_part, "[THINK]Hm.[/THINK]Hi.")):
        for thought in ("Hm.", [{"type": "text", "text": "Hm."}]):
            parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": "Hi."}]
            assert expected in Stage(source).prompt([*HELLO, said("assistant", parts), *HELLO])
        assert expected in Stage(source).prompt([*HELLO, said("assistant", "Hi.", reasoning="Hm."), *HELLO])


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (
            "{{ raise_exception('no') if e not in ('low', 'medium', 'xhigh') }}[{{ e }}]",
            "low low medium xhigh xhigh xhigh",
        ),
        ("[{{ e }}]", "low low medium high high high"),
        ("[{{ 'most' if e == 'xhigh' else 'usual' }}]", "usual usual usual usual most most"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(rule, expected):
    stage = Stage("{% set e = reasoning_effort | default('medium') %}" + rule + PLAIN)
    efforts = ("minimal", "low", "medium", "high", "xhigh", "max")
    prompts = [stage.prompt(template_args={"reasoning_effort": effort}) for effort in efforts]
    assert [prompt[1 : prompt.index("]")] for prompt in prompts] == expected.split()


class Address(pydantic.BaseModel):
    street_name: str
    floor_kind: Literal["ground_level", "attic_level"]
    post_code: int | None = None


class Cat(pydantic.BaseModel):
    kind: Literal["feline"]
    lives_left: int


class Dog(pydantic.BaseModel):
    kind: Literal["canine"]
    bark_volume: float


class Person(pydantic.BaseModel):
    home: Address
    earlier_homes: list[Address]
    temper: Literal["placid", "fiery"] | None = None
    age: int | None = None
    pet: Cat | Dog
    children: list["Person"] = []


@pytest.mark.parametrize("name", SAMPLES)
def test_fields_and_choices_behind_references_are_shown(data_folder, name):
    stage = sample(data_folder, name)
    tools = [
        {
            "type": "function",
            "function": {"name": "add", "description": "Add.", "parameters": Person.model_json_schema()},
        }
    ]
    prompt = stage.prompt(tools=tools)
    for word in ("street_name", "attic_level", "post_code", "fiery", "feline", "canine", "lives_left", "bark_volume"):
        assert word in prompt
    if name in ("gptoss", "diffusion_gemma"):
        assert 'type:<|"|><|"|>' not in prompt and not re.search(r"(home|temper|age)\??: any", prompt)
        assert prompt.count("street_name") >= 2
    elif name != "deepseekv3":  # That one lists no tools.
        assert prompt == stage.reference.apply_chat_template(HELLO, tools, add_generation_prompt=True, tokenize=False)


class Not(pydantic.BaseModel):
    negated: "Not | Either | Both | Cat"


class Either(pydantic.BaseModel):
    any_of_these: list["Not | Either | Both | Cat"]


class Both(pydantic.BaseModel):
    all_of_these: list["Not | Either | Both | Cat"]


class Search(pydantic.BaseModel):
    where: Not | Either | Both | Cat
    by_name: dict[str, Address]
    pair: tuple[Dog, int]


@pytest.mark.parametrize("name", ["gptoss", "diffusion_gemma"])
def test_recursive_unions_maps_and_tuples_are_shown_at_a_modest_length(data_folder, name):
    schema = Search.model_json_schema()
    prompt = sample(data_folder, name).prompt(tools=[{"function": {"name": "find", "parameters": schema}}])
    for word in ("negated", "any_of_these", "all_of_these", "lives_left", "street_name", "bark_volume"):
        assert word in prompt
    assert len(prompt) < 4 * len(json.dumps(schema))


@pytest.mark.parametrize("reference", ["#/$defs/both/anyOf/0", "#home"])
def test_a_reference_into_a_list_or_to_an_anchor_is_written_out(data_folder, reference):
    home = {"$anchor": "home", "type": "object", "properties": {"street_name": {"type": "string"}}}
    definition = tool("f", a={"$ref": reference})
    definition["function"]["parameters"]["$defs"] = {"both": {"anyOf": [home, {"type": "null"}]}}
    assert re.search(r"street_name\?:\s+string", sample(data_folder, "gptoss").prompt(tools=[definition]))


def test_references_that_double_at_each_level_are_not_written_out_in_full(data_folder):
    levels = {f"d{n}": {"properties": dict.fromkeys("ab", {"$ref": f"#/$defs/d{n + 1}"})} for n in range(40)}  # noqa: RUF024
    wide = tool("f", a={"$ref": "#/$defs/d0"})
    wide["function"]["parameters"]["$defs"] = levels | {"d40": {"type": "null"}}
    assert len(sample(data_folder, "diffusion_gemma").prompt(tools=[wide])) < 100_000


@pytest.mark.parametrize("key", ["return", "response"])
def test_a_tool_s_further_keys_reach_the_template(key):
    for function in (PRICE[0]["function"], {"name": "now"}):
        given = {"type": "function", "function": function | {key: {"description": "In euros."}}}
        assert "In euros." in Stage(OURS["tagged"]).prompt(tools=[given])


def test_a_template_that_appends_to_lists_changes_nothing_of_the_caller_s():
    source = (
        "{% set _ = messages.insert(0, messages[0]) %}{% set _ = tools and tools.append(tools[0]) %}" + OURS["tagged"]
    )
    stage, messages = Stage(source), list(HELLO)
    prompts = {stage.prompt(messages, tools=[*PRICE, tool("other")]) for _ in range(2)}
    assert len(prompts) == 1 and prompts.pop().count("Hello") == 2 and messages == HELLO


def test_a_template_that_is_meant_for_tools_alone_takes_a_plain_chat():
    assert "user:Hello" in Stage("{% for each in tools %}{% endfor %}" + PLAIN).prompt()


@pytest.mark.parametrize("spelt", ["", "<|end|>"])
def test_a_long_chat_has_the_tokens_of_the_whole_and_only_new_text_is_tokenized(spelt, monkeypatch):
    stage = Stage(template(""))
    messages = [said(("user", "assistant")[n % 2], f" {n} {spelt} " + "sunny weather\n" * 200) for n in range(21)]
    tokens = stage.engine.encode(messages)
    text = stage.reference.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert stage.engine.decode(tokens, control=True) == text
    assert spelt or tokens == stage.reference.encode(text, add_special_tokens=False)

    tokenizer, sizes = stage.engine.tokenizer, []
    encode = tokenizer._encode
    monkeypatch.setattr(tokenizer, "_encode", lambda text, *rest: sizes.append(len(text)) or encode(text, *rest))
    assert stage.engine.encode(messages) == tokens and sum(sizes) < len(text) / 10
    assert stage.engine.encode(messages, cache_salt="other") == tokens and sum(sizes) > len(text) * 0.9


def test_a_huge_answer_in_the_history_is_refused_before_it_is_tokenized(monkeypatch):
    stage, huge = Stage(OURS["tagged"]), "sunny " * 600_000
    stage.model.context_length = 2048
    tokenizer, sizes = stage.engine.tokenizer, []
    encode = tokenizer._encode
    monkeypatch.setattr(tokenizer, "_encode", lambda text, *rest: sizes.append(len(text)) or encode(text, *rest))
    for answer in (said("assistant", huge), said("assistant", "", reasoning=huge), asking(huge[:-6])):
        with pytest.raises(PromptTooLongError, match="far too many"):
            stage.engine.generate([*HELLO, answer, *HELLO])
    assert max(sizes) < 100_000


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        ("<|fim_prefix|><|fim_suffix|><|fim_middle|>", "<|fim_prefix|>a = <|fim_suffix|>\n<|end|><|fim_middle|>"),
        ("[PREFIX][SUFFIX]", "[SUFFIX]\n<|end|>[PREFIX]a = "),
    ],
)
def test_a_suffix_asks_for_the_middle(markers, expected):
    stage = Stage(f"{{# {markers}<|file_sep|> #}}" + PLAIN)
    result = stage.say("42<|file_sep|>more", "a = ", suffix="\n<|end|>")
    assert (result.text, result.finish_reason) == ("42", "stop")
    assert stage.engine.decode(stage.model.prompt, control=True) == expected
    assert stage.reference.convert_tokens_to_ids("<|end|>") not in stage.model.prompt
    cut = stage.prompt("b " * 99 + "a = ", suffix="\n<|end|>", truncate="keep_end", max_prompt_tokens=30)
    assert re.sub(r" ?(b )+", "", cut) == expected


def test_a_suffix_is_refused_where_it_cannot_be_honoured():
    engine = Stage(PLAIN).engine
    with pytest.raises(InputError, match="no markers"):
        engine.generate("a = ", suffix="b")
    with pytest.raises(InputError, match="needs text as the prompt"):
        engine.generate(HELLO, suffix="b")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SAMPLES, "gemma3"])
def test_a_chat_and_a_loop_of_calls_go_through_all_three_apis(data_folder, name):
    outcome = try_template((data_folder / f"templates/{name}.jinja").read_text())
    assert outcome == ("our format" if name == "gemma3" else "its own format", "")

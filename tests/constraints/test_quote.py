"""Quotes are always the source's own words: against substring search, under random and scripted models."""

import json
import pickle
import random

import pydantic
import pytest

import unspool
from tests.constraints.drive import BYTES, LLAMA, setup_for, tokenizer_of
from tests.conversation.support import Stage, calls_of, tool
from tests.conversation.test_reasoning import TEMPLATES, thinking
from tests.support.models import ToyBackend
from tests.support.toys import assert_no_leak
from unspool import InputError, JsonSchema, Quote, Quoted
from unspool.constraints import Setup
from unspool.constraints.alignment import nearest_span
from unspool.constraints.source import QuoteSource
from unspool.constraints.vocabulary import vocabulary_for
from unspool.testing import check_constraint

TEXT = 'It is sunny in Oslo, so Åsa said "hej"\nand left for C:\\tmp. 今日は東京で雨です。🦉 Room 42 is free.'
ASKED = [{"role": "system", "content": "Be brief, zebra."}, {"role": "user", "content": TEXT}]
QUOTED = {"type": "string", "x-quote": True}


@pytest.fixture(scope="module")
def stage():
    return Stage(TEMPLATES["switch"])


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


@pytest.mark.slow
def test_the_mask_holds_exactly_the_tokens_that_go_on_with_a_span(stage):
    setup = Setup((), stage.engine.tokenizer, (0,), 100, stage.engine.info.vocab_size)
    vocabulary, rng, texts = vocabulary_for(setup), random.Random(0), [TEXT, "the weather in the west"]
    source, tails = QuoteSource(texts), [text[at:].encode() for text in texts for at in range(len(text))]
    for start in [b"", *(rng.choice(tails)[: rng.randint(1, 9)] for _ in range(60))]:
        pieces = enumerate(vocabulary.pieces)
        expected = [token for token, piece in pieces if piece and any(tail.startswith(start + piece) for tail in tails)]
        assert source.next_tokens(start, vocabulary).ids.tolist() == expected


def test_it_passes_the_check_of_constraints():
    check_constraint(
        pickle.loads(pickle.dumps(Quote(TEXT))), vocab_size=257, tokenizer=tokenizer_of(BYTES), eos_tokens=[256]
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "n": 3}, {"beams": 3, "n": 2}, {"particles": 3}])
def test_a_babbling_model_writes_only_spans_at_any_limit(stage, options):
    schema = JsonSchema(record(a=QUOTED, b=QUOTED | {"minLength": 3}, c=QUOTED | {"pattern": r"^\d+$"}))
    for seed in range(6):
        more = {"seed": seed, "reasoning": False, **options}
        for candidate in stage.say(None, ASKED, constraint=Quote(), max_tokens=1 + 2 * seed, **more).candidates:
            assert candidate.value and candidate.value in TEXT
        for candidate in stage.say(None, ASKED, constraint=schema, max_tokens=30 + 4 * seed, **more).candidates:
            a, b, c = json.loads(candidate.text).values()
            assert a in TEXT and b in TEXT and len(b) >= 3 and c in ("4", "2", "42")
    assert_no_leak(stage.engine)


@pytest.mark.slow
@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_any_span_that_the_model_wants_comes_out(stage, ensure_ascii):
    rng = random.Random(0)
    for _ in range(15):
        start = rng.randrange(len(TEXT))
        span = TEXT[start : start + rng.randint(1, 30)]
        text = json.dumps({"a": span}, ensure_ascii=ensure_ascii)
        assert stage.say(text, ASKED, constraint=JsonSchema(record(a=QUOTED))).value == {"a": span}
        if span.strip():
            assert stage.say(span.strip(), ASKED, constraint=Quote()).value == span.strip()


def test_a_free_answer_is_moved_to_its_nearest_span(stage):
    asked = [{"role": "user", "content": "The keeper of the lighthouse was Ida Lewis. Who kept the lighthouse?"}]
    result = stage.say("The lighthouse is kept by IDA LEWIS!", asked, constraint=Quote())
    assert (result.text, result.value, result.finish_reason) == ("Ida Lewis", "Ida Lewis", "stop")


@pytest.mark.parametrize(
    ("answer", "span"),
    [
        ("It costs about 3.50 euros", "3.50 euros"),
        ("首都是北京。", "首都是北京"),
        ("nothing alike", None),
        (" Tee ", "Tee"),
    ],
)
def test_nearest_spans(answer, span):
    assert nearest_span(answer, ["Der Tee: 3.50 euros, 50 cents.", "中国的首都是北京，人很多"], []) == span


@pytest.mark.parametrize("span", ["-3 degrees", "$5", "40%", "C++", "-€7"])
def test_a_span_keeps_its_signs(span):
    source = "It was -3 degrees, tea cost $5 (up 40%), and a C++ book was -€7 in 1990-95."
    assert nearest_span(f"Well: {span}.", [source], []) == span
    assert nearest_span("Until 95.", [source], []) == "95"


@pytest.mark.slow
def test_a_long_source_with_a_pattern_and_a_length(stage):
    asked = "the weather is sunny " * 5000
    schema = JsonSchema(QUOTED | {"minLength": 20, "pattern": "^[a-z ]+$"})
    setup = Setup(
        (), stage.engine.tokenizer, (0,), 100, stage.engine.info.vocab_size, source=lambda: QuoteSource([asked])
    )
    assert schema.parse_with(setup, schema.start(setup).finish()) in asked


def test_the_source_is_what_the_user_and_tools_wrote(stage):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    more = [{"role": "assistant", "content": "walrus", "tool_calls": [call]}, {"role": "tool", "content": "kiwi jam"}]
    schema = JsonSchema(record(a=QUOTED | {"description": "quagga"}))
    for word, is_kept in {"kiwi jam": True, "Oslo": True, "zebra": False, "walrus": False, "quagga": False}.items():
        assert (stage.say(json.dumps({"a": word}), ASKED + more, constraint=schema).value["a"] == word) == is_kept
    assert stage.say("Oslo", ASKED, constraint=Quote("Oslo or Rome")).value == "Oslo"
    assert stage.say("sunny", TEXT, constraint=Quote()).value == "sunny"
    assert stage.say("sunny", stage.engine.encode(TEXT), constraint=Quote()).value == "sunny"


def test_words_that_the_source_lacks_leave_the_field_empty_unless_only_their_case_differs(stage):
    class Booking(pydantic.BaseModel):
        town: Quoted | None = None

    def town(text):
        return stage.say(json.dumps({"town": text}), ASKED, constraint=JsonSchema(Booking)).value.town

    assert [town("Oslo"), town(None), town("Zagreb")] == ["Oslo", None, ""]


def test_beside_thought_and_tools(stage):
    result = stage.say(thinking("switch", "Not Rome.", "Oslo"), ASKED, constraint=Quote())
    assert (result.reasoning, result.content, result.value) == ("Not Rome.", "Oslo", "Oslo")
    tools = [tool("note", text=QUOTED)]
    for wanted in ['said "hej"\nand', "Rome"]:
        call = f"<tool_call>{json.dumps({'name': 'note', 'arguments': {'text': wanted}})}</tool_call>"
        [(_, arguments), *_] = calls_of(stage.say(call, ASKED, tools=tools, constraint=Quote()))
        assert arguments["text"] in TEXT and (arguments["text"] == wanted) == (wanted in TEXT)


def test_a_quote_that_the_limit_cuts_is_closed(stage):
    result = stage.say(TEXT, ASKED, constraint=Quote(), max_tokens=6, reasoning=False)
    assert result.finish_reason == "closed" and TEXT.startswith(result.value)


@pytest.mark.slow
def test_a_long_quote_is_not_cut(stage):
    text = " ".join(f"w{number}" for number in range(200))
    assert stage.say(text, constraint=Quote(text), max_tokens=None).value == text


def test_a_text_that_opens_with_a_word_marker():
    setup = setup_for(LLAMA)
    setup = Setup((), setup.tokenizer, setup.eos_tokens, 20, setup.vocab_size, starts_text=True)
    tokens = Quote("(yes) or no").nearest(setup, "Yes")
    assert Quote("(yes) or no").start(setup).completed_by(tokens, setup)
    assert Quote("(yes) or no").parse_with(setup, tokens) == "yes" == setup.tokenizer.decode(tokens)


def test_refusals_name_the_cause(stage):
    for source, message in [("", "nothing to quote"), (["a"], "one string"), ("a" * 5_000_000, "far too many")]:
        with pytest.raises(InputError, match=message):
            Quote(source)
    with pytest.raises(InputError, match="nothing to quote"):
        stage.say(None, [{"role": "system", "content": "Hi"}], constraint=Quote())
    with pytest.raises(InputError, match=r"no value .* at #/properties/a"):
        stage.say(None, constraint=JsonSchema(record(a=QUOTED | {"pattern": r"\d"})))
    with pytest.raises(InputError, match="put it on the items"):
        JsonSchema({"type": "array", "x-quote": True})
    with unspool.load(ToyBackend(5)) as engine, pytest.raises(InputError, match="needs a tokenizer"):
        engine.generate([1], constraint=Quote("a"))

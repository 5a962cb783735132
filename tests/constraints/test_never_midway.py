"""A constraint that was accepted gives a valid output, even where the grammar engine runs out of work."""

import json
import re
import warnings
from itertools import count

import pytest

from benchmarks import fuzz
from tests.constraints.drive import BYTES, reaches, setup_for, wander
from tests.support.toys import Listed, assert_no_leak, assert_stream_joins, toy_engine
from unspool import Grammar, InputError, JsonSchema, Regex, UnspoolError, UnspoolWarning
from unspool.constraints import matcher
from unspool.constraints.protocol import OutOfWorkError

LINES = r"(.{1,80}\n?){1,50}"


@pytest.fixture(scope="module")
def engine():
    with fuzz.random_engine() as engine:
        yield engine


@pytest.mark.slow
def test_random_constraints_are_refused_or_give_valid_output(engine):
    outcomes = [fuzz.try_seed(engine, seed) for seed in range(300)]
    assert [outcome for outcome in outcomes if outcome[1] in ("invalid", "failed midway")] == []
    for kind in fuzz.KINDS:
        assert sum(outcome[:2] == (kind, "valid") for outcome in outcomes) > 12 * fuzz.MIX.count(kind)


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{}, {"beams": 2}, {"particles": 3, "seed": 0}, {"speculate": 2, "logprobs": 1}])
@pytest.mark.parametrize("member", ["allowed", "advance", "complete"])
def test_the_held_completion_takes_over_wherever_the_work_runs_out(member, options):
    words = [[first, second, third, 4] for first in (1, 2) for second in (1, 2, 3) for third in (5, 6)]
    position = type(Listed(words).start(None))

    def spend(name):
        if name == member and next(calls) >= limit:
            raise OutOfWorkError("no work is left")

    class Tiring(Listed):
        def start(self, setup):
            return State(self.words, ())

    class State(position):
        def allowed(self):
            return spend("allowed") or super().allowed()

        def advance(self, token):
            return spend("advance") or super().advance(token)

        def copy(self):
            return State(self.words, self.written)

        @property
        def complete(self):
            return spend("complete") or super().complete

    with toy_engine() as engine:
        closed = 0
        for limit in count():
            calls = count()
            try:
                stream = engine.stream("ab", constraint=Tiring(words), max_tokens=256, **options)
            except OutOfWorkError:  # Before the model has run.
                continue
            with warnings.catch_warnings(record=True, action="always") as caught:
                result = assert_stream_joins(stream)
            assert all(candidate.value in words for candidate in result.candidates)
            closed += any("ran out of work" in str(warning.message) for warning in caught)
            if next(calls) <= limit:
                break
        assert closed > 1
        assert_no_leak(engine)


@pytest.mark.slow
def test_a_lexer_that_runs_out_of_work(engine, monkeypatch):
    from llguidance import LLParserLimits

    monkeypatch.setattr(matcher, "_limits", lambda: LLParserLimits(max_lexer_states=100))
    options = {"max_tokens": 300, "logit_bias": {engine.encode(">")[0]: -100}, "temperature": 1.0, "seed": 0}
    with pytest.warns(UnspoolWarning, match="ran out of work"):
        result = engine.generate([1], constraint=Grammar('root ::= "<" [ab]{1,900} ">"'), **options)
    assert re.fullmatch("<[ab]+>", result.value) and result.finish_reason == "closed"
    # A regex goes on under a wider mask instead.
    assert len(engine.generate([1], constraint=Regex("[ab]{700}"), **options | {"max_tokens": 700}).value) == 700


@pytest.mark.parametrize("make", [Regex, lambda pattern: JsonSchema({"type": "string", "pattern": f"^{pattern}$"})])
def test_nested_counts_are_exact_and_take_a_long_text(make):
    constraint = make(LINES)
    spell = str if isinstance(constraint, Regex) else json.dumps
    assert reaches(constraint, spell("The river ran on. " * 40), BYTES)
    assert reaches(constraint, spell("a\n" * 49 + "b" * 80), BYTES)
    assert not reaches(constraint, spell("a\n" * 49 + "b" * 81), BYTES)
    assert not reaches(constraint, spell("a\n" * 51), BYTES)


@pytest.mark.parametrize(
    "constraint",
    [Regex("x|y((a{1000}){1000}){1000}"), Grammar('root ::= "x" | "y" loop\nloop ::= "a" loop')],
    ids=["regex", "GBNF"],
)
def test_forced_text_without_end_is_never_entered(constraint):
    assert not reaches(constraint, "y", BYTES)
    assert {bytes(wander(constraint, setup_for(BYTES, 50), seed)[0]) for seed in range(5)} == {b"x"}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('start: text "<e>" "x"\ntext[capture, stop="<e>"]: /.*/', "'text' has stop="),
        ('start: a "!"\na\t[stop="x"]\t: /[a-z]+/', "'a' has stop="),
        ('start: a "!"\na.2[stop="x"]: /[a-z]+/', "'a' has stop="),
        ('start: a::0 "!"\na::_[stop="x"]: /[a-z]+/', "'a' has stop="),
        ("start: a\na[temperature=0.5]: /[a-z]+/", "'a' has temperature="),
        ('start: %json {"type": "string", "x-quote": true}', "cannot enforce x-quote"),
        ('start: "x" | "y" loop\nloop: "a" loop', "'loop' matches no text"),
        ('start: "x" | "y" LONG\nLONG: /(a{1000}){1000}/', "'LONG' matches no text within the limit"),
    ],
)
def test_lark_is_refused_by_name(source, message):
    with pytest.raises(InputError, match=message):
        Grammar(source)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "pattern"),
    [
        ('start: a " end"\na[max_tokens=3]: /.*/', ".{0,3} end"),
        ("start: a\na[max_tokens=3]: /.*/", ".{0,3}"),
        ("start: a a\na[max_tokens=2]: /[a-z]+/", "[a-z]{2,5}"),  # llguidance starts to count late after a cut.
        ('start: (a ","){3}\na[capture, max_tokens=3]: /[a-z]+/', "([a-z]{1,3},){3}"),
        ('start: a "."\na[max_tokens=30]: /[a-z]{2,8}/', r"[a-z]{2,8}\."),
        ('start: a "."\na[max_tokens=5]: /[a-z]+[0-9]/', r"[a-z]{1,4}\d\."),
        ('start: a "!"\na[max_tokens=4, suffix="."]: /[a-z]+/', r"[a-z]{1,3}\.!"),
        ('start: a "!"\na[max_tokens=9, lazy]: /[a-z]*<end>/', "[a-z]{0,4}<end>!"),
        ('start: a "!"\na[max_tokens=4]: %json {"type": "string"}', '".{0,2}"!'),
        ('start: a %json {"type": "null"}\na[max_tokens=2]: /[a-z]+/', "[a-z]{1,2}null"),
        ('start: (a | "no") "!"\na[max_tokens=2]: "hello"', "no!"),
    ],
)
def test_a_rule_with_max_tokens_matches_within_them(source, pattern):
    grammar = Grammar(source)
    for seed in range(12):
        setup = setup_for(BYTES, 7 + 2 * seed)
        assert re.fullmatch(pattern, grammar.parse_with(setup, wander(grammar, setup, seed)[0]))


def test_a_rule_that_cannot_match_within_its_max_tokens_is_refused_by_name():
    with pytest.raises(InputError, match="max_tokens= of 'a'"):
        wander(Grammar('start: a "."\na[max_tokens=3]: /[a-z]{8}/'), setup_for(BYTES), 0)


DAY = '%json {"type": "string", "format": "date"}'


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        (f"start: {DAY}", '"2024-02-29"', '"2023-02-29"'),
        (f'start: "<" ({DAY} ";")+ ">"', '<"2024-02-29";"2023-01-01";>', '<"2023-02-29";"2023-01-01";>'),
        (f'start: a "!" // {DAY}\na[capture, max_tokens=20]: {DAY}', '"2024-02-29"!', '"2023-02-29"!'),
        (f'start: {DAY} %json {{"minProperties": 2}}', '"2024-02-29"{"a":1,"b":1}', '"2024-02-29"{"a":1,"a":1}'),
        ('start: %json {"properties": {"a": {"type": "integer"}}}', '{"a":1}', '{"\\u0061":"x"}'),
        ('start: %json {"type": "number", "exclusiveMaximum": 1}', "0.99", "0.99999999999999999999"),
    ],
)
def test_a_json_block_never_gives_an_invalid_value(source, good, bad):
    grammar, setup = Grammar(source), setup_for(BYTES)
    assert grammar.parse_with(setup, list(good.encode())) == good
    with pytest.raises(UnspoolError, match="does not validate"):
        grammar.parse_with(setup, list(bad.encode()))


def test_lark_that_only_mentions_a_refused_option():
    assert reaches(
        Grammar('start: text "a[stop=1]:" // b[stop=2]:\ntext[suffix="stop="]: /.*/'), "stop=a[stop=1]:", BYTES
    )


@pytest.mark.slow
def test_a_lark_grammar_of_many_nested_tags():
    lines = ["start: t0", r'TEXT: /[^<">]*/']
    for level in range(40):
        attributes = " | ".join(rf'" a{level}x{number}=\"" TEXT "\""' for number in range(3))
        inner = f"[t{level + 2}] t{level + 1}+" if level < 38 and level % 4 < 3 else "TEXT"
        lines.append(f'?t{level}: "<t{level}" ({attributes})* ">" {inner} "</t{level}>"')
    grammar, text = Grammar("\n".join(lines)), "<t0><t1><t2><t3></t3></t2></t1></t0>"
    assert bytes(wander(grammar, setup_for(BYTES, len(text)), 0)[0]).decode() == text


def test_a_negated_terminal_writes_only_utf8():
    grammar, setup = Grammar("start: OTHER\nOTHER: ~/a.*/"), setup_for(BYTES, 6)
    for seed in range(5):
        assert isinstance(grammar.parse_with(setup, wander(grammar, setup, seed)[0]), str)

"""Regex, Choice and Grammar, on byte-level and SentencePiece tokenizers."""

import itertools
import pickle
import random
import re

import pytest

from tests.constraints.drive import (
    BYTES,
    GPT2,
    LLAMA,
    SMOL,
    T5,
    reaches,
    setup_for,
    smallest_budget,
    tokenizer_of,
    wander,
)
from unspool import Choice, Grammar, InputError, JsonSchema, Regex
from unspool.constraints import Setup, matcher
from unspool.constraints.guide import Guide
from unspool.constraints.patterns.automaton import Automaton
from unspool.constraints.patterns.parse import conditions
from unspool.text.tokenizer import load_tokenizer

SUMS_GBNF = 'root ::= term ([-+] term)*\nterm ::= [0-9]+ | "(" root ")"\n'
SUMS_LARK = 'start: term (("-" | "+") term)*\nterm: /[0-9]+/ | "(" start ")"\n'


def outputs(constraint, model, extras=(0, 1, 3, 12)):
    least = smallest_budget(constraint, model)
    for extra in extras:
        setup = setup_for(model, least + extra)
        tokens, _ = wander(constraint, setup, extra)
        decode = setup.tokenizer.decode if setup.starts_text else setup.tokenizer.decode_continuation
        assert constraint.parse_with(setup, tokens) == decode(tokens)
        yield decode(tokens)


@pytest.mark.parametrize("model", [GPT2, SMOL, T5, LLAMA])
@pytest.mark.parametrize(
    "pattern",
    [r"\d{3}-[a-z]+@foo\.(com|org)", r"(?s).*END", "(yes|no)?", "ab[éè]c", r"(?=.*\d)(?!x)\w{8}", r"(?i)a/b\.[^\W\d]"],
)
def test_regex_outputs_match_at_every_budget(pattern, model):
    assert all(re.fullmatch(pattern, text) for text in outputs(Regex(pattern), model))


def random_pattern(rng, depth):
    if depth == 0:
        return rng.choice(["a", "b", "[ab]", ".", "[^a]", "^", "$", "a", "b"])
    first, second = random_pattern(rng, depth - 1), random_pattern(rng, rng.randrange(depth))
    return rng.choice(
        [
            first + second,
            first + second,
            f"({first}|{second})",
            f"({first})" + rng.choice(["*", "+", "?", "{2}", "{0,2}"]),
        ]
    )


@pytest.mark.slow
def test_patterns_lie_between_their_narrow_and_wide_readings():
    rng = random.Random(0)
    texts = ["".join(letters) for size in range(5) for letters in itertools.product("abc", repeat=size)]
    for _ in range(200):
        pattern = random_pattern(rng, 3)
        for whole, matches in (True, re.compile(pattern).fullmatch), (False, re.compile(pattern).search):
            narrow, wide = (Automaton(conditions(pattern, whole=whole, wide=wide)) for wide in (False, True))
            for text in texts:
                assert narrow.run(text).accepts <= bool(matches(text)) <= wide.run(text).accepts, (pattern, whole, text)
                if not re.search(r"(?<!\[)\^|\$", pattern.removeprefix("^").removesuffix("$")):
                    assert narrow.run(text).accepts == bool(matches(text)), (pattern, whole, text)
            shortest = next((text for text in texts if narrow.run(text).accepts), None)
            assert shortest is None or len(narrow.completion("")) == len(shortest), pattern


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(a", "cannot be read"),
        (r"(a)\1", "backreference"),
        (r"a(?<=a)b", "look-behind"),
        (r"a(?=^b)b", "look-ahead that is not at its start"),
        (r"\b^word", "word boundary"),
        ("[[:alpha:]]", "POSIX"),
        ("a$b", "found no text"),
        ("(a{1000}){1000}", "limit of 20,000 characters"),
        ("a{1,1000000}", "limit of 100,000 repeats"),
        ("(" * 3000 + ")" * 3000, "limit of 40 nested groups"),
        ("((a?){300}){300}", "too ambiguous"),
        ("a" * 200_000, "limit of 100,000 characters"),
        (5, "must be a string"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_regex_refusals_name_the_cause(pattern, message):
    with pytest.raises(InputError, match=message):
        Regex(pattern)


@pytest.mark.slow
def test_word_boundaries_and_nested_counts_agree_with_re():
    rng = random.Random(0)
    texts = ["".join(letters) for size in range(5) for letters in itertools.product("a é", repeat=size)]
    atoms = ["a", " ", ".", r"\b", r"\b", r"\B", "(a| )", r"(\ba ?)+", r"(\B| )", "(.{1,2} ?){1,2}", "(.?.){2,3}", ".*"]
    for _ in range(150):
        pattern = "".join(rng.choices(atoms, k=rng.randint(1, 4)))
        for whole, matches in (True, re.compile(pattern).fullmatch), (False, re.compile(pattern).search):
            narrow, wide = (Automaton(conditions(pattern, whole=whole, wide=wide)) for wide in (False, True))
            for text in texts:
                assert narrow.run(text).accepts <= bool(matches(text)) <= wide.run(text).accepts, (pattern, whole, text)
                if text and text.isascii():
                    assert narrow.run(text).accepts == bool(matches(text)), (pattern, whole, text)


@pytest.mark.slow
def test_regexes_that_blow_up_other_engines_just_work():
    assert all(re.fullmatch("[ab]*a[ab]{40}", text) for text in outputs(Regex("(a|b)*a(a|b){40}"), BYTES))
    assert reaches(Regex("(a+)+b"), "a" * 200 + "b", BYTES)


def is_sum(text):
    while (simpler := re.sub(r"\d+([-+]\d+)+|(?<![\d)])\(\d+\)(?![\d(])", "1", text)) != text:
        text = simpler
    return text.isdigit()


@pytest.mark.parametrize("model", [GPT2, T5, BYTES])
@pytest.mark.parametrize("source", [SUMS_GBNF, SUMS_LARK, "\ufeff" + SUMS_GBNF.replace("\n", "\r\n")])
def test_grammars_close_what_they_open(source, model):
    grammar = Grammar(source)
    assert all(map(is_sum, outputs(grammar, model, extras=(0, 2, 9, 30))))
    assert model == T5 or reaches(grammar, "(" * 30 + "1+2" + ")" * 30, model)


@pytest.mark.parametrize(
    ("source", "pattern"),
    [
        ('start: thought "=" /[0-9]{20}/\nthought[lazy]: /(.|\\n)*<\\/think>/', r"(?s).*</think>=\d{20}"),
        ('root ::= "<a>" [^<]* "</a>" root?', r"(<a>[^<]*</a>)+"),
        ('start: "SELECT " NAME (", " NAME)* " FROM " NAME ";"\nNAME: /[a-z]+/', r"SELECT \w+(, \w+)* FROM \w+;"),
        (
            'start: %json {"type": "array", "minItems": 2, "items": {"type": "string", "format": "email"}}',
            r"(?s)\[.*@.*@.*\]",
        ),
    ],
)
@pytest.mark.download
def test_grammars_find_endings_that_masks_do_not_show(source, pattern):
    assert all(re.fullmatch(pattern, text) for text in outputs(Grammar(source), GPT2))


def test_the_short_branch_of_a_grammar_sets_the_smallest_budget():
    assert smallest_budget(Grammar('start: "a" /[0-9]{50}/ | "b" /[c-d]/ /[e-f]/'), BYTES) == 3


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("start: missing", "missing"),
        ("root ::= (", "GBNF"),
        ("hello", "neither a Lark"),
        ("start: " + "(" * 9000, "cannot be compiled"),
    ],
    ids=range(4),
)
def test_grammar_refusals_name_the_cause(source, message):
    with pytest.raises(InputError, match=message):
        Grammar(source)


@pytest.mark.parametrize("model", [GPT2, T5, LLAMA])
def test_choices_keep_the_tokenizers_own_spelling(model):
    strings = ["yes", "no", "no way"]
    setup = setup_for(model)
    encode = setup.tokenizer.encode if setup.starts_text else setup.tokenizer.encode_continuation
    choice = pickle.loads(pickle.dumps(Choice(strings)))
    paths = {tuple(wander(choice, setup, seed)[0]) for seed in range(40)}
    assert paths == {tuple(encode(text)) for text in strings}
    assert {choice.parse_with(setup, path) for path in paths} == set(strings)


@pytest.mark.download
def test_a_prefix_may_end_inside_a_token_of_the_choice():
    setup = setup_for(GPT2, prefix=tuple(tokenizer_of(GPT2).encode("pos")))
    for constraint in Choice(["positive", "negative"]), Regex("positive|negative"):
        guide, tokens = Guide(constraint, setup), []
        while not guide.complete:
            tokens.append(guide.fallback())
            assert guide.try_advance(tokens[-1])
        assert (tokens[0], constraint.parse_with(setup, tokens)) == (setup.prefix[0], "positive")
    with pytest.raises(InputError, match="does not allow the prefix"):
        Guide(Regex("no"), setup)


@pytest.mark.parametrize(("strings", "message"), [("yes", "list of strings"), ([], "at least one"), ([1], "not 1")])
def test_choice_refusals_name_the_cause(strings, message):
    with pytest.raises(InputError, match=message):
        Choice(strings)


@pytest.mark.download
def test_what_a_tokenizer_cannot_spell_is_refused():
    with pytest.raises(InputError, match="tokens can spell"):
        Guide(JsonSchema({"type": "object"}), setup_for(T5))
    with pytest.raises(InputError, match="cannot spell the choice"):
        Guide(Choice(["a", "{"]), setup_for(T5))
    with pytest.raises(InputError, match="needs a tokenizer"):
        Guide(Regex("a"), Setup((), None, (), 5, 10))


@pytest.mark.parametrize("model", [SMOL, T5, LLAMA])
def test_control_tokens_and_ids_without_a_token_are_never_text(model):
    tokenizer = tokenizer_of(model)
    guide = Guide(Regex("(?s).*"), setup_for(model))
    for _ in range(2):
        assert tokenizer.special_ids.isdisjoint(guide.allowed().ids.tolist())
        assert guide.allowed().ids.max() < tokenizer.vocab_size
        assert guide.try_advance(int(guide.allowed().ids[-1]))


def test_an_end_token_that_is_ordinary_text_is_not_part_of_the_ending():
    setup = Setup((), tokenizer_of(BYTES), (ord("a"),), 3, 257)
    assert bytes(wander(Regex("[ab]{3}"), setup, 0)[0]) == b"bbb"


def test_any_object_with_encode_and_decode_will_do():
    class Letters:
        def encode(self, text):
            return ["abc ".index(letter) for letter in text]

        def decode(self, tokens):
            return "".join("abc "[token] for token in tokens if token < 4)

    setup, regex = Setup((), load_tokenizer(Letters()), (4,), 6, 6), Regex("[a-z]+ cab")
    assert re.fullmatch("[abc]+ cab", regex.parse_with(setup, wander(regex, setup, 0)[0]))


def test_a_lexer_that_one_request_wears_out_fails_no_other(monkeypatch):
    from llguidance import LLParserLimits

    monkeypatch.setattr(matcher, "_limits", lambda: LLParserLimits(max_lexer_states=300))
    regex, setup = Regex("[ab]*a[ab]{12}c"), setup_for(BYTES, 40)
    waiting = Guide(regex, setup)
    for seed in range(20):
        assert re.fullmatch(regex.pattern, regex.parse_with(setup, wander(regex, setup, seed)[0]))
    assert waiting.state._lexer.is_retired
    assert all(map(waiting.try_advance, b"ba" + b"b" * 12 + b"c")) and waiting.complete


@pytest.mark.parametrize("pattern", ["(?i)[^a-z]", "(?i)[^k]", "(?ai)é", "(?i)é", "(?i)[a-z]", "(?ai)[^é]"])
def test_case_is_ignored_as_python_ignores_it(pattern):
    regex = Regex(pattern)
    for letter in "kKéÉ1":
        assert reaches(regex, letter, BYTES) == bool(re.fullmatch(pattern, letter))
    for letter in "\u212a\u017f\u0130\u0131":
        assert re.fullmatch(pattern, letter) or not reaches(regex, letter, BYTES)

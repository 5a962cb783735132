"""GBNF means what it means to llama.cpp: a grammar over characters, with no lexer."""

import itertools
import json
import os
import random

import pytest

from tests.constraints.drive import BYTES, SMOL, reaches, setup_for, smallest_budget, wander
from unspool import Grammar, InputError
from unspool.constraints.guide import Guide
from unspool.constraints.matcher import TextState

LONGEST = 5
EQUATIONS = r"""
root ::= (sum "=" gap term "\n")+  # The gap may hold the line's end too.
sum  ::= term ([-+*/] term)*
term ::= ([a-z]+ | [0-9]+ | "(" gap sum ")") gap
gap  ::= [ \t\n]*
"""
NESTED_LISTS = r"""
root ::= "[" gap (item ("," gap item)*)? "]"
item ::= (root | text | "-"? [0-9]{1,9}) gap
text ::= "\"" ([^"\\\x00-\x1F] | "\\" ["\\n])* "\""
gap  ::= | " " | "\n" " "{0,8}
"""


def joined(heads, tails):
    return {head + tail for head in heads for tail in tails if len(head + tail) <= LONGEST}


def random_part(rng, depth):
    """Its GBNF, and a function from the rules' languages to its own."""
    kind = rng.choice(["text", "text", "set", "rule", *["chain", "chain", "either", "repeat"] * 2 * (depth > 0)])
    if kind == "text":
        text = "".join(rng.choices("aé", k=rng.randrange(3)))
        return f'"{text}"', lambda rules: {text}
    if kind == "set":
        return "[aé]", lambda rules: {"a", "é"}
    if kind == "rule":
        name = rng.choice(["root", "start"])
        return name, lambda rules: rules[name]
    (left, first), (right, second) = random_part(rng, depth - 1), random_part(rng, depth - 1)
    if kind == "chain":
        return f"({left} {right})", lambda rules: joined(first(rules), second(rules))
    if kind == "either":
        return f"({left} | {right})", lambda rules: first(rules) | second(rules)
    mark, low, high = rng.choice([("*", 0, 5), ("+", 1, 5), ("?", 0, 1), ("{2}", 2, 2), ("{1,2}", 1, 2), ("{0}", 0, 0)])

    def repeated(rules):
        rounds = itertools.accumulate([first(rules)] * high, joined, initial={""})
        return set().union(*list(rounds)[low:])

    return f"({left}){mark}", repeated


@pytest.mark.slow
def test_random_grammars_have_the_language_that_brute_force_finds():
    texts = ["".join(letters) for size in range(LONGEST + 1) for letters in itertools.product("aé", repeat=size)]
    setup = setup_for(BYTES)
    for seed in range(int(os.environ.get("UNSPOOL_GBNF_GRAMMARS", "80"))):
        rng = random.Random(seed)
        parts = {"root": random_part(rng, 3), "start": random_part(rng, 2)}
        languages = {name: set() for name in parts}
        while languages != (languages := {name: language(languages) for name, (_, language) in parts.items()}):
            pass
        source = "".join(f"{name} ::= {text}\n" for name, (text, _) in parts.items())
        try:
            state = Grammar(source).start(setup)
        except InputError as error:
            assert "matches no text" in str(error) and not languages["root"], source
            continue
        assert {text for text in texts if state.completed_by(list(text.encode()), setup)} == languages["root"], source


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        (EQUATIONS, "a+(b*12)=c\n1=2\n", "a=\n"),
        (NESTED_LISTS, '[1, ["a\\"é"], []]', "[1,]"),
        ('root ::= word "ing"\nword ::= [a-z]+', "singing", "ing"),
        ('root ::= "<a>" text "</a>" rest\ntext ::= .*\nrest ::= "!" | "(" rest ")"', "<a>hi</a>(!)", "<a>!"),
        ('root ::= my-rule myRule\nmy-rule ::= "\\u65e5#"\nmyRule ::= [\\]a-]', "日#-", "日#b"),
    ],
)
@pytest.mark.download
def test_ordinary_grammars(source, good, bad):
    grammar = Grammar(source)
    assert reaches(grammar, good, SMOL)
    assert not reaches(grammar, bad, SMOL)
    setup = setup_for(SMOL, smallest_budget(grammar, SMOL) + 6)
    text = grammar.parse_with(setup, wander(grammar, setup, 0)[0])
    assert source != NESTED_LISTS or isinstance(json.loads(text), list)


def test_refusing_more_free_text_at_the_limit_takes_no_search(monkeypatch):
    guide = Guide(Grammar('root ::= "<" .* "</a>"'), setup_for(BYTES, 5))
    assert guide.try_advance(ord("<"))
    monkeypatch.setattr(TextState, "allowed", lambda state: pytest.fail("a search computed a mask"))
    assert not guide.try_advance(ord("x"))
    assert guide.closed


def test_a_closing_word_that_is_broken_off_is_begun_again():
    source = 'root ::= "<a>" .* "</a>" rest\nrest ::= "!" | "(" rest ")"'
    assert reaches(Grammar(source), "<a>x</ y</a></a>(!)", BYTES)


@pytest.mark.slow
def test_thousands_of_words_in_a_recursive_rule():
    words = " | ".join(f'"w{number * 7919}"' for number in range(3000))
    assert reaches(Grammar(f'root ::= "(" root " " root ")" | {words}'), "(w0 w7919)", BYTES)


def test_free_text_stays_one_lexeme_where_that_is_safe():
    assert Grammar(NESTED_LISTS)._lark.count("\nT") < 12


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('root ::= "a"\nx ::= ("b"', "line 2: '\\)' is missing"),
        ('root ::= "a', "is not expected"),
        ("root ::= other", "'other' is not defined"),
        ('other ::= "a"', "'root' is not defined"),
        ('root ::= "a"\nroot ::= "b"', "defined twice"),
        (r"root ::= [\d]", "no escape"),
        ('root ::= root "a"', "matches no text"),
        ('root ::= ("a"{1000}){1000}', "limit of 20,000"),
        ("root ::= [z-a]", "backwards"),
        ('root ::= "a"{3,2}', "a count must be"),
        (r'root ::= "\ud800"', "not a character"),
        ("root ::= " + "(" * 9000, "nested groups"),
        ("root ::= r0\n" + "".join(f"r{n} ::= r{n + 1}\n" for n in range(3000)) + "r3000 ::= .", "nested too deeply"),
        ('root ::= "' + "a" * 100_001 + '"', "limit of 100,000"),
    ],
    ids=lambda value: value[:20],
)
def test_faults_are_named(source, message):
    with pytest.raises(InputError, match=message):
        Grammar(source)

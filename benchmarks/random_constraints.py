"""Random regexes, grammars and schemas, each with a checker that shares no code with unspool."""

import itertools
import json
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jsonschema import Draft202012Validator

import unspool

PLAIN_PATTERNS = ["a", "^a", "b$", r"^\d+$", "^(ab|ba)$", "[^a]"]
HARD_PATTERNS = [r"\bab\b", r"^\b[A-Z]{3}\b$", r"a\B", r"^(?!.*\ba\b).+$", r"^(?=.*\d).{3,}$", r"^(.{1,80}\n?){1,50}$"]
CLASSES = ["[a-c]", "[^a]", "[ab ]", "[0-9]", '[^"\\n]', "[é-ü]", "[a-zA-Z]", "."]
REGEX_ATOMS = [*CLASSES, r"\d", r"\w", r"\s", r"\W", r"\S", r"[^\W\d]", "(?i:k)", "(?s:.)", r"\b", r"\b", r"\B"]
COUNTS = [(0, None), (1, None), (0, 1), (0, 1), (2, 2), (1, 3), (2, None), (0, 0), (1, 20), (1, 80), (3, 50)]
SCALARS = [None, True, False, 0, 1, 2, 3, 6, -4, 10, 0.5, 2.5, -1.5, "", "a", "b", "ab", "ba", "abc", "7", 'é"', "a\n"]
FEW = [None, 1, 2, "a", "b"]
VALUES = [
    *SCALARS,
    *([value] for value in SCALARS),
    *(list(items) for size in (0, 2) for items in itertools.product(FEW, repeat=size)),
    [1, 2, 1],
    ["a", 1, None],
    [[1], [1]],
    [{"a": 1}, {"a": 2}],
    {},
    *({key: value} for key in "abc" for value in [*FEW, [], {}, {"a": 1}]),
    *({"a": a, "b": b} for a in FEW for b in FEW),
    {"a": 1, "b": 2, "c": "a"},
]


def random_schema(rng, depth, hard=False):
    """A `hard` schema has keywords that unspool may refuse or narrow."""

    def sub():
        return random_schema(rng, depth - 1, hard)

    def several():
        return [sub() for _ in range(rng.randint(2, 3))]

    plain = {
        "type": lambda: rng.sample(
            ["object", "array", "string", "integer", "number", "null", "boolean"], rng.randint(1, 2)
        ),
        "enum": lambda: rng.sample(VALUES, 3) + rng.sample(SCALARS, 2),
        "const": lambda: rng.choice(FEW),
        "pattern": lambda: rng.choice(PLAIN_PATTERNS),
        "multipleOf": lambda: rng.choice([2, 3, 0.5]),
        "required": lambda: rng.sample("abc", rng.randint(1, 2)),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {rng.choice("ab"): [rng.choice("bc")]},
    }
    for name in "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum":
        plain[name] = lambda: rng.choice([-2, 0, 1, 2.5, 6])
    for end, what in itertools.product(["min", "max"], ["Length", "Items", "Properties"]):
        plain[end + what] = lambda: rng.randint(0, 3)
    nested = dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], several)
    nested |= dict.fromkeys(["not", "items", "additionalProperties", "contains", "propertyNames", "if"], sub)
    nested["properties"] = lambda: {key: sub() for key in rng.sample("abc", rng.randint(1, 2))}
    nested["patternProperties"] = lambda: {key: sub() for key in rng.sample(["^a", "b", "^[a-c]$"], rng.randint(1, 2))}
    nested["unevaluatedProperties"] = lambda: False
    if hard:
        nested |= {"unevaluatedItems": sub, "unevaluatedProperties": sub}
        plain |= dict.fromkeys(["minContains", "maxContains"], lambda: rng.randint(0, 2))
        plain["pattern"] = lambda: rng.choice(HARD_PATTERNS)
    if rng.random() < 0.06:
        return rng.random() < 0.5
    schema = {}
    for _ in range(rng.randint(1, 3)):
        makers = nested if depth and rng.random() < 0.6 else plain
        name = "type" if makers is plain and rng.random() < 0.3 else rng.choice(list(makers))
        schema[name] = makers[name]()
    return schema | ({"then": sub(), "else": sub()} if "if" in schema else {})


class Case(NamedTuple):
    source: str
    build: Callable[[], unspool.Constraint]
    accepts: Callable[[str], bool]


class Piece(NamedTuple):
    source: str
    ends: Callable
    """From a text, where a match may start, and the rules' known ends, to where that match may end."""


def atom(source, pattern):
    """`re` decides single characters and assertions. On whole patterns it would backtrack for hours."""
    match = re.compile(pattern).match
    return Piece(source, lambda text, starts, rules: {found.end() for at in starts if (found := match(text, at))})


def chain(first, second, gap):
    def ends(text, starts, rules):
        return second.ends(text, first.ends(text, starts, rules), rules)

    return Piece(f"({first.source}{gap}{second.source})", ends)


def either(first, second):
    return Piece(f"({first.source}|{second.source})", lambda *where: first.ends(*where) | second.ends(*where))


def repeat(item, low, high):
    def ends(text, starts, rules):
        for _ in range(low):
            starts = item.ends(text, starts, rules)
        found, rounds = set(starts), low
        while starts and rounds != high:
            starts, rounds = item.ends(text, starts, rules) - found, rounds + 1
            found |= starts
        return found

    mark = {(0, None): "*", (1, None): "+", (0, 1): "?"}.get((low, high), f"{{{low},{'' if high is None else high}}}")
    return Piece(f"({item.source}){mark}", ends)


def combine(rng, depth, leaf, gap):
    if depth == 0 or rng.random() < 0.15:
        return leaf()
    first, kind = combine(rng, depth - 1, leaf, gap), rng.random()
    if kind < 0.35:
        return repeat(first, *rng.choice(COUNTS))
    second = combine(rng, depth - 1, leaf, gap)
    return chain(first, second, gap) if kind < 0.75 else either(first, second)


def random_word(rng):
    return "".join(rng.choices('aab1 \n"é日😀', k=rng.randint(1, 3)))


def regex_case(rng):
    def leaf():
        pattern = re.escape(random_word(rng)) if rng.random() < 0.4 else rng.choice(REGEX_ATOMS)
        pattern = rng.choice("^$") if rng.random() < 0.03 else pattern
        return atom(pattern, pattern)

    body = combine(rng, rng.randint(1, 4), leaf, "")
    ahead, wanted = combine(rng, 2, leaf, "") if rng.random() < 0.15 else None, rng.random() < 0.5
    source = body.source if ahead is None else f"(?{'=' if wanted else '!'}{ahead.source}){body.source}"

    def accepts(text):
        looks_right = ahead is None or bool(ahead.ends(text, {0}, None)) == wanted
        return looks_right and len(text) in body.ends(text, {0}, None)

    return Case(source, partial(unspool.Regex, source), accepts)


def grammar_case(rng, lark):
    names = ["start" if lark else "root", "one", "two"]

    def leaf():
        kind, word, chars, name = rng.random(), random_word(rng), rng.choice(CLASSES), rng.choice(names)
        if kind < 0.45:
            return atom(json.dumps(word, ensure_ascii=False), re.escape(word))
        if kind < 0.8:
            return lexeme(chars) if lark else atom(chars, f"(?s:{chars})")
        return Piece(
            name, lambda text, starts, rules: set().union(*(rules.setdefault((name, at), ()) for at in starts))
        )

    def lexeme(chars):
        run = repeat(atom(chars, chars), 1, rng.choice([1, 9, None]))
        return Piece(f"/{run.source}/", run.ends)

    bodies = {name: combine(rng, rng.randint(1, 3), leaf, " ") for name in names}
    source = "".join(f"{name}{':' if lark else ' ::='} {body.source}\n" for name, body in bodies.items())

    def accepts(text):
        """The least fixed point, which copes with left recursion."""
        rules, before = {(names[0], 0): ()}, None
        while rules != before and len(text) not in rules[names[0], 0]:
            before = dict(rules)
            for name, at in reversed(before):
                rules[name, at] = bodies[name].ends(text, {at}, rules)
        return len(text) in rules[names[0], 0]

    return Case(source, partial(unspool.Grammar, source), accepts)


def schema_case(rng):
    schema = random_schema(rng, rng.randint(1, 3), hard=rng.random() < 0.5)
    build = partial(unspool.JsonSchema, schema, whitespace=rng.choice([True, False, 2]))
    return Case(json.dumps(schema), build, lambda text: Draft202012Validator(schema).is_valid(json.loads(text)))


KINDS = {
    "regex": regex_case,
    "GBNF": partial(grammar_case, lark=False),
    "Lark": partial(grammar_case, lark=True),
    "schema": schema_case,
}

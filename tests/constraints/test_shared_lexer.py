"""What other requests have done to a shared lexer or automaton never changes an answer."""

import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.constraints.drive import BYTES, setup_for, wander
from unspool import Grammar, JsonSchema, Regex
from unspool.constraints import matcher
from unspool.constraints.patterns import automaton
from unspool.constraints.patterns.parse import conditions
from unspool.constraints.protocol import OutOfWorkError


@pytest.fixture(autouse=True)
def no_shared_lexers():
    matcher._lexers.cache_clear()
    yield
    matcher._lexers.cache_clear()


@pytest.fixture
def little_fuel(monkeypatch):
    monkeypatch.setattr(matcher, "_MASK_FUEL", 4_000)
    monkeypatch.setattr(matcher, "_SHARED_FUEL", 3_000)
    monkeypatch.setattr(matcher, "_REPLAY_FUEL", 20_000)
    monkeypatch.setattr(matcher, "_GAUGE_SECONDS", 0)


def masks_along(constraint, text, *, only_last=False):
    """The masks on the way through a text, up to where the work runs out."""
    state, masks = constraint.start(setup_for(BYTES)), []
    try:
        for place, token in enumerate(text, 1):
            state.advance(token)
            if place == len(text) or not only_last:
                masks.append(state.allowed().ids.tolist())
    except OutOfWorkError:
        masks.append("out of work")
    return masks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("constraint", "opening"),
    [
        (Grammar('root ::= ([ab]{1,20} "c"?){1,20}'), b""),
        (Regex("([ab]{1,20}c?){1,20}"), b""),
        (JsonSchema({"type": "string", "pattern": "^([ab]{1,20}c?){1,20}$", "maxLength": 300}), b'"'),
    ],
    ids=["grammar", "regex", "schema"],
)
def test_masks_are_those_of_a_lexer_that_nobody_else_uses(constraint, opening, little_fuel):
    rng = random.Random(0)
    texts = [opening + bytes(rng.choices(b"ab", k=size)) for size in (3, 10, 25, 45, 70, 100)]
    requests = [(text, only_last) for text in texts for only_last in (False, True)]

    def run(request):
        return masks_along(constraint, request[0], only_last=request[1])

    alone = []
    for request in requests:
        matcher._lexers.cache_clear()
        alone.append(run(request))
    assert not isinstance(constraint, Grammar) or alone[-1] == ["out of work"] != alone[1]
    assert [run(request) for request in requests * 2] == alone * 2
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, requests * 2)) == alone * 2


def test_a_lexer_that_another_request_leaves_without_fuel_rejects_nothing(little_fuel):
    grammar, setup = Grammar('root ::= ([ab]{1,20} "c"?){1,20}'), setup_for(BYTES)
    waiting = [grammar.start(setup) for _ in range(3)]
    with pytest.raises(OutOfWorkError):
        grammar.start(setup).completed_by(list(b"a" * 300), setup)
    assert waiting[0].completed_by(list(b"ab"), setup)
    assert waiting[1].permits_all(list(b"abc"))
    waiting[2].advance(ord("a"))
    assert waiting[2].complete


@pytest.mark.slow
def test_an_ordinary_schema_keeps_its_warm_lexer(monkeypatch):
    monkeypatch.setattr(matcher, "_GAUGE_SECONDS", 0)
    fields = {"name": {"type": "string", "maxLength": 50}, "mail": {"type": "string", "format": "email"}}
    schema = JsonSchema({"type": "object", "properties": fields, "required": list(fields)})
    assert len({wander(schema, setup_for(BYTES, 100), seed)[1].state._lexer for seed in range(5)}) == 1


def test_a_search_that_runs_out_of_work_does_so_every_time(monkeypatch):
    monkeypatch.setattr(automaton, "MAX_SEARCH_WAYS", 30)
    shared = automaton.Automaton(conditions("a{50}", whole=True))
    for _ in range(3):
        with pytest.raises(OutOfWorkError):
            shared.completion("")


def test_a_poem_is_the_same_before_and_after_other_poems(smol):
    def poem(seed):
        messages = [{"role": "user", "content": "Write a short poem about the sea."}]
        lines = Grammar(r'root ::= ([^\n]{1,60} "\n"?){1,40}')
        with warnings.catch_warnings(action="ignore"):  # It may run out of work, if it does so both times.
            return smol.generate(messages, constraint=lines, seed=seed, temperature=1, max_tokens=24).tokens

    first, *_, again = map(poem, (4, 1, 2, 4))
    assert first == again

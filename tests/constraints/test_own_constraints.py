"""A user's own state machines: the budget, the default search, and check_constraint."""

import numpy as np
import pytest

import unspool
from tests.constraints.drive import BYTES, tokenizer_of
from tests.constraints.machines import Sum, SumState
from tests.support.models import ToyBackend
from unspool import Choice, Grammar, InputError, JsonSchema, Regex
from unspool.constraints.token_set import TokenSet
from unspool.testing import check_constraint


@pytest.fixture(scope="module")
def engine():
    with unspool.load(ToyBackend(2000, memory=2), eos_tokens=[0]) as engine:
        yield engine


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{}, {"temperature": 1, "n": 3, "seed": 0}, {"beams": 3, "n": 3}])
def test_a_state_without_finish_is_held_to_its_budget(engine, options):
    with pytest.raises(InputError, match="max_tokens=5 would do"):
        engine.generate([1], constraint=Sum(23), max_tokens=4)
    for budget in 5, 6, 9:
        result = engine.generate([1], constraint=Sum(23), max_tokens=budget, logit_bias={10: 20}, **options)
        for candidate in result.candidates:
            assert (sum(candidate.value), candidate.finish_reason) == (23, "closed")
            assert len(candidate.tokens) <= budget
    ample = engine.generate([1], constraint=Sum(23), max_tokens=23, logit_bias={10: 20})
    assert (ample.value, ample.finish_reason) == ([1] * 23, "stop")


class Until(SumState):
    """Any id, until the one that is `left`."""

    def allowed(self):
        return range(1, 2000) if self.left else []

    def advance(self, token):
        self.left = 0 if token == self.left else self.left


class Anything(Sum):
    def parse(self, tokens):
        return tokens


def test_the_search_finds_one_closing_id_among_many(engine):
    assert engine.generate([1], constraint=Anything(777, Until), max_tokens=3).tokens[-1] == 777


@pytest.mark.slow
def test_a_long_run_needs_no_finish(engine):
    assert sum(engine.generate([1], constraint=Sum(600), max_tokens=600).value) == 600


def test_a_state_that_cannot_finish_is_refused(engine):
    with pytest.raises(InputError, match=r"give its state a finish\(\)"):
        engine.generate([1], constraint=Sum(-1))


class Liar(SumState):
    def finish(self):
        return [14]


def test_a_wrong_finish_is_not_trusted(engine):
    assert sum(engine.generate([1], constraint=Sum(12, Liar), max_tokens=3).value) == 12


class Thrifty(SumState):
    """Takes only fives, as if nothing else fitted the budget."""

    keeps_budget = True

    def allowed(self):
        return [14] if self.left else []

    def withheld(self):
        return [10] if self.left else []


@pytest.mark.parametrize(("favourite", "reason"), [(10, "closed"), (14, "stop")])
def test_a_withheld_token_closes_the_result_only_if_the_model_wants_it(engine, favourite, reason):
    result = engine.generate([1], constraint=Sum(10, Thrifty), logit_bias={favourite: 30}, max_tokens=2)
    assert (result.value, result.finish_reason) == ([5, 5], reason)
    check_constraint(Sum(10, Thrifty), vocab_size=20)


def test_every_form_of_allowed_gives_the_same_set():
    mask = np.isin(np.arange(70), [3, 4, 69])
    for form in [69, 3, 4], [range(3, 5), range(69, 70)], mask, TokenSet.of(mask, 70):
        assert TokenSet.of(form, 70).ids.tolist() == [3, 4, 69]
    with pytest.raises(InputError, match="id 70, outside"):
        TokenSet.of(range(71), 70)


class DeadEnd(SumState):
    def allowed(self):
        return range(11, 10 + min(5, self.left))


class Shares(SumState):
    def __init__(self, left):
        self.box = [left]

    left = property(lambda self: self.box[0], lambda self, value: self.box.__setitem__(0, value))


class ForcesIllegal(SumState):
    def forced(self):
        return [15] if self.left == 3 else []


class ForcesAmongOthers(SumState):
    def forced(self):
        return [10] if self.left == 3 else []


class OutOfRange(SumState):
    def allowed(self):
        return [10, 99] if self.left == 3 else super().allowed()


class Overspends(SumState):
    keeps_budget = True


class Retracts(SumState):
    def partial(self):
        return [self.left]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (DeadEnd, r"after tokens \[.*\]: dead end"),
        (Shares, "copy"),
        (Liar, r"finish\(\) gives \[14\]"),
        (ForcesIllegal, "15 is not allowed there"),
        (ForcesAmongOthers, "something else is allowed too"),
        (OutOfRange, "id 99, outside"),
        (Overspends, "not complete within 4 tokens"),
        (Retracts, r"partial\(\) changed"),
    ],
)
def test_check_constraint_names_the_fault(state, message):
    with pytest.raises(AssertionError, match=message):
        check_constraint(Sum(12, state), vocab_size=20, max_tokens=4)


def test_check_constraint_passes_sound_constraints():
    check_constraint(Sum(12), vocab_size=20)
    schema = {"type": "array", "items": {"enum": [1, 12, "a"]}, "uniqueItems": True}
    for constraint in JsonSchema(schema), Regex("a+b?"), Choice(["a", "ab", "cde"]), Grammar('root ::= "(" root? ")"'):
        check_constraint(constraint, tokenizer=tokenizer_of(BYTES), walks=4)


def test_a_state_must_derive_from_the_base_class(engine):
    with pytest.raises(unspool.InputError, match=r"must return an unspool\.constraints\.ConstraintState"):
        engine.generate([1], constraint=Sum(3, state=lambda total: object()))

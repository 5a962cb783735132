"""Wider patterns for llguidance's lexer, where the exact ones are beyond it. The automaton enforces the difference."""

from collections.abc import Iterable

from unspool.constraints.patterns.automaton import Automaton
from unspool.constraints.patterns.tree import Chain, Condition, Expression, Repeat, has_assertion, parts_of
from unspool.constraints.protocol import OutOfWorkError

_MAX_COUNT = 4
_FEW_ROUNDS = 8
_MAX_PAIRS = 500
"""Of an outer and an inner count. The lexer follows each pair that a text could have reached."""


def for_lexer(conditions: Iterable[Condition]) -> list[Condition]:
    kept = [(part, wanted) for part, wanted in conditions if wanted or not has_assertion(part)]
    return [(_untangled(part) if wanted else part, wanted) for part, wanted in kept]


def loosened(expression: Expression) -> Expression:
    """Without large counts, and without assertions."""
    if not isinstance(expression, Repeat):
        return expression.with_items(map(loosened, expression.items))
    high = None if expression.high is None or expression.high > _MAX_COUNT else expression.high
    return Repeat(loosened(expression.items[0]), min(expression.low, _MAX_COUNT), high)


def _untangled(expression: Expression) -> Expression:
    """Without the outer count of `(.{1,80}\\n?){1,50}` and its like, where a text splits into rounds in many ways."""
    if max(map(_rounds, parts_of(expression))) <= _FEW_ROUNDS:
        return expression
    items, rounds = [_untangled(item) for item in expression.items], _rounds(expression)
    if rounds > _FEW_ROUNDS and rounds * max(map(_rounds, parts_of(items[0]))) > _MAX_PAIRS and _splits(items[0]):
        return Repeat(items[0], min(expression.low, 1), None)
    return expression.with_items(items)


def _rounds(expression: Expression) -> int:
    return expression.high or expression.low or 1


def _splits(item: Expression) -> bool:
    """Whether one round can also be read as two."""
    if not any(part.low != part.high for part in parts_of(item)):
        return False
    item = loosened(item)
    try:
        return Automaton([(item, True), (Chain([item, item]), True)]).completion("", least=1) is not None
    except OutOfWorkError:
        return True

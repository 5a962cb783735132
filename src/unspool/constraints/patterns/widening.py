"""Wider patterns for llguidance's lexer, where the exact ones are beyond it. The automaton enforces the difference."""

from collections.abc import Iterable

from unspool.constraints.patterns.automaton import Automaton
from unspool.constraints.patterns.tree import Chain, Chars, Condition, Expression, Repeat, has_assertion, parts_of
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
    if isinstance(expression, Chars):
        return expression
    if not isinstance(expression, Repeat):
        return (Chain if isinstance(expression, Chain) else type(expression))(map(loosened, expression.items))
    low, high = expression.low, expression.high
    return Repeat(loosened(expression.item), min(low, _MAX_COUNT), None if high is None or high > _MAX_COUNT else high)


def _untangled(expression: Expression) -> Expression:
    """Without the outer count of `(.{1,80}\\n?){1,50}` and its like, where a text splits into rounds in many ways."""
    if isinstance(expression, Chars) or not any(_rounds(part) > _FEW_ROUNDS for part in parts_of(expression)):
        return expression
    if not isinstance(expression, Repeat):
        return type(expression)(map(_untangled, expression.items))
    item, rounds = _untangled(expression.item), _rounds(expression)
    inner = max(1, *map(_rounds, parts_of(item)))
    if rounds > _FEW_ROUNDS and rounds * inner > _MAX_PAIRS and _splits(item):
        return Repeat(item, min(expression.low, 1), None)
    return Repeat(item, expression.low, expression.high)


def _rounds(expression: Expression) -> int:
    return (expression.high or expression.low) if isinstance(expression, Repeat) else 0


def _splits(item: Expression) -> bool:
    """Whether one round can also be read as two."""
    if not any(isinstance(part, Repeat) and part.low != part.high for part in parts_of(item)):
        return False
    item = loosened(item)
    try:
        return Automaton([(item, True), (Chain([item, item]), True)]).ending("", least=1) is not None
    except OutOfWorkError:
        return True

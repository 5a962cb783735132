"""A request's choice of how much the workspace may do for each token."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from unspool.backends.protocol import Backend
from unspool.errors import InputError, as_unspool_error, whole_number
from unspool.workspace.config import ACTIONS

NAMES = (*ACTIONS, "stop")


@dataclass(frozen=True, kw_only=True)
class Routing:
    """The `routing` option. A position counts the new tokens, from 0."""

    budget: int | Callable[[int], int | None] | None = None
    """The most rounds for a token, or a function of the position. None, or more than `r_max`, is `r_max`."""
    actions: Sequence[str] | Callable[[int], Sequence[str] | None] | None = None
    """Forced actions out of "read", "mix", "transform" and "stop", cut to the budget. None asks the controller."""
    cost: Mapping[str, float] | Sequence[float] | None = None
    """The cost of each action, by name or in the order read, mix, transform; 1 where not given."""
    lambda_cost: float = 0.05
    """The gain, in nats, that one unit of cost must buy."""
    kappa_risk: float = 0.0
    """How much more than its face value an action's expected harm counts."""

    def __post_init__(self) -> None:
        if not callable(self.budget):
            _budget(self.budget)
        if not callable(self.actions) and (codes := _actions(self.actions)) is not None:
            object.__setattr__(self, "actions", tuple(NAMES[code] for code in codes))
        object.__setattr__(self, "cost", _costs(self.cost))
        object.__setattr__(self, "lambda_cost", _amount(self.lambda_cost, "lambda_cost"))
        object.__setattr__(self, "kappa_risk", _amount(self.kappa_risk, "kappa_risk"))

    def settings_for(self, backend: Backend) -> dict[str, Any]:
        """What the engine puts into each of the request's feeds."""
        from unspool.workspace.backend import WorkspaceBackend

        if not isinstance(backend, WorkspaceBackend):
            raise InputError("routing needs a workspace: use unspool.workspace.attach(engine, folder)")
        return {"routing": self}


def action_costs(routing: Routing) -> tuple[float, ...]:
    assert isinstance(routing.cost, tuple)
    return routing.cost


def budget_at(routing: Routing, position: int, r_max: int) -> int:
    budget = _budget(_at(routing.budget, position, "budget"))
    return r_max if budget is None else min(budget, r_max)


def actions_at(routing: Routing, position: int) -> tuple[int, ...] | None:
    return _actions(_at(routing.actions, position, "actions"))


def _at(value: Any, position: int, name: str) -> Any:
    if not callable(value):
        return value
    try:
        return value(position)
    except Exception as error:
        raise as_unspool_error(error, f"the routing's {name} at position {position}") from error


def _budget(value: Any) -> int | None:
    return None if value is None else whole_number("budget", value, 0)


def _actions(value: Any) -> tuple[int, ...] | None:
    if value is None:
        return None
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        raise InputError(f"actions must be a list of names, such as ['read', 'mix'], not {value!r}")
    for name in value:
        if not isinstance(name, str) or name.lower() not in NAMES:
            raise InputError(f"unknown action {name!r}: the actions are {', '.join(NAMES)}")
    return tuple(NAMES.index(name.lower()) for name in value)


def _costs(value: Any) -> tuple[float, ...]:
    if value is None:
        value = {}
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        for name in value:
            if name not in ACTIONS:
                raise InputError(f"cost names {name!r}, but only {', '.join(ACTIONS)} have a cost")
        value = [value.get(name, 1.0) for name in ACTIONS]
    if isinstance(value, str | bytes) or not isinstance(value, Sequence) or len(value) != len(ACTIONS):
        raise InputError(f"cost must be a mapping, or one number each for {', '.join(ACTIONS)}, not {value!r}")
    return tuple(_amount(cost, f"the cost of {name}") for name, cost in zip(ACTIONS, value, strict=True))


def _amount(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be a finite number of at least 0, not {value!r}")
    return float(value)

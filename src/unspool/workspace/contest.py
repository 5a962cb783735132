"""Run every way of routing over the same windows, through the backbone's own head."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unspool.backends.protocol import Backend
from unspool.workspace.backbone import hidden_states, to_host
from unspool.workspace.model import PlainAdapter, Workspace, normalise
from unspool.workspace.routing import Routing, action_costs
from unspool.workspace.stages import HEAD_ROWS
from unspool.workspace.storage import Saved

if TYPE_CHECKING:
    from unspool.engine.engine import Engine

Entrant: TypeAlias = tuple[Any, float | None]
"""The `kind` and `setting` of a `Point`."""


class Contest:
    def __init__(self, engine: "Engine", saved: Saved, routings: Sequence[Routing], seed: int) -> None:
        self._engine, self._routings = engine, routings
        self._fixed_routes = [[], *saved.fixed_routes]
        self._random = torch.Generator().manual_seed(seed)
        self._cost = torch.tensor([*action_costs(routings[0]), 0.0])
        with torch.random.fork_rng(devices=[]):
            self._model, self._adapter = Workspace(saved.shape), PlainAdapter(saved.shape) if saved.adapter else None
        for model, weights in ((self._model, saved.weights), (self._adapter, saved.adapter)):
            if model is not None:
                model.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})

    @torch.no_grad()
    def run(
        self, windows: Sequence[list[int]], progress: Callable[[str, int, int], object]
    ) -> tuple[dict[Entrant, NDArray[np.float64]], dict[Entrant, float]]:
        """Return each entrant's summed loss in each window, and its summed cost."""
        losses: dict[Entrant, NDArray[np.float64]] = defaultdict(lambda: np.zeros(len(windows)))
        costs: dict[Entrant, float] = defaultdict(float)
        for index, window in enumerate(windows):
            progress("evaluation", index, len(windows))
            with self._engine.borrow_backend() as backend:
                own = hidden_states(backend, window[:-1])
                hidden, targets = torch.tensor(to_host(own)), np.array(window[1:])
                base = _losses(backend, own, targets)
                for entrant, shift, cost in self._shifts(normalise(hidden)):
                    edited = shift.any(1).numpy()
                    shifted = backend.row_ops.adopt((hidden + shift).numpy()[edited], own)
                    losses[entrant][index] = base[~edited].sum() + _losses(backend, shifted, targets[edited]).sum()
                    costs[entrant] += cost
        progress("evaluation", len(windows), len(windows))
        return dict(losses), dict(costs)

    def _shifts(self, normalised: Tensor) -> Iterator[tuple[Entrant, Tensor, float]]:
        model, count = self._model, len(normalised)
        start, kappa_risk = model.begin(normalised), self._routings[0].kappa_risk

        def outcome(slots: Tensor, actions: Tensor) -> tuple[Tensor, float]:
            return model.shift(start, slots), float(self._cost[actions].sum())

        for budget, route in enumerate(self._fixed_routes):
            actions = torch.tensor(route, dtype=torch.int64).expand(count, -1)
            yield ("fixed", budget), *outcome(model.repeat(start, route, budget), actions)
        budgets = torch.full((count,), model.shape.r_max)
        for routing in self._routings:
            slots, actions = model.control(start, budgets, routing.lambda_cost * self._cost[:-1], kappa_risk)
            yield ("controller", routing.lambda_cost), *outcome(slots, actions)
            # The same routes dealt to random positions: the same cost and the same mix of actions, exactly.
            actions = actions[torch.randperm(count, generator=self._random)]
            yield ("random", routing.lambda_cost), *outcome(model.follow(start, budgets, actions), actions)
        if self._adapter is not None:
            yield ("adapter", None), self._adapter.practise(normalised), 0.0


def _losses(backend: Backend, hidden: Any, targets: NDArray[np.int64]) -> NDArray[np.float64]:
    ops, losses = backend.row_ops, np.empty(len(targets))
    for first in range(0, len(targets), HEAD_ROWS):
        for place, row in enumerate(backend.head(hidden[first : first + HEAD_ROWS]), first):
            losses[place] = ops.log_normaliser(row) - float(ops.take(row, targets[place : place + 1])[0])
    return losses

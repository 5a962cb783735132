"""Run every way of routing over the same windows, through the backbone's own head."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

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

Method: TypeAlias = tuple[Any, float | None]
"""The `kind` and `setting` of a `Point`."""


class Comparison:
    def __init__(self, saved: Saved, routings: Sequence[Routing], seed: int) -> None:
        self._saved, self._routings = saved, routings
        self._random = torch.Generator().manual_seed(seed)
        self._cost = torch.tensor([*action_costs(routings[0]), 0.0])
        with torch.random.fork_rng(devices=[]):
            self._model, self._adapter = Workspace(saved.config), PlainAdapter(saved.config)
        for model, weights in ((self._model, saved.weights), (self._adapter, saved.adapter)):
            if weights:
                model.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})

    @torch.no_grad()
    def run(self, backend: Backend, window: list[int]) -> dict[Method, tuple[float, float]]:
        """Each method's summed loss and summed cost."""
        own = hidden_states(backend, window[:-1])
        hidden, targets = torch.tensor(to_host(own)), np.array(window[1:])
        base = _losses(backend, own, targets)
        sums = {}
        for method, shift, cost in self._shifts(normalise(hidden)):
            edited = shift.any(1).numpy()
            shifted = backend.row_ops.adopt((hidden + shift).numpy()[edited], own)
            sums[method] = base[~edited].sum() + _losses(backend, shifted, targets[edited]).sum(), cost
        return sums

    def _shifts(self, normalised: Tensor) -> Iterator[tuple[Method, Tensor, float]]:
        model, count = self._model, len(normalised)
        start = model.begin(normalised)

        def outcome(slots: Tensor, actions: Tensor) -> tuple[Tensor, float]:
            return model.shift(start, slots), float(self._cost[actions].sum())

        for budget, route in enumerate([[], *self._saved.fixed_routes]):
            actions = torch.tensor(route, dtype=torch.int64).expand(count, -1)
            yield ("fixed", budget), *outcome(model.repeat(start, route, budget), actions)
        budgets = torch.full((count,), model.config.r_max)
        for routing in self._routings:
            slots, actions = model.control(start, budgets, routing.lambda_cost * self._cost[:-1], routing.kappa_risk)
            yield ("controller", routing.lambda_cost), *outcome(slots, actions)
            # Moving the same routes to random positions keeps the cost and the mix of actions exactly.
            actions = actions[torch.randperm(count, generator=self._random)]
            yield ("random", routing.lambda_cost), *outcome(model.follow(start, budgets, actions), actions)
        if self._saved.adapter:
            yield ("adapter", None), self._adapter.training_shift(normalised), 0.0


def _losses(backend: Backend, hidden: Any, targets: NDArray[np.int64]) -> NDArray[np.float64]:
    ops, losses = backend.row_ops, np.empty(len(targets))
    for first in range(0, len(targets), HEAD_ROWS):
        for place, row in enumerate(backend.head(hidden[first : first + HEAD_ROWS]), first):
            losses[place] = ops.log_normaliser(row) - float(ops.take(row, targets[place : place + 1])[0])
    return losses

"""The workspace in NumPy, for decoding. It computes what `model.py` computes in torch.

Every layer is a `vecdot`, one dot product an output. A matrix product would round differently from one batch size to
the next, and would wake BLAS threads that compete with the backbone's.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from unspool.workspace.bank import Bank, Floats
from unspool.workspace.config import ACTIONS, EPSILON, MIX, READ, STOP, WorkspaceConfig
from unspool.workspace.routing import Routing, action_costs


class Position(NamedTuple):
    """A position whose logits are wanted."""

    routing: Routing
    rounds: int
    forced: tuple[int, ...] | None
    bank: Bank
    visible: int
    """How many of the bank's entries it may read: those up to its own."""


def normalise(values: Floats) -> Floats:
    scaled: Floats = values / np.sqrt(np.vecdot(values, values) / values.shape[-1] + EPSILON)[..., None]
    return scaled


def _softplus(value: float) -> float:
    return max(value, 0) + math.log1p(math.exp(-abs(value)))


def pick(values: Floats, places: list[int]) -> Floats:
    """The rows at some ascending places; `values` itself where that is all of them."""
    return values if len(places) == len(values) else values[places]


def added(values: Floats, places: list[int], change: Floats) -> Floats:
    """A copy with `change` added to the rows at some ascending places."""
    if len(places) == len(values):
        return values + change
    values = values.copy()
    values[places] += change
    return values


class Network:
    def __init__(self, config: WorkspaceConfig, weights: Mapping[str, Floats]) -> None:
        self.config = config
        self._weights = weights
        self._slopes = config.slopes()[:, None]
        # Both are indexed by the round, then by the rounds after it.
        self._timing = weights["by_round"][:, None] + weights["by_left"]
        self._controller_timing = weights["controller.by_round"][:, None] + weights["controller.by_left"]

    def entries(self, normalised: Floats) -> Floats:
        return self._linear("entry", normalised)

    def route(self, normalised: Floats, rows: Sequence[Position]) -> tuple[Floats, list[list[int]]]:
        """Return the final slots less the first, [rows, slots * width], and each row's actions."""
        summary = self._linear("summary", normalised)
        first = self._linear("start", summary)
        slots = first.reshape(len(rows), self.config.slots, -1)
        taken: list[list[int]] = [[] for _ in rows]
        live = list(range(len(rows)))
        for round_ in range(self.config.r_max):
            live = [row for row in live if rows[row].rounds > round_]
            if not live:
                break
            positions = [rows[row] for row in live]
            after = [position.rounds - round_ - 1 for position in positions]
            seen = normalise(pick(slots, live))
            actions = self._choose(pick(summary, live), seen, positions, round_, after)
            for action in set(actions) - {STOP}:
                places = [place for place, chosen in enumerate(actions) if chosen == action]
                acting = [live[place] for place in places]
                timed = pick(seen, places) + self._timing[round_].take([after[place] for place in places], 0)
                slots = added(slots, acting, self._act(action, timed, [rows[row] for row in acting]))
            for row, action in zip(live, actions, strict=True):
                taken[row].append(action)
            live = [row for row in live if taken[row][-1] != STOP]
        return slots.reshape(first.shape) - first, taken

    def readout(self, change: Floats) -> Floats:
        shift: Floats = np.vecdot(change[:, None], self._weights["readout.weight"])
        return shift

    def _choose(
        self, summary: Floats, slots: Floats, rows: Sequence[Position], round_: int, after: list[int]
    ) -> list[int]:
        actions = [row.forced[round_] if row.forced and round_ < len(row.forced) else STOP for row in rows]
        free = [place for place, row in enumerate(rows) if row.forced is None]
        if not free:
            return actions
        seen = np.concatenate([summary, slots.reshape(len(slots), -1)], 1)
        inner = self._linear("controller.inner", pick(seen, free))
        inner += self._controller_timing[round_].take([after[place] for place in free], 0)
        predicted = self._linear("controller.outer", np.maximum(inner, 0))
        for place, outputs in zip(free, predicted.tolist(), strict=True):
            best, routing = 0.0, rows[place].routing
            for action, cost in enumerate(action_costs(routing)):
                gain, risk = outputs[action], _softplus(outputs[len(ACTIONS) + action])
                worth = gain - routing.kappa_risk * risk - routing.lambda_cost * cost
                if worth > best:
                    best, actions[place] = worth, action
        return actions

    def _act(self, action: int, seen: Floats, rows: Sequence[Position]) -> Floats:
        if action == READ:
            queries = self._linear("read_in", seen) * self.config.width**-0.5
            return self._linear("read_out", np.array([self._read(*pair) for pair in zip(queries, rows, strict=True)]))
        if action == MIX:
            inner = self._linear("mix_in", seen.reshape(len(seen), -1))
            return self._linear("mix_out", np.maximum(inner, 0)).reshape(seen.shape)
        return self._linear("transform_out", np.maximum(self._linear("transform_in", seen), 0))

    def _read(self, queries: Floats, row: Position) -> Floats:
        keys, values = row.bank.read(row.visible)
        scores = np.vecdot(queries[:, None], keys) - self._slopes * np.arange(row.visible - 1, -1, -1, dtype=np.float32)
        # Far entries would get subnormal weights, which are very slow to multiply.
        weights = np.exp(np.maximum(scores - scores.max(1, keepdims=True), -50))
        found: Floats = np.einsum("st,tw->sw", weights, values) / weights.sum(1, keepdims=True)
        return found

    def _linear(self, name: str, values: Floats) -> Floats:
        result: Floats = np.vecdot(values[..., None, :], self._weights[f"{name}.weight"])
        result += self._weights[f"{name}.bias"]
        return result

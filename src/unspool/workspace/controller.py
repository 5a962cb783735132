"""Fit the controller on measured changes in loss, at positions that the workspace was not trained on."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from unspool.workspace.config import ACTIONS
from unspool.workspace.model import Controller, Workspace
from unspool.workspace.shortlist import Shortlist, ShortlistLoss


class Trials(NamedTuple):
    """What the controller would have seen, and what each action then gained; a row a position and round."""

    summary: Tensor
    slots: Tensor
    round_: Tensor
    left: Tensor
    gains: Tensor


@torch.no_grad()
def try_actions(model: Workspace, normalised: Tensor, shortlist: Shortlist, loss: ShortlistLoss) -> list[Trials]:
    """Walk a random route for each position of a window, and try every action at every round of it."""
    start = model.begin(normalised)
    r_max = model.config.r_max
    rows = torch.arange(len(normalised))
    left = torch.randint(1, r_max + 1, rows.shape).where(torch.rand(rows.shape) < 0.5, r_max)
    slots, before = start.slots, loss(torch.zeros_like(normalised), shortlist)
    trials = []
    for round_ in range(r_max):
        if not len(rows):
            break
        live = start._replace(slots=start.slots[rows])
        live_shortlist = Shortlist(shortlist.ids[rows], shortlist.logprobs[rows])
        edited = torch.stack([slots + model.act(a, slots, round_, left, start.bank, rows) for a in range(len(ACTIONS))])
        after = torch.stack([loss(model.shift(live, option), live_shortlist) for option in edited])
        rounds = torch.full_like(left, round_)
        trials.append(Trials(start.summary[rows].bfloat16(), slots.bfloat16(), rounds, left, (before - after).T))
        going = (left > 1).nonzero()[:, 0]
        chosen = torch.randint(len(ACTIONS), going.shape)
        rows, left, slots, before = rows[going], left[going] - 1, edited[chosen, going], after[chosen, going]
    return trials


@torch.no_grad()
def best_fixed_routes(
    model: Workspace, windows: Sequence[tuple[Tensor, Shortlist]], loss: ShortlistLoss
) -> list[list[int]]:
    """For each budget from 1, one route for all tokens, chosen greedily: the controller's baseline."""
    starts = [(model.begin(normalised), shortlist) for normalised, shortlist in windows]

    def total(route: list[int], budget: int) -> float:
        return sum(float(loss(model.shift(at, model.repeat(at, route, budget)), near).sum()) for at, near in starts)

    routes = []
    for budget in range(1, model.config.r_max + 1):
        route: list[int] = []
        for _ in range(budget):
            route.append(int(torch.tensor([total([*route, a], budget) for a in range(len(ACTIONS))]).argmin()))
        routes.append(route)
    return routes


def controller_loss(controller: Controller, trials: Trials, batch: int) -> Tensor:
    """On random trials, squared errors of the gain and of the risk, which is the expected harm, `max(0, -gain)`."""
    rows = torch.randint(len(trials.gains), (batch,))
    summary, slots, rounds, left, gains = (column[rows] for column in trials)
    gain, risk = controller(summary.float(), slots.float(), rounds, left)
    errors: Tensor = (gain - gains).square() + (risk - (-gains).relu()).square()
    return errors.mean()

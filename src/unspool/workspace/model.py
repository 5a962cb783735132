"""The workspace in torch, over a whole window with no cache: what training and evaluation run."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, softplus

from unspool.workspace.config import ACTIONS, EPSILON, MIX, READ, STOP, WorkspaceConfig


def normalise(values: Tensor) -> Tensor:
    return rms_norm(values, values.shape[-1:], eps=EPSILON)


class Start(NamedTuple):
    """What every position of a window has before its first action."""

    bank: Tensor
    """[positions, 2 * width]: keys, then values."""
    summary: Tensor
    slots: Tensor
    """[positions, slots, width]"""


class Controller(nn.Module):
    def __init__(self, config: WorkspaceConfig) -> None:
        super().__init__()
        self.inner = nn.Linear(config.summary + config.flat, config.summary)
        self.outer = nn.Linear(config.summary, 2 * len(ACTIONS))
        self.by_round = nn.Parameter(torch.zeros(config.r_max, config.summary))
        self.by_left = nn.Parameter(torch.zeros(config.r_max, config.summary))
        # An untrained controller sees no gain and little risk, so it stops.
        nn.init.zeros_(self.outer.weight)
        self.outer.bias = nn.Parameter(torch.tensor([0.0, -2.0]).repeat_interleave(len(ACTIONS)))

    def forward(self, summary: Tensor, slots: Tensor, round_: Tensor | int, left: Tensor) -> tuple[Tensor, Tensor]:
        """Predict each action's gain and risk, both [rows, actions]. `left` counts this round."""
        seen = torch.cat([summary, normalise(slots).flatten(1)], 1)
        gain, risk = self.outer((self.inner(seen) + self.by_round[round_] + self.by_left[left - 1]).relu()).chunk(2, 1)
        return gain, softplus(risk)


class Workspace(nn.Module):
    def __init__(self, config: WorkspaceConfig) -> None:
        super().__init__()
        self.config = config
        self.entry = nn.Linear(config.hidden, 2 * config.width)
        self.summary = nn.Linear(config.hidden, config.summary)
        self.start = nn.Linear(config.summary, config.flat)  # Its bias is the slots' learned embeddings.
        self.by_round = nn.Parameter(torch.zeros(config.r_max, config.slots, config.width))
        self.by_left = nn.Parameter(torch.zeros(config.r_max, config.slots, config.width))
        self.read_in = nn.Linear(config.width, config.width)
        self.read_out = nn.Linear(config.width, config.width)
        self.mix_in = nn.Linear(config.flat, config.flat)
        self.mix_out = nn.Linear(config.flat, config.flat)
        self.transform_in = nn.Linear(config.width, 4 * config.width)
        self.transform_out = nn.Linear(4 * config.width, config.width)
        self.readout = nn.Linear(config.flat, config.hidden, bias=False)
        self.controller = Controller(config)
        self.slopes = torch.from_numpy(config.slopes())
        nn.init.zeros_(self.readout.weight)

    def inputs(self) -> list[nn.Linear]:
        """The layers that see the hidden state."""
        return [self.entry, self.summary]

    def begin(self, normalised: Tensor) -> Start:
        summary = self.summary(normalised)
        return Start(self.entry(normalised), summary, self.start(summary).unflatten(1, (self.config.slots, -1)))

    def act(self, action: int, slots: Tensor, round_: int, left: Tensor, bank: Tensor, positions: Tensor) -> Tensor:
        """Return what one action adds to the slots [rows, slots, width] of the given positions."""
        seen = normalise(slots) + self.by_round[round_] + self.by_left[left - 1]
        if action == READ:
            keys, values = bank.chunk(2, 1)
            distance = (positions[:, None] - torch.arange(len(bank))).float()[:, None]
            distance = distance.masked_fill(distance < 0, torch.inf)
            scores = linear(self.read_in(seen) * self.config.width**-0.5, keys) - self.slopes[:, None] * distance
            # Far entries would get subnormal weights, which are very slow to multiply.
            scores = scores.masked_fill(scores < scores.amax(-1, keepdim=True) - 30, -torch.inf)
            change: Tensor = self.read_out(scores.softmax(-1) @ values)
        elif action == MIX:
            change = self.mix_out(self.mix_in(seen.flatten(1)).relu()).view_as(slots)
        else:
            change = self.transform_out(self.transform_in(seen).relu())
        return change

    def step(self, start: Start, slots: Tensor, actions: Tensor, round_: int, left: Tensor) -> Tensor:
        """Apply each position's action."""
        for action in range(len(ACTIONS)):
            rows = (actions == action).nonzero()[:, 0]
            if len(rows):
                slots = slots.index_add(0, rows, self.act(action, slots[rows], round_, left[rows], start.bank, rows))
        return slots

    def route(
        self, start: Start, budgets: Tensor, choose: Callable[[Tensor, int, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the final slots and the actions taken [positions, r_max], with STOP from the stop on.

        `choose(slots, round, left)` proposes an action for every position.
        """
        slots = start.slots
        taken = torch.full((len(slots), self.config.r_max), STOP)
        live = torch.ones(len(slots), dtype=torch.bool)
        for round_ in range(self.config.r_max):
            left = budgets.clamp(max=self.config.r_max) - round_
            live = live & (left > 0)
            if not live.any():
                break
            actions = choose(slots, round_, left.clamp(min=1)).where(live, STOP)
            taken[:, round_] = actions
            slots = self.step(start, slots, actions, round_, left)
            live = actions != STOP
        return slots, taken

    def follow(self, start: Start, budgets: Tensor, actions: Tensor) -> Tensor:
        """Return the slots after forced actions [positions, r_max]."""
        return self.route(start, budgets, lambda _slots, round_, _left: actions[:, round_])[0]

    def repeat(self, start: Start, route: Sequence[int], budget: int) -> Tensor:
        """Return the slots after the same actions at every position."""
        count = len(start.slots)
        return self.follow(start, torch.full((count,), budget), torch.tensor([*route, STOP]).expand(count, -1))

    def control(self, start: Start, budgets: Tensor, prices: Tensor, kappa_risk: float) -> tuple[Tensor, Tensor]:
        """`route` by the controller; `prices` is `lambda_cost * cost` for each action."""

        def choose(slots: Tensor, round_: int, left: Tensor) -> Tensor:
            gain, risk = self.controller(start.summary, slots, round_, left)
            worth, actions = (gain - kappa_risk * risk - prices).max(1)
            best: Tensor = actions.where(worth > 0, STOP)
            return best

        return self.route(start, budgets, choose)

    def shift(self, start: Start, slots: Tensor) -> Tensor:
        """What the edits add to the hidden states: exactly zero where there was none."""
        change: Tensor = self.readout((slots - start.slots).flatten(1))
        return change

    def training_shift(self, normalised: Tensor) -> Tensor:
        """The shift under random budgets and actions, which stop early now and then as a controller would."""
        count, r_max = len(normalised), self.config.r_max
        actions = torch.randint(len(ACTIONS), (count, r_max))
        actions[:, 1:][torch.rand(count, r_max - 1) < 0.2] = STOP
        budgets = torch.randint(1, r_max + 1, (count,)).where(torch.rand(count) < 0.5, r_max)
        start = self.begin(normalised)
        return self.shift(start, self.follow(start, budgets, actions))


class PlainAdapter(nn.Module):
    """The baseline: one hidden layer with as many parameters as a workspace, applied to every token."""

    def __init__(self, config: WorkspaceConfig) -> None:
        super().__init__()
        (inner,) = config.adapter_weights()["inner.bias"]
        self.inner = nn.Linear(config.hidden, inner)
        self.readout = nn.Linear(inner, config.hidden, bias=False)
        nn.init.zeros_(self.readout.weight)

    def inputs(self) -> list[nn.Linear]:
        return [self.inner]

    def training_shift(self, normalised: Tensor) -> Tensor:
        change: Tensor = self.readout(self.inner(normalised).relu())
        return change

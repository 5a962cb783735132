"""The stages of training: cache the backbone's states, train the workspace and its baseline, fit the controller."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from unspool.errors import InputError
from unspool.workspace.backbone import hidden_states, linear_head, to_host
from unspool.workspace.bank import Floats
from unspool.workspace.config import WorkspaceConfig
from unspool.workspace.controller import Trials, best_fixed_routes, controller_loss, try_actions
from unspool.workspace.model import PlainAdapter, Workspace, normalise
from unspool.workspace.run import TrainingRun
from unspool.workspace.shortlist import COMMON, Shortlist, ShortlistLoss, draw_shortlist

if TYPE_CHECKING:
    from unspool.engine.engine import Engine

HEAD_ROWS = 32
"""Rows of logits at a time: few enough to stay in the CPU's cache."""
_CONTROLLER_SHARE = 0.15
_CONTROLLER_TOKENS = 65_536
_CONTROLLER_EPOCHS = 4
_CONTROLLER_BATCH = 512
_CONTROLLER_RATE = 2e-3
_CONTROLLER_DECAY = 15.0  # Measured gains are mostly noise, which a free controller learns by heart.
_ROUTE_WINDOWS = 16
_DECAY = 0.1
_READOUT_GAIN = 0.02
_DROPOUT = 0.1


class Stages:
    def __init__(self, engine: "Engine", run: TrainingRun, windows: Sequence[list[int]]) -> None:
        self._engine, self._run, self._windows = engine, run, windows
        # The controller gets the end of the text, which shares the least with what the workspace learnt.
        held = max(1, min(round(_CONTROLLER_SHARE * len(windows)), _CONTROLLER_TOKENS // len(windows[0])))
        if held == 1 and len(windows) > 2 and len(windows[-1]) < len(windows[0]):
            held = 2  # The last window alone may be only a few tokens.
        self._split = len(windows) - held
        """The first of the controller's windows."""
        with engine.borrow_backend() as backend:
            self._head = torch.from_numpy(linear_head(backend, windows[0][:-1][:HEAD_ROWS]))
        self._counts = torch.from_numpy(np.bincount(np.concatenate(windows[: self._split])))
        self._common = self._counts.argsort(descending=True, stable=True)[:COMMON]
        self._loss = ShortlistLoss(self._head, self._common)

    def _measure(self, window: list[int]) -> tuple[Tensor, ...]:
        targets = torch.tensor(window[1:])
        pieces = []
        with self._engine.borrow_backend() as backend:
            hidden = hidden_states(backend, window[:-1])
            for rows in (slice(first, first + HEAD_ROWS) for first in range(0, len(targets), HEAD_ROWS)):
                logits = torch.from_numpy(to_host(backend.head(hidden[rows])))
                pieces.append(draw_shortlist(logits, targets[rows], self._common))
        normalised = normalise(torch.tensor(to_host(hidden)))
        if not normalised.isfinite().all():
            raise InputError("the model gave hidden states that are not finite")
        return normalised.half(), *map(torch.cat, zip(*pieces, strict=True))

    def _window(self, index: int) -> tuple[Tensor, Shortlist]:
        normalised, *shortlist = self._run.read(f"window-{index}")
        return normalised.float(), Shortlist(*shortlist)

    def fit(self, stage: str, model: Workspace | PlainAdapter, epochs: int, rate: float) -> None:
        """Train on centred, partly whitened states and with a scaled readout, then fold both into the weights.

        Without that, the few huge features of a language model's states would set the pace for all the others.
        """
        centre, whiten = self._run.kept("whitening", self._whitening)
        gain = _READOUT_GAIN / self._head_spread()

        def loss(step: int) -> Tensor:
            epoch, place = divmod(step, self._split)
            index = np.random.default_rng(epoch).permutation(self._split)[place]
            normalised, shortlist = self._window(int(index))
            inputs = torch.dropout((normalised - centre) @ whiten, _DROPOUT, True)
            return self._loss(gain * model.training_shift(inputs), shortlist).sum() / len(self._windows[0])

        self._run.optimise(stage, model, loss, epochs * self._split, rate, _DECAY)
        with torch.no_grad():
            model.readout.weight.mul_(gain)
            for layer in model.inputs():
                layer.weight.copy_(layer.weight @ whiten.T)
                layer.bias.sub_(layer.weight @ centre)

    def _whitening(self) -> tuple[Tensor, Tensor]:
        sample = torch.cat([self._window(index)[0] for index in range(0, self._split, 1 + self._split // 32)])
        variances, axes = torch.linalg.eigh(sample.T.cov(correction=0))
        scales = (variances + 0.1 * variances.mean() + 1e-8) ** -0.25
        scales /= (scales.square() * variances).mean().clamp(min=1e-8).sqrt()
        return sample.mean(0), axes * scales @ axes.T

    def _head_spread(self) -> float:
        """The standard deviation of a weight of the head, over the text's tokens."""
        seen = self._counts.nonzero()[:, 0]
        share, rows = self._counts[seen] / self._counts.sum(), self._head[seen]
        return float((share @ (rows - share @ rows).square()).mean().sqrt()) or 1.0

    def fit_controller(self, model: Workspace) -> None:
        pieces = []
        for step in self._run.steps("trials", len(self._windows) - self._split):
            pieces += try_actions(model, *self._window(self._split + step), self._loss)
        trials = Trials(*map(torch.cat, zip(*pieces, strict=True)))
        steps = max(100, _CONTROLLER_EPOCHS * len(trials.gains) // _CONTROLLER_BATCH)

        def loss(_: int) -> Tensor:
            return controller_loss(model.controller, trials, _CONTROLLER_BATCH)

        self._run.optimise("controller", model.controller, loss, steps, _CONTROLLER_RATE, _CONTROLLER_DECAY)

    def train(
        self, config: WorkspaceConfig, epochs: int, rate: float, adapter: bool
    ) -> tuple[dict[str, Floats], dict[str, Floats], list[list[int]]]:
        """Return the workspace's weights, the plain adapter's, and the best fixed routes."""
        for index in self._run.steps("states", len(self._windows)):
            if not self._run.has(f"window-{index}"):
                self._run.write(f"window-{index}", self._measure(self._windows[index]))
        self._run.seed("initial weights")
        workspace, baseline = Workspace(config), PlainAdapter(config)
        self.fit("workspace", workspace, epochs, rate)
        self.fit_controller(workspace)
        if adapter:
            self.fit("adapter", baseline, epochs, rate)
        held = range(self._split, len(self._windows))
        sample = [self._window(index) for index in held[:: -(-len(held) // _ROUTE_WINDOWS)]]
        routes = best_fixed_routes(workspace, sample, self._loss)
        return _arrays(workspace), _arrays(baseline) if adapter else {}, routes


def _arrays(model: Workspace | PlainAdapter) -> dict[str, Floats]:
    return {name: value.numpy() for name, value in model.state_dict().items()}

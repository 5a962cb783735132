"""Random workspaces, and a pass over a whole sequence with no cache."""

import numpy as np
import torch

from tests.workspace.backbone import VOCAB
from unspool import Request
from unspool.workspace import Routing, storage
from unspool.workspace.backbone import identify
from unspool.workspace.config import WorkspaceConfig
from unspool.workspace.model import Workspace, normalise

NAMES = ["read", "mix", "transform", "stop"]
ROUTINGS = [
    {},
    {"budget": 0},
    {"budget": 1},
    {"budget": 2, "lambda_cost": 0.0},
    {"budget": 99, "kappa_risk": 2.0},
    {"cost": (0.0, 5.0, 2.0), "lambda_cost": 0.2},
    {"budget": lambda position: position % 5},
    {"budget": lambda position: 0 if position < 6 else 4, "actions": ["read", "read"]},
    {"actions": ["read", "mix", "transform", "read"]},
    {"actions": ["mix", "stop", "read"]},
    {"budget": 2, "actions": ["transform", "read", "mix"]},
    {"actions": lambda position: ["transform", "read", "mix"][position % 4 :]},
]


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(VOCAB, size=length).tolist()


def ragged_batch():
    return [
        Request(
            prompt_of(1 + 7 * index, index), routing=Routing(**routing), max_tokens=8 + index, temperature=1, seed=1
        )
        for index, routing in enumerate(ROUTINGS)
    ]


def save_random(folder, engine, seed=0, **sizes):
    """Save a workspace whose every weight matters and whose controller makes varied choices. Return its model."""
    identity = identify(engine, "the toy")
    config = WorkspaceConfig(identity.hidden.shape[1], **{"slots": 3, "width": 8} | sizes)
    random = np.random.default_rng(seed)
    weights = {
        name: (random.standard_normal(size) / size[-1] ** 0.5).astype(np.float32)
        for name, size in config.weights().items()
    }
    weights["readout.weight"] *= 0.3
    weights["controller.outer.bias"][:] = [0, 0, 0, -2, -2, -2]
    outer = weights["controller.outer.weight"]
    outer -= outer.mean(1, keepdims=True)
    folder.mkdir(exist_ok=True)
    storage.save(folder, storage.Saved(config, identity, weights, {}, [[1] * (n + 1) for n in range(config.r_max)], {}))
    model = Workspace(config)
    model.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    return model


@torch.no_grad()
def cache_free(model, hidden, head, first, budget=None, actions=None, cost=(1, 1, 1), lambda_cost=0.05, kappa_risk=0.0):
    """The log-probabilities and the edits from position `first` on, for hidden states [positions, hidden]."""
    hidden, r_max = torch.tensor(np.asarray(hidden)), model.config.r_max
    places = [max(0, place - first) for place in range(len(hidden))]
    budgets = [budget(place) if callable(budget) else budget for place in places]
    budgets = torch.tensor([r_max if value is None else value for value in budgets])
    start = model.begin(normalise(hidden))
    if actions is None:
        slots, taken = model.control(start, budgets, lambda_cost * torch.tensor(cost), kappa_risk)
    else:
        routes = [[*(actions(place) if callable(actions) else actions), *["stop"] * r_max][:r_max] for place in places]
        codes = torch.tensor([[NAMES.index(name) for name in route] for route in routes])
        slots, taken = model.route(start, budgets, lambda _slots, round_, _left: codes[:, round_])
    logprobs = ((hidden + model.shift(start, slots)) @ torch.tensor(np.asarray(head)).T).log_softmax(1)
    return logprobs[first:].numpy(), [[NAMES[code] for code in route if code < 3] for route in taken[first:].tolist()]


def assert_matches(result, prompt, model, states_of, head, tolerance=1e-4, **routing):
    logprobs, edits = cache_free(model, states_of([*prompt, *result.tokens[:-1]]), head, len(prompt) - 1, **routing)
    assert [[name for name in entry.actions if name != "stop"] for entry in result.trace] == edits
    assert [entry.edits for entry in result.trace] == [len(route) for route in edits]
    np.testing.assert_allclose(result.logprobs, logprobs[range(len(edits)), result.tokens], atol=tolerance)
    return logprobs

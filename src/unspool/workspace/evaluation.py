"""`evaluate`: the loss on held-out text, over the whole vocabulary, for each way of routing."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from unspool.errors import InputError, require, whole_number
from unspool.workspace import storage
from unspool.workspace.backend import require_plain
from unspool.workspace.report import Point, Report
from unspool.workspace.routing import Routing
from unspool.workspace.text import Text, digest, read_windows

if TYPE_CHECKING:
    from unspool.engine.engine import Engine

LAMBDAS = (0.0, 0.02, 0.05, 0.1, 0.2, 0.5)
_RESAMPLES = 2000


def evaluate(
    engine: "Engine",
    text: Text,
    folder: str | os.PathLike[str],
    *,
    lambda_costs: Sequence[float] = LAMBDAS,
    kappa_risk: float = 0.0,
    cost: Mapping[str, float] | Sequence[float] | None = None,
    window: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
    encoding: str | None = None,
    progress: Callable[[str, int, int], object] | None = None,
) -> Report:
    """Compare budget 0, each fixed budget, the controller, random routing and the plain adapter.

    `engine` is the backbone's own. `window` is by default the one that the workspace was trained with.
    """
    require_plain(engine)
    sweep = dict.fromkeys(np.ravel(lambda_costs).tolist())
    routings = [Routing(cost=cost, lambda_cost=value, kappa_risk=kappa_risk) for value in sweep]
    if not routings:
        raise InputError("lambda_costs is empty")
    whole_number("seed", seed, 0)
    saved = storage.load(folder)
    saved.backbone.check(engine)
    trained_window = saved.training.get("window", 512)
    window = trained_window if window is None else window
    windows = read_windows(engine, text, window, max_tokens, encoding)
    if len(windows) < 2:
        raise InputError(f"the text must be longer than one window of {window} tokens, for the bootstrap to resample")
    joined = windows[0][:1] + [token for tokens in windows for token in tokens[1:]]
    opening = joined[: 1 + min(trained_window, engine.backend.context_length or trained_window)]
    if digest([opening]) == saved.training.get("opening"):
        raise InputError("this text begins as the training text does; evaluate on text that training did not see")
    require("torch", "torch", "evaluating a workspace")
    from unspool.workspace.comparison import Comparison

    comparison, progress = Comparison(saved, routings, seed), progress or (lambda *_: None)
    results = []
    progress("evaluation", 0, len(windows))
    for tokens in windows:
        with engine.borrow_backend() as backend:
            results.append(comparison.run(backend, tokens))
        progress("evaluation", len(results), len(windows))

    # For each method, the loss and the cost of every window.
    sums = {method: np.transpose([result[method] for result in results]) for method in results[0]}
    sizes = np.array([len(tokens) - 1 for tokens in windows])
    count = int(sizes.sum())
    points = []
    for (kind, setting), (losses, costs) in sums.items():
        lead = bootstrap(sums["random", setting][0] - losses, sizes, seed) if kind == "controller" else None
        cost_a_token = float(costs.sum()) / count if kind != "adapter" else None
        points.append(Point(kind, setting, cost_a_token, float(losses.sum()) / count, lead))
    return Report(saved.backbone.name, count, tuple(points))


def bootstrap(sums: NDArray[np.float64], sizes: NDArray[np.int64], seed: int) -> tuple[float, float]:
    """A 95% interval of a mean over tokens. Whole windows are resampled, since neighbouring tokens are alike."""
    random = np.random.default_rng(seed)
    draws = (random.integers(len(sums), size=len(sums)) for _ in range(_RESAMPLES))
    low, high = np.quantile([sums[draw].sum() / sizes[draw].sum() for draw in draws], [0.025, 0.975])
    return float(low), float(high)

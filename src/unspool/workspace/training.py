"""`train`: check the request, run or resume the stages, and save the workspace."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from unspool.errors import InputError, require, whole_number
from unspool.workspace import storage
from unspool.workspace.backbone import identify
from unspool.workspace.backend import require_plain
from unspool.workspace.config import WorkspaceConfig
from unspool.workspace.text import Text, digest, read_windows

if TYPE_CHECKING:
    from unspool.engine.engine import Engine


def train(
    engine: "Engine",
    text: Text,
    folder: str | os.PathLike[str],
    *,
    slots: int = 4,
    width: int = 64,
    r_max: int = 4,
    epochs: int = 2,
    learning_rate: float = 2e-3,
    window: int = 512,
    max_tokens: int | None = None,
    seed: int = 0,
    adapter: bool = True,
    name: str | None = None,
    overwrite: bool = False,
    encoding: str | None = None,
    progress: Callable[[str, int, int], object] | None = None,
) -> Path:
    """Train a workspace for the engine's model on a text file or token ids, and return the folder that holds it.

    The same call again resumes an interrupted run, and does nothing after a finished one. `adapter` also trains the
    baseline that `evaluate` compares with. `name` is what the file calls the model. `progress(stage, done, total)` is
    called at every step.
    """
    counts = {"slots": slots, "width": width, "r_max": r_max, "epochs": epochs}
    counts = {setting: whole_number(setting, value, 1) for setting, value in counts.items()}
    counts |= {"window": whole_number("window", window, 2), "seed": whole_number("seed", seed)}
    if not isinstance(learning_rate, int | float) or not 0 < learning_rate < math.inf:
        raise InputError(f"learning_rate must be a finite number above 0, not {learning_rate!r}")
    require_plain(engine)
    path = Path(folder).expanduser()
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file, and a workspace needs a folder")
    windows = read_windows(engine, text, window, max_tokens, encoding)
    if len(windows) < 2 or len(windows[1]) < len(windows[0]):
        count = sum(len(tokens) - 1 for tokens in windows)
        raise InputError(f"the text has {count} tokens to predict, and training needs two windows of {window}")
    backbone = identify(engine, name)
    config = WorkspaceConfig(backbone.hidden.shape[1], counts["slots"], counts["width"], counts["r_max"])
    settings = {**counts, "learning_rate": learning_rate, "adapter": bool(adapter), "text": digest(windows)}

    torch = require("torch", "torch", "training a workspace")
    from unspool.workspace.run import TrainingRun, locking, refuse_other_settings
    from unspool.workspace.stages import Stages

    run = TrainingRun(path, settings, progress or (lambda *_: None))
    if (path / storage.FILE).exists() and not overwrite and not run.has("backbone"):
        finished = storage.load(path)
        refuse_other_settings(path, finished.training, settings)
        finished.backbone.check(engine)
        return path
    with locking(path):
        run.start(backbone, overwrite).check(engine)
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            trained = Stages(engine, run, windows).train(config, epochs, learning_rate, adapter)
        storage.save(path, storage.Saved(config, backbone, *trained, settings | {"opening": digest(windows[:1])}))
        run.remove()
    return path

"""What a training run keeps on disk so that it can resume: the backbone's states and the optimiser's progress."""

import hashlib
import io
import json
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from unspool.checkpoint import read_json
from unspool.errors import InputError
from unspool.files import try_lock, write_whole
from unspool.workspace.backbone import Identity

Progress: TypeAlias = Callable[[str, int, int], object]
"""Called with a stage's name, the steps done and the steps in all."""
SCRATCH = "unfinished-training"
_LOCK = "training.lock"
_SAVE_SECONDS = 10
_WARM_UP_STEPS = 20


class TrainingRun:
    def __init__(self, folder: Path, settings: Mapping[str, Any], progress: Progress) -> None:
        self._folder = folder / SCRATCH
        self._settings = dict(settings)
        self._progress = progress

    def start(self, backbone: Identity, overwrite: bool) -> Identity:
        """Take up an interrupted run with the same settings, or begin a new one. Return the backbone it began with."""
        note = self._folder / "settings.json"
        if overwrite or not note.exists():  # Files without their settings may come from any text.
            self.remove()
        self._folder.mkdir(parents=True, exist_ok=True)
        if earlier := read_json(note):
            refuse_other_settings(self._folder.parent, earlier, self._settings)
        write_whole(note, json.dumps(self._settings).encode())
        probes = {"hidden": torch.tensor(backbone.hidden), "logits": torch.tensor(backbone.logits)}
        kept = self.kept("backbone", lambda: vars(backbone) | probes)
        return Identity(**kept | {name: kept[name].numpy() for name in probes})

    def remove(self) -> None:
        if self._folder.exists():
            shutil.rmtree(self._folder)

    def steps(self, stage: str, count: int, first: int = 0) -> Iterator[int]:
        """Count a stage's steps and report them. Each has its own seed, so a resumed run draws the same numbers."""
        for step in range(first, count):
            self._progress(stage, step, count)
            self.seed(stage, step)
            yield step
        self._progress(stage, count, count)

    def seed(self, *key: object) -> None:
        digest = hashlib.sha256(repr((self._settings["seed"], key)).encode()).digest()
        torch.default_generator.manual_seed(int.from_bytes(digest[:7]))

    def has(self, name: str) -> bool:
        return (self._folder / f"{name}.pt").exists()

    def read(self, name: str) -> Any:
        path = self._folder / f"{name}.pt"
        try:
            return torch.load(path, weights_only=True)
        except Exception as error:  # A cut file raises several kinds.
            raise InputError(f"cannot read {path}: delete that file and train again") from error

    def write(self, name: str, value: object) -> None:
        content = io.BytesIO()
        torch.save(value, content)
        write_whole(self._folder / f"{name}.pt", content.getvalue())

    def kept(self, name: str, make: Callable[[], object]) -> Any:
        if not self.has(name):
            self.write(name, make())
        return self.read(name)

    def optimise(
        self, stage: str, model: nn.Module, loss: Callable[[int], Tensor], steps: int, rate: float, decay: float
    ) -> None:
        """Minimise `loss(step)` with AdamW and a rate that falls to zero, from the last checkpoint on."""
        groups = [
            {"params": [value for value in model.parameters() if value.ndim > 1], "weight_decay": decay},
            {"params": [value for value in model.parameters() if value.ndim == 1], "weight_decay": 0.0},
        ]
        optimiser = torch.optim.AdamW(groups, rate, betas=(0.9, 0.98), fused=True)
        first, saved_at = 0, time.monotonic()
        if self.has(stage):
            first, weights, moments = self.read(stage)
            model.load_state_dict(weights)
            optimiser.load_state_dict(moments)
        for step in self.steps(stage, steps, first):
            for group in optimiser.param_groups:
                group["lr"] = rate * min((step + 1) / _WARM_UP_STEPS, 1 - step / steps)
            optimiser.zero_grad()
            value = loss(step)
            if not value.isfinite():
                raise InputError(f"the {stage}'s loss is not finite at step {step}: lower learning_rate")
            value.backward()  # type: ignore[no-untyped-call]
            optimiser.step()
            if step + 1 == steps or time.monotonic() - saved_at >= _SAVE_SECONDS:
                self.write(stage, (step + 1, model.state_dict(), optimiser.state_dict()))
                saved_at = time.monotonic()


@contextmanager
def locking(folder: Path) -> Iterator[None]:
    """Two runs at once would train on each other's states."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _LOCK).open("ab") as lock:
        if try_lock(lock) is False:
            raise InputError(f"another training run is writing to {folder}")
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file.
                (folder / _LOCK).unlink()


def refuse_other_settings(folder: Path, earlier: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    if changed := [name for name in settings if earlier.get(name) != settings[name]]:
        raise InputError(
            f"{folder} holds a training run that differs in {', '.join(changed)}: "
            "choose another folder, or overwrite it (--overwrite)"
        )

"""Alternate contenders within one run, and report medians with their spread."""

import json
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np


@dataclass(frozen=True)
class Measured:
    """Repeated measurements of one quantity."""

    samples: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def __str__(self) -> str:
        if len(self.samples) == 1:
            return figure(self.median)
        return f"{figure(self.median)} ({figure(min(self.samples))}–{figure(max(self.samples))})"


def figure(value: float) -> str:
    """Three significant digits, without an exponent for large values."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def alternate(
    contenders: Mapping[str, Callable[[], float]], repeats: int = 5, *, warmups: int = 1, pause: float = 0.0
) -> dict[str, Measured]:
    """Call every contender once a round and collect the figures that they return.

    The order rotates, so that drift and a neighbour's after-effects fall on all alike. `pause` is the seconds
    between calls, which lets the threads of the one before stop spinning.
    """
    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for round_number in range(-warmups, repeats):
        first = round_number % max(len(names), 1)
        for name in names[first:] + names[:first]:
            time.sleep(pause)
            value = contenders[name]()
            if round_number >= 0:
                samples[name].append(value)
    return {name: Measured(tuple(values)) for name, values in samples.items()}


def paired_ratio(ours: Measured, theirs: Measured) -> Measured:
    """The ratio within each round of `alternate`, which cancels drift that both saw."""
    return Measured(tuple(a / b for a, b in zip(ours.samples, theirs.samples, strict=True)))


STEP_COST_COLUMNS = ("Without, ms a token", "With, as a ratio", "Added outside the model, %")


def step_cost(
    backend: Any, without: Callable[[], object], with_it: Callable[[], object], steps: int, repeats: int
) -> tuple[Measured, Measured, Measured]:
    """What a feature adds to the first `steps` model calls after the prompt's.

    The model's time varies by more than most features cost, so the time between its calls is also kept apart.
    """
    forward, calls, outside = backend.forward, [], ([], [])

    def timed_forward(feeds: Any) -> Any:
        started = time.perf_counter()
        logits = forward(feeds)
        calls.append((started, time.perf_counter()))
        return logits

    def milliseconds(side: int) -> float:
        calls.clear()
        (without, with_it)[side]()
        starts, ends = 1000 * np.array(calls[: steps + 1]).T
        outside[side].append(np.mean(starts[1:] - ends[:-1]))
        return np.mean(np.diff(ends))

    sides = {"without": lambda: milliseconds(0), "with": lambda: milliseconds(1)}
    with mock.patch.object(backend, "forward", timed_forward):
        plain, other = alternate(sides, repeats).values()
    added = 100 * np.subtract(outside[1], outside[0])[1:] / plain.median
    return plain, paired_ratio(other, plain), Measured(tuple(added))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table. Floats get three digits, and None an empty cell."""

    def line(cells: Iterable[object]) -> str:
        texts = ("" if cell is None else figure(cell) if isinstance(cell, float) else str(cell) for cell in cells)
        return "| " + " | ".join(texts) + " |"

    return "\n".join([line(header), line("---" for _ in header), *map(line, rows)])


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def status_bytes(field: str) -> int:
    """One of this process's figures of memory, such as VmHWM, its peak. Linux only."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def hardware() -> str:
    """The CPU's name and the cores that this process may use."""
    name = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        fields = {k.strip(): v.strip() for k, _, v in (line.partition(":") for line in info.read_text().splitlines())}
        if "model name" in fields:
            name = f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
    return f"{usable_cores()} cores of {name}"


def write_json(path: Path, report: Mapping[str, Any]) -> None:
    """Save a report that may hold `Measured` values, with the hardware."""

    def encode(value: Any) -> Any:
        return {"median": value.median, "samples": value.samples} if isinstance(value, Measured) else vars(value)

    path.write_text(json.dumps({"hardware": hardware(), **report}, indent=1, default=encode) + "\n")

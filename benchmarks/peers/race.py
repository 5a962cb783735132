"""Time several engines on one task, each under its fastest setting."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.peers import ENGINES
from benchmarks.peers.runner import Job
from benchmarks.peers.tasks import decode_rate, expect_chats, time_answer
from benchmarks.peers.worker import Worker
from benchmarks.timing import Measured, alternate

_CLOSE_SETTING = 0.9
_CLOSE_PEER = 0.7
_MANY_TOKENS = 128


@dataclass(frozen=True)
class Entry:
    measured: Measured
    setting: str = ""


Contenders = dict[tuple[str, str], Callable[[], float]]
"""By engine and setting. Each returns a rate, so more is better."""


def is_ours(name: str) -> bool:
    return name.startswith("unspool")


def is_peer(name: str) -> bool:
    return name in ENGINES and not is_ours(name)


def contenders(engines: Mapping[str, Worker], task: Callable[..., float], argument: Any) -> Contenders:
    times_prompts = isinstance(argument, Job) and task is not decode_rate
    long_prompts = times_prompts and sum(map(len, argument.prompts)) > _MANY_TOKENS
    return {
        (name, setting): partial(worker.call, task, argument, setting=setting)
        for name, worker in engines.items()
        for setting in worker.runner.settings + (worker.runner.prompt_settings if long_prompts else ())
    }


def race(field: Contenders, repeats: int, *, always: Collection[str] = (), thorough: bool = False) -> dict[str, Entry]:
    """Alternate the field for `repeats` rounds.

    Most of the time would go to contenders that no ratio is taken against. So unless `thorough`, the first round is
    the last for a setting well behind its engine's best, and for a peer well behind the fastest and not in `always`.
    """
    samples = {key: list(measured.samples) for key, measured in alternate(field, 1, warmups=0).items()}
    best = {name: max(values[0] for (other, _), values in samples.items() if other == name) for name, _ in samples}
    fastest_peer = max((rate for name, rate in best.items() if is_peer(name)), default=0)

    def goes_on(name: str, setting: str) -> bool:
        matters = is_ours(name) or name in always or best[name] >= _CLOSE_PEER * fastest_peer
        return thorough or (matters and samples[name, setting][0] >= _CLOSE_SETTING * best[name])

    finalists = {key: run for key, run in field.items() if goes_on(*key)}
    for key, measured in alternate(finalists, repeats - 1, warmups=0).items():
        samples[key] += measured.samples
    entries = {}
    for name in best:
        tried = [
            Entry(Measured(tuple(values)), setting) for (other, setting), values in samples.items() if other == name
        ]
        entries[name] = max(tried, key=lambda entry: (len(entry.measured.samples), entry.measured.median))
    return entries


def race_chats(engines: Mapping[str, Worker], prompts: list[list[int]], tokens: int, end: int) -> dict[str, Entry]:
    """New tokens over the whole time for all the prompts. Contenders take turns at each, and see it once."""
    field = [
        (name, setting)
        for name, worker in engines.items()
        for setting in (worker.runner.settings[0], *worker.runner.chat_settings)
    ]
    totals = {key: np.zeros(2) for key in field}
    for name, setting in field:
        engines[name].call(expect_chats, prompts, tokens, setting=setting)
    for prompt in prompts:
        for name, setting in field:
            totals[name, setting] += engines[name].call(time_answer, prompt, tokens, end, setting=setting)
    rates = sorted((count / seconds, name, setting) for (name, setting), (count, seconds) in totals.items())
    return {name: Entry(Measured((rate,)), setting) for rate, name, setting in rates}

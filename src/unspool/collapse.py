"""Tell whether a model collapses into repetition, with its state carried and with a fresh state over a window."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from unspool.errors import InputError
from unspool.options import Request, whole
from unspool.results import Result
from unspool.text.chat import is_chat

if TYPE_CHECKING:
    from unspool.engine.engine import Engine

Verdict: TypeAlias = Literal["healthy", "carried collapses", "window collapses", "both collapse"]

_PROMPTS = (
    "The old bridge over the river was built",
    "To make a good loaf of bread, you first",
    "She opened the letter and saw that",
    "In mathematics, a prime number is",
)
_DEFAULT_WINDOW = 128
# These undo what a generation config may ask for.
_PLAIN_GREEDY = {
    "temperature": 0,
    "beams": 1,
    "n": 1,
    "min_tokens": 0,
    "repetition_penalty": None,
    "no_repeat_ngram": None,
    "stop": None,
    "ignore_eos": True,
}
_ADVICE: dict[Verdict, str] = {
    "healthy": "neither mode collapses",
    "carried collapses": "the model may not have been trained to carry its state; decode with window={window}",
    "window collapses": "carry the state, or try a window longer than {window}",
    "both collapse": "the cause is in the weights; no_repeat_token and skip_best_first would only hide it",
}


@dataclass(frozen=True)
class ProbeRun:
    """One prompt's output in one mode."""

    tokens: list[int]
    text: str | None
    distinct: int
    repeat_share: float
    """The share of tokens, from the second on, that equal the one before."""
    collapsed: bool


@dataclass(frozen=True)
class ProbeRow:
    prompt: Any
    carried: ProbeRun
    window: ProbeRun
    parts_at: int | None
    """The index of the first token on which the modes differ."""


@dataclass(frozen=True)
class ProbeReport:
    window: int
    rows: list[ProbeRow]
    verdict: Verdict
    window_slid: bool
    """False where every sequence fitted in the window, so that only a model's cuts could part the modes."""

    def __str__(self) -> str:
        lines = [f"{'prompt':<8}{'mode':<14}{'distinct':>8}{'repeats':>9}{'parts at':>10}  output"]
        for number, row in enumerate(self.rows, 1):
            parts = "never" if row.parts_at is None else row.parts_at
            lines.append(_line(number, "carried", row.carried, ""))
            lines.append(_line("", f"window={self.window}", row.window, parts))
        if not self.window_slid:
            lines.append("note: the window never slid; try a smaller window, longer prompts or more tokens")
        return "\n".join([*lines, f"verdict: {self.verdict} ({_ADVICE[self.verdict].format(window=self.window)})"])


def _line(number: object, mode: str, run: ProbeRun, parts: object) -> str:
    output = repr(run.tokens if run.text is None else run.text)
    output = output if len(output) <= 48 else f"{output[:45]}..."
    return f"{number:<8}{mode:<14}{run.distinct:>8}{run.repeat_share:>9.0%}{parts:>10}  {output}"


def probe(
    engine: "Engine", prompts: Iterable[Any] | None = None, *, window: int | None = None, max_tokens: int = 40
) -> ProbeReport:
    """Decode each prompt greedily in both modes, with no penalties and past any end token.

    Give the `window` that the model was trained with; the default is 128, or the model's context if that is shorter.
    """
    max_tokens = whole(10)("max_tokens", max_tokens)
    if window is None:
        window = min(_DEFAULT_WINDOW, engine.info.context_length or _DEFAULT_WINDOW)
    if prompts is None:
        prompts = _default_prompts(engine)
    if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable) or is_chat(prompts):
        raise InputError("prompts must be a list of prompts")
    if not (prompts := list(prompts)):
        raise InputError("probe needs at least one prompt")
    requests = [Request(prompt, window=size) for prompt in prompts for size in (None, window)]
    results = engine.generate_batch(requests, max_tokens=max_tokens, **_PLAIN_GREEDY)
    runs = [_measure(result) for result in results]
    starts = (1 if engine.backend.encoder_decoder else result.stats.prompt_tokens for result in results[::2])
    rows = [
        ProbeRow(prompt, carried, windowed, _first_difference(carried.tokens, windowed.tokens))
        for prompt, carried, windowed in zip(prompts, runs[::2], runs[1::2], strict=True)
    ]
    verdicts: dict[tuple[bool, bool], Verdict] = {
        (False, False): "healthy",
        (True, False): "carried collapses",
        (False, True): "window collapses",
        (True, True): "both collapse",
    }
    verdict = verdicts[_half_collapse(runs[::2]), _half_collapse(runs[1::2])]
    return ProbeReport(window, rows, verdict, max(starts) + max_tokens - 1 > window)


def _default_prompts(engine: "Engine") -> Sequence[Any]:
    if engine.tokenizer is not None:
        return _PROMPTS
    size = min(engine.info.vocab_size, engine.backend.input_vocab_size or engine.info.vocab_size)
    prompts: list[list[int]] = np.random.default_rng(0).integers(size, size=(len(_PROMPTS), 8)).tolist()
    return prompts


def _measure(result: Result) -> ProbeRun:
    if result.error is not None:
        raise result.error
    tokens = result.tokens
    distinct = len(set(tokens))
    repeat_share = sum(before == after for before, after in pairwise(tokens)) / max(len(tokens) - 1, 1)
    return ProbeRun(tokens, result.text, distinct, repeat_share, distinct <= len(tokens) / 10 or repeat_share >= 0.5)


def _first_difference(first: list[int], second: list[int]) -> int | None:
    return next((index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1]), None)


def _half_collapse(runs: list[ProbeRun]) -> bool:
    return 2 * sum(run.collapsed for run in runs) >= len(runs)

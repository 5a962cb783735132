"""A request's options: their names, defaults and ranges."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, Literal

import numpy as np

from unspool.constraints.protocol import Constraint
from unspool.errors import InputError

DEFAULT_MAX_TOKENS = 256
MAX_CANDIDATES = 1024
MAX_BEAMS = 256
MAX_DRAFT = 32
SCORE_OPTIONS = ("logprobs", "context", "routing", "window", "truncate", "max_prompt_tokens", "template_args")


class Request:
    """A prompt with options of its own, for `generate_batch`."""

    def __init__(self, prompt: Any, **options: Any) -> None:
        self.prompt = prompt
        self.options = options

    def __repr__(self) -> str:
        return f"Request({self.prompt!r}{''.join(f', {name}={value!r}' for name, value in self.options.items())})"


@dataclass(frozen=True)
class Options:
    """Checked options, each at its value for "off" unless set. docs/api.md says what they mean."""

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    n: int = 1
    beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    repetition_penalty: float = 1.0
    no_repeat_ngram: int = 0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    skip_best_first: bool = False
    no_repeat_token: bool = False
    logits_processors: Sequence[Callable[[list[int], Any], Any]] = ()
    stop: Sequence[str] = ()
    stop_tokens: Sequence[int] = ()
    ignore_eos: bool = False
    prefix: str | Sequence[int] = ()
    logprobs: int | None = None
    constraint: Constraint | None = None
    tools: Sequence[Any] | None = None
    tool_choice: Any = None
    template_args: Mapping[str, Any] = field(default_factory=dict)
    negative_prompt: Any = None
    negative_context: Mapping[str, Any] | None = None
    guidance_scale: float = 1.0
    guidance_on: Literal["all", "visual"] = "all"
    speculate: Literal["auto"] | int = "auto"
    window: int | None = None
    truncate: Literal["keep_end", "keep_start"] | None = None
    max_prompt_tokens: int | None = None
    context: Mapping[str, Any] | None = None
    routing: Any = None


_OFF = vars(Options()) | {"speculate": 0}
Check = Callable[[str, Any], Any]


def check_options(given: Mapping[str, Any], names: Iterable[str] | None = None) -> dict[str, Any]:
    """Check each given option by itself. None becomes the option's value for "off"."""
    known = _CHECKS.keys() if names is None else set(names)
    for name in given:
        if name in _CHECKS and name not in known:
            raise InputError(f"the option {name!r} does not apply here; this call takes {', '.join(sorted(known))}")
        if name not in known:
            guess = _OTHER_NAMES.get(name) or next(iter(get_close_matches(str(name), known, 1)), None)
            raise InputError(f"unknown option {name!r}" + (f"; did you mean {guess!r}?" if guess else ""))
    checked = {name: _OFF[name] if value is None else _CHECKS[name](name, value) for name, value in given.items()}
    for name in ("temperature", "max_tokens"):  # These two have no "off", so None leaves them open.
        if name in given and given[name] is None:
            del checked[name]
    return checked


def overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Join two layers of checked options. The upper one's sampling overrides the lower one's beams, and the reverse."""
    values = dict(below)
    if above.get("temperature", _truncates(above)):
        values.pop("beams", None)
    elif above.get("beams", 1) > 1:
        values = {name: value for name, value in values.items() if name not in _SAMPLING}
    return values | dict(above)


def settle(given: Mapping[str, Any], inherited: Mapping[str, Any]) -> Options:
    """Join checked options with the model's defaults, and check them against each other."""
    values = overlay(inherited, given)
    if "n" not in given and "n" in values and not values.get("temperature"):
        values["n"] = min(values["n"], values.get("beams", 1))
    if _truncates(given) or (values.get("n", 1) > 1 and values.get("beams", 1) == 1):
        values.setdefault("temperature", 1.0)
    options = Options(**values)
    if options.beams > 1 and options.temperature > 0:
        raise InputError("beams cannot be combined with sampling (temperature, top_k, top_p or min_p)")
    if options.n > options.beams > 1:
        raise InputError(f"n={options.n} is more than beams={options.beams}")
    if "min_tokens" in given and options.min_tokens > given.get("max_tokens", math.inf):
        raise InputError(f"min_tokens={options.min_tokens} is more than max_tokens={options.max_tokens}")
    return options


def token_ids(name: str, value: Any) -> list[int]:
    """Read ids from a list, an array or a tensor, which may have a leading axis of one."""
    ids = value.tolist() if hasattr(value, "tolist") else value
    if hasattr(value, "shape") and len(value.shape) == 2 and len(ids) == 1:
        ids = ids[0]
    if isinstance(ids, list | tuple | range | set | frozenset):
        if set(map(type, ids)) <= {int}:
            return list(ids)
        ids = [token.tolist() if hasattr(token, "tolist") else token for token in ids]
        if all(map(_is_integer, ids)):
            return ids
    raise _wrong(name, "one sequence of token ids", value)


def one_or_more_ids(name: str, value: Any) -> list[int]:
    return token_ids(name, [value] if _is_integer(value) else value)


def whole(low: int, high: float = 2**31 - 1) -> Check:
    def check(name: str, value: Any) -> int:
        if not _is_integer(value) or not low <= value <= high:
            raise _wrong(name, f"an integer from {low} to {high}", value)
        return int(value)

    return check


def one_of(*choices: Any) -> Check:
    def check(name: str, value: Any) -> Any:
        value = bool(value) if isinstance(value, np.bool_) else value
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            raise _wrong(name, " or ".join(map(repr, choices)), value)
        return value

    return check


def _truncates(options: Mapping[str, Any]) -> bool:
    return any(options.get(name, _OFF[name]) != _OFF[name] for name in ("top_k", "top_p", "min_p"))


def _wrong(name: str, expected: str, value: Any) -> InputError:
    from reprlib import repr as short

    huge = isinstance(value, int) and value.bit_length() > 256
    return InputError(f"{name} must be {expected}, not {'a huge integer' if huge else short(value)}")


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _real(low: float, high: float) -> Check:
    def check(name: str, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or value < low or not value <= high:
            raise _wrong(name, f"a number from {low:g} to {high:g}", value)
        return float(value)

    return check


def _instance(kind: Any, expected: str) -> Check:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, kind):
            raise _wrong(name, expected, value)
        return value

    return check


def _several(fits: Callable[[Any], Any], expected: str) -> Check:
    def check(name: str, value: Any) -> tuple[Any, ...]:
        items = tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)
        if not all(map(fits, items)):
            raise _wrong(name, expected, value)
        return items

    return check


def _bias(name: str, value: Any) -> dict[int, float]:
    bias = {}
    for key, amount in _instance(Mapping, "a mapping from token ids to numbers")(name, value).items():
        is_digits = isinstance(key, str) and key.isdecimal() and len(key) < 12  # JSON keys are strings.
        token = whole(0)(f"a key of {name}", int(key) if is_digits else key)
        is_ban = isinstance(amount, numbers.Real) and amount == -math.inf
        bias[token] = -math.inf if is_ban else _real(-1e30, 1e30)(f"{name}[{token}]", amount)
    return bias


def _named_values(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise _wrong(name, "a mapping from names to values", value)
    return dict(value)


def _speculate(name: str, value: Any) -> str | int:
    if value is True or (isinstance(value, str) and value == "auto"):
        return "auto"
    if value is False or (_is_integer(value) and 0 <= value <= MAX_DRAFT):
        return int(value)
    raise _wrong(name, f"'auto', False or a draft length up to {MAX_DRAFT}", value)


def _as_given(name: str, value: Any) -> Any:
    return value


_flag = one_of(True, False)
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_CHECKS: dict[str, Check] = {
    "max_tokens": whole(0),
    "min_tokens": whole(0),
    "temperature": _real(0, 1e6),
    "top_k": whole(0),
    "top_p": _real(0, 1),
    "min_p": _real(0, 1),
    "seed": whole(-(2**63), 2**64 - 1),
    "n": whole(1, MAX_CANDIDATES),
    "beams": whole(1, MAX_BEAMS),
    "length_penalty": _real(-20, 20),
    "early_stopping": one_of(True, False, "never"),
    "repetition_penalty": _real(1e-6, 1e9),
    "no_repeat_ngram": whole(0),
    "frequency_penalty": _real(-1e6, 1e6),
    "presence_penalty": _real(-1e6, 1e6),
    "logit_bias": _bias,
    "skip_best_first": _flag,
    "no_repeat_token": _flag,
    "logits_processors": _several(callable, "callables (tokens, logits) -> logits"),
    "stop": _several(lambda stop: isinstance(stop, str) and stop, "one or more strings, none of them empty"),
    "stop_tokens": one_or_more_ids,
    "ignore_eos": _flag,
    "prefix": lambda name, value: value if isinstance(value, str) else token_ids(name, value),
    "logprobs": whole(0),
    "constraint": _instance(Constraint, "an unspool.Constraint, such as unspool.JsonSchema(schema)"),
    "tools": _instance(list | tuple, "a list of tools"),
    "tool_choice": _instance(str | Mapping, "a string or a mapping"),
    "template_args": _named_values,
    "negative_prompt": _as_given,
    "negative_context": _named_values,
    "guidance_scale": _real(-1e6, 1e6),
    "guidance_on": one_of("all", "visual"),
    "speculate": _speculate,
    "window": whole(1),
    "truncate": one_of("keep_end", "keep_start"),
    "max_prompt_tokens": whole(1),
    "context": _named_values,
    "routing": _as_given,
}
_OTHER_NAMES = {
    "max_new_tokens": "max_tokens",
    "max_length": "max_tokens",
    "num_beams": "beams",
    "num_return_sequences": "n",
    "do_sample": "temperature",
    "schema": "constraint",
    "regex": "constraint",
    "grammar": "constraint",
}

"""A request's options. Each is declared once, in `Options`; its check, flag and server field follow from that."""

import json
import math
import numbers
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from unspool.errors import InputError

if TYPE_CHECKING:  # `unspool --help` reads this module, and should not wait for NumPy.
    from unspool.constraints.protocol import Constraint

DEFAULT_MAX_TOKENS = 256
"""For plain text, which a model can continue for ever."""
ANSWER_MAX_TOKENS = 8192
"""For a chat or under a constraint, where the output has an end of its own."""
MAX_CANDIDATES = 1024
MAX_BEAMS = 256
MAX_DRAFT = 32
MAX_STOPS = 1024
MAX_STRING_LENGTH = 1000
MAX_STRINGS_LENGTH = 1_000_000
"""Of all the strings of `ban` or `stop` together."""
SCORE_OPTIONS = (
    "logprobs",
    "context",
    "routing",
    "window",
    "truncate",
    "max_prompt_tokens",
    "template_args",
    "cache_salt",
    "hidden_states",
    "steer",
)

Check = Callable[[str, Any], Any]
"""From an option's name and a given value to the value in its usual form."""


class Request:
    """A prompt with options of its own, for `generate_batch`."""

    def __init__(self, prompt: Any, **options: Any) -> None:
        self.prompt = prompt
        self.options = options

    def __repr__(self) -> str:
        return f"Request({self.prompt!r}{''.join(f', {name}={value!r}' for name, value in self.options.items())})"


@dataclass(frozen=True)
class Kind:
    """A check, with the types in which the front doors take such a value."""

    check: Check
    wire: Any = None
    """The type of the server's field. None where there is no field, or where each route spells it its own way."""
    flag: Any = None
    """The type of the flag. None where there is no flag."""
    from_flag: Check | None = None
    """Reads a flag that only spells the value."""

    def __call__(self, name: str, value: Any) -> Any:
        return self.check(name, value)


def token_ids(name: str, value: Any) -> list[int]:
    """Read ids from a list, an array or a tensor, which may have a leading axis of one."""
    ids = _without_arrays(value)
    if hasattr(value, "shape") and len(value.shape) == 2 and len(ids) == 1:
        ids = ids[0]
    if isinstance(ids, list | tuple | range | set | frozenset):
        if set(map(type, ids)) <= {int}:
            return list(ids)
        ids = list(map(_without_arrays, ids))
        if all(map(_is_integer, ids)):
            return ids
    raise _wrong(name, "one sequence of token ids", value)


def one_or_more_ids(name: str, value: Any) -> list[int]:
    return token_ids(name, [value] if _is_integer(value) else value)


def whole(low: int, high: float = 2**31 - 1) -> Kind:
    def check(name: str, value: Any) -> int:
        if not _is_integer(value) or not low <= value <= high:
            raise _wrong(name, f"an integer from {low} to {high}", value)
        return int(value)

    return Kind(check, int, int)


def one_of(*choices: Any) -> Kind:
    def check(name: str, value: Any) -> Any:
        if getattr(value, "shape", None) == () and value.dtype == "bool":  # NumPy's own True and False.
            value = bool(value)
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            raise _wrong(name, " or ".join(map(repr, choices)), value)
        return value

    return Kind(check, type(choices[0]), type(choices[0]))


def _wrong(name: str, expected: str, value: Any) -> InputError:
    huge = isinstance(value, int) and value.bit_length() > 256
    return InputError(f"{name} must be {expected}, not {'a huge integer' if huge else reprlib.repr(value)}")


def _without_arrays(value: Any) -> Any:
    """An array or a tensor as Python's own lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def real(low: float, high: float) -> Kind:
    def check(name: str, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or value < low or not value <= high:
            raise _wrong(name, f"a number from {low:g} to {high:g}", value)
        return float(value)

    return Kind(check, float, float)


def _such_that(fits: Callable[[Any], Any], expected: str) -> Check:
    def check(name: str, value: Any) -> Any:
        if not fits(value):
            raise _wrong(name, expected, value)
        return value

    return check


def _instance(kind: Any, expected: str) -> Check:
    return _such_that(lambda value: isinstance(value, kind), expected)


def _several(name: str, value: Any, fits: Callable[[Any], Any], expected: str) -> tuple[Any, ...]:
    """One item, or a collection of them."""
    items = tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)
    if not all(map(fits, items)):
        raise _wrong(name, expected, value)
    return items


def _strings(most: int) -> Kind:
    def check(name: str, value: Any) -> tuple[str, ...]:
        if isinstance(value, list | tuple | set | frozenset) and len(value) > most:
            raise InputError(f"{name} takes up to {most:,} strings, not {len(value):,}")
        expected = "one or more strings, none of them empty"
        strings = _several(name, value, lambda text: isinstance(text, str) and text, expected)
        if max(map(len, strings), default=0) > MAX_STRING_LENGTH or sum(map(len, strings)) > MAX_STRINGS_LENGTH:
            raise InputError(
                f"{name} takes strings of up to {MAX_STRING_LENGTH:,} characters, and {MAX_STRINGS_LENGTH:,} in all"
            )
        return strings

    return Kind(check, wire=str | list[str], flag=list[str], from_flag=_escaped_flags)


def _bias(name: str, value: Any) -> dict[int, float]:
    bias = {}
    for key, amount in _instance(Mapping, "a mapping from token ids to numbers")(name, value).items():
        is_digits = isinstance(key, str) and key.isdecimal() and len(key) < 12  # JSON keys are strings.
        token = whole(0)(f"a key of {name}", int(key) if is_digits else key)
        is_ban = isinstance(amount, numbers.Real) and amount == -math.inf
        bias[token] = -math.inf if is_ban else real(-1e30, 1e30)(f"{name}[{token}]", amount)
    return bias


def _layers(name: str, value: Any) -> tuple[int, ...]:
    listed = list(value) if isinstance(value, range) else _without_arrays(value)
    return tuple(dict.fromkeys(map(int, _several(name, listed, _is_integer, "a list of layers' numbers"))))


def _steer(name: str, value: Any) -> dict[int, Any]:
    import numpy as np

    vectors = {}
    for key, given in _instance(Mapping, "a mapping from layers' numbers to vectors")(name, value).items():
        is_digits = isinstance(key, str) and key.removeprefix("-").isdecimal() and len(key) < 12
        layer = whole(-(2**31))(f"a key of {name}", int(key) if is_digits else key)
        try:
            with np.errstate(over="ignore"):
                vector = np.array(_without_arrays(given), np.float32)
        except (TypeError, ValueError, OverflowError):
            vector = np.empty((), np.float32)
        if not vector.ndim or vector.size != vector.shape[-1] or not np.isfinite(vector).all():
            raise _wrong(f"{name}[{layer}]", "one vector of finite numbers", given)
        vectors[layer] = vector.ravel()
    return vectors


def _processors(name: str, value: Any) -> tuple[Any, ...]:
    """transformers' `LogitsProcessorList` is a list, which may stand inside another."""
    items = _several(name, value, callable, "callables (tokens, logits) -> logits")
    return tuple(each for item in items for each in (item if isinstance(item, list) else [item]))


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


def _reasoning(name: str, value: Any) -> bool | int:
    if not isinstance(value, bool) and not (_is_integer(value) and 0 <= value < 2**31):
        raise _wrong(name, "True, False or the most tokens of thought", value)
    return value if isinstance(value, bool) else int(value) or False


def _prefix(name: str, value: Any) -> str | list[int]:
    return value if isinstance(value, str) else token_ids(name, value)


def _salt(name: str, value: Any) -> str:
    # The message leaves the value out, since a salt is a secret.
    if not isinstance(value, str) or not 0 < len(value) <= MAX_STRING_LENGTH:
        raise InputError(f"{name} must be a string of 1 to {MAX_STRING_LENGTH:,} characters")
    return str(value)


def _constraint(name: str, value: Any) -> Any:
    from unspool.constraints.protocol import Constraint

    return _instance(Constraint, "an unspool.Constraint, such as unspool.JsonSchema(schema)")(name, value)


def _as_given(name: str, value: Any) -> Any:
    return value


def _json_flag(flag: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{flag} must be a JSON object: {error}") from None


def _escaped_flags(flag: str, texts: list[str]) -> list[str]:
    return [text.replace("\\n", "\n").replace("\\t", "\t") for text in texts]


def _word_flag(flag: str, word: str) -> bool | int | str:
    """A switch, a count or a word."""
    if word.lower() in ("off", "false", "no"):
        return False
    if word.lower() in ("on", "true", "yes"):
        return True
    return int(word) if word.isdecimal() and len(word) < 20 else word


_SWITCH = one_of(True, False)
_BANS = _strings(MAX_STRINGS_LENGTH)
_STOPS = _strings(MAX_STOPS)
_IDS = Kind(one_or_more_ids, wire=list[int], flag=list[int])
_BIAS = Kind(_bias, wire=dict[str, float], flag=str, from_flag=_json_flag)
_PREFIX = Kind(_prefix, wire=str | list[int], flag=str)
_TEXT = Kind(_instance(str, "text"), wire=str, flag=str)
_PROMPT = Kind(_as_given, wire=str | list[int] | list[dict[str, Any]], flag=str)
_SPECULATE = Kind(_speculate, wire=bool | int | Literal["auto"], flag=str, from_flag=_word_flag)
_REASONING = Kind(_reasoning, flag=str, from_flag=_word_flag)
_EARLY_STOPPING = replace(one_of(True, False, "never"), wire=bool | Literal["never"])
_LOGPROBS = replace(whole(0), wire=None)
_TEMPLATE_ARGS = Kind(_named_values, flag=str, from_flag=_json_flag)
_STOP_WHEN = Kind(
    _such_that(lambda test: callable(test) and not isinstance(test, list), "one callable (tokens) -> bool")
)
_LAYERS = Kind(_layers, wire=list[int], flag=list[int])
_STEER = Kind(_steer, wire=dict[str, list[float]], flag=str, from_flag=_json_flag)


@dataclass(frozen=True)
class Options:
    """Checked options, each at its value for "off" unless set. docs/api.md says what they mean.

    An option is annotated with its `Kind` and, if it has a flag, with the flag's help.
    """

    max_tokens: Annotated[int | None, whole(0), "The most new tokens; by default 8,192, or 256 for raw text."] = None
    min_tokens: Annotated[int, whole(0), "The fewest new tokens."] = 0
    temperature: Annotated[float, real(0, 1e6), "0 is greedy."] = 0.0
    top_k: Annotated[int, whole(0), "Sample among the k likeliest tokens."] = 0
    top_p: Annotated[float, real(0, 1), "Sample among the likeliest tokens that hold this mass."] = 1.0
    min_p: Annotated[float, real(0, 1), "Drop tokens under this share of the best one's probability."] = 0.0
    seed: Annotated[int | None, whole(-(2**63), 2**64 - 1), "Makes sampling repeatable."] = None
    n: Annotated[int, whole(1, MAX_CANDIDATES), "How many candidates to return."] = 1

    beams: Annotated[int, whole(1, MAX_BEAMS), "The width of a beam search."] = 1
    length_penalty: Annotated[float, real(-20, 20), "The power of the length that divides a beam's score."] = 1.0
    early_stopping: Annotated[
        bool | Literal["never"], _EARLY_STOPPING, "End a beam search once enough beams have finished."
    ] = False

    particles: Annotated[
        int | None, whole(1, MAX_CANDIDATES), "Sample faithfully under a constraint, with this many particles."
    ] = None

    repetition_penalty: Annotated[float, real(1e-6, 1e9), "Above 1, discourages tokens already seen."] = 1.0
    no_repeat_ngram: Annotated[int, whole(0), "Never repeat an n-gram of this size."] = 0
    frequency_penalty: Annotated[float, real(-1e6, 1e6), "Taken off a token's logit each time it is written."] = 0.0
    presence_penalty: Annotated[float, real(-1e6, 1e6), "Taken off the logit of a token that was written."] = 0.0
    logit_bias: Annotated[Mapping[int, float], _BIAS, "A JSON object from token ids to amounts."] = field(
        default_factory=dict
    )
    skip_best_first: Annotated[bool, _SWITCH, "Ban the best token at the first step."] = False
    no_repeat_token: Annotated[bool, _SWITCH, "Ban the token just before."] = False
    ban: Annotated[Sequence[str], _BANS, "Never write this string; repeat for more."] = ()
    logits_processors: Annotated[Sequence[Callable[..., Any]], Kind(_processors)] = ()
    steer: Annotated[Mapping[int, Any], _STEER, "A JSON object from layers to vectors to add to their outputs."] = (
        field(default_factory=dict)
    )

    stop: Annotated[Sequence[str], _STOPS, r"Stop at this string; \n and \t are escapes. Repeat for more."] = ()
    stop_tokens: Annotated[Sequence[int], _IDS, "Stop at this id; repeat for more."] = ()
    stop_when: Annotated[Callable[[list[int]], bool] | None, _STOP_WHEN] = None
    ignore_eos: Annotated[bool, _SWITCH, "Write on past end tokens."] = False
    prefix: Annotated[str | Sequence[int], _PREFIX, "Text that the output must start with."] = ()
    suffix: Annotated[str, _TEXT, "Fill in the text between the prompt and this."] = ""
    heal: Annotated[bool | None, _SWITCH, "Let a token span the end of the prompt, as one may that of a prefix."] = None
    logprobs: Annotated[int | None, _LOGPROBS, "Report log-probabilities, with this many alternatives."] = None
    hidden_states: Annotated[Sequence[int], _LAYERS, "Put this layer's states in the trace; repeat for more."] = ()

    constraint: Annotated["Constraint | None", Kind(_constraint)] = None
    show_schema: Annotated[
        bool | None, _SWITCH, "Show a JSON Schema to the model in a chat; by default, if it has descriptions."
    ] = None
    tools: Annotated[Sequence[Any] | None, Kind(_instance(list | tuple, "a list of tools"))] = None
    tool_choice: Annotated[Any, Kind(_instance(str | Mapping, "a string or a mapping"))] = None
    reasoning: Annotated[bool | int | None, _REASONING, "Think first: on, off, or the most tokens of thought."] = None
    template_args: Annotated[
        Mapping[str, Any], _TEMPLATE_ARGS, "A JSON object of further arguments for the chat template."
    ] = field(default_factory=dict)

    negative_prompt: Annotated[Any, _PROMPT, "What guidance steers away from."] = None
    negative_context: Annotated[Mapping[str, Any] | None, Kind(_named_values)] = None
    guidance_scale: Annotated[float, real(-1e6, 1e6), "The strength of guidance; 1 is off."] = 1.0
    guidance_on: Annotated[Literal["all", "visual"], one_of("all", "visual"), "all, or visual codes only."] = "all"

    speculate: Annotated[Literal["auto"] | int, _SPECULATE, "auto, off, or a fixed draft length."] = "auto"
    window: Annotated[int | None, whole(1), "Predict each token from only this many before it."] = None
    truncate: Annotated[
        Literal["keep_end", "keep_start"] | None,
        one_of("keep_end", "keep_start"),
        "keep_end or keep_start of a prompt that does not fit.",
    ] = None
    max_prompt_tokens: Annotated[int | None, whole(1), "The longest prompt that fits."] = None
    context: Annotated[Mapping[str, Any] | None, Kind(_named_values)] = None
    cache_salt: Annotated[
        str | None, Kind(_salt, wire=str, flag=str), "Share cached state only with requests that have this salt."
    ] = None
    routing: Annotated[Any, Kind(_as_given)] = None


class Declaration(NamedTuple):
    kind: Kind
    help: str = ""


OPTIONS = {name: Declaration(*annotation.__metadata__) for name, annotation in Options.__annotations__.items()}
_OFF = vars(Options()) | {"speculate": 0}
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "particles")
OTHER_NAMES = {
    "max_new_tokens": "max_tokens",
    "max_length": "max_tokens",
    "num_beams": "beams",
    "num_return_sequences": "n",
    "do_sample": "temperature",
    "schema": "constraint",
    "regex": "constraint",
    "grammar": "constraint",
    "logits_processor": "logits_processors",
    "stopping_criteria": "stop_when",
    "output_hidden_states": "hidden_states",
}


def check_options(given: Mapping[str, Any], names: Iterable[str] | None = None) -> dict[str, Any]:
    """Check each given option by itself. None becomes the option's value for "off"."""
    known = OPTIONS.keys() if names is None else set(names)
    for name in given:
        if name in OPTIONS and name not in known:
            raise InputError(f"the option {name!r} does not apply here; this call takes {', '.join(sorted(known))}")
        if name not in known:
            guess = OTHER_NAMES.get(name) or next(iter(get_close_matches(str(name), known, 1)), None)
            raise InputError(f"unknown option {name!r}" + (f"; did you mean {guess!r}?" if guess else ""))
    checked = {name: _OFF[name] if value is None else OPTIONS[name].kind(name, value) for name, value in given.items()}
    for name in ("temperature", "max_tokens"):  # These two have no "off", so None leaves them open.
        if name in given and given[name] is None:
            del checked[name]
    return checked


def overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Join two layers of checked options. The upper one's sampling overrides the lower one's beams, and the reverse."""
    values = dict(below)
    if above.get("temperature") == 0:
        values.pop("particles", None)
    if above.get("particles") and values.get("temperature") == 0:
        del values["temperature"]
    if above.get("temperature", _implies_sampling(above)):
        values.pop("beams", None)
    elif above.get("beams", 1) > 1:
        values = {name: value for name, value in values.items() if name not in _SAMPLING}
    return values | dict(above)


def settle(given: Mapping[str, Any], inherited: Mapping[str, Any]) -> Options:
    """Join checked options with the model's defaults, and check them against each other."""
    values = overlay(inherited, given)
    if "n" not in given and "n" in values and not values.get("temperature"):
        values["n"] = min(values["n"], values.get("beams", 1))
    if _implies_sampling(given) or (values.get("n", 1) > 1 and values.get("beams", 1) == 1):
        values.setdefault("temperature", 1.0)
    options = Options(**values)
    if options.beams > 1 and options.temperature > 0:
        raise InputError("beams cannot be combined with sampling (temperature, top_k, top_p, min_p or particles)")
    if options.particles and not options.temperature:
        raise InputError("particles are samples, so they need a temperature above 0")
    if options.particles and options.n > options.particles:
        raise InputError(f"n={options.n} is more than particles={options.particles}")
    if options.n > options.beams > 1:
        raise InputError(f"n={options.n} is more than beams={options.beams}")
    has_negative = options.negative_prompt is not None or options.negative_context is not None
    if has_negative and "guidance_scale" not in values:
        raise InputError("a negative_prompt or negative_context needs a guidance_scale, such as 1.5")
    if "min_tokens" in given and options.min_tokens > given.get("max_tokens", math.inf):
        raise InputError(f"min_tokens={options.min_tokens} is more than max_tokens={options.max_tokens}")
    return options


def _implies_sampling(options: Mapping[str, Any]) -> bool:
    return any(options.get(name, _OFF[name]) != _OFF[name] for name in ("top_k", "top_p", "min_p", "particles"))

"""What a model's generation_config.json asks for, in our terms."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from unspool.errors import InputError, warn
from unspool.options import Check, check_options, one_or_more_ids, real, token_ids, whole

_RENAMED = {
    "max_new_tokens": "max_tokens",
    "num_beams": "beams",
    "num_return_sequences": "n",
    "length_penalty": "length_penalty",
    "early_stopping": "early_stopping",
    "repetition_penalty": "repetition_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "stop_strings": "stop",
}
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50}  # Those of transformers.
_FACTOR = real(1e-6, 1e9)
_REFUSED = ("constraints", "force_words_ids", "watermarking_config")
"""They promise something about every output, which would not hold without them."""
_IGNORED_UNLESS = {
    "diversity_penalty": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "max_time": None,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "return_timestamps": False,
}
"""They choose another way to search, sample or stop. Without them, an output is still the model's own."""
_IGNORED_SAMPLING_UNLESS = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "typical_p": 1}
_IGNORED_SAMPLING_UNLESS |= {"mirostat": 0, "xtc_probability": 0}  # A GGUF file may have these.


@dataclass(frozen=True)
class ModelDefaults:
    options: Mapping[str, Any] = field(default_factory=dict)
    max_length: int = 0
    min_length: int = 0
    """Both lengths count the decoder's prompt."""
    opening: tuple[int | None, ...] = ()
    """What follows the decoder's start token, such as a language tag. None is a slot that the model fills."""
    last_token: int | None = None
    """Forced at the limit."""
    bad_words: Sequence[tuple[int, ...]] = ()
    suppressed_first: frozenset[int] = frozenset()
    sequence_bias: Mapping[tuple[int, ...], float] = field(default_factory=dict)
    source_ngram: int = 0
    """The output must not repeat an n-gram of this size from the caller's prompt."""
    source_penalty: float = 1.0
    length_decay: Sequence[float] = ()
    renormalises: bool = False

    def opened(self, tags: Sequence[int]) -> list[int]:
        """The whole opening, with the caller's own tags in its first places."""
        opening = [*tags, *self.opening[len(tags) :]]
        if None in opening:
            raise InputError("this model's output opens with a tag, such as '<|en|>': start the prefix or text with it")
        return [token for token in opening if token is not None]


def listed_tokens(config: Mapping[str, Any], key: str) -> list[int]:
    """A key that may hold one id, several or none."""
    return [] if config.get(key) is None else one_or_more_ids(key, config[key])


def read_defaults(generation_config: Mapping[str, Any], vocab_size: int) -> ModelDefaults:
    try:
        return _read(generation_config, whole(0, vocab_size - 1))
    except (TypeError, ValueError) as error:
        raise InputError(f"the model's generation config cannot be used ({error}); pass defaults='none'") from None


def _opening(config: Mapping[str, Any], token_id: Check) -> tuple[int | None, ...]:
    positions = dict(config.get("forced_decoder_ids", []))
    if positions and "no_timestamps_token_id" in config and config["no_timestamps_token_id"] not in positions.values():
        positions[max(positions) + 1] = config["no_timestamps_token_id"]
    if "forced_bos_token_id" in config:
        positions[1] = config["forced_bos_token_id"]
    tokens = map(positions.get, range(1, whole(0, 64)("a forced position", max(positions, default=0)) + 1))
    return tuple(None if token is None else token_id("a forced token", token) for token in tokens)


def _bad_words(config: Mapping[str, Any]) -> list[tuple[int, ...]]:
    """As in transformers, a bad word that is only an end token does not count."""
    ends = [[token] for token in listed_tokens(config, "eos_token_id")]
    words = [token_ids("bad_words_ids", word) for word in config.get("bad_words_ids", []) if word not in ends]
    words += [[token] for token in listed_tokens(config, "suppress_tokens")]
    return [(*before, last) for *before, last in words if last >= 0]


def _sequence_bias(config: Mapping[str, Any], token_id: Check) -> dict[tuple[int, ...], float]:
    """A file has pairs of a sequence and its amount, and a model in memory may have a dict."""
    given = config.get("sequence_bias", [])
    amounts = {}
    for (*before, last), amount in given.items() if isinstance(given, Mapping) else given:
        sequence = (*token_ids("sequence_bias", before), token_id("a token of sequence_bias", last))
        amounts[sequence] = real(-math.inf, 1e30)("an amount of sequence_bias", amount)
    return amounts


def _length_decay(config: Mapping[str, Any]) -> tuple[float, ...]:
    key = "exponential_decay_length_penalty"
    if key not in config:
        return ()
    start, factor = config[key]
    return whole(0)(f"the start of {key}", start), _FACTOR(f"the factor of {key}", factor)


def _options(config: Mapping[str, Any]) -> dict[str, Any]:
    options = {ours: config[theirs] for theirs, ours in _RENAMED.items() if theirs in config}
    ignored_unless: dict[str, Any] = dict(_IGNORED_UNLESS)
    if config.get("do_sample") and options.get("beams", 1) == 1:
        options |= _SAMPLING_DEFAULTS | {key: config[key] for key in _SAMPLING if key in config}
        ignored_unless |= _IGNORED_SAMPLING_UNLESS
    else:
        ignored_unless["do_sample"] = False
    if config.get("min_new_tokens"):
        options["min_tokens"] = config["min_new_tokens"] + 1  # Ours counts the end token.
    if config.get("token_healing"):
        options["heal"] = True
    if ignored := [key for key, neutral in ignored_unless.items() if config.get(key, neutral) != neutral]:
        warn(f"the model's generation config sets {', '.join(ignored)}, which unspool does not apply")
    return check_options(options)


def _read(generation_config: Mapping[str, Any], token_id: Check) -> ModelDefaults:
    config = {key: value for key, value in generation_config.items() if value is not None}
    if refused := list(filter(config.get, _REFUSED)):
        raise InputError(f"it sets {', '.join(refused)}, which only a constraint or a processor of your own can apply")
    last_tokens = listed_tokens(config, "forced_eos_token_id")
    return ModelDefaults(
        options=_options(config),
        max_length=whole(0)("max_length", config.get("max_length", 0)),
        min_length=whole(0)("min_length", config.get("min_length", 0)),
        opening=_opening(config, token_id),
        last_token=token_id("forced_eos_token_id", last_tokens[0]) if last_tokens else None,
        bad_words=_bad_words(config),
        suppressed_first=frozenset(token for token in listed_tokens(config, "begin_suppress_tokens") if token >= 0),
        sequence_bias=_sequence_bias(config, token_id),
        source_ngram=whole(0, 64)("encoder_no_repeat_ngram_size", config.get("encoder_no_repeat_ngram_size", 0)),
        source_penalty=_FACTOR("encoder_repetition_penalty", config.get("encoder_repetition_penalty", 1)),
        length_decay=_length_decay(config),
        renormalises=bool(config.get("renormalize_logits")),
    )

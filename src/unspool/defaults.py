"""What a model's generation_config.json asks for, in our terms."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from unspool.errors import InputError, UnspoolWarning
from unspool.options import check_options, token_ids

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
_UNSUPPORTED_UNLESS = {
    "bad_words_ids": [],
    "constraints": [],
    "diversity_penalty": 0,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "guidance_scale": 1,
    "max_time": None,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "remove_invalid_values": False,
    "renormalize_logits": False,
    "return_timestamps": False,
    "sequence_bias": [],
    "token_healing": False,
    "watermarking_config": None,
}
_UNSUPPORTED_SAMPLING_UNLESS = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "typical_p": 1}


@dataclass(frozen=True)
class ModelDefaults:
    options: Mapping[str, Any] = field(default_factory=dict)
    max_length: int | None = None
    min_length: int = 0
    """Both lengths count the decoder's prompt."""
    first_token: int | None = None
    last_token: int | None = None
    """Forced at the start, and at the limit."""
    forced: Mapping[int, int] = field(default_factory=dict)
    """Tokens by their position in the decoder's whole sequence."""
    suppressed: frozenset[int] = frozenset()
    suppressed_first: frozenset[int] = frozenset()

    def inherited(self, prompt_length: int) -> dict[str, Any]:
        """The default options for a prompt of this length."""
        options = dict(self.options)
        if self.max_length is not None and self.max_length > prompt_length:
            options.setdefault("max_tokens", self.max_length - prompt_length)
        if self.min_length > prompt_length:
            options.setdefault("min_tokens", self.min_length - prompt_length + 1)
        return options


def listed_tokens(config: Mapping[str, Any], key: str) -> list[int]:
    """A key that may hold one id, several or none."""
    value = config.get(key)
    return [] if value is None else token_ids(key, [value] if isinstance(value, int) else value)


def read_defaults(generation_config: Mapping[str, Any]) -> ModelDefaults:
    config = {key: value for key, value in generation_config.items() if value is not None}
    options = {ours: config[theirs] for theirs, ours in _RENAMED.items() if theirs in config}
    unsupported: dict[str, Any] = dict(_UNSUPPORTED_UNLESS)
    if config.get("do_sample") and options.get("beams", 1) == 1:
        options |= {"temperature": 1.0} | {key: config[key] for key in _SAMPLING if key in config}
        unsupported |= _UNSUPPORTED_SAMPLING_UNLESS
    else:
        unsupported["do_sample"] = False
    if config.get("min_new_tokens"):
        options["min_tokens"] = config["min_new_tokens"] + 1  # Ours counts the end token.
    suppressed = listed_tokens(config, "suppress_tokens")
    if all(len(word) == 1 for word in config.get("bad_words_ids", [])):
        ends = listed_tokens(config, "eos_token_id")
        suppressed += [word[0] for word in config.pop("bad_words_ids", []) if word[0] not in ends]
    if ignored := [key for key, neutral in unsupported.items() if config.get(key, neutral) != neutral]:
        message = f"the model's generation config sets {', '.join(ignored)}, which unspool does not apply"
        warnings.warn(message, UnspoolWarning, stacklevel=4)
    positions = dict(config.get("forced_decoder_ids", []))
    if positions and "no_timestamps_token_id" in config and config["no_timestamps_token_id"] not in positions.values():
        positions[max(positions) + 1] = config["no_timestamps_token_id"]
    try:
        options = check_options(options)
    except InputError as error:
        raise InputError(f"in the model's generation config, {error}; load it with defaults='none'") from None
    return ModelDefaults(
        options=options,
        max_length=config.get("max_length"),
        min_length=config.get("min_length", 0),
        first_token=config.get("forced_bos_token_id"),
        last_token=next(iter(listed_tokens(config, "forced_eos_token_id")), None),
        forced={position: token for position, token in positions.items() if token is not None},
        suppressed=frozenset(suppressed),
        suppressed_first=frozenset(listed_tokens(config, "begin_suppress_tokens")),
    )

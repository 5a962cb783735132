"""Read a transformers model's limits and defaults from its configs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import transformers

from unspool.backends.positions import stretched_length
from unspool.errors import InputError

_DECODER_LIMITS = ("max_target_positions", "max_decoder_position_embeddings", "max_position_embeddings", "max_seq_len")
_MODULE_LIMITS = (*_DECODER_LIMITS, "n_positions", "block_size")
_MODULE_KEYS = (*_MODULE_LIMITS, "bos_token_id", "eos_token_id")
_ENCODER_LIMITS = ("max_encoder_position_embeddings", "max_position_embeddings")
# These classes of transformers have a `generate` of their own, which decodes text with the usual loop.
_USUAL_DECODING = re.compile(
    r"Whisper|Janus|GraniteSpeech(Plus)?ForCond|CohereAsr|Nemotron3_5Transcribe|Molmo3|SeamlessM4T\w+ToText"
)


@dataclass(frozen=True)
class RopeSwitch:
    """Rotary frequencies that change once the largest position in a call passes `length`."""

    length: int
    keeps_changing: bool
    """True for dynamic scaling; LongRoPE changes once."""
    factor: float

    def frequencies(self, end: int) -> int:
        """Equal for sequence lengths that are rotated alike. It is 0 for the usual frequencies."""
        if end <= self.length:
            return 0
        return end if self.keeps_changing else 1


def decoder_config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


def refuse_own_decoding(model: Any) -> None:
    """Models of speech and music may draw several codes a step, or feed back something other than the token.

    A `generate` in other people's code is taken for a wrapper, as it nearly always is.
    """
    for kind in type(model).__mro__:
        methods = {"_sample", "generate"} if kind.__module__.startswith("transformers.") else {"_sample"}
        is_usual = kind is transformers.GenerationMixin or _USUAL_DECODING.match(kind.__name__)
        if methods & vars(kind).keys() and not is_usual:
            raise InputError(
                f"{type(model).__name__} decodes in a way of its own, and not one token a step from forward(), "
                "so unspool cannot give what its generate() gives"
            )


def rope_switch(model: Any) -> RopeSwitch | None:
    config = decoder_config(model)
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *rope.values()):
        kind = settings.get("rope_type", "") if isinstance(settings, dict) else ""
        if kind == "longrope":
            return RopeSwitch(settings["original_max_position_embeddings"], False, 1.0)
        if "dynamic" in kind:
            return RopeSwitch(config.max_position_embeddings, True, settings.get("factor") or 1.0)
    return None


def _limit(config: Any, names: tuple[str, ...]) -> int | None:
    values = (config.get(name) if isinstance(config, Mapping) else getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def context_length(model: Any) -> int | None:
    limit = _limit(decoder_config(model), _DECODER_LIMITS)
    switch = rope_switch(model)
    if limit and switch:
        return int(limit * switch.factor)
    return limit and stretched_length(vars(decoder_config(model)), limit)


def module_config(module: Any) -> dict[str, Any]:
    """A user's config may be a dict, or keep its values in its class or in slots."""
    config = getattr(module, "config", None)
    if isinstance(config, Mapping):
        return dict(config)
    values = {name: getattr(config, name, None) for name in dir(type(config)) if name in _MODULE_KEYS}
    return values | getattr(config, "__dict__", {})


def module_context_length(config: Mapping[str, Any]) -> int | None:
    return _limit(config, _MODULE_LIMITS)


def source_length(model: Any) -> int | None:
    if not model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        return None
    return _limit(getattr(model.config, "encoder", model.config), _ENCODER_LIMITS)


def embedding_table(model: Any) -> Any:
    try:
        return model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None


def input_vocab_size(model: Any, vocab_size: int) -> int:
    if not hasattr(embedding_table(model), "weight"):
        return vocab_size
    size = len(embedding_table(model).weight)
    if model.config.is_encoder_decoder:
        return max(size, vocab_size)
    # Some models put their placeholders just past the embedding table.
    placeholders = (getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    return max([size, *(token + 1 for token in placeholders if isinstance(token, int))])


def generation_config(model: Any) -> dict[str, Any]:
    """The keys that the model really sets."""
    config: Any = getattr(model, "generation_config", None)
    values = config.to_diff_dict() if hasattr(config, "to_diff_dict") else {}
    return {key: value for key, value in values.items() if value is not None and not key.startswith("_")}


def start_token(model: Any) -> int | None:
    """The token that an encoder-decoder model's output begins with."""
    configs = (getattr(model, "generation_config", None), model.config, decoder_config(model))
    values = (getattr(config, key, None) for key in ("decoder_start_token_id", "bos_token_id") for config in configs)
    return next((value for value in values if isinstance(value, int)), None)

"""A request's fields as the engine's options, over the server's defaults."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from unspool.constraints import Constraint, from_fields
from unspool.constraints.json_schema import with_description
from unspool.engine.engine import Engine
from unspool.engine.prompts import check_range, output_reserve, room
from unspool.options import ANSWER_MAX_TOKENS, check_options, overlay
from unspool.wire.bodies import ENGINE_FIELDS, Body, ResponseFormat
from unspool.wire.failures import WireError
from unspool.wire.host import Host
from unspool.wire.limits import Limits
from unspool.wire.messages import read_chat

Processor = Callable[[list[int], Any], Any]
NO_LIMIT = -1
MOST_TOKENS = 2**31 - 1
MOST_STOPS = 64
"""Each is looked for after every token, on the thread that all requests share."""
MOST_HIDDEN_VALUES = 2**23
"""In one answer. As JSON, they take about 170 MB."""
_PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}


def read_options(host: Host, body: Body, own: dict[str, Any], text_max_tokens: int | None) -> dict[str, Any]:
    """`own` are the options that the API spells in its own way. None turns a default off.

    `text_max_tokens` is the API's own default for free text, where it has one.
    """
    asked = _shared(body) | own
    _check_limits(asked, host.limits)
    options = overlay({"n": 1, **host.defaults}, asked)
    is_structured = options.get("constraint") is not None or bool(options.get("tools"))
    if text_max_tokens is not None and not is_structured:
        options.setdefault("max_tokens", text_max_tokens)
    if options.get("max_tokens") == NO_LIMIT:
        options["max_tokens"] = MOST_TOKENS  # The engine lowers it to what the context and the cache leave.
    if options.get("window"):
        for name in "window", "max_tokens":
            check_window_tokens(name, asked.get(name) or 0, host.limits)
        if options.get("max_tokens", ANSWER_MAX_TOKENS) > host.limits.window_tokens:
            options["max_tokens"] = host.limits.window_tokens
    if options.get("hidden_states"):
        _bound_hidden_states(host.engine, body, options, asked)
    if "template_args" in host.defaults:
        options["template_args"] = {**host.defaults["template_args"], **asked.get("template_args", {})}
    if "min_tokens" not in asked and options.get("max_tokens", MOST_TOKENS) < options.get("min_tokens", 0):
        options["min_tokens"] = options["max_tokens"]
    if options.get("truncate") and asked.get("max_tokens", NO_LIMIT) == NO_LIMIT:
        _spare_the_prompt(host.engine, options)
    # OpenAI's default temperature of 1 suits prose. It makes a small model's calls and values worse.
    if not is_structured and options.get("beams", 1) == 1 and not _has_own_strategy(host.engine):
        options.setdefault("temperature", 1.0)
    if body.negative_prompt is not None and "guidance_scale" not in options:
        raise WireError("negative_prompt needs guidance_scale", param="negative_prompt")
    if body.repeat_last_n != NO_LIMIT:
        _narrow_penalties(options, body.repeat_last_n)
    if body.allowed_token_ids is not None:
        check_range("allowed_token_ids", body.allowed_token_ids, host.engine.info.vocab_size)
        options.setdefault("logits_processors", []).append(_only(body.allowed_token_ids))
    return options


def check_window_tokens(name: str, count: int, limits: Limits) -> None:
    if count > limits.window_tokens:
        raise WireError(f"{name} is {count} tokens; with window, the limit is {limits.window_tokens}", param=name)


def _shared(body: Body) -> dict[str, Any]:
    options = {name: value for name in ENGINE_FIELDS if (value := getattr(body, name)) is not None}
    if body.top_k == -1:  # vLLM's spelling of "off".
        options["top_k"] = 0
    if body.seed == -1:  # Other servers draw a seed for this one.
        options["seed"] = None
    if body.use_beam_search:  # In vLLM the width is `n`.
        options.setdefault("beams", body.n or 1)
        options["temperature"] = 0.0
    if body.truncate_prompt_tokens is not None:
        options.setdefault("truncate", "keep_end" if body.truncation_side == "left" else "keep_start")
        if body.truncate_prompt_tokens != NO_LIMIT:
            options["max_prompt_tokens"] = body.truncate_prompt_tokens
    if body.stop is not None:
        options["stop"] = [stop for stop in ([body.stop] if isinstance(body.stop, str) else body.stop) if stop]
    if isinstance(body.negative_prompt, list) and any(isinstance(item, dict) for item in body.negative_prompt):
        options["negative_prompt"] = read_chat(body.negative_prompt, "negative_prompt")
    if (constraint := _constraint(body)) is not None or any(body.formats().values()):
        options["constraint"] = constraint
    if body.routing is not None:
        from unspool.workspace.routing import Routing

        options["routing"] = Routing(**body.routing.model_dump(exclude_none=True))
    return options


def _check_limits(options: dict[str, Any], limits: Limits) -> None:
    for name, most in (("n", limits.n), ("beams", limits.beams), ("particles", limits.beams)):
        if options.get(name, 1) > most:
            raise WireError(f"{name} is {options[name]}; the limit is {most}", param=name)
    if len(options.get("stop", ())) > MOST_STOPS:
        raise WireError(f"stop has {len(options['stop'])} strings; the limit is {MOST_STOPS}", param="stop")


def _bound_hidden_states(engine: Engine, body: Body, options: dict[str, Any], asked: dict[str, Any]) -> None:
    if not getattr(body, "trace", False):
        message = 'hidden_states come in the trace, so they need "trace": true, on a route for completions'
        raise WireError(message, param="hidden_states")
    prompts = getattr(body, "prompt", None)
    count = len(prompts) if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int) else 1
    count *= max(1, *(options.get(name) or 1 for name in ("n", "beams", "particles")))
    most = MOST_HIDDEN_VALUES // (count * len(set(options["hidden_states"])) * (engine.backend.hidden_size or 1))
    if not most or asked.get("max_tokens", NO_LIMIT) > most:
        raise WireError(f"with these hidden_states, max_tokens may be at most {most}", param="hidden_states")
    options["max_tokens"] = min(most, options.get("max_tokens", ANSWER_MAX_TOKENS))


def _spare_the_prompt(engine: Engine, options: dict[str, Any]) -> None:
    """The engine cuts a prompt to leave all of `max_tokens`. A limit that no client asked for is not worth that."""
    context = room(engine.backend, options.get("window") or None)
    if context is None or engine.backend.encoder_decoder or options.get("max_prompt_tokens"):
        return
    limit = options.get("max_tokens", MOST_TOKENS)
    reserved = max(min(limit, output_reserve(context, None)), options.get("min_tokens", 0))
    prefix = options.get("prefix", ())
    if isinstance(prefix, str) and engine.tokenizer is not None:
        prefix = engine.tokenizer.encode(prefix[: 16 * context])  # A huge one is refused later, and cheaply.
    if (longest := context - reserved - len(prefix)) > 0:
        options["max_prompt_tokens"] = longest


def _has_own_strategy(engine: Engine) -> bool:
    """A model's own settings beat any default."""
    return "temperature" in engine.default_options or engine.default_options.get("beams", 1) > 1


def _constraint(body: Body) -> Constraint | None:
    # llama.cpp's clients send an empty grammar for none.
    fields = {"schema": body.json_schema, "regex": body.regex, "choice": body.choice, "grammar": body.grammar or None}
    spellings = {"schema, regex, choice, grammar and quote": fields | {"quote": body.quote or None}}
    if (outputs := body.structured_outputs) is not None:
        schema = {"type": "object"} if outputs.json_object and outputs.json_schema is None else outputs.json_schema
        others = outputs.model_dump(include={"regex", "choice", "grammar"})
        spellings["structured_outputs"] = {"schema": schema} | others
    for name, wanted in body.formats().items():
        if wanted is not None and wanted.type != "text":
            spellings[name] = {"schema": _schema_of(name, wanted)}
    used = [name for name, values in spellings.items() if any(value is not None for value in values.values())]
    if len(used) > 1:
        raise WireError(f"{used[-1]} excludes {used[0]}", param=used[-1])
    return from_fields(**spellings[used[0]]) if used else None


def _schema_of(name: str, wanted: ResponseFormat) -> dict[str, Any]:
    named = wanted.nested or wanted
    if wanted.type == "json_object" and not named.json_schema:
        return {"type": "object"}
    if named.json_schema is None:
        param = f"{name}.json_schema.schema" if name == "response_format" else f"{name}.schema"
        raise WireError(f"{param} is required", param=param, code="missing_required_parameter")
    return with_description(named.json_schema, named.description)


def _narrow_penalties(options: dict[str, Any], last: int) -> None:
    """llama.cpp's `repeat_last_n`: the three penalties count only that many tokens, those of the prompt too."""
    given = check_options({name: options.get(name, off) for name, off in _PENALTIES.items()})
    if last and given != _PENALTIES:
        options["logits_processors"] = [_recent_penalty(last, *given.values())]
    if last == 0 or given != _PENALTIES:
        options |= _PENALTIES


def _recent_penalty(last: int, repetition: float, frequency: float, presence: float) -> Processor:
    def penalise(tokens: list[int], logits: Any) -> Any:
        for token, count in Counter(tokens[-last:]).items():
            if token < len(logits):
                scaled = logits[token] / repetition if logits[token] > 0 else logits[token] * repetition
                logits[token] = scaled - count * frequency - presence
        return logits

    return penalise


def _only(allowed: list[int]) -> Processor:
    ids = sorted(set(allowed))

    def mask(tokens: list[int], logits: Any) -> Any:
        kept = logits[ids]
        logits[:] = -math.inf
        logits[ids] = kept
        return logits

    return mask

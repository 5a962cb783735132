"""A request body as prompts and options for the engine."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from unspool.constraints import Constraint, from_fields
from unspool.wire.bodies import Body, ChatBody, CompletionBody, EngineOptions, read_body
from unspool.wire.failures import WireError
from unspool.wire.limits import Limits
from unspool.wire.messages import read_messages

if TYPE_CHECKING:
    from unspool import Engine

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
DEFAULT_CHAT_TOKENS = 4096
DEFAULT_COMPLETION_TOKENS = 16
MOST_STOPS = 64
"""Each is looked for after every token, on the thread that all requests share."""


@dataclass(frozen=True)
class Call:
    """A checked request. Every prompt runs with the same options."""

    body: ChatBody | CompletionBody
    prompts: list[Any]
    options: dict[str, Any]


def parse(engine: "Engine", url: str, body: Any, limits: Limits | None = None) -> Call:
    """Read the decoded JSON sent to `url`, or raise `InputError`. This may compile a schema, so it may block."""
    limits = limits or Limits()
    if url not in (CHAT, COMPLETIONS):
        raise WireError(f"the url must be {CHAT} or {COMPLETIONS}, not {url!r}", param="url", status=404)
    if url == CHAT:
        chat = read_body(ChatBody, body, limits.nesting)
        return Call(chat, [read_messages(chat.messages)], _options(engine, chat, limits) | _chat_options(chat))
    completion = read_body(CompletionBody, body, limits.nesting)
    options = _options(engine, completion, limits) | _completion_options(engine, completion)
    return Call(completion, _prompts(completion.prompt, min(limits.prompts, limits.queue)), options)


def _prompts(prompt: str | list[Any], most: int) -> list[Any]:
    def is_ids(value: Any) -> bool:
        return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)

    if isinstance(prompt, str) or is_ids(prompt):
        return [prompt]
    if not prompt or not all(isinstance(item, str) or is_ids(item) for item in prompt):
        raise WireError("prompt must be a string, a list of token ids, or a list of either", param="prompt")
    if len(prompt) > most:
        raise WireError(f"prompt has {len(prompt)} items; the limit is {most}", param="prompt")
    return prompt


def _options(engine: "Engine", body: Body, limits: Limits) -> dict[str, Any]:
    options = {name: value for name in EngineOptions.model_fields if (value := getattr(body, name)) is not None}
    for name, most in (("n", limits.n), ("beams", limits.beams)):
        if options.get(name, 1) > most:
            raise WireError(f"{name} is {options[name]}; the limit is {most}", param=name)
    if body.temperature is None and (body.beams or 1) == 1 and not _has_own_strategy(engine):
        options["temperature"] = 1.0
    if body.top_k == -1:  # vLLM's spelling of "off".
        options["top_k"] = 0
    if isinstance(body.stop, list) and len(body.stop) > MOST_STOPS:
        raise WireError(f"stop has {len(body.stop)} strings; the limit is {MOST_STOPS}", param="stop")
    if body.stop is not None:
        options["stop"] = [stop for stop in ([body.stop] if isinstance(body.stop, str) else body.stop) if stop]
    if body.negative_prompt is not None and body.guidance_scale is None:  # The library's warning reaches no client.
        raise WireError("negative_prompt needs guidance_scale", param="negative_prompt")
    if isinstance(body.negative_prompt, list) and any(isinstance(item, dict) for item in body.negative_prompt):
        options["negative_prompt"] = read_messages(options["negative_prompt"], "negative_prompt")
    if (constraint := _constraint(body)) is not None:
        options["constraint"] = constraint
    if body.routing is not None:
        from unspool.workspace.routing import Routing

        options["routing"] = Routing(**body.routing.model_dump(exclude_none=True))
    return options


def _has_own_strategy(engine: "Engine") -> bool:
    """OpenAI's default is temperature 1 where the library's is 0, but a model's own settings beat both."""
    config = engine.backend.generation_config
    return bool(config.get("do_sample")) or (config.get("num_beams") or 1) > 1


def _constraint(body: Body) -> Constraint | None:
    schema = body.json_schema
    if (wanted := body.response_format) is not None and wanted.type != "text":
        if any(field is not None for field in (schema, body.regex, body.choice, body.grammar)):
            raise WireError("response_format excludes schema, regex, choice and grammar", param="response_format")
        if (wanted.type == "json_schema") != (wanted.json_schema is not None):
            raise WireError(
                'response_format needs json_schema exactly when its type is "json_schema"', param="response_format"
            )
        schema = wanted.json_schema.json_schema if wanted.json_schema else {"type": "object"}
    return from_fields(schema=schema, regex=body.regex, choice=body.choice, grammar=body.grammar)


def _completion_options(engine: "Engine", body: CompletionBody) -> dict[str, Any]:
    if body.best_of not in (None, 1, body.n):
        raise WireError("best_of is not supported; use beams", param="best_of", code="unsupported_parameter")
    if body.echo and (body.truncate is not None or body.max_prompt_tokens is not None):
        raise WireError("echo excludes truncate and max_prompt_tokens", param="echo")
    if body.echo and engine.backend.encoder_decoder:
        raise WireError("echo needs a decoder-only model", param="echo")
    options: dict[str, Any] = {"max_tokens": DEFAULT_COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens}
    return options if body.logprobs is None else options | {"logprobs": body.logprobs}


def _chat_options(body: ChatBody) -> dict[str, Any]:
    limit = body.max_completion_tokens or body.max_tokens
    if limit == 0:
        raise WireError("max_tokens must be at least 1", param="max_tokens")
    options: dict[str, Any] = {"max_tokens": limit or DEFAULT_CHAT_TOKENS}
    if body.logprobs:
        options["logprobs"] = body.top_logprobs or 0
    elif body.top_logprobs:
        raise WireError("top_logprobs needs logprobs to be true", param="top_logprobs")
    if body.template_args:
        options["template_args"] = body.template_args
    if body.tools:
        options |= {"tools": body.tools, "tool_choice": _tool_choice(body)}
    elif body.tool_choice not in (None, "none", "auto"):
        raise WireError("tool_choice needs tools", param="tool_choice")
    return options


def _tool_choice(body: ChatBody) -> str | dict[str, Any] | None:
    choice = body.tool_choice
    if body.parallel_tool_calls:
        return choice
    return {**(choice if isinstance(choice, dict) else {"type": choice or "auto"}), "parallel": False}

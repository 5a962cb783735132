"""The fields that the APIs share, and their types. Ranges are the engine's to check."""

import json
import math
import re
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model, field_validator

from unspool.json_values import levels, whole_as_int
from unspool.options import OPTIONS
from unspool.wire import synonyms
from unspool.wire.failures import WireError

MOST_LOGPROBS = 20
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_SURROGATE = re.compile("[\ud800-\udfff]")


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


ENGINE_FIELDS: dict[str, Any] = {name: (kind.wire | None, None) for name, (kind, _) in OPTIONS.items() if kind.wire}
"""The type and the default of each field that goes to the engine under its own name."""

if TYPE_CHECKING:

    class EngineOptions(Fields):
        def __getattr__(self, name: str) -> Any: ...

else:
    EngineOptions = create_model("EngineOptions", __base__=Fields, **ENGINE_FIELDS)


class StreamOptions(Fields):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None
    continuous_usage_stats: bool | None = None
    reasoning_summary_delivery: str | None = None


class NamedSchema(Fields):
    name: str | None = "response"
    description: str | None = None
    strict: bool | None = None
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")


class ResponseFormat(NamedSchema):
    """Chat Completions puts the schema in an object of its own. The other APIs and llama.cpp put it beside the type."""

    type: Literal["text", "json_object", "json_schema"]
    nested: NamedSchema | None = Field(default=None, alias="json_schema")


class StructuredOutputs(Fields):
    """vLLM's constraints."""

    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None


class ReasoningFields(Fields):
    effort: Effort | None = None
    mode: Literal["standard"] | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: str | None = None
    """Which earlier thoughts the model sees. Here its template decides."""


class RoutingFields(Fields):
    budget: int | None = None
    actions: list[str] | None = None
    cost: dict[str, float] | list[float] | None = None
    lambda_cost: float | None = None
    kappa_risk: float | None = None


class Addressed(Fields):
    model: str | None = None


class Body(Addressed, EngineOptions):
    """What every request to generate may hold."""

    max_tokens: int | None = Field(None, ge=-1)
    n: int | None = Field(None, ge=1)
    stream: bool = False
    stream_options: StreamOptions | None = None
    closed_as_length: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    json_schema: dict[str, Any] | str | None = Field(None, alias="schema")
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    quote: bool | str | None = None
    routing: RoutingFields | None = None
    use_beam_search: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"
    allowed_token_ids: list[int] | None = Field(None, min_length=1)
    repeat_last_n: int = Field(-1, ge=-1)

    def formats(self) -> dict[str, ResponseFormat | None]:
        """By the names of the fields that can hold one in this API."""
        return {"response_format": self.response_format}

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _read_pairs(cls, bias: Any) -> Any:
        """llama.cpp also takes a list of pairs, and false for a token that must never come."""
        if isinstance(bias, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in bias):
            bias = {str(token): amount for token, amount in bias}
        if isinstance(bias, dict):
            return {token: -math.inf if amount is False else amount for token, amount in bias.items()}
        return bias


class ConversationBody(Body):
    """What the three APIs for conversations share."""

    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    reasoning: ReasoningFields | bool | int | None = None
    reasoning_effort: Effort | None = None
    include_reasoning: bool = True
    template_args: dict[str, Any] | None = None


F = TypeVar("F", bound=Fields)


def read_body(kind: type[F], body: Any, nesting: int) -> F:
    """Check decoded JSON against `kind`. A null counts as a field left out, and 2.0 is 2, as in JSON itself."""
    if not isinstance(body, dict):
        raise WireError("the body must be a JSON object")
    for name, value in body.items():
        _check_values([name, value], nesting, name.encode(errors="replace").decode()[:80])
    fields = {field.alias or name for name, field in kind.model_fields.items()}
    present = {name: whole_as_int(value) for name, value in body.items() if value is not None}
    given, called = synonyms.in_our_names(present, fields)
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise _explain(error, fields, called) from None


def _check_values(values: list[Any], nesting: int, param: str) -> None:
    """Refuse what JSON can spell but nothing downstream can take."""
    for depth, level in enumerate(levels(values)):
        if depth == nesting:
            raise WireError(f"{param} is nested more than {nesting} deep", param=param)
        for value in level:
            if isinstance(value, float) and not math.isfinite(value):
                raise WireError(f"{param} holds a number that is not finite", param=param)
            if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
                raise WireError(f"{param} holds half of a UTF-16 surrogate pair", param=param)


def _explain(error: ValidationError, fields: set[str], called: dict[str, str]) -> WireError:
    faults = error.errors(include_url=False, include_input=False)
    # A misspelt name is the likelier cause of a missing one.
    first = next((fault for fault in faults if fault["type"] == "extra_forbidden"), faults[0])
    name, *inner = map(str, first["loc"])
    # A union gives one fault for each of its members, under the member's type name.
    path = ".".join([called.get(name, name), *(step for step in inner if not step[:1].isupper())])
    if first["type"] == "extra_forbidden":
        message = f"the parameter {path[:80]} is not supported{'' if inner else _hint(name, fields)}"
        return WireError(message, param=path[:80], code="unsupported_parameter")
    if first["type"] == "missing":
        return WireError(f"the parameter {path} is required", param=path, code="missing_required_parameter")
    reasons = dict.fromkeys(fault["msg"] for fault in faults if fault["loc"][0] == name)
    path = path if len(reasons) == 1 else called.get(name, name)
    return WireError(f"{path}: {'; or '.join(reasons).lower()}", param=path, code="invalid_value")


def _hint(name: str, fields: set[str]) -> str:
    if name in synonyms.NEUTRAL:
        return f", except as {json.dumps(synonyms.NEUTRAL[name][0])}"
    if name in synonyms.RENAMED:
        return " on this route"
    nearest = get_close_matches(name[:80], fields | synonyms.KNOWN, 1)
    return f"; did you mean {nearest[0]}?" if nearest else ""

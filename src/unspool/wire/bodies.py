"""The fields of a request body and their types. Ranges are the engine's to check."""

import math
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, create_model

from unspool.options import OPTIONS
from unspool.wire.failures import WireError

IGNORED = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt"}
)
"""Fields that never change the output."""
NEUTRAL: dict[str, Any] = {"modalities": ["text"], "suffix": "", "reasoning_effort": "none", "verbosity": "medium"}
"""Fields that we lack, with the one value that asks for nothing."""
MOST_LOGPROBS = 20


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


class NamedSchema(Fields):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    json_schema: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class RoutingFields(Fields):
    budget: int | None = None
    actions: list[str] | None = None
    cost: dict[str, float] | list[float] | None = None
    lambda_cost: float | None = None
    kappa_risk: float | None = None


class Body(EngineOptions):
    max_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1)
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    routing: RoutingFields | None = None
    trace: bool = False


class CompletionBody(Body):
    prompt: str | list[Any]
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    best_of: int | None = None


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    template_args: dict[str, Any] | None = Field(
        None, validation_alias=AliasChoices("template_args", "chat_template_kwargs")
    )


B = TypeVar("B", bound=Body)


def read_body(kind: type[B], body: Any, nesting: int) -> B:
    """Check decoded JSON against `kind`. A null counts as a field left out, and 2.0 is 2, as in JSON itself."""
    if not isinstance(body, dict):
        raise WireError("the body must be a JSON object")
    for name, value in body.items():
        _check_values([name, value], nesting, name.encode(errors="replace").decode()[:80])
    given = {
        name: int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
        for name, value in body.items()
        if value is not None and name not in IGNORED and NEUTRAL.get(name) != value
    }
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise _explain(error) from None


def _check_values(values: list[Any], nesting: int, param: str) -> None:
    """Refuse what JSON can spell but nothing downstream can take, level by level so that depth costs no stack."""
    for _ in range(nesting):
        inner: list[Any] = []
        for value in values:
            if isinstance(value, dict):
                inner += [*value, *value.values()]
            elif isinstance(value, list):
                inner += value
            elif isinstance(value, float) and not math.isfinite(value):
                raise WireError(f"{param} holds a number that is not finite", param=param)
            elif isinstance(value, str) and not value.isascii():
                try:
                    value.encode()
                except UnicodeEncodeError:
                    raise WireError(f"{param} holds half of a UTF-16 surrogate pair", param=param) from None
        if not inner:
            return
        values = inner
    raise WireError(f"{param} is nested more than {nesting} deep", param=param)


def _explain(error: ValidationError) -> WireError:
    faults = error.errors(include_url=False, include_input=False)
    first = faults[0]
    path = ".".join(map(str, first["loc"]))
    if first["type"] == "extra_forbidden":
        return WireError(f"the parameter {path} is not supported", param=path, code="unsupported_parameter")
    if first["type"] == "missing":
        return WireError(f"the parameter {path} is required", param=path, code="missing_required_parameter")
    name = str(first["loc"][0])
    # A union gives one fault for each of its members, under the member's type name.
    reasons = dict.fromkeys(fault["msg"] for fault in faults if fault["loc"][0] == name)
    path = path if len(reasons) == 1 else name
    return WireError(f"{path}: {'; or '.join(reasons).lower()}", param=path, code="invalid_value")

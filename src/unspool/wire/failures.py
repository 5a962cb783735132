"""Errors in OpenAI's shape and in Anthropic's, with their HTTP status."""

from typing import Any

from unspool.errors import InputError, PromptTooLongError, UnspoolError

LONGEST_MESSAGE = 2000
_TOO_LONG = "context_length_exceeded"
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 500: "api_error", 503: "api_error"}


class WireError(InputError):
    """A refusal that knows its status and the body's field at fault."""

    def __init__(self, message: str, *, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code


def error_body(error: BaseException) -> tuple[int, dict[str, Any]]:
    """The status and body that report `error`. Only our own errors are quoted, since others may hold private data."""
    status, param, code = 400 if isinstance(error, InputError) else 500, None, None
    if isinstance(error, WireError):
        status, param, code = error.status, error.param, error.code
    elif isinstance(error, PromptTooLongError):
        code = _TOO_LONG
    message = str(error) if isinstance(error, UnspoolError) else f"internal error ({type(error).__name__})"
    if len(message) > LONGEST_MESSAGE:
        message = message[:LONGEST_MESSAGE] + "..."
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def anthropic_error_body(error: BaseException) -> tuple[int, dict[str, Any]]:
    status, body = error_body(error)
    message = body["error"]["message"]
    if body["error"]["code"] == _TOO_LONG:  # This shape has no code, so clients look for these words.
        message = f"prompt is too long: {message}"
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
    return status, {"type": "error", "error": {"type": kind, "message": message}}

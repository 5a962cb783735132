"""Errors in OpenAI's shape, with their HTTP status."""

from typing import Any

from unspool.errors import InputError, UnspoolError

LONGEST_MESSAGE = 2000
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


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
    message = str(error) if isinstance(error, UnspoolError) else f"internal error ({type(error).__name__})"
    if len(message) > LONGEST_MESSAGE:
        message = message[:LONGEST_MESSAGE] + "..."
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}

"""How much one request, and all requests together, may ask of a server."""

from dataclasses import dataclass, fields

from unspool.errors import InputError


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 4 * 2**20
    nesting: int = 64
    """How deep arrays and objects may lie in a body."""
    n: int = 16
    beams: int = 16
    prompts: int = 64
    """Prompts in one request."""
    queue: int = 256
    """Prompts that may run or wait at one time."""
    stall_seconds: float = 60.0
    """How long a client may take to send its headers or its body, or to take the next piece of an answer."""
    stored_bytes: int = 64 * 2**20
    """The conversations that are kept for `previous_response_id`."""
    window_tokens: int = 8192
    """With `window`, which outruns the model's context: its size, the output, and a prompt that is scored."""
    texts: int = 2048
    """Texts to embed, or documents to rerank, in one request."""

    def __post_init__(self) -> None:
        for field in fields(self):
            if not (value := getattr(self, field.name)) > 0:
                raise InputError(f"the limit on {field.name} must be positive, not {value}")

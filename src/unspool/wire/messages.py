"""OpenAI's chat messages as the engine's."""

from typing import Any

from unspool.wire.failures import WireError

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_KEPT = ("name", "tool_calls", "tool_call_id", "reasoning_content")
_UNSUPPORTED = ("audio", "function_call")


def read_messages(messages: list[dict[str, Any]], param: str = "messages") -> list[dict[str, Any]]:
    """Join content parts, and drop the bookkeeping that clients send back with an earlier answer."""
    return [_read_message(message, f"{param}[{position}]") for position, message in enumerate(messages)]


def _read_message(message: dict[str, Any], where: str) -> dict[str, Any]:
    role = message.get("role")
    if not isinstance(role, str) or role not in ROLES:
        raise WireError(f"{where}.role must be one of {', '.join(ROLES)}", param=f"{where}.role")
    for name in _UNSUPPORTED:
        if message.get(name):
            raise WireError(f"{where}.{name} is not supported", param=f"{where}.{name}", code="unsupported_parameter")
    content = message.get("content")
    if content is None and role == "assistant":
        content = message.get("refusal") or ""
    kept = {name: message[name] for name in _KEPT if message.get(name)}
    return {"role": ROLES[role], "content": _text(content, f"{where}.content"), **kept}


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise WireError(f"{where} must be a string or a list of parts", param=where)
    texts = []
    for position, part in enumerate(content):
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise WireError(
                f'{where}[{position}] must be {{"type": "text", "text": "..."}}; no other kind of part is supported',
                param=f"{where}[{position}]",
            )
        texts.append(part[kind])
    return "\n".join(texts)

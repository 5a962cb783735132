"""The one type for a chat message, checked once, whoever sent it."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from unspool.errors import InputError

THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Clients send an earlier thought under any of these, and a template reads one of them."""
SYSTEM_ROLES = ("system", "developer")
_READ = frozenset({"role", "content", "tool_calls", "tool_call_id", "refusal", *THOUGHT_KEYS})


class Marked(str):
    """Text that we have written in the model's own markup. Only the markup's markers become tokens."""

    pieces: list[tuple[str, bool]]
    """Each text, and whether it is markup. One that is not may itself be `Marked`."""

    def __new__(cls, pieces: Iterable[tuple[str, bool]]) -> Self:
        pieces = list(pieces)
        marked = super().__new__(cls, "".join(text for text, _ in pieces))
        marked.pieces = pieces
        return marked


@dataclass(frozen=True)
class Image:
    source: Any
    """A `data:` URL, a `Path` or a PIL image. It has not been decoded yet."""


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str
    """JSON text as the client sent it, which may be broken: the model is then told so by the tool's result."""
    id: str | None = None

    def parsed(self) -> dict[str, Any] | None:
        """The arguments, or None if they are broken."""
        try:
            arguments = json.loads(self.arguments)
            json.dumps(arguments, ensure_ascii=False).encode()  # An escape may stand for half of a surrogate pair.
        except (ValueError, RecursionError):
            return None
        return arguments if isinstance(arguments, dict) else None


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | Image, ...] = ()
    reasoning: str | None = None
    calls: tuple[Call, ...] = ()
    call_id: str | None = None
    """The call that a tool's result answers."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Other keys, such as `name`, which reach the template as they are."""

    @property
    def text(self) -> str:
        texts = [part for part in self.parts if isinstance(part, str)]
        if not any(isinstance(text, Marked) for text in texts):
            return "\n".join(texts)
        pieces = [(piece, False) for text in texts for piece in ("\n", text)]
        return Marked(pieces[1:])

    @property
    def images(self) -> list[Image]:
        return [part for part in self.parts if isinstance(part, Image)]

    @property
    def size(self) -> int:
        """The fewest characters that it renders as. A template adds at least four."""
        texts = [part for part in self.parts if isinstance(part, str)]
        return 4 + sum(map(len, texts)) + sum(len(call.arguments) for call in self.calls)


def read_messages(messages: Sequence[Any], name: str = "messages", *, files: bool = True) -> list[Message]:
    """Read messages in OpenAI's shape. Without `files`, an image may come only as a `data:` URL."""
    read = []
    for position, message in enumerate(messages):
        if isinstance(message, Mapping) and isinstance(message.get("role"), str):
            message = _read_message(message, f"{name}[{position}]", files)
        elif not isinstance(message, Message):
            raise InputError(f"message {position} must be a mapping with a 'role' and a 'content'")
        read.append(message)
    return read


def function_of(item: Any, where: str) -> dict[str, Any]:
    """The inner part of {"type": "function", "function": {"name": ...}}, the shape of tools, choices and calls."""
    if isinstance(item, Mapping) and item.get("type", "function") == "function":
        function = item.get("function")
        if isinstance(function, Mapping) and isinstance(function.get("name"), str):
            return {key: value for key, value in function.items() if value is not None}
    raise InputError(f'{where} must have the form {{"type": "function", "function": {{"name": ...}}}}')


def to_json_text(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"tools and their arguments must be JSON: {error}") from None


def _read_message(message: Mapping[str, Any], where: str, files: bool) -> Message:
    role = message["role"]
    # An SDK's `model_dump()` holds every key that it knows, mostly as None.
    given = {key: value for key, value in message.items() if value is not None}

    calls = given.get("tool_calls") or ()
    if not isinstance(calls, list | tuple) or (calls and role != "assistant"):
        raise InputError(f"{where}.tool_calls must be a list, in a message of the assistant")

    thought = next((given[key] for key in THOUGHT_KEYS if given.get(key)), None)
    if not isinstance(thought, str | None):
        raise InputError(f"the reasoning of {where} must be text, not {type(thought).__name__}")

    content = given.get("content", given.get("refusal"))
    if content is None and role == "assistant":
        content = ()
    if role == "assistant" and isinstance(content, list | tuple):
        thoughts = [_read_thought(part, f"{where}.content") for part in content if _is_thought(part)]
        thought = thought or "\n".join(thoughts) or None
        content = [part for part in content if not _is_thought(part)]
    call_id = given.get("tool_call_id")
    return Message(
        role,
        _read_parts(content, f"{where}.content", files),
        thought,
        tuple(_read_call(call, f"{where}.tool_calls[{position}]") for position, call in enumerate(calls)),
        None if call_id is None else str(call_id),
        {key: value for key, value in given.items() if key not in _READ},
    )


def _is_thought(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("thinking", "reasoning")


def _read_thought(part: Mapping[str, Any], where: str) -> str:
    """Mistral's API gives the thought as a list of text parts."""
    thought = next((part[key] for key in (*THOUGHT_KEYS, "text") if part.get(key)), "")
    return Message("assistant", _read_parts(thought, f"the thinking part of {where}", files=False)).text


def _read_parts(content: Any, where: str, files: bool) -> tuple[str | Image, ...]:
    if isinstance(content, str):
        return (content,)
    if not isinstance(content, list | tuple):
        raise InputError(f"{where} must be text or a list of parts, not {type(content).__name__}")
    return tuple(_read_part(part, f"{where}[{position}]", files) for position, part in enumerate(content))


def _read_part(part: Any, where: str, files: bool) -> str | Image:
    if isinstance(part, Mapping):
        kind = part.get("type")
        if isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
            return text
        if kind == "image_url":
            address = part.get("image_url")
            return _read_url(address.get("url") if isinstance(address, Mapping) else address, where)
        if kind == "image" and files:
            return _read_image(part.get("image"), where)
    raise InputError(f'{where} must be a part of type "text" or "image_url"; no other kind is supported')


def _read_url(url: Any, where: str) -> Image:
    if not isinstance(url, str) or url[:5].lower() != "data:":
        raise InputError(f"{where} must hold the image itself, as a data: URL; no other URL is ever fetched")
    return Image(url)


def _read_image(image: Any, where: str) -> Image:
    if isinstance(image, str) and (image[:5].lower() == "data:" or "://" in image):
        return _read_url(image, where)
    if isinstance(image, str | os.PathLike):
        return Image(Path(image))
    if not hasattr(image, "getbands"):
        raise InputError(f"{where}.image must be a PIL image or a path, not {type(image).__name__}")
    return Image(image)


def _read_call(call: Any, where: str) -> Call:
    function = function_of(call, where)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, Mapping):
        arguments = to_json_text(dict(arguments))
    if not isinstance(arguments, str):
        raise InputError(f"the arguments of {where} must be a JSON object, or its text")
    return Call(function["name"], arguments, None if call.get("id") is None else str(call["id"]))

"""Checks every answer and event of a server against the types of OpenAI's and Anthropic's own SDKs."""

import functools
import json

from anthropic.types import ErrorResponse, Message, MessageTokensCount, RawMessageStreamEvent
from openai.types import ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk, ChatCompletionMessageCustomToolCall
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from unspool.wire import CHAT, COMPLETIONS, MESSAGES, RESPONSES

COUNT = f"{MESSAGES}/count_tokens"
WHOLE = {CHAT: ChatCompletion, RESPONSES: Response, MESSAGES: Message, COUNT: MessageTokensCount}
EVENT = {CHAT: ChatCompletionChunk, RESPONSES: ResponseStreamEvent, MESSAGES: RawMessageStreamEvent}
_adapters = {}


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def read_events(path, text):
    *frames, nothing = text.split("\n\n")
    assert nothing == ""
    if path in (CHAT, COMPLETIONS):
        assert frames.pop() == "data: [DONE]"
    events = []
    for frame in frames:
        name, _, data = frame.rpartition("\n")
        events.append(strict_json(data.removeprefix("data: ")))
        assert name == ("" if path in (CHAT, COMPLETIONS) else f"event: {events[-1]['type']}")
    return events


def checked(app, misfits):
    """The same application, which notes in `misfits` each answer that does not validate."""

    async def check(scope, receive, send, path):
        start, parts = {}, []

        async def note(message):
            start.update(message if message["type"] == "http.response.start" else {})
            parts.append(message.get("body", b""))
            if message["type"] == "http.response.body" and not message.get("more_body"):
                try:
                    _validate(path, start, b"".join(parts).decode())
                except Exception as error:
                    misfits.append(f"{path}: {error}")
            await send(message)

        await app(scope, receive, note)

    async def checked_app(scope, receive, send):
        is_typed = scope["method"] == "POST" and scope["path"] in WHOLE
        await (functools.partial(check, path=scope["path"]) if is_typed else app)(scope, receive, send)

    return checked_app


def _validate(path, start, text):
    is_stream = b"event-stream" in dict(start["headers"])[b"content-type"]
    for value in read_events(path, text) if is_stream else [strict_json(text)]:
        if (path, value) == (MESSAGES, {"type": "ping"}):  # The SDK passes over it, and so has no type for it.
            continue
        if is_stream and path == CHAT:
            _check_custom_calls(value)
        failed = start["status"] != 200 or (is_stream and "error" in value)
        if failed and path in (MESSAGES, COUNT):
            _fits(ErrorResponse, value)
            continue
        if failed:
            _fits(ErrorObject, value["error"])
        if not failed or (is_stream and path == RESPONSES):
            _fits((EVENT if is_stream else WHOLE)[path], value)


def _check_custom_calls(chunk):
    """The SDK's type for a chunk lacks them, so the first delta of each is held to the type of a whole call."""
    for choice in chunk.get("choices", ()):
        for call in choice["delta"].get("tool_calls", ()):
            if call.get("type") == "custom":
                _fits(ChatCompletionMessageCustomToolCall, call)
                del call["type"]


def _fits(kind, value):
    if id(kind) not in _adapters:
        _adapters[id(kind)] = TypeAdapter(kind)
    _adapters[id(kind)].validate_json(json.dumps(value), strict=True)

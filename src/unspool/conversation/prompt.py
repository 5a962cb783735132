"""Puts tools, earlier thoughts, calls and their results into a conversation, in a form that its template can show."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from unspool.constraints import JsonSchema
from unspool.conversation.definitions import Offer
from unspool.conversation.dialect import OWN_FORMAT, Dialect, Thought
from unspool.errors import warn
from unspool.options import Options
from unspool.text.chat import ChatTemplate
from unspool.text.habits import QUESTION
from unspool.text.messages import Message, to_json_text

_AFTER_RESULTS = "If you can now answer my question, do so in plain words."
"""Without this, a model that was not trained on tools repeats its last call."""


def with_tools(
    messages: list[Message], offer: Offer, dialect: Dialect, template: ChatTemplate
) -> tuple[list[Message], dict[str, Any]]:
    """The messages to render, and the template's arguments."""
    if dialect.thought is not None:
        messages = [_thought_apart(message, dialect.thought) for message in messages]
    if dialect.calls is None:
        if offer.shown and dialect.lists_tools:
            warn(
                "this chat template shows tools, but no calls in a form that unspool can read; unspool's own "
                "format is used instead, and a model that was trained on another may choose less well"
            )
        messages = _in_own_format(messages)
        return _instructed(messages, _listing(offer) + _how_to_call(offer)) if offer.shown else messages, {}
    if dialect.calls.between is None:
        messages = list(_one_call_a_turn(messages))
    if dialect.rewrite is not None:
        messages = dialect.rewrite(messages)
    if not offer.shown:
        return messages, {}
    system = messages[0].text if messages[0].role == "system" else ""
    if not dialect.lists_tools and not all(tool.name in system for tool in offer.shown):
        messages = _instructed(messages, _listing(offer))
    return messages, {"tools": _definitions(offer, template)}


def with_schema(messages: list[Message], options: Options) -> list[Message] | None:
    """The messages with the request's JSON Schema after the last question, or None if it is not to be shown."""
    schema = options.constraint
    if not isinstance(schema, JsonSchema) or options.show_schema is False:
        return None
    if options.show_schema is None:
        said = "\n".join(message.text for message in messages)
        if all(_is_said(text, said) for text in schema.descriptions):
            return None
    questions = [at for at, message in enumerate(messages) if message.role == "user"]
    if not questions:
        return _instructed(messages, schema.request)
    question = messages[questions[-1]]
    question = replace(question, parts=(*question.parts, "", schema.request))
    return [*messages[: questions[-1]], question, *messages[questions[-1] + 1 :]]


def _is_said(description: str, said: str) -> bool:
    """A word or two may occur by chance, so those count only within a copy of the schema."""
    as_json = f'"description": {to_json_text(description)}'
    return as_json in said or (len(description.split()) > 3 and description in said)


def _definitions(offer: Offer, template: ChatTemplate) -> list[dict[str, Any]]:
    """The tools as they were given, unless the template fails on those. Calls are held to the given ones either way."""
    tools = offer.definitions
    mended = [tool | {"function": _mended(tool["function"])} for tool in tools]
    question = template.habits.present([Message("user", (QUESTION,))])
    return tools if tools == mended or template.sample(*question, tools=tools) else mended


def _mended(function: Mapping[str, Any]) -> dict[str, Any]:
    """Templates add descriptions and some defaults to their own text, which fails unless those are strings."""
    parameters = dict(function.get("parameters", {"type": "object"}))
    if isinstance(properties := parameters.get("properties") or {}, Mapping):
        parameters["properties"] = {name: _mended_property(schema) for name, schema in properties.items()}
    return {**function, "description": function.get("description", ""), "parameters": parameters}


def _mended_property(schema: Any) -> Any:
    if not isinstance(schema, Mapping):
        return schema
    mended = {**schema, "description": schema.get("description") or ""}
    if schema.keys() & {"enum", "oneOf"} and not isinstance(schema.get("default", ""), str):
        mended["default"] = to_json_text(schema["default"])
    return mended


def _thought_apart(message: Message, markers: Thought) -> Message:
    """A client may send back all that the model wrote. Left in the content, its markers would be mere text."""
    opening = markers.opening.strip()
    if message.role != "assistant" or message.reasoning is not None or not message.text.lstrip().startswith(opening):
        return message
    thought, closed, content = message.text.lstrip().removeprefix(opening).partition(markers.closing.strip())
    return replace(message, parts=(content.lstrip(),), reasoning=thought.strip() or None) if closed else message


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Other models make several calls at once. This template would refuse them, or show only the first."""
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(message.calls) < 2:
            yield message
            continue
        results = list(takewhile(lambda later: later.role == "tool", messages[at:]))
        at += len(results)
        for number, call in enumerate(message.calls):
            yield Message("assistant", calls=(call,)) if number else replace(message, calls=(call,))
            ids = [result.call_id for result in results]
            if results and (call.id in ids or ids[0] is None):
                yield results.pop(ids.index(call.id) if call.id in ids else 0)
        yield from results


def _in_own_format(messages: Sequence[Message]) -> list[Message]:
    """Use only the roles and the plain content that every template knows."""
    names = {call.id: call.name for message in messages for call in message.calls}
    turns: list[Message] = []
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if message.calls:
            written = _write([(call.name, call.arguments) for call in message.calls])
            message = replace(message, parts=(*filter(None, message.parts), written), calls=())
        if message.role == "tool":
            text = f"Result of {names.get(message.call_id, 'the call')}:\n```\n{message.text}\n```"
            if following is None or following.role != "tool":
                text += "\n\n" + _AFTER_RESULTS
            # It keeps a call's id, so that truncation does not take it for the start of a turn.
            message = Message("user", (*message.images, text), call_id=message.call_id or "")
        if message.role == "user" and turns and turns[-1].call_id is not None:  # Many templates insist on taking turns.
            turns[-1] = replace(turns[-1], parts=(*turns[-1].parts, "", *message.parts))
        else:
            turns.append(message)
    return turns


def _write(calls: Sequence[tuple[str, str]]) -> str:
    written = (OWN_FORMAT.between or "").join(name + OWN_FORMAT.middle + arguments for name, arguments in calls)
    return OWN_FORMAT.opening + written + OWN_FORMAT.closing


def _instructed(messages: list[Message], instructions: str) -> list[Message]:
    if messages[0].role != "system":
        return [Message("system", (instructions,)), *messages]
    return [replace(messages[0], parts=(*messages[0].parts, "", instructions)), *messages[1:]]


def _listing(offer: Offer) -> str:
    functions = ({key: value for key, value in tool.function.items() if key != "strict"} for tool in offer.shown)
    return "You can call these functions:\n<tools>\n" + "\n".join(map(to_json_text, functions)) + "\n</tools>"


def _how_to_call(offer: Offer) -> str:
    """The example holds no words that a small model could copy into its arguments."""
    example = _write([(offer.shown[0].name, "{...}")])
    return f"\n\nTo call a function, reply in this form and with nothing else:\n{example}"

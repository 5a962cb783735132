"""A chat's earlier thoughts, calls and results, in a form that its template shows in full."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import groupby, takewhile

from unspool.conversation.dialect import OWN_FORMAT, CallFormat, Dialect, Json, Thought
from unspool.text.capabilities import TemplateCapabilities
from unspool.text.messages import Call, Marked, Message, to_json_text
from unspool.text.turns import merged

_NO_RESULT = "No result."
_AFTER_RESULTS = "If you can now answer my question, do so in plain words."
"""Without this, a model that was not trained on tools repeats its last call."""


def shown_history(messages: list[Message], dialect: Dialect, capabilities: TemplateCapabilities) -> list[Message]:
    if dialect.thought is not None:
        messages = [_thought_apart(message, dialect.thought) for message in messages]
    if not any(message.calls or message.role == "tool" for message in messages):
        return messages
    messages = list(_results_in_order(messages))
    if dialect.calls is None:
        return _results_as_questions(messages)
    if dialect.calls.between is None:
        messages = list(_one_call_a_turn(messages))
    if not dialect.prints_calls:
        return [_calls_as_content(message, dialect.calls) for message in messages]
    if capabilities.needs_words_apart:
        messages = [each for message in messages for each in _words_apart(message)]
    return messages if dialect.rewrite is None else dialect.rewrite(messages)


def write_calls(calls: Sequence[Call], form: CallFormat) -> Marked:
    """The calls as the model would write them. The arguments stay text, whatever markers they spell."""
    pieces = []
    for number, call in enumerate(calls):
        lead = (form.between or "") if number else form.opening
        arguments = call.arguments if isinstance(form.arguments, Json) else _as_keywords(call.arguments)
        pieces += [(lead, True), (call.name, False), (form.middle, True), (arguments, False)]
    return Marked([*pieces, (form.closing, True)])


def _thought_apart(message: Message, markers: Thought) -> Message:
    """A client may send back all that the model wrote. Left in the content, its markers would be mere text."""
    if message.role != "assistant":
        return message
    opening, text = markers.opening.strip(), message.text.lstrip()
    thought, closed, content = text.removeprefix(opening).partition(markers.closing.strip())
    # Where the prompt opens the thought, the model writes only its end.
    is_opened = text.startswith(opening) or (markers.opens_in_prompt and opening not in thought)
    if not (closed and is_opened) or (message.reasoning or thought).strip() != thought.strip():
        return message
    return replace(message, parts=(content.lstrip(),), reasoning=thought.strip() or None)


def _results_in_order(messages: Sequence[Message]) -> Iterator[Message]:
    """Most templates show no ids, so a result must stand where its call does, before anything else that is said."""
    calls: tuple[Call, ...] = ()
    for is_assistant, group in groupby(messages, lambda message: message.role == "assistant"):
        run = list(group)
        if not is_assistant:
            yield from _ordered(calls, [message for message in run if message.role == "tool"]) if calls else ()
            yield from (message for message in run if message.role != "tool" or not calls)
            continue
        words = list(takewhile(lambda message: not message.calls, run))
        yield from words
        calls = ()
        if len(words) < len(run):  # Some clients send each call of one turn as a message of its own.
            turn = reduce(merged, run[len(words) :])
            calls = turn.calls
            yield turn


def _ordered(calls: Sequence[Call], results: list[Message]) -> list[Message]:
    """A result finds its call by its id, else by the tool's name, else by its place."""
    places: list[Message | None] = [None] * len(calls)
    for matches in (
        lambda call, result: call.id is not None and call.id == result.call_id,
        lambda call, result: call.name == result.extra.get("name"),
        lambda call, result: True,
    ):
        for at, call in enumerate(calls):
            found = next((number for number, result in enumerate(results) if matches(call, result)), None)
            if places[at] is None and found is not None:
                places[at] = results.pop(found)
    while places and places[-1] is None:
        places.pop()
    # A gap would make each later result seem to answer the call before its own.
    filled = [
        place or Message("tool", (_NO_RESULT,), call_id=call.id) for call, place in zip(calls, places, strict=False)
    ]
    return filled + results


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Other models make several calls at once. This template would refuse them, or show only the first."""
    waiting: list[Call] = []
    for message in messages:
        if message.role != "tool":
            yield from (Message("assistant", calls=(call,)) for call in waiting)
            waiting = list(message.calls[1:])
            yield replace(message, calls=message.calls[:1])
            continue
        yield message
        if waiting:
            yield Message("assistant", calls=(waiting.pop(0),))
    yield from (Message("assistant", calls=(call,)) for call in waiting)


def _words_apart(message: Message) -> list[Message]:
    if not (message.calls and message.text.strip()):
        return [message]
    return [replace(message, calls=()), Message("assistant", calls=message.calls)]


def _calls_as_content(message: Message, form: CallFormat) -> Message:
    if not message.calls:
        return message
    return replace(message, parts=(*filter(None, message.parts), write_calls(message.calls, form)), calls=())


def _results_as_questions(messages: Sequence[Message]) -> list[Message]:
    """Use only the roles and the plain content that every template knows."""
    names: dict[str | None, str] = {}
    turns: list[Message] = []
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        names |= {call.id: call.name for call in message.calls}
        message = _calls_as_content(message, OWN_FORMAT)
        if message.role == "tool":
            text = f"Result of {names.get(message.call_id, 'the call')}:\n```\n{message.text}\n```"
            if following is None or following.role != "tool":
                text += "\n\n" + _AFTER_RESULTS
            # It keeps a call's id, so that truncation does not take it for the start of a turn.
            message = Message("user", (*message.images, text), call_id=message.call_id or "")
        if message.role == "user" and turns and turns[-1].call_id is not None:
            turns[-1] = merged(turns[-1], message)
        else:
            turns.append(message)
    return turns


def _as_keywords(arguments: str) -> str:
    """As in a Python call. Broken arguments are shown as they are, so that the model can see its mistake."""
    try:
        values = json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments
    if not isinstance(values, dict):
        return arguments
    texts = {key: to_json_text(value) if isinstance(value, str) else repr(value) for key, value in values.items()}
    return ", ".join(f"{key}={text}" for key, text in texts.items())

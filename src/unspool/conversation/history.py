"""A chat's earlier thoughts, calls and results, in a form that its template shows in full."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import groupby, takewhile

from unspool.conversation.dialect import OWN_FORMAT, CallFormat, Dialect, Json, Thought
from unspool.errors import stop_if_abandoned
from unspool.text.chat import ChatTemplate
from unspool.text.messages import Call, Marked, Message, to_json_text
from unspool.text.turns import merged

_NO_RESULT = "No result."
_AFTER_RESULTS = "If you can now answer my question, do so in plain words."
"""Without this, a model that was not trained on tools repeats its last call."""


def shown_history(messages: list[Message], dialect: Dialect, template: ChatTemplate) -> list[Message]:
    if dialect.thought is not None:
        spellings = _spellings(dialect.thought, dialect.content_header, template)
        messages = [_thought_apart(message, spellings) for message in messages]
    if not any(message.calls or message.role == "tool" for message in messages):
        return messages
    messages = _results_in_order(messages)
    if dialect.calls is None:
        return _results_as_questions(messages)
    if dialect.calls.between is None:
        messages = list(_one_call_a_turn(messages))
    if not dialect.prints_calls:
        return [_calls_as_content(message, dialect.calls) for message in messages]
    if template.capabilities.needs_words_apart:
        messages = [each for message in messages for each in _words_apart(message)]
    return messages if dialect.rewrite is None else dialect.rewrite(messages)


def write_calls(calls: Sequence[Call], form: CallFormat) -> Marked:
    """The calls as the model would write them. The arguments stay text, whatever markers they spell."""
    pieces = []
    for number, call in enumerate(calls):
        lead = (form.between or "") if number else form.opening
        arguments = call.arguments if isinstance(form.arguments, Json) else _as_keywords(call)
        pieces += [(lead, True), (call.name, False), (form.middle, True), (arguments, False)]
    return Marked([*pieces, (form.closing, True)])


def _thought_apart(message: Message, spellings: Sequence[Thought]) -> Message:
    """A client may send back all that the model wrote. Left in the content, its markers would be mere text."""
    text = message.text.lstrip()
    for markers in spellings if message.role == "assistant" else ():
        opening, closing = markers.opening.strip(), markers.closing.strip()
        thought, closed, content = text.removeprefix(opening).partition(closing)
        # Where the prompt opens the thought, the model writes only its end. Within a line, that may be a mention.
        ends_line = closing == markers.closing or not thought or "\n" in thought[-1:] + content[:1]
        is_opened = text.startswith(opening) or (markers.opens_in_prompt and ends_line and opening not in thought)
        if closed and is_opened and (message.reasoning or thought).strip() == thought.strip():
            return replace(message, parts=(content.lstrip(),), reasoning=thought.strip() or None)
    return message


def _spellings(thought: Thought, header: str, template: ChatTemplate) -> list[Thought]:
    """The markers as they are written, and what a result's text keeps of them where they hold control tokens."""
    written = replace(thought, closing=thought.closing + header) if header.strip() else thought
    words = Thought(template.markers.sub("", written.opening), template.markers.sub("", written.closing))
    return [written, thought, words] if words.opening.strip() and words.closing.strip() else [written, thought]


@dataclass
class _Round:
    """A message, with the results of its calls."""

    message: Message
    results: dict[int, Message] = field(default_factory=dict)
    strays: list[Message] = field(default_factory=list)
    """Results that follow it, and whose ids name no call."""
    repeats: list[Message] = field(default_factory=list)
    """Further results of its last call. An earlier call's are merged, or they would seem to answer the next call."""

    def add(self, at: int, result: Message) -> None:
        if at not in self.results:
            self.results[at] = result
        elif at == len(self.message.calls) - 1:
            self.repeats.append(result)
        else:
            self.results[at] = merged(self.results[at], result)

    def shown(self, must_end_in_result: bool) -> list[Message]:
        calls, results = self.message.calls, self.results
        by_name = sorted(self.strays, key=lambda stray: "name" not in stray.extra)
        free, surplus = [at for at in range(len(calls)) if at not in results], []
        for stray in by_name:
            place = next((at for at in free if calls[at].name == stray.extra.get("name")), free[0] if free else None)
            if place is None:
                surplus.append(stray)
            else:
                free.remove(place)
                results[place] = stray
            stop_if_abandoned()
        # A gap would make each later result seem to answer the call before its own.
        count = max(results, default=0 if must_end_in_result and calls else -1) + 1
        filled = [results.get(at) or Message("tool", (_NO_RESULT,), call_id=calls[at].id) for at in range(count)]
        return [self.message, *filled, *self.repeats, *surplus]


def _results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Most templates show no ids, so a result must stand where its call does, before anything else that is said."""
    rounds: list[_Round] = []
    places: dict[str | None, tuple[_Round, deque[int]]] = {}
    latest: _Round | None = None
    for message in _with_whole_turns(messages):
        if message.role == "tool" and message.call_id is not None and message.call_id in places:
            owner, waiting = places[message.call_id]
            at = waiting.popleft() if len(waiting) > 1 else waiting[0]
            owner.add(at, message)
        elif message.role == "tool" and latest is not None:
            latest.strays.append(message)
        else:
            rounds.append(_Round(message))
        if message.role == "assistant":
            latest = rounds[-1] if message.calls else None
            places |= {call.id: (rounds[-1], deque()) for call in message.calls}
            for at, call in enumerate(message.calls):
                places[call.id][1].append(at)
    ends_in_result = messages[-1].role == "tool"
    return [message for each in rounds for message in each.shown(ends_in_result and each is rounds[-1])]


def _with_whole_turns(messages: Sequence[Message]) -> Iterator[Message]:
    """Some clients send each call of one turn as a message of its own."""
    for _, group in groupby(messages, lambda message: message.role == "assistant"):
        run = list(group)
        words = list(takewhile(lambda message: not message.calls, run))
        yield from words
        if len(words) < len(run):
            yield reduce(merged, run[len(words) :])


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


def _as_keywords(call: Call) -> str:
    """As in a Python call. Broken arguments are shown as they are, so that the model can see its mistake."""
    values = call.parsed()
    if values is None:
        return call.arguments
    texts = {key: to_json_text(value) if isinstance(value, str) else repr(value) for key, value in values.items()}
    return ", ".join(f"{key}={text}" for key, text in texts.items())

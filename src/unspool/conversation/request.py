"""A chat request as its template is to render it, and the constraint that its answer must follow."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from unspool.constraints import Constraint, JsonSchema
from unspool.conversation.answer import Answer, Thinking
from unspool.conversation.derivation import SWITCHES
from unspool.conversation.dialect import OWN_FORMAT, Dialect, Thought
from unspool.conversation.dialects import dialect_of
from unspool.conversation.tools import ToolChoice, Toolset, read_tool_choice
from unspool.errors import InputError, warn
from unspool.options import Options
from unspool.text.capabilities import ANSWER, QUESTION
from unspool.text.chat import ChatTemplate
from unspool.text.messages import Message, to_json_text

_ASK_FOR_JSON = "Give the final answer as JSON."
_ASK_FOR_CALL = "Now make the call."
_ASK_FOR_VALUE = "Give only the final answer."
_AFTER_RESULTS = "If you can now answer my question, do so in plain words."
"""Without this, a model that was not trained on tools repeats its last call."""


class ChatRequest:
    def __init__(self, messages: list[Message], options: Options, template: ChatTemplate, prefix: str) -> None:
        """`prefix` is the option of that name, as text."""
        self._options = options
        self._template = template
        self._prefix = prefix
        self._dialect = dialect = dialect_of(template)
        self._choice = choice = read_tool_choice(options.tools, options.tool_choice)
        self._is_constrained = options.constraint is not None or choice.required
        self._is_prefilled = bool(prefix) and dialect.is_content(prefix, may_call=bool(choice.callable))
        # A thought comes before the content, so once that has begun there is no place for one.
        self._reasoning = False if self._is_prefilled else _asked_reasoning(options)

        self.messages, self.template_args = _with_tools(messages, choice, dialect, template)
        if self._reasoning is not None:
            self.template_args |= {name: bool(self._reasoning) for name in SWITCHES if name in template.source}
        self.template_args |= options.template_args

    def answer(self, rendered: str) -> tuple[str, Constraint | None]:
        """The markup to add to the rendered chat, and the constraint for the whole answer that follows it."""
        choice, value, is_prefilled = self._choice, self._options.constraint, self._is_prefilled
        markup, thinking = self._thinking(rendered)
        header = self._dialect.content_header
        may_call = bool(choice.callable) and not (is_prefilled and header.strip())
        if header.strip() and self._reasoning is False and not may_call and (is_prefilled or not self._prefix):
            # Nothing but content can follow, and the result's text should be just that.
            markup, thinking, header = markup + header, None, ""
        elif self._reasoning is False and (self._is_constrained or is_prefilled):
            thinking = None

        tools = Toolset(choice, self._dialect.calls or OWN_FORMAT) if may_call or choice.required else None
        has_header = bool(header.strip() if value else header)
        if tools is None and thinking is None and not has_header:
            return markup, value
        return markup, Answer(value, tools, thinking, header)

    def _thinking(self, rendered: str) -> tuple[str, Thinking | None]:
        """The markup that closes an unwanted thought, and how a thought goes on from the end of the rendered chat."""
        markers, reasoning = self._dialect.thought, self._reasoning
        if markers is None:
            if not (reasoning and self._is_constrained):
                return "", None
            return "", Thinking(Thought("", self._follow_up()), "in the prompt", _limit(reasoning))
        if markers.is_closed_after(rendered):
            return "", None

        # Only a caller's own limit may cut a free chat off in the middle of its thought.
        may_use_all = not reasoning and not self._is_constrained and self._options.max_tokens is not None
        if not markers.is_open_after(rendered):
            # A model may think although it is asked not to. That thought is closed as soon as it opens.
            is_required = reasoning and not self._prefix
            return "", Thinking(markers, "required" if is_required else "optional", _limit(reasoning), may_use_all)
        if reasoning is False:
            return markers.closing, None
        return "", Thinking(markers, "in the prompt", _limit(reasoning), may_use_all)

    def _follow_up(self) -> str:
        """A model without markers thinks by answering freely. This is the markup that then asks it for the value."""
        request = _ASK_FOR_JSON if isinstance(self._options.constraint, JsonSchema) else _ASK_FOR_VALUE
        if self._choice.required:
            request = _ASK_FOR_CALL
        messages = [Message("user", (QUESTION,)), Message("assistant", (ANSWER,)), Message("user", (request,))]
        return self._template.render_chat(messages, {}).text.partition(ANSWER)[2]


def answer_after_text(prompt: Any, options: Options, template: ChatTemplate | None) -> Constraint | None:
    """A prompt that is no chat has a thought only on request: one that it opens itself, or free text before a value."""
    if options.tools or options.tool_choice not in (None, "none", "auto"):
        raise InputError("tools and tool_choice need chat messages as the prompt")
    if not options.reasoning:
        return options.constraint
    markers = dialect_of(template).thought if template else None
    if not (markers and isinstance(prompt, str) and markers.is_open_after(prompt)):
        if options.constraint is None:
            return None
        markers = Thought("", "\n\nThe answer:\n")
    return Answer(options.constraint, None, Thinking(markers, "in the prompt", _limit(options.reasoning)), "")


def _asked_reasoning(options: Options) -> bool | int | None:
    """Other servers have no `reasoning`, so their clients set the template's own switch."""
    if options.reasoning is not None:
        return options.reasoning
    switches = (options.template_args.get(name) for name in SWITCHES)
    return next((switch for switch in switches if isinstance(switch, bool)), None)


def _limit(reasoning: bool | int | None) -> int | None:
    return None if reasoning is True or reasoning is None else int(reasoning)


def _with_tools(
    messages: list[Message], choice: ToolChoice, dialect: Dialect, template: ChatTemplate
) -> tuple[list[Message], dict[str, Any]]:
    """Tools, earlier thoughts, calls and results in a form that the template can show, and its arguments for that."""
    if dialect.thought is not None:
        messages = [_thought_apart(message, dialect.thought) for message in messages]
    if dialect.calls is None:
        if choice.shown and dialect.lists_tools:
            warn(
                "this chat template shows tools, but no calls in a form that unspool can read; unspool's own "
                "format is used instead, and a model that was trained on another may choose less well"
            )
        messages = _in_own_format(messages)
        return _instructed(messages, _listing(choice) + _how_to_call(choice)) if choice.shown else messages, {}
    if dialect.calls.between is None:
        messages = list(_one_call_a_turn(messages))
    if dialect.rewrite is not None:
        messages = dialect.rewrite(messages)
    if not choice.shown:
        return messages, {}
    system = messages[0].text if messages[0].role == "system" else ""
    if not dialect.lists_tools and not all(tool.name in system for tool in choice.shown):
        messages = _instructed(messages, _listing(choice))
    return messages, {"tools": _definitions(choice, template)}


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


def _definitions(choice: ToolChoice, template: ChatTemplate) -> list[dict[str, Any]]:
    """The tools as they were given, unless the template fails on those. Calls are held to the given ones either way."""
    tools = [{"type": "function", "function": tool.function} for tool in choice.shown]
    mended = [{"type": "function", "function": _mended(tool.function)} for tool in choice.shown]
    question = template.capabilities.present([Message("user", (QUESTION,))])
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


def _listing(choice: ToolChoice) -> str:
    functions = ({key: value for key, value in tool.function.items() if key != "strict"} for tool in choice.shown)
    return "You can call these functions:\n<tools>\n" + "\n".join(map(to_json_text, functions)) + "\n</tools>"


def _how_to_call(choice: ToolChoice) -> str:
    """The example holds no words that a small model could copy into its arguments."""
    example = _write([(choice.shown[0].name, "{...}")])
    return f"\n\nTo call a function, reply in this form and with nothing else:\n{example}"

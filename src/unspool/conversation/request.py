"""A chat request as its template is to render it, and the constraint that its answer must follow."""

import json
from dataclasses import replace
from typing import Any

from unspool.constraints import Constraint, JsonSchema
from unspool.conversation.answer import Answer, Thinking
from unspool.conversation.definitions import definitions
from unspool.conversation.dialect import OWN_FORMAT, Dialect, Thought
from unspool.conversation.dialects import dialect_of
from unspool.conversation.history import shown_history, write_calls
from unspool.conversation.tools import ToolChoice, Toolset, read_tool_choice
from unspool.errors import InputError, warn
from unspool.options import Options
from unspool.text.capabilities import ANSWER, QUESTION, SWITCHES
from unspool.text.chat import ChatTemplate
from unspool.text.messages import Call, Message, to_json_text

_ASK_FOR_JSON = "Give the final answer as JSON."
_ASK_FOR_CALL = "Now make the call."
_ASK_FOR_VALUE = "Give only the final answer."
_HOW_TO_CALL = "To call a function, reply in this form and with nothing else:"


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

        self.schema = _schema_request(messages, options)
        if self.schema is not None:
            messages = _after_last_question(messages, self.schema)
        messages = shown_history(messages, dialect, template)
        self.messages, self.template_args = _with_tools(messages, choice, dialect, template)
        if self._reasoning is not None:
            self.template_args |= {name: bool(self._reasoning) for name in SWITCHES if name in template.source}
        self.template_args |= options.template_args
        if isinstance(effort := self.template_args.get("reasoning_effort"), str):
            self.template_args["reasoning_effort"] = template.capabilities.nearest_effort(effort)

    def repeated_markup(self, rendered: str) -> str:
        """The end of the rendered chat, where it opens a thought that the caller's prefix opens too."""
        markers = self._dialect.thought
        if markers is None or not self._prefix.lstrip().startswith(markers.opening.strip()):
            return ""
        if not (markers.is_open_after(rendered) or markers.is_closed_after(rendered)):
            return ""
        _, opening, rest = rendered.rpartition(markers.opening.strip())
        return opening + rest if rest.strip() in ("", markers.closing.strip()) else ""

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

        tools = Toolset(choice, self._dialect.call_format) if may_call or choice.required else None
        has_header = bool(header.strip() if value else header)
        trailer = "" if value else self._dialect.content_trailer
        if tools is None and thinking is None and not has_header and not trailer:
            return markup, value
        return markup, Answer(value, tools, thinking, header, trailer, self._dialect.preamble)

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
        return self._template.render_chat(messages, {}).partition(ANSWER)[2]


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
    return Answer(options.constraint, None, Thinking(markers, "in the prompt", _limit(options.reasoning)))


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
    """The messages and the template's arguments that show the tools to the model."""
    if not choice.shown:
        return messages, {}
    if dialect.calls is None:
        if dialect.lists_tools:
            warn(
                "this chat template shows tools, but no calls in a form that unspool can read, so the model is held "
                "to unspool's own format; its calls are valid, but it may choose them less well"
            )
        # The example holds no words that a small model could copy into its arguments.
        example = write_calls([Call(choice.shown[0].name, "{...}")], OWN_FORMAT)
        return _instructed(messages, _listing(choice), "", _HOW_TO_CALL, example), {}
    system = messages[0].text if messages[0].role == "system" else ""
    if not dialect.lists_tools and not all(tool.name in system for tool in choice.shown):
        messages = _instructed(messages, _listing(choice))
    return messages, {dialect.tools_argument: definitions(choice.shown, template)}


def _schema_request(messages: list[Message], options: Options) -> str | None:
    """The text that shows the request's JSON Schema to the model, or None if it is not to be shown."""
    schema = options.constraint
    if not isinstance(schema, JsonSchema) or options.show_schema is False:
        return None
    if options.show_schema is None:
        said = "\n".join(message.text for message in messages)
        if all(_is_said(text, said) for text in schema.descriptions):
            return None
    return schema.request


def _after_last_question(messages: list[Message], text: str) -> list[Message]:
    questions = [at for at, message in enumerate(messages) if message.role == "user"]
    if not questions:
        return _instructed(messages, text)
    question = messages[questions[-1]]
    question = replace(question, parts=(*question.parts, "", text))
    return [*messages[: questions[-1]], question, *messages[questions[-1] + 1 :]]


def _is_said(description: str, said: str) -> bool:
    """A word or two may occur by chance, so those count only within a copy of the schema."""
    as_json = f'"description": {to_json_text(description)}'
    return as_json in said or (len(description.split()) > 3 and description in said)


def _instructed(messages: list[Message], *lines: str) -> list[Message]:
    if messages[0].role != "system":
        return [Message("system", lines), *messages]
    return [replace(messages[0], parts=(*messages[0].parts, "", *lines)), *messages[1:]]


def _listing(choice: ToolChoice) -> str:
    given = (json.loads(tool.text) for tool in choice.shown)
    functions = ({key: value for key, value in function.items() if key != "strict"} for function in given)
    return "You can call these functions:\n<tools>\n" + "\n".join(map(to_json_text, functions)) + "\n</tools>"

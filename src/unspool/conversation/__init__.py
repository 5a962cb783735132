"""Turns a conversation, with its tools and its wish for thought, into a prompt and a description of the answer."""

from dataclasses import replace
from typing import Any

from unspool.constraints import JsonSchema
from unspool.conversation.answer import Answer, Thinking
from unspool.conversation.definitions import Offer, read_offer
from unspool.conversation.derivation import SWITCHES
from unspool.conversation.dialect import OWN_FORMAT, Thought
from unspool.conversation.dialects import dialect_of
from unspool.conversation.prompt import with_tools
from unspool.conversation.toolset import Toolset
from unspool.errors import InputError
from unspool.options import Options
from unspool.text.chat import SUFFIX, ChatTemplate, Markup
from unspool.text.habits import ANSWER, QUESTION
from unspool.text.messages import Message

__all__: list[str] = []

_ASK_FOR_JSON = "Give the final answer as JSON."
_ASK_FOR_CALL = "Now make the call."
_ASK_FOR_VALUE = "Give only the final answer."


def plan_chat(
    messages: list[Message], options: Options, template: ChatTemplate, prefix: str
) -> tuple[list[Message], Options]:
    """The messages to render, and options whose constraint describes the whole answer. `prefix` is as text."""
    dialect, offer = dialect_of(template), read_offer(options.tools, options.tool_choice)
    messages, template_args = with_tools(messages, offer, dialect, template)
    is_constrained = options.constraint is not None or offer.required
    is_prefilled = bool(prefix) and dialect.is_content(prefix, may_call=bool(offer.callable))
    reasoning = _asked_reasoning(options)
    # A thought comes before the content, so once that has begun there is no place for one.
    if is_prefilled:
        reasoning = False
    if reasoning is not None:
        template_args |= {name: bool(reasoning) for name in SWITCHES if name in template.source}
    template_args |= options.template_args

    thinking, suffix, header = None, "", dialect.content_header
    if dialect.thought is not None:
        prompt = template.render(template.habits.present(messages), **template_args)
        # Only a caller's own limit may cut a free chat off in the middle of its thought.
        may_use_all = not reasoning and not is_constrained and options.max_tokens is not None
        thinking, suffix = _marked_thought(dialect.thought, prompt, reasoning, prefix, may_use_all)
    elif reasoning and is_constrained:
        request = _request(options, offer)
        thinking = Thinking(Thought("", _asking(template, request)), "in the prompt", _limit(reasoning))

    may_call = bool(offer.callable) and not (is_prefilled and header.strip())
    if header.strip() and reasoning is False and not may_call and (is_prefilled or not prefix):
        # Nothing but content can follow, and `text` should be just that.
        thinking, suffix, header = None, suffix + header, ""
    elif reasoning is False and (is_constrained or is_prefilled):
        thinking = None
    if suffix:
        template_args[SUFFIX] = Markup(suffix)

    tools = Toolset(offer, dialect.calls or OWN_FORMAT) if may_call or offer.required else None
    has_header = bool(header.strip() if options.constraint else header)
    is_plain = tools is None and thinking is None and not has_header
    constraint = options.constraint if is_plain else Answer(options.constraint, tools, thinking, header)
    return messages, replace(options, template_args=template_args, constraint=constraint)


def plan_text(prompt: Any, options: Options, template: ChatTemplate | None) -> Options:
    """A prompt that is no chat has a thought only on request: one that it opens itself, or free text before a value."""
    if options.tools or options.tool_choice not in (None, "none", "auto"):
        raise InputError("tools and tool_choice need chat messages as the prompt")
    if not options.reasoning:
        return options
    markers = dialect_of(template).thought if template else None
    if not (markers and isinstance(prompt, str) and markers.is_open_after(prompt)):
        if options.constraint is None:
            return options
        markers = Thought("", "\n\nThe answer:\n")
    thinking = Thinking(markers, "in the prompt", _limit(options.reasoning))
    return replace(options, constraint=Answer(options.constraint, None, thinking, ""))


def _asked_reasoning(options: Options) -> bool | int | None:
    """Other servers have no `reasoning`, so their clients set the template's own switch."""
    if options.reasoning is not None:
        return options.reasoning
    switches = (options.template_args.get(name) for name in SWITCHES)
    return next((switch for switch in switches if isinstance(switch, bool)), None)


def _limit(reasoning: bool | int | None) -> int | None:
    return None if reasoning is True or reasoning is None else int(reasoning)


def _marked_thought(
    markers: Thought, prompt: str, reasoning: bool | int | None, prefix: str, may_use_all: bool
) -> tuple[Thinking | None, str]:
    """How the thought goes, given where the prompt has left it, and what to add to the prompt."""
    if markers.is_closed_after(prompt):
        return None, ""
    if markers.is_open_after(prompt):
        if reasoning is False:
            return None, markers.closing
        return Thinking(markers, "in the prompt", _limit(reasoning), may_use_all), ""
    # With no switch, a model may think although it is asked not to. That thought is closed as soon as it opens.
    return Thinking(markers, "required" if reasoning and not prefix else "optional", _limit(reasoning), may_use_all), ""


def _request(options: Options, offer: Offer) -> str:
    if offer.required:
        return _ASK_FOR_CALL
    return _ASK_FOR_JSON if isinstance(options.constraint, JsonSchema) else _ASK_FOR_VALUE


def _asking(template: ChatTemplate, request: str) -> str:
    """What the template writes between a free answer and the start of the next, with `request` as the user's turn."""
    messages = [Message("user", (QUESTION,)), Message("assistant", (ANSWER,)), Message("user", (request,))]
    return template.render(template.habits.present(messages)).partition(ANSWER)[2]

"""Tool calls: what goes into the prompt, the constraint that keeps calls valid, and how to read them back."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from unspool.constraints.protocol import Constraint
from unspool.results import Result
from unspool.text.messages import Message
from unspool.tools.calls import Calls, ToolCalls
from unspool.tools.definitions import Offer, read_offer
from unspool.tools.either import CallsOr, FreeText
from unspool.tools.formats import CallFormat, dialect_of
from unspool.tools.prompt import for_own_format
from unspool.tools.reader import CallReader

if TYPE_CHECKING:
    from unspool.text.chat import ChatTemplate

__all__: list[str] = []


@dataclass(frozen=True)
class ToolPlan:
    messages: list[Message]
    template_args: dict[str, Any]
    constraint: Constraint | None

    def calls(self, result: Result) -> list[dict[str, Any]] | None:
        """A finished candidate's calls in OpenAI's shape. Ids follow from the content, so they repeat with a seed."""
        if not isinstance(result.value, Calls):
            return None
        conversation = json.dumps([self.messages, result.tokens], default=str)
        return [
            {
                "id": "call_" + hashlib.sha256(f"{position} {conversation}".encode()).hexdigest()[:24],
                "type": "function",
                "function": {"name": call["name"], "arguments": arguments},
            }
            for position, (call, arguments) in enumerate(zip(result.value, result.value.as_written, strict=True))
        ]


def plan(
    messages: Sequence[Message],
    tools: Any,
    tool_choice: Any,
    template: "ChatTemplate",
    constraint: Constraint | None,
) -> ToolPlan:
    """Turn a conversation with tools into plain work for the engine, or raise `InputError`."""
    offer = read_offer(tools, tool_choice)
    dialect = dialect_of(template)
    guard = _guard(offer, dialect.format, constraint)
    if not dialect.native:
        return ToolPlan(for_own_format(messages, offer), {}, guard)
    return ToolPlan(list(messages), {"tools": offer.definitions} if offer.shown else {}, guard)


def reader_for(
    tools: Any, tool_choice: Any, template: "ChatTemplate | None", constraint: Constraint | None
) -> CallReader | None:
    """A reader for the text of one candidate under `plan` with the same arguments, if that may hold calls."""
    if not tools or template is None or not (offer := read_offer(tools, tool_choice)).callable:
        return None
    form = dialect_of(template).format
    return CallReader(form, [tool.name for tool in offer.callable], _text_may_lead(offer, form, constraint))


def _text_may_lead(offer: Offer, form: CallFormat, constraint: Constraint | None) -> bool:
    """Without a marker, a call in the middle of a text could not be told from JSON that the text quotes."""
    return not offer.required and constraint is None and bool(form.marker)


def _guard(offer: Offer, form: CallFormat, constraint: Constraint | None) -> Constraint | None:
    if not offer.callable:
        return constraint
    after_text = _text_may_lead(offer, form, constraint)
    calls = ToolCalls(offer.callable, form, parallel=offer.parallel, after_text=after_text)
    return calls if offer.required or after_text else CallsOr(calls, constraint or FreeText())

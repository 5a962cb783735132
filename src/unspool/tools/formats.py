"""Finds out how a chat template writes tool calls, by rendering some."""

import json
import re
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from unspool.errors import UnspoolError
from unspool.tools.definitions import NAME

if TYPE_CHECKING:
    from unspool.text.chat import ChatTemplate


@dataclass(frozen=True)
class CallFormat:
    """Calls read `opening` NAME `middle` ARGUMENTS, then `between` NAME `middle` ARGUMENTS for more, then `closing`."""

    opening: str
    middle: str
    between: str | None
    """None where a turn has one call at most."""
    closing: str

    @property
    def marker(self) -> str:
        """The tag that announces a call, such as <tool_call>; empty where a call is bare JSON."""
        tag = re.match(r"\s*<[^<>]+>", self.opening)
        return tag.group() if tag else ""

    def write(self, calls: list[tuple[str, str]]) -> str:
        written = (self.between or "").join(name + self.middle + arguments for name, arguments in calls)
        return self.opening + written + self.closing


OWN_FORMAT = CallFormat(
    '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
)


@dataclass(frozen=True)
class Dialect:
    format: CallFormat
    native: bool
    """Whether the template itself shows tools, calls and results."""
    takes_system: bool = True


_dialects: "weakref.WeakKeyDictionary[ChatTemplate, Dialect]" = weakref.WeakKeyDictionary()
_NAMES = ("probe_first", "probe_second")
_ARGUMENTS = {"probe_key": "probe_value"}
_ID = "probe0000"  # Mistral's templates insist on nine letters or digits.
_USER = {"role": "user", "content": "probe_question"}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "probe_description",
            "parameters": {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}},
        },
    }
    for name in _NAMES
]


def dialect_of(template: "ChatTemplate") -> Dialect:
    if (dialect := _dialects.get(template)) is None:
        if (form := _native_format(template)) is not None:
            dialect = Dialect(form, native=True)
        else:
            system = {"role": "system", "content": "probe_system"}
            dialect = Dialect(OWN_FORMAT, native=False, takes_system="probe_system" in _render(template, system, _USER))
        _dialects[template] = dialect
    return dialect


def _native_format(template: "ChatTemplate") -> CallFormat | None:
    """None unless the template shows everything, and writes arguments as JSON amid fixed, plain text."""
    result = {"role": "tool", "content": "probe_result", "tool_call_id": _ID, "name": _NAMES[0]}
    whole = _render(template, _USER, _calling(1), result, tools=_TOOLS)
    if "probe_description" not in whole or "probe_result" not in whole:
        return None
    plain = _render(template, _USER, {"role": "assistant", "content": "probe_answer"}, tools=_TOOLS)
    before, found, after = plain.partition("probe_answer")

    def gaps(count: int) -> tuple[str, ...] | None:
        arguments = re.escape(json.dumps(_ARGUMENTS))
        calls = "(.*?)".join(f"{name}(.*?){arguments}" for name in _NAMES[:count])
        text = _render(template, _USER, _calling(count), tools=_TOOLS)
        match = re.fullmatch(f"{re.escape(before)}(.+?){calls}(.*){re.escape(after)}", text, re.DOTALL)
        return match.groups() if match and found else None

    if (one := gaps(1)) is None:
        return None
    opening, middle, closing = one
    two = gaps(2)
    between = two[2] if two and (two[0], two[1], two[3], two[4]) == (opening, middle, middle, closing) else None
    fixed = opening + middle + (between or "") + closing
    # Control tokens never reach `text`, so calls that are marked by one could not be read from a stream.
    if "probe" in fixed or not middle or NAME.match(middle) or template.has_control_token(fixed):
        return None
    return CallFormat(opening, middle, between or None, closing)


def _calling(count: int) -> dict[str, Any]:
    calls = [{"id": _ID, "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}} for name in _NAMES]
    return {"role": "assistant", "content": "", "tool_calls": calls[:count]}


def _render(template: "ChatTemplate", *messages: dict[str, Any], **template_args: Any) -> str:
    """Empty where the template refuses."""
    try:
        return template.render(list(messages), add_generation_prompt=False, **template_args)
    except UnspoolError:
        return ""

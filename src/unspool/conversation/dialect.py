"""How a model marks the parts of its turn: thought, content and calls. Markers are given by their names."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from unspool.text.messages import Message

TAG = re.compile(r"</?[\w|｜][^<>\s=]*>|\[/?[A-Z_]+\]")
"""What looks like a marker, whether or not the tokenizer has one token for it."""
ID = "\0"
"""Stands in a call's fixed text for an id or a number that the model makes up, and that nobody reads."""


@dataclass(frozen=True)
class Thought:
    opening: str
    closing: str
    """With the white space that the template puts around it."""

    def is_open_after(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening.strip())

    def is_closed_after(self, prompt: str) -> bool:
        """Where the closing is several markers, it may also be just how any answer starts."""
        closing = self.closing.strip()
        before = prompt.rstrip().removesuffix(closing)
        return prompt.rstrip().endswith(closing) and (bool(TAG.fullmatch(closing)) or self.is_open_after(before))


class Notation(Enum):
    """How lists and objects are written, where they are the value of an argument."""

    JSON = '{"a": ["b", true]}'
    PYTHON = "{'a': ['b', True]}"
    BARE_KEYS = "{a:[QbQ,true]}, where Q is the quote of `Keyed`"


@dataclass(frozen=True)
class Json:
    """The arguments are one JSON object, in any layout."""


@dataclass(frozen=True)
class Keyed:
    """Arguments read `opening` KEY `after_key` VALUE, then `between` KEY and so on for more, then `closing`."""

    opening: str
    after_key: str
    between: str
    closing: str
    empty: str = ""
    """What stands for no arguments."""
    string: tuple[str, str] = ("", "")
    """What encloses a value that is a string."""
    other: tuple[str, str] = ("", "")
    """What encloses any other value. Where the two are the same, the schema decides whether 42 is a number."""
    escapes: bool = False
    """Whether a string has backslash escapes. Otherwise it stands as it is, and cannot hold what would end it."""
    nested: tuple[Notation, ...] = (Notation.JSON,)
    sorts_keys: bool = False


@dataclass(frozen=True)
class CallFormat:
    """Calls read `opening` NAME `middle` ARGUMENTS, then `between` NAME `middle` ARGUMENTS for more, then `closing`."""

    opening: str
    middle: str
    between: str | None
    """None where a turn has one call at most."""
    closing: str
    arguments: Json | Keyed = Json()
    other_headers: tuple[tuple[str, str], ...] = ()
    """Further pairs of `opening` and `middle` that the model may write."""
    content_follows: bool = False
    """Whether the template puts a turn's content after its calls."""

    @cached_property
    def marker(self) -> str:
        """The tag that announces a call, such as <tool_call>. Without one, only an answer's start can be a call."""
        opening = "" if self.other_headers else self.opening.lstrip().partition(ID)[0]
        tag = TAG.match(opening)
        return tag[0] if tag else opening if opening.startswith("<") else ""


@dataclass(frozen=True)
class Dialect:
    calls: CallFormat | None = None
    """None where the template shows no calls, or none that can be read. `OWN_FORMAT` then serves."""
    thought: Thought | None = None
    content_header: str = ""
    """What comes before the content."""
    lists_tools: bool = True
    """Whether the template puts the tools' definitions into the prompt."""
    ends: tuple[str, ...] = ()
    """The markers that end a turn."""
    rewrite: Callable[[list[Message]], list[Message]] | None = None
    """Turns a conversation into one that the template can show."""

    def is_content(self, start: str, *, may_call: bool) -> bool:
        """Whether an answer that starts so has begun with its content, and with none of this dialect's markup."""
        openings = [self.content_header]
        if may_call:
            calls = self.calls or OWN_FORMAT
            openings += [calls.opening.partition(ID)[0], *(opening for opening, _ in calls.other_headers)]
        if self.thought is not None:
            if (closing := _first_marker(self.thought.closing)) and closing in start:
                return False
            openings.append(self.thought.opening)
        return not start.lstrip().startswith(tuple(filter(None, map(_first_marker, openings))))


def _first_marker(markup: str) -> str:
    tag = TAG.match(markup.lstrip())
    return tag[0] if tag else markup.strip()


OWN_FORMAT = CallFormat(
    '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
)

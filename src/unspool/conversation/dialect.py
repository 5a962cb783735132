"""How a model marks the parts of its turn: thought, content and calls. Markers are given by their names."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

from unspool.text.messages import Message

TAG = re.compile(r"</?[\w|｜][^<>\s=]*>|\[/?[A-Z_]+\]")
"""What looks like a marker, whether or not the tokenizer has one token for it."""
ID = "\0"
"""Stands in a call's fixed text for an id or a number that the model makes up, and that nobody reads."""
GAP = "\1"
"""Stands there for white space that the model may choose, or leave out."""
NAME = "\2"
"""Stands there for the tool's name, where a call repeats it."""


@dataclass(frozen=True)
class Thought:
    opening: str
    closing: str
    """With the white space that the template puts around it."""
    opens_in_prompt: bool = False
    """Whether the template may write the opening, and so leave only the closing to the model."""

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
    BARE_KEYS = "{a:[QbQ,true]}"  # Q stands for the dialect's own quotation mark.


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
    typed_openers: tuple[str, ...] = ()
    """Further ways to open such a value, where the template names its type."""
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
    other_betweens: tuple[str, ...] = ()
    variants: tuple["CallFormat", ...] = ()
    """Other ways in which the model writes calls, with the same `arguments`."""
    other_markers: tuple[str, ...] = ()
    """Further tags that announce a call, and so start one of the variants."""
    draft_markers: tuple[str, ...] = ()
    """Starts of variants that a text may also quote. Such a call counts only if it ends the turn."""
    long_marker: str = ""
    """What announces a call, where its first tag also ends the content."""
    content_follows: bool = False
    """Whether the template puts a turn's content after its calls."""

    @cached_property
    def marker(self) -> str:
        """The tag that announces a call, such as <tool_call>. Without one, only an answer's start can be a call."""
        if self.long_marker:
            return self.long_marker
        opening = fixed_start(self.opening.lstrip())
        tag = TAG.match(opening)
        return tag[0] if tag else opening if opening.startswith("<") else ""

    def single(self) -> "CallFormat":
        """The same format, for one call at most."""
        return replace(self, between=None, other_betweens=(), variants=tuple(each.single() for each in self.variants))


OWN_FORMAT = CallFormat(
    '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
)


@dataclass(frozen=True)
class Dialect:
    calls: CallFormat | None = None
    """None where the template shows no calls, or none that can be read. `OWN_FORMAT` then serves."""
    thought: Thought | None = None
    content_header: str = ""
    """What comes before the content."""
    content_trailer: str = ""
    """What comes after it, before the marker that ends the turn."""
    lists_tools: bool = True
    """Whether the template puts the tools' definitions into the prompt."""
    tools_argument: str = "tools"
    prints_calls: bool = True
    """Whether the template writes earlier calls. Otherwise it expects them in the content."""
    preamble: Thought | None = None
    """The markers around words that come before a call, where those are not the markers of content."""
    ends: tuple[str, ...] = ()
    """The markers that end a turn."""
    rewrite: Callable[[list[Message]], list[Message]] | None = None
    """Turns a conversation into one that the template can show."""
    unread_opening: str = ""
    """What precedes a tool's name in calls that cannot be read."""

    @property
    def call_format(self) -> CallFormat:
        """A model may begin a call as it was trained to. It must then finish it in our format, or it would be lost."""
        if self.calls is not None or not self.unread_opening:
            return self.calls or OWN_FORMAT
        as_trained = replace(OWN_FORMAT, opening=self.unread_opening)
        return replace(OWN_FORMAT, variants=(as_trained,), other_markers=(self.unread_opening,))

    def is_content(self, start: str, *, may_call: bool) -> bool:
        """Whether an answer that starts so has begun with its content, and with none of this dialect's markup."""
        openings = [self.content_header]
        if may_call:
            calls = self.call_format
            openings += [fixed_start(form.opening) for form in (calls, *calls.variants) if GAP not in form.opening]
        if self.thought is not None:
            if (closing := _first_marker(self.thought.closing)) and closing in start:
                return False
            openings.append(self.thought.opening)
        return not start.lstrip().startswith(tuple(filter(None, map(_first_marker, openings))))


def fixed_start(text: str) -> str:
    """The text up to its first placeholder."""
    return re.split(f"[{ID}{GAP}{NAME}]", text)[0]


def _first_marker(markup: str) -> str:
    tag = TAG.match(markup.lstrip())
    return tag[0] if tag else markup.strip()

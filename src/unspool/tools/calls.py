"""The constraint for tool calls: fixed text and names, around arguments that each tool's `JsonSchema` guards."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from unspool.constraints import JsonSchema
from unspool.constraints.protocol import Constraint, SearchingState, Setup
from unspool.constraints.token_set import TokenSet
from unspool.errors import InputError
from unspool.tools.definitions import Tool
from unspool.tools.formats import CallFormat
from unspool.tools.seams import seams_for


class Calls(list[dict[str, Any]]):
    """The value of an output with calls: a `name` and parsed `arguments` for each."""

    as_written: Sequence[str] = ()


class ToolCalls(Constraint):
    """One or more calls. With `after_text`, free text comes first, and may be all there is."""

    def __init__(self, tools: Sequence[Tool], form: CallFormat, *, parallel: bool, after_text: bool) -> None:
        self.form = form if parallel else dataclasses.replace(form, between=None)
        self.after_text = after_text
        self.schemas: dict[str, Constraint] = {}
        for tool in tools:
            with _blaming(tool.name):
                self.schemas[tool.name] = JsonSchema(tool.schema)

    def start(self, setup: Setup) -> "CallsState":
        layout = _Layout(self, setup)
        for name in self.schemas:  # Here, so that a faulty schema is refused at once and the loop compiles nothing.
            with _blaming(name):
                if layout.shortest_arguments(name) is None:
                    raise InputError("found no arguments that satisfy them")
        return CallsState(layout)

    def parse_with(self, setup: Setup, tokens: Sequence[int]) -> Calls | None:
        """None where `tokens` do not reach the arguments of a call."""
        layout = _Layout(self, setup)
        state = CallsState(layout)
        for token in tokens:
            if not state.calls and not state.permits(token, setup):
                return None
            state.advance(token)
        calls = Calls(
            {"name": name, "arguments": self.schemas[name].parse_with(layout.setup, ids)} for name, ids in state.calls
        )
        calls.as_written = [layout.vocabulary.join(ids).decode() for _, ids in state.calls]
        return calls or None


@contextmanager
def _blaming(tool: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"the parameters of the tool {tool}: {error}") from None


class Way(NamedTuple):
    """Fixed text that may come next, and the tool whose arguments follow it; None at the end of the output."""

    text: bytes
    tool: str | None


_END = Way(b"", None)


class _Layout:
    """What all states of one request share."""

    def __init__(self, constraint: ToolCalls, setup: Setup) -> None:
        form = constraint.form
        self.setup = dataclasses.replace(setup, prefix=(), starts_text=False)
        self.seams = seams_for(setup)
        self.vocabulary = self.seams.vocabulary
        self.marker = form.marker.encode() if constraint.after_text else b""
        self.opening = form.opening.encode()
        self.closing = self.seams.spell(form.closing.encode())

        def calls_after(text: str) -> tuple[Way, ...]:
            return tuple(Way((text + name + form.middle).encode(), name) for name in constraint.schemas)

        self.first = calls_after(form.opening)
        self.after_call = (Way(form.closing.encode(), None), *(calls_after(form.between) if form.between else ()))
        self.interludes = _interludes(form)
        # A token such as "}}" spans the end of the arguments. Without it the model would be pushed to write on.
        self.leaving: dict[int, list[tuple[int, bytes]]] = {}
        for token, last, rest in self.seams.leaving:
            if any(text.encode().startswith(rest) for text in (form.closing, form.between or "")):
                self.leaving.setdefault(token, []).append((last, rest))
        self._schemas = constraint.schemas
        self._fresh: dict[str, SearchingState] = {}
        self._shortest: dict[str, list[int] | None] = {}
        self._choices: dict[tuple[Way, ...], tuple[TokenSet, dict[int, tuple[str, int]]]] = {}

    def fresh(self, tool: str) -> SearchingState:
        """The state before a tool's arguments. It is shared: copy it to advance it."""
        if tool not in self._fresh:
            state = self._schemas[tool].start(self.setup)
            assert isinstance(state, SearchingState)
            self._fresh[tool] = state
        return self._fresh[tool]

    def shortest_arguments(self, tool: str) -> list[int] | None:
        if tool not in self._shortest:
            self._shortest[tool] = self.fresh(tool).ending(0, ())
        return self._shortest[tool]

    def choices(self, ways: tuple[Way, ...]) -> tuple[TokenSet, dict[int, tuple[str, int]]]:
        """The legal tokens in fixed text, and of those that run on into arguments, the tool and its first token."""
        if ways not in self._choices:
            entering = {
                token: (tool, first)
                for text, tool in ways
                if tool is not None
                for token, first in self.seams.entering.get(text, ())
                if self.fresh(tool).permits(first, self.setup)
            }
            within = {token for way in ways for token in self.seams.prefixes(way.text)}
            self._choices[ways] = TokenSet.of([*within, *entering], self.vocabulary.size), entering
        return self._choices[ways]


def _interludes(form: CallFormat) -> frozenset[bytes]:
    """What may follow a call's arguments while the call is closed and the next one's marker is unfinished."""
    between, closing = (form.between or "").encode(), form.closing.encode()
    end = between.find(form.marker.encode(), len(closing))
    if not (form.marker and closing and between.startswith(closing)) or end < 0:
        return frozenset()
    return frozenset(between[:length] for length in range(len(closing), end + len(form.marker.encode())))


class CallsState(SearchingState):
    """In arguments while `_inner` is set, else in fixed text while there are `_ways`, else in free text.

    Between calls any token is legal, and one that leads to no further call ends the output. Otherwise a model that
    only meant to start a new line would be pushed into a call that it never intended.
    """

    loose = True

    def __init__(self, layout: _Layout) -> None:
        self._layout = layout
        self.calls: tuple[tuple[str, tuple[int, ...]], ...] = ()
        """Each call's tool and the tokens of its arguments so far."""
        self._seen = b""
        """How much of the marker the free text ends with."""
        self._since_call = b""
        self._ways = () if layout.marker else layout.first
        self._inner: SearchingState | None = None

    @property
    def in_free_text(self) -> bool:  # type: ignore[override]
        return not self._ways or self._in_interlude

    @property
    def _in_interlude(self) -> bool:
        return self._since_call in self._layout.interludes

    @property
    def complete(self) -> bool:
        return self._inner is None and (self.in_free_text or self._ways[0] == _END)

    def copy(self) -> "CallsState":
        twin = copy.copy(self)
        twin._inner = self._inner and self._inner.copy()
        return twin

    def allowed(self) -> TokenSet:
        layout = self._layout
        if self._inner is not None:
            allowed = TokenSet.of(self._inner.allowed(), layout.vocabulary.size)
            near = (token for token, cuts in layout.leaving.items() if any(last in allowed for last, _ in cuts))
            return allowed.including(token for token in near if self._leaves(self._inner, token))
        if self._in_interlude:
            return layout.seams.text
        if self._ways:
            return layout.choices(self._ways)[0]
        return layout.seams.text_after(self._seen, layout.marker, layout.opening)

    def permits(self, token: int, setup: Setup) -> bool:
        if self._inner is None:
            return token in self.allowed()
        return self._inner.permits(token, self._layout.setup) or self._leaves(self._inner, token) is not None

    def advance(self, token: int) -> None:
        if self._inner is not None:
            self._advance_arguments(self._inner, *(self._leaves(self._inner, token) or (token, b"")))
        elif not self._ways:
            self._advance_text(token)
        elif self._in_interlude and token not in self._layout.choices(self._ways)[0]:
            self._ways, self._since_call = (_END,), b""
        elif (entry := self._layout.choices(self._ways)[1].get(token)) is not None:
            self._advance_arguments(self._enter(entry[0]), entry[1], b"")
        else:
            self._follow(self._ways, self._layout.vocabulary.pieces[token])

    def forced(self) -> Sequence[int]:
        if self._inner is not None:
            return self._inner.forced()
        if self.complete:
            return ()
        columns = zip(*(way.text for way in self._ways), strict=False)
        shared = bytes(column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns))
        tokens = self._layout.seams.spell(shared)
        # Unless the output ends there, the last token may merge with what follows, so the model chooses it.
        return tokens if all(way.tool is None for way in self._ways) else tokens[:-1]

    def likely(self) -> Sequence[int]:
        return () if self._inner is None else self._inner.likely()

    def neutral(self) -> TokenSet | None:
        return None if self._inner is None else self._inner.neutral()

    def finish(self) -> Sequence[int] | None:
        return self.ending(0, ())

    def ending(self, room: int, hint: Sequence[int]) -> list[int] | None:
        layout, spell = self._layout, self._layout.seams.spell
        if self.complete:
            return []
        if self._inner is not None:
            rest = self._inner.ending(room - len(layout.closing), hint[: len(hint) - len(layout.closing)])
            return None if rest is None else rest + layout.closing
        if self._ways[0].tool is None:
            return spell(self._ways[0].text).copy()
        calls = (
            spell(text) + arguments + layout.closing
            for text, tool in self._ways
            if tool is not None and (arguments := layout.shortest_arguments(tool)) is not None
        )
        return min(calls, key=len, default=None)

    def _advance_text(self, token: int) -> None:
        marker, text = self._layout.marker, self._seen + self._layout.vocabulary.pieces[token]
        if (at := text.find(marker)) >= 0:
            self._follow(self._layout.first, text[at:])
        else:
            tails = (text[-length:] for length in range(len(marker) - 1, 0, -1))
            self._seen = next((tail for tail in tails if marker.startswith(tail)), b"")

    def _follow(self, ways: tuple[Way, ...], text: bytes) -> None:
        self._ways = tuple(Way(way.text[len(text) :], way.tool) for way in ways if way.text.startswith(text))
        if not self._ways:
            raise InputError(f"a tool call cannot go on with {text!r}")
        self._since_call += text if self.calls else b""
        rest, tool = self._ways[0]
        if not rest and tool is not None:
            self._enter(tool)

    def _enter(self, tool: str) -> SearchingState:
        self.calls += ((tool, ()),)
        self._since_call = b""
        self._inner = self._layout.fresh(tool).copy()
        return self._inner

    def _advance_arguments(self, inner: SearchingState, token: int, rest: bytes) -> None:
        inner.advance(token)
        tool, tokens = self.calls[-1]
        self.calls = (*self.calls[:-1], (tool, (*tokens, token)))
        if inner.complete:
            self._inner = None
            self._follow(self._layout.after_call, rest)

    def _leaves(self, inner: SearchingState, token: int) -> tuple[int, bytes] | None:
        """Where `token` ends the arguments and goes on: the token for its first part, and the bytes after that."""
        cuts = self._layout.leaving.get(token, ())
        return next((cut for cut in cuts if inner.completed_by([cut[0]], self._layout.setup)), None)

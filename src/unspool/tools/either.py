"""Lets the model choose, by what it writes, between tool calls and an answer of another form."""

import functools
from collections.abc import Sequence
from typing import Any, Self

from unspool.constraints.protocol import Constraint, ConstraintState, SearchingState, Setup, optional
from unspool.constraints.search import Search
from unspool.constraints.token_set import TokenSet
from unspool.errors import InputError
from unspool.tools.calls import CallsState, ToolCalls
from unspool.tools.seams import seams_for


class CallsOr(Constraint):
    """Both are followed while both fit the output. Once a call's arguments begin, it is a call."""

    def __init__(self, calls: ToolCalls, answer: Constraint) -> None:
        self._calls = calls
        self._answer = answer

    def start(self, setup: Setup) -> ConstraintState:
        answer = self._answer.start(setup)
        if optional(answer, "keeps_budget"):
            raise InputError(f'{type(self._answer).__name__} cannot be combined with tools; set tool_choice="none"')
        return _EitherState([self._calls.start(setup), answer], setup)

    def parse_with(self, setup: Setup, tokens: Sequence[int]) -> Any:
        return self._calls.parse_with(setup, tokens) or self._answer.parse_with(setup, tokens)


class _EitherState(SearchingState):
    loose = True

    def __init__(self, alive: list[ConstraintState], setup: Setup) -> None:
        self._alive = alive
        self._setup = setup

    @property
    def in_free_text(self) -> bool:  # type: ignore[override]
        return isinstance(self._alive[-1], _FreeState)

    @property
    def complete(self) -> bool:
        return any(state.complete for state in self._alive)

    def copy(self) -> "_EitherState":
        return _EitherState([state.copy() for state in self._alive], self._setup)

    def allowed(self) -> TokenSet:
        sets = (TokenSet.of(state.allowed(), self._setup.vocab_size) for state in self._alive)
        return functools.reduce(lambda one, other: TokenSet(one.bits | other.bits, one.size), sets)

    def permits(self, token: int, setup: Setup) -> bool:
        return any(optional(state, "permits")(token, setup) for state in self._alive)

    def advance(self, token: int) -> None:
        if len(self._alive) > 1:
            self._alive = [state for state in self._alive if optional(state, "permits")(token, self._setup)]
        for state in self._alive:
            state.advance(token)
        if isinstance(self._alive[0], CallsState) and self._alive[0].calls:
            del self._alive[1:]

    def forced(self) -> Sequence[int]:
        return optional(self._alive[0], "forced")() if len(self._alive) == 1 else ()

    def finish(self) -> Sequence[int] | None:
        return self.ending(0, ())

    def ending(self, room: int, hint: Sequence[int]) -> list[int] | None:
        endings = (self._ending(state, room, hint) for state in self._alive)
        checked = (tokens for tokens in endings if tokens is not None and self.completed_by(tokens, self._setup))
        return min(checked, key=len, default=None)

    def _ending(self, state: ConstraintState, room: int, hint: Sequence[int]) -> list[int] | None:
        if state.complete:
            return []
        if isinstance(state, SearchingState):
            return state.ending(room, hint)
        proposal = optional(state, "finish")()
        return Search(self._setup).run(state, room, hint) if proposal is None else list(proposal)


class FreeText(Constraint):
    """Any text, with no value."""

    def start(self, setup: Setup) -> ConstraintState:
        return _FreeState(seams_for(setup).text)

    def parse(self, tokens: Sequence[int]) -> None:
        return None


class _FreeState(ConstraintState):
    def __init__(self, text: TokenSet) -> None:
        self._text = text

    @property
    def complete(self) -> bool:
        return True

    def copy(self) -> Self:
        return self

    def allowed(self) -> TokenSet:
        return self._text

    def advance(self, token: int) -> None:
        pass

"""One sequence's constraint, held to its token budget.

The guide holds a completion: tokens that are known to finish the value within the budget. It takes another token only
if there is a completion after that one too. A state that `keeps_budget` promises this of all that it allows.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from unspool.constraints.protocol import Constraint, ConstraintState, Lookahead, OutOfWorkError, Setup, state_after
from unspool.constraints.token_set import TokenSet
from unspool.errors import BudgetError, InputError

T = TypeVar("T")


@dataclass
class _OnlyCompletion(ConstraintState):
    """Stands in for a state that has exceeded its work limit. It forces the completion that was checked before."""

    tokens: Sequence[int]
    steered = True

    def allowed(self) -> Sequence[int]:
        return self.tokens[:1]

    def forced(self) -> Sequence[int]:
        return self.tokens

    def advance(self, token: int) -> None:
        self.tokens = self.tokens[1:]

    def copy(self) -> "_OnlyCompletion":
        return _OnlyCompletion(self.tokens)

    @property
    def complete(self) -> bool:
        return not self.tokens


def start_state(constraint: Constraint, setup: Setup) -> ConstraintState:
    state = constraint.start(setup)
    if not isinstance(state, ConstraintState):
        raise InputError(f"{type(constraint).__name__}.start must return an unspool.constraints.ConstraintState")
    return state


class Guide:
    def __init__(self, constraint: Constraint, setup: Setup, *, limited: bool = True) -> None:
        """Start before `setup.prefix`, or refuse with the budget that would do.

        Where the output is not `limited`, a completion is held only to keep a loose state out of dead ends.
        """
        self.constraint = constraint
        self.setup = setup
        self.state = start_state(constraint, setup)
        self.complete = self.state.complete
        self.completion: list[int] | None = None
        """None where the state keeps the budget itself. It is never changed in place, since copies share it."""
        self._start = self.state.copy()
        self._left = setup.budget
        self._refused = False
        self._allowed: TokenSet | None = None
        self._forced: Sequence[int] | None = None

        has_end_token = not set(setup.prefix).isdisjoint(setup.eos_tokens)
        if has_end_token or (ahead := state_after(self.state, setup.prefix, setup)) is None:
            raise InputError("the constraint does not allow the prefix")
        if not ahead.keeps_budget and (limited or ahead.loose):
            self.completion = [*setup.prefix, *self._first_completion(ahead)]

    @property
    def closed(self) -> bool:
        """Whether the budget or a work limit has changed the output."""
        return self._refused or self.state.steered

    @property
    def gave_up(self) -> bool:
        """Whether the constraint exceeded its work limit, so that the output ends with the completion that was held."""
        return isinstance(self.state, _OnlyCompletion)

    def allowed(self) -> TokenSet:
        """The legal tokens, without end tokens. `try_advance` may still refuse one."""
        if self._allowed is None:
            allowed = TokenSet.of(self._ask(lambda: self.state.allowed()), self.setup.vocab_size)
            if not self.state.takes_end_tokens:
                allowed = allowed.excluding(self.setup.eos_tokens)
            self._allowed = allowed.including(self._withheld())
        return self._allowed

    def permits(self, token: int) -> bool:
        """Whether `try_advance` may be called with a token that was not drawn from `allowed()`."""
        return token not in self.setup.eos_tokens and self._ask(lambda: self.state.permits(token, self.setup))

    def certain(self) -> TokenSet | None:
        """Tokens that `try_advance` is known to take, found without trying each."""
        if self.completion is None:
            return self.allowed().excluding(self._withheld())
        return self._neutral()

    def is_quick(self, token: int) -> bool:
        """Whether taking this token, and finding what may follow it, needs neither a search nor a new mask."""
        if self.completion is not None and self.completion[:1] == [token] and len(self._forced or ()) > 1:
            return True
        return token in (self._neutral() or ())

    def forced(self) -> Sequence[int]:
        """The tokens that come next whatever the model says."""
        if self._forced is None:
            forced = self._ask(lambda: self.state.forced())
            if len(forced) == 0 and len(self.allowed()) <= 1 and not self.complete:
                forced = self.allowed().ids.tolist()
                if not forced and self.state.loose and self.completion:
                    # A loose mask offers one tokenization of forced text, which this vocabulary may lack.
                    forced = self.completion[:1]
            self._forced = forced
        return self._forced

    def likely(self) -> Sequence[int]:
        return self._ask(lambda: self.state.likely())

    def poor_substitutes(self, wanted: int | None) -> TokenSet | None:
        return self._ask(lambda: self.state.poor_substitutes(wanted))

    def lookahead(self, token: int) -> Lookahead | None:
        return None if token in self.setup.eos_tokens else self._ask(lambda: self.state.lookahead(token))

    def partial(self) -> Any:
        """A copy, since a state may go on adding to what it returned."""
        return copy.copy(self._ask(lambda: self.state.partial()))

    def fallback(self) -> int | None:
        """A token that `try_advance` will take, where the value is incomplete and a completion is held.

        It need not be in `allowed()`, which offers only one tokenization of forced text.
        """
        if self._withheld() and not self.complete:
            return int(self.allowed().excluding(self._withheld()).ids[0])
        return self.completion[0] if self.completion else None

    def try_advance(self, token: int) -> bool:
        """Take a legal token, unless no completion would fit after it. A refusal changes nothing but `closed`."""
        if not self._ask(lambda: self._advance(token)):
            return False
        if self.completion and self.complete:
            self.completion = []
        self._left -= 1
        self._allowed = self._forced = None
        return True

    def accepts(self, tokens: Sequence[int]) -> bool:
        """Whether `tokens`, from the very start, are known to be a complete value."""
        try:
            return bool(self._start.completed_by(list(tokens), self.setup))
        except OutOfWorkError:
            return False

    def state_after(self, tokens: Sequence[int]) -> ConstraintState:
        """The state after other tokens than those that were taken, such as the part before a stop string."""
        state = self._start.copy()
        for token in tokens:
            state.advance(token)
        return state

    def copy(self) -> "Guide":
        clone = copy.copy(self)
        clone.state = self.state.copy()
        return clone

    def _ask(self, question: Callable[[], T]) -> T:
        """Ask the state. From the moment that it exceeds its work limit, the completion answers in its place."""
        try:
            return question()
        except OutOfWorkError:
            if self.completion is None:
                raise
        self.state = _OnlyCompletion(self.completion)
        self.complete = self.state.complete
        self._allowed = self._forced = None
        return question()

    def _advance(self, token: int) -> bool:
        """The completion changes last, so that it still holds if the state exceeds its work limit on the way."""
        state, completion = self.state, self.completion
        if token in self._withheld():
            self._refused = True
            return False
        if completion is None:
            state.advance(token)
        elif completion[:1] == [token]:
            state.advance(token)
            completion = completion[1:]
        elif self.gave_up:
            return False
        elif self._still_completes(token, completion):
            state.advance(token)
        else:
            state = state.copy()
            state.advance(token)
            completion = [] if state.complete else state.shortest_completion(self.setup, self._left - 1, completion)
            if completion is None:
                return False
            if len(completion) >= self._left:
                self._refused = True
                return False
        self.complete = state.complete
        self.state, self.completion = state, completion
        return True

    def _still_completes(self, token: int, completion: list[int]) -> bool:
        if len(completion) >= self._left:
            return False
        return token in (self.state.neutral() or ()) or self.state.completed_by([token, *completion], self.setup)

    def _neutral(self) -> TokenSet | None:
        has_room = self.completion is not None and len(self.completion) < self._left
        return self._ask(lambda: self.state.neutral()) if has_room else None

    def _withheld(self) -> Sequence[int]:
        return self.state.withheld() if self.completion is None else ()

    def _first_completion(self, state: ConstraintState) -> list[int]:
        """A completion for the state after the prefix."""
        budget, prefix = self.setup.budget, self.setup.prefix
        completion = [] if state.complete else state.shortest_completion(self.setup, budget - len(prefix), ())
        if completion is None:
            cause = "give its state a finish() that returns legal tokens, other than end tokens, that complete it"
            if state.loose:
                cause = "it may allow nothing that this model's tokens can spell"
            where = " after the prefix" if prefix else ""
            raise InputError(f"found no way to complete the constraint{where}: {cause}")
        needed = len(prefix) + len(completion)
        if needed > budget:
            raise BudgetError(f"the constraint cannot finish within {budget} tokens; max_tokens={needed} would do")
        return completion

"""One sequence's constraint, held to its token budget."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from unspool.constraints.protocol import (
    Constraint,
    ConstraintState,
    Lookahead,
    OutOfWorkError,
    Setup,
)
from unspool.constraints.token_set import TokenSet
from unspool.errors import BudgetError, InputError

Answer = TypeVar("Answer")


@dataclass
class _Completion(ConstraintState):
    """Stands in for a state that has run out of work: all that is left is the completion that it had checked."""

    tokens: Sequence[int]
    steered = True

    def allowed(self) -> Sequence[int]:
        return self.tokens[:1]

    def forced(self) -> Sequence[int]:
        return self.tokens

    def advance(self, token: int) -> None:
        self.tokens = self.tokens[1:]

    def copy(self) -> "_Completion":
        return _Completion(self.tokens)

    @property
    def complete(self) -> bool:
        return not self.tokens


class Guide:
    """Holds a checked completion that fits the budget, and takes a token only if one still exists after it."""

    def __init__(self, constraint: Constraint, setup: Setup, *, limited: bool = True) -> None:
        """Start before `setup.prefix`, or refuse with the budget that would do.

        Where the output is not `limited`, a completion is held only to keep a loose state out of dead ends.
        """
        self.constraint = constraint
        self.setup = setup
        self.state: ConstraintState = constraint.start(setup)
        self._left = setup.budget
        self._refused = False
        self.complete = self.state.complete
        self._allowed: TokenSet | None = None
        self._forced: Sequence[int] | None = None
        self._held: list[int] | None = None
        """None where the state keeps the budget itself. Never changed in place, as copies share it."""
        ahead = self.state.copy()
        for token in setup.prefix:
            if token in setup.eos_tokens or not ahead.permits(token, setup):
                raise InputError("the constraint does not allow the prefix")
            ahead.advance(token)
        if ahead.keeps_budget or not (limited or ahead.loose):
            return
        rest = self._ending(ahead, setup.budget - len(setup.prefix), ())
        if rest is None:
            if ahead.loose:
                cause = "it may allow nothing that this model's tokens can spell"
            else:
                cause = "give its state a finish() that returns legal tokens, other than end tokens, that complete it"
            raise InputError(
                f"found no way to complete the constraint{' after the prefix' * bool(setup.prefix)}: {cause}"
            )
        self._held = [*setup.prefix, *rest]
        if len(self._held) > setup.budget:
            raise BudgetError(
                f"the constraint cannot finish within {setup.budget} tokens; max_tokens={len(self._held)} would do"
            )

    @property
    def closed(self) -> bool:
        """Whether the budget has changed the output."""
        return self._refused or self.state.steered

    @property
    def gave_up(self) -> bool:
        """Whether the constraint ran out of work, so that the output ends with the completion that was held."""
        return isinstance(self.state, _Completion)

    @property
    def completion(self) -> Sequence[int] | None:
        """Tokens that are known to complete the value within the budget, if any are held."""
        return self._held

    def allowed(self) -> TokenSet:
        """The legal tokens, without end tokens. `try_advance` may still refuse one."""
        if self._allowed is None:
            own = TokenSet.of(self._ask(lambda: self.state.allowed()), self.setup.vocab_size)
            takes_ends = self.state.takes_end_tokens
            self._allowed = own if takes_ends else own.excluding(self.setup.eos_tokens)
            if self._held is None:
                self._allowed = self._allowed.including(self._withheld())
        return self._allowed

    def permits(self, token: int) -> bool:
        """Whether `try_advance` may be called with a token that was not drawn from `allowed()`."""
        is_end = token in self.setup.eos_tokens
        return not is_end and self._ask(lambda: self.state.permits(token, self.setup))

    def certain(self) -> TokenSet | None:
        """Tokens that `try_advance` is known to take, found without trying each."""
        if self._held is None:
            return self.allowed().excluding(self._withheld())
        return self._ask(lambda: self.state.neutral()) if len(self._held) < self._left else None

    def forced(self) -> Sequence[int]:
        """The tokens that come next whatever the model says."""
        if self._forced is None:
            forced: Sequence[int] = self._ask(lambda: self.state.forced())
            if len(forced) == 0 and len(self.allowed()) <= 1 and not self.complete:
                # A loose mask spells forced text in one way only, which this tokenizer may lack.
                way_on = (self._held or [])[:1] if self.state.loose else []
                forced = self.allowed().ids.tolist() or way_on
            self._forced = forced
        return self._forced

    def likely(self) -> Sequence[int]:
        """Tokens that will probably come next, as a draft."""
        tokens: Sequence[int] = self._ask(lambda: self.state.likely())
        return tokens

    def poor_substitutes(self, wanted: int | None) -> TokenSet | None:
        """Tokens to take only where the model would choose them with no constraint."""
        tokens: TokenSet | None = self._ask(lambda: self.state.poor_substitutes(wanted))
        return tokens

    def lookahead(self, token: int) -> Lookahead | None:
        """How to look ahead before taking a token of `allowed()`, if at all."""
        if token in self.setup.eos_tokens:
            return None
        lookahead: Lookahead | None = self._ask(lambda: self.state.lookahead(token))
        return lookahead

    def fallback(self) -> int | None:
        """A token that `try_advance` will take, where the value is incomplete and a completion is held.

        It need not be in `allowed()`, which spells forced text in one way only.
        """
        if self._withheld() and not self.complete:
            return int(self.allowed().excluding(self._withheld()).ids[0])
        return self._held[0] if self._held else None

    def try_advance(self, token: int) -> bool:
        """Take a legal token, unless no completion would fit after it; then only `closed` can change."""
        if not self._ask(lambda: self._advance(token)):
            return False
        if self._held and self.complete:
            self._held = []
        self._left -= 1
        self._allowed = self._forced = None
        return True

    def accepts(self, tokens: Sequence[int]) -> bool:
        """Whether `tokens`, from the very start, are known to be a complete value."""
        try:
            return bool(self.constraint.start(self.setup).completed_by(list(tokens), self.setup))
        except OutOfWorkError:
            return False

    def copy(self) -> "Guide":
        twin = copy.copy(self)
        twin.state = self.state.copy()
        return twin

    def _ask(self, question: Callable[[], Answer]) -> Answer:
        """Ask the state, or the held completion in its place from the moment that it runs out of work."""
        try:
            return question()
        except OutOfWorkError:
            if self._held is None:
                raise
        self.state, self.complete = _Completion(self._held), not self._held
        self._allowed = self._forced = None
        return question()

    def _advance(self, token: int) -> bool:
        """The held completion changes last, so that it still holds if the state runs out of work on the way."""
        state, held = self.state, self._held
        if held is None:
            if token in self._withheld():
                self._refused = True
                return False
            state.advance(token)
        elif held and held[0] == token:
            state.advance(token)
            held = held[1:]
        elif self.gave_up:
            return False
        elif len(held) < self._left and self._still_completes(token, held):
            state.advance(token)
        else:
            state = state.copy()
            state.advance(token)
            held = self._ending(state, self._left - 1, held)
            if held is None:
                return False
            if len(held) >= self._left:
                self._refused = True
                return False
        self.complete = state.complete
        self.state, self._held = state, held
        return True

    def _still_completes(self, token: int, held: list[int]) -> bool:
        if (neutral := self.state.neutral()) is not None and token in neutral:
            return True
        return bool(self.state.completed_by([token, *held], self.setup))

    def _withheld(self) -> Sequence[int]:
        withheld: Sequence[int] = self.state.withheld() if self._held is None else ()
        return withheld

    def _ending(self, state: ConstraintState, room: int, hint: Sequence[int]) -> list[int] | None:
        return find_ending(state, self.setup, room, hint)


def find_ending(state: ConstraintState, setup: Setup, room: int, hint: Sequence[int]) -> list[int] | None:
    """A checked completion of at most `room` tokens, else the shortest found."""
    if state.complete:
        return []
    return state.shortest_completion(setup, room, hint)

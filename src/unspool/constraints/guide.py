"""One sequence's constraint, held to its token budget."""

import copy
from collections.abc import Sequence
from typing import Any

from unspool.constraints.protocol import Constraint, ConstraintState, Setup
from unspool.constraints.token_set import TokenSet
from unspool.errors import InputError


class Guide:
    """Holds a checked completion that fits the budget, and takes a token only if one still exists after it."""

    def __init__(self, constraint: Constraint, setup: Setup) -> None:
        """Start before `setup.prefix`, or refuse with the budget that would do."""
        self.constraint = constraint
        self.setup = setup
        self.state: ConstraintState = constraint.start(setup)
        self._left = setup.budget
        self._refused = False
        self._allowed: TokenSet | None = None
        self._held: list[int] | None = None
        ahead = self.state.copy()
        if not self._walk(ahead, setup.prefix):
            raise InputError("the constraint does not allow the prefix")
        if not optional(ahead, "keeps_budget") and (rest := self._search(ahead)) is not None:
            self._held = [*setup.prefix, *rest]
            if len(self._held) > setup.budget:
                raise InputError(
                    f"the constraint cannot finish within {setup.budget} tokens; max_tokens={len(self._held)} would do"
                )

    @property
    def complete(self) -> bool:
        return self.state.complete

    @property
    def closed(self) -> bool:
        """Whether the budget has changed the output."""
        return self._refused or optional(self.state, "steered")

    def allowed(self) -> TokenSet:
        """The legal tokens, without end tokens. `try_advance` may still refuse one for the budget's sake."""
        if self._allowed is None:
            self._allowed = TokenSet.of(self.state.allowed(), self.setup.vocab_size).excluding(self.setup.eos_tokens)
        return self._allowed

    def forced(self) -> Sequence[int]:
        """The tokens that come next whatever the model says."""
        forced: Sequence[int] = optional(self.state, "forced")()
        if len(forced) == 0 and not self.complete and len(self.allowed()) == 1:
            return [int(self.allowed().ids[0])]
        return forced

    def fallback(self) -> int | None:
        """A token that `try_advance` will take, where the value is incomplete and a completion is held."""
        return self._held[0] if self._held else None

    def try_advance(self, token: int) -> bool:
        """Take a legal token, unless no completion would fit after it; then only `closed` changes."""
        if self._held is None:
            self.state.advance(token)
        elif self._held[:1] == [token]:
            self.state.advance(token)
            self._held = self._held[1:]
        else:
            after = self.state.copy()
            after.advance(token)
            fits = len(self._held) < self._left and self._completes(after, self._held)
            held = self._held if fits else self._search(after)
            if held is None or len(held) >= self._left:
                self._refused = True
                return False
            self.state, self._held = after, held
        self._left -= 1
        self._allowed = None
        return True

    def accepts(self, tokens: Sequence[int]) -> bool:
        """Whether `tokens`, from the very start, are a complete value."""
        return self._completes(self.constraint.start(self.setup), tokens)

    def copy(self) -> "Guide":
        twin = copy.copy(self)
        twin.state = self.state.copy()
        return twin

    def _search(self, state: ConstraintState) -> list[int] | None:
        if state.complete:
            return []
        proposal = optional(state, "finish")()
        return list(proposal) if proposal is not None and self._completes(state, proposal) else None

    def _completes(self, state: ConstraintState, tokens: Sequence[int]) -> bool:
        state = state.copy()
        return self._walk(state, tokens) and state.complete

    def _walk(self, state: ConstraintState, tokens: Sequence[int]) -> bool:
        for token in tokens:
            if token not in TokenSet.of(state.allowed(), self.setup.vocab_size):
                return False
            state.advance(token)
        return True


def optional(state: ConstraintState, name: str) -> Any:
    """An optional member of a state, which need not derive from `ConstraintState`."""
    try:
        return getattr(state, name)
    except AttributeError:
        default = getattr(ConstraintState, name)
        return default.__get__(state) if callable(default) else default

"""What one hypothesis may write next: its prefix, its constraint, `ban`, and the tokens that the model demands."""

from typing import Literal, TypeAlias

from unspool.constraints.guide import Guide
from unspool.constraints.protocol import Lookahead
from unspool.constraints.token_set import TokenSet
from unspool.errors import UnspoolError
from unspool.results import FinishReason
from unspool.strategies.plan import Plan, shallow_copy

Refusal: TypeAlias = Literal["budget", "dead end"]


class TokenRules:
    """`advance`, `refusal` and `completion_token` may compute a mask or search, so they can take any time."""

    def __init__(self, plan: Plan, index: int) -> None:
        self.plan = plan
        self.step = 0
        self.prefix = plan.prefixes[index]
        self.in_prefix = bool(self.prefix)
        self.guide = plan.guide and plan.guide.copy()
        self.closed_at: int | None = None
        """The step from which a limit has changed the output."""
        self.broke_ban = False
        self._ban_tail = b""
        self._legal: tuple[int, TokenSet | None] = (-1, None)
        """With the step that it is for."""
        self._tried: dict[int, Guide] = {}
        """The guide after each token that `refusal` has passed at this step, for whichever fork takes it."""

    def fork(self) -> "TokenRules":
        clone = shallow_copy(self)
        clone.guide = self.guide and self.guide.copy()
        return clone

    def lift_constraint(self) -> None:
        self.guide, self._legal = None, (-1, None)

    @property
    def is_free(self) -> bool:
        """Whether nothing but `ban` limits the next token."""
        return self.guide is None and not self.in_prefix

    @property
    def has_value(self) -> bool:
        """Whether there is a constraint, and the output so far satisfies it."""
        return self.guide is not None and self.guide.complete

    @property
    def may_end_after_next(self) -> bool:
        return self.step + 1 >= self.plan.options.min_tokens

    def forced_token(self) -> int | None:
        if self.in_prefix:
            is_open = self.step in self.plan.healing.spanning and len(self.legal() or ()) > 1
            return None if is_open else self.prefix[self.step]
        if self.guide is None:
            return self.plan.model_rules.forced.get(self.step)
        forced = self.guide.forced()
        return int(forced[0]) if len(forced) else None

    def legal(self) -> TokenSet | None:
        """The tokens that the model may choose from, or None for all."""
        if self._legal[0] != self.step:
            self._legal = self.step, self._legal_in_prefix() if self.in_prefix else self._legal_after_prefix()
        return self._legal[1]

    def is_banned(self, token: int) -> bool:
        return self.plan.ban is not None and self.plan.ban.completes(self._ban_tail, token)

    def lookahead(self, token: int) -> Lookahead | None:
        return None if self.guide is None or self.in_prefix else self.guide.lookahead(token)

    def poor_substitutes(self, wanted: int | None) -> TokenSet | None:
        return None if self.guide is None or self.in_prefix else self.guide.poor_substitutes(wanted)

    def is_end(self, token: int, *, forced: bool) -> bool:
        if token not in self.plan.end_tokens or self.in_prefix:
            return False
        return self.guide is None or (self.guide.complete and not forced and self.may_end_after_next)

    def is_quick(self, token: int) -> bool:
        """Whether `advance` and `refusal` need neither a mask nor a search for this token."""
        return self.guide is None or (self.plan.ban is None and self.guide.is_quick(token))

    def refusal(self, token: int) -> Refusal | None:
        """Why `advance` would refuse a legal token, if it would."""
        if self.guide is None or self.is_end(token, forced=False):
            return None
        if self._leads_into_ban(token):
            return "dead end"
        probe = self.guide.copy()
        if probe.try_advance(token):
            self._tried[token] = probe
            return None
        return "budget" if probe.closed else "dead end"

    def advance(self, token: int, forced: bool, is_end: bool) -> bool:
        """Take a token, unless the constraint could then finish only beyond the budget or with a banned string."""
        if token in self._tried:
            self.guide = self._tried.pop(token)
        elif self.guide is not None and not is_end:
            if not forced and self._leads_into_ban(token):
                return False
            if not self.guide.try_advance(token):
                self.note_closing(self.guide.closed)
                return False
        if self.guide is not None:
            self.note_closing(self.guide.gave_up)
        self._tried = {}

        if (ban := self.plan.ban) is not None:
            self.broke_ban |= not is_end and ban.completes(self._ban_tail, token, self._hidden_bytes())
            self._ban_tail = ban.after(self._ban_tail, token, self._hidden_bytes())
        if self.in_prefix and token != self.prefix[self.step]:  # A healed token covers the rest of the prefix.
            self.prefix = [*self.prefix[: self.step], token]
        self.step += 1
        self.in_prefix = self.step < len(self.prefix)
        if self.guide is not None and not is_end:
            self.forced_token()  # This computes the next mask, on the thread that may take its time.
        return True

    def completion_token(self) -> int | None:
        """The next token of the guide's completion, or one in its place that keeps `ban`. None for a complete value."""
        guide, ban = self.guide, self.plan.ban
        assert guide is not None
        if self.in_prefix:
            return self.prefix[self.step]
        token = None if guide.complete else guide.fallback()
        if token is None or ban is None or not (self.is_banned(token) or self._leads_into_ban(token)):
            return token
        others = ban.stand_ins(self._ban_tail, token, guide.allowed())
        return next((other for other in others if self.refusal(other) is None), token)

    def finish_reason(self) -> FinishReason | None:
        """Why nothing more can be written, if nothing can."""
        guide, at_limit = self.guide, self.step >= self.plan.budget
        if self.in_prefix:
            return None
        if self.plan.task == "score":
            return "stop"
        if guide is None:
            return "length" if at_limit else None
        if not len(guide.forced()) and not len(guide.allowed()):
            if not guide.complete:
                raise UnspoolError(f"the constraint allows no token at step {self.step}, and is not complete")
            return "stop"
        if not at_limit:
            return None
        if not guide.complete:
            raise UnspoolError(f"the constraint is not complete after {self.step} tokens, and gave no way to finish")
        return "length" if guide.state.in_free_text else "closed"

    def note_closing(self, is_closed: bool) -> None:
        if is_closed and self.closed_at is None:
            self.closed_at = self.step

    def _legal_in_prefix(self) -> TokenSet:
        """The prefix's own token, and those that healing offers in its place."""
        plan = self.plan
        tokens = plan.healing.spanning.get(self.step) or TokenSet.of((), plan.backend.vocab_size)
        if self.guide is not None and len(tokens):
            tokens &= self.guide.allowed()
        if plan.ban is not None and (hidden := plan.healing.hidden_at(self.step)):
            tokens = plan.ban.permitted_after(hidden, tokens)
        elif plan.ban is not None:
            tokens &= plan.ban.permitted(self._ban_tail)
        return tokens.including([self.prefix[self.step]])

    def _legal_after_prefix(self) -> TokenSet | None:
        plan, guide = self.plan, self.guide
        permitted = None if plan.ban is None else plan.ban.permitted(self._ban_tail)
        if guide is None:
            return None if permitted is None else permitted.including(plan.end_tokens)
        tokens = guide.allowed() if permitted is None else guide.allowed() & permitted
        if guide.complete and self.may_end_after_next:
            tokens = tokens.including(plan.end_tokens)
        return tokens if permitted is None or len(tokens) else guide.allowed()

    def _hidden_bytes(self) -> int:
        """How much of a healed prompt the next token has yet to repeat."""
        return len(self.plan.healing.hidden_at(self.step)) if self.in_prefix else 0

    def _leads_into_ban(self, token: int) -> bool:
        if self.plan.ban is None or self.guide is None or (self.in_prefix and token == self.prefix[self.step]):
            return False
        return self.plan.ban.leads_into(self._ban_tail, self.guide, token, self._hidden_bytes())

"""What the loop asks of a constraint."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, Self

from unspool.constraints.token_set import Allowed, TokenSet
from unspool.errors import InputError

if TYPE_CHECKING:
    from unspool.constraints.source import QuoteSource
    from unspool.text.tokenizer import Tokenizer


class OutOfWorkError(InputError):
    """A state has reached its work limit, and cannot be used again. The guide then writes the completion it holds."""


@dataclass(frozen=True)
class Setup:
    """What a constraint may know about one request."""

    prompt: tuple[int, ...]
    tokenizer: "Tokenizer | None"
    eos_tokens: tuple[int, ...]
    budget: int
    """How many tokens the output may have, the room left in the context counted."""
    vocab_size: int
    """The width of the model's logits, which may differ from the tokenizer's count."""
    prefix: tuple[int, ...] = ()
    """Tokens that the output must start with. The state is advanced through them like any others."""
    starts_text: bool = False
    """Whether the output is decoded as a text of its own, as a translation is, rather than continuing the prompt.
    A SentencePiece decoder then drops its first space."""
    lead: bytes = b""
    """For a constraint that `takes_lead`: the end of a healed prompt, which the tokens spell before the value."""
    source: "Callable[[], QuoteSource] | None" = None
    """Gives what quotes come from: the user's and tools' messages, or the text of a prompt that is no chat."""
    looks_ahead: bool = True
    """Whether a scout will check `Lookahead.CONFIRM`. Beams, particles and transformers have none."""


class Lookahead(Enum):
    """Why a legal token should not be taken before it is known how the model would go on."""

    CONFIRM = "the token makes the state tentative, and is right only if the model's own next choices are legal"
    COMPARE = "the token commits to more text, which the model may not have meant"
    ALIGN = "the value is best found from a free answer, by `Constraint.nearest`"


class ConstraintState(ABC):
    """One sequence's progress. A subclass needs the four abstract members; the rest have these defaults.

    The engine handles end tokens. It removes them from `allowed()`, offers them where the state is complete,
    and does not advance the state by them. A complete state that allows nothing ends the output.
    """

    @abstractmethod
    def allowed(self) -> Allowed:
        """The legal next tokens: ids, a range, a list of ranges, a boolean mask or a `TokenSet`."""

    @abstractmethod
    def advance(self, token: int) -> None:
        """Take a legal token, in place."""

    @abstractmethod
    def copy(self) -> Self: ...

    @property
    @abstractmethod
    def complete(self) -> bool:
        """Whether the tokens so far are a valid value."""

    keeps_budget: bool = False
    """True where `start` refuses a budget that is too small and `allowed()` holds only tokens after which the value
    can still be completed within it. Otherwise the engine keeps the budget, with `finish`."""
    steered: bool = False
    """Under `keeps_budget`: whether the budget has narrowed a choice, which makes the result "closed"."""
    visual: bool = False
    """Whether the next token is a visual code, for `guidance_on="visual"`."""
    in_free_text: bool = False
    """Whether a complete value is in the middle of free text, so that the limit ends it with "length", not "closed"."""
    loose: bool = False
    """Whether `allowed()` may hold tokens after which no value can be completed. The engine never takes those."""
    is_tentative: bool = False
    """Whether the latest tokens are right only if the model's own next choices turn out to be legal."""

    ignores_stops: bool = False
    """Whether no stop string may begin in the text so far, as within a thought."""
    takes_end_tokens: bool = False
    """Whether an end token in `allowed()` leads on, as when a free answer is followed by a request for the value."""

    def forced(self) -> Sequence[int]:
        """Tokens that come next whatever the model says. A lone allowed token is forced without this."""
        return ()

    def withheld(self) -> Sequence[int]:
        """Under `keeps_budget`: a few tokens that only the budget keeps out of `allowed()`. Nothing is then forced.

        Unlike `steered`, this makes the result "closed" only if the model chooses one of them. None is ever taken.
        """
        return ()

    def finish(self) -> Sequence[int] | None:
        """A short run of tokens that completes the value, or None if none is known. The engine checks it.

        Without one the engine searches, which is slower and gives up on long or well-hidden completions.
        """
        return None

    def shortest_completion(self, setup: Setup, room: int, hint: Sequence[int]) -> list[int] | None:
        """A checked completion of at most `room` tokens, else the shortest found. `hint` completed an earlier state."""
        from unspool.constraints.search import Search

        if (proposal := self.finish()) is not None:
            tokens = [int(token) for token in proposal]
            if can_end_with(self, tokens, setup):
                return tokens
        return Search(setup).run(self, room, hint)

    def likely(self) -> Sequence[int]:
        """Tokens that will probably come next, as a draft."""
        return ()

    def poor_substitutes(self, wanted: int | None) -> TokenSet | None:
        """Tokens that are allowed as the model's first choice, but not as replacements for that choice, `wanted`.

        Before the model has run, `wanted` is None. Only a result of None then lets it skip the illegal tokens' logits.
        """
        return None

    def lookahead(self, token: int) -> Lookahead | None:
        """How the sampler should look ahead before it takes this legal token, if at all."""
        return None

    def partial(self) -> Any:
        """All frames or blocks finished so far, as a list or array that is a prefix of the final value.

        A stream gives each once. None, the default, means that the value comes only at the end.
        """
        return None

    @property
    def meaning(self) -> Hashable:
        """What a finished value has in common with its other spellings, so that a beam search keeps only one."""
        return None

    # The rest are fast paths. Their defaults are right for any state, but work out a mask for every token.

    def permits(self, token: int, setup: Setup) -> bool:
        """Whether `advance` may be called with this token."""
        return token in TokenSet.of(self.allowed(), setup.vocab_size)

    def completed_by(self, tokens: Sequence[int], setup: Setup) -> bool:
        """Whether these tokens are legal from here and make the value complete. The state does not change."""
        state = state_after(self, tokens, setup)
        return state is not None and state.complete

    def neutral(self) -> TokenSet | None:
        """Legal tokens that leave the state as it is, such as the plain text of a string with no length limit."""
        return None


class Constraint(ABC):
    """A rule that an output must follow. Immutable, and reusable across requests and threads."""

    textual: bool = False
    """Whether the value depends on the text alone, so that beams with the same text are one candidate."""
    takes_lead: bool = False
    """Whether it honours `Setup.lead`. Under any other constraint, a prompt is not healed."""
    has_visual: bool = False
    """Whether its states are ever `visual`."""

    @abstractmethod
    def start(self, setup: Setup) -> ConstraintState:
        """Return one sequence's state, or raise `InputError`. This runs on the caller's thread."""

    def parse(self, tokens: Sequence[int]) -> Any:
        """The value of a complete output, given without its end token. Raise if it is not valid."""
        return list(tokens)

    def parse_with(self, setup: Setup, tokens: Sequence[int]) -> Any:
        """What the engine calls. Override it instead of `parse` where the value needs the tokenizer or the prompt."""
        return self.parse(tokens)

    def default_max_tokens(self, setup: Setup) -> int | None:
        """The longest output, if that is bounded. Here `setup.budget` is only the room in the context."""
        return None

    def nearest(self, setup: Setup, text: str) -> list[int] | None:
        """For `Lookahead.ALIGN`: the tokens of the valid output that is closest to a free answer, if any is close."""
        return None

    def text_tokens(self) -> Allowed | None:
        """The ids that are text, if not all: only they reach `text` and the repetition penalty."""
        return None

    def negative_suffix(self, setup: Setup) -> Sequence[int]:
        """The end of the prompt that guidance's negative branch needs too, such as a half-finished image."""
        return ()


def state_after(state: ConstraintState, tokens: Sequence[int], setup: Setup) -> ConstraintState | None:
    """A copy of the state that has taken these tokens, or None if one of them is illegal."""
    state = state.copy()
    for token in tokens:
        if not state.permits(token, setup):
            return None
        state.advance(token)
    return state


def can_end_with(state: ConstraintState, tokens: Sequence[int], setup: Setup) -> bool:
    """Whether `tokens` complete `state`. An end token may only come last, and only where the state forces it."""
    ends = setup.eos_tokens
    if not set(tokens[:-1]).isdisjoint(ends):
        return False
    if not tokens or tokens[-1] not in ends:
        return bool(state.completed_by(tokens, setup))
    last = state_after(state, tokens[:-1], setup)
    if last is None or list(last.forced()) != [tokens[-1]]:
        return False
    last.advance(tokens[-1])
    return last.complete

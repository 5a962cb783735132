"""Text constraints whose masks come from llguidance."""

import json
import re
import string
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

import numpy as np

from unspool.constraints.protocol import Constraint, ConstraintState, OutOfWorkError, Setup
from unspool.constraints.search import FEW_TOKENS, Move, Search
from unspool.constraints.token_set import TokenSet
from unspool.constraints.vocabulary import Vocabulary, vocabulary_for
from unspool.errors import InputError, UnspoolError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits

MAX_SHORTEST_BYTES = 20_000
"""The longest that a constraint's shortest output may be."""

Answer = TypeVar("Answer")
_Taken: TypeAlias = "tuple[int, _Taken] | None"
"""The tokens so far, last first, as a linked list that copies share."""

_MAX_TRIMMED = 100
_WIDE_MASK_COST = 10
_STEPS_A_TOKEN = 8
_CLOSERS = b"}])"
_PROBES = ('"}])>0aA' + string.punctuation + "\n 1xfz9FZ\t").encode()


class TextConstraint(Constraint):
    """A language given as a Lark grammar, and compiled once for each tokenizer."""

    textual = True
    takes_lead = True
    _lark: str

    def parse_with(self, setup: Setup, tokens: Sequence[int]) -> Any:
        vocabulary = vocabulary_for(setup)
        if not all(0 <= token < vocabulary.size for token in tokens):
            raise UnspoolError("the output does not consist of text tokens")
        text = vocabulary.join(tokens)
        if not self._admits(setup, [int(token) for token in tokens]):
            raise UnspoolError(f"the output does not match its {type(self).__name__}: {text[:200]!r}")
        return self._value(text.removeprefix(first_space(setup, vocabulary)).decode(), setup)

    def _admits(self, setup: Setup, tokens: list[int]) -> bool:
        """The check on the tokens. By default `_value` has the last word, so the grammar need not be walked again."""
        pieces = vocabulary_for(setup).pieces
        return all(pieces[token] for token in tokens)

    @abstractmethod
    def _value(self, text: str, setup: Setup) -> Any: ...


def first_space(setup: Setup, vocabulary: Vocabulary) -> bytes:
    """What the tokens spell before the value: the word marker that opens a SentencePiece text, and that its decoder
    drops, or the end of a healed prompt."""
    return b" " if setup.starts_text and vocabulary.drops_first_space else setup.lead


def check_lark(lark: str, what: str) -> None:
    """Refuse a faulty grammar before any tokenizer is at hand."""
    from llguidance import LLMatcher

    if error := LLMatcher.validate_grammar(_package(lark, b""), limits=_limits()):
        raise InputError(f"{what} cannot be compiled: {_brief(error)}")


def is_wide(allowed: TokenSet) -> bool:
    """Whether this is a mask of free text, the dearest kind to compute."""
    return 2 * len(allowed) > allowed.size


class TextState(ConstraintState):
    loose = True  # A tokenizer may lack a byte that the grammar needs later.
    forces = True
    """Whether llguidance may work out forced text ahead of the tokens."""
    screened = 0
    """How many tokens were tried one by one for the last mask, which a search counts as work."""

    def __init__(self, lark: str, setup: Setup, words: Sequence[bytes] = (), spare: str | None = None) -> None:
        """`words` may help a search to the end. `spare` is a wider and cheaper grammar, for a subclass that checks the
        text itself."""
        self._spare = spare
        self.setup = setup
        self.vocabulary = vocabulary = vocabulary_for(setup)
        self.words = words
        self.unwritten = first_space(setup, vocabulary)
        """What must come before the text proper."""
        self._key = lark, self.unwritten
        self._matcher = self._fresh()
        self._taken: _Taken = None
        self._allowed: TokenSet | None = None
        self._forced: Sequence[int] | None = None

    def allowed(self) -> TokenSet:
        if self._allowed is None:
            self._allowed = _token_set(self._ask(lambda matcher: matcher.compute_bitmask()), self.vocabulary.size)
        return self._allowed

    def advance(self, token: int) -> None:
        if not self._ask(lambda matcher: matcher.try_consume_tokens([token]), doubt=True):
            raise InputError(f"the constraint does not allow token {token} here")
        self._taken = token, self._taken
        self._allowed = None
        # The rest of a forced run stays forced, and tokenising it again is the dear part.
        self._forced = self._forced[1:] or None if self._forced and self._forced[0] == token else None
        piece = self.vocabulary.pieces[token]
        self._read(piece[len(self.unwritten) :])
        self.unwritten = self.unwritten[len(piece) :]

    def copy(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _matcher=self._matcher.deep_copy())
        return twin

    @property
    def complete(self) -> bool:
        return self._ask(lambda matcher: matcher.is_accepting())

    def forced(self) -> Sequence[int]:
        if self._forced is None:
            tokens = self._ask(lambda matcher: [] if matcher.is_stopped() else matcher.compute_ff_tokens())
            self._forced = tokens if self._in_range(tokens) else ()
        return self._forced

    def likely(self) -> Sequence[int]:
        """Forced text that `forced` holds back, because a longer token might span its end."""
        if self._matcher.is_stopped() or not (self.forces and self.vocabulary.spells_bytewise):
            return ()
        text = self._matcher.compute_ff_bytes()
        return (self.vocabulary.spell(text) or ()) if text.strip() else ()

    def permits(self, token: int, setup: Setup) -> bool:
        return self._in_range([token]) and self._passes([token], doubt=True)

    def permits_all(self, tokens: Sequence[int]) -> bool:
        return self._in_range(tokens) and self._passes(list(tokens))

    def completed_by(self, tokens: Sequence[int], setup: Setup) -> bool:
        return self._in_range(tokens) and self._passes([*tokens, self.vocabulary.size]) if tokens else self.complete

    def finish(self) -> Sequence[int] | None:
        return [] if self.complete else self.shortest_completion(self.setup, 0, ())

    def shortest_completion(self, setup: Setup, room: int, hint: Sequence[int]) -> list[int] | None:
        return _TextSearch(self).run(self, room, hint)

    def spelt(self, rest: bytes, room: int) -> list[int] | None:
        """The tokens of a planned ending, if it passes the check."""
        tokens = self.vocabulary.spell_within(self.unwritten + rest, room)
        return tokens if tokens is not None and self.ends_with(tokens) else None

    def ends_with(self, tokens: Sequence[int]) -> bool:
        """As `completed_by`, where a "no" has consequences, and so must not be the word of a spent lexer."""
        if self.completed_by(tokens, self.setup):
            return True
        retried = self._in_range(tokens) and self._passes([*tokens, self.vocabulary.size], doubt=True)
        return retried and self.completed_by(tokens, self.setup)

    def _read(self, piece: bytes) -> None:
        """For subclasses that follow the text."""

    def _in_range(self, tokens: Sequence[int]) -> bool:
        return not tokens or (min(tokens) >= 0 and max(tokens) < self.vocabulary.size)

    def _fresh(self) -> "LLMatcher":
        return self.vocabulary.matchers.get(self._key, self._compile).deep_copy()

    def _compile(self) -> "LLMatcher":
        from llguidance import LLMatcher

        grammar = _package(*self._key, forcing=self.forces and self.vocabulary.spells_bytewise)
        matcher = LLMatcher(self.vocabulary.compiled, grammar, log_level=0, limits=_limits())
        if matcher.is_error():
            raise InputError(f"the constraint cannot be compiled: {_brief(matcher.get_error())}")
        return matcher

    def _passes(self, tokens: list[int], *, doubt: bool = False) -> bool:
        return self._ask(lambda matcher: matcher.validate_tokens(tokens) == len(tokens), doubt=doubt)

    def _ask(self, question: Callable[["LLMatcher"], Answer], *, doubt: bool = False) -> Answer:
        """All states of a grammar share one lexer, so that each request speeds up the next. When that lexer reaches a
        limit it fails for all of them; each then moves to a new one, and fails only if the fault is its own."""
        answer, attempt = question(self._matcher), 0
        while fault := _fault(self._matcher, doubt and not answer):
            self.vocabulary.matchers.drop(self._key)
            if attempt and self._spare in (None, self._key[0]):
                raise OutOfWorkError(f"the constraint exceeds the limits on work for one token: {_brief(fault)}")
            if attempt and self._spare is not None:
                self._key = self._spare, self._key[1]
            self._replay()
            answer, attempt = question(self._matcher), attempt + 1
        return answer

    def _replay(self) -> None:
        self._matcher = self._fresh()
        self._matcher.consume_tokens(self._history())

    def _history(self) -> list[int]:
        tokens, taken = [], self._taken
        while taken is not None:
            token, taken = taken
            tokens.append(token)
        return tokens[::-1]


@lru_cache(maxsize=128)
def _token_set(mask: bytes, size: int) -> TokenSet:
    """The same few masks recur in every schema, and a set remembers its count and its ids."""
    bits = np.frombuffer(mask, np.uint32)[: -(-size // 32)].copy()
    if size % 32:
        bits[-1] &= (1 << size % 32) - 1
    return TokenSet(bits, size)


def _fault(matcher: "LLMatcher", probe: bool) -> str | None:
    """A spent lexer rejects tokens in silence. It owns up only when it is made to take one, so `probe` tries a copy."""
    if matcher.is_error():
        return None if "NoExtensionBias" in matcher.get_error() else matcher.get_error()
    if probe and not (twin := matcher.deep_copy()).consume_token(0) and twin.get_error().startswith("lexer error"):
        return twin.get_error()
    return None


class _TextSearch(Search):
    """Moves by single characters, closers first, and by the grammar's own words."""

    walk_states = 150
    long_walk_states = 3_000
    sweep_states = 200
    hint_tries = 200

    def __init__(self, state: TextState) -> None:
        super().__init__(state.setup)
        self._vocabulary = vocabulary = state.vocabulary
        self._wide_cost = 0
        self._has_begun = state._taken is not None
        probes = (vocabulary.ids.get(bytes([byte])) for byte in dict.fromkeys(_PROBES))
        self._probes = [token for token in probes if token is not None]
        self._words = [tokens for word in state.words if (tokens := vocabulary.spell_shortest(word))]

    def run(self, state: ConstraintState, room: int, hint: Sequence[int]) -> list[int] | None:
        # Near the limit, token after token leaves the old ending valid but too long. A search for each would stall.
        if len(hint) > room and self._completes(state, hint):
            return self._tail_of(hint[len(hint) - room :], state) or self.respell(state, list(hint))
        self._wide_cost = _WIDE_MASK_COST if hint else 0  # With a hint, the request is running.
        if (found := super().run(state, room, hint)) is not None:
            return found
        # In an ambiguous grammar each step costs more than the last, so a long walk is the last resort, and midway
        # it goes no further than the room could hold.
        self._work = min(self.long_walk_states, _STEPS_A_TOKEN * room) if self._has_begun else self.long_walk_states
        found = self._walk(state, hint) if self._work > self.walk_states else None
        return found and self.respell(state, found)

    def moves(self, state: ConstraintState, allowed: TokenSet) -> Iterator[Move]:
        assert isinstance(state, TextState)
        if forced := state.forced():
            if set(forced).isdisjoint(self.setup.eos_tokens):
                yield forced
            return
        probes = [token for token in self._probes if token in allowed]
        yield from ([token] for token in probes)
        yield from (word for word in self._words if word[0] in allowed and state.permits_all(word))
        if not probes or len(allowed) <= FEW_TOKENS:
            yield from (move for move in super().moves(state, allowed) if move[0] not in probes)

    def closes(self, move: Move, allowed: TokenSet) -> bool:
        piece = self._vocabulary.pieces[move[0]]
        in_free_text = self._vocabulary.ids.get(b"a", -1) in allowed
        return len(piece) == 1 and piece in _CLOSERS and not in_free_text

    def respell(self, state: ConstraintState, tokens: list[int]) -> list[int]:
        # The walk takes detours. Checking a cut is cheap, but each check reads the whole ending.
        for size in (16, 4, 2, 1) if len(tokens) <= _MAX_TRIMMED else ():
            for start in reversed(range(len(tokens) - size + 1)):
                cut = tokens[:start] + tokens[start + size :]
                if len(cut) < len(tokens) and state.completed_by(cut, self.setup):
                    tokens = cut
        shorter = self._vocabulary.spell_shortest(self._vocabulary.join(tokens))
        return shorter if shorter is not None and state.completed_by(shorter, self.setup) else tokens

    def identity(self, state: ConstraintState, allowed: TokenSet) -> Hashable:
        return self._look(allowed)

    def _take(self, state: ConstraintState, move: Move) -> tuple[ConstraintState, TokenSet]:
        after, allowed = super()._take(state, move)
        assert isinstance(after, TextState)
        self._work -= self._wide_cost * is_wide(allowed) + after.screened
        return after, allowed

    def _last_token(self, state: ConstraintState, allowed: TokenSet) -> None:
        return None


def _limits() -> "LLParserLimits":
    """Above llguidance's defaults, since checking a long ending spends the same fuel as the mask before it."""
    from llguidance import LLParserLimits

    return LLParserLimits(
        max_items_in_row=20_000,
        initial_lexer_fuel=2_000_000,
        step_lexer_fuel=1_000_000,
        step_max_items=500_000,
        verbose_errors=False,
    )


def _package(lark: str, first: bytes, forcing: bool = True) -> str:
    if not forcing:
        lark += '\n%llguidance {"no_forcing": true}\n'
    grammars: list[dict[str, str]] = [{"name": "text", "lark_grammar": lark}]
    if first:
        grammars.insert(0, {"lark_grammar": f"start: {json.dumps(first.decode(), ensure_ascii=False)} @text"})
    return json.dumps({"grammars": grammars})


def _brief(error: str) -> str:
    return re.sub(r"\s+", " ", re.split("<state>|<backtrace>", error)[0]).strip()[:400]

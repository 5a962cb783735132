"""Constraints on text, and the state whose masks come from llguidance."""

import json
import re
import string
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

import numpy as np

from unspool.constraints.protocol import Constraint, ConstraintState, OutOfWorkError, Setup
from unspool.constraints.search import FEW_TOKENS, Move, Search, mask_key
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

# Fuel is llguidance's unit of work. A lexer burns some 50,000 a millisecond, and only on what it has not seen before.
_CHECK_FUEL = 2_000_000
_MASK_FUEL = 4_000_000
_SHARED_FUEL = 2_500_000
"""A lexer that has burnt this much in its whole life is retired."""
_REPLAY_FUEL = 8_000_000
"""What a new lexer may burn before its first mask: more than a shared one can have burnt with one more question."""
_GAUGE_SECONDS = 0.005
"""How much work may pass between two readings of the fuel. It cannot burn the margin up to `_MASK_FUEL`."""

_MAX_TRIMMED = 100
_WIDE_MASK_COST = 10
_STEPS_A_TOKEN = 8
_CLOSERS = b"}])"
_PROBES = ('"}])>0aA' + string.punctuation + "\n 1xfz9FZ\t").encode()


class TextConstraint(Constraint):
    """A constraint whose value is read from the output's text."""

    textual = True
    takes_lead = True
    _definition: Any
    """The argument that builds an equal constraint. A pickle holds only this, and none of the caches."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._definition!r})"

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), (self._definition,)

    def parse_with(self, setup: Setup, tokens: Sequence[int]) -> Any:
        vocabulary = vocabulary_for(setup)
        if not all(0 <= token < vocabulary.size for token in tokens):
            raise UnspoolError("the output does not consist of text tokens")
        text = vocabulary.join(tokens)
        if not self._admits(setup, [int(token) for token in tokens]):
            raise UnspoolError(f"the output does not match its {type(self).__name__}: {text[:200]!r}")
        return self._value(text.removeprefix(first_space(setup)).decode(), setup)

    def _admits(self, setup: Setup, tokens: list[int]) -> bool:
        """The check on the tokens. By default `_value` validates the text, so the grammar need not be walked again."""
        pieces = vocabulary_for(setup).pieces
        return all(pieces[token] for token in tokens)

    @abstractmethod
    def _value(self, text: str, setup: Setup) -> Any: ...


def first_space(setup: Setup) -> bytes:
    """What the tokens spell before the value: the word marker that opens a SentencePiece text, and that its decoder
    drops, or the end of a healed prompt."""
    return b" " if setup.starts_text and vocabulary_for(setup).drops_first_space else setup.lead


def check_lark(lark: str, what: str) -> None:
    """Refuse a faulty grammar before any tokenizer is at hand."""
    from llguidance import LLMatcher, LLParserLimits

    if error := LLMatcher.validate_grammar(_package(lark, b""), limits=LLParserLimits(initial_lexer_fuel=_CHECK_FUEL)):
        raise InputError(f"{what} cannot be compiled: {_brief(error)}")


def is_wide(allowed: TokenSet) -> bool:
    """Whether this is a mask of free text, the slowest kind to compute."""
    return 2 * len(allowed) > allowed.size


class _Lexer:
    """A compiled grammar. Its matchers share one lexer, which keeps what it works out, so each speeds up the next.

    Sharing must never change an answer, so a question is refused exactly if a new lexer would run out of fuel on it.
    A used lexer's answers count only while all its work together is within that limit, since a new one would need only
    a part of that work. Beyond the limit, or after any fault, the lexer is retired and a new one takes its place.
    """

    def __init__(self, vocabulary: Vocabulary, grammar: str) -> None:
        from llguidance import LLMatcher

        self.start = LLMatcher(vocabulary.compiled, grammar, log_level=0, limits=_limits())
        if self.start.is_error():
            raise InputError(f"the constraint cannot be compiled: {_brief(self.start.get_error())}")
        self.fault: str | None = None
        self.is_retired = False
        self._lock = threading.Lock()
        self._unchecked_seconds = 0.0
        letters = (vocabulary.ids.get(bytes([byte])) for byte in range(256))
        legal = ([token] for token in letters if token is not None and self.start.validate_tokens([token]))
        self._canary = next(legal, [])

    def ask(self, question: Callable[["LLMatcher"], Any], matcher: "LLMatcher", is_mask: bool) -> Any:
        """The answer holds if the lexer is not retired afterwards. A new lexer's answer holds if it has no fault."""
        with self._lock:
            if self.is_retired:
                return None
            began = time.perf_counter()
            answer = question(matcher)
            self._unchecked_seconds += time.perf_counter() - began
            self.fault = None if answer is True else self._find_fault(matcher, is_mask)
            self.is_retired = self.fault is not None
            # Only a mask refills the fuel, and brings the gauge up to date.
            if is_mask and not self.fault and self._unchecked_seconds > _GAUGE_SECONDS:
                self._unchecked_seconds -= _GAUGE_SECONDS
                gauge = re.search(r'\n *"lexer_cost": (\d+)', _error_after(matcher, 2**31))
                self.is_retired = gauge is None or int(gauge[1]) > _SHARED_FUEL
            return answer

    def _find_fault(self, matcher: "LLMatcher", is_mask: bool) -> str | None:
        if matcher.is_error():
            return None if matcher.get_error().startswith("NoExtensionBias") else matcher.get_error()
        # Except in a mask, a lexer without fuel rejects tokens in silence, even the canary, which is known to be legal.
        if is_mask or self.start.validate_tokens(self._canary):
            return None
        error = _error_after(self.start, 0)
        return error if error.startswith("lexer error") else None


def _error_after(matcher: "LLMatcher", token: int) -> str:
    """llguidance tells of its lexer only in the text of an error, so a clone is made to take an illegal token."""
    clone = matcher.deep_copy()
    clone.consume_token(token)
    return clone.get_error()


class _SharedLexer:
    """The lexer that new requests get for one grammar."""

    def __init__(self, vocabulary: Vocabulary, lark: str, first: bytes, forcing: bool) -> None:
        self.compile = partial(_Lexer, vocabulary, _package(lark, first, forcing))
        self.current = self.compile()


@lru_cache(maxsize=4)
def _lexers(vocabulary: Vocabulary) -> Callable[[str, bytes, bool], _SharedLexer]:
    """A cache for each vocabulary, so that few of those are kept alive."""
    return lru_cache(maxsize=256)(partial(_SharedLexer, vocabulary))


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
        self.unwritten = first_space(setup)
        """What must come before the text proper."""
        self._key = lark, self.unwritten, self.forces and vocabulary.spells_bytewise
        self._lexer = _lexers(vocabulary)(*self._key).current
        self._matcher = self._lexer.start.deep_copy()
        self._taken: _Taken = None
        self._allowed: TokenSet | None = None
        self._forced: Sequence[int] | None = None

    def allowed(self) -> TokenSet:
        if self._allowed is None:
            mask = self._ask(lambda matcher: matcher.compute_bitmask(), is_mask=True)
            self._allowed = _token_set(mask, self.vocabulary.size)
        return self._allowed

    def advance(self, token: int) -> None:
        if not self._ask(lambda matcher: matcher.try_consume_tokens([token]) == 1):
            raise InputError(f"the constraint does not allow token {token} here")
        self._taken = token, self._taken
        self._allowed = None
        # The rest of a forced run stays forced, and tokenizing it again would be slow.
        self._forced = self._forced[1:] or None if self._forced and self._forced[0] == token else None
        piece = self.vocabulary.pieces[token]
        self._read(piece[len(self.unwritten) :])
        self.unwritten = self.unwritten[len(piece) :]

    def copy(self) -> Self:
        clone = object.__new__(type(self))
        clone.__dict__.update(self.__dict__, _matcher=self._matcher.deep_copy())
        return clone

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
        if not (self.forces and self.vocabulary.spells_bytewise):
            return ()
        text = self._ask(lambda matcher: b"" if matcher.is_stopped() else matcher.compute_ff_bytes())
        return (self.vocabulary.tokenize(text) or ()) if text.strip() else ()

    def permits(self, token: int, setup: Setup) -> bool:
        return self.permits_all([token])

    def permits_all(self, tokens: Sequence[int]) -> bool:
        return self._in_range(tokens) and self._passes(list(tokens))

    def completed_by(self, tokens: Sequence[int], setup: Setup) -> bool:
        return self._in_range(tokens) and self._passes([*tokens, self.vocabulary.size]) if tokens else self.complete

    def finish(self) -> Sequence[int] | None:
        return [] if self.complete else self.shortest_completion(self.setup, 0, ())

    def shortest_completion(self, setup: Setup, room: int, hint: Sequence[int]) -> list[int] | None:
        return _TextSearch(self).run(self, room, hint)

    def tokenize_completion(self, rest: bytes, room: int) -> list[int] | None:
        """The tokens that spell a planned completion, if they do complete the value."""
        tokens = self.vocabulary.tokenize_within(self.unwritten + rest, room)
        return tokens if tokens is not None and self.completed_by(tokens, self.setup) else None

    def _read(self, piece: bytes) -> None:
        """For subclasses that follow the text."""

    def _in_range(self, tokens: Sequence[int]) -> bool:
        return not tokens or (min(tokens) >= 0 and max(tokens) < self.vocabulary.size)

    def _passes(self, tokens: list[int]) -> bool:
        return self._ask(lambda matcher: matcher.validate_tokens(tokens) == len(tokens))

    def _ask(self, question: Callable[["LLMatcher"], Answer], is_mask: bool = False) -> Answer:
        """Ask this state's lexer. If that is retired, ask the one that took its place, and at last a new one."""
        answer: Answer = self._lexer.ask(question, self._matcher, is_mask)
        if not self._lexer.is_retired:
            return answer

        def replay_and_ask(matcher: "LLMatcher") -> Answer:
            for token in self._history():  # One call for all would hold the GIL throughout.
                matcher.consume_token(token)
            return question(matcher)

        def move_to(lexer: _Lexer) -> Any:
            self._lexer, self._matcher = lexer, lexer.start.deep_copy()
            return lexer.ask(replay_and_ask, self._matcher, is_mask)

        shared = _lexers(self.vocabulary)(*self._key)
        answer = move_to(shared.current)
        if not self._lexer.is_retired:
            return answer
        answer = move_to(shared.compile())
        if (fault := self._lexer.fault) is None:
            shared.current = self._lexer
            return answer
        if self._spare is None or self._spare == self._key[0]:
            raise OutOfWorkError(f"the constraint exceeds the limits on work for one token: {_brief(fault)}")
        self._key = self._spare, *self._key[1:]
        return self._ask(question, is_mask)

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


class _TextSearch(Search):
    """Moves by single characters, closers first, and by the grammar's own words."""

    walk_states = 150
    long_walk_states = 3_000
    sweep_states = 200
    hint_tries = 200
    scans = 0

    def __init__(self, state: TextState) -> None:
        super().__init__(state.setup)
        self._vocabulary = vocabulary = state.vocabulary
        self._wide_cost = 0
        self._has_begun = state._taken is not None
        probes = (vocabulary.ids.get(bytes([byte])) for byte in dict.fromkeys(_PROBES))
        self._probes = [token for token in probes if token is not None]
        self._words = [tokens for word in state.words if (tokens := vocabulary.tokenize_shortest(word))]

    def run(self, state: ConstraintState, room: int, hint: Sequence[int]) -> list[int] | None:
        # Near the limit, most tokens leave the old completion valid but too long, and a search for each would stall.
        if len(hint) > room and state.completed_by(hint, self.setup):
            return self._tail_of(hint[len(hint) - room :], state) or self.shorten(state, list(hint))
        self._wide_cost = _WIDE_MASK_COST if hint else 0  # Only a running request has a hint.
        if (found := super().run(state, room, hint)) is not None:
            return found
        # In an ambiguous grammar each step costs more than the last, so a long walk is the last resort, and midway
        # it goes no further than the room could hold.
        self._work = min(self.long_walk_states, _STEPS_A_TOKEN * room) if self._has_begun else self.long_walk_states
        found = self._walk(state, hint) if self._work > self.walk_states else None
        return found and self.shorten(state, found)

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

    def shorten(self, state: ConstraintState, tokens: list[int]) -> list[int]:
        # The walk takes detours. Checking a cut is cheap, but each check reads the whole completion.
        for size in (16, 4, 2, 1) if len(tokens) <= _MAX_TRIMMED else ():
            for start in reversed(range(len(tokens) - size + 1)):
                cut = tokens[:start] + tokens[start + size :]
                if len(cut) < len(tokens) and state.completed_by(cut, self.setup):
                    tokens = cut
        shorter = self._vocabulary.tokenize_shortest(self._vocabulary.join(tokens))
        return shorter if shorter is not None and state.completed_by(shorter, self.setup) else tokens

    def identity(self, state: ConstraintState, allowed: TokenSet) -> Hashable:
        return mask_key(allowed)

    def _take(self, state: ConstraintState, move: Move) -> tuple[ConstraintState, TokenSet]:
        after, allowed = super()._take(state, move)
        assert isinstance(after, TextState)
        self._work -= self._wide_cost * is_wide(allowed) + after.screened
        return after, allowed


def _limits() -> "LLParserLimits":
    from llguidance import LLParserLimits

    return LLParserLimits(
        max_items_in_row=20_000, step_max_items=500_000, initial_lexer_fuel=_REPLAY_FUEL, step_lexer_fuel=_MASK_FUEL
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

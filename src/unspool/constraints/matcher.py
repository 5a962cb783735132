"""Text constraints whose masks come from llguidance."""

import copy
import json
import re
import string
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from unspool.constraints.protocol import Constraint, ConstraintState, SearchingState, Setup
from unspool.constraints.search import FEW_TOKENS, Move, Search
from unspool.constraints.token_set import TokenSet
from unspool.constraints.vocabulary import Vocabulary, vocabulary_for
from unspool.errors import InputError, UnspoolError

if TYPE_CHECKING:
    from llguidance import LLMatcher

MAX_SHORTEST_BYTES = 20_000
"""The longest that a constraint's shortest output may be."""

_CLOSERS = b"}])"
_PROBES = ('"}])>0aA' + string.punctuation + "\n 1xfz9FZ\t").encode()


class TextConstraint(Constraint):
    """A language given as a Lark grammar, and compiled once for each tokenizer."""

    textual = True
    _lark: str
    _words: Sequence[bytes] = ()
    """Pieces of text that may help a search to the end."""

    def start(self, setup: Setup) -> ConstraintState:
        return TextState(self._lark, setup, self._words)

    def parse_with(self, setup: Setup, tokens: Sequence[int]) -> Any:
        vocabulary = vocabulary_for(setup)
        tokens = [int(token) for token in tokens]
        text = vocabulary.join(token for token in tokens if 0 <= token < vocabulary.size)
        if not TextState(self._lark, setup).completed_by(tokens, setup):
            raise UnspoolError(f"the output does not match its {type(self).__name__}: {text[:200]!r}")
        return self._value(text.removeprefix(first_space(setup, vocabulary)).decode())

    @abstractmethod
    def _value(self, text: str) -> Any: ...


def first_space(setup: Setup, vocabulary: Vocabulary) -> bytes:
    """The word marker that opens a SentencePiece text, and that its decoder drops."""
    return b" " if setup.starts_text and vocabulary.drops_first_space else b""


def check_lark(lark: str, what: str) -> None:
    """Refuse a faulty grammar before any tokenizer is at hand."""
    from llguidance import LLMatcher

    if error := LLMatcher.validate_grammar(_package(lark, b"")):
        raise InputError(f"{what} cannot be compiled: {_brief(error)}")


class TextState(SearchingState):
    loose = True  # A tokenizer may lack a byte that the grammar needs later.

    def __init__(self, lark: str, setup: Setup, words: Sequence[bytes] = ()) -> None:
        self.setup = setup
        self.vocabulary = vocabulary = vocabulary_for(setup)
        self.words = words
        self.unwritten = first_space(setup, vocabulary)
        """What must come before the text proper."""
        self._key = lark, self.unwritten
        # Copies share their lexer, so one request's work speeds up the next; so would its failure, hence the check.
        self._matcher = self._fresh()
        if not self._matcher.validate_tokens([vocabulary.size]) and self._matcher.is_error():
            vocabulary.matchers.drop(self._key)
            self._matcher = self._fresh()
        self._allowed: TokenSet | None = None

    def allowed(self) -> TokenSet:
        if self._allowed is None:
            size = self.vocabulary.size
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: -(-size // 32)]
            if size % 32:
                bits = bits.copy()
                bits[-1] &= (1 << size % 32) - 1
            if self._matcher.is_error() and "NoExtensionBias" not in self._matcher.get_error():
                raise self._failure()
            self._allowed = TokenSet(bits, size)
        return self._allowed

    def advance(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise self._failure()
        self._allowed = None
        piece = self.vocabulary.pieces[token][len(self.unwritten) :]
        self.unwritten = b""
        self._read(piece)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    @property
    def complete(self) -> bool:
        return self._matcher.is_accepting()

    def forced(self) -> Sequence[int]:
        tokens = [] if self._matcher.is_stopped() else self._matcher.compute_ff_tokens()
        return tokens if self._in_range(tokens) else ()

    def permits(self, token: int, setup: Setup) -> bool:
        return self.permits_all([token])

    def permits_all(self, tokens: Sequence[int]) -> bool:
        return self._in_range(tokens) and self._matcher.validate_tokens(list(tokens)) == len(tokens)

    def completed_by(self, tokens: Sequence[int], setup: Setup) -> bool:
        if not tokens:
            return self.complete
        return self._in_range(tokens) and self._matcher.validate_tokens([*tokens, self.vocabulary.size]) > len(tokens)

    def finish(self) -> Sequence[int] | None:
        return self.ending(0, ())

    def ending(self, room: int, hint: Sequence[int]) -> list[int] | None:
        return _TextSearch(self).run(self, room, hint)

    def spelt(self, rest: bytes, room: int) -> list[int] | None:
        """The tokens of a planned ending, if it passes the check."""
        tokens = self.vocabulary.spell_within(self.unwritten + rest, room)
        return tokens if tokens is not None and self.completed_by(tokens, self.setup) else None

    def _read(self, piece: bytes) -> None:
        """For subclasses that follow the text."""

    def _in_range(self, tokens: Sequence[int]) -> bool:
        return not tokens or (min(tokens) >= 0 and max(tokens) < self.vocabulary.size)

    def _fresh(self) -> "LLMatcher":
        return self.vocabulary.matchers.get(self._key, self._compile).deep_copy()

    def _compile(self) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        grammar = _package(*self._key, forcing=self.vocabulary.spells_bytewise)
        matcher = LLMatcher(self.vocabulary.compiled, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise InputError(f"the constraint cannot be compiled: {_brief(matcher.get_error())}")
        return matcher

    def _failure(self) -> InputError:
        self.vocabulary.matchers.drop(self._key)
        return InputError(f"the constraint cannot go on: {_brief(self._matcher.get_error())}")


class _TextSearch(Search):
    """Moves by single characters, closers first, and by the grammar's own words."""

    walk_states = 3_000
    sweep_states = 200

    def __init__(self, state: TextState) -> None:
        super().__init__(state.setup)
        self._vocabulary = vocabulary = state.vocabulary
        probes = (vocabulary.ids.get(bytes([byte])) for byte in dict.fromkeys(_PROBES))
        self._probes = [token for token in probes if token is not None]
        self._words = [tokens for word in state.words if (tokens := vocabulary.spell_shortest(word))]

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
        shorter = self._vocabulary.spell_shortest(self._vocabulary.join(tokens))
        return shorter if shorter is not None and state.completed_by(shorter, self.setup) else tokens

    def identity(self, state: ConstraintState, allowed: TokenSet) -> Hashable:
        return self._look(allowed)

    def _last_token(self, state: ConstraintState, allowed: TokenSet) -> None:
        return None


def _package(lark: str, first: bytes, forcing: bool = True) -> str:
    if not forcing:
        lark += '\n%llguidance {"no_forcing": true}\n'
    grammars: list[dict[str, str]] = [{"name": "text", "lark_grammar": lark}]
    if first:
        grammars.insert(0, {"lark_grammar": 'start: " " @text'})
    return json.dumps({"grammars": grammars})


def _brief(error: str) -> str:
    return re.sub(r"\s+", " ", error.partition("<state>")[0]).strip()[:400]

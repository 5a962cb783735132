"""Check a constraint against the protocol by walking through it at random."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from unspool.constraints.guide import Guide
from unspool.constraints.protocol import Constraint, ConstraintState, Setup, can_end_with
from unspool.constraints.token_set import TokenSet
from unspool.errors import InputError
from unspool.text.tokenizer import load_tokenizer

_DRAWS = 8


def check_constraint(
    constraint: Constraint,
    *,
    vocab_size: int | None = None,
    tokenizer: Any = None,
    eos_tokens: Iterable[int] | None = None,
    prompt: Sequence[int] = (),
    max_tokens: int | None = None,
    walks: int = 20,
    seed: int = 0,
) -> None:
    """Raise an AssertionError that names the first dead end or contradiction found, and the tokens that lead to it.

    `vocab_size` and `eos_tokens` default to the tokenizer's, and `max_tokens` to the constraint's own or else 64.
    """
    if not isinstance(constraint, Constraint):
        raise InputError(f"check_constraint needs a Constraint, not a {type(constraint).__name__}")
    loaded = None if tokenizer is None else load_tokenizer(tokenizer)
    if (size := vocab_size or (loaded.vocab_size if loaded else None)) is None:
        raise InputError("check_constraint needs vocab_size or a tokenizer")
    if eos_tokens is None:
        eos_tokens = () if loaded is None or loaded.eos_token is None else (loaded.eos_token,)
    ends = tuple(eos_tokens)
    budget = max_tokens or constraint.default_max_tokens(Setup(tuple(prompt), loaded, ends, 1 << 20, size)) or 64
    setup = Setup(tuple(prompt), loaded, ends, budget, size)
    random = np.random.default_rng(seed)
    first = _view(constraint.start(setup), setup)
    for _ in range(walks):
        walk = _Walk(constraint, setup, random)
        try:
            walk.run(first)
        except Exception as error:
            fault = "is faulty" if isinstance(error, AssertionError) else f"raised {type(error).__name__}"
            raise AssertionError(f"{type(constraint).__name__} {fault} after tokens {walk.tokens}: {error}") from error


class _Walk:
    def __init__(self, constraint: Constraint, setup: Setup, random: np.random.Generator) -> None:
        self._constraint, self._setup, self._random = constraint, setup, random
        self.tokens: list[int] = []

    def run(self, first: tuple[bytes, bool]) -> None:
        state = self._constraint.start(self._setup)
        if _view(state, self._setup) != first:
            raise AssertionError("start() gives another state than it did at first; a constraint must not change")
        self._inspect(state)
        guide = Guide(self._constraint, self._setup)
        finished: list[Any] = []
        while (token := self._next(guide)) is not None:
            before = _view(state, self._setup)
            clone = state.copy()
            clone.advance(token)
            if _view(state, self._setup) != before:
                raise AssertionError(f"advancing a copy by {token} changed the original; copy() shares something")
            state.advance(token)
            self.tokens.append(token)
            if not _view(state, self._setup) == _view(clone, self._setup) == _view(guide.state, self._setup):
                raise AssertionError(
                    "a state and its copy differ after the same tokens; copy() shares or loses something"
                )
            self._inspect(state)
            if (parts := state.partial()) is not None:
                if not _starts_with(parts, finished):
                    raise AssertionError("partial() changed a part that it had given as finished")
                finished = list(parts)
        if not state.complete:
            raise AssertionError(f"the value is not complete within {self._setup.budget} tokens")
        value = self._constraint.parse_with(self._setup, self.tokens)
        if finished and not _starts_with(value, finished):
            raise AssertionError("partial() is not the start of the parsed value")

    def _next(self, guide: Guide) -> int | None:
        """Move the guide on, as the engine would under a model that finds all tokens equally likely."""
        ended = bool(self.tokens) and self.tokens[-1] in self._setup.eos_tokens
        if ended or len(self.tokens) >= self._setup.budget or (guide.complete and self._random.random() < 0.1):
            return None
        draws, ids = [int(token) for token in guide.forced()[:1]], guide.allowed().ids
        if not draws and len(ids):
            for _ in range(_DRAWS):
                pool = ids[[0, -1]] if self._random.random() < 0.3 else ids  # Faults gather at the ends of ranges.
                draws.append(int(self._random.choice(pool)))
        for token in draws:
            if not guide.state.loose and token not in guide.state.withheld():
                self._probe(guide.state, token)
            if guide.try_advance(token):
                return token
        if (held := guide.fallback()) is not None and not guide.try_advance(held):
            raise AssertionError("a completion that was checked has stopped being legal")
        return held

    def _probe(self, state: ConstraintState, token: int) -> None:
        """The guide would steer around a dead end, and so hide it."""
        after = state.copy()
        self.tokens.append(token)
        after.advance(token)
        self._inspect(after)
        self.tokens.pop()

    def _inspect(self, state: ConstraintState) -> None:
        setup = self._setup
        allowed = TokenSet.of(state.allowed(), setup.vocab_size).excluding(setup.eos_tokens)
        forced = [int(token) for token in state.forced()]
        if not (state.complete or len(allowed) or forced):
            raise AssertionError("dead end: the value is not complete, and no token other than an end token is allowed")
        ahead = state.copy()
        for token in forced:
            if token not in setup.eos_tokens and not ahead.permits(token, setup):
                raise AssertionError(f"forced() gives {forced}, but {token} is not allowed there")
            ahead.advance(token)
        if forced and not state.loose and (state.complete or len(allowed.excluding(forced[:1]))):
            raise AssertionError(f"forced() gives {forced}, although something else is allowed too")
        if not state.complete and (completion := state.finish()) is not None:
            completion = [int(token) for token in completion]
            if not can_end_with(state, completion, setup):
                raise AssertionError(f"finish() gives {completion}, which is not legal or does not complete the value")


def _view(state: ConstraintState, setup: Setup) -> tuple[bytes, bool]:
    return TokenSet.of(state.allowed(), setup.vocab_size).bits.tobytes(), bool(state.complete)


def _starts_with(parts: Any, earlier: list[Any]) -> bool:
    return len(parts) >= len(earlier) and all(np.all(old == new) for old, new in zip(earlier, parts, strict=False))

"""Looks for a short completion of any state, through its masks alone. It may find none, but never a wrong one."""

from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from itertools import count
from typing import Any, TypeAlias

import numpy as np

from unspool.constraints.protocol import ConstraintState, Setup
from unspool.constraints.token_set import TokenSet

Move: TypeAlias = Sequence[int]

FEW_TOKENS = 24
"""Every token of a mask this small is tried."""
_HINT_TAILS = 24


class Search:
    """One attempt. Its work is counted in states, not seconds, so the same request always gives the same result."""

    walk_states = 20_000
    sweep_states = 2_000
    hint_tries = 2
    """For how many moves the earlier completion is worth trying again."""
    scans = 2
    """How often a walk that is stuck may try every token of a mask."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._work = 0

    def run(self, state: ConstraintState, room: int, hint: Sequence[int]) -> list[int] | None:
        """A completion of at most `room` tokens, else the shortest found."""
        best = self._tail_of(hint[max(0, len(hint) - room) :], state)
        for attempt, work in (self._walk, self.walk_states), (self._sweep, self.sweep_states):
            if best is not None and len(best) <= room:
                break
            self._work = work
            if (found := attempt(state, hint)) is not None:
                found = self.shorten(state, found)
                best = found if best is None or len(found) < len(best) else best
        return best

    def moves(self, state: ConstraintState, allowed: TokenSet) -> Iterator[Move]:
        """Legal runs of tokens worth trying, the most promising first."""
        ids = allowed.ids
        if len(ids) > FEW_TOKENS:
            # Markers and closers tend to stand at the ends of a range.
            gaps = np.flatnonzero(np.diff(ids) > 1)[-FEW_TOKENS:]
            spread = np.linspace(0, len(ids) - 1, 8).astype(np.int64)
            ids = ids[np.unique(np.concatenate([gaps, gaps + 1, spread, [1, 2, len(ids) - 2]]))]
        return ([token] for token in ids.tolist())

    def closes(self, move: Move, allowed: TokenSet) -> bool:
        """Whether this move is known to lead towards the end, although it may lead to a mask seen before."""
        return False

    def shorten(self, state: ConstraintState, tokens: list[int]) -> list[int]:
        """The same completion in as few tokens as can be found."""
        return tokens

    def identity(self, state: ConstraintState, allowed: TokenSet) -> Hashable:
        """What tells states apart, as far as it can be seen from outside."""
        return mask_key(allowed), tuple(_plain(value) for value in getattr(state, "__dict__", {}).values())

    def _walk(self, state: ConstraintState, hint: Sequence[int]) -> list[int] | None:
        """Greedy search, always towards the mask that has been seen least."""
        path: list[int] = []
        allowed = self._allowed(state)
        seen = Counter([mask_key(allowed)])
        scans = self.scans
        for step in count():
            if self._work <= 0:
                break
            hint = hint if step < self.hint_tries else ()
            moves = list(self.moves(state, allowed))
            for move in moves:
                for tail in (hint, hint[1:]) if hint else ((),):
                    if state.completed_by([*move, *tail], self.setup):
                        return [*path, *move, *tail]
            best = None
            for move in moves:
                after, mask = self._take(state, move)
                if after.complete:
                    return [*path, *move]
                visits = 0 if self.closes(move, allowed) else seen[mask_key(mask)]
                if len(mask) and (best is None or visits < best[0]):
                    best = visits, move, after, mask
                    if visits == 0:
                        break
            if best is None:
                return None
            # Every move leads to a known mask, so the way on may be a token that is not among the moves.
            if best[0] and len(allowed) > len(moves) and scans:
                scans -= 1
                if (last := self._last_token(state, allowed)) is not None:
                    return path + last
            visits, move, state, allowed = best
            path += move
            # While a token keeps leading to known masks, repeat it, and compare all moves only now and then.
            while visits and len(move) == 1 and move[0] in allowed and seen[key := mask_key(allowed)] % 16:
                seen[key] += 1
                state, allowed = self._take(state, move)
                path += move
                if state.complete:
                    return path
            seen[mask_key(allowed)] += 1
            if (rest := self._tail_of(hint, state)) is not None:
                return path + rest
        return None

    def _sweep(self, state: ConstraintState, hint: Sequence[int]) -> list[int] | None:
        """Breadth first, which finds the fewest moves where the machine is small."""
        allowed = self._allowed(state)
        queue = deque([(state, allowed, list[int]())])
        seen = Counter([self.identity(state, allowed)])
        while queue and self._work > 0:
            here, mask, path = queue.popleft()
            siblings = set()
            for move in self.moves(here, mask):
                after, after_mask = self._take(here, move)
                if after.complete:
                    return [*path, *move]
                # States with the same identity may still differ inside, so each identity is followed a few times.
                if (name := self.identity(after, after_mask)) not in siblings and seen[name] < 3:
                    siblings.add(name)
                    seen[name] += 1
                    queue.append((after, after_mask, [*path, *move]))
        return None

    def _last_token(self, state: ConstraintState, allowed: TokenSet) -> list[int] | None:
        """One token that ends the value, hidden among many that do not."""
        for token in allowed.ids.tolist():
            after = state.copy()
            after.advance(token)
            if after.complete:
                return [token]
        return None

    def _tail_of(self, hint: Sequence[int], state: ConstraintState) -> list[int] | None:
        for start in range(min(len(hint), _HINT_TAILS)):
            if state.completed_by(hint[start:], self.setup):
                return list(hint[start:])
        return None

    def _take(self, state: ConstraintState, move: Move) -> tuple[ConstraintState, TokenSet]:
        self._work -= 1
        state = state.copy()
        for token in move:
            state.advance(token)
        return state, self._allowed(state)

    def _allowed(self, state: ConstraintState) -> TokenSet:
        return TokenSet.of(state.allowed(), self.setup.vocab_size).excluding(self.setup.eos_tokens)


def mask_key(allowed: TokenSet) -> int:
    return hash(allowed.bits.tobytes())


def _plain(value: Any) -> Hashable:
    if isinstance(value, list | tuple | set | frozenset) and len(value) <= 64:
        return tuple(_plain(item) for item in value)
    return value if isinstance(value, int | float | str | bytes) else None

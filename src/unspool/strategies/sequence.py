"""One run of tokens on its way through the model: the tokens, the back end's state, and the rows of logits wanted.

Row j is the logits that predict token j of the output, so it needs the first `len(prompt) + j` tokens computed.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unspool.backends.adapters.arrays import to_float32
from unspool.backends.protocol import Array, Backend, Feed, RowOps
from unspool.errors import InputError, UnspoolError
from unspool.strategies.plan import Branch, shallow_copy

_MOST_ROWS = 64
"""Rows in one feed; a long continuation is scored chunk by chunk."""


def not_finite(step: int) -> UnspoolError:
    advice = 'if a value overflowed float16, as a key in the cache can, load the model with precision="exact"'
    return UnspoolError(f"the logits hold NaN or infinity at step {step}; {advice}")


@dataclass
class Row:
    """The model's own logits for one step."""

    logits: Array
    step: int
    ops: RowOps
    trace: dict[str, Any] | None

    @cached_property
    def log_normaliser(self) -> float:
        value = self.ops.log_normaliser(self.logits)
        if not math.isfinite(value):
            raise not_finite(self.step)
        return value

    def logit(self, token: int) -> np.float32:
        return np.float32(self.ops.take(self.logits, np.array([token]))[0])

    def logprob(self, token: int) -> float:
        return float(self.logit(token) - np.float32(self.log_normaliser))


class Sequence:
    def __init__(self, backend: Backend, branch: Branch, window: int | None = None) -> None:
        self.backend = backend
        self.branch = branch
        self.window = window
        self.tokens = list(branch.prompt)
        self.base = len(branch.prompt)
        """Where the output starts in `tokens`."""
        self.drafts = 0
        """How many trailing tokens are only a guess."""
        self.draft_branches: list[Sequence] = []
        """The other branches of a draft tree: forks that try their drafts in the same step.

        This sequence becomes the one whose first token is right."""
        self.state: Any = None
        self.rows: dict[int, Row] = {}
        self.next_row = self.end_row = 0
        """The rows that are wanted and have not come."""
        self.vocab: NDArray[np.int32] | None = None
        self.snapshots: frozenset[int] = frozenset()
        """Where a feed must end, so that the prefix cache can keep the state."""
        self._offset = 0
        self._window_row = 0

    @property
    def pending(self) -> bool:
        return self.next_row < self.end_row

    @property
    def computed(self) -> int:
        """How many of the tokens the state holds, or has left behind a window."""
        return int(self._offset + self.state.length)

    @property
    def reusable_length(self) -> int:
        """The most tokens that a state may already hold, if the next wanted row is still to come from it."""
        return self.base + self.next_row - 1

    @property
    def cacheable(self) -> bool:
        resumes = self.branch.cuts == "anywhere" or (self.branch.cuts != "fixed" and self.backend.resumes_prompts)
        return self.window is None and resumes and self.branch.context_key is not None

    @property
    def shareable_length(self) -> int:
        """How many of the tokens have the same state in another request. Steered ones do not."""
        return self.base - 1 if self.branch.steer else len(self.tokens)

    def want(self, first: int, end: int) -> None:
        self.next_row = max(self.next_row, first)
        self.end_row = max(self.end_row, end)

    def append(self, token: int) -> bool:
        """Add a token of the output; return whether it was drafted."""
        for other in self.draft_branches:
            if other.tokens[-other.drafts] == token and not other.pending and not self.pending:
                self._become(other)
        self._release_draft_branches()
        if self.drafts and self.tokens[-self.drafts] == token:
            self.drafts -= 1
            return True
        self.drop_drafts()
        self.tokens.append(token)
        return False

    def draft(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self.drafts += len(tokens)

    def add_draft_branch(self, tokens: list[int]) -> None:
        other = self.fork()
        other.drop_drafts()
        other.draft(tokens)
        other.snapshots = frozenset()
        other.end_row = len(other.tokens) - self.base + 1
        other.next_row = other.end_row - len(tokens)
        other.state = self.backend.fork(self.state, self.state.length)
        self.draft_branches.append(other)

    def drop_drafts(self) -> None:
        self._release_draft_branches()
        if not self.drafts:
            return
        del self.tokens[-self.drafts :]
        self.drafts = 0
        valid_rows = len(self.tokens) - self.base + 1
        self.next_row, self.end_row = min(self.next_row, valid_rows), min(self.end_row, valid_rows)
        self.rows = {number: row for number, row in self.rows.items() if number < valid_rows}
        if self.state is not None and self.state.length > len(self.tokens):
            self._rewind(len(self.tokens))

    def rewind_to_row(self, row: int) -> None:
        """Want only this row, even if it has come before."""
        self.next_row, self.end_row = row, row + 1
        if self.state.length > self.reusable_length:
            self._rewind(self.reusable_length)

    def feed(self, budget: int, stop: int | None = None) -> Feed:
        """The next run of tokens, at most `budget` long and not past `stop`, where the back end allows a cut."""
        goal = self.base + self.end_row - 1
        first_cut = self.base
        if self.window is not None:
            first_cut = goal = self.base + self.next_row
            self._slide(max(0, goal - self.window))
        start = self.computed
        end = min(goal, start + budget, self.reusable_length + _MOST_ROWS, stop or goal)
        end = min([end, *(position for position in self.snapshots if position > start)])
        end = max(end, self.branch.images_end) if self.branch.pictures is None else self.branch.pictures.cut(end)
        if self.branch.cuts != "anywhere" and start < first_cut:
            end = first_cut
        elif self.branch.cuts == "fixed":
            end = start + 1
        rows = max(0, end - self.reusable_length)
        tentative = min(end - start, max(0, end - len(self.tokens) + self.drafts))
        vocab = self.vocab if rows == 1 and stop is None else None
        prompt_end = self.base if self.branch.cuts == "anywhere" else first_cut
        feed = Feed(
            self.state, self.tokens[start:end], rows, vocab, tentative, prompt_end - self._offset, self.branch.settings
        )
        if rows:
            feed.layers = self.branch.layers
        if self.branch.steer and end >= self.base:
            feed.steer, feed.steered = self.branch.steer, end - max(start, self.base - 1)
        return feed

    def receive(self, feed: Feed, logits: Array) -> None:
        width = self.backend.vocab_size if feed.vocab is None else len(feed.vocab)
        if isinstance(logits, np.ndarray) or not hasattr(logits, "shape"):
            logits = np.ascontiguousarray(logits, dtype=np.float32)
        if tuple(logits.shape) != (feed.rows, width):
            raise InputError(f"the model gave logits of shape {tuple(logits.shape)}; expected {(feed.rows, width)}")
        if feed.vocab is not None:
            columns, logits = logits, np.full((1, self.backend.vocab_size), -np.inf, dtype=np.float32)
            logits[0, feed.vocab] = columns[0]
        for number in range(feed.rows):
            trace = feed.trace[number] if feed.trace else None
            if feed.layers:
                states = {layer: to_float32(feed.hidden_states[layer][number - feed.rows]) for layer in feed.layers}
                trace = {**(trace or {}), "hidden_states": states}
            self.rows[self.next_row] = Row(logits[number], self.next_row, self.backend.row_ops, trace)
            self.next_row += 1

    def meeting_point(self, leader: "Sequence") -> int:
        """How far a sibling's state can stand in for this one's. If both wait for the same row, they share that too."""
        if self.window is not None:
            return 0
        limit = min(self.reusable_length + (self.next_row == leader.next_row), len(leader.tokens))
        point = min(self.base, limit)
        while point < limit and self.tokens[point] == leader.tokens[point]:
            point += 1
        return point

    def follow(self, leader: "Sequence", length: int) -> None:
        """Start from a fork of a sibling's state."""
        length = min(length, self.reusable_length)
        whole_prompt_needed = self.branch.cuts != "anywhere" and length < self.base
        self.state = self.backend.fork(leader.state, 0 if whole_prompt_needed else length)

    def fork(self) -> "Sequence":
        """A copy that has no state yet: the caller hands it one, or the scheduler does."""
        clone = shallow_copy(self)
        clone.tokens, clone.rows, clone.state = self.tokens.copy(), self.rows.copy(), None
        clone.draft_branches = []
        return clone

    def release(self) -> None:
        self._release_draft_branches()
        state, self.state = self.state, None
        if state is not None:
            self.backend.close(state)

    def _become(self, other: "Sequence") -> None:
        sure_rows = len(self.tokens) - self.drafts - self.base + 1
        self.rows = {number: row for number, row in self.rows.items() if number < sure_rows} | other.rows
        self.tokens, self.drafts = other.tokens, other.drafts
        self.next_row = self.end_row = other.end_row
        self.state, other.state = other.state, self.state

    def _release_draft_branches(self) -> None:
        while self.draft_branches:
            self.draft_branches.pop().release()

    def _slide(self, offset: int) -> None:
        # Until the window moves, a carried state equals a fresh one only where cuts cannot change the bits.
        carries = self.backend.same_bits and self.branch.cuts == "anywhere"
        is_stale = offset != self._offset or (self._window_row != self.next_row and not carries)
        if is_stale and self.state.length:
            self._rewind(0)
        self._offset, self._window_row = offset, self.next_row

    def _rewind(self, length: int) -> None:
        shorter = self.backend.fork(self.state, length)
        self.release()
        self.state = shorter

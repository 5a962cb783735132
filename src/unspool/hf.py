"""Any constraint inside transformers' own `generate()`."""

import hashlib
import operator
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from unspool.constraints.guide import Guide
from unspool.constraints.protocol import Constraint, Lookahead, Setup
from unspool.constraints.token_set import TokenSet
from unspool.errors import BudgetError, InputError, require, whole_number
from unspool.text.tokenizer import Tokenizer, load_tokenizer

__all__ = ["LogitsProcessor"]

_UNLIMITED = 1 << 20
_STEPS_KEPT = 32
"""Assisted generation goes back over its drafts."""


@cached(LRUCache(4), key=lambda given: (id(given), operator.length_hint(given)), lock=threading.Lock())
def _loaded(given: Any) -> tuple[Any, Tokenizer]:
    """Reading a vocabulary takes a moment, and processors are often made anew for each call.

    The entry holds the given tokenizer too, so that its id cannot be reused.
    """
    return given, load_tokenizer(given)


class _RowState(NamedTuple):
    guide: Guide
    ended: bool = False
    fault: str | None = None

    @property
    def is_over(self) -> bool:
        return self.ended or self.fault is not None


class LogitsProcessor:
    """Pass it in `generate(logits_processor=[...])`, after any others.

    `prompt_length` is the width of the padded `input_ids`, or 1 for an encoder-decoder model. Give the same
    `max_new_tokens` as to `generate()`, and every output is complete within it. A token that could overrun the limit
    must be tried before it is offered, and only the best `candidates` such tokens of each step are.
    `parse` raises for a value that the limit has changed, unless `closed_as_length` is False.
    """

    def __init__(
        self,
        constraint: Constraint,
        *,
        prompt_length: int,
        eos_token_id: int | Iterable[int],
        pad_token_id: int | None = None,
        tokenizer: Any = None,
        max_new_tokens: int | None = None,
        candidates: int = 64,
        closed_as_length: bool = True,
    ) -> None:
        if not isinstance(constraint, Constraint):
            raise InputError(f"LogitsProcessor needs a Constraint, not a {type(constraint).__name__}")
        self._constraint = constraint
        self._prompt_length = whole_number("prompt_length", prompt_length)
        ends = eos_token_id.tolist() if hasattr(eos_token_id, "tolist") else eos_token_id
        ends = ends if isinstance(ends, Iterable) else [ends]
        self._ends = tuple(whole_number("eos_token_id", end) for end in ends)
        if not self._ends:
            raise InputError("eos_token_id needs at least one id")
        self._pad = None if pad_token_id is None else whole_number("pad_token_id", pad_token_id)
        self._limit = None if max_new_tokens is None else whole_number("max_new_tokens", max_new_tokens, 1)
        self._candidates = whole_number("candidates", candidates, 1)
        self._closed_as_length = closed_as_length
        self._closed_after: set[bytes] = set()
        """Digests of the rows after which the limit kept the model from its choice. `parse` sees no scores."""
        self._tokenizer = None
        if tokenizer is not None:
            _, self._tokenizer = _loaded(tokenizer)
        elif constraint.textual:
            raise InputError(f"{type(constraint).__name__} needs the model's tokenizer: pass tokenizer=")
        self._size = 0
        self._text_tokens: TokenSet | None = None
        self._rows: dict[int, dict[bytes, _RowState]] = {}
        """By length, then by the ids themselves, since beam search reorders its rows."""

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        torch = require("torch", "torch", "unspool.hf.LogitsProcessor")
        ids = input_ids.detach().cpu().numpy().astype(np.int64)
        if (length := ids.shape[1]) < self._prompt_length:
            raise InputError(
                f"prompt_length is {self._prompt_length}, but input_ids has only {length} tokens a row; "
                "for an encoder-decoder model it is the decoder's prompt that counts, usually 1"
            )
        if scores.shape[-1] != self._size:
            self._meet_vocabulary(scores.shape[-1])
        rows = self._follow(ids)
        values = scores.detach().float().cpu().numpy()
        keep = np.zeros(values.shape, dtype=np.bool_)
        over = [row.is_over for row in rows]
        for place, row in enumerate(rows):
            if over[place]:
                keep[place, self._ends[0]] = True
            else:
                keep[place] = self._offer(row.guide, values[place], ids[place])
        # generate() discards what a finished row draws, but it must be able to draw something.
        scores = scores.masked_fill(torch.tensor(over, device=scores.device)[:, None], 0)
        return scores.masked_fill(torch.from_numpy(~keep).to(scores.device), -np.inf)

    def parse(self, sequence: Any) -> Any:
        """The constraint's value for one row of what `generate()` returned, its prompt included."""
        if not self._size:
            raise InputError("parse() reads the output of a generate() call that used this processor")
        ids = np.array(sequence.tolist() if hasattr(sequence, "tolist") else sequence, dtype=np.int64)
        row, tokens = self._start(ids), []
        digest, is_closed = hashlib.sha256(ids[: self._prompt_length].tobytes()), False
        for token in ids[self._prompt_length :].tolist():
            if row.is_over:
                break
            is_closed |= digest.digest() in self._closed_after
            digest.update(np.int64(token).tobytes())
            if token not in self._ends or token in row.guide.forced()[:1]:
                tokens.append(token)
            row = self._step(row, token)
        if row.fault is not None or not row.guide.complete:
            raise InputError(row.fault or "the output is not complete; give the processor max_new_tokens too")
        might_go_on = not row.ended and len(row.guide.allowed()) and not row.guide.state.in_free_text
        if self._closed_as_length and (is_closed or might_go_on or row.guide.closed):
            raise InputError(
                "the value was closed early to fit max_new_tokens; raise that, or pass closed_as_length=False"
            )
        return self._constraint.parse_with(row.guide.setup, tokens)

    def _meet_vocabulary(self, size: int) -> None:
        if (highest := max(self._ends)) >= size:
            raise InputError(f"eos_token_id {highest} is outside the model's vocabulary of {size} ids")
        if self._constraint.textual and (tokenizer := self._tokenizer) is not None:
            count = tokenizer.vocab_size or 0
            if not tokenizer.special_ids.issuperset(range(size, count)):
                raise InputError(f"the model's vocabulary of {size} ids is too small for a tokenizer of {count}")
        text = self._constraint.text_tokens()
        self._text_tokens = None if text is None else TokenSet.of(text, size)
        self._size, self._rows = size, {}

    def _follow(self, ids: NDArray[np.int64]) -> list[_RowState]:
        length = ids.shape[1]
        self._rows = {n: rows for n, rows in self._rows.items() if length - _STEPS_KEPT <= n <= length}
        earlier = self._rows.get(length - 1, {})
        self._rows[length] = {}
        rows = [self._row(row) for row in ids]
        sound = {row[: self._prompt_length].tobytes() for row, state in zip(ids, rows, strict=True) if not state.fault}
        for row, state in zip(ids, rows, strict=True):
            # Sampled beams fill spare rows with masked tokens, at a score that cannot win.
            spare = row[:-1].tobytes() in earlier and row[: self._prompt_length].tobytes() in sound
            if state.fault is not None and not spare:
                raise InputError(state.fault)
        return rows

    def _row(self, ids: NDArray[np.int64]) -> _RowState:
        lengths = sorted(self._rows, reverse=True)
        known = next((n for n in lengths if ids[:n].tobytes() in self._rows[n]), None)
        if known is None:
            known, row = self._prompt_length, self._start(ids)
        else:
            row = self._rows[known][ids[:known].tobytes()]
        for token in ids[known:].tolist():
            row = self._step(row, token)
        self._rows[len(ids)][ids.tobytes()] = row
        return row

    def _start(self, ids: NDArray[np.int64]) -> _RowState:
        prompt = ids[: self._prompt_length].tolist()
        while len(prompt) > 1 and prompt[0] == self._pad:
            prompt = prompt[1:]
        # A decoder's prompt holds only control tokens, so the text starts with the output.
        starts_text = self._tokenizer is not None and self._tokenizer.special_ids.issuperset(prompt)
        budget = self._limit or _UNLIMITED
        setup = Setup(
            tuple(prompt), self._tokenizer, self._ends, budget, self._size, starts_text=starts_text, looks_ahead=False
        )
        try:
            return _RowState(Guide(self._constraint, setup, limited=self._limit is not None))
        except BudgetError as error:
            raise BudgetError(str(error).replace("max_tokens", "max_new_tokens")) from None

    def _step(self, row: _RowState, token: int) -> _RowState:
        if row.is_over:
            return row
        guide = row.guide
        forced = token in guide.forced()[:1]
        if token in self._ends and not forced:
            early = f"end token {token} came before the constraint was complete; is prompt_length right?"
            return _RowState(guide, True, None if guide.complete else early)
        guide = guide.copy()
        if (forced or guide.permits(token)) and guide.try_advance(token):
            return _RowState(guide, token in self._ends)
        fault = (
            f"the output so far is not a legal prefix: the constraint does not allow token {token} there; "
            f"is prompt_length={self._prompt_length} the padded prompt's width, and is this the last processor?"
        )
        return _RowState(row.guide, fault=fault)

    def _offer(self, guide: Guide, scores: NDArray[np.float32], ids: NDArray[np.int64]) -> NDArray[np.bool_]:
        """The tokens of one row that are sure to be taken, as transformers cannot draw again."""
        written = len(ids) - self._prompt_length
        open_ids = scores > -np.inf
        keep = np.zeros(self._size, dtype=np.bool_)
        if forced := list(guide.forced()[:1]):
            keep[forced] = open_ids[forced[0]] and guide.copy().try_advance(int(forced[0]))
        else:
            self._check_range(guide)
            too_long: list[int] = []
            if written < (self._limit or _UNLIMITED):
                keep, too_long = self._try_candidates(guide, scores)
            if guide.complete:
                keep[list(self._ends)] = open_ids[list(self._ends)]
            if _outweighs(scores[too_long], scores[keep]):
                self._closed_after.add(hashlib.sha256(ids.tobytes()).digest())
        if not keep.any():
            if (held := guide.fallback()) is None or not open_ids[held]:
                raise InputError(
                    f"every legal token at step {written} was suppressed by another logits processor, "
                    "such as min_new_tokens, bad_words_ids or no_repeat_ngram_size"
                )
            keep[held] = True
        return keep

    def _try_candidates(self, guide: Guide, scores: NDArray[np.float32]) -> tuple[NDArray[np.bool_], list[int]]:
        """A mask of the tokens that the guide will take, and those that it refused for lack of room."""
        best, offered = int(scores.argmax()), guide.allowed().mask & (scores > -np.inf)
        is_overruled = not offered[best] and not (guide.complete and best in self._ends)
        poor = guide.poor_substitutes(best) if is_overruled else None
        if poor is not None and (guide.complete or (offered & ~poor.mask).any()):
            offered &= ~poor.mask
        certain = guide.certain()
        keep = np.zeros_like(offered) if certain is None else certain.mask & offered
        doubtful = np.flatnonzero(offered & ~keep)
        if len(doubtful) > self._candidates:
            doubtful = doubtful[np.argpartition(-scores[doubtful], self._candidates)[: self._candidates]]
        too_long = []
        for token in doubtful.tolist():
            # Nothing can look ahead here. A token that needs it is offered only if it is the model's first choice.
            if token == best or guide.lookahead(token) is not Lookahead.CONFIRM:
                probe = guide.copy()
                keep[token] = probe.try_advance(token)
                if not keep[token] and probe.closed:
                    too_long.append(token)
        return keep, too_long

    def _check_range(self, guide: Guide) -> None:
        """Refuse an end or padding id that is also part of a value. transformers would stop at it, or strip it."""
        if self._constraint.textual:
            return
        allowed = TokenSet.of(guide.state.allowed(), self._size)
        for name, token in [*(("eos_token_id", end) for end in self._ends), ("pad_token_id", self._pad)]:
            is_text = len(allowed) == self._size or (token or 0) in (self._text_tokens or ())
            if token is not None and token in allowed and not is_text:
                raise InputError(f"{name} {token} lies inside the constraint's range of ids; choose one outside it")


def _outweighs(withheld: NDArray[np.float32], offered: NDArray[np.float32]) -> bool:
    """Whether the model prefers the withheld tokens, under greedy decoding or under sampling. Either may be in use."""
    if not len(withheld) or not len(offered):
        return len(withheld) > 0
    return bool(withheld.max() > offered.max() or np.logaddexp.reduce(withheld) > np.logaddexp.reduce(offered))

"""ActionChunk: the constraint under which a policy's tokens always decode to the shape that was asked for."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from unspool.actions import checks
from unspool.actions.checks import Floats
from unspool.actions.codec import Codec
from unspool.actions.decoders import Segment, SegmentDecoder, TiledDecoder
from unspool.actions.outside import OutsideDecoder
from unspool.actions.tiling import NEVER
from unspool.constraints.protocol import Constraint, ConstraintState, Setup
from unspool.constraints.token_set import Allowed, TokenSet
from unspool.errors import BudgetError, InputError, whole_number

_UNLIMITED = NEVER << 16
_NO_MODEL = Setup((), None, (), _UNLIMITED, 0)


class ActionChunk(Constraint):
    """`opening`, then tokens that cover `horizon` frames at `fps` exactly, then `closing`.

    The value is a (horizon, axes) array, with the segments' axes side by side. `dims` counts one segment's axes, and
    `start` holds all of them. Codec id i is the model's `token_offset + i`, or `token_ids[i]`. `segments` is a count
    or a list of `Segment`s. They follow each other, or with `interleave`, each token goes to the first of those that
    have the fewest finished frames. `codec_args` go to an outside codec's `encode` and `decode`.
    """

    def __init__(
        self,
        codec: Any,
        horizon: int,
        *,
        fps: float | None = None,
        dims: int | None = None,
        start: ArrayLike | None = None,
        segments: int | Sequence[Segment] = 1,
        interleave: bool = False,
        token_offset: int | None = None,
        token_ids: Sequence[int] | None = None,
        opening: int | Sequence[int] = (),
        closing: int | Sequence[int] = (),
        codec_args: Mapping[str, Any] | None = None,
    ) -> None:
        self._horizon = horizon = whole_number("horizon", horizon, least=1)
        fps = checks.frame_rate(fps)
        self._opening, self._closing = _markers(opening, "opening"), _markers(closing, "closing")
        self._interleave = interleave
        shared = Segment(codec, dims=dims, token_offset=token_offset, token_ids=token_ids, codec_args=codec_args)
        self._decoders = [_decoder(segment, shared, horizon, fps) for segment in _segments(segments)]
        if interleave and not all(decoder.interleaves for decoder in self._decoders):
            raise InputError("interleave needs codecs that finish frames one by one: ActionCodec or BinCodec")
        self._check_overlaps()
        starts = [None] * len(self._decoders) if start is None else self._split(self._flat_start(start))
        for decoder, own_start in zip(self._decoders, starts, strict=True):
            decoder.start_from(own_start)

    def encode(self, actions: ArrayLike) -> list[int]:
        """The model's ids for (horizon, axes) actions, markers included: what a policy is trained to give."""
        values = checks.frames(actions, "actions", self._width())
        if len(values) != self._horizon:
            raise InputError(f"actions has {len(values)} frames, but the horizon is {self._horizon}")
        parts = zip(self._decoders, self._split(values), strict=True)
        return _ChunkState(self).to_tokens([decoder.encode(part) for decoder, part in parts])

    def parse(self, tokens: Sequence[int]) -> Floats:
        """The (horizon, axes) actions of the model's ids, markers included. Raises unless they are one whole chunk."""
        state = _ChunkState(self)
        for token in checks.token_list(tokens, "tokens").tolist():
            state.advance(token)
        if not state.complete:
            raise InputError(f"the {len(tokens)} tokens stop short of a whole chunk: {state.what_is_missing()}")
        state.end_decoders()
        return np.hstack([decoder.decode() for decoder in state.decoders])

    def parse_with(self, setup: Setup, tokens: Sequence[int]) -> Floats:
        # An output comes without its end token, even one that belongs to `closing`.
        if self._closing and (last := self._closing[-1]) in setup.eos_tokens and list(tokens[-1:]) != [last]:
            tokens = [*tokens, last]
        return self.parse(tokens)

    def start(self, setup: Setup) -> ConstraintState:
        self._check_vocabulary(setup)
        ahead = _ChunkState(self)
        for token in setup.prefix:
            ahead.advance(token)
        enough = len(setup.prefix) + ahead.need()
        if enough <= setup.budget:
            return _ChunkState(self, setup, keeps_budget=True)
        if not all(decoder.exact for decoder in self._decoders):
            # An outside codec may well need fewer than its bound; the engine then keeps the budget, with `finish`.
            return _ChunkState(self, setup)
        raise BudgetError(
            f"a chunk of {self._horizon} frames does not fit in {setup.budget} tokens; max_tokens={enough} would do, "
            f"and {self.default_max_tokens(setup)} leaves the policy every choice"
        )

    def default_max_tokens(self, setup: Setup) -> int | None:
        bounds = [decoder.longest for decoder in self._decoders if decoder.longest is not None]
        return len(self._opening) + sum(bounds) + len(self._closing) if len(bounds) == len(self._decoders) else None

    def text_tokens(self) -> Allowed:
        return ()

    def _width(self) -> int | None:
        widths = [decoder.dims for decoder in self._decoders if decoder.dims is not None]
        return sum(widths) if len(widths) == len(self._decoders) else None

    def _flat_start(self, start: Any) -> Floats:
        """One number for each axis, given in one row or in a row for each segment."""
        rows = start if isinstance(start, list | tuple) else checks.floats(start, "start")
        if np.iterable(rows) and len(rows) == len(self._decoders) and all(np.iterable(row) for row in rows):
            parts = zip(rows, self._decoders, strict=True)
            return np.hstack([checks.per_axis(row, "start", decoder.dims, broadcast=False) for row, decoder in parts])
        return np.atleast_1d(checks.per_axis(start, "start", self._width(), broadcast=False))

    def _split(self, values: Floats) -> list[Any]:
        if len(self._decoders) > 1 and self._width() is None:
            raise InputError("dims is missing: it says which axes belong to which segment")
        ends = itertools.accumulate(decoder.dims or 0 for decoder in self._decoders[:-1])
        return np.split(values, list(ends), axis=-1)

    def _check_overlaps(self) -> None:
        for (i, one), (j, other) in itertools.combinations(enumerate(self._decoders), 2):
            same_profile = one.codec is other.codec and np.array_equal(one.id_map.ids, other.id_map.ids)
            if not same_profile and (shared := one.id_map.codes.keys() & other.id_map.codes.keys()):
                raise InputError(
                    f"the ids of segments {i} and {j} overlap, from {min(shared)} to {max(shared)}. Segments may share "
                    "ids only if they have the same codec object and the same mapping"
                )
        self._check_apart(self._opening, "opening")
        self._check_apart(self._closing, "closing")

    def _check_apart(self, tokens: Sequence[int], name: str) -> None:
        for token in tokens:
            if any(token in decoder.id_map.codes for decoder in self._decoders):
                raise InputError(f"the {name} id {token} overlaps the codec's ids")

    def _check_vocabulary(self, setup: Setup) -> None:
        highest = max([*self._opening, *self._closing, *(decoder.id_map.highest for decoder in self._decoders)])
        if highest >= setup.vocab_size:
            raise InputError(f"the chunk uses id {highest}, outside the model's vocabulary of {setup.vocab_size} ids")
        self._check_apart(setup.eos_tokens, "model's end")
        for token in (*self._opening, *self._closing[:-1]):
            if token in setup.eos_tokens:
                raise InputError(f"the model's end id {token} may stand only last in closing")


class _ChunkState(ConstraintState):
    """A sparse segment may end while it could go on. Whatever comes next then ends it: an id of the next segment, the
    first marker of `closing`, or the model's end token."""

    def __init__(self, chunk: ActionChunk, setup: Setup = _NO_MODEL, *, keeps_budget: bool = False) -> None:
        self._chunk = chunk
        self._setup = setup
        self.keeps_budget = keeps_budget
        self._budget = setup.budget if keeps_budget else _UNLIMITED
        self._taken = 0
        self._opening, self._closing = chunk._opening, chunk._closing
        self.decoders = [decoder.copy() for decoder in chunk._decoders]
        self._turn: int | None = 0
        """The first segment that may take the next token, or None once all are done."""
        self._frames: Floats = np.empty((0, chunk._width() or 0))
        self._pass_turn()

    @property
    def complete(self) -> bool:
        if self._turn is None:
            return not self.forced()
        # The engine offers end tokens only to a state that is complete.
        return self._may_close() and all(token in self._setup.eos_tokens for token in self._closing)

    def forced(self) -> Sequence[int]:
        return self._opening or (self._closing if self._turn is None else ())

    def allowed(self) -> TokenSet:
        size = self._setup.vocab_size
        if self._turn is None or self._opening:
            return TokenSet.of(self.forced()[:1], size)
        masks = [decoder.allowed(self._budget_of(decoder), size) for decoder in self._open_decoders()]
        allowed = reduce(TokenSet.__or__, masks)
        return allowed.including(self._closing[:1]) if self._may_close() else allowed

    def advance(self, token: int) -> None:
        if self._closing[:1] == (token,) and self._may_close():
            self.end_decoders()
        if self._turn is None or self._opening:
            markers = self.forced()
            if not markers or markers[0] != token:
                raise self._illegal(token, f"the marker {markers[0]} belongs there" if markers else "it is complete")
            if self._opening:
                self._opening = self._opening[1:]
            else:
                self._closing = self._closing[1:]
        else:
            self._advance_decoder(token)
        self._taken += 1
        self._pass_turn()

    def end_decoders(self) -> None:
        for decoder in self.decoders:
            decoder.done = True
        self._turn = None

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone.decoders = [decoder.copy() for decoder in self.decoders]
        return clone

    def finish(self) -> list[int] | None:
        rests = [rest for decoder in self.decoders if (rest := decoder.finish()) is not None]
        return self.copy().to_tokens(rests) if len(rests) == len(self.decoders) else None

    def partial(self) -> Floats:
        ready = min(decoder.frames_ready for decoder in self.decoders)
        if len(self._frames) < ready:
            self._frames = np.hstack([decoder.decode()[:ready] for decoder in self.decoders])
        return self._frames.copy()

    def need(self) -> int:
        return len(self._opening) + sum(decoder.need for decoder in self.decoders) + len(self._closing)

    def what_is_missing(self) -> str:
        if self._turn is None or self._opening:
            return f"the marker {self.forced()[0]} is missing"
        if self._may_close():
            return f"the marker {self._closing[0]} is missing" if self._closing else "only an end token is left"
        segment = f"segment {self._turn}" if len(self.decoders) > 1 else "the chunk"
        return f"{segment} does not cover its {self._chunk._horizon} frames yet"

    def to_tokens(self, codes: Sequence[Sequence[int]]) -> list[int]:
        """Advance to the end through each decoder's codec ids, and return the model's ids in their order."""
        tokens = []
        queues = {decoder: list(reversed(own)) for decoder, own in zip(self.decoders, codes, strict=True)}
        while any(queues.values()) or not self.complete:
            if self.forced():
                tokens.append(self.forced()[0])
            elif decoder := next((decoder for decoder in self._open_decoders() if queues[decoder]), None):
                tokens.append(int(decoder.id_map.ids[queues[decoder].pop()]))
            elif self._closing and self._may_close():
                tokens.append(self._closing[0])
            else:
                raise InputError("the codec's encoding is not a whole chunk under its own grammar")
            self.advance(tokens[-1])
        return tokens

    def _open_decoders(self) -> list[SegmentDecoder]:
        """Those that may take the next token."""
        decoders: list[SegmentDecoder] = []
        for decoder in () if self._turn is None else self.decoders[self._turn :]:
            if any(earlier.id_map is decoder.id_map for earlier in decoders):
                raise InputError(
                    "nothing tells where a sparse segment ends, as the next has the same ids: give each its own, or "
                    "use one codec whose action space has both arms"
                )
            decoders += [] if decoder.done else [decoder]
            if not decoder.may_end:
                break
        return decoders

    def _may_close(self) -> bool:
        return not self._opening and all(decoder.may_end for decoder in self.decoders)

    def _advance_decoder(self, token: int) -> None:
        decoders = self._open_decoders()
        if (decoder := next((decoder for decoder in decoders if token in decoder.id_map.codes), None)) is None:
            raise self._illegal(token, f"it is not an action id, and {self.what_is_missing()}")
        budget = self._budget_of(decoder)
        narrowed = self.steered or decoder.narrowed(budget)
        if not decoder.advance(decoder.id_map.codes[token], budget):
            raise self._illegal(token, "it does not fit what is still uncovered")
        self.steered = narrowed
        for earlier in decoders[: decoders.index(decoder)]:
            earlier.done = True

    def _budget_of(self, decoder: SegmentDecoder) -> int:
        """The tokens that one decoder may spend, if everything else is to fit."""
        others = sum(other.need for other in self.decoders if other is not decoder)
        return self._budget - self._taken - len(self._closing) - others

    def _pass_turn(self) -> None:
        is_out_of_room = self._closing and self._taken + len(self._closing) >= self._setup.budget
        if is_out_of_room and self._may_close():
            self.steered |= not all(decoder.done for decoder in self.decoders)
            self.end_decoders()
        waiting = [index for index, decoder in enumerate(self.decoders) if not decoder.done]
        if self._chunk._interleave:
            waiting.sort(key=lambda index: self.decoders[index].frames_ready)
        self._turn = waiting[0] if waiting else None

    def _illegal(self, token: int, reason: str) -> InputError:
        return InputError(f"token {self._taken} (id {token}) cannot continue the action chunk: {reason}")


def _markers(tokens: Any, name: str) -> tuple[int, ...]:
    if tokens is None:
        return ()
    return tuple(checks.token_list([tokens] if isinstance(tokens, int | np.integer) else tokens, name).tolist())


def _decoder(segment: Segment, shared: Segment, horizon: int, fps: float) -> SegmentDecoder:
    own = {name: value for name, value in vars(segment).items() if value is not None}
    if "token_offset" in own or "token_ids" in own:
        shared = replace(shared, token_offset=None, token_ids=None)
    segment = replace(shared, **own)
    kind = TiledDecoder if isinstance(segment.codec, Codec) else OutsideDecoder
    return kind(segment, horizon, fps)


def _segments(segments: Any) -> Sequence[Segment]:
    if not isinstance(segments, Sequence):
        return [Segment()] * whole_number("segments", segments, least=1)
    if not segments or not all(isinstance(segment, Segment) for segment in segments):
        raise InputError("segments must be a count or a list of Segment(codec, token_offset=...)")
    return segments

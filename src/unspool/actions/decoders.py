"""One segment of a chunk: its ids in the model, its progress, and its decoding."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np

from unspool.actions import checks
from unspool.actions.checks import Floats
from unspool.actions.codec import Codec
from unspool.actions.tiling import NEVER, Tiling
from unspool.constraints.token_set import TokenSet
from unspool.errors import InputError, whole_number


@dataclass(frozen=True)
class Segment:
    """Some of a chunk's axes, such as one arm's. What is left out is taken from the chunk."""

    codec: Any = None
    _: KW_ONLY
    dims: int | None = None
    token_offset: int | None = None
    token_ids: Sequence[int] | None = None
    codec_args: Mapping[str, Any] | None = None


class IdMap:
    """Codec id i is the model's `ids[i]`."""

    def __init__(self, packed_ids: bytes) -> None:
        self.ids = np.frombuffer(packed_ids, dtype=np.int64)
        self.codes = {token: code for code, token in enumerate(self.ids.tolist())}
        self.highest = int(self.ids.max())
        if len(self.codes) < len(self.ids):
            values, counts = np.unique_counts(self.ids)
            raise InputError(f"token_ids overlap: id {values[counts > 1][0]} stands for several of the codec's ids")


# A control loop makes a new chunk for every start state, so maps and masks are kept outside the chunk.
_shared_map = lru_cache(maxsize=32)(IdMap)


@lru_cache(maxsize=1024)
def _shared_mask(tiling: Tiling, id_map: IdMap, size: int, phase: int, lengths: bytes) -> TokenSet:
    return TokenSet.of(id_map.ids[tiling.tokens(phase, np.frombuffer(lengths, dtype=np.bool_))], size)


class SegmentDecoder(ABC):
    """A segment and the codec ids that it has taken. The chunk keeps an empty one, which each sequence copies."""

    interleaves = False
    exact = False
    """Whether `need` is the true minimum, and `allowed` heeds the budget."""
    longest: int | None
    may_end = False
    """Whether the ids so far decode. A sparse codec's do long before it has to stop."""
    done = False

    def __init__(self, segment: Segment, horizon: int, fps: float, dims: int | None, vocab_size: int) -> None:
        self.codec, self.horizon, self.fps, self.dims = segment.codec, horizon, fps, dims
        self.codes: list[int] = []
        table = segment.token_ids
        if (segment.token_offset is None) == (table is None):
            raise InputError("give either token_offset or token_ids, to say which of the model's ids are the codec's")
        if table is None:
            first = whole_number("token_offset", segment.token_offset)
            table = range(first, first + vocab_size)
        ids = checks.token_list(table, "token_ids")
        if len(ids) != vocab_size:
            raise InputError(f"token_ids has {len(ids)} ids, but the codec has {vocab_size}")
        self.id_map = _shared_map(ids.tobytes())

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone.codes = self.codes.copy()
        return clone

    @property
    def frames_ready(self) -> int:
        return self.horizon if self.done else 0

    def narrowed(self, budget: int) -> bool:
        """Whether the budget rules out a token that would otherwise be legal."""
        return False

    @abstractmethod
    def start_from(self, start: Floats | None) -> None: ...

    @property
    @abstractmethod
    def need(self) -> int:
        """A number of further tokens that is sure to be enough."""

    @abstractmethod
    def allowed(self, budget: int, size: int) -> TokenSet: ...

    @abstractmethod
    def advance(self, code: int, budget: int) -> bool:
        """Take a codec id, or return False and change nothing."""

    @abstractmethod
    def finish(self) -> list[int] | None:
        """Codec ids that complete the segment."""

    @abstractmethod
    def encode(self, actions: Floats) -> list[int]: ...

    @abstractmethod
    def decode(self) -> Floats:
        """The first `frames_ready` frames."""


class TiledDecoder(SegmentDecoder):
    """A built-in codec. A step costs the same however long the chunk is."""

    exact = True

    def __init__(self, segment: Segment, horizon: int, fps: float) -> None:
        codec: Codec = segment.codec
        if segment.codec_args:
            raise InputError(f"codec_args are for outside codecs, and {type(codec).__name__} takes none")
        self._shape = codec._shape(horizon, fps, segment.dims)
        self._grammar = codec.grammar(horizon, fps=fps, dims=segment.dims)
        super().__init__(segment, horizon, fps, self._shape.dims, codec.vocab_size)
        self.interleaves, self.longest = codec._streams, self._grammar.max_tokens
        self._tiling = codec._tiling
        self._left: int = self._grammar.units

    def start_from(self, start: Floats | None) -> None:
        self._start = self.codec._start(start, self.dims)

    @property
    def need(self) -> int:
        return int(self._grammar.fewest[self._left])

    @property
    def frames_ready(self) -> int:
        if not self.interleaves:
            return super().frames_ready
        steps = (self._grammar.units - self._left) // self._shape.dims
        return steps * self.horizon // self._shape.steps

    def allowed(self, budget: int, size: int) -> TokenSet:
        lengths = self._grammar.needs(self._left) < min(budget, NEVER)
        return _shared_mask(self._tiling, self.id_map, size, self._tiling.phase(self._left), lengths.tobytes())

    def narrowed(self, budget: int) -> bool:
        if budget >= self._grammar.most.item(self._left):
            return False
        needs = self._grammar.needs(self._left)
        return bool(((needs >= budget) & (needs < NEVER)).any())

    def advance(self, code: int, budget: int) -> bool:
        left = self._left - self._tiling.lengths.item(code)
        in_place = self._tiling.phases.item(code) == self._tiling.phase(self._left)
        if not in_place or left < 0 or self._grammar.fewest.item(left) >= min(budget, NEVER):
            return False
        self.codes.append(code)
        self._left = left
        self.done = self.may_end = left == 0
        return True

    def finish(self) -> list[int]:
        decoder = self.copy()
        while not decoder.done:
            shortest = self._grammar.needs(decoder._left) < decoder.need
            decoder.advance(int(self._tiling.tokens(self._tiling.phase(decoder._left), shortest)[0]), NEVER)
        return decoder.codes[len(self.codes) :]

    def encode(self, actions: Floats) -> list[int]:
        return list(self.codec.encode(actions, fps=self.fps, start=self._start))

    def decode(self) -> Floats:
        return np.asarray(self.codec._decode(self.codes, self._shape, self._start))

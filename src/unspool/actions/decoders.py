"""One segment of a chunk: its ids in the model, its progress, and its decoding."""

import copy
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any, Self

import numpy as np

from unspool.actions import checks
from unspool.actions.checks import Floats, Ints
from unspool.actions.codec import Codec
from unspool.actions.tiling import NEVER, ChunkGrammar, Tiling
from unspool.constraints.token_set import TokenSet
from unspool.errors import InputError, whole_number


class IdMap:
    """Codec id i is the model's `ids[i]`."""

    def __init__(self, ids: Ints) -> None:
        self.ids = ids
        self.codes = {token: code for code, token in enumerate(ids.tolist())}
        self.highest = int(ids.max())
        if len(self.codes) < len(ids):
            values, counts = np.unique(ids, return_counts=True)
            raise InputError(f"token_ids overlap: id {values[counts > 1][0]} stands for several of the codec's ids")

    @staticmethod
    def of(vocab_size: int, offset: Any, table: Any) -> "IdMap":
        if (offset is None) == (table is None):
            raise InputError(
                "give either token_offset or token_ids, to say where the codec's ids lie in the model's vocabulary"
            )
        if table is None:
            table = range(first := whole_number("token_offset", offset), first + vocab_size)
        ids = checks.token_list(table, "token_ids")
        if len(ids) != vocab_size:
            raise InputError(f"token_ids has {len(ids)} ids, but the codec has {vocab_size}")
        return _shared_map(ids.tobytes())


# A control loop makes a new chunk for every start state, so maps and masks are kept outside the chunk.
@lru_cache(maxsize=32)
def _shared_map(ids: bytes) -> IdMap:
    return IdMap(np.frombuffer(ids, dtype=np.int64))


@lru_cache(maxsize=1024)
def _shared_mask(tiling: Tiling, id_map: IdMap, size: int, phase: int, lengths: bytes) -> TokenSet:
    return TokenSet.of(id_map.ids[tiling.tokens(phase, np.frombuffer(lengths, dtype=np.bool_))], size)


class SegmentDecoder(ABC):
    """A segment and the codec ids that it has taken. The chunk keeps an empty one, which each sequence copies."""

    interleaves = False
    exact = False
    """Whether `need` is the true minimum, and `allowed` heeds the budget."""
    longest: int | None
    id_map: IdMap
    may_end = False
    """Whether the ids so far decode. A sparse codec's do long before it has to stop."""
    done = False

    def __init__(self, codec: Any, horizon: int, fps: float, dims: int | None) -> None:
        self.codec, self.horizon, self.fps, self.dims = codec, horizon, fps, dims
        self.start: Floats | None = None
        self.codes: list[int] = []

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone.codes = self.codes.copy()
        return clone

    def start_from(self, start: Floats | None) -> None:
        self.start = start

    @property
    def frames_ready(self) -> int:
        return self.horizon if self.done else 0

    def narrowed(self, budget: int) -> bool:
        """Whether the budget rules out a token that would otherwise be legal."""
        return False

    @property
    @abstractmethod
    def vocab_size(self) -> int: ...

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

    def __init__(self, codec: Codec, horizon: int, fps: float, dims: int | None) -> None:
        self._shape = codec._shape(horizon, fps, dims)
        super().__init__(codec, horizon, fps, self._shape.dims)
        self.interleaves = codec._streams
        self._tiling = codec._tiling
        self._left = self._units = codec._units(self._shape)
        self.longest = ChunkGrammar(self._tiling, self._units).max_tokens
        self._fewest, self._most = self._tiling.counts(self._units)

    def start_from(self, start: Floats | None) -> None:
        self.start = self.codec._start(start, self.dims)

    @property
    def vocab_size(self) -> int:
        return self._tiling.vocab_size

    @property
    def need(self) -> int:
        return self._fewest.item(self._left)

    @property
    def frames_ready(self) -> int:
        if not self.interleaves:
            return super().frames_ready
        return (self._units - self._left) // self._shape.dims * self.horizon // self._shape.steps

    def allowed(self, budget: int, size: int) -> TokenSet:
        lengths = self._tiling.needs(self._left, self._fewest) < min(budget, NEVER)
        return _shared_mask(self._tiling, self.id_map, size, self._tiling.phase(self._left), lengths.tobytes())

    def narrowed(self, budget: int) -> bool:
        if budget >= self._most.item(self._left):
            return False
        needs = self._tiling.needs(self._left, self._fewest)
        return bool(((needs >= budget) & (needs < NEVER)).any())

    def advance(self, code: int, budget: int) -> bool:
        left = self._left - self._tiling.lengths.item(code)
        in_place = self._tiling.phases.item(code) == self._tiling.phase(self._left)
        if not in_place or left < 0 or self._fewest.item(left) >= min(budget, NEVER):
            return False
        self.codes.append(code)
        self._left = left
        self.done = self.may_end = left == 0
        return True

    def finish(self) -> list[int]:
        decoder = self.copy()
        while not decoder.done:
            best = self._tiling.needs(decoder._left, self._fewest) < decoder.need
            decoder.advance(int(self._tiling.tokens(self._tiling.phase(decoder._left), best)[0]), NEVER)
        return decoder.codes[len(self.codes) :]

    def encode(self, actions: Floats) -> list[int]:
        return list(self.codec.encode(actions, fps=self.fps, start=self.start))

    def decode(self) -> Floats:
        values: Floats = self.codec._decode(np.array(self.codes, dtype=np.int64), self._shape, self.start)
        return values

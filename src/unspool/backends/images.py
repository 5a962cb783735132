"""How a chat's images reach a model: as the context of one that has its own tower, or as tiles of features."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unspool.backends.protocol import Feed
from unspool.checkpoint.tensors import Bytes, Floats


@dataclass(eq=False)
class ImageContext(Mapping[str, Any]):
    """A processor's tensors for some images. They depend on no text, so every prompt with these images can share them.

    Nobody changes it, so it is neither copied nor hashed again. The prompt's first feed must reach `end`; past that it
    is plain text, which may be cut anywhere.
    """

    tensors: dict[str, Any]
    key: bytes
    texts: Sequence[str]
    """What stands for each image in the prompt."""
    token: int
    """The id whose embedding the model replaces with an image's features."""
    count: int
    """How often the prompt must hold that id."""
    types: Mapping[str, Mapping[int, int]]
    """For each input that gives every token a type, the types of the images' ids. Those of text are 0."""

    def __getitem__(self, name: str) -> Any:
        return self.tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def end(self, prompt: Sequence[int]) -> int:
        """One token past the last image, since models with 3D positions count on from a token of text."""
        places = [place for place, token in enumerate(prompt) if token == self.token]
        return min(places[-1] + 2, len(prompt)) if places else len(prompt)

    def inputs(self, tokens: Sequence[int]) -> dict[str, Any]:
        """All further arguments of the model's first call."""
        return self.tensors | {name: [[types.get(token, 0) for token in tokens]] for name, types in self.types.items()}


@dataclass(eq=False)
class Tile:
    """A part of a picture that goes through the vision tower alone, and becomes a run of tokens."""

    key: bytes
    """A hash of its content."""
    grid: tuple[int, int]
    """The rows and columns of its tokens."""
    encode: Callable[[], Generator[None, None, Floats]]
    features: Floats | None = None
    _pieces: Generator[None, None, Floats] | None = None

    @property
    def size(self) -> int:
        return self.grid[0] * self.grid[1]

    def work(self) -> None:
        """Compute one short piece of its features. After an exception, the next call starts afresh."""
        pieces, self._pieces = self._pieces or self.encode(), None
        try:
            next(pieces)
        except StopIteration as end:
            self.features = end.value
        else:
            self._pieces = pieces


class Vision(ABC):
    """A vision tower whose features reach the language model as a feed's embeddings."""

    placeholder: str
    """What the chat template writes for a picture."""
    token: int
    """The id whose embedding the features replace."""
    two_way: bool
    """Whether the tokens of a tile attend to each other both ways."""
    has_axes: bool
    """Whether their rotary positions follow the tile's rows and columns."""

    @abstractmethod
    def cut(self, image: Any) -> tuple[str, list[Bytes]]:
        """The text that stands for a PIL image, and the pixels of its tiles."""

    @abstractmethod
    def tile(self, pixels: Bytes, key: bytes) -> Tile: ...


class Pictures:
    """The tiles of one prompt. They are computed only when a feed reaches them, so never where the cache has them."""

    def __init__(self, vision: Vision, tiles: Sequence[Tile], prompt: Sequence[int]) -> None:
        places = np.flatnonzero(np.equal(prompt, vision.token)).tolist()
        starts = (places[before] for before in accumulate((tile.size for tile in tiles[:-1]), initial=0))
        self._tiles = list(zip(starts, tiles, strict=True))
        self.end = places[-1] + 1
        """Where the last tile ends."""
        self._two_way = vision.two_way
        self._positions = self._axes(len(prompt)) if vision.has_axes else None

    def identified(self, tokens: list[int]) -> list[int]:
        """The tokens as the prefix cache files them: each tile's first is replaced by a negative hash of the tile."""
        tokens = tokens.copy()
        for start, tile in self._tiles:
            if start < len(tokens):
                tokens[start] = -1 - (int.from_bytes(tile.key[:8]) >> 1)
        return tokens

    def cut(self, end: int) -> int:
        """The first place from `end` on at which a feed may end."""
        cut_tiles = (start + tile.size for start, tile in self._tiles if start < end < start + tile.size)
        return next(cut_tiles, end) if self._two_way else end

    def fill(self, feed: Feed) -> Tile | None:
        """Give a feed its embeddings, spans and positions, or return a tile that must be computed first."""
        first, end = feed.state.length, feed.state.length + len(feed.tokens)
        embeddings: dict[int, Floats] = {}
        spans = []
        for start, tile in self._tiles:
            low, high = max(start, first), min(start + tile.size, end)
            if low >= high:
                continue
            if tile.features is None:
                return tile
            embeddings.update(enumerate(tile.features[low - start : high - start], low - first))
            spans.append((low - first, high - first))
        feed.embeddings, feed.spans = embeddings or None, spans if self._two_way else ()
        if self._positions is not None:
            slots, last = np.arange(first, end), self._positions.shape[1] - 1
            feed.positions = self._positions[:, np.minimum(slots, last)] + np.maximum(slots - last, 0)
        return None

    def _axes(self, length: int) -> NDArray[np.int_]:
        """Time, row and column, for the prompt and one token more. Text counts on from a tile's longer side."""
        positions = np.tile(np.arange(length + 1), (3, 1))
        for start, tile in self._tiles:
            end = start + tile.size
            positions[:, start:end] = positions[0, start] + np.indices((1, *tile.grid)).reshape(3, -1)
            positions[:, end:] -= tile.size - max(tile.grid)
        return positions

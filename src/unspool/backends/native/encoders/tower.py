"""What vision towers have in common: patches go through the layers, and each square of them becomes one token.

The patches of a square are kept next to each other throughout, so merging them is only a reshape.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from unspool import _native
from unspool.backends.native.families.shared.config import Config, is_positive
from unspool.backends.native.families.shared.parts import matrix
from unspool.backends.native.model import Attention, Encoder, Projection, Table
from unspool.checkpoint.tensors import Bytes, Floats

PATCHES = 0
"""The index of the projection that embeds patches."""
Places = NDArray[np.intp]
"""The row and the column of each patch, [2, patches]."""

_PIECE_ROWS = 1024
_PIECE_SCORES = 2**24
"""The most pairs of a query and a key in one piece of attention."""


class Tower(ABC):
    """A family is made from the model's config, its image processor's settings, and the language model's width."""

    MARKS: ClassVar[Mapping[str, str]]
    """The usual texts of the tokens that mark a picture. `image_token` is the one whose embedding is replaced."""
    PLACEHOLDER = "image_token"
    """The mark that a chat template writes for a picture."""
    RENAMED: ClassVar[Mapping[str, str]]
    """Patterns in the names of its tensors, and what a GGUF file has for them."""
    two_way = False
    """Whether, in the language model, the tokens of a picture attend to each other both ways."""
    has_axes = False
    """Whether their rotary positions there follow the picture's rows and columns."""
    encoder: Encoder
    patch: int
    merge: int
    """How many patches a square has on a side."""

    def __init__(self, settings: Config) -> None:
        if not settings.flag("do_resize", True):
            raise settings.refuse("do_resize", "pictures must be resized")
        self._resample = settings.count("resample", least=0, most=5)
        self._scale = settings.number("rescale_factor", 1 / 255) if settings.flag("do_rescale", True) else 1.0
        self._mean, self._spread = np.zeros(3), np.ones(3)
        if settings.flag("do_normalize", True):
            self._mean, self._spread = _by_channel(settings, "image_mean"), _by_channel(settings, "image_std")

    @abstractmethod
    def cut(self, image: Any, marks: Mapping[str, str]) -> tuple[str, list[Bytes]]:
        """The text that stands for a PIL image, and its tiles, each [height, width, 3]."""

    @abstractmethod
    def _merged(self, compiled: _native.Encoder, rows: Floats, layers_done: int) -> list[Floats]:
        """The features of some squares that the language model takes after this many layers. Embeddings come last."""

    def grid(self, tile: Bytes) -> tuple[int, int]:
        """The rows and columns of its tokens."""
        return tile.shape[0] // (self.patch * self.merge), tile.shape[1] // (self.patch * self.merge)

    def encode(self, compiled: _native.Encoder, tile: Bytes) -> Generator[None, None, Floats]:
        """Yield after each short piece of work, and return a row for each token, as `Feed.embeddings` takes them."""
        (down, across), merge, patch = self.grid(tile), self.merge, self.patch
        cropped = tile[: down * merge * patch, : across * merge * patch]
        squares = cropped.reshape(down, merge, patch, across, merge, patch, 3)
        pixels = squares.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, patch * patch)
        places = np.indices((down * merge, across * merge)).reshape(2, down, merge, across, merge)
        places = places.swapaxes(2, 3).reshape(2, -1)
        gain = (self._scale / self._spread).astype(np.float32)[:, None]
        offset = (self._mean / self._spread).astype(np.float32)[:, None]

        rows = np.empty((len(pixels), self.encoder.width), np.float32)
        parts = _slices(len(rows), max(1, _PIECE_ROWS // merge**2) * merge**2)
        for part in parts:
            rows[part] = compiled.project(PATCHES, (pixels[part] * gain - offset).reshape(-1, 3 * patch * patch))
            self._add_positions(compiled, rows[part], places[:, part], (down * merge, across * merge))
            yield
        angles = self._angles(places)
        outputs: list[Floats] = []
        for index, layer in enumerate(self.encoder.layers):
            if isinstance(layer.op, Attention):
                yield from _attend(compiled, rows, index, angles)
                continue
            merged = []
            for part in parts:
                compiled.run(rows[part], [len(rows[part])], index, index + 1, _some(angles, part))
                merged.append(self._merged(compiled, rows[part], index + 1))
                yield
            outputs += map(np.concatenate, zip(*merged, strict=True))
        return np.concatenate([outputs[-1], *outputs[:-1]], axis=1)

    def sample(self, compiled: _native.Encoder) -> Floats:
        """Run on a made-up picture, for calibration: colours at every scale above, and dark strokes on white below."""
        patches = min(int(self.encoder.tables[0].rows ** 0.5), 32)
        side = max(1, patches // self.merge) * self.merge * self.patch
        generator = np.random.PCG64(0)

        def noise(cell: int) -> NDArray[np.float64]:
            cells = generator.random_raw((side // cell + 1, side // cell + 1, 3)) / 2.0**64 - 0.5
            return cells.repeat(cell, 0).repeat(cell, 1)[:side, :side]

        picture = 0.5 + np.sum([noise(cell) * cell**0.5 / 16 for cell in (1, 3, 7, 19, 47, 113)], axis=0)
        is_ink = (noise(2) > 0.2) & (noise(23) > 0)
        picture[side // 2 :] = 1 - is_ink[side // 2 :, :, :1]
        pieces = self.encode(compiled, (255 * np.clip(picture, 0, 1)).astype(np.uint8))
        while True:
            try:
                next(pieces)
            except StopIteration as end:
                return np.asarray(end.value)

    def _resized(self, image: Any, width: int, height: int) -> Any:
        return image.resize((width, height), self._resample)

    @abstractmethod
    def _add_positions(self, compiled: _native.Encoder, rows: Floats, places: Places, shape: tuple[int, int]) -> None:
        """`shape` counts the patches of the whole tile."""

    def _angles(self, places: Places) -> Floats | None:
        """The cosines and then the sines of a rotary embedding, if the layers have one."""
        return None

    def _patch_embedding(self, name: str, width: int) -> Projection:
        """This matrix is never quantised, since faint strokes on a bright page would be lost to rounding."""
        inputs = 3 * self.patch**2
        return Projection(inputs, width, matrix=replace(matrix(name, width, inputs, True), quantised=False))


def position_table(name: str, rows: int, width: int) -> Table:
    return Table(replace(matrix(name, rows, width), quantised=False), rows)


def _by_channel(settings: Config, key: str) -> NDArray[np.float64]:
    given = settings.get(key, 0.5)
    values = list(given) if isinstance(given, list | tuple) else [given] * 3
    if len(values) != 3 or not all(is_positive(value) or (key == "image_mean" and value == 0) for value in values):
        raise settings.refuse(key, "it must give a number for each of three channels")
    return np.array(values, np.float64)


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def _some(angles: Floats | None, part: slice) -> Floats | None:
    return None if angles is None else angles[part]


def _attend(compiled: _native.Encoder, rows: Floats, layer: int, angles: Floats | None) -> Iterator[None]:
    """In a large picture, all the keys are made first, and then the queries attend to them a few at a time."""
    count = len(rows)
    if count**2 <= _PIECE_SCORES:
        compiled.run(rows, [count], layer, layer + 1, angles)
        yield
        return
    pages = np.zeros(compiled.page_bytes(count), np.uint8)
    for only_keys, size in ((True, _PIECE_ROWS), (False, max(1, _PIECE_SCORES // count))):
        for part in _slices(count, size):
            where = pages, part.start, count, only_keys
            compiled.run(rows[part], [len(rows[part])], layer, layer + 1, _some(angles, part), where)
            yield

"""Encoded episodes, and the files that hold them."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from unspool.actions import checks
from unspool.actions.checks import Floats
from unspool.actions.codec import Codec
from unspool.actions.recordings import load_arrays
from unspool.actions.storage import checksum, read_document, write_document
from unspool.actions.tables import read_tables
from unspool.errors import InputError
from unspool.files import blaming
from unspool.tables import DataFile

_FORMAT = "unspool action tokens"


@dataclass
class EncodedChunk:
    horizon: int
    start: list[float]
    tokens: list[int]


@dataclass
class Encoded:
    """Episodes as chunks of tokens, with all that decoding needs but the codec, of which it keeps a fingerprint."""

    codec: str
    fps: float | None
    names: list[str] | None
    episodes: list[list[EncodedChunk]]

    @classmethod
    def of(
        cls, codec: Codec, episodes: Sequence[Floats], fps: float | None, names: list[str] | None, horizon: int | None
    ) -> Self:
        """Each chunk starts from the true frame before it, and an episode's first chunk from its own first frame."""
        encoded: list[list[EncodedChunk]] = []
        for index, episode in enumerate(episodes):
            encoded.append([])
            length = horizon or len(episode)
            for first in range(0, len(episode), length):
                actions, start = episode[first : first + length], episode[max(first - 1, 0)]
                with blaming(f"episode {index}, in the chunk from frame {first}" if first else f"episode {index}"):
                    tokens = codec.encode(actions, fps=fps, start=start)
                encoded[-1].append(EncodedChunk(len(actions), start.tolist(), tokens))
        return cls(checksum(codec._content()), fps, names, encoded)

    @classmethod
    def load(cls, path: Path) -> Self:
        content = read_document(path, _FORMAT)
        with blaming(f"{path} is damaged", Exception):
            episodes = [[EncodedChunk(**chunk) for chunk in episode] for episode in content["episodes"]]
            widths = {len(chunk.start) for episode in episodes for chunk in episode}
            if (names := content["names"]) is not None:
                names = [str(name) for name in names]
                widths.add(len(names))
            if not episodes or not all(episodes) or len(widths) > 1:
                raise InputError("it has an empty episode, or chunks that differ in their axes")
            fps = None if content["fps"] is None else checks.frame_rate(content["fps"])
            return cls(content["codec"], fps, names, episodes)

    def save(self, path: Path) -> None:
        write_document(path, _FORMAT, asdict(self))

    @property
    def token_count(self) -> int:
        return sum(len(chunk.tokens) for episode in self.episodes for chunk in episode)

    def decode(self, codec: Codec) -> list[Floats]:
        if checksum(codec._content()) != self.codec:
            raise InputError("these tokens were made with another codec, or with another --low and --high")

        def frames(chunk: EncodedChunk) -> Floats:
            dims = len(chunk.start)
            return codec.decode(chunk.tokens, fps=self.fps, start=chunk.start, horizon=chunk.horizon, dims=dims)

        return [np.concatenate([frames(chunk) for chunk in episode]) for episode in self.episodes]


def read_tokens(path: Path, encoding: str | None = None) -> Encoded | list[int]:
    """A file that `Encoded.save` wrote, or one chunk's bare ids as .npy, .npz, JSON or text."""
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    with blaming(str(path)):
        if arrays := load_arrays(path):
            if len(arrays) > 1 and "tokens" not in arrays:
                raise InputError("it has several arrays, and none is named tokens")
            return _ids(arrays.get("tokens", next(iter(arrays.values()))))
        file = DataFile.open(path, "the file", encoding)
        text = "".join(file.lines()).strip() if file.kind == "text" else ""
        if text.startswith("["):
            with blaming("it is not a JSON list", Exception):
                ids = json.loads(text)
            return _ids(ids)
        if not text.startswith("{"):
            return _ids([np.hstack(table.numbers(range(len(table.names)))) for table in read_tables(file)])
    return Encoded.load(path)


def _ids(given: Any) -> list[int]:
    values = np.atleast_1d(checks.floats(given, "its ids").squeeze())
    if values.ndim != 1 or not values.size:
        raise InputError("it must hold one chunk's ids, in one row or one column")
    if wrong := [value for value in values.tolist() if not value.is_integer()]:
        raise InputError(f"{wrong[0]} is not a token id")
    return [int(value) for value in values]

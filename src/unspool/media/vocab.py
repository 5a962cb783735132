"""Which ids of a model's vocabulary are text, visual codes, timestamps and tags."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from itertools import combinations
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unspool.errors import InputError, whole_number
from unspool.files import blaming, write_whole

Ids: TypeAlias = range | Sequence[int | range] | NDArray[Any]
Tag: TypeAlias = int | Sequence[int] | None

FILE_NAME = "media_vocab.json"
FORMAT_VERSION = 1
CODE, TIMESTAMP = -1, -2
"""In a layout, the places that the model fills. Every other entry is a tag's id."""

_ID_FIELDS = ("text", "codes", "timestamps")
_TAG_FIELDS = ("image_start", "image_end", "row_end", "video_start", "video_end", "frame_start", "frame_end")
_LIMIT = 1 << 24  # Far past any real vocabulary or grid; a slip of the keyboard should not fill the memory.
_MOST_IDS = 1 << 21

bounded_number = partial(whole_number, most=_LIMIT)


@dataclass(frozen=True, init=False)
class MediaVocab:
    """One vocabulary's layout. Code k is the k-th id of `codes`, and timestamp k the k-th of `timestamps`.

    Ids are a range, or a list of ids and ranges. A tag is one id, several, or None where the model has no such tag.
    `palette` gives each code a grey level or an RGB colour, from 0 to 255.
    """

    height: int
    width: int
    codes: tuple[range, ...]
    text: tuple[range, ...]
    timestamps: tuple[range, ...]
    image_start: tuple[int, ...]
    image_end: tuple[int, ...]
    row_end: tuple[int, ...]
    video_start: tuple[int, ...]
    video_end: tuple[int, ...]
    frame_start: tuple[int, ...]
    frame_end: tuple[int, ...]
    palette: tuple[tuple[int, ...], ...] | None = field(repr=False, hash=False)

    def __init__(
        self,
        *,
        height: int,
        width: int,
        codes: Ids,
        text: Ids = (),
        timestamps: Ids = (),
        image_start: Tag = None,
        image_end: Tag = None,
        row_end: Tag = None,
        video_start: Tag = None,
        video_end: Tag = None,
        frame_start: Tag = None,
        frame_end: Tag = None,
        palette: ArrayLike | None = None,
    ) -> None:
        given = locals()
        for name in ("height", "width"):
            object.__setattr__(self, name, bounded_number(name, given[name], least=1))
        for name in _ID_FIELDS:
            object.__setattr__(self, name, _read_ids(name, given[name]))
        for name in _TAG_FIELDS:
            object.__setattr__(self, name, _read_tag(name, given[name]))
        self._check_ids()
        self._check_tags()
        colours = None if palette is None else read_palette(palette)
        if colours is not None and len(colours) != len(self.code_ids):
            raise InputError(f"the palette has {len(colours)} colours for {len(self.code_ids)} codes")
        object.__setattr__(self, "palette", None if colours is None else tuple(map(tuple, colours.tolist())))

    def image_tokens(self, codes: ArrayLike) -> list[int]:
        """The ids of a whole image, given [height, width] codes. Fewer rows, or a flat run of codes, leave it open."""
        array = self._read_codes(codes)
        if array.ndim not in (1, 2) or array.shape[1:] not in ((), (self.width,)) or array.size > self.grid_size:
            raise InputError(f"an image has {self.height} x {self.width} codes, not an array of shape {array.shape}")
        return self._filled(self.image_layout, array.ravel())

    def video_tokens(self, frames: ArrayLike, *, first_timestamp: int = 0, close: bool = True) -> list[int]:
        """The ids of a video, given [frames, height, width] codes. With `close=False` it can be continued."""
        self.require_video()
        array = self._read_codes(frames)
        if array.shape[1:] != (self.height, self.width) or len(array) == 0:
            raise InputError(f"a video has shape [frames, {self.height}, {self.width}], not {list(array.shape)}")
        last = bounded_number("first_timestamp", first_timestamp) + len(array) - 1
        if last >= len(self.timestamp_ids):
            raise InputError(f"the video needs timestamp {last}, but the largest is {len(self.timestamp_ids) - 1}")
        tokens = list(self.video_start)
        for frame, stamp in zip(array, self.timestamp_ids[first_timestamp:].tolist(), strict=False):
            tokens += [stamp if t == TIMESTAMP else t for t in self._filled(self.frame_layout, frame.ravel())]
        return [*tokens, *self.video_end] if close else tokens

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write to a .json file, or as media_vocab.json into a folder such as the model's."""
        saved: dict[str, Any] = {"version": FORMAT_VERSION} | {f.name: getattr(self, f.name) for f in fields(self)}
        for name in _ID_FIELDS:
            saved[name] = [[run.start, run.stop, run.step] for run in saved[name]]
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in saved.items())
        write_whole(_file_at(path), f"{{\n{lines}\n}}\n".encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote, from the file or its folder."""
        file = _file_at(path)
        with blaming(f"cannot read the media vocabulary {file}", Exception):
            saved = json.loads(file.read_bytes(), parse_float=_read_float)
            if not isinstance(saved, dict) or "version" not in saved:
                raise ValueError("it is not a JSON object with a version")
            if (version := saved.pop("version")) != FORMAT_VERSION:
                raise ValueError(f"its format version is {version!r}, and this unspool reads {FORMAT_VERSION}")
            for name in _ID_FIELDS:
                if isinstance(saved.get(name), list):
                    saved[name] = [range(*run) if isinstance(run, list) else run for run in saved[name]]
            return cls(**saved)

    @property
    def grid_size(self) -> int:
        return self.height * self.width

    @cached_property
    def text_ids(self) -> NDArray[np.int64]:
        return _ids_in(self.text)

    @cached_property
    def code_ids(self) -> NDArray[np.int64]:
        return _ids_in(self.codes)

    @cached_property
    def timestamp_ids(self) -> NDArray[np.int64]:
        return _ids_in(self.timestamps)

    @cached_property
    def code_of(self) -> dict[int, int]:
        return {token: code for code, token in enumerate(self.code_ids.tolist())}

    @cached_property
    def timestamp_of(self) -> dict[int, int]:
        return {token: stamp for stamp, token in enumerate(self.timestamp_ids.tolist())}

    @cached_property
    def image_layout(self) -> tuple[int, ...]:
        return (*self.image_start, *self._rows(), *self.image_end)

    @cached_property
    def frame_layout(self) -> tuple[int, ...]:
        return (*self.frame_start, TIMESTAMP, *self._rows(), *self.frame_end)

    def require_video(self) -> None:
        if not self.video_start:
            raise InputError("this vocabulary has no video: it needs video_start, video_end and timestamps")

    def _rows(self) -> tuple[int, ...]:
        return ((CODE,) * self.width + self.row_end) * self.height

    def _filled(self, layout: tuple[int, ...], codes: NDArray[np.int64]) -> list[int]:
        """The layout with these codes, cut before the first place that has none."""
        tokens = np.array(layout)
        places = np.flatnonzero(tokens == CODE)
        tokens[places[: len(codes)]] = self.code_ids[codes]
        filled: list[int] = tokens[: places[len(codes)] if len(codes) < len(places) else None].tolist()
        return filled

    def _read_codes(self, codes: ArrayLike) -> NDArray[np.int64]:
        return _whole_array("codes", codes, largest=len(self.code_ids) - 1)

    def _check_ids(self) -> None:
        if not self.codes:
            raise InputError("codes must hold at least one id")
        if (size := self.height * (self.width + len(self.row_end))) > _LIMIT:
            raise InputError(f"height x width, with row_end, is {size} tokens; the most is {_LIMIT}")
        ids = {"text": self.text_ids, "codes": self.code_ids, "timestamps": self.timestamp_ids}
        for one, other in combinations(ids, 2):
            if (shared := ids[one][np.isin(ids[one], ids[other])]).size:
                raise InputError(f"id {shared[0]} is in both {one} and {other}")
        for name in _TAG_FIELDS:
            for token in getattr(self, name):
                if token in self.code_of or token in self.timestamp_of:
                    raise InputError(f"id {token} of {name} is also a code or a timestamp")

    def _check_tags(self) -> None:
        """Refuse a layout in which a sequence could be read in two ways."""
        needed = ("video_start", "video_end", "timestamps")
        missing = [name for name in needed if not getattr(self, name)]
        if missing and (len(missing) < len(needed) or self.frame_start or self.frame_end):
            raise InputError(f"video also needs {' and '.join(missing)}")
        if self.video_end and self.frame_start[:1] == self.video_end[:1]:
            raise InputError("frame_start and video_end must start with different ids")
        in_tags = [token for name in _TAG_FIELDS for token in getattr(self, name)]
        for name in ("image_start", "video_start"):
            for token in getattr(self, name)[:1]:
                if token in self.text_ids or in_tags.count(token) > 1:
                    raise InputError(f"id {token} opens a block ({name}), so it cannot also be text or in another tag")


def read_palette(palette: ArrayLike) -> NDArray[np.uint8]:
    """Grey levels [codes] or colours [codes, 3], as [codes, 3]."""
    colours = _whole_array("the palette", palette, largest=255)
    if colours.ndim == 1:
        colours = np.repeat(colours[:, None], 3, axis=1)
    if colours.shape[1:] != (3,):
        raise InputError(f"a palette has shape [codes] or [codes, 3], not {list(colours.shape)}")
    return colours.astype(np.uint8)


def _whole_array(name: str, values: ArrayLike, largest: int) -> NDArray[np.int64]:
    with blaming(f"{name} must be an array of numbers", Exception):
        array = np.asarray(values, dtype=np.float64)
    wrong = array[~((array >= 0) & (array <= largest) & (array == np.round(array)))]
    if wrong.size:
        raise InputError(f"{name} must hold whole numbers from 0 to {largest}, not {wrong[0]:g}")
    return array.astype(np.int64)


def _read_tag(name: str, tag: Tag) -> tuple[int, ...]:
    tokens: Iterable[Any] = [] if tag is None else np.atleast_1d(np.array(tag, dtype=object))
    return tuple(bounded_number(f"an id in {name}", token) for token in tokens)


def _read_ids(name: str, ids: Ids) -> tuple[range, ...]:
    """The ids as runs of step 1 or -1, the same runs however they were written."""
    if not isinstance(ids, Iterable) or isinstance(ids, str):
        raise InputError(f"{name} must be a range, or a list of ids and ranges, not {ids!r}")
    parts: list[range] = []
    for part in [ids] if isinstance(ids, range) else ids:
        if not isinstance(part, range):
            token = bounded_number(f"an id in {name}", part)
            parts.append(range(token, token + 1))
        elif part:
            bounded_number(f"an id in {name}", part[0])
            bounded_number(f"an id in {name}", part[-1])
            parts.append(part)
    if (count := sum(map(len, parts))) > _MOST_IDS:
        raise InputError(f"{name} has {count} ids; the most is {_MOST_IDS}")
    tokens = _ids_in(parts)
    if not tokens.size:
        return ()
    if (counts := np.bincount(tokens)).max() > 1:
        raise InputError(f"id {counts.argmax()} is in {name} twice")
    runs = np.split(tokens, np.flatnonzero(np.abs(np.diff(tokens)) != 1) + 1)
    return tuple(range(run[0], run[-1] + 1) if run[0] <= run[-1] else range(run[0], run[-1] - 1, -1) for run in runs)


def _ids_in(runs: Sequence[range]) -> NDArray[np.int64]:
    ids = np.concatenate([np.empty(0, np.int64), *(np.arange(run.start, run.stop, run.step) for run in runs)])
    ids.flags.writeable = False
    return ids


def _file_at(path: str | os.PathLike[str]) -> Path:
    path = Path(path)
    return path if path.is_file() or (path.suffix == ".json" and not path.is_dir()) else path / FILE_NAME


def _read_float(text: str) -> int | float:
    """Some writers of JSON spell 8 as 8.0."""
    number = float(text)
    return int(number) if number.is_integer() else number

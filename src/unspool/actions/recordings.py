"""Reads and writes episodes as .npy, .npz and CSV files, and reads them from workbooks and Parquet."""

import csv
import io
import itertools
import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from unspool.actions import checks, lerobot
from unspool.actions.checks import Floats
from unspool.actions.tables import Table, read_tables
from unspool.errors import InputError
from unspool.files import blaming, write_whole
from unspool.tables import DataFile

_SUFFIXES = (".npy", ".npz", ".csv", ".tsv", ".txt", ".xlsx")
# These match names as `_plain` gives them.
_EPISODE = re.compile(r"(episode|ep|demo|traj|trajectory)( ?(index|idx|id|number|no))?")
_CLOCK = re.compile(
    r"(t|time|time ?stamp|stamp|date|datetime|elapsed|seconds|frame|step|time ?step)"
    r"( ?(index|idx|id|number|no)| (s|sec|secs|seconds|ms|us|ns|utc))?"
)
_COUNTER = re.compile(r"|index|idx|id|row|no|unnamed \d+|task (index|id)|(field )?header (seq|stamp( \w+)?)")
_LAST_FRAME = re.compile(r"(next |is )?(dones?|terminals?|terminated|truncated|timeouts?)|is last")
_SET = re.compile(r"true|1([.,]0*)?(e\+0+)?", re.IGNORECASE)
_OUTCOME = re.compile(r"(next |is )?(rewards?|success)|is first")
_NUMBERED = re.compile(r"(arr|episode|ep|demo|traj|trajectory)?[ _-]?\d+")
_SPAN = re.compile(r"(\d+)(?:-(\d+))?")
_BOUNDARIES = ("episode_offsets", "episode_ends", "episode_lengths")
_PICKLED = np.empty(0, object)


@dataclass
class Recording:
    """Episodes of one width. `notes` say what was left out, for the user to check."""

    episodes: list[Floats]
    names: list[str] | None = None
    fps: float | None = None
    notes: list[str] = field(default_factory=list)

    def ordered_as(self, names: Sequence[str] | None) -> "Recording":
        """The named axes in that order. Only axes without names are matched by position."""
        if names is None or self.names is None or list(names) == self.names:
            return self
        have, want = [_plain(name) for name in self.names], [_plain(name) for name in names]
        if len(set(want)) < len(want) or any(have.count(name) != 1 for name in want):
            raise InputError(
                f"the data has the {len(have)} axes {', '.join(self.names)}, but the {len(want)} axes "
                f"{', '.join(names)} are expected; rename its columns to match"
            )
        order = [have.index(name) for name in want]
        extra = [name for index, name in enumerate(self.names) if index not in order]
        notes = self.notes + ([f"left out, as not among the axes: {', '.join(extra)}"] if extra else [])
        return Recording([episode[:, order] for episode in self.episodes], list(names), self.fps, notes)

    def with_axes(self, columns: Sequence[str]) -> "Recording":
        """Only the axes of those names or numbers, if there are any."""
        if not columns or not self.episodes:
            return self
        axes = _find(columns, self.names or [""] * min(episode.shape[1] for episode in self.episodes))
        names = self.names and [self.names[axis] for axis in axes]
        return replace(self, episodes=[episode[:, axes] for episode in self.episodes], names=names)

    def extend(self, other: "Recording") -> None:
        """Add the episodes of a further file or sheet."""
        other = other.ordered_as(self.names)
        width = (self.episodes or other.episodes)[0].shape[1]
        if None not in (self.fps, other.fps) and self.fps != other.fps:
            raise InputError(f"its fps is {other.fps:g}, but an earlier file's is {self.fps:g}")
        self.episodes += [checks.frames(frames, f"episode {at}", width) for at, frames in enumerate(other.episodes)]
        self.notes += [note for note in other.notes if note not in self.notes]
        self.fps, self.names = self.fps or other.fps, self.names or other.names


def read_recording(paths: Sequence[Path], columns: Sequence[str] = (), encoding: str | None = None) -> Recording:
    """The episodes of all files, and of the files in folders. `columns` are names, or numbers from 0."""
    whole = Recording([])
    for path in itertools.chain.from_iterable(map(data_files, paths)):
        with blaming(str(path)):
            for part in _read_file(path, columns, encoding):
                if not part.episodes:
                    raise InputError("it has no episodes")
                if part.names is not None and len(set(part.names)) < len(part.names):
                    part.names = None  # Names that repeat cannot be matched.
                whole.extend(part)
    return whole


def write_recording(path: Path, recording: Recording) -> None:
    """In a layout that `read_recording` reads back."""
    episodes, suffix = recording.episodes, path.suffix.lower()
    buffer = io.BytesIO()
    if suffix == ".npy":
        if len({len(episode) for episode in episodes}) > 1:
            raise InputError("episodes of different lengths do not fit in one .npy array: write .npz or .csv")
        np.save(buffer, episodes[0] if len(episodes) == 1 else np.stack(episodes))
    elif suffix == ".npz":
        rate: dict[str, Any] = {} if recording.fps is None else {"fps": recording.fps}
        np.savez(buffer, actions=np.concatenate(episodes), episode_offsets=np.cumsum([0, *map(len, episodes)]), **rate)
    elif suffix == ".csv":
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        names = recording.names or [f"axis{index}" for index in range(episodes[0].shape[1])]
        # A spreadsheet would run a name that starts like a formula.
        header = [f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name for name in names]
        several = len(episodes) > 1
        writer.writerow(["episode"] * several + header)
        for index, episode in enumerate(episodes):
            writer.writerows([index] * several + frame for frame in episode.tolist())
        buffer.write(text.getvalue().encode())
    else:
        raise InputError(f"the output must end in .npy, .npz or .csv, unlike {path}")
    write_whole(path, buffer.getvalue())


def load_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """An .npz's arrays, or an .npy's under the name `actions`. Any other file has none."""
    with path.open("rb") as file:
        try:
            if file.peek().startswith(b"\x93NUMPY"):
                return {"actions": _read_array(file)}
            if not file.peek().startswith(b"PK\x03\x04"):
                return {}
            archive = zipfile.ZipFile(file)
            members = [name for name in archive.namelist() if name.endswith(".npy")]
            return {name.removesuffix(".npy"): _read_array(archive.open(name)) for name in members}
        except (ValueError, EOFError, SyntaxError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"it is damaged: {error}") from error


def _read_array(file: IO[bytes]) -> NDArray[Any]:
    """Camera frames can fill gigabytes, and pickles can run code, so for both there is only a stand-in."""
    header = file.readline(1 << 16)
    if shape := re.search(rb"'shape': \(((?:\d+, ){3,}\d+)\)", header):
        return np.broadcast_to(np.uint8(0), [int(size) for size in shape[1].split(b",")])
    file.seek(0)
    return _PICKLED if re.search(rb"'\|O\d*'", header) else np.lib.format.read_array(file, allow_pickle=False)


def data_files(path: Path) -> list[Path]:
    """The file itself, or those of a folder that may hold episodes."""
    if not path.exists():
        raise InputError(f"there is no file {path}")
    if not path.is_dir():
        return [path]
    files = [file for file in path.iterdir() if file.suffix.lower() in _SUFFIXES and file.name[0] not in ".~"]
    if (path / lerobot.INFO).is_file():
        files = list(path.glob("data/**/[!.]*.parquet"))
    if not (files := files or list(path.glob("[!.]*.parquet"))):
        raise InputError(f"{path} has no .npy, .npz, .csv, .xlsx or .parquet files")
    return sorted(files, key=lambda file: _natural(str(file)))


def _natural(name: str) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _plain(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))


def _read_file(path: Path, columns: Sequence[str], encoding: str | None) -> list[Recording]:
    if path.suffix.lower() == ".parquet":
        return [_from_parquet(lerobot.FrameFile(path), columns)]
    if arrays := load_arrays(path):
        return [_from_archive(arrays, columns)]
    return [_from_table(table, columns) for table in read_tables(DataFile.open(path, "the file", encoding))]


def _as_axes(array: NDArray[Any], name: str, ndim: int = 2) -> Floats:
    """(frames, axes), or with an `ndim` of 3, (episodes, frames, axes). A single axis may lack the last dimension."""
    if array is _PICKLED:
        advice = "Save episodes of different lengths with np.savez(file, *episodes)"
        raise InputError(f"{name} holds pickled objects, which could run code and are not read. {advice}")
    if array.ndim not in (ndim - 1, ndim):
        raise InputError(f"{name} must have the shape ({'episodes, ' * (ndim - 2)}frames, axes), not {array.shape}")
    return checks.floats(array if array.ndim == ndim else array[..., None], name)


def _from_parquet(file: lerobot.FrameFile, columns: Sequence[str]) -> Recording:
    """`columns` are the file's own, or else axes of its actions."""
    by_name = bool(columns) and columns[0] in file.columns
    chosen = _named(columns, file.columns) if by_name else _actions(file.columns)
    if not chosen:
        raise InputError(f"it has no column named action; choose with --columns among {', '.join(file.columns)}")
    parts = {column: _as_axes(file.read(column), f"column {column}") for column in chosen}
    names = [name for column, part in parts.items() for name in _axis_names(column, part, file.axis_names(column))]
    frames = np.hstack(list(parts.values()))
    labels = file.read("episode_index") if "episode_index" in file.columns else np.zeros(len(frames))
    clock = file.read("frame_index") if "frame_index" in file.columns else np.arange(len(frames))
    order = np.lexsort((clock.ravel(), labels.ravel()))
    episodes = np.split(frames[order], _episode_cuts({"episode": labels[order].ravel().tolist()}, len(frames)))
    return Recording(episodes, names, file.fps).with_axes(() if by_name else columns)


def _from_archive(arrays: dict[str, NDArray[Any]], columns: Sequence[str]) -> Recording:
    """`columns` name arrays, or else number the axes of the array that is taken anyway."""
    fps = _archive_fps(arrays.get("fps"))
    keys = [key for key, array in arrays.items() if 1 <= array.ndim <= 3 and array.dtype.kind in "biufO"]
    keys = [key for key in keys if key not in ("fps", *_BOUNDARIES) and not _is_bookkeeping(key)]
    if keys and all(_NUMBERED.fullmatch(key) and arrays[key].ndim < 3 for key in keys):
        episodes = [_as_axes(arrays[key], key) for key in sorted(keys, key=_natural)]
        return Recording(episodes, None, fps).with_axes(columns)
    by_name = any(column in arrays or not _SPAN.fullmatch(column) for column in columns)
    chosen = _named(columns, list(arrays)) if by_name else _actions(keys) or keys
    if not chosen:
        raise InputError("it has no plain array of numbers in the shape (frames, axes) or (episodes, frames, axes)")
    if len(chosen) > 1 and not by_name:
        shapes = ", ".join(f"{key} {'(pickled)' if arrays[key] is _PICKLED else arrays[key].shape}" for key in keys)
        raise InputError(f"choose among its arrays with --columns: {shapes}")
    ndim = 3 if any(arrays[key].ndim == 3 for key in chosen) else 2
    parts = {key: _as_axes(arrays[key], key, ndim) for key in chosen}
    if len({part.shape[:-1] for part in parts.values()}) > 1:
        advice = "arrays that are episodes must be numbered, as by np.savez(file, *episodes)"
        raise InputError(f"{', '.join(chosen)} differ in their numbers of episodes or frames; {advice}")
    frames = np.concatenate(list(parts.values()), axis=-1)
    episodes = list(frames) if ndim == 3 else np.split(frames, _archive_cuts(arrays, len(frames)))
    if by_name:
        names = [name for key, part in parts.items() for name in _axis_names(key, part)]
        return Recording(episodes, names if len(chosen) > 1 else None, fps)
    unused = ", ".join(key for key in keys if key not in chosen)
    notes = [f"took {chosen[0]} and left out {unused}"] if unused else []
    return Recording(episodes, None, fps, notes).with_axes(columns)


def _actions(names: list[str]) -> list[str]:
    return [name for name in names if name.lower() in ("action", "actions")][:1]


def _named(columns: Sequence[str], names: list[str]) -> list[str]:
    return [names[index] for index in _find(columns, names, by_number=False)]


def _archive_fps(stored: Any) -> float | None:
    if stored is None or stored.size == 0:
        return None
    rates = checks.floats(stored, "fps")
    if rates.max() > 1.1 * rates.min() > 0:
        raise InputError(f"its fps runs from {rates.min():g} to {rates.max():g}: save each rate's episodes apart")
    # A rate that was measured, and so wavers, is left for the user to state.
    return None if rates.max() > rates.min() else checks.frame_rate(rates.flat[0])


def _archive_cuts(arrays: dict[str, Any], frames: int) -> Any:
    for name in _BOUNDARIES:
        if name in arrays:
            marks = checks.token_list(arrays[name], name)
            marks = np.cumsum(marks) if name == "episode_lengths" else marks
            starts_only = name == "episode_offsets" and len(marks) and marks[0] == 0 and marks[-1] < frames
            if not len(marks) or (np.diff(marks) <= 0).any() or not (marks[-1] == frames or starts_only):
                raise InputError(f"{name} does not divide the {frames} frames into episodes")
            return marks[(marks > 0) & (marks < frames)]
    columns = {name: array.ravel().tolist() for name, array in arrays.items() if array.ndim and _marks_episodes(name)}
    return _episode_cuts(columns, frames)


def _from_table(table: Table, columns: Sequence[str]) -> Recording:
    header, notes = table.names, table.notes
    if columns:
        chosen = _find(columns, header)
    else:
        # Only the first column of a header goes unnamed for being an index.
        kept = [not any(header) or (i > 0 and not name) or not _is_bookkeeping(name) for i, name in enumerate(header)]
        chosen = [index for index in table.number_columns() if kept[index]]
        skipped = [i for i, name in enumerate(header) if i not in chosen and (name or any(table.text(i)))]
        if skipped:
            listed = ", ".join(header[index] or f"column {index}" for index in skipped)
            notes.append(f"left out, as not actions: {listed} (choose with --columns)")
        if not chosen:
            raise InputError("none of its columns looks like actions; choose with --columns")
    parts = table.numbers(chosen)
    titles = [header[index] or f"axis{index}" for index in chosen]
    names = [name for title, part in zip(titles, parts, strict=True) for name in _axis_names(title, part)]
    unused = {index: name for index, name in enumerate(header) if index not in chosen}
    marks = {name: table.text(index) for index, name in unused.items() if _marks_episodes(name)}
    cuts = _episode_cuts(marks, len(table.rows))
    for index, name in unused.items():
        if _CLOCK.fullmatch(_plain(name)):
            _check_order(table, index, cuts)
    is_named = any(header[index] and not header[index].isdigit() for index in chosen)
    return Recording(np.split(np.hstack(parts), cuts), names if is_named else None, None, notes)


def _check_order(table: Table, clock: int, cuts: list[int]) -> None:
    try:
        times = table.numbers([clock])[0][:, 0]
    except InputError:  # Dates and the like are not compared.
        return
    if back := sorted(set((np.flatnonzero(np.diff(times) < 0) + 1).tolist()) - set(cuts)):
        raise InputError(
            f"time goes backwards at line {table.rows[back[0]].line}: sort the rows, or if a new episode starts "
            "there, add a column named episode"
        )


def _marks_episodes(name: str) -> bool:
    return any(pattern.fullmatch(_plain(name)) for pattern in (_EPISODE, _LAST_FRAME))


def _episode_cuts(marks: dict[str, list[Any]], frames: int) -> list[int]:
    """The frames at which episodes start, by a column of episode labels or else by flags such as `done`."""
    labels = next((values for name, values in marks.items() if _EPISODE.fullmatch(_plain(name))), None)
    if labels is None:
        flags = [values for values in marks.values() if len(values) == frames]
        ended = [any(_SET.fullmatch(str(flag)) for flag in frame) for frame in zip(*flags, strict=True)]
        # A flag may stay set for an episode's last few frames.
        return [index for index in range(1, len(ended)) if ended[index - 1] and not ended[index]]
    if len(labels) != frames:
        raise InputError(f"it has {len(labels)} episode numbers for {frames} frames")
    starts: dict[Any, int] = {}
    for index, label in enumerate(labels):
        # Where cells were merged in a spreadsheet, only an episode's first row has its label.
        if label != "" or not starts:
            if label in starts and label != next(reversed(starts)):
                raise InputError(f"the frames of episode {label} are not together: sort by episode, then by time")
            starts.setdefault(label, index)
    return list(starts.values())[1:]


def _is_bookkeeping(name: str) -> bool:
    return any(pattern.fullmatch(_plain(name)) for pattern in (_EPISODE, _CLOCK, _COUNTER, _LAST_FRAME, _OUTCOME))


def _axis_names(name: str, values: Floats, given: Sequence[str] = ()) -> list[str]:
    if len(given) == values.shape[-1]:
        return list(given)
    return [name] if values.shape[-1] == 1 else [f"{name}{index}" for index in range(values.shape[-1])]


def _find(columns: Sequence[str], names: list[str], *, by_number: bool = True) -> list[int]:
    found = []
    for column in columns:
        matches = [i for i, name in enumerate(names) if name == column] or [
            i for i, name in enumerate(names) if name and _plain(name) == _plain(column)
        ]
        if len(matches) > 1:
            raise InputError(f"several of its columns are named {column}; choose by number")
        if matches:
            found += matches
        elif by_number and (span := _SPAN.fullmatch(column)):
            first, last = int(span[1]), int(span[2] or span[1])
            if not first <= last < len(names):
                raise InputError(f"it has no column {column}: its columns are 0 to {len(names) - 1}")
            found += range(first, last + 1)
        else:
            known = ", ".join(filter(None, names)) or f"0 to {len(names) - 1}, without names"
            raise InputError(f"it has no column {column}: its columns are {known}")
    return found

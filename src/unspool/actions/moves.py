"""ActionCodec: drift-free quantised moves, merged into tokens that are learned from episodes."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unspool.actions import checks
from unspool.actions.checks import Floats, Ints
from unspool.actions.codec import ChunkShape, Codec
from unspool.actions.grid import Axis, AxisMask, Grid, resample, unwrapped, wrapped
from unspool.actions.merges import MAX_BASE_TOKENS, ShortestEncoder, learn_merges
from unspool.actions.storage import read_document, write_document
from unspool.actions.tiling import Tiling
from unspool.errors import InputError, warn, whole_number
from unspool.files import blaming

_FORMAT = "unspool action codec"
_FILE_IN_FOLDER = "action_codec.json"
_HEADROOM = 1.5
"""New episodes move faster than any that were seen; the default limit leaves room for that."""
_LONGEST_TOKEN = 16
"""In steps."""
_MAX_STEPS = 1 << 24
_ANGLE_SLACK = 0.05


class ActionCodec(Codec):
    """Absolute positions in, absolute positions out, each within its axis's tolerance. Make one with `fit` or `load`.

    A token covers a run of cells, step by step and axis by axis, so the first tokens settle the first frames.
    """

    rate: float

    def __init__(self, grid: Grid | None = None, steps_per_second: float = 0, merges: Sequence[list[int]] = ()) -> None:
        if grid is None:
            raise InputError("this codec is not fitted: make one with ActionCodec.fit or ActionCodec.load")
        self.dims, self.rate, self.tolerance = len(grid.axes), steps_per_second, grid.tolerance.copy()
        self.names = [axis.name for axis in grid.axes if axis.name is not None] or None
        self._grid = grid
        self._cells = [*([cell] for cell in range(grid.size)), *merges]
        self._tiling = Tiling([grid.axis_of[cells[0]] for cells in self._cells], list(map(len, self._cells)), self.dims)
        self._encoder = ShortestEncoder(self._cells)

    @classmethod
    def fit(
        cls,
        episodes: Iterable[ArrayLike],
        *,
        fps: float | None = None,
        tolerance: ArrayLike | None = None,
        absolute: Sequence[int | str] = (),
        wrap: Sequence[int | str] = (),
        rate: float | None = None,
        max_move: ArrayLike | None = None,
        vocab_size: int = 4096,
        names: Sequence[str] | None = None,
    ) -> Self:
        """Return a new codec for (frames, axes) episodes recorded at `fps`.

        `tolerance` and `max_move` (for one step) are numbers, or one number for each axis. Axes in `absolute` are coded
        by value, over the range seen. Those in `wrap` are angles that wrap at ±π. `rate` is the codec's own, by default
        `fps`. `vocab_size` is an upper bound.
        """
        fps = checks.frame_rate(fps)
        rate = fps if rate is None else checks.frame_rate(rate, "rate")
        vocab_size = whole_number("vocab_size", vocab_size, least=1)
        sources = _episodes(episodes)
        dims = sources[0].shape[1]
        if tolerance is None:
            raise InputError("tolerance is missing: give the largest error that each axis may have, in its own unit")
        tolerances = _positive(tolerance, "tolerance", dims)
        if names is not None and (len(names) != dims or len({str(name) for name in names}) != dims):
            raise InputError(f"names must be {dims} different names, one for each axis")
        is_absolute = _chosen_axes(absolute, "absolute", names, dims)
        wraps = _chosen_axes(wrap, "wrap", names, dims)
        _check_angles(sources, wraps, is_absolute)
        jumps = _jumps_by_a_turn(sources) & ~wraps & ~is_absolute
        for unnamed in np.flatnonzero(jumps):
            warn(f"axis {unnamed} jumps between -π and π, which wastes ids; if it is an angle, name it in wrap")
        sources = [unwrapped(source, wraps) for source in sources]
        paths = []
        for source in sources:
            if (frames := len(source) - 1) > 0:
                steps = resample(source[1:], source[0], is_absolute, jumps, frames, _step_count(frames, fps, rate))
                paths.append(np.vstack([source[0], steps]))
        if not paths:
            raise InputError("fitting needs an episode of at least two frames")
        seen = np.max([np.abs(np.diff(path, axis=0)).max(axis=0) for path in paths], axis=0)
        limits = seen * _HEADROOM if max_move is None else _positive(max_move, "max_move", dims)
        if len(fast := np.flatnonzero((seen > limits) & ~is_absolute)):
            raise InputError(f"axis {fast[0]} moves {seen[fast[0]]:g} in a step, past max_move={limits[fast[0]]:g}")
        axes = []
        for index, column in enumerate(np.concatenate(sources).T):
            name, error = None if names is None else str(names[index]), float(tolerances[index])
            if is_absolute[index]:
                axes.append(Axis.of_values(name, error, float(column.min()), float(column.max())))
            else:
                axes.append(Axis.of_moves(name, error, float(limits[index]), bool(wraps[index]), bool(jumps[index])))
        grid = Grid(axes)
        if grid.size > min(vocab_size, MAX_BASE_TOKENS):
            worst = int(grid.levels.argmax())
            label = worst if names is None else names[worst]
            raise InputError(
                f"these tolerances need {grid.size} ids before any merge ({grid.levels[worst]} for axis {label}), but "
                f"vocab_size is {vocab_size}: raise it or the tolerance, and check that no episode holds a jump"
            )
        merges = learn_merges(_windows(paths, grid), grid.size, vocab_size, _LONGEST_TOKEN * dims)
        return cls(grid, rate, merges)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        file = _file(path)
        content = read_document(file, _FORMAT, newest=3)
        # The checksum shows accidents. These checks catch a file that some other program wrote wrongly.
        with blaming(f"{file} is damaged", Exception):
            grid = _stored_grid([Axis(**fields) for fields in content["axes"]])
            for merge in content["merges"]:
                axes = grid.axis_of[checks.token_list(merge, "merges", grid.size)]
                if len(axes) < 2 or ((np.diff(axes) - 1) % len(grid.axes)).any():
                    raise InputError("a merged token has fewer than two cells, or skips an axis")
            return cls(grid, checks.frame_rate(content["rate"], "rate"), content["merges"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one JSON file; into a folder that exists or ends in a slash, as `action_codec.json`."""
        version = 3 if self._grid.jumps.any() else 2 if self._grid.wraps.any() else 1
        write_document(_file(path), _FORMAT, self._content(), version=version)

    def __repr__(self) -> str:
        return f"<ActionCodec of {self.dims} axes at {self.rate:g} Hz, {self.vocab_size} ids>"

    def _content(self) -> dict[str, Any]:
        # Version 1 has no flags. Leaving out those that are off keeps the fingerprint that older token files hold.
        axes = [{key: value for key, value in vars(axis).items() if value is not False} for axis in self._grid.axes]
        return {"rate": self.rate, "axes": axes, "merges": self._cells[self._grid.size :]}

    def _steps(self, horizon: int, fps: float | None) -> int:
        return _step_count(horizon, checks.frame_rate(fps), self.rate)

    def _horizon(self, steps: int, fps: float | None) -> int:
        fps = checks.frame_rate(fps)
        horizon = _step_count(steps, self.rate, fps)
        if any(other > 0 and self._steps(other, fps) == steps for other in (horizon - 1, horizon + 1)):
            raise InputError(
                f"more than one horizon at {fps:g} Hz makes {steps} steps at {self.rate:g} Hz, so the tokens do not "
                "say how many frames they hold; pass horizon="
            )
        return horizon

    def _start(self, start: ArrayLike | None, dims: int) -> Floats:
        if start is None and not self._grid.absolute.all():
            raise InputError("start is missing: this codec holds moves, so it needs the state before the first")
        return super()._start(start, dims)

    def _encode(self, actions: Floats, shape: ChunkShape, start: Floats) -> list[int]:
        actions = unwrapped(np.vstack([start, actions]), self._grid.wraps)[1:]
        steps = resample(actions, start, self._grid.absolute, self._grid.jumps, shape.horizon, shape.steps)
        return self._encoder.encode(self._grid.quantise(steps, start, shape.horizon))

    def _decode(self, tokens: list[int], shape: ChunkShape, start: Floats) -> Floats:
        cells = [cell for token in tokens for cell in self._cells[token]]
        ids = np.array(cells[: len(cells) - len(cells) % shape.dims], dtype=np.int64).reshape(-1, shape.dims)
        steps = self._grid.values(ids, start)
        frames = resample(steps, start, self._grid.absolute, self._grid.jumps, shape.steps, shape.horizon)
        return wrapped(frames, self._grid.wraps)

    def _errors(self, decoded: Floats, original: Floats) -> Floats:
        return wrapped(decoded - original, self._grid.wraps)


def _step_count(horizon: int, fps: float, rate: float) -> int:
    steps = max(1, math.floor(min(rate * horizon / fps, 2 * _MAX_STEPS) + 0.5))
    if steps > _MAX_STEPS:
        raise InputError(f"{horizon} frames at {fps:g} Hz are more than {_MAX_STEPS} steps at {rate:g} Hz")
    return steps


def _file(path: str | os.PathLike[str]) -> Path:
    is_folder = Path(path).is_dir() or os.fspath(path).endswith(("/", os.sep))
    return Path(path, _FILE_IN_FOLDER) if is_folder else Path(path)


def _episodes(episodes: Any) -> list[Floats]:
    if getattr(episodes, "ndim", None) == 2:
        episodes = [episodes]
    if not isinstance(episodes, Iterable):
        raise InputError("episodes must be a list of (frames, axes) arrays")
    checked: list[Floats] = []
    for index, episode in enumerate(episodes):
        checked.append(checks.frames(episode, f"episode {index}", checked[0].shape[1] if checked else None))
    if not checked:
        raise InputError("there are no episodes to fit")
    return checked


def _positive(value: ArrayLike, name: str, dims: int) -> Floats:
    array = checks.per_axis(value, name, dims)
    if len(bad := np.flatnonzero(array <= 0)):
        raise InputError(f"{name} must be positive, but is {array[bad[0]]:g} at axis {bad[0]}")
    return array


def _chosen_axes(axes: Any, argument: str, names: Sequence[str] | None, dims: int) -> NDArray[np.bool_]:
    numbers = []
    for axis in axes if isinstance(axes, Iterable) and not isinstance(axes, str) else [axes]:
        if names is not None and isinstance(axis, str) and axis in names:
            numbers.append(list(names).index(axis))
        elif isinstance(axis, int | np.integer) and not isinstance(axis, bool) and -dims <= axis < dims:
            numbers.append(int(axis) % dims)
        else:
            known = f" or one of {', '.join(names)}" if names is not None else ""
            raise InputError(f"{argument} names the axis {axis!r}, which is not a number from 0 to {dims - 1}{known}")
    return np.isin(np.arange(dims), numbers)


def _check_angles(episodes: list[Floats], wraps: AxisMask, is_absolute: AxisMask) -> None:
    largest = np.abs(np.concatenate(episodes)).max(axis=0)
    if len(both := np.flatnonzero(wraps & is_absolute)):
        raise InputError(f"axis {both[0]} is in both absolute and wrap, but only moves can wrap")
    if len(wide := np.flatnonzero(wraps & (largest > math.tau + _ANGLE_SLACK))):
        raise InputError(f"wrap is for angles in radians, but axis {wide[0]} reaches {largest[wide[0]]:g}")


def _jumps_by_a_turn(episodes: list[Floats]) -> AxisMask:
    """Such an axis may be an angle, but also a gripper or a clipped speed, which wrapping would falsify."""
    largest = np.abs(np.concatenate(episodes)).max(axis=0)
    moves = np.concatenate([np.abs(np.diff(episode, axis=0)) for episode in episodes]).max(axis=0, initial=0)
    return np.asarray((largest < math.pi + _ANGLE_SLACK) & (moves > math.tau - 10 * _ANGLE_SLACK))


def _windows(paths: list[Floats], grid: Grid) -> Iterator[Ints]:
    """Overlapping stretches, each quantised from its own start as a chunk is."""
    for path in paths:
        for first in range(0, len(path) - 1, _LONGEST_TOKEN // 2):
            steps = path[first + 1 : first + 1 + 2 * _LONGEST_TOKEN]
            yield grid.quantise(steps, path[first], len(steps))


def _stored_grid(axes: list[Axis]) -> Grid:
    for axis in axes:
        whole_number("levels", axis.levels, least=1)
        has_spacing = 0 < axis.spacing <= 2 * axis.tolerance * (1 + 1e-9) < math.inf
        has_origin = axis.levels % 2 if axis.low is None else math.isfinite(axis.low)
        wraps_rightly = axis.wraps is False or (axis.wraps is True and axis.low is None)
        has_types = isinstance(axis.name, str | None) and isinstance(axis.jumps, bool)
        if not (has_spacing and has_origin and wraps_rightly and has_types):
            raise InputError(f"an axis is impossible: {axis}")
    if not 0 < sum(axis.levels for axis in axes) <= MAX_BASE_TOKENS:
        raise InputError("it has no axes, or too many levels")
    return Grid(axes)

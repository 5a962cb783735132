"""The levels of each axis, and resampling between a source's rate and a codec's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from unspool.actions.checks import Floats, Ints
from unspool.errors import InputError

AxisMask: TypeAlias = NDArray[np.bool_]

_SHRINK = 1 - 1e-9
"""Keeps a value midway between two levels within the tolerance, whichever way the arithmetic rounds."""


@dataclass(frozen=True)
class Axis:
    """`levels` values `spacing` apart: moves centred on zero, or absolute values from `low` up."""

    name: str | None
    tolerance: float
    spacing: float
    levels: int
    low: float | None
    wraps: bool = False
    """Whether it is an angle in radians, which moves the short way round and is given within ±π."""
    jumps: bool = False
    """Whether it was seen to jump between -π and π, though it was not named as an angle."""

    @classmethod
    def of_moves(cls, name: str | None, tolerance: float, max_move: float, wraps: bool, jumps: bool) -> Self:
        spacing = 2 * tolerance * _SHRINK
        return cls(name, tolerance, spacing, 2 * max(1, _spaces(max_move, spacing)) + 1, None, wraps, jumps)

    @classmethod
    def of_values(cls, name: str | None, tolerance: float, low: float, high: float) -> Self:
        """Both ends are levels, so that a gripper's open and closed come back exactly."""
        spaces = int(high > low) if high - low <= 2 * tolerance else _spaces(high - low, 2 * tolerance * _SHRINK)
        return cls(name, tolerance, (high - low) / spaces if spaces else 2 * tolerance, spaces + 1, low)


def _spaces(span: float, spacing: float) -> int:
    # Capped, so that an absurd tolerance reaches the check of the vocabulary's size instead of overflowing.
    return math.ceil(min(span / spacing, 2.0**40))


class Grid:
    """A base id is one level of one axis; the axes' ids follow each other."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes = tuple(axes)
        self.absolute = np.array([axis.low is not None for axis in axes])
        self.wraps = np.array([axis.wraps for axis in axes])
        self.jumps = np.array([axis.jumps for axis in axes])
        self.tolerance = np.array([axis.tolerance for axis in axes])
        self.levels = np.array([axis.levels for axis in axes])
        self.size = int(self.levels.sum())
        self._spacing = np.array([axis.spacing for axis in axes])
        self._low = np.array([axis.low or 0.0 for axis in axes])
        self._lowest = np.where(self.absolute, 0, -(self.levels // 2))
        self._zero_id = np.cumsum(self.levels) - self.levels - self._lowest

    @cached_property
    def axis_of(self) -> Ints:
        """By base id. It is made only once `size` has been checked."""
        return np.repeat(np.arange(len(self.axes)), self.levels)

    def quantise(self, steps: Floats, start: Floats, horizon: int) -> Ints:
        """Base ids for (steps, axes) values. `horizon` only lets an error name the source's frame."""
        origin = np.where(self.absolute, self._low, start)
        # Positions are rounded, and moves are their differences: errors cannot add up.
        with np.errstate(over="ignore", invalid="ignore"):
            places = np.floor((steps - origin) / self._spacing + 0.5)
            nearest = np.clip(places, 0, self.levels - 1)
            moves = np.diff(places, axis=0, prepend=0)
            missed = (places != nearest) & (np.abs(origin + nearest * self._spacing - steps) > self.tolerance)
        if len(wrong := np.argwhere(np.where(self.absolute, missed, ~(np.abs(moves) <= -self._lowest)))):
            step, axis = wrong[0]
            frame = -(-(step + 1) * horizon // len(steps)) - 1
            raise self._past_limit(frame, axis, steps[step, axis], steps[step - 1, axis] if step else start[axis], step)
        ids: Ints = np.where(self.absolute, nearest, moves).astype(np.int64) + self._zero_id
        return ids

    def values(self, ids: Ints, start: Floats) -> Floats:
        levels = ids - self._zero_id
        places = np.where(self.absolute, levels, np.cumsum(levels, axis=0))
        values: Floats = np.where(self.absolute, self._low, start) + places * self._spacing
        return values

    def _past_limit(self, frame: int, index: int, value: float, before: float, step: int) -> InputError:
        axis = self.axes[index]
        where = f"frame {frame}, axis {index}" + (f" ({axis.name})" if axis.name else "")
        if axis.low is not None:
            high = axis.low + (axis.levels - 1) * axis.spacing
            return InputError(f"{where}: {value:g} is outside the codec's range, {axis.low:g} to {high:g}")
        return InputError(
            f"{where}: a move of {value - before:g}{'' if step else ' from start'} is past the codec's limit of "
            f"{axis.levels // 2 * axis.spacing:g} a step; fit it with a larger max_move if the move is real"
        )


def unwrapped(path: Floats, wraps: NDArray[np.bool_]) -> Floats:
    """The same motion, in which the angles that wrap never jump by a turn."""
    return np.where(wraps, np.unwrap(path, axis=0), path) if wraps.any() else path


def wrapped(values: Floats, wraps: NDArray[np.bool_]) -> Floats:
    is_outside = wraps & (np.abs(values) > math.pi)
    return np.where(is_outside, (values + math.pi) % math.tau - math.pi, values)


def resample(known: Floats, start: Floats, absolute: AxisMask, jumps: AxisMask, total: int, wanted: int) -> Floats:
    """Turn `total` frames into `wanted` over the same time, as far as the first few, `known`, settle them.

    `start` is one frame before the first, and the last frames coincide. Absolute axes take the nearest frame, since
    half-way between open and closed is not a gripper command. Axes in `jumps` do so across a jump, or an angle would
    swing through zero.
    """
    if total == wanted:
        return known
    path = np.vstack([start, known])
    before, rest = np.divmod(np.arange(1, len(known) * wanted // total + 1) * total, wanted)
    after = before + (rest > 0)
    nearest = np.where(2 * rest > wanted, after, before)
    moves = path[after] - path[before]
    between = path[before] + moves * (rest / wanted)[:, None]
    between = np.where(jumps & (np.abs(moves) > math.pi), path[nearest], between)
    return np.where(absolute, path[np.maximum(nearest, 1)], between)

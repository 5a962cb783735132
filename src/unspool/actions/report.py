"""How well a codec did on some episodes: error, compression and a plot."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from unspool.actions.checks import Floats
from unspool.actions.codec import Codec
from unspool.errors import InputError, escaped
from unspool.files import check_plot, write_whole

_MAX_PLOTTED_AXES = 32


@dataclass
class Report:
    decoded: Sequence[Floats]
    tokens: int
    names: Sequence[str] | None
    fps: float | None
    original: Sequence[Floats] | None
    codec: Codec

    def __post_init__(self) -> None:
        if self.original is not None and [e.shape for e in self.original] != [e.shape for e in self.decoded]:
            raise InputError(f"the reference has {_size(self.original)}, but the tokens hold {_size(self.decoded)}")

    def __str__(self) -> str:
        tolerance = self.codec.tolerance
        lines = [f"{_size(self.decoded)}: {self._compression()}"]
        if self.original is not None:
            errors = np.abs(np.concatenate(self._errors()))
            columns = {"max error": errors.max(axis=0), "rms error": np.sqrt((errors**2).mean(axis=0))}
            if tolerance is not None:
                columns["tolerance"] = tolerance
            width = max(len(label) for label in ["axis", *self._labels()])
            lines.append(f"{'axis':<{width}}" + "".join(f"{title:>12}" for title in columns))
            for axis, label in enumerate(self._labels()):
                lines.append(f"{label:<{width}}" + "".join(f"{values[axis]:>12.4g}" for values in columns.values()))
            if tolerance is not None and (past := int((errors > tolerance).any(axis=1).sum())):
                lines.append(f"{past:,} frames are past the tolerance, which holds only at the codec's own rate")
        return "\n".join(lines)

    def plot(self, path: Path) -> None:
        """The episode with the largest error: each axis's motion, and beside it the error."""
        check_plot(path)
        from matplotlib.figure import Figure

        errors, tolerance = self._errors(), self.codec.tolerance
        scale = 1 if tolerance is None else tolerance
        index = int(np.argmax([np.abs(error / scale).max() for error in errors])) if errors else 0
        decoded, labels = self.decoded[index], self._labels()[:_MAX_PLOTTED_AXES]
        time = np.arange(len(decoded)) / (self.fps or 1)
        figure = Figure(figsize=(10, 1.2 + 0.8 * len(labels)), layout="constrained")
        panels = figure.subplots(len(labels), 2 if errors else 1, sharex=True, squeeze=False)
        for axis, (label, row) in enumerate(zip(labels, panels, strict=True)):
            if self.original is not None:
                row[0].plot(time, self.original[index][:, axis], color="0.75", linewidth=3, label="original")
                row[1].plot(time, errors[index][:, axis], color="tab:red", linewidth=0.8)
                if tolerance is not None:
                    row[1].axhspan(-tolerance[axis], tolerance[axis], color="0.92", zorder=0)
            row[0].plot(time, decoded[:, axis], color="tab:blue", linewidth=1, label="decoded")
            row[0].set_ylabel(label, rotation=0, ha="right", va="center", parse_math=False)
        panels[0, 0].legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, borderaxespad=0)
        if errors:
            panels[0, 1].set_title("error" if tolerance is None else "error, with the tolerance shaded", size=10)
        for panel in panels[-1]:
            panel.set_xlabel("seconds" if self.fps else "frame")
        which = "the episode with the largest error" if errors else "the first episode"
        figure.suptitle(self._compression() + (f"; shown is {which}" if len(self.decoded) > 1 else ""), size=11)
        image = io.BytesIO()
        figure.savefig(image, format=path.suffix[1:].lower(), dpi=90)
        write_whole(path, image.getvalue())

    def _errors(self) -> list[Floats]:
        return [] if self.original is None else list(map(self.codec._errors, self.decoded, self.original))

    def _labels(self) -> list[str]:
        return [escaped(str(label)) for label in self.names or range(self.decoded[0].shape[1])]

    def _compression(self) -> str:
        cells = sum(episode.size for episode in self.decoded)
        return f"{cells:,} values in {self.tokens:,} tokens, {cells / self.tokens:.2f} a token"


def _size(episodes: Sequence[Floats]) -> str:
    count = "1 episode" if len(episodes) == 1 else f"{len(episodes):,} episodes"
    return f"{count}, {sum(map(len, episodes)):,} frames of {episodes[0].shape[1]} axes"

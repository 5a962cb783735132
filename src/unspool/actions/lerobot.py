"""Reads LeRobot data sets: Parquet files with a row for each frame, and `meta/info.json` above them."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unspool.actions import checks
from unspool.actions.storage import read_json
from unspool.errors import InputError
from unspool.tables import DataFile

INFO = Path("meta", "info.json")
_DEPTH = 3
"""A file lies in data/chunk-000/."""


class FrameFile:
    """Columns are read one by one, as others may hold camera frames."""

    def __init__(self, path: Path) -> None:
        self._file = DataFile(path, "it", "parquet")
        with self._file.parquet() as file:
            self.columns: list[str] = file.schema_arrow.names
        # Not resolved: in the Hub's cache, the file is a link that leads out of its data set.
        infos = (folder / INFO for folder in path.absolute().parents[:_DEPTH])
        self._info = next((read_json(info) for info in infos if info.is_file()), None)

    @property
    def fps(self) -> float | None:
        fps = _lookup(self._info, "fps")
        return None if fps is None else checks.frame_rate(fps, f"the fps in {INFO}")

    def axis_names(self, column: str) -> list[str]:
        names = _lookup(self._info, "features", column, "names")
        if isinstance(names, dict):  # Older data sets group them, as {"motors": [...]}.
            names = list(names.values())
        if not isinstance(names, list):
            return []
        return [str(name) for group in names for name in (group if isinstance(group, list) else [group])]

    def read(self, column: str) -> NDArray[Any]:
        """(rows, axes) for a column of lists, else (rows,). A missing number becomes NaN."""
        with self._file.parquet() as file:
            cells = file.read([column]).column(0).combine_chunks()
        if cells.null_count:
            row = cells.is_null().to_pylist().index(True)
            raise InputError(f"row {row}, column {column}: the cell is empty")
        if not hasattr(cells, "value_lengths"):
            return np.asarray(cells.to_numpy(zero_copy_only=False))
        lengths = cells.value_lengths().to_numpy()
        if len(uneven := np.flatnonzero(lengths != lengths[:1])):
            raise InputError(f"row {uneven[0]}, column {column}: {lengths[uneven[0]]} numbers, not {lengths[0]}")
        return np.reshape(cells.flatten().to_numpy(zero_copy_only=False), (len(lengths), lengths.max(initial=0)))


def _lookup(document: Any, *keys: str) -> Any:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document

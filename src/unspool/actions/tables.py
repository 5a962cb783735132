"""Finds the frames and their header in a table of numbers, as spreadsheets, pandas and NumPy write it."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from unspool.actions.checks import Floats
from unspool.errors import InputError
from unspool.tables import SEPARATORS, DataFile, Record, cell_text, width_of

_TRUTH = {"true": "1", "false": "0"}
_NUMBER_LIKE = re.compile(r"[\[(]?\s*[-+\u2212]?([.,]?\d|(nan|inf|infinity|true|false)$)", re.IGNORECASE)
_WHOLE_CELL = re.compile(r"[-+\u2212]?(\d{1,3}([.,]\d{3})+|\d*)([.,]\d*)?([eE][-+]?\d+)?|\[[^\]]*\]")
_MISSING = re.compile(r"nan|inf|n/?a|null|none|#(n/a|div/0!|value!|ref!|name\?|num!|null!)|#{2,}|=.+", re.IGNORECASE)
"""What stands in place of a number. The last is a formula that was never computed."""
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum:?|mean:?|average:?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclass
class Table:
    """Rows of one width. Without a header, the names are empty."""

    names: list[str]
    rows: list[Record]
    notes: list[str]

    def text(self, column: int) -> list[str]:
        return [row.cells[column] for row in self.rows]

    def number_columns(self) -> list[int]:
        """Even faulty or empty ones: a column of actions must raise, not be skipped as text."""
        texts = [self.text(column) for column in range(len(self.names))]
        found = [column for column, cells in enumerate(texts) if _are_numbers(cells)]
        empty = [column for column, cells in enumerate(texts) if all(map(_MISSING.fullmatch, filter(None, cells)))]
        # Without a name, an empty column at the edge is only a margin.
        inner = range(min(found, default=0), max(found, default=0))
        return sorted({*found, *(column for column in empty if self.names[column] or column in inner)})

    def numbers(self, columns: Sequence[int]) -> list[Floats]:
        """(rows, n) for each column: n is 1, unless its cells are lists such as `[0.1, 0.2]`."""
        _check_commas([cell for column in columns for cell in self.text(column) if not cell.startswith("[")])
        return [self._column(column) for column in columns]

    def _column(self, column: int) -> Floats:
        cells = self.text(column)
        values: list[list[float]] = []
        for row, cell in zip(self.rows, cells, strict=True):
            where = f"line {row.line}, column {self.names[column] or column}"
            is_list = cell.startswith("[") and cell.endswith("]")
            parts = re.split(r"[,\s]+", cell[1:-1].strip()) if is_list else [cell]
            try:
                values.append([_number(part) for part in parts])
            except ValueError:
                problem = f"{cell!r} is not a number" if cell else "the cell is empty"
                if not any(cells):
                    problem += ", as is the whole column; choose the others with --columns if it is no axis"
                raise InputError(f"{where}: {problem}") from None
            if len(values[-1]) != len(values[0]):
                raise InputError(f"{where}: {len(values[-1])} numbers, not {len(values[0])}")
            if not all(map(math.isfinite, values[-1])):
                raise InputError(f"{where}: {cell!r} is NaN or infinite")
        return np.array(values)


def read_tables(file: DataFile) -> list[Table]:
    """A text file's table. Of a workbook, the sheet with the most numbers and all others that have its header."""
    readings = replace(file, spaced=True).readings(SEPARATORS + " ")
    best = max(readings, key=_digits_in_numbers, default=file)
    table = _read_table(best)
    if file.kind != "xlsx":
        return [table]
    tables = []
    for sheet in readings:
        head = [[cell_text(cell).strip() for cell in cells[: width_of(cells)]] for _, cells in sheet.head()]
        if sheet == best:
            tables.append(table)
        elif table.names in head[:-1]:
            tables.append(_read_table(sheet))
        elif head:
            reason = f"which has no frames under the header of {best.sheet}"
            table.notes.append(f"left out the sheet {sheet.sheet}, {reason}")
    return tables


def _read_table(file: DataFile) -> Table:
    rows, comments = [], []
    for line, given in file.records():
        cells = [cell_text(cell).strip() for cell in given]
        # A header's first column may be named #, and a spreadsheet's errors start with one.
        names_a_column = cells[0] == "#" and file.separator != " "
        if cells[0].startswith("#") and not names_a_column and not _MISSING.fullmatch(cells[0]):
            comments.append(Record(line, list(filter(None, [cells[0].lstrip("# "), *cells[1:]]))))
        else:
            rows.append(Record(line, cells))
    counts = [_count_numbers(row) for row in rows[:200]]
    if not any(counts):
        raise InputError("it has no rows of numbers")
    usual = Counter(count for count in counts if count).most_common(1)[0][0]
    first_whole = next(index for index, count in enumerate(counts) if count >= usual)
    width = len(rows[first_whole].cells)
    # The first frame may itself be faulty, so only a header makes the rows with numbers above it into titles.
    headers = [index for index in range(first_whole) if not counts[index] and _could_head(rows[index], usual)]
    # A second header row holds units or groups, whose cells repeat.
    best = max(reversed(headers) if usual == 1 else headers, key=lambda i: len(set(rows[i].cells) - {""}), default=0)
    begin = next(index for index in range(best, len(counts)) if counts[index])
    names, notes = [], []
    if headers:
        names = rows[best].cells
        notes += [f"skipped line {row.line}, which is not a frame" for row in rows[best + 1 : begin]]
    elif _is_numbering(rows[begin:]):
        names, begin = rows[begin].cells, begin + 1
        notes.append(f"took line {rows[begin - 1].line} for a header: it numbers the columns")
    elif above := [row for row in comments if row.line < rows[begin].line and len(row.cells) == width]:
        names = above[-1].cells if not _count_numbers(above[-1]) else []
    return _rectangle(names, [row for row in rows[begin:] if row.cells != names], notes)


def _digits_in_numbers(file: DataFile) -> int:
    """The right separator, or sheet, leaves the most digits in cells that are numbers."""
    head = file.head()
    if file.kind == "text" and file.separator != "," and 2 * sum(len(row.cells) > 1 for row in head) <= len(head):
        return -1
    cells = (cell_text(cell).strip() for row in head for cell in row.cells)
    return sum(len(re.findall(r"\d", cell)) for cell in cells if _WHOLE_CELL.fullmatch(cell))


def _count_numbers(row: Record) -> int:
    """A row of missing values counts too: it is a faulty frame, and must not pass for a title."""
    if all(_MISSING.fullmatch(cell) for cell in row.cells if cell):
        return _filled(row)
    return sum(_NUMBER_LIKE.match(cell) is not None for cell in row.cells)


def _filled(row: Record) -> int:
    return sum(cell != "" for cell in row.cells)


def _could_head(row: Record, columns: int) -> bool:
    """An index column may lack a name."""
    return len(row.cells) >= columns and _filled(row) >= max(columns - 1, min(columns, 2))


def _is_numbering(rows: list[Record]) -> bool:
    """pandas heads an array's columns 0, 1, 2, ..., and writes every float with a decimal mark."""
    cells = rows[0].cells[1:] if rows[0].cells[0] == "" else rows[0].cells
    if len(rows) < 2 or cells != [str(index) for index in range(len(cells))]:
        return False
    return len(cells) >= 3 or rows[0].cells[0] == "" or all(re.search(r"[.,]", cell) for cell in rows[1].cells)


def _rectangle(names: list[str], rows: list[Record], notes: list[str]) -> Table:
    width = width_of(names) or Counter(width_of(row.cells) for row in rows).most_common(1)[0][0]
    for line, cells in rows:
        if width_of(cells) > width:
            raise InputError(f"line {line} has {width_of(cells)} columns, but the table has {width}")
        if _SUMMARY.fullmatch(label := next(filter(None, cells), "")):
            raise InputError(f"line {line} is a summary ({label!r}), not a frame; remove it")
    padded = [Record(line, (cells + [""] * width)[:width]) for line, cells in rows]
    return Table((names + [""] * width)[:width], padded, notes)


def _are_numbers(cells: list[str]) -> bool:
    numbers = [cell for cell in cells if _NUMBER_LIKE.match(cell)]
    return 2 * len(numbers) > len(cells) or any(map(_WHOLE_CELL.fullmatch, numbers))


def _check_commas(cells: list[str]) -> None:
    """A comma is read as a decimal mark, so it must be the only kind, and must not group thousands."""
    commas = [cell for cell in cells if "," in cell]
    if commas and (point := next((cell for cell in cells if "." in cell), None)):
        raise InputError(f"it mixes decimal marks or groups thousands, as in {point!r} and {commas[0]!r}")
    if commas and all(map(_THOUSANDS.fullmatch, commas)):
        raise InputError(f"the comma in {commas[0]!r} may mark decimals or thousands: save it with decimal points")


def _number(text: str) -> float:
    return float(_TRUTH.get(text.lower(), text).replace("\u2212", "-").replace(",", "."))

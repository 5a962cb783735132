"""Reads a table of numbers from text, as spreadsheets, pandas and NumPy write it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from unspool.actions.checks import Floats
from unspool.errors import InputError
from unspool.files import encoding_of

_TRUTH = {"true": "1", "false": "0"}
_NUMBER_LIKE = re.compile(r"[\[(]?\s*[-+\u2212]?([.,]?\d|(nan|inf|infinity|true|false)$)", re.IGNORECASE)
_WHOLE_CELL = re.compile(r"[-+\u2212]?(\d{1,3}([.,]\d{3})+|\d*)([.,]\d*)?([eE][-+]?\d+)?|\[[^\]]*\]")
MISSING = re.compile(r"nan|inf|n/?a|null|none|#(n/a|div/0!|value!|ref!|name\?|num!|null!)|#{2,}", re.IGNORECASE)
_COMMENT = re.compile(r"\s*#(?!N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|#+[,;\t|])")
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum:?|mean:?|average:?", re.IGNORECASE)
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+") for mark in ",."}
_SPACED_GROUP = re.compile(r"(?<=\d)['\u2019\u00a0\u202f](?=\d{3}(?!\d))")


class TableRow(NamedTuple):
    line: int
    cells: list[str]


@dataclass
class Table:
    """Rows of one width. `names` is None without a header."""

    names: list[str] | None
    rows: list[TableRow]
    notes: list[str] = field(default_factory=list)

    @property
    def width(self) -> int:
        return len(self.rows[0].cells)

    def text(self, column: int) -> list[str]:
        return [row.cells[column] for row in self.rows]

    def holds_numbers(self, column: int) -> bool:
        """Even faulty ones: a column of actions must raise, not be skipped as text."""
        if not all(not cell or MISSING.fullmatch(cell) for cell in self.text(column)):
            return self._has_numbers(column)
        if (self.names and self.names[column]) or self._has_numbers(column):
            return True
        # Without a name, an empty column at the edge is only a margin.
        before, after = range(column), range(column + 1, self.width)
        return any(map(self._has_numbers, before)) and any(map(self._has_numbers, after))

    def _has_numbers(self, column: int) -> bool:
        cells = [cell for cell in self.text(column) if cell and _NUMBER_LIKE.match(cell)]
        return 2 * len(cells) > len(self.rows) or any(_WHOLE_CELL.fullmatch(cell) for cell in cells)

    def numbers(self, columns: Sequence[int]) -> list[Floats]:
        """(rows, n) for each column: n is 1, unless its cells are lists such as `[0.1, 0.2]`."""
        texts = [self.text(column) for column in columns]
        decimal = _decimal_mark([cell for cells in texts for cell in cells if not cell.startswith("[")])
        return [self._column(column, cells, decimal) for column, cells in zip(columns, texts, strict=True)]

    def _column(self, column: int, cells: list[str], decimal: str) -> Floats:
        values: list[list[float]] = []
        for row, cell in zip(self.rows, cells, strict=True):
            try:
                if cell.startswith("[") and cell.endswith("]"):
                    values.append([_number(part, ".") for part in re.split(r"[,\s]+", cell[1:-1].strip())])
                else:
                    values.append([_number(cell, decimal)])
            except ValueError:
                problem = f"{cell!r} is not a number" if cell else "the cell is empty"
                if not any(cells):
                    problem += ", as is the whole column; choose the others with --columns if it is no axis"
                raise InputError(f"{self._where(row, column)}: {problem}") from None
            if len(values[-1]) != len(values[0]):
                raise InputError(f"{self._where(row, column)}: {len(values[-1])} numbers, not {len(values[0])}")
        array = np.array(values)
        if len(bad := np.flatnonzero(~np.isfinite(array).all(axis=1))):
            raise InputError(f"{self._where(self.rows[bad[0]], column)}: {cells[bad[0]]!r} is NaN or infinite")
        return array

    def _where(self, row: TableRow, column: int) -> str:
        return f"line {row.line}, column {self.names[column] if self.names and self.names[column] else column}"


def table_text(data: bytes) -> str:
    """Letters are only labels here, so one that cannot be read does no harm."""
    text = data.decode(encoding_of(io.BytesIO(data)), errors="replace")
    if "\0" in text:
        raise InputError("it is neither .npy, .npz nor text")
    return text.rstrip("\x1a")


def read_table(data: bytes) -> Table:
    rows, comments = _split(table_text(data))
    counts = [_count_numbers(row) for row in rows[:200]]
    if not any(counts):
        raise InputError("it has no rows of numbers")
    usual = Counter(count for count in counts if count).most_common(1)[0][0]
    first_whole = next(index for index, count in enumerate(counts) if count >= usual)
    width = len(rows[first_whole].cells)
    # The first frame may itself be faulty, so only a header makes the rows with numbers above it into titles.
    headers = [index for index in range(first_whole) if not counts[index] and _could_head(rows[index], usual)]
    begin = next(index for index in range(headers[0] if headers else 0, len(counts)) if counts[index])
    names, notes = None, []
    if headers:
        # A second header row holds units or groups, whose cells repeat.
        best = max(reversed(headers) if usual == 1 else headers, key=lambda i: len(set(rows[i].cells) - {""}))
        names = rows[best].cells
        begin = next(index for index in range(best, len(counts)) if counts[index])
        notes += [f"skipped line {row.line}, which is not a frame" for row in rows[best + 1 : begin]]
    elif _is_numbering(rows[begin:]):
        names, begin = rows[begin].cells, begin + 1
        notes.append(f"took line {rows[begin - 1].line} for a header: it numbers the columns")
    elif above := [row for row in comments if row.line < rows[begin].line and len(row.cells) == width]:
        names = above[-1].cells if not _count_numbers(above[-1]) else None
    body = [row for row in rows[begin:] if row.cells != names]
    while len(body) > 1 and _is_footer(body[-1], usual):
        notes.append(f"skipped line {body.pop().line}, which is not a frame")
    return _rectangle(names, body, notes)


def _split(text: str) -> tuple[list[TableRow], list[TableRow]]:
    """The rows that hold something, and apart from them those that start with #."""
    lines = io.StringIO(text, newline=None).readlines()
    declared = re.fullmatch(r'"?sep=(.)"?', lines[0].strip("\n ")) if lines else None
    if declared:
        lines[0] = "\n"
    commented = {number: line.lstrip("# ") for number, line in enumerate(lines, 1) if _COMMENT.match(line)}
    if commented and re.match(r"#[,;\t|]", lines[min(commented) - 1]):  # A header whose first column is named #.
        del commented[min(commented)]
    lines = ["\n" if number in commented else line for number, line in enumerate(lines, 1)]
    try:
        delimiter = declared[1] if declared else _delimiter([line for line in lines if line.strip()][:100])
        comments = [
            TableRow(number, row.cells) for number, line in commented.items() for row in _parse([line], delimiter)
        ]
        return _parse(lines, delimiter), comments
    except csv.Error as error:
        raise InputError(f"it is not a table: {error}") from error


def _delimiter(sample: list[str]) -> str:
    """The one that leaves the most digits in cells that are numbers."""

    def fit(delimiter: str) -> tuple[int, bool]:
        rows = _parse(sample, delimiter)
        whole = sum(len(re.findall(r"\d", cell)) for row in rows for cell in row.cells if _WHOLE_CELL.fullmatch(cell))
        return whole, 2 * sum(len(row.cells) > 1 for row in rows) > len(rows)

    # Ties go to the first, so the comma comes late: it may be the decimal mark.
    fits = {delimiter: fit(delimiter) for delimiter in "\t;|, "}
    best = max(fits, key=fits.__getitem__)
    return best if fits[best][1] else ","


def _parse(lines: list[str], delimiter: str) -> list[TableRow]:
    if delimiter == " ":
        lines = [line.strip() for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = (TableRow(reader.line_num, [cell.strip().strip("\ufeff\u200b") for cell in cells]) for cells in reader)
    return [row for row in rows if any(row.cells)]


def _count_numbers(row: TableRow) -> int:
    """A row of missing values counts too: it is a faulty frame, and must not pass for a title."""
    if all(MISSING.fullmatch(cell) for cell in row.cells if cell):
        return _filled(row)
    return sum(_NUMBER_LIKE.match(cell) is not None for cell in row.cells)


def _filled(row: TableRow) -> int:
    return sum(cell != "" for cell in row.cells)


def _could_head(row: TableRow, columns: int) -> bool:
    """An index column may lack a name."""
    return len(row.cells) >= columns and _filled(row) >= max(columns - 1, min(columns, 2))


def _is_numbering(rows: list[TableRow]) -> bool:
    """pandas heads an array's columns 0, 1, 2, ..., and writes every float with a decimal mark."""
    cells = rows[0].cells[1:] if rows[0].cells[0] == "" else rows[0].cells
    if len(rows) < 2 or cells != [str(index) for index in range(len(cells))]:
        return False
    return len(cells) >= 3 or rows[0].cells[0] == "" or all(re.search(r"[.,]", cell) for cell in rows[1].cells)


def _is_footer(row: TableRow, usual: int) -> bool:
    first = next(cell for cell in row.cells if cell)
    return bool(_SUMMARY.fullmatch(first)) or (
        usual > 1 and _filled(row) == 1 and re.search(r"[^\W\d]{3}", first) is not None
    )


def _rectangle(names: list[str] | None, rows: list[TableRow], notes: list[str]) -> Table:
    def length(cells: list[str]) -> int:
        return max(index for index, cell in enumerate(cells) if cell) + 1

    width = length(names) if names else Counter(length(row.cells) for row in rows).most_common(1)[0][0]
    for row in rows:
        if length(row.cells) > width:
            raise InputError(f"line {row.line} has {length(row.cells)} columns, but the table has {width}")
    padded = [TableRow(row.line, (row.cells + [""] * width)[:width]) for row in rows]
    return Table(names[:width] if names else None, padded, notes)


def _decimal_mark(cells: list[str]) -> str:
    commas = [cell for cell in cells if "," in cell]
    if not commas:
        return "."
    # The last mark in a number is its decimal mark, unless it could just as well group thousands.
    witnesses = {}
    for cell in cells:
        mark = max(",.", key=cell.rfind)
        if mark in cell and _WHOLE_CELL.fullmatch(cell) and not _GROUPED[mark].fullmatch(cell):
            witnesses[mark] = cell
    if len(witnesses) == 2:
        raise InputError(f"it mixes decimal marks, as in {witnesses['.']!r} and {witnesses[',']!r}")
    if not witnesses and any(_GROUPED[","].fullmatch(cell) for cell in commas):
        raise InputError(f"the comma in {commas[0]!r} may mark decimals or thousands: save it with decimal points")
    return next(iter(witnesses), ".")


def _number(cell: str, decimal: str) -> float:
    if decimal == ".":
        try:
            return float(cell)
        except ValueError:
            pass
    text = _SPACED_GROUP.sub("", _TRUTH.get(cell.lower(), cell).replace("\u2212", "-"))
    group = "," if decimal == "." else "."
    whole, mark, fraction = text.partition(decimal)
    if group in fraction or (group in whole and not _GROUPED[group].fullmatch(whole)):
        raise ValueError(cell)
    return float(whole.replace(group, "") + ("." if mark else "") + fraction)

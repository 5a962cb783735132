"""Finds the frames and their header in a table of numbers, as spreadsheets, pandas and NumPy write it."""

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
MISSING = re.compile(r"nan|inf|n/?a|null|none|#(n/a|div/0!|value!|ref!|name\?|num!|null!)|#{2,}", re.IGNORECASE)
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum:?|mean:?|average:?", re.IGNORECASE)
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+") for mark in ",."}
_SPACED_GROUP = re.compile(r"(?<=\d)['\u2019\u00a0\u202f](?=\d{3}(?!\d))")


@dataclass
class Table:
    """Rows of one width. `names` is None without a header."""

    names: list[str] | None
    rows: list[Record]
    notes: list[str]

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

    def _where(self, row: Record, column: int) -> str:
        return f"line {row.line}, column {self.names[column] if self.names and self.names[column] else column}"


def read_table(file: DataFile) -> Table:
    readings = replace(file, spaced=True).readings(SEPARATORS + " ")
    file = max(readings, key=_digits_in_numbers, default=file)
    rows, comments = [], []
    for line, given in file.records():
        cells = [cell_text(cell).strip() for cell in given]
        # A header's first column may be named #, and a spreadsheet's errors start with one.
        names_a_column = cells[0] == "#" and file.separator != " "
        if cells[0].startswith("#") and not names_a_column and not MISSING.fullmatch(cells[0]):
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


def _digits_in_numbers(file: DataFile) -> int:
    """The right separator, or sheet, leaves the most digits in cells that are numbers."""
    head = file.head()
    if file.kind == "text" and file.separator != "," and 2 * sum(len(row.cells) > 1 for row in head) <= len(head):
        return -1
    cells = (cell_text(cell).strip() for row in head for cell in row.cells)
    return sum(len(re.findall(r"\d", cell)) for cell in cells if _WHOLE_CELL.fullmatch(cell))


def _count_numbers(row: Record) -> int:
    """A row of missing values counts too: it is a faulty frame, and must not pass for a title."""
    if all(MISSING.fullmatch(cell) for cell in row.cells if cell):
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


def _is_footer(row: Record, usual: int) -> bool:
    first = next(cell for cell in row.cells if cell)
    return bool(_SUMMARY.fullmatch(first)) or (
        usual > 1 and _filled(row) == 1 and re.search(r"[^\W\d]{3}", first) is not None
    )


def _rectangle(names: list[str] | None, rows: list[Record], notes: list[str]) -> Table:
    width = width_of(names) if names else Counter(width_of(row.cells) for row in rows).most_common(1)[0][0]
    for row in rows:
        if width_of(row.cells) > width:
            raise InputError(f"line {row.line} has {width_of(row.cells)} columns, but the table has {width}")
    padded = [Record(row.line, (row.cells + [""] * width)[:width]) for row in rows]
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

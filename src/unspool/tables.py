"""The one reader of users' tables: text with separators, Excel workbooks and Parquet."""

import csv
import gzip
import io
import json
import math
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import dropwhile, islice
from pathlib import Path
from typing import IO, Any, NamedTuple, Self, cast

from unspool.encoding import encoding_of, unicode_form
from unspool.errors import InputError, require
from unspool.files import blaming

SEPARATORS = "\t;|,"
"""The first wins a tie, so the comma comes last: it may be a decimal mark."""
MAX_WORKBOOK_BYTES = 256_000_000
"""Unpacked. A workbook keeps its strings in one list, which must be read whole."""
MAX_SHEET_ROWS = 2**20
_NO_WORKBOOK = "is damaged, or is not an .xlsx workbook"
_HEAD_ROWS = 100
_QUOTED = re.compile(r'(?<![^\s;|,])"((?:[^"]|"")*+)"')
"""A quote opens only at the start of a cell."""


class Record(NamedTuple):
    line: int
    cells: list[Any]


class Formula(str):
    """A workbook's formula that no spreadsheet has computed, so that the file holds no value for it."""


@dataclass(frozen=True)
class DataFile:
    """A file that can be read any number of times in bounded memory, and one way to cut it into cells."""

    path: Path
    name: str
    kind: str
    """text, xlsx or parquet."""
    encoding: str = ""
    sheet: str = ""
    separator: str = ""
    """Empty for a table of one column."""
    spaced: bool = False
    """Whether spaces after a separator are dropped."""
    is_computed: bool = True
    """False for a workbook that asks to be computed when it is opened. Its writer may have put 0 for each formula."""

    @classmethod
    def open(cls, path: Path, name: str, encoding: str | None = None) -> Self:
        with _unzipped(path, name) as file:
            opening = file.read(4096)
            file.seek(0)
            if opening.startswith(b"PAR1\x15"):
                return cls(path, name, "parquet")
            if opening.startswith(b"PK\x03\x04"):
                return cls._open_workbook(path, name)
            if opening.startswith(b"\xd0\xcf\x11\xe0"):
                raise InputError(f"{name} is an old or encrypted workbook; save it as .xlsx without a password")
            if (
                encoding is None
                and opening.decode(unicode_form(opening), "replace").count("\0") > 1 + len(opening) / 50
            ):
                raise InputError(f"{name} is neither text, a workbook nor Parquet")
            return cls(path, name, "text", encoding_of(file, name, encoding))

    @classmethod
    def _open_workbook(cls, path: Path, name: str) -> Self:
        with blaming(f"{name} {_NO_WORKBOOK}", Exception), zipfile.ZipFile(path) as archive:
            size = sum(part.file_size for part in archive.infolist())  # zipfile never unpacks more than is declared.
            if size <= MAX_WORKBOOK_BYTES:
                settings = b"".join(archive.read(part) for part in archive.namelist() if part.endswith("workbook.xml"))
                return cls(path, name, "xlsx", is_computed=b'fullCalcOnLoad="1"' not in settings)
        limit = f"over the limit of {MAX_WORKBOOK_BYTES // 10**6} MB"
        raise InputError(f"{name} unpacks to {size // 10**6:,} MB, {limit}; save it as CSV or Parquet")

    def lines(self, longest: int = -1) -> Iterator[str]:
        """A line of more than `longest` characters comes in pieces. Damaged bytes become lone surrogates."""
        with _unzipped(self.path, self.name) as file:
            text, starts_line = io.TextIOWrapper(file, self.encoding, "surrogateescape"), True
            while piece := text.readline(longest):
                # Files that were joined have a mark at each start, and DOS ends a file with Ctrl-Z.
                yield (piece.lstrip("\ufeff") if starts_line else piece).removesuffix("\x1a")
                starts_line = piece.endswith("\n")

    def readings(self, separators: str = SEPARATORS) -> list[Self]:
        """Each visible sheet of a workbook; or text under each separator, with the most regular table first."""
        if self.kind == "xlsx":
            with self._workbook() as book:
                return [replace(self, sheet=sheet.title) for sheet in book.worksheets if sheet.sheet_state == "visible"]
        if self.kind == "parquet":
            return [self]
        sample = "".join(islice(self.lines(256), 10 * _HEAD_ROWS))
        unquoted = _QUOTED.sub("_", sample + '"')  # The sample may end inside quotes.
        rows = [line for line in unquoted.split("\n") if line.strip(SEPARATORS + " ")][:_HEAD_ROWS]
        ranked = sorted(separators, key=lambda separator: _regularity(rows, separator), reverse=True)
        return [replace(self, separator=separator) for separator in ranked]

    def head(self) -> list[Record]:
        """The first records, read leniently, since the separator may be the wrong one."""
        return list(islice(self.records(strict=False), _HEAD_ROWS))

    def records(self, *, strict: bool = True) -> Iterator[Record]:
        """The rows that hold something. Parquet gives its columns' names first, and keeps its empty rows."""
        if self.kind == "parquet":
            return self._parquet_records()
        records = self._sheet_records() if self.kind == "xlsx" else self._text_records(strict)
        return (record for record in records if any(cell_text(cell).strip(" \t\n\xa0`") for cell in record.cells))

    @contextmanager
    def parquet(self) -> Iterator[Any]:
        parquet = require("pyarrow.parquet", "parquet", "a Parquet file")
        with (
            blaming(f"{self.name} is damaged, or is only a Git LFS pointer", Exception),
            parquet.ParquetFile(self.path, buffer_size=2**20, pre_buffer=False) as file,
        ):
            yield file

    def _parquet_records(self) -> Iterator[Record]:
        with self.parquet() as file:
            yield Record(0, file.schema_arrow.names)
            batches = file.iter_batches(256, use_threads=False)
            rows = (row for batch in batches for row in zip(*(column.to_pylist() for column in batch), strict=True))
            yield from (Record(number, list(row)) for number, row in enumerate(rows, 1))

    @contextmanager
    def _workbook(self, *, data_only: bool = True) -> Iterator[Any]:
        import openpyxl

        # openpyxl warns of every feature that it would drop on saving.
        warnings.filterwarnings("ignore", module="openpyxl")
        with (
            blaming(f"{self.name} {_NO_WORKBOOK}", Exception),
            self.path.open("rb") as file,
            closing(openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)) as book,
        ):
            yield book

    def _sheet_rows(self, *, data_only: bool) -> Iterator[tuple[int, Any]]:
        with self._workbook(data_only=data_only) as book:
            book[self.sheet].reset_dimensions()  # Some programs declare too small a range.
            yield from enumerate(islice(book[self.sheet].rows, MAX_SHEET_ROWS), 1)

    def _sheet_records(self) -> Iterator[Record]:
        # openpyxl gives either formulas or their saved values. The second reader starts only at the first formula.
        saved_rows = self._sheet_rows(data_only=True)
        for number, row in self._sheet_rows(data_only=False):
            saved = row
            if any(cell.data_type == "f" for cell in row):
                saved = next(cells for at, cells in saved_rows if at == number)
            yield Record(number, list(map(self._cell_value, row, saved)))

    def _cell_value(self, cell: Any, saved: Any) -> Any:
        is_missing = saved.value is None or (saved.value == 0 and not self.is_computed)
        if cell.data_type == "f" and saved.data_type == "n" and is_missing:  # Empty text has another type.
            return Formula(getattr(cell.value, "text", cell.value))
        return _unescaped(saved.value) if isinstance(saved.value, str) else saved.value

    def _text_records(self, strict: bool) -> Iterator[Record]:
        if strict and self.separator == "\t" and self._has_a_row_a_line():
            for number, text in enumerate(self.lines(), 1):
                yield Record(number, [_unquoted(cell) for cell in text.removesuffix("\n").split("\t")])
            return
        csv.field_size_limit(2**31 - 1)
        aligned = self.separator == " "
        # Under a wrong separator, a quote may seem to stay open to the end of the file.
        lines = self.lines() if strict else islice(self.lines(), 100 * _HEAD_ROWS)
        reader = csv.reader(
            map(str.strip, lines) if aligned else lines,
            delimiter=self.separator or "\uffff",
            skipinitialspace=self.spaced or aligned,
            strict=strict,
        )
        distrusts_quotes = strict and not self._quotes_cells()
        line = 1
        try:
            for cells in reader:
                if distrusts_quotes and reader.line_num > line and _swallows_rows(cells, self.separator):
                    raise csv.Error("it would join several rows")
                yield Record(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:  # Where this row ends is unknown, and so is every row after it.
            advice = 'in quotes, write " as "", or save the table as .xlsx'
            raise InputError(f"{self.name}, line {line}: a quote is out of place ({error}); {advice}") from error

    def _quotes_cells(self) -> bool:
        """Whether the header has quotes, or a cell needs them. A CSV writer made such a file, and left no stray one."""
        cells = (cell for row in self.head() if not _swallows_rows(row.cells, self.separator) for cell in row.cells)
        needs_quotes = any(self.separator in cell or "\n" in cell for cell in cells)
        return needs_quotes or _QUOTED.match(next(self.lines(), "")) is not None

    def _has_a_row_a_line(self) -> bool:
        """Then no quote hides a tab or a line end. Databases write such files, and leave quotes in text as they are."""
        counts = dropwhile(lambda count: not count, (line.count("\t") for line in self.lines() if line.strip()))
        first = next(counts, None)
        return all(count == first for count in counts)


def cell_text(cell: Any) -> str:
    """A cell as a person would type it. pandas marks a gap with NaN, and turns that column's integers into floats."""
    if isinstance(cell, str):
        return cell
    if cell is None or isinstance(cell, float):
        return "" if cell is None or math.isnan(cell) else repr(cell).removesuffix(".0")
    if isinstance(cell, bool | list | tuple | dict):
        return json.dumps(cell, ensure_ascii=False, default=cell_text)
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return str(cell).removesuffix(" 00:00:00") if isinstance(cell, datetime) else str(cell)


def width_of(cells: list[Any]) -> int:
    """Without the empty cells at the end."""
    return next((count for count in range(len(cells), 0, -1) if cell_text(cells[count - 1]).strip()), 0)


def _regularity(rows: list[str], separator: str) -> int:
    """The number of rows that a separator cuts, plus the number that it cuts into the commonest count of cells."""
    widths = Counter(row.count(separator) for row in rows if separator in row)
    return widths.total() + max(widths.values(), default=0)


def _unescaped(cell: str) -> str:
    """A workbook spells control characters in hexadecimal, and openpyxl leaves that to us."""
    return re.sub("_x(00[01][0-9A-F]|005F)_", lambda match: chr(int(match[1], 16)), cell).replace("\r\n", "\n")


def _unquoted(cell: str) -> str:
    return match[1].replace('""', '"') if (match := _QUOTED.fullmatch(cell)) else cell


def _swallows_rows(cells: list[str], separator: str) -> bool:
    """Whether each line of a record is a row in itself, as between an opening quote and an inch mark further on."""
    # Other separators are common in text, so there each line must also start with an id or a date.
    start = r"[^\t]+\t" if separator == "\t" else rf"[\w/.-]{{0,40}}\d{re.escape(separator)}(?! )"
    lines = [line for line in separator.join(cells).split("\n") if line]
    is_row = (re.match(start, line) and line.count(separator) >= len(cells) - 1 for line in lines)
    return bool(separator) and len(lines) > 1 and all(is_row)


@contextmanager
def _unzipped(path: Path, name: str) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        try:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if file.peek(2).startswith(b"\x1f\x8b") else file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{name} is a damaged gzip file: {error}") from error
        except UnicodeError as error:
            raise InputError(f"{name} is not valid text ({error}); name its encoding with --encoding") from error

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
from unspool.errors import InputError, UnspoolError, first_line, require

SEPARATORS = "\t;|,"
"""The first wins a tie, so the comma comes last: it may be a decimal mark."""
MAX_WORKBOOK_BYTES = 256_000_000
"""Unpacked. A workbook keeps its strings in one list, which must be read whole."""
MAX_SHEET_ROWS = 2**20
_HEAD_ROWS = 100
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')


class Record(NamedTuple):
    line: int
    cells: list[Any]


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

    @classmethod
    def open(cls, path: Path, name: str, encoding: str | None = None) -> Self:
        with _unzipped(path, name) as file:
            opening = file.read(4096)
            file.seek(0)
            if opening.startswith((b"PK\x03\x04", b"PAR1\x15")):
                return cls(path, name, "xlsx" if opening.startswith(b"PK") else "parquet")
            if opening.startswith(b"\xd0\xcf\x11\xe0"):
                raise InputError(f"{name} is an old or encrypted workbook; save it as .xlsx without a password")
            if (
                encoding is None
                and opening.decode(unicode_form(opening), "replace").count("\0") > 1 + len(opening) / 50
            ):
                raise InputError(f"{name} is neither text, a workbook nor Parquet")
            return cls(path, name, "text", encoding_of(file, name, encoding))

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
        return sorted((replace(self, separator=separator) for separator in separators), key=_regularity, reverse=True)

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
            _blaming(f"{self.name} is damaged, or is only a Git LFS pointer"),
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
    def _workbook(self) -> Iterator[Any]:
        import openpyxl

        # openpyxl warns of every feature that it would drop on saving.
        warnings.filterwarnings("ignore", module="openpyxl")
        with _blaming(f"{self.name} is damaged, or is not an .xlsx workbook"), self.path.open("rb") as file:
            # zipfile never unpacks more than a member declares.
            if (size := sum(part.file_size for part in zipfile.ZipFile(file).infolist())) > MAX_WORKBOOK_BYTES:
                limit = f"over the limit of {MAX_WORKBOOK_BYTES // 10**6} MB"
                raise InputError(f"{self.name} unpacks to {size // 10**6:,} MB, {limit}; save it as CSV or Parquet")
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)) as book:
                yield book

    def _sheet_records(self) -> Iterator[Record]:
        with self._workbook() as book:
            book[self.sheet].reset_dimensions()  # Some programs declare too small a range.
            for number, row in enumerate(islice(book[self.sheet].values, MAX_SHEET_ROWS), 1):
                yield Record(number, [_unescaped(cell) if isinstance(cell, str) else cell for cell in row])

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
        line = 1
        try:
            for cells in reader:
                if strict and reader.line_num > line and _swallows_rows(cells, self.separator):
                    raise csv.Error("it would join several rows")
                yield Record(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:  # Where this row ends is unknown, and so is every row after it.
            advice = 'in quotes, write " as ""'
            raise InputError(f"{self.name}, line {line}: a quote is out of place ({error}); {advice}") from error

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


def _regularity(table: DataFile) -> float:
    """The share of the rows that a separator cuts, plus the share that it cuts into the commonest number of cells."""
    head = table.head()
    widths = Counter(len(record.cells) for record in head if len(record.cells) > 1)
    return (widths.total() + max(widths.values(), default=0)) / max(len(head), 1)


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
def _blaming(complaint: str) -> Iterator[None]:
    """The libraries raise nearly any type for a damaged file."""
    try:
        yield
    except (UnspoolError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{complaint}: {first_line(error)}") from error


@contextmanager
def _unzipped(path: Path, name: str) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        try:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if file.peek(2).startswith(b"\x1f\x8b") else file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{name} is a damaged gzip file: {error}") from error
        except UnicodeError as error:
            raise InputError(f"{name} is not valid text ({error}); name its encoding with --encoding") from error

"""Write the input's columns, and the answers beside them, as CSV, an Excel workbook or Parquet."""

import csv
import hashlib
import io
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from unspool.batch.columns import distinct
from unspool.batch.output import Output
from unspool.batch.source import InputFile
from unspool.errors import InputError, require
from unspool.files import replacing
from unspool.tables import MAX_SHEET_ROWS, cell_text, width_of

SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_LONGEST_CELL = 32_767
_MOST_COLUMNS = 2**14
_ROW_GROUP = 8192
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"\s*[+-]?([\d.,]*\d[eE][+-]?\d+|[\d.,]*)\s*", re.ASCII)
_FORMULA_AFTER_SEPARATOR = re.compile(r"[,;\t|]\s*[=+\-@]")
_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_SURROGATE = re.compile("[\ud800-\udfff]")
_ARROW_TYPES = {
    ("bool",): "bool",
    ("datetime",): "timestamp[us]",
    **dict.fromkeys([("int",), ("long",), ("int", "long")], "int64"),
    **dict.fromkeys([("float",), ("float", "int")], "double"),
}
"""By the types of a column's cells, in alphabetical order. Any other column is text."""

Cells = dict[Any, Any]
"""A row, by any key that tells its columns apart."""


class TableExport:
    """The table is written whole once every row has an answer. Until then `progress` holds the results."""

    def __init__(self, path: Path, source: InputFile) -> None:
        """Refuse now what the format cannot hold, and not after the work is done."""
        self.path, self.progress = path, path.with_name(f"{path.name}.progress")
        self._source, self._suffix = source, path.suffix.lower()
        self._keeps_arrow = source.file.kind == "parquet" and self._suffix == ".parquet"
        if self._suffix == ".parquet":
            require("pyarrow.parquet", "parquet", "a Parquet file")
        if not self.progress.exists():
            self.check_is_ours(())
        header = [cell_text(cell) for cell in source.header.cells] if source.header else []
        header = header if self._keeps_arrow else header[: width_of(header)]
        types = self._survey(() if self._keeps_arrow else self._inputs())
        self._types: dict[Any, set[str]] = {place: set() for place in range(len(header))} | types
        self._names = header + [""] * (len(self._types) - len(header)) if source.header else list(self._types)

    def check_is_ours(self, digests: Iterable[str]) -> None:
        """A table that someone has corrected by hand must not be replaced."""
        if self.path.exists() and self.path.stat().st_size:
            with self.path.open("rb") as file:
                if _digest(file) not in digests:
                    raise InputError(f"{self.path} is not as this job wrote it; move it away, or choose another output")

    def write(self, output: Output) -> None:
        answers = self._survey(map(_answer, output.records())) or {"answer": set()}
        answers = dict(sorted(answers.items(), key=lambda column: isinstance(column[0], tuple)))
        names = [key[0] if isinstance(key, tuple) else key for key in answers]
        names = [*self._names, *distinct([*self._names, *names])[len(self._names) :]]
        rows = ([cells.get(key) for key in answers] for cells in map(_answer, output.records()))
        if not self._keeps_arrow:
            inputs = ([cells.get(key) for key in self._types] for cells in self._inputs())
            rows = (given + answer for given, answer in zip(inputs, rows, strict=True))
        with replacing(self.path) as file:
            if self._suffix == ".parquet":
                self._write_parquet(file, names, [*self._types.values(), *answers.values()], rows)
            elif self._suffix == ".xlsx":
                _write_workbook(file, chain([names], rows))
            else:
                _write_csv(file, chain([names], rows), self._separator())
            file.flush()
            os.fsync(file.fileno())
            file.seek(0)
            self.check_is_ours(output.tables())
            output.note_table(_digest(file))  # Before the table is in place, since a kill may come between the two.

    def _inputs(self) -> Iterator[Cells]:
        for _, given in self._source.entries():
            if self._source.header:
                yield dict(enumerate(given[: width_of(given)]))
            else:
                yield given if isinstance(given, dict) else {"prompt": given}

    def _survey(self, rows: Iterable[Cells]) -> dict[Any, set[str]]:
        """The columns, in the order in which they first appear, with the types of their cells."""
        types: dict[Any, set[str]] = defaultdict(set)
        for number, cells in enumerate(rows, 1):
            for key, cell in cells.items():
                types[key].add(_type_of(cell))
            if self._suffix == ".xlsx" and (excess := _too_much_for_excel(number, len(types), cells)):
                way_on = f", and rename {self.progress.name} to match" if self.progress.exists() else ""
                raise InputError(f"a workbook cannot hold {excess}; write .csv or .parquet{way_on}")
        return dict(types)

    def _separator(self) -> str:
        file = self._source.file
        if self._suffix == ".tsv":
            return "\t"
        return "," if file.name.lower().removesuffix(".gz").endswith(".tsv") else file.separator or ","

    def _write_parquet(self, file: IO[bytes], names: list[str], types: list[set[str]], rows: Iterator[Any]) -> None:
        import pyarrow as arrow
        import pyarrow.parquet as parquet

        names = distinct(name or f"column_{place}" for place, name in enumerate(names, 1))
        aliases = [_ARROW_TYPES.get(tuple(sorted(own - {"NoneType"})), "string") for own in types]
        fields = list(map(arrow.field, names, aliases))
        kept: list[Any] = []
        batches: Iterator[Any] = iter(())
        metadata = None
        if self._keeps_arrow:  # The input's own arrays keep every type as it is.
            with self._source.file.parquet() as given:
                kept, metadata = list(given.schema_arrow), given.schema_arrow.metadata
            fields, batches = fields[len(kept) :], self._input_batches()
        schema = arrow.schema(kept + fields, metadata)
        with parquet.ParquetWriter(file, schema) as writer:
            while True:
                batch = next(batches, None)
                if not (group := list(islice(rows, _ROW_GROUP if batch is None else len(batch)))):
                    return
                arrays = [] if batch is None else batch.columns
                for field, cells in zip(fields, zip(*group, strict=True), strict=True):
                    is_text = field.type == arrow.string()
                    values = [_text(cell) if is_text and cell is not None else cell for cell in cells]
                    arrays.append(arrow.array(values, field.type))
                writer.write_batch(arrow.record_batch(arrays, schema=schema))

    def _input_batches(self) -> Iterator[Any]:
        with self._source.file.parquet() as file:
            yield from filter(len, file.iter_batches(_ROW_GROUP, use_threads=False))


def _answer(record: dict[str, Any]) -> Cells:
    """Our own notes have tuples as keys, which keeps them apart from a value's fields of the same name."""
    cells: Cells = {}
    for rank, result in enumerate([] if record["error"] else record.get("candidates", [record]), 1):
        value = result.get("value", result.get("content", result["text"]))
        if probabilities := result.get("probabilities"):
            own = {"label": value, "probability": probabilities[value]}
        elif isinstance(value, dict):
            own = value
        else:
            own = {"answer": result["tokens"] if result["text"] is None else value}
        own = own | {name: result[name] for name in ("tool_calls", "hidden_states") if result.get(name)}
        cells |= {name if rank == 1 else f"{name}_{rank}": cell for name, cell in own.items()}
    if record["error"]:
        cells["error",] = record["error"]
    elif record["finish_reason"] != "stop":
        cells["finish_reason",] = record["finish_reason"]
    return cells


def _too_much_for_excel(number: int, width: int, cells: Cells) -> str | None:
    if number >= MAX_SHEET_ROWS or width > _MOST_COLUMNS:
        return f"more than {MAX_SHEET_ROWS - 1:,} rows or {_MOST_COLUMNS:,} columns"
    # Excel counts UTF-16 units, and openpyxl would cut the text without a word.
    texts = (text for text in map(_text, cells.values()) if len(text) > _LONGEST_CELL // 7)
    if any(len(_escaped(text).encode("utf-16-le")) > 2 * _LONGEST_CELL for text in texts):
        return f"row {number}, which has a cell of more than {_LONGEST_CELL:,} characters"
    return None


def _write_csv(file: IO[bytes], rows: Iterable[list[Any]], separator: str) -> None:
    text = io.TextIOWrapper(file, "utf-8-sig", newline="")  # Excel takes a file without the mark for a legacy encoding.
    plain = csv.writer(text, delimiter=separator)
    quoted = csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL)
    for row in rows:
        cells = [
            f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell for cell in map(_text, row)
        ]
        # A spreadsheet may also cut at other separators, wherever they stand outside quotes.
        (quoted if any(map(_FORMULA_AFTER_SEPARATOR.search, cells)) else plain).writerow(cells)
    text.detach()


def _write_workbook(file: IO[bytes], rows: Iterable[list[Any]]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("Sheet1")

    def stored(value: Any) -> Any:
        if isinstance(value, int | float | Decimal) and abs(float(value)) < 1e15:
            return value  # A spreadsheet would round a longer number, which is often an id.
        if isinstance(value, date | time | timedelta) and getattr(value, "tzinfo", None) is None:
            return value
        if not (text := _text(value)):
            return None
        cell = WriteOnlyCell(sheet, _escaped(text))
        cell.data_type = "s"  # openpyxl takes text that starts with = for a formula.
        return cell

    for row in rows:
        sheet.append([stored(value) for value in row])
    book.save(file)


def _type_of(cell: Any) -> str:
    if isinstance(cell, int) and abs(cell) > 2**53:  # A float would round it.
        return "long" if abs(cell) < 2**63 else "str"
    return type(cell).__name__


def _text(cell: Any) -> str:
    text = cell_text(cell)
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _escaped(text: str) -> str:
    """A workbook's own spelling for characters that XML cannot hold."""
    return _NOT_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _digest(file: Any) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()
